import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.simulation import try_seeds

SEEDS = int(os.environ.get("SIMULATION_SEEDS", 10_000))
SWEEPS = (SEEDS, False), (SEEDS * 15 // 100, True)


@pytest.mark.timeout(6000)
@pytest.mark.parametrize(
    ("count", "has_stages"),
    [(200, False), (40, True), *(pytest.param(*each, marks=pytest.mark.slow) for each in SWEEPS)],
)
def test_seeded_faults_are_caught_in_time_lose_no_token_leak_nothing_and_blame_no_innocent(count, has_stages):
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)) if count > 200 else 1) as pool:
        batches = [range(first, min(first + 100, count)) for first in range(0, count, 100)]
        tallies = list(pool.map(try_seeds, batches, [has_stages] * len(batches)))
    kinds = sum((tally.kinds for tally in tallies), Counter())
    failures = {seed: lines for tally in tallies for seed, lines in tally.failures.items()}
    print(
        kinds, f"On all but the slowest devices, a hang was caught within {max(each.hang_s for each in tallies):.1f} s."
    )
    for seed, lines in failures.items():
        print(seed, *lines)
    assert not failures
    assert sum(tally.num_struck_with_drafts for tally in tallies) > count / 10
    for name in ("num_struck_copying", "num_restoring", "num_damaged"):
        assert sum(getattr(tally, name) for tally in tallies) > count / 40, name
    assert all(kinds[kind] > count / 20 for kind in ("hang", "exit", "exception", "out_of_memory", "unreachable"))
