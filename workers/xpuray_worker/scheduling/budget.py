"""How much prompt one step may still take: in tokens, and in time between two signs of progress."""

import math
from typing import NamedTuple

LONGEST_LAYER_S = 1.0  # each layer leaves a progress mark, and the watchdog allows many times this
LONGEST_REPLAYED_LAYER_S = LONGEST_LAYER_S / 20  # a graph leaves no marks, and beside this its gain is small
SHORTEST_CHUNK = 16


class LayerCosts(NamedTuple):
    """Seconds in one layer."""

    token_s: float = 0.0
    attention_pair_s: float = 0.0

    def of_chunk(self, start: int, count: int) -> float:
        return count * (self.token_s + self.attention_pair_s * (start + count / 2))


class DecodeCosts(NamedTuple):
    """Seconds for a step of decodes to pass through all the stages of a pipeline."""

    step_s: float
    sequence_s: float
    context_token_s: float
    draft_pass_s: float  # all of it in the last stage
    stage_shares: tuple[float, ...]  # of `step_s`, which add up to 1


class StepBudget:
    def __init__(self, num_tokens: int, costs: LayerCosts, block_size: int, share: float = 1.0) -> None:
        self._num_tokens = num_tokens
        self._left_s = self._whole_s = share * LONGEST_LAYER_S
        self._num_taken = 0
        self._costs = costs
        self._block_size = block_size

    @property
    def is_spent(self) -> bool:
        return self._num_tokens <= 0 or self._left_s <= 0

    def rest_of(self, num_tokens: int) -> "StepBudget":
        """What this share leaves of a whole step with so many tokens."""
        spent_s = self._whole_s - max(0.0, self._left_s)
        return StepBudget(num_tokens - self._num_taken, self._costs, self._block_size, 1 - spent_s / LONGEST_LAYER_S)

    def take(self, start: int, wanted: int) -> int:
        """How many of the `wanted` tokens from position `start` the step computes. It must not be spent."""
        count = min(wanted, self._num_tokens)
        pair_s = self._costs.attention_pair_s
        first_s = self._costs.token_s + pair_s * start
        if (cost_s := count * (first_s + pair_s * count / 2)) > self._left_s:
            fitting = int(2 * self._left_s / (first_s + math.sqrt(first_s**2 + 2 * pair_s * self._left_s)))
            to_a_page_end = fitting - (start + fitting) % self._block_size  # where a hybrid's state can be saved
            count = min(count, max(SHORTEST_CHUNK, to_a_page_end if to_a_page_end > 0 else fitting))
        self._num_tokens -= count
        self._num_taken += count
        self._left_s -= cost_s
        return count

    def overdraw(self, count: int) -> None:
        """For tokens that the step must compute, whatever is left."""
        self._num_tokens -= count
        self._num_taken += count
