from array import array

import pytest

from xpuray.supervision.canary import difference, period_s
from xpuray_worker.protocol.messages import CANARY_ID, Logprobs, Output


def answer(pairs):
    return Output(CANARY_ID, [token for token, _ in pairs], "length", [Logprobs(value, [], []) for _, value in pairs])


@pytest.mark.parametrize(
    ("pairs", "passes"),
    [
        ([(5, -1.05), (8, -0.25)], True),
        ([(7, -1.0), (8, -0.2)], False),
        ([(5, -1.0), (8, -2.0)], False),
        ([(5, float("nan")), (8, -0.2)], False),
        ([(5, -1.0), (-1, -0.2)], False),
    ],
)
def test_rounding_passes_and_gibberish_does_not(pairs, passes):
    assert (difference(answer([(5, -1.0), (8, -0.2)]), answer(pairs)) is None) == passes


@pytest.mark.parametrize("took_s", [0.05, 0.3, 8])
def test_it_takes_under_one_percent_of_a_busy_group(took_s):
    assert took_s / period_s(took_s, is_busy=True) < 0.01


@pytest.mark.parametrize(
    ("known", "values", "passes"),
    [
        ([1.0, -1.0] * 16, [1.02, -0.98] * 16, True),
        ([1.0, -1.0] * 16, [-1.0, 1.0, *[1.0, -1.0] * 15], False),
        ([1.0, -1.0] * 16, [0.0] * 32, False),
        ([0.01], [-0.05], True),
        ([3.0], [1.0], False),
        ([3.0], [float("nan")], False),
        ([3.0], [], False),
    ],
)
def test_a_pooled_canary_is_judged_by_its_vector(known, values, passes):
    first, later = (Output(CANARY_ID, [], "stop", pooled=array("f", each).tobytes()) for each in (known, values))
    assert (difference(first, later) is None) == passes
