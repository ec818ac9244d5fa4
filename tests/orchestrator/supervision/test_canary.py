import pytest

from xpuray.supervision.canary import difference
from xpuray_worker.protocol import Logprobs

KNOWN = [(5, Logprobs(-1.0, [5, 6, 7], [-1.0, -1.1, -4.0])), (8, Logprobs(-0.2, [8], [-0.2]))]


@pytest.mark.parametrize(
    ("answer", "passes"),
    [
        ([(5, -1.05), (8, -0.25)], True),
        ([(6, -1.0), (3, -9.0)], True),  # a near-tie, after which nothing can be compared
        ([(7, -1.0), (8, -0.2)], False),
        ([(99, -1.0), (8, -0.2)], False),
        ([(5, -1.0), (8, -2.0)], False),
        ([(5, float("nan")), (8, -0.2)], False),
    ],
)
def test_rounding_passes_and_gibberish_does_not(answer, passes):
    assert (difference(KNOWN, [(token, Logprobs(value, [], [])) for token, value in answer]) is None) == passes
