"""A stand-in for model and device whose next token is a hash of its context, which it checks against the cache."""

import random
import zlib
from array import array
from functools import partial
from typing import NamedTuple

from xpuray_worker.protocol.messages import Logprobs
from xpuray_worker.scheduling.plan import MAX_TURN_SEQS, Admission, StepResult

VOCAB_SIZE = 23
POISON = VOCAB_SIZE  # a context that holds this token has logits that are not finite
STATES = -1  # in place of a cache group


def next_token(context, seed):
    return -1 if POISON in context else zlib.crc32(array("i", [seed, *context]).tobytes()) % VOCAB_SIZE


def adapted(token, adapter):
    """What the cache holds for a token."""
    return token if adapter is None or token == POISON else token + 100 * (1 + zlib.crc32(adapter.encode()) % 10_000)


def seen(prompt, images):
    """What the cache holds for a prompt: an image's tokens depend on its pixels."""
    tokens = list(prompt)
    for span in images:
        tokens[span.start : span.end] = [50 + zlib.crc32(span.digest) % 10**6 + place for place in range(span.length)]
    return tokens


def score(context):
    return Logprobs(float(next_token(context, 0)), [], [])


def expected_output(prompt, sampling):
    """The oracle: one sequence alone, with no cache. Gives the tokens and the finish reason."""
    prompt, output = seen(prompt, sampling.images), []
    while len(output) < sampling.max_tokens:
        token = next_token([adapted(each, sampling.adapter) for each in prompt + output], sampling.seed)
        if token < 0:
            return output, "error"
        output.append(token)
        if token in sampling.stop_token_ids:
            return output, "stop"
    return output, "length"


class Memory:
    """Slabs. Writing a page or a state destroys whatever another group held in its slab."""

    def __init__(self, groups, num_slabs):
        self._per_slab = [*(group.pages_per_slab for group in groups), 1]
        self._num_slabs = num_slabs
        self._slabs = {}

    def read(self, group, page):
        """None if it was destroyed, or never written."""
        owner, pages = self._slabs.get(self._slab(group, page), (None, None))
        return pages.get(page) if owner == group else None

    def write(self, group, page, content):
        if self._slabs.get(slab := self._slab(group, page), (None,))[0] != group:
            self._slabs[slab] = group, {}
        self._slabs[slab][1][page] = content

    def _slab(self, group, page):
        assert 1 <= page <= self._num_slabs * self._per_slab[group]
        return (page - 1) // self._per_slab[group]


class Row(NamedTuple):
    admission: Admission
    tokens: list[int]
    tables: list[dict[int, int]]  # of each group
    sums: list[int]  # for each position, a hash of the context up to it


class HashModel:
    """Knows nothing but the plans, as a rank does. Every new token is written before any context is read.

    A page is a tuple of its positions' sums, and a state is the sum at its last position.
    Its drafter is a script: `num_right(count)` says how many of `count` drafts are right. By default any number may be.
    """

    def __init__(self, capacity, num_right=None):
        self.capacity = capacity
        self.num_right = num_right or partial(random.Random(0).randint, 0)
        self.next_starts = {}
        self.memory = Memory(capacity.groups, capacity.num_slabs)
        self.rows = {}
        self.slots = {0: None}
        self.parts_missing = {}  # of each adapter on the host
        self.images = {}  # whether each has been encoded

    def stage(self, staging):
        part = staging.part
        assert part.index == 0 or self.parts_missing[part.adapter] == part.count - part.index
        self.parts_missing = {each: self.parts_missing.get(each) for each in staging.kept}
        self.parts_missing[part.adapter] = part.count - part.index - 1
        assert len(self.parts_missing) <= self.capacity.max_cpu_loras

    def _run_canary(self, plan):
        """In the spare row, whose table names one page throughout."""
        assert plan.starts[0] + plan.counts[0] <= self.capacity.block_size and not plan.new_pages
        forced = [token for token, _ in plan.admissions[0].sampling.logit_bias]
        return StepResult(forced or [plan.starts[0]], {0: Logprobs(-1.0, [], [])})

    def run(self, plan, limits=None):
        """`limits` are what late masks leave of the drafts, as in `StepMasks`."""
        return self.open(plan)(limits)

    def open(self, plan):
        """What a pipeline does before earlier steps have run. Gives the function that does the rest."""
        assert sum(plan.counts) <= self.capacity.max_step_tokens
        if plan.rows == [self.capacity.max_num_seqs]:
            return lambda _: self._run_canary(plan)
        self._prepare(plan)
        work = list(zip(plan.rows, self._starts(plan), plan.counts, strict=True))
        self._embed_images(plan, work)
        num_drafts = [self._draft(plan, index, row, start) for index, (row, start, _) in enumerate(work)]
        assert all(start + count <= len(self.rows[row].tokens) for row, start, count in work)  # to embed them
        return partial(self._compute, plan, work, num_drafts)

    def _compute(self, plan, work, num_drafts, limits):
        self._copy_states(plan.state_restores)
        slots = plan.adapter_slots or [0] * len(work)
        assert slots[: plan.num_decodes] == sorted(slots[: plan.num_decodes])
        for (row, start, count), slot in zip(work, slots, strict=True):
            assert self.slots[slot] == self.rows[row].admission.sampling.adapter
            self._write(self.rows[row], start, start + count)
        for row, start, count in work:
            self._attend(self.rows[row], start, start + count)
        if plan.width > 1:
            return self._verify(
                plan, work, [min(n, (limits or {}).get(index, n)) for index, n in enumerate(num_drafts)]
            )

        self._advance_states(plan, work)
        scores = {}
        for index in plan.scoring:
            row, start, count = work[index]
            last = min(start + count, len(self.rows[row].admission.prompt) - 1)
            scores[index] = [score(self._context(row, position + 1)) for position in range(start, last)]
        sampled = []
        for index in plan.all_sampled:
            row, start, count = work[index]
            sampled.append(self._pick(row, start + count))
            self.rows[row].tokens[start + count :] = [max(sampled[-1], 0)]
        return StepResult(sampled, prompt_logprobs=scores)

    def _prepare(self, plan):
        assert len(set(plan.rows)) == len(plan.rows) and max(plan.rows) < self.capacity.max_num_seqs
        assert plan.bucket is None or plan.bucket >= len(plan.rows) == plan.num_decodes
        if plan.token_bucket is not None:
            assert plan.token_bucket in self.capacity.token_buckets and plan.token_bucket >= sum(plan.counts)
            assert plan.num_decodes < len(plan.rows) <= MAX_TURN_SEQS and not plan.scoring
        for admission in plan.admissions:
            tables = [{} for _ in self.capacity.groups]
            self.rows[admission.row] = Row(
                admission, seen(admission.prompt, admission.sampling.images) + admission.output, tables, []
            )
        for new in plan.new_pages:
            assert (new.first + len(new.pages) - 1) * self.capacity.block_size < self.capacity.max_model_len
            self.rows[new.row].tables[new.group].update(enumerate(new.pages, new.first))
        for slot, adapter in plan.adapter_loads:
            assert 1 <= slot <= self.capacity.max_loras and self.parts_missing[adapter] == 0
            self.slots[slot] = adapter
        if plan.width > 1:  # only these shapes have graphs and memory
            speculation, size = self.capacity.speculation, plan.bucket or len(plan.rows)
            assert plan.width in speculation.widths and plan.num_decodes == len(plan.rows) and not plan.state_saves
            assert size <= speculation.max_rows and size * plan.width <= speculation.max_tokens
            assert plan.draft_passes in (0, max((n for n in speculation.draft_lengths if n < plan.width), default=0))
            assert all(len(guess.token_ids) <= 2 * speculation.widths[-1] for guess in plan.guesses)
        else:
            assert not (plan.draft_passes or plan.guesses or plan.save_slots)

    def _embed_images(self, plan, work):
        """Each token of an image, and no other, gets its own embedding."""
        wanted, given, offset = {}, {}, 0
        for row, start, count in work:
            for span in self.rows[row].admission.sampling.images:
                assert start >= span.end or not (plan.bucket or plan.token_bucket)
                assert not (self.capacity.images_attend_both_ways and span.start < start + count < span.end)
                own = range(max(start, span.start), min(start + count, span.end))
                wanted |= {offset + position - start: (span, position - span.start) for position in own}
            offset += count
        for part in plan.images:
            assert self.images[part.span.digest] != part.is_new
            self.images[part.span.digest] = True
            given |= {part.offset + place: (part.span, part.first + place) for place in range(part.count)}
        assert given == wanted

    def _starts(self, plan):
        """Where drafts are in flight, only the device knows. A late mask can leave it one short of the plan."""
        assert not plan.slacks or plan.bucket is not None
        starts = list(plan.starts)
        for index, slack in enumerate(plan.slacks):
            if slack:
                starts[index] = self.next_starts[plan.rows[index]]
                assert -1 <= starts[index] - plan.starts[index] <= slack
        return starts

    def _draft(self, plan, index, row, start):
        """Fills the step's width after the row's last token, and returns how many of those tokens are drafts."""
        if plan.width == 1:
            return 0
        admission, tokens, tables, _ = self.rows[row]
        assert len(tokens) == start + 1
        drafts = []
        if plan.draft_passes:
            last = start + max(1, self.capacity.speculation.drafter_reach) - 1
            assert last < self.capacity.max_model_len and all(
                last // self.capacity.block_size in each for each in tables
            )
            if self.capacity.num_stages > 1:
                self._spoil(tables, start, last + 1)
            num_right = self.num_right(plan.draft_passes)
            for offset in range(plan.draft_passes):
                context = [adapted(each, admission.sampling.adapter) for each in tokens + drafts]
                drafts.append((next_token(context, admission.sampling.seed) + (offset == num_right)) % VOCAB_SIZE)
        for guess in plan.guesses:
            since = tokens[guess.start :]
            if guess.index == index and guess.token_ids[: len(since)] == since and guess.token_ids[len(since) :]:
                drafts = guess.token_ids[len(since) :][: plan.width - 1]
        tokens += (drafts + [0] * plan.width)[: plan.width - 1]
        return len(drafts)

    def _spoil(self, tables, start, end):
        """As the drafter's passes do to whatever these positions of the pages held."""
        size = self.capacity.block_size
        for group, table in enumerate(tables):
            for position in range(start, end):
                content = list(self.memory.read(group, page := table[position // size]) or [None] * size)
                content[position % size] = None
                self.memory.write(group, page, tuple(content))

    def _verify(self, plan, work, num_drafts):
        token_ids, standing = [], []
        for (row, start, _), limit in zip(work, num_drafts, strict=True):
            tokens, picks = self.rows[row].tokens, []
            while len(picks) <= limit and picks == tokens[start + 1 : start + 1 + len(picks)]:
                picks.append(self._pick(row, start + 1 + len(picks)))
            tokens[start + 1 :] = [max(each, 0) for each in picks]
            token_ids += picks + [POISON] * (plan.width - len(picks))
            standing.append((row, start, len(picks)))
            self.next_starts[row] = start + len(picks)
        self._advance_states(plan, standing)
        for (row, start, count), slot in zip(standing, plan.save_slots, strict=False):
            ends = [end for end in range(start + 1, start + count + 1) if end % self.capacity.block_size == 0]
            if slot and ends:
                self.memory.write(STATES, slot, self.rows[row].sums[ends[-1] - 1])
        return StepResult(token_ids, counts=[count for *_, count in standing])

    def _advance_states(self, plan, work):
        state_slots = [self.rows[row].admission.state_slot for row in plan.rows if self.capacity.num_state_slots]
        for save in plan.prefix_saves:  # each is one more sequence
            row, start, count = work[save.index]
            assert 0 < save.count < count
            work, state_slots = [*work, (row, start, save.count)], [*state_slots, save.slot]
        assert len({save.index for save in plan.prefix_saves}) == len(plan.prefix_saves)
        assert len(set(state_slots)) == len(state_slots)
        for (row, start, count), slot in zip(work, state_slots, strict=False):
            sums = self.rows[row].sums
            assert start == 0 or self.memory.read(STATES, slot) == sums[start - 1]
            self.memory.write(STATES, slot, sums[start + count - 1])
        self._copy_states(plan.state_saves)

    def _copy_states(self, copies):
        for target, state in [(target, self.memory.read(STATES, source)) for source, target in copies]:
            assert state is not None
            self.memory.write(STATES, target, state)

    def _pick(self, row, length):
        return next_token(self._context(row, length), self.rows[row].admission.sampling.seed)

    def _context(self, row, length):
        tokens, adapter = self.rows[row].tokens[:length], self.rows[row].admission.sampling.adapter
        return tokens if adapter is None else [adapted(token, adapter) for token in tokens]

    def _write(self, row, start, end):
        assert end <= min(len(row.tokens), self.capacity.max_model_len)
        sums, size = row.sums, self.capacity.block_size
        del sums[start:]
        for token in row.tokens[len(sums) : end]:
            sums.append(hash((sums[-1] if sums else 0, adapted(token, row.admission.sampling.adapter))))
        for group, table in enumerate(row.tables):
            for first in range(start - start % size, end, size):
                content = list(self.memory.read(group, page := table[first // size]) or [None] * size)
                low, high = max(start, first), min(end, first + size)
                content[low - first : high - first] = sums[low:high]
                self.memory.write(group, page, tuple(content))

    def _attend(self, row, start, end):
        """A window reads no more than a drafter's would, which starts one token before the step."""
        size = self.capacity.block_size
        for group, (table, kind) in enumerate(zip(row.tables, self.capacity.groups, strict=True)):
            seen = 0 if kind.window is None else max(0, start - kind.window)
            pages = (self.memory.read(group, table[first // size]) for first in range(seen - seen % size, end, size))
            found = [each for page in pages for each in page or ()]
            assert found[seen % size :][: end - seen] == row.sums[seen:end]
