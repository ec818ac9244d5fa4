"""Drives the scheduler as the engine does, with no device."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tests.support.hash_model import POISON, VOCAB_SIZE, HashModel, expected_output
from xpuray_worker.protocol.messages import (
    AdapterPart,
    CacheGroup,
    Capacity,
    FetchImage,
    ImageSpan,
    Sampling,
    Speculation,
    Submit,
)
from xpuray_worker.scheduling.cache import most_pages_held
from xpuray_worker.scheduling.images.places import held_tokens
from xpuray_worker.scheduling.plan import StepPlan
from xpuray_worker.scheduling.scheduler import Scheduler

PARTS_OF_AN_ADAPTER = 2
LOST = b"lost"  # an image whose digest begins so is never given


def capacity_of(*, rows=4, tokens=16, block_size=4, pages=64, context=None, chunk=0, groups=None, states=0):
    """Its one budget is enough for so many `pages` in every group, and so many `states`."""
    groups = groups or (CacheGroup(),)
    slabs = states + sum(-(-pages // group.pages_per_slab) for group in groups)
    return Capacity(
        max_model_len=context or pages * block_size,
        max_num_seqs=rows,
        max_num_batched_tokens=tokens,
        block_size=block_size,
        num_pages=slabs * groups[0].pages_per_slab,
        num_state_slots=slabs if states else 0,
        groups=groups,
        vocab_size=VOCAB_SIZE,
        max_chunk_beside_decodes=chunk,
        graph_buckets=(1, 2, 4),
        token_buckets=(8, 32),
    )


def with_slabs(capacity, num_more, has_states=False):
    """With so many more than one sequence of the longest context needs."""
    counts = zip(most_pages_held(capacity), capacity.groups, strict=True)
    slabs = num_more + has_states + sum(-(-count // group.pages_per_slab) for count, group in counts)
    return replace(capacity, num_pages=slabs * capacity.groups[0].pages_per_slab, num_state_slots=has_states * slabs)


def speculation_of(*widths, has_drafter=True, matches_text=False, is_adaptive=False, tokens=64, rows=32, reach=0):
    return Speculation(
        method="auto",
        widths=widths,
        max_tokens=tokens,
        max_rows=rows,
        is_adaptive=is_adaptive,
        match_lengths=(1, 24) if matches_text else None,
        drafter="mtp" if has_drafter else None,
        draft_lengths=tuple(width - 1 for width in widths if width <= max(8, widths[0])) if has_drafter else (),
        drafter_reach=reach if has_drafter else 0,
    )


def random_speculation(rng, tokens):
    """For steps of up to so many tokens."""
    is_adaptive, has_drafter = rng.random() < 0.4, rng.random() < 0.8
    return speculation_of(
        *((2, 3, 5, 9) if is_adaptive else [rng.randint(2, 6)]),
        has_drafter=has_drafter,
        matches_text=not has_drafter or rng.random() < 0.4,
        is_adaptive=is_adaptive,
        tokens=tokens,
        rows=rng.choice([2, 32, 32]),
        reach=rng.choice([0, 0, 7]),
    )


class Bench:
    """The real scheduler over the hash model, with up to `depth` steps in flight."""

    def __init__(self, capacity, depth=2, num_right=None, host=None, **options):
        self.host, self.items_a_step = host, None  # a `FakeHost`, and the most that each of its ranks copies
        self._settings = capacity, num_right, {"prefix_caching": True} | options
        self.restart()
        self.limits = lambda plan: None  # of the masks that are late
        self.time_s = lambda plan: 0.0
        self.has_arrived = lambda: True  # an image that was asked for
        self.depth = depth
        self.plans = []
        self.fetches = []
        self.outputs = defaultdict(list)

    def restart(self, **trust):
        """A new group, which has nothing of the last but host memory."""
        capacity, num_right, options = self._settings
        self.scheduler = Scheduler(capacity, host_memory=self.host and self.host.open(**trust), **options)
        self.model = HashModel(capacity, num_right)
        self.in_flight = deque()

    def order_copies(self):
        if self.host:
            self.host.submit(self.scheduler.take_orders(), self.model.memory)

    def step(self):
        if self.host:
            self.scheduler.note_copies(self.host.work(self.model.memory, self.items_a_step), 0.0)
        outputs = self.scheduler.take_refusals()
        for output in outputs + self._plan_and_retire():
            self.outputs[output.id].append(output)
        while isinstance(fetch := self.scheduler.next_fetch(), FetchImage):
            self.fetches.append(fetch)
        if fetch:
            self.fetches.append(fetch)
            self.model.stage(self.scheduler.receive(AdapterPart(fetch.adapter, fetch.index, PARTS_OF_AN_ADAPTER)))
        if self.scheduler.images.asked:
            self._give_images()

    def _give_images(self):
        places = self.scheduler.images
        assert sum(each.length for each in (places.held | places.asked).values()) <= held_tokens(self.model.capacity)
        self.model.images = {digest: self.model.images[digest] for digest in places.held}
        for digest in [each for each in places.asked if self.has_arrived()]:
            self.model.images[digest] = False
            self.scheduler.receive_image(digest, is_usable=not digest.startswith(LOST))
        for output in self.scheduler.take_refusals():  # the engine would take another step for them
            self.outputs[output.id].append(output)
            self.order_copies()

    def _plan_and_retire(self):
        if (plan := self.scheduler.plan()) is not None:
            self.plans.append(plan)
            self.in_flight.append((self.model.run(plan, self.limits(plan)), self.time_s(plan)))
        self.order_copies()
        if not self.in_flight or (plan is not None and len(self.in_flight) < self.depth):
            return []
        outputs = self.scheduler.retire(*self.in_flight.popleft())
        self.order_copies()
        return outputs

    def finish(self):
        self.order_copies()
        for _ in range(20_000):
            if not (self.scheduler.busy or (self.host and (self.host.is_busy or self.scheduler.host.is_copying))):
                assert self.scheduler.load.num_used_pages == 0
                assert (slabs := self.scheduler.host.index.slabs).num_free == slabs.num_slabs
                return
            self.step()
        raise AssertionError("the requests never ended")

    def tokens(self, sequence_id):
        return [token for output in self.outputs[sequence_id] for token in output.token_ids]


@dataclass
class Opened:
    plan: StepPlan
    compute: Callable
    orders: list  # that wait behind it


class PipelineBench(Bench):
    """A step is opened as it is planned, and computed only just before it is retired."""

    def __init__(self, capacity, depth=None, *others, **options):
        super().__init__(capacity, depth or capacity.num_stages + 1, *others, **options)
        self.is_back = lambda: True  # the oldest step, from the earlier stages

    def order_copies(self):
        if self.host and self.in_flight:
            self.in_flight[-1].orders += self.scheduler.take_orders()
        else:
            super().order_copies()

    def _plan_and_retire(self):
        while len(self.in_flight) < self.depth and (plan := self.scheduler.plan()) is not None:
            assert not plan.slacks
            self.plans.append(plan)
            self.in_flight.append(Opened(plan, self.model.open(plan), []))
            self.order_copies()
        self.order_copies()
        if not (self.in_flight and self.is_back()):
            return []
        step = self.in_flight.popleft()
        result = step.compute(self.limits(step.plan))
        if self.host:
            self.host.submit(step.orders, self.model.memory)
        outputs = self.scheduler.retire(result, self.time_s(step.plan))
        self.order_copies()
        return outputs


def random_places(rng, capacity):
    """For images, as starts and lengths. Prompts that share them can also share a prefix."""
    places, end = [], 0
    while end < capacity.max_model_len:
        places.append((end + rng.choice([0, 1, 2, 9]), rng.randint(1, capacity.max_image_tokens)))
        end = sum(places[-1])
    return places


def random_images(rng, prompt, places):
    names = rng.choice([[b"a"], [b"a"] * 9 + [b"b"], [b"a"] * 9 + [LOST], [b"%d" % each for each in range(30)]])
    fitting = [place for place in places if sum(place) < len(prompt)] if rng.random() < 0.8 else []
    return tuple(ImageSpan(rng.choice(names) + bytes([size]), start, size, (1, size)) for start, size in fitting)


def random_request(rng, number, capacity, stems, adapter=None, image_places=()):
    room = capacity.max_model_len
    prompt = rng.choice(stems)[: rng.randrange(room - 1)] + rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 6))
    prompt = prompt[: room - 1]
    if rng.random() < 0.05:
        prompt[-1] = POISON
    sampling = Sampling(
        max_tokens=rng.randint(1, room - len(prompt)),
        seed=rng.randrange(3),
        stop_token_ids=tuple(rng.sample(range(VOCAB_SIZE), rng.randrange(2))),
        prompt_logprobs=0 if rng.random() < 0.2 else None,
        adapter=adapter,
        query_len=len(prompt) * (number % 4) // 3,
        images=random_images(rng, prompt, image_places) if image_places else (),
    )
    whole, _ = expected_output(prompt, sampling)
    resumed = whole[: rng.randrange(len(whole))] if whole and rng.random() < 0.2 else []
    stems.append(prompt[:-1] + whole)
    return Submit(number, prompt, sampling, resumed)
