"""Cuts a model's layers into stages. Pure.

Prefill runs at the pace of the slowest stage, and the cache is as large as the fullest stage allows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

CONTEXT_MARGIN = 1.08  # for what a prediction misses, and what the cache's layout wastes
# A layer of a hybrid's attention more or less on one stage can be worth much cache, and cost little or no time.
TOLERATED_SLOWING, WORTHWHILE_GAIN = 1.04, 1.1

# For a run of layers: how many of the longest contexts their cache holds. If negative, the bytes that the rest lacks.
Contexts = Callable[[range], float]


class Stages(NamedTuple):
    lengths: tuple[int, ...] = ()
    contexts: float = math.inf  # of the stage that holds the fewest
    unevenness: int = 0  # least where the lengths are in proportion to the weights


def balance(num_layers: int, stages: Sequence[Contexts], weights: Sequence[int]) -> Stages:
    """As close to the proportions of `weights` as holds one context, or else as much of one as can be held."""
    even = _most_even(num_layers, stages, weights, CONTEXT_MARGIN)
    slowest = max(length / weight for length, weight in zip(even.lengths, weights, strict=True))
    roomy = _most_even(num_layers, stages, weights, math.inf, TOLERATED_SLOWING * slowest)
    return roomy if roomy.contexts > WORTHWHILE_GAIN * abs(even.contexts) else even


def _most_even(
    num_layers: int, stages: Sequence[Contexts], weights: Sequence[int], enough: float, slowest: float = math.inf
) -> Stages:
    """Of those that hold enough contexts, or the most. No stage has more layers for its weight than `slowest`."""
    scale = math.lcm(*weights)

    def extended(earlier: dict[int, Stages], stage: int, stop: int) -> Iterator[Stages]:
        # Of equals the first wins, so spare layers avoid the last stage.
        for start, before in reversed(earlier.items()):
            if 0 < (length := stop - start) <= slowest * weights[stage]:
                contexts = min(before.contexts, stages[stage](range(start, stop)))
                unevenness = before.unevenness + length**2 * (scale // weights[stage])
                yield Stages((*before.lengths, length), contexts, unevenness)

    def search(enough: float) -> Stages:
        def worth(each: Stages) -> tuple[float, ...]:
            return min(each.contexts, enough), -each.unevenness, each.contexts

        best = {0: Stages()}  # of the stages so far, by the number of their layers
        for stage in range(len(stages)):
            found = (max(extended(best, stage, stop), key=worth, default=None) for stop in range(num_layers + 1))
            best = {stop: each for stop, each in enumerate(found) if each}
        return best[num_layers]

    found = search(enough)
    return found if found.contexts >= enough else search(found.contexts)
