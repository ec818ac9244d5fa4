"""The oracle tries every way to cut the layers."""

from fractions import Fraction
from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xpuray_worker.scheduling.balancing import CONTEXT_MARGIN, TOLERATED_SLOWING, WORTHWHILE_GAIN, balance


def holding(room, caches):
    return lambda run: (room - len(run)) / sum(caches[run.start : run.stop])


@given(
    caches=st.lists(st.sampled_from([1, 1, 8]), min_size=4, max_size=12),
    stages=st.lists(st.tuples(st.integers(13, 60), st.integers(2, 4)), min_size=1, max_size=4),
)
def test_no_cut_that_holds_the_context_is_more_even_unless_it_is_as_slow_and_holds_much_less(caches, stages):
    holders, weights = [holding(room, caches) for room, _ in stages], [weight for _, weight in stages]
    held, shares = {}, {}
    for cuts in combinations(range(1, len(caches)), len(stages) - 1):
        runs = [range(*bounds) for bounds in pairwise((0, *cuts, len(caches)))]
        lengths = tuple(map(len, runs))
        held[lengths] = min(holder(run) for holder, run in zip(holders, runs, strict=True))
        shares[lengths] = list(map(Fraction, lengths, weights))
    enough = min(CONTEXT_MARGIN, max(held.values()))
    unevenness = {each: sum(map(Fraction.__mul__, shares[each], each)) for each in held if held[each] >= enough}
    even = [each for each, own in unevenness.items() if own == min(unevenness.values())]

    found = balance(len(caches), holders, weights)
    assert found.contexts == held[found.lengths] >= enough
    assert found.lengths in even or any(
        max(shares[found.lengths]) <= TOLERATED_SLOWING * max(shares[each])
        and found.contexts > WORTHWHILE_GAIN * held[each]
        for each in even
    )


@pytest.mark.parametrize(("num_layers", "lengths"), [(7, (3, 2, 2)), (8, (3, 3, 2))])
def test_spare_layers_avoid_the_last_stage(num_layers, lengths):
    assert balance(num_layers, [lambda _: 5.0] * 3, [1] * 3).lengths == lengths
