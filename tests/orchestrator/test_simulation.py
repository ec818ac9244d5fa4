import logging
import traceback
from collections import Counter

import pytest

from tests.support.simulation import simulate
from tests.support.virtual_time import run_in_virtual_time


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_seeded_faults_lose_no_token_leak_nothing_and_blame_no_innocent(count, caplog):
    caplog.set_level(logging.CRITICAL, "xpuray")
    kinds, failures = Counter(), {}
    for seed in range(count):
        try:
            kinds.update(incident.kind for incident in run_in_virtual_time(simulate(seed)))
        except Exception as error:
            failures[seed] = traceback.format_exception(error)[-2:]
            print(seed, *failures[seed], flush=True)
    print(kinds)
    assert not failures
    assert all(kinds[kind] > count / 20 for kind in ("hang", "exit", "exception", "out_of_memory", "unreachable"))
