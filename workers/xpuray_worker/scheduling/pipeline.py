"""How steps fill the stages of a pipeline: who may be in the next one, the size of chunks, and batches of decodes.

A step is opened (rows, page tables, drafts, embedding) as it is planned, before those in flight have computed all
their layers. So a sequence decodes only when it has no step in flight, and its start is always exact.
"""

from collections.abc import Collection, Iterable

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.budget import DecodeCosts
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.plan import StepPlan
from xpuray_worker.scheduling.sequence import Sequence

# A prompt takes the time of all its chunks in one stage, and of the largest in each further stage.
_CHUNKS_A_FURTHER_STAGE = 8
_SMALLEST_CHUNK = 512  # or a quarter of a step; smaller ones would leave the matmuls short of work
_GAIN_TO_KEEP_A_BATCH = 1.04
_GAIN_TO_ADD_A_BATCH = 1.06  # on top of that
_GAIN_TO_MOVE = 1.1  # a sequence to another batch, for which it sits out part of a round
_PASSES_WEIGHT = 0.1  # of one step, in the running mean of draft passes


class Pipeline:
    """`in_flight` is the scheduler's own list of steps."""

    def __init__(
        self, capacity: Capacity, costs: DecodeCosts | None, in_flight: Collection[tuple[StepPlan, list[Sequence]]]
    ) -> None:
        self._capacity = capacity
        self._costs = costs
        self._in_flight = in_flight
        has_small_steps = capacity.max_num_batched_tokens <= _SMALLEST_CHUNK  # as on a CPU, where a step costs little
        self._num_chunks = _CHUNKS_A_FURTHER_STAGE * (capacity.num_stages - 1) * (1 + has_small_steps)
        self._smallest_chunk = max(1, min(_SMALLEST_CHUNK, capacity.max_num_batched_tokens // 4))
        self._left_out: list[Sequence] = []  # of the last batch, those that have waited longest first
        self._draft_passes = 0.0
        self.streams: list[Sequence] = []  # those that can decode now, or once their step is retired
        self.num_batches = 1

    @property
    def is_empty(self) -> bool:
        return not self._in_flight

    @property
    def allows_drafts(self) -> bool:
        """The drafter writes its pages at once. A chunk in flight may have yet to read what was freed to make them."""
        return all(plan.num_decodes == len(plan.rows) for plan, _ in self._in_flight)

    def continue_running(self, running: Iterable[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Decodes and prompts. The last token of a prompt follows the other chunks as one of them."""
        decodes: list[Sequence] = []
        prompts: list[Sequence] = []
        sampling: list[Sequence] = []
        for each in running:
            if each.num_known_tokens > each.num_tokens:
                sampling += [each] * (each.num_known_tokens < each.max_len)
            elif not each.is_held:
                (prompts if each.num_steps_in_flight or each.num_left > 1 else decodes).append(each)
        self.streams = decodes + sampling
        return decodes, prompts

    def chunk(self, sequence: Sequence, most: int) -> int:
        """The next of its equal chunks, which end with pages."""
        block_size, left = self._capacity.block_size, sequence.longest_chunk
        size = max(self._smallest_chunk, -(-sequence.num_new_tokens // self._num_chunks))
        size = min(most, pages_for(size, block_size) * block_size)
        even = -(-left // -(-left // size))
        return min(left, size, even + -(sequence.num_computed_tokens + even) % block_size)

    def is_filled(self, num_taken: int, num_left: int) -> bool:
        """Whether further prompts should go in the next step. Both numbers are prompt tokens."""
        return num_taken >= max(self._smallest_chunk // 4, (num_taken + num_left) // self._num_chunks)

    def batch(self, decodes: list[Sequence]) -> list[Sequence]:
        """Those that go in a step without prompts. The others wait, to join the next batch that comes back."""
        if not decodes:
            return []
        weights = {each: self._weight(each) for each in self.streams}
        self.num_batches = self._best_num_batches(weights.values())
        batches = [sequences[: plan.num_decodes] for plan, sequences in self._in_flight if plan.num_decodes]
        if (num_free := self.num_batches - len(batches)) <= 0:
            return []
        ready = set(decodes)
        waited = [each for each in self._left_out if each in ready]
        if num_free > 1:
            first = (waited or decodes)[0]
            chosen = next(part for part in _partition(decodes, weights, num_free) if first in part)
        elif batches:
            chosen = _shed(decodes, set(waited), weights, sum(weights.get(each, 0.0) for each in batches[0]))
        else:
            chosen = ready
        self._left_out = [each for each in dict.fromkeys(waited + decodes) if each not in chosen]
        return [each for each in decodes if each in chosen]

    def note_step(self, plan: StepPlan) -> None:
        if plan.num_decodes == len(plan.rows):
            self._draft_passes += _PASSES_WEIGHT * (plan.draft_passes - self._draft_passes)

    def _weight(self, sequence: Sequence) -> float:
        """What it adds to a step."""
        if self._costs is None:
            return sequence.num_tokens
        return self._costs.sequence_s + self._costs.context_token_s * sequence.num_tokens

    def _best_num_batches(self, weights: Collection[float]) -> int:
        """Each batch reads the weights again, so more of them gain only where the sequences' own costs are large."""
        costs, num_stages = self._costs, self._capacity.num_stages
        most = min(num_stages, len(weights))
        if costs is None:
            return most
        drafts_s, variable_s, largest_s = self._draft_passes * costs.draft_pass_s, sum(weights), max(weights)
        stages_s = [share * costs.step_s for share in costs.stage_shares]
        slowest_s = max(*stages_s, stages_s[-1] + drafts_s)

        def round_s(count: int) -> float:
            one_batch_s = costs.step_s + drafts_s + max(largest_s, variable_s / count)
            margin = _GAIN_TO_KEEP_A_BATCH**count * (_GAIN_TO_ADD_A_BATCH if count > self.num_batches else 1)
            return margin * max(one_batch_s, count * slowest_s + variable_s / num_stages)

        return min(range(1, most + 1), key=round_s)


def _partition(sequences: list[Sequence], weights: dict[Sequence, float], count: int) -> list[set[Sequence]]:
    """Into parts of about equal weight."""
    parts: list[set[Sequence]] = [set() for _ in range(count)]
    sums = [0.0] * count
    for each in sorted(sequences, key=weights.__getitem__, reverse=True):
        lightest = sums.index(min(sums))
        parts[lightest].add(each)
        sums[lightest] += weights[each]
    return parts


def _shed(batch: list[Sequence], kept: set[Sequence], weights: dict[Sequence, float], other: float) -> set[Sequence]:
    """The batch without those that would even out the next one, whose weight is `other`."""
    chosen, own = set(batch), sum(weights[each] for each in batch)
    for each in sorted(batch, key=weights.__getitem__, reverse=True) if own > _GAIN_TO_MOVE * other else ():
        if each not in kept and _GAIN_TO_MOVE * (other + weights[each]) < own:
            chosen.remove(each)
            own, other = own - weights[each], other + weights[each]
    return chosen
