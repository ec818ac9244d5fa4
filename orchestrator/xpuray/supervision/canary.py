"""When to ask the canary, and how to judge its answer."""

import math

from xpuray_worker.protocol.messages import Output
from xpuray_worker.protocol.progress import TIME_SCALE

PERIOD_S = 30.0 * TIME_SCALE
_PERIOD_IN_DOUBT_S = 2.0 * TIME_SCALE
_LARGEST_SHARE = 0.005  # of a busy group's time
_TOLERANCE = 0.5  # in nats: a later group may have other kernels, or run on other cards
_VECTOR_TOLERANCE = 0.1  # of the vector's length, which is a cosine of 0.995
_MOST_LOGITS = 16  # no embedding is this short


def period_s(took_s: float, *, is_busy: bool, is_in_doubt: bool = False) -> float:
    """An idle group is in doubt while a rank cannot be read: only a step tells whether the rank itself is lost."""
    if is_busy:
        return max(PERIOD_S, took_s / _LARGEST_SHARE)
    return _PERIOD_IN_DOUBT_S if is_in_doubt else PERIOD_S


def difference(known: Output, answer: Output) -> str | None:
    """How the answer is wrong, if it is. Its tokens were forced to be the known ones, so no near-tie can part them."""
    if not answer.token_ids:
        return _pooled_difference(known.pooled, answer.pooled)
    if min(answer.token_ids) < 0:
        return "The canary's logits were not finite."
    if answer.token_ids != known.token_ids:
        return f"The canary sampled the tokens {answer.token_ids}, where only {known.token_ids} were allowed."
    for place, (expected, scores) in enumerate(zip(known.logprobs or [], answer.logprobs or [], strict=True)):
        if not abs(scores.chosen - expected.chosen) <= _TOLERANCE:
            return (
                f"The canary's token {place} had the logprob {scores.chosen:.2f}. "
                f"At start-up it had {expected.chosen:.2f}."
            )
    return None


def _pooled_difference(known: bytes | None, answer: bytes | None) -> str | None:
    """A classifier's logits may lie near zero, so they are held to the tolerance of logprobs."""
    values, expected = memoryview(answer or b"").cast("f"), memoryview(known or b"").cast("f")
    if not values or not all(map(math.isfinite, values)):
        return "The canary's vector was not finite."
    if len(values) != len(expected):
        return f"The canary's vector had {len(values):,} values. At start-up it had {len(expected):,}."
    distance, length = math.dist(values, expected), math.hypot(*expected)
    if distance > (_TOLERANCE if len(values) <= _MOST_LOGITS else _VECTOR_TOLERANCE * length):
        return f"The canary's vector was {distance:.3g} away from that at start-up, whose length is {length:.3g}."
    return None
