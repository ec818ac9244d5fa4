"""The policy. There are no prefill and decode phases: computed tokens catch up with known tokens."""

from array import array
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import islice

from xpuray_worker.protocol.messages import (
    AdapterPart,
    Canary,
    Capacity,
    DraftCounts,
    ErrorKind,
    Fetch,
    FetchImage,
    Load,
    Output,
    Planned,
    Submit,
)
from xpuray_worker.scheduling.adapters import AdapterPlaces
from xpuray_worker.scheduling.admission import LOOKAHEAD_TOKENS, Queue, refusal
from xpuray_worker.scheduling.admitting import Admitter
from xpuray_worker.scheduling.budget import DecodeCosts, LayerCosts
from xpuray_worker.scheduling.cache import Cache, Hit
from xpuray_worker.scheduling.canary import CanarySteps
from xpuray_worker.scheduling.copies import Copied
from xpuray_worker.scheduling.host.tier import HostMemory, HostTier, Order
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.pipeline import Pipeline
from xpuray_worker.scheduling.plan import Admission, Staging, StepPlan, StepResult, bucket_for
from xpuray_worker.scheduling.prompt_keys import PromptKeys
from xpuray_worker.scheduling.sequence import NO_ROW, Sequence
from xpuray_worker.scheduling.sharing import Portions, StepSharing
from xpuray_worker.scheduling.speculation.planner import NO_DRAFTS, DraftPlanner, Drafts
from xpuray_worker.scheduling.states import SPARE_SLOT

NOT_FINITE = (
    "The model's logits were not finite (NaN or infinity), so no token was sampled. "
    "In float16 this is usually an overflow: try --dtype bfloat16 or float32."
)
ADAPTER_LOST = "The adapter's weights could not be read back from their temporary file. Load it again."
IMAGE_LOST = "The pixels of an image did not reach the workers. Send the request again."


class Scheduler:
    """`plan` may be called again before the last plan is retired. Plans are retired in order."""

    def __init__(
        self,
        capacity: Capacity,
        *,
        prefix_caching: bool,
        lookahead_tokens: int = LOOKAHEAD_TOKENS,
        layer_costs: LayerCosts | None = None,
        host_memory: HostMemory | None = None,
        decode_costs: DecodeCosts | None = None,
    ) -> None:
        self._capacity = capacity
        self._block_size = capacity.block_size
        self._cache = Cache(capacity, prefix_caching=prefix_caching)
        self._states = self._cache.states
        self.host = HostTier(capacity, self._cache, host_memory if prefix_caching else None)
        self._waiting = Queue()
        self._keys = PromptKeys()
        self._running: dict[int, Sequence] = {}  # in order of admission
        self._adapters = AdapterPlaces(capacity.max_loras, capacity.max_cpu_loras)
        self._admitter = Admitter(
            capacity, self._cache, self.host, self._adapters, self._waiting, self._running, lookahead_tokens
        )
        self.images = self._admitter.images
        self._in_flight: deque[tuple[StepPlan, list[Sequence]]] = deque()
        self._pipeline = Pipeline(capacity, decode_costs, self._in_flight) if capacity.num_stages > 1 else None
        self._sharing = StepSharing(capacity, self._cache, self._admitter, layer_costs or LayerCosts(), self._pipeline)
        self._admissions: list[Admission] = []  # of the step that is being planned
        self._drafts = DraftPlanner(capacity, capacity.speculation, self._pipeline) if capacity.speculation else None
        self._num_arrivals = 0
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
            self.host.load,
        )

    def submit(self, request: Submit) -> None:
        for each in request.sequences():
            if (reason := refusal(each, self._capacity)) is None:
                self._num_arrivals += 1
                output = array("i", each.output)
                sequence = Sequence(each.id, self._num_arrivals, each.sampling, each.prompt, output, self._keys)
                self._waiting.add_new(sequence)
            else:
                self.fail(each.id, reason)

    def ask_canary(self, request: Canary) -> None:
        """Its steps come next. It must have answered before it is asked again."""
        self._canary = CanarySteps(request, self._capacity)
        self.host.canary_asked()

    def take_refusals(self) -> list[Output]:
        refused, self._refused = self._refused, []
        return refused

    def abort(self, sequence_id: int) -> None:
        self._waiting.discard(sequence_id)
        self.images.forget(sequence_id)
        if (sequence := self._running.get(sequence_id)) is not None:
            self._end(sequence)

    def fail(self, sequence_id: int, reason: str, kind: ErrorKind | None = None) -> None:
        self.abort(sequence_id)
        self._refused.append(Output(sequence_id, [], "error", error=reason, error_kind=kind))

    def guided(self) -> list[Sequence]:
        """Those that run or are next in line, and need masks. Whoever makes a mask clears `is_held`."""
        upcoming = islice(self._waiting, self._capacity.max_num_seqs)
        return [sequence for sequence in (*self._running.values(), *upcoming) if sequence.is_guided]

    def masked(self, plan: StepPlan) -> dict[int, Sequence]:
        """Those of a plan in flight, by their index in it."""
        sequences = next(own for each, own in self._in_flight if each is plan)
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

    def next_fetch(self) -> Fetch | FetchImage | None:
        """Each is given once, and must be answered through `receive` or `receive_image`."""
        return self._adapters.next_fetch(self._waiting) or (self.images.next_fetch() if self.images.wanting else None)

    def receive_image(self, digest: bytes, *, is_usable: bool) -> None:
        for sequence in self.images.receive(digest, is_usable=is_usable):
            self.fail(sequence.id, IMAGE_LOST, "unavailable")
        self._admitter.look_again()

    def receive(self, part: AdapterPart) -> Staging:
        if not part.count:
            for sequence in [each for each in self._waiting if each.sampling.adapter == part.adapter]:
                self.fail(sequence.id, ADAPTER_LOST)
        self._admitter.look_again()
        return self._adapters.receive(part)

    def take_orders(self) -> list[Order]:
        """For the ranks' stores of host memory, once every step that is planned has been launched."""
        return self.host.take_orders(is_pressed=bool(self._waiting) or not self._in_flight)

    def note_copies(self, reports: list[Copied], elapsed_s: float) -> None:
        """Just before `plan`, so that requests get the memory that comes free before more saves do."""
        if self.host.receive(reports, elapsed_s):
            self._admitter.look_again()

    def plan(self) -> StepPlan | None:
        """The next step, or None when nothing can be done until a step is retired or a request comes."""
        if self._canary and self._pipeline and self._in_flight:
            return None  # each of its steps takes the spare row anew as it is opened
        if self._canary and (plan := self._canary.plan(self._num_steps + 1)):
            self._num_steps += 1
            self._in_flight.append((plan, []))
            return plan
        self._cache.slide_windows(self._running.values())
        decodes, prompts = self._continue_running()
        while not self._has_pages_for(decodes, prompts):
            if self._in_flight or self.host.is_copying:
                return None  # retiring may free enough, and a victim must have all its tokens on the host
            self._preempt_youngest()
            decodes, prompts = self._continue_running()

        is_alone = bool(self._drafts or self._pipeline) and not self._sharing.has_work(prompts, len(decodes))
        if is_alone and self._pipeline:
            decodes = self._pipeline.batch(decodes)
        drafts = self._choose_drafts(decodes) if is_alone else NO_DRAFTS
        if self._must_wait(decodes, drafts, is_decodes_alone=is_alone):
            return None
        width, reach = drafts.shape.width, self._drafts.reach(drafts.shape) if self._drafts else 1
        for sequence in decodes:
            if reach == 1 and not sequence.slack and sequence.num_computed_tokens % self._block_size:  # as most often
                sequence.num_computed_tokens += 1
            else:
                self._cache.advance(sequence, 1, sequence.slack + reach - 1)
                sequence.slack += width - 1
        chunks = [] if is_alone else self._sharing.share(prompts, len(decodes), self._start)
        return self._record(decodes, chunks, drafts) if decodes or chunks else None

    def retire(self, result: StepResult, took_s: float = 0.0) -> list[Output]:
        plan, sequences = self._in_flight.popleft()
        if self._canary and not sequences:
            if (answer := self._canary.retire(result)) is None:
                return []
            self._canary = None
            return [answer]
        for index, scores in result.prompt_logprobs.items():
            sequences[index].prompt_logprobs += scores
        self._sharing.note_step(plan, sequences, took_s)
        if self._pipeline:
            self._pipeline.note_step(plan)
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
        self.host.retire(sequences, result.counts or plan.counts, took_s)
        for sequence in sequences:
            sequence.num_steps_in_flight -= 1
            if sequence.ended and not sequence.num_steps_in_flight:
                self._release(sequence)
        return outputs

    def _continue_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """Decodes and prompts. Decodes go first, so a long prompt slows streams and never stops them."""
        running: Iterable[Sequence] = self._running.values()
        if self.images.wanting:
            running = [each for each in running if self.images.reach(each, 1)]
        if self._pipeline:
            return self._pipeline.continue_running(running)
        decodes: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in running:
            if sequence.num_known_tokens < sequence.max_len and (not sequence.is_held or _follows_soon(sequence)):
                (decodes if sequence.num_known_tokens - sequence.num_computed_tokens == 1 else prompts).append(sequence)
        return decodes, prompts

    def _choose_drafts(self, decodes: list[Sequence]) -> Drafts:
        if not self._drafts or (self._pipeline and not self._pipeline.allows_drafts):
            return NO_DRAFTS
        return self._drafts.choose(decodes, partial(self._admitter.has_room_for_drafts, decodes))

    def _must_wait(self, decodes: list[Sequence], drafts: Drafts, *, is_decodes_alone: bool) -> bool:
        """Whether this step needs to know more of one in flight: a token for its mask, or how many drafts stand.

        Outside a graph the host's lengths choose the kernels' work, and launching takes about as long as the step.
        """
        if not self._in_flight:
            return False
        has_graph = is_decodes_alone and bucket_for(len(decodes), self._capacity.graph_buckets) is not None
        is_plain = drafts.shape.width == 1
        return any(
            (each.is_held and is_plain) or (each.slack and (not has_graph or (is_plain and self._may_overrun(each))))
            for each in decodes
        )

    def _may_overrun(self, sequence: Sequence) -> bool:
        """Whether the drafts in flight could put its next token past the context, or on a page that it is not owed."""
        owed = pages_for(sequence.max_len - 1, self._block_size) * self._block_size
        return sequence.num_known_tokens + sequence.slack > min(owed, self._capacity.max_model_len)

    def _has_pages_for(self, decodes: list[Sequence], prompts: list[Sequence]) -> bool:
        """Whichever way the prompts share the step."""
        if not prompts and len(self._cache.pools) == 1 and self._cache.slabs.num_free >= len(decodes):
            return True
        size, longest = self._block_size, self._sharing.longest_chunk(len(decodes))
        ends = [
            (each, end)
            for each in decodes
            if (end := each.num_computed_tokens + each.slack + 1) > each.num_pages * size
        ]
        ends += [(each, self._sharing.chunk_end(each, min(each.longest_chunk, longest))) for each in prompts]
        if ends:
            self._admitter.promise_pages(ends)
        return not ends or self._cache.fits(self._cache.pages_missing(ends))

    def _preempt_youngest(self) -> None:
        """Even the oldest may be reached, if its pages lie scattered over slabs that another group needs."""
        _, victim = self._running.popitem()
        self._release(victim)
        self.images.forget(victim.id)
        victim.prompt_logprobs, victim.num_new_tokens = [], 0
        self._waiting.add(victim)
        self._num_preemptions += 1

    def _start(self, sequence: Sequence, hit: Hit) -> None:
        self._waiting.discard(sequence.id)
        self._running[sequence.id] = sequence
        sequence.row = self._admitter.free_rows.pop()
        self._cache.start(sequence, hit)
        self.host.start(sequence)
        self._admitter.promise_pages()
        self._adapters.assign(sequence, self._num_arrivals)
        output = list(sequence.output)
        self._admissions.append(
            Admission(sequence.row, sequence.prompt, output, sequence.sampling, sequence.state_slot)
        )

    def _record(self, decodes: list[Sequence], chunks: Portions, drafts: Drafts) -> StepPlan:
        if self._capacity.max_loras:  # the kernels read an adapter once for its neighbouring tokens
            decodes.sort(key=lambda each: each.adapter_slot)
        sequences = decodes + [sequence for sequence, _ in chunks]
        admissions, self._admissions = self._admissions, []
        slots = [sequence.adapter_slot for sequence in sequences] if self._capacity.max_loras else []
        later = list(enumerate((sequence for sequence, _ in chunks), len(decodes)))
        sampled = [index for index, sequence in later if sequence.num_computed_tokens == sequence.num_known_tokens]
        width = drafts.shape.width
        slacks = [sequence.slack - (width - 1) for sequence in sequences] if self._drafts else []
        starts = [sequence.num_computed_tokens - 1 for sequence in decodes]
        starts += [sequence.num_computed_tokens - count for sequence, count in chunks]
        restores, saves, prefix_saves = self._states.plan(sequences, starts)
        self._num_steps += 1
        plan = StepPlan(
            step=self._num_steps,
            admissions=admissions,
            new_pages=self._cache.take_new_pages(),
            rows=[sequence.row for sequence in sequences],
            starts=starts,
            counts=[width] * len(decodes) + [count for _, count in chunks],
            num_decodes=len(decodes),
            sampled=sampled,
            scoring=[index for index, sequence in later if sequence.scores_prompt],
            bucket=None if chunks else bucket_for(len(decodes), self._capacity.graph_buckets),
            token_bucket=self._sharing.token_bucket(len(decodes), chunks),
            adapter_loads=self._adapters.take_loads(),
            adapter_slots=slots if any(slots) else [],
            state_restores=restores,
            state_saves=[(sequences[index].state_slot, slot) for index, slot in saves.items() if width == 1],
            prefix_saves=prefix_saves,
            masked=[index for index in (*range(len(decodes)), *sampled) if sequences[index].is_guided],
            width=width,
            slacks=slacks if any(slacks) else [],
            draft_passes=drafts.shape.passes,
            guesses=drafts.guesses_in(sequences),
            save_slots=[saves.get(index, SPARE_SLOT) for index in range(len(sequences))] if saves and width > 1 else [],
            images=self.images.take_parts(chunks, len(decodes)),
        )
        if self._drafts:
            self._drafts.note_plan(plan, sequences)
        for sequence in sequences:
            sequence.num_steps_in_flight += 1
        for sequence in decodes + [sequences[index] for index in sampled]:
            sequence.num_known_tokens += 1
            sequence.is_held = sequence.is_guided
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
                self.host.forget(sequence)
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
        self.host.release(sequence)
        self._adapters.release(sequence)
        if self._drafts:
            self._drafts.forget(sequence)
        self._admitter.free_rows.append(sequence.row)
        self._admitter.look_again()
        sequence.row = NO_ROW


def _follows_soon(sequence: Sequence) -> bool:
    """Whether its next mask lacks nothing but the token of a step in flight."""
    return sequence.has_quick_masks and sequence.num_known_tokens > sequence.num_tokens
