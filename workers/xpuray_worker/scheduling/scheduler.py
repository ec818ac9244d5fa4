"""The policy. There are no prefill and decode phases: computed tokens catch up with known tokens."""

from array import array
from collections import deque
from functools import partial
from itertools import islice
from typing import NamedTuple

from xpuray_worker.protocol.messages import (
    AdapterPart,
    Canary,
    Capacity,
    DraftCounts,
    ErrorKind,
    Fetch,
    Load,
    Output,
    Planned,
    Submit,
)
from xpuray_worker.scheduling.adapters import AdapterPlaces
from xpuray_worker.scheduling.admission import LOOKAHEAD_TOKENS, Queue, refusal
from xpuray_worker.scheduling.admitting import Admitter
from xpuray_worker.scheduling.budget import LayerCosts, StepBudget
from xpuray_worker.scheduling.cache import Cache, Hit
from xpuray_worker.scheduling.canary import CanarySteps
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.plan import Admission, Guess, Staging, StepPlan, StepResult, bucket_for
from xpuray_worker.scheduling.sequence import NO_ROW, Sequence
from xpuray_worker.scheduling.speculation.planner import NO_DRAFTS, DraftPlanner, Drafts
from xpuray_worker.scheduling.states import SPARE_SLOT

NOT_FINITE = (
    "The model's logits were not finite (NaN or infinity), so no token was sampled. "
    "In float16 this is usually an overflow: try --dtype bfloat16 or float32."
)
ADAPTER_LOST = "The adapter's weights could not be read back from their temporary file. Load it again."

Portions = list[tuple[Sequence, int]]  # sequences, each with the number of tokens to compute

# Beside a long prompt a stream would get one token for each chunk. So steps of decodes alone come in between.
_DECODE_TIME_A_CHUNK = 1 / 3
_LONG_PROMPT_STEPS = 2  # a prompt is long while it needs more whole steps than this
_SHORT_PROMPT_SHARE = 4  # one is short, and passes, if the prompt under way has this many times as much left


class _Shares(NamedTuple):
    """What the running sequences compute in a step, and what is left of it for those that wait."""

    decodes: Portions
    chunks: Portions
    budget: StepBudget
    reserved: StepBudget  # for short prompts alone
    short: int  # the most new tokens of such a prompt


class Scheduler:
    """`plan` may be called again before the last plan is retired. Plans are retired in order."""

    def __init__(
        self,
        capacity: Capacity,
        *,
        prefix_caching: bool,
        lookahead_tokens: int = LOOKAHEAD_TOKENS,
        layer_costs: LayerCosts | None = None,
    ) -> None:
        self._layer_costs = layer_costs or LayerCosts()
        self._capacity = capacity
        self._block_size = capacity.block_size
        self._cache = Cache(capacity, prefix_caching=prefix_caching)
        self._states = self._cache.states
        self._free_rows = list(reversed(range(capacity.max_num_seqs)))
        self._waiting = Queue()
        self._running: dict[int, Sequence] = {}  # in order of admission
        self._adapters = AdapterPlaces(capacity.max_loras, capacity.max_cpu_loras)
        self._admitter = Admitter(capacity, self._cache, self._adapters, self._waiting, self._running, lookahead_tokens)
        self._decode_credit_s = 0.0
        self._drafts = DraftPlanner(capacity, capacity.speculation) if capacity.speculation else None
        self._num_arrivals = 0
        self._in_flight: deque[tuple[StepPlan, list[Sequence]]] = deque()
        self._refused: list[Output] = []
        self._canary: CanarySteps | None = None
        self._announced: list[Sequence] | None = None
        self._num_steps = self._num_preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._in_flight or self._refused or self._canary)

    @property
    def load(self) -> Load:
        return Load(
            len(self._running),
            len(self._waiting),
            self._cache.num_used_pages,
            self._num_preemptions,
            self._cache.num_queries,
            self._cache.num_hits,
            self._drafts.counts if self._drafts else DraftCounts(),
        )

    def submit(self, request: Submit) -> None:
        for each in request.sequences():
            if (reason := refusal(each, self._capacity)) is None:
                self._num_arrivals += 1
                output = array("i", each.output)
                self._waiting.add(Sequence(each.id, self._num_arrivals, each.sampling, each.prompt, output))
            else:
                self.fail(each.id, reason)

    def ask_canary(self, request: Canary) -> None:
        """Its steps come next. It must have answered before it is asked again."""
        self._canary = CanarySteps(request, self._capacity)

    def take_refusals(self) -> list[Output]:
        refused, self._refused = self._refused, []
        return refused

    def abort(self, sequence_id: int) -> None:
        self._waiting.discard(sequence_id)
        if (sequence := self._running.get(sequence_id)) is not None:
            self._end(sequence)

    def fail(self, sequence_id: int, reason: str, kind: ErrorKind | None = None) -> None:
        self.abort(sequence_id)
        self._refused.append(Output(sequence_id, [], "error", error=reason, error_kind=kind))

    def guided(self) -> list[Sequence]:
        """Those that run or are next in line, and need masks. Whoever makes a mask clears `is_held`."""
        upcoming = islice(self._waiting, self._capacity.max_num_seqs)
        return [sequence for sequence in (*self._running.values(), *upcoming) if sequence.is_guided]

    def masked(self) -> dict[int, Sequence]:
        """Those of the newest plan, by their index in it."""
        plan, sequences = self._in_flight[-1]
        return {index: sequences[index] for index in plan.masked}

    def starting(self) -> list[int]:
        """The sequences that take a row in the next step to be retired."""
        plan, sequences = self._in_flight[0]
        rows = {admission.row for admission in plan.admissions}
        return [sequence.id for sequence in sequences if sequence.row in rows] if rows else []

    def announcement(self) -> Planned | None:
        """Of the newest plan. None if that only decodes the sequences of the one before."""
        plan, sequences = self._in_flight[-1]
        before, self._announced = self._announced, sequences
        if sequences == before and plan.num_decodes == len(sequences):
            return None
        chunks = range(plan.num_decodes, len(sequences))
        ends = [(sequences[index].id, plan.starts[index] + plan.counts[index]) for index in chunks]
        starts = [plan.starts[index] for index in chunks]
        return Planned(plan.step, [sequence.id for sequence in sequences], ends, starts)

    def next_fetch(self) -> Fetch | None:
        """Each is given once, and must be answered through `receive`."""
        return self._adapters.next_fetch(self._waiting)

    def receive(self, part: AdapterPart) -> Staging:
        if not part.count:
            for sequence in [each for each in self._waiting if each.sampling.adapter == part.adapter]:
                self.fail(sequence.id, ADAPTER_LOST)
        self._admitter.look_again()
        return self._adapters.receive(part)

    def plan(self) -> StepPlan | None:
        """The next step, or None when nothing can be done until a step is retired or a request comes."""
        if self._canary and (plan := self._canary.plan(self._num_steps + 1)):
            self._num_steps += 1
            self._in_flight.append((plan, []))
            return plan
        self._cache.slide_windows(self._running.values())
        shares = self._continue_running()
        while not self._has_pages_for(shares):
            if self._in_flight:
                return None  # retiring may free enough, and a victim must have all its tokens on the host
            self._preempt_youngest()
            shares = self._continue_running()

        decodes, chunks = shares.decodes, shares.chunks
        may_draft = self._drafts is not None and not chunks and not self._would_admit(shares)
        drafts = self._choose_drafts(decodes) if may_draft else NO_DRAFTS
        if self._must_wait(decodes, drafts, is_decodes_alone=may_draft):
            return None
        width, reach = drafts.shape.width, self._drafts.reach(drafts.shape) if self._drafts else 1
        for sequence, _ in decodes:
            if reach == 1 and not sequence.slack and sequence.num_computed_tokens % self._block_size:  # as most often
                sequence.num_computed_tokens += 1
            else:
                self._cache.advance(sequence, 1, sequence.slack + reach - 1)
                sequence.slack += width - 1
        for sequence, count in chunks:
            self._cache.advance(sequence, count)
        admissions = [] if may_draft else self._admit(shares)
        if not decodes and not chunks:
            return None
        return self._record(decodes, chunks, admissions, drafts)

    def retire(self, result: StepResult, took_s: float = 0.0) -> list[Output]:
        plan, sequences = self._in_flight.popleft()
        if self._canary and not sequences:
            if (answer := self._canary.retire(result)) is None:
                return []
            self._canary = None
            return [answer]
        for index, scores in result.prompt_logprobs.items():
            sequences[index].prompt_logprobs += scores
        self._count_decode_time(plan, sequences, took_s)
        if self._drafts:
            self._drafts.learn(plan, sequences, result, took_s)
        for sequence, count in zip(sequences, result.counts, strict=False):
            sequence.slack -= plan.width - 1
            sequence.num_known_tokens += count - 1
            sequence.num_computed_tokens += count - 1
        outputs = [
            self._accept(sequences[index], place * plan.width, count, result)
            for place, index in enumerate(plan.all_sampled)
            if not sequences[index].ended and (count := result.counts[index] if result.counts else 1)
        ]
        self._states.retire(result.counts or plan.counts)
        for sequence in sequences:
            sequence.num_steps_in_flight -= 1
            if sequence.ended and not sequence.num_steps_in_flight:
                self._release(sequence)
        return outputs

    def _continue_running(self) -> _Shares:
        """Decodes go first, so a long prompt slows streams and never stops them.

        The oldest prompt comes next. Short ones get up to half of the step, so it still ends.
        """
        decodes: Portions = []
        behind: list[Sequence] = []
        for sequence in self._running.values():
            if sequence.num_known_tokens < sequence.max_len and (not sequence.is_held or _follows_soon(sequence)):
                if sequence.num_known_tokens - sequence.num_computed_tokens == 1:
                    decodes.append((sequence, 1))
                else:
                    behind.append(sequence)
        tokens, longest = self._capacity.max_num_batched_tokens - len(decodes), self._longest_chunk(decodes)
        short = max(
            self._capacity.max_num_batched_tokens // 2, behind[0].num_left // _SHORT_PROMPT_SHARE if behind else 0
        )
        shorts = sorted((each for each in behind[1:] if each.num_left <= short), key=lambda each: each.num_left)
        is_paused = bool(behind and decodes) and self._decode_credit_s > 0 and self._is_long(behind[0])
        reserve = 0
        if behind:
            most = tokens if is_paused else max(tokens // 2, tokens - min(behind[0].longest_chunk, longest))
            reserve = self._wanted_by_short_prompts(shorts, short, longest, most)
        budget = StepBudget(0 if is_paused else tokens - reserve, self._layer_costs, self._block_size)
        reserved = StepBudget(reserve, self._layer_costs, self._block_size, share=0.5)
        order = [(each, budget) for each in behind if each not in shorts] + [(each, reserved) for each in shorts]
        chunks = [(each, self._take_chunk(each, source, longest)) for each, source in order if not source.is_spent]
        return _Shares(decodes, chunks, budget, reserved, short)

    def _wanted_by_short_prompts(self, running: list[Sequence], short: int, longest: int, most: int) -> int:
        wanted = sum(min(each.longest_chunk, longest) for each in running)
        for candidate in islice(self._admitter.candidates(short, only_short=True), len(self._free_rows)):
            if (wanted := wanted + min(candidate.num_new_tokens, longest)) >= most:
                break
        return min(wanted, most)

    def _take_chunk(self, sequence: Sequence, budget: StepBudget, longest: int) -> int:
        """Where a state is to be saved on the way, a chunk that is cut short ends with a page."""
        start, whole = sequence.num_computed_tokens, sequence.longest_chunk
        count = budget.take(start, min(whole, longest))
        is_cut = self._states.is_needed and 4 * self._block_size < count < whole
        return count - (start + count) % self._block_size if is_cut else count

    def _is_long(self, sequence: Sequence) -> bool:
        return sequence.num_left > _LONG_PROMPT_STEPS * self._capacity.max_num_batched_tokens

    def _count_decode_time(self, plan: StepPlan, sequences: list[Sequence], took_s: float) -> None:
        if not plan.num_decodes:
            self._decode_credit_s = 0.0
        elif plan.num_decodes < len(sequences) and self._is_long(sequences[plan.num_decodes]):
            self._decode_credit_s += _DECODE_TIME_A_CHUNK * took_s
        elif self._decode_credit_s > 0:
            self._decode_credit_s -= took_s

    def _would_admit(self, shares: _Shares) -> bool:
        if not shares.reserved.is_spent:
            return True
        if shares.budget.is_spent or not self._free_rows:
            return False
        return next(self._admitter.candidates(shares.short, is_alone=not self._in_flight), None) is not None

    def _choose_drafts(self, decodes: Portions) -> Drafts:
        assert self._drafts is not None
        sequences = [sequence for sequence, _ in decodes]
        return self._drafts.choose(sequences, partial(self._has_room_for_drafts, sequences))

    def _has_room_for_drafts(self, sequences: list[Sequence], reach: int) -> bool:
        """Drafts never take a page that is promised to another sequence, so they cause no preemption."""
        ends = [sequence.num_computed_tokens + sequence.slack + reach for sequence in sequences]
        if max(ends) >= self._capacity.max_model_len:
            return False
        wanted = list(zip(sequences, ends, strict=True))
        if not any(missing := self._cache.pages_missing(wanted)):
            return True
        horizon = self._admitter.horizon
        if all(pages_for(end, self._block_size) <= pages_for(horizon(each), self._block_size) for each, end in wanted):
            return self._cache.fits(missing)
        return self._cache.fits(self._admitter.pages_owed(wanted))

    def _must_wait(self, decodes: Portions, drafts: Drafts, *, is_decodes_alone: bool) -> bool:
        """Whether this step needs to know more of one in flight: a token for its mask, or how many drafts stand.

        Outside a graph the host's lengths choose the kernels' work, and launching takes about as long as the step.
        """
        if not self._in_flight:
            return False
        has_graph = is_decodes_alone and bucket_for(len(decodes), self._capacity.graph_buckets) is not None
        is_plain = drafts.shape.width == 1
        return any(
            (each.is_held and is_plain) or (each.slack and (not has_graph or (is_plain and self._may_overrun(each))))
            for each, _ in decodes
        )

    def _may_overrun(self, sequence: Sequence) -> bool:
        """Whether the drafts in flight could put its next token past the context, or on a page that it is not owed."""
        owed = pages_for(sequence.max_len - 1, self._block_size) * self._block_size
        return sequence.num_known_tokens + sequence.slack > min(owed, self._capacity.max_model_len)

    def _longest_chunk(self, decodes: Portions) -> int:
        return (self._capacity.max_chunk_beside_decodes if decodes else 0) or self._capacity.max_num_batched_tokens

    def _has_pages_for(self, shares: _Shares) -> bool:
        ends = [
            (each, end)
            for each, count in (*shares.decodes, *shares.chunks)
            if (end := each.num_computed_tokens + each.slack + count) > each.num_pages * self._block_size
        ]
        if ends and len(self._cache.pools) > 1:
            self._cache.promise(self._admitter.pages_owed(ends))
        return not ends or self._cache.fits(self._cache.pages_missing(ends))

    def _preempt_youngest(self) -> None:
        """Even the oldest may be reached, if its pages lie scattered over slabs that another group needs."""
        _, victim = self._running.popitem()
        self._release(victim)
        victim.prompt_logprobs = []
        self._waiting.add(victim)
        self._num_preemptions += 1

    def _admit(self, shares: _Shares) -> list[Admission]:
        """Starts waiting sequences while there are rows, tokens and memory for them, the short ones first."""
        admissions, longest = [], self._longest_chunk(shares.decodes)
        for budget, only_short in ((shares.reserved, True), (shares.budget, False)):
            candidates = self._admitter.candidates(shares.short, only_short=only_short, is_alone=not self._in_flight)
            while self._free_rows and not budget.is_spent and (candidate := next(candidates, None)):
                admissions.append(self._start(sequence := candidate.sequence, candidate.hit))
                if len(self._cache.pools) > 1:
                    self._cache.promise(self._admitter.pages_owed())
                self._cache.advance(sequence, count := self._take_chunk(sequence, budget, longest))
                shares.chunks.append((sequence, count))
        return admissions

    def _start(self, sequence: Sequence, hit: Hit) -> Admission:
        self._waiting.discard(sequence.id)
        self._running[sequence.id] = sequence
        sequence.row = self._free_rows.pop()
        self._cache.start(sequence, hit)
        self._adapters.assign(sequence, self._num_arrivals)
        return Admission(sequence.row, sequence.prompt, list(sequence.output), sequence.sampling, sequence.state_slot)

    def _record(self, decodes: Portions, chunks: Portions, admissions: list[Admission], drafts: Drafts) -> StepPlan:
        if self._capacity.max_loras:  # the kernels read an adapter once for its neighbouring tokens
            decodes.sort(key=lambda each: each[0].adapter_slot)
        work = decodes + chunks
        sequences = [sequence for sequence, _ in work]
        restores, saves = self._states.plan(sequences)
        slots = [sequence.adapter_slot for sequence in sequences] if self._capacity.max_loras else []
        later = list(enumerate((sequence for sequence, _ in chunks), len(decodes)))
        sampled = [index for index, sequence in later if sequence.num_computed_tokens == sequence.num_known_tokens]
        width, guesses = drafts.shape.width, drafts.guesses
        slacks = [sequence.slack - (width - 1) for sequence in sequences] if self._drafts else []
        self._num_steps += 1
        plan = StepPlan(
            step=self._num_steps,
            admissions=admissions,
            new_pages=self._cache.take_new_pages(),
            rows=[sequence.row for sequence, _ in work],
            starts=[sequence.num_computed_tokens - count for sequence, count in work],
            counts=[width] * len(decodes) + [count for _, count in chunks],
            num_decodes=len(decodes),
            sampled=sampled,
            scoring=[index for index, sequence in later if sequence.scores_prompt],
            bucket=None if chunks else bucket_for(len(decodes), self._capacity.graph_buckets),
            adapter_loads=self._adapters.take_loads(),
            adapter_slots=slots if any(slots) else [],
            state_restores=restores,
            state_saves=[(sequences[index].state_slot, slot) for index, slot in saves.items() if width == 1],
            masked=[index for index in (*range(len(decodes)), *sampled) if sequences[index].is_guided],
            width=width,
            slacks=slacks if any(slacks) else [],
            draft_passes=drafts.shape.passes,
            guesses=[
                Guess(index, sequence.num_tokens, guesses[sequence][1], guesses[sequence][0])
                for index, sequence in enumerate(sequences if guesses else ())
                if sequence in guesses
            ],
            save_slots=[saves.get(index, SPARE_SLOT) for index in range(len(work))] if saves and width > 1 else [],
        )
        if self._drafts:
            self._drafts.note_plan(plan, sequences)
        for sequence in sequences:
            sequence.num_steps_in_flight += 1
        for index in plan.all_sampled:
            sequences[index].num_known_tokens += 1
            sequences[index].is_held = sequences[index].is_guided
        self._in_flight.append((plan, sequences))
        return plan

    def _accept(self, sequence: Sequence, first: int, count: int, result: StepResult) -> Output:
        """Of the `count` tokens from place `first` of the result, those up to the sequence's end."""
        output = Output(sequence.id, [])
        if sequence.num_tokens == sequence.prompt_len and result.token_ids[first] >= 0:
            output.num_cached_tokens = sequence.num_cached_tokens
            if sequence.scores_prompt:
                output.prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        for token_id in result.token_ids[first : first + count]:
            if token_id < 0:
                self._cache.forget(sequence)  # its pages and its snapshots may hold the NaN
                sequence.failed = True
                output.finish_reason, output.error, output.error_kind = "error", NOT_FINITE, "not_finite"
            else:
                output.token_ids.append(token_id)
                output.finish_reason = sequence.append(token_id)
            if output.finish_reason is not None:
                self._end(sequence)
                break
        if first in result.logprobs and output.token_ids:
            output.logprobs = [result.logprobs[first + place] for place in range(len(output.token_ids))]
        return output

    def _end(self, sequence: Sequence) -> None:
        """A step in flight may still write to the row and the pages. They are freed when it is retired."""
        del self._running[sequence.id]
        sequence.ended = True
        if not sequence.num_steps_in_flight:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self._adapters.release(sequence)
        if self._drafts:
            self._drafts.forget(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW


def _follows_soon(sequence: Sequence) -> bool:
    """Whether its next mask lacks nothing but the token of a step in flight."""
    return sequence.has_quick_masks and sequence.num_known_tokens > sequence.num_tokens
