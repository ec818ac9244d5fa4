"""How prompts share what the decodes leave of a step.

They go in the queue's order, whether they have started or not. Up to half of the step goes first to those
that are much shorter than one before them. So a short prompt does not wait, and a long one still ends.
In a pipeline a step ends early, as the next one follows at once.
"""

from collections.abc import Callable, Iterator
from heapq import merge
from itertools import islice
from typing import NamedTuple

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.admission import turn
from xpuray_worker.scheduling.admitting import Admitter, Found, Search
from xpuray_worker.scheduling.budget import LONGEST_REPLAYED_LAYER_S, LayerCosts, StepBudget
from xpuray_worker.scheduling.cache import Cache, Hit
from xpuray_worker.scheduling.host.restoring import Restore
from xpuray_worker.scheduling.images.spans import end_of_image
from xpuray_worker.scheduling.pipeline import Pipeline
from xpuray_worker.scheduling.plan import MAX_TURN_SEQS, StepPlan, bucket_for
from xpuray_worker.scheduling.sequence import NO_ROW, Sequence

Portions = list[tuple[Sequence, int]]  # sequences, each with the number of tokens to compute

# Beside a long prompt a stream would get one token for each chunk. So steps without it come in between.
_DECODE_TIME_A_CHUNK = 1 / 3
_CHUNKS_BETWEEN_PAUSES = 4  # for each further stage of a pipeline, which a pause empties
_LONG_PROMPT_STEPS = 2  # a prompt is long while it needs more whole steps than this
_SHORT_SHARE = 0.5  # of a step
_TIMES_SHORTER = 2  # than a prompt that it passes
_MOST_LOOKED_UP = 256  # further back in the queue, a prompt counts as if none of it were cached
_STEPS_BETWEEN_LOOKS = 16  # decodes also change the cache, but seldom so that a waiting sequence can start


class _Turn(NamedTuple):
    sequence: Sequence
    hit: Found | None  # if it has yet to start
    budget: StepBudget
    is_passing: bool = False


class StepSharing:
    """`prompts` are the running sequences that have more than one token to compute."""

    def __init__(
        self, capacity: Capacity, cache: Cache, admitter: Admitter, layer_costs: LayerCosts, pipeline: Pipeline | None
    ) -> None:
        self._pipeline = pipeline
        self._capacity = capacity
        self._cache = cache
        self._admitter = admitter
        self._layer_costs = layer_costs
        self._long = _LONG_PROMPT_STEPS * capacity.max_num_batched_tokens
        self._decode_credit_s = 0.0
        self._chunks_to_pause = self._chunks_between_pauses = _CHUNKS_BETWEEN_PAUSES * (capacity.num_stages - 1)
        self._were_all_passing = False  # the prompts of the last step, so that the first in order got no turn
        self._fruitless: object = None  # how things stood when no prompt could have a turn

    def longest_chunk(self, num_decodes: int) -> int:
        limit = self._capacity.max_chunk_beside_decodes if self._num_streams(num_decodes) else 0
        return min(limit or self._capacity.max_num_batched_tokens, self._capacity.max_num_batched_tokens - num_decodes)

    def chunk_end(self, sequence: Sequence, count: int) -> int:
        """Of so many more tokens. An image that attends both ways is finished in the same step."""
        end = sequence.num_computed_tokens + count
        return end_of_image(sequence.sampling.images, end) if self._capacity.images_attend_both_ways else end

    def has_work(self, prompts: list[Sequence], num_decodes: int) -> bool:
        return next(self._turns(prompts, num_decodes), None) is not None

    def share(self, prompts: list[Sequence], num_decodes: int, start: Callable[[Sequence, Hit], None]) -> Portions:
        """Starts those that get their first chunk, and advances each by its chunk."""
        counts: dict[Sequence, int] = {}
        wanted: dict[Sequence, int] = {}
        must_reach_first, self._were_all_passing = self._were_all_passing, False
        for sequence, hit, budget, is_passing in self._turns(prompts, num_decodes):
            if isinstance(hit, Restore):
                self._admitter.begin_restore(sequence, hit)
                continue
            if hit is not None:
                start(sequence, hit)
            most = wanted.setdefault(sequence, self._wanted(sequence, num_decodes))
            if most > (taken := counts.get(sequence, 0)):
                self._cache.advance(sequence, count := self._take_chunk(sequence, budget, most - taken))
                counts[sequence] = taken + count
            if self._pipeline and not (is_passing and must_reach_first) and self._ends_step(sequence, counts):
                self._were_all_passing = is_passing
                break
        return list(counts.items())

    def token_bucket(self, num_decodes: int, chunks: Portions) -> int | None:
        """Of the graph for a step whose chunks have just been advanced, if there is one."""
        if not chunks or num_decodes + len(chunks) > MAX_TURN_SEQS or any(each.scores_prompt for each, _ in chunks):
            return None
        for each, count in chunks:  # a graph has no embeddings, and only the positions that follow the last image
            if each.sampling.images and each.num_computed_tokens - count < each.sampling.images[-1].end:
                return None
        layer_s = sum(self._layer_costs.of_chunk(each.num_computed_tokens - count, count) for each, count in chunks)
        tokens = num_decodes + sum(count for _, count in chunks)
        return bucket_for(tokens, self._capacity.token_buckets) if layer_s <= LONGEST_REPLAYED_LAYER_S else None

    def note_step(self, plan: StepPlan, sequences: list[Sequence], took_s: float) -> None:
        """One that has been retired."""
        prompts = sequences[plan.num_decodes :]
        if prompts or not plan.step % _STEPS_BETWEEN_LOOKS:
            self._admitter.look_again()
        if not (plan.num_decodes or self._num_streams(0)):
            self._decode_credit_s = 0.0
        elif any(each.num_left > self._long for each in prompts):
            self._decode_credit_s += _DECODE_TIME_A_CHUNK * took_s
            self._chunks_to_pause -= 1
        elif self._decode_credit_s > 0:
            self._decode_credit_s -= took_s
        if self._decode_credit_s <= 0:
            self._chunks_to_pause = self._chunks_between_pauses

    def _num_streams(self, num_decodes: int) -> int:
        """In a pipeline, also those that are in other steps."""
        return len(self._pipeline.streams) if self._pipeline else num_decodes

    def _wanted(self, sequence: Sequence, num_decodes: int) -> int:
        most = min(sequence.longest_chunk, self.longest_chunk(num_decodes))
        most = self._pipeline.chunk(sequence, most) if self._pipeline and most else most
        return self._admitter.images.reach(sequence, most) if sequence.sampling.images else most

    def _ends_step(self, last: Sequence, counts: dict[Sequence, int]) -> bool:
        """Of a pipeline. A prompt that has more chunks shares its step with none that comes after it."""
        assert self._pipeline is not None
        upcoming = islice(self._admitter.waiting, len(self._admitter.free_rows))
        num_left = sum(each.num_new_tokens or each.num_tokens for each in upcoming)
        num_left += sum(each.num_left for each in self._admitter.running.values())
        return last.num_left > 0 or self._pipeline.is_filled(sum(counts.values()), num_left)

    def _turns(self, prompts: list[Sequence], num_decodes: int) -> Iterator[_Turn]:
        """Start and advance each before asking for the next. A short one may come twice."""
        tokens = self._capacity.max_num_batched_tokens - num_decodes
        num_streams = self._num_streams(num_decodes)
        is_due = bool(num_streams) and self._decode_credit_s > 0 and self._chunks_to_pause <= 0
        is_paused = is_due and any(each.num_left > self._long for each in prompts)
        state = self._admitter.state, is_paused, len(prompts), num_streams
        will_look_again = num_streams or (self._pipeline and not self._pipeline.is_empty)
        if tokens <= 0 or (will_look_again and state == self._fruitless):
            return
        self._fruitless = None
        search, prompts = self._admitter.search(), sorted(prompts, key=turn)
        longest = self._long if is_paused else self._capacity.max_model_len
        first = StepBudget(int(_SHORT_SHARE * tokens), self._layer_costs, self._capacity.block_size, _SHORT_SHARE)
        has_found = False
        for each in self._short_ones(search, prompts, first, longest):
            has_found = True
            yield each
        for each in self._in_order(search, prompts, first.rest_of(tokens), longest):
            has_found = True
            yield each
        if not has_found:
            self._fruitless = state

    def _short_ones(self, search: Search, prompts: list[Sequence], budget: StepBudget, longest: int) -> Iterator[_Turn]:
        """The shortest go first, and the further choices of a request last."""
        order = sorted([*prompts, *search.ready], key=turn) if prompts else search.ready
        shorts: list[tuple[bool, int, int, Sequence, Sequence | None]] = []
        before: Sequence | None = None
        passed: Sequence | None = None  # the first of those that could start
        count: int | None = None
        most_ahead = most = 0  # tokens of one request: before this one, and with it
        for place, sequence in enumerate(order if len(order) > 1 else ()):
            if sequence.sampling.priority > order[0].sampling.priority:
                break
            if not (is_further := before is not None and sequence.prompt is before.prompt):
                most_ahead = most
            if sequence.row != NO_ROW:
                count = sequence.num_left
            elif not (is_further and before and before.row == NO_ROW):
                count = search.count_new_tokens(sequence, may_look_up=place < _MOST_LOOKED_UP)
            before = sequence
            if count is None:
                continue
            if _TIMES_SHORTER * count <= most_ahead and count <= longest:
                shorts.append((is_further, count, place, sequence, passed))
            most = max(most, count, self._capacity.max_num_batched_tokens if is_further else 0)
            if passed is None and sequence.row == NO_ROW:
                passed = sequence
        for _, count, _, sequence, passed in sorted(shorts):
            if budget.is_spent:
                return
            if sequence.row != NO_ROW:
                yield _Turn(sequence, None, budget, is_passing=True)
            elif isinstance(hit := search.attempt(sequence, passed, min(longest, _TIMES_SHORTER * count)), Found):
                yield _Turn(sequence, hit, budget, is_passing=True)

    def _in_order(self, search: Search, prompts: list[Sequence], budget: StepBudget, longest: int) -> Iterator[_Turn]:
        """One that cannot start is passed by those that have, and by those that need at most half a step."""
        passed: Sequence | None = None
        small = int(_SHORT_SHARE * self._capacity.max_num_batched_tokens)
        for sequence in merge(sorted([*prompts, *search.started], key=turn), search.in_order(), key=turn):
            if budget.is_spent:
                return
            if sequence.row != NO_ROW:
                if sequence.num_left <= longest:
                    yield _Turn(sequence, None, budget)
            elif passed is None or (sequence.num_new_tokens or sequence.num_tokens) <= small:
                found = search.attempt(sequence, passed, small if passed else longest)
                if isinstance(found, Found):
                    yield _Turn(sequence, found, budget)
                elif found == "blocked":
                    passed = passed or sequence

    def _take_chunk(self, sequence: Sequence, budget: StepBudget, most: int) -> int:
        """Where a state is to be saved on the way, a chunk that is cut short ends with a page."""
        start, block_size = sequence.num_computed_tokens, self._capacity.block_size
        count = budget.take(start, most)
        is_cut = self._cache.states.is_needed and 4 * block_size < count < sequence.longest_chunk
        count -= (start + count) % block_size if is_cut else 0
        budget.overdraw(rest := self.chunk_end(sequence, count) - start - count)
        return count + rest
