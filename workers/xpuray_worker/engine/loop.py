"""The loop of rank 0: plan a step, launch it, and only then read the one before."""

import gc
import logging
import time
from collections import deque
from collections.abc import Callable

from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device, open_device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.engine.copying import Copier
from xpuray_worker.engine.encoder.loop import EncoderEngine
from xpuray_worker.engine.encoder.startup import names_an_encoder, start_encoder
from xpuray_worker.engine.startup import Report, start_runner
from xpuray_worker.engine.step_costs import decode_costs
from xpuray_worker.protocol.messages import (
    AdapterPart,
    Canary,
    Fetch,
    FetchImage,
    HostSegment,
    ImageData,
    Load,
    Output,
    Planned,
    Ready,
    StepReport,
    Submit,
    Timing,
    Work,
)
from xpuray_worker.protocol.progress import ProgressPage
from xpuray_worker.running.launched import Launched
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.structured_output.masks import Masks
from xpuray_worker.running.structured_output.vocabulary import Vocabulary
from xpuray_worker.scheduling.copies import Entry
from xpuray_worker.scheduling.host.tier import Order
from xpuray_worker.scheduling.plan import Resume, Staging, StepMasks, StepPlan, StepResult, Verified
from xpuray_worker.scheduling.pooling import PoolingScheduler
from xpuray_worker.scheduling.scheduler import Scheduler
from xpuray_worker.scheduling.sizing import RUNTIME_BYTES
from xpuray_worker.scheduling.work import layer_costs, work_of

POLL_S = 0.001

Shared = StepPlan | StepMasks | Staging | Order | Resume | Verified

logger = logging.getLogger("xpuray")


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        ready: Ready,
        device: Device,
        share: Callable[[Shared], None],
        vocabulary: Vocabulary,
        announce: Callable[[Planned], None] = lambda _: None,
        copier: Copier | None = None,
    ) -> None:
        """`share` hands each plan to the other ranks, and `announce` tells the supervisor who is in it."""
        self.ready = ready
        self.capacity = ready.capacity
        self._runner = runner
        self._device = device
        self._share = share
        self._announce = announce
        self._depth = self.capacity.num_stages + config.async_scheduling
        self._prefix_caching = config.enable_prefix_caching
        self._copier = copier
        self._polled_s = self._asked_s = time.monotonic()
        self._scheduler = self._new_scheduler(copier.store.entries if copier else [])
        self._vocabulary = vocabulary
        self._masks: Masks | None = None  # only while some sequence may be guided
        self._in_flight: deque[tuple[Launched, Work, float]] = deque()  # each with the time of its launch
        self._unsampled: Launched | None = None  # the newest step, while its masks lack the tokens of an earlier one
        self._finished_s = self._took_s = 0.0  # of the last step that was retired

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    @property
    def is_computing(self) -> bool:
        return bool(self._in_flight) or (self._masks is not None and self._masks.are_computing)

    @property
    def is_copying(self) -> bool:
        """Then `step` has something to do, and waits a moment if it has nothing else. It need not be `busy`."""
        return self._scheduler.host.is_copying

    @property
    def load(self) -> Load:
        return self._scheduler.load

    def submit(self, request: Submit) -> None:
        self._scheduler.submit(request)
        if request.sampling.constraint is not None and self._masks is None:
            self._masks = Masks(self._scheduler, self._vocabulary)

    def ask_canary(self, request: Canary) -> None:
        self._scheduler.ask_canary(request)

    def canary_passed(self) -> None:
        self._scheduler.host.canary_passed()

    def abort(self, sequence_id: int) -> None:
        self._scheduler.abort(sequence_id)

    def next_fetch(self) -> Fetch | FetchImage | None:
        """Whoever drives the engine asks after each step, and hands the answer to `receive`, however much later."""
        places = self._scheduler.images
        if places.asked:
            before_s, self._asked_s = self._asked_s, time.monotonic()
            for digest in places.overdue(self._asked_s - before_s):
                self._scheduler.receive_image(digest, is_usable=False)
        if isinstance(fetch := self._scheduler.next_fetch(), FetchImage) and self._runner.images:
            self._runner.images.keep(places.held)
        return fetch

    def receive(self, answer: AdapterPart | ImageData) -> None:
        if isinstance(answer, AdapterPart):
            staging = self._scheduler.receive(answer)
            self._share(staging)
            self._runner.stage(staging)
        elif (span := self._scheduler.images.asked.get(answer.digest)) and self._runner.images:  # or it came too late
            self._scheduler.receive_image(span.digest, is_usable=self._runner.images.stage(span, answer.data))

    def step(self) -> StepReport | None:
        """Launches at most one step and retires at most one. None when it has no news."""
        if self._unsampled:
            self._sample_under_masks(self._unsampled)
            self._order_copies()
        has_copied = self._collect_copies()
        self._update_masks()
        refusals = self._scheduler.take_refusals()
        if (plan := self._scheduler.plan()) is not None:
            launched = self._begin(plan, self._runner.launch)
            if plan.masked and plan.width > 1 and len(self._in_flight) > 1:
                self._unsampled = launched
            elif plan.masked:
                self._sample_under_masks(launched)
        self._order_copies()
        in_flight = self._in_flight
        if in_flight and (plan is None or len(in_flight) >= self._depth or in_flight[0][0].done.query()):
            return self._retire(refusals)
        if not in_flight:
            return self._rest(refusals, has_copied=has_copied)
        return StepReport(refusals, self.load) if refusals else None

    def reset(self) -> None:
        """Forgets every sequence and the device's prefix cache, as after a step that was interrupted half-way."""
        self._in_flight.clear()
        self._unsampled = None
        self._drop_masks()
        if self._copier:
            self._copier.drain()
        self._scheduler = self._new_scheduler(self._scheduler.host.index.entries())

    def close(self) -> None:
        """Gives the device's memory back. The engine cannot be used afterwards."""
        if hasattr(self, "_runner"):
            self._in_flight.clear()
            self._drop_masks()
            if self._copier:
                self._copier.store.close()
            self._copier = self._runner.host_store = None
            del self._runner
            gc.collect()
            self._device.release_memory()

    def _new_scheduler(self, entries: list[Entry]) -> Scheduler:
        costs = layer_costs(self.ready.costs_s, self.ready.mark_shares)
        memory = self._copier.memory(self.ready, entries) if self._copier else None
        return (PoolingScheduler if self.capacity.pools else Scheduler)(
            self.capacity,
            prefix_caching=self._prefix_caching,
            layer_costs=costs,
            host_memory=memory,
            decode_costs=decode_costs(self.ready),
        )

    def _begin(self, plan: StepPlan, launch: Callable[[StepPlan], Launched]) -> Launched:
        if planned := self._scheduler.announcement():
            self._announce(planned)
        work, launched_s = work_of(plan), time.monotonic()
        self._runner.progress.add_work(work)
        self._share(plan)
        self._in_flight.append((launched := launch(plan), work, launched_s))
        return launched

    def _rest(self, refusals: list[Output], *, has_copied: bool) -> StepReport | None:
        """With no step in flight, it waits a moment for a mask or a copy. Those and images have deadlines."""
        if self._masks and self._masks.are_computing:
            self._masks.wait_for_one()
            self._runner.progress.waited_for_masks()
        elif self.is_copying:
            time.sleep(POLL_S)
            self._runner.progress.waited_for_masks()
        elif self._scheduler.images.asked:
            self._runner.progress.waited_for_masks()
        return StepReport(refusals, self.load) if refusals or has_copied else None

    def _order_copies(self) -> None:
        """A copy follows the steps that have been launched, so it waits for one that is launched only in part."""
        if self._copier and not self._unsampled:
            for order in self._scheduler.take_orders():
                self._share(order)
                self._copier.submit(order)

    def _collect_copies(self) -> bool:
        """Whether there was news of them."""
        before_s, self._polled_s = self._polled_s, time.monotonic()
        if not (self._copier and self._copier.is_busy):
            return False
        was_on, reports = self._scheduler.host.is_on, self._copier.poll()
        self._scheduler.note_copies(reports, self._polled_s - before_s)
        if is_switched_off := was_on and not self._scheduler.host.is_on:
            logger.warning(self.load.host.off_reason)
        return bool(reports) or is_switched_off

    def _sample_under_masks(self, launched: Launched) -> None:
        assert self._masks is not None
        self._unsampled, plan = None, launched.plan
        masks = self._masks.for_step(plan, launched.read_drafts() if plan.width > 1 else [], self._took_s)
        self._share(masks)
        self._runner.sample(masks)

    def _retire(self, refusals: list[Output]) -> StepReport:
        """Waits for the oldest step in flight."""
        launched, work, launched_s = self._in_flight.popleft()
        result = self._result_of(launched)
        self._runner.progress.add_work(work, -1)
        began_s, self._finished_s = max(launched_s, self._finished_s), time.monotonic()
        self._took_s = self._finished_s - began_s
        started = self._scheduler.starting()
        outputs = refusals + self._scheduler.retire(result, self._took_s)
        if self._masks:
            self._masks.ask()
        self._order_copies()
        timing = Timing(launched.plan.step, work, self._took_s, 1 + len(self._in_flight), began_s - launched_s)
        return StepReport(outputs, self.load, timing, started)

    def _result_of(self, launched: Launched) -> StepResult:
        return launched.wait()

    def _update_masks(self) -> None:
        if self._masks is not None:
            if self._masks.ask():
                self._masks.collect(self._took_s)
            elif not self.load.num_waiting and not any(each.plan.masked for each, _, _ in self._in_flight):
                self._drop_masks()

    def _drop_masks(self) -> None:
        if self._masks is not None:
            self._masks.close()
            self._masks = None


def start_engine(
    config: EngineConfig,
    report: Report = lambda _: None,
    device: Device | None = None,
    segment: HostSegment | None = None,
) -> Engine | EncoderEngine:
    """An engine of one rank, in this process."""
    device = device or open_device(config.device, 0)
    if config.memory_share_bytes:
        device.keep_within(config.memory_share_bytes, RUNTIME_BYTES)
    engine: Engine | EncoderEngine
    if names_an_encoder(config, report):
        encoder, ready = start_encoder(config, device, report)
        engine = EncoderEngine(config, encoder, ready, device, ProgressPage())
    else:
        runner, ready = start_runner(config, device, Alone(), report, segment)
        vocabulary = Vocabulary(config, ready.capacity.vocab_size)
        copier = Copier(runner.host_store) if runner.host_store else None
        engine = Engine(config, runner, ready, device, lambda _: None, vocabulary, copier=copier)
    for fallback in ready.fallbacks:
        logger.warning(fallback)
    return engine
