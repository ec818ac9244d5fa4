"""One group under watch, from its launch to its fault."""

import asyncio
import logging
from collections.abc import Callable

from xpuray.lora.spool import Spool
from xpuray.metrics.snapshot import Prefill
from xpuray.supervision import canary
from xpuray.supervision.blame import Hold, Verdict, Witness
from xpuray.supervision.drafter_watch import DrafterWatch
from xpuray.supervision.executor import Executor
from xpuray.supervision.journal import Entry
from xpuray.supervision.link_use import LinkUse
from xpuray.supervision.observations import Diagnostics, RankStatus
from xpuray.supervision.open_images import OpenImages
from xpuray.supervision.pace import Pace
from xpuray.supervision.pipeline import Pipeline
from xpuray.supervision.planned_steps import PlannedSteps
from xpuray.supervision.predictor import Predictor
from xpuray.supervision.streams import Streams
from xpuray.supervision.trust import Trust
from xpuray.supervision.watchdog import GRAPH_PHASES, READY, Watchdog
from xpuray_worker.protocol.messages import (
    CANARY_ID,
    Canary,
    CanaryPassed,
    Failed,
    Fetch,
    FetchImage,
    FromRank,
    Load,
    Loading,
    Output,
    Planned,
    Ready,
    Rendezvous,
    StepReport,
    Timing,
    Work,
)
from xpuray_worker.protocol.progress import TIME_SCALE

TICK_S = 0.25
SETTLE_S = 0.25 * TIME_SCALE  # for the last words of the other ranks

logger = logging.getLogger(__name__)


class FaultError(Exception):
    def __init__(self, kind: str, symptom: str = "", hold: Hold | None = None) -> None:
        super().__init__(symptom)
        self.kind = kind
        self.symptom = symptom
        self.hold = hold


class GroupMonitor:
    """Its waits raise `FaultError` as soon as the group fails or hangs."""

    def __init__(
        self,
        executor: Executor,
        spool: Spool,
        images: OpenImages,
        previous: "GroupMonitor | None",
        streams: Streams,
        on_slowness: Callable[[Verdict], None],
    ) -> None:
        self._placements = executor.placements
        self._spool = spool
        self._images = images
        self._streams = streams
        self._on_slowness = on_slowness
        self._clock = asyncio.get_running_loop().time
        self._changed = asyncio.Event()
        self._pipeline = Pipeline([placement.stage for placement in self._placements])
        self._watchdog = Watchdog(self._pipeline)
        self._earlier_preemptions = previous.num_preemptions if previous else 0
        self._drafter_watch: DrafterWatch = previous._drafter_watch if previous else DrafterWatch()
        self._trust: Trust = previous._trust if previous else Trust()
        self._statuses = [RankStatus("running")] * len(self._placements)
        self._losses: dict[int, str] = {}
        self._steps = PlannedSteps(self._pipeline)
        self._known_answer: Output | None = previous._known_answer if previous else None
        self._canary_answer: Output | None = None
        self._is_canary_due = False
        self._canary_took_s = 0.0
        self.group = executor.new_group(self._on_message, self._on_loss)
        self.link_use = LinkUse()
        self.pace = Pace(self._pipeline)
        self.loading: dict[int, Loading] = {}  # the rank that spoke last comes last
        self.ready: dict[int, Ready] = {}
        self.failures: dict[int, Failed] = {}
        self.collective: str | None = None  # the backend, once rank 0 has named it
        self.has_recorded = False  # any graph
        self.load = Load()
        self.checked_s = self._clock()

    @property
    def num_preemptions(self) -> int:
        """In this group and all before it."""
        return self._earlier_preemptions + self.load.num_preemptions

    @property
    def refusals(self) -> dict[int, str]:
        """Of the ranks that found fault with the settings. A host other than the replica's is named."""
        return {
            rank: f"On {self._placements[rank].node}: {each.message}"
            if self._placements[rank].is_distant
            else each.message
            for rank, each in self.failures.items()
            if each.kind == "config"
        }

    def prefills(self) -> list[Prefill]:
        """Once the group is ready."""
        shares = dict(zip(Work._fields, self.ready[0].mark_shares, strict=False))
        return self._steps.prefills(self._streams.in_flight, shares.get("prefill_tokens", 0.0))

    async def start(self) -> None:
        await self.group.launch(drops_unconfirmed=self._trust.is_in_doubt)
        await self._watch(until=lambda: len(self.ready) == len(self._placements))

    async def wait_for_the_canarys_turn(self) -> None:
        def is_its_turn() -> bool:
            is_in_doubt = any(status.state == "unreachable" for status in self._statuses)
            period_s = canary.period_s(self._canary_took_s, is_busy=self._is_busy(), is_in_doubt=is_in_doubt)
            return self._clock() - asked_s > period_s

        asked_s = self._clock()
        await self._watch(until=is_its_turn)

    async def check_canary(self) -> None:
        """One wrong answer is asked for again before anything restarts."""
        if difference := await self._ask_canary():
            logger.warning("%s It is asked again.", difference)
            if difference := await self._ask_canary():
                raise FaultError("wrong_answer", difference)

    def involved(self, in_flight: dict[int, Entry]) -> list[Entry]:
        """After a fault, the sequences that may have caused it."""
        is_outside_steps = any(not failure.is_in_a_step for failure in self.failures.values())
        planned = self._steps.ids
        return [entry for sequence_id, entry in in_flight.items() if is_outside_steps or sequence_id in planned]

    @property
    def had_company(self) -> bool:
        """Whether the failing steps held several sequences, counting those whose clients have left since."""
        return len(self._steps.ids) > 1

    async def question_witnesses(self) -> list[Witness]:
        """After a fault. The statuses come first, as asking for a stack can disturb a native call."""
        if self.failures or self._losses:
            await asyncio.sleep(SETTLE_S)
        self._statuses = await self.group.read()
        failures, losses = dict(self.failures), dict(self._losses)
        witnesses = self._witnesses(await self.group.collect_diagnostics(), failures, losses)
        self._trust.group_failed(witnesses)
        return witnesses

    def last_seen(self) -> list[Witness]:
        """From the last statuses, which leaves a running group undisturbed."""
        return self._witnesses([Diagnostics()] * len(self._placements), self.failures, self._losses)

    def _witnesses(
        self, found: list[Diagnostics], failures: dict[int, Failed], losses: dict[int, str]
    ) -> list[Witness]:
        return [
            Witness(
                rank,
                placement,
                self._statuses[rank],
                found[rank],
                failures.get(rank),
                losses.get(rank),
                self._watchdog.is_resting(rank),
                self.group.pid(rank),
                self._watchdog.phases[rank],
            )
            for rank, placement in enumerate(self._placements)
        ]

    async def _ask_canary(self) -> str | None:
        """How its answer is wrong, if it is."""
        self._is_canary_due, self._canary_took_s = True, 0.0
        self._trust.canary_asked()
        self.group.send(Canary(self._known_answer.token_ids if self._known_answer else []))
        await self._watch(until=lambda: not self._is_canary_due)
        assert self._canary_answer is not None
        known = self._known_answer or self._canary_answer
        if difference := canary.difference(known, self._canary_answer):
            return difference
        self._known_answer = known
        if self.ready[0].capacity.num_host_slabs:
            self._trust.canary_passed()
            self.group.send(CanaryPassed())
        return None

    def _is_busy(self) -> bool:
        return self._is_canary_due or self._streams.num_sent > 0

    async def _watch(self, until: Callable[[], bool]) -> None:
        while not (self.failures or self._losses):
            if until():
                return
            self._changed.clear()
            timer = asyncio.get_running_loop().call_at(self.checked_s + TICK_S, self._changed.set)
            await self._changed.wait()
            timer.cancel()
            if self._clock() >= self.checked_s + TICK_S / 2:
                self._statuses = await self.group.read()
                before_s, self.checked_s = self.checked_s, self._clock()
                elapsed_s = self.checked_s - before_s
                if alarm := self._watchdog.check(elapsed_s, self._statuses, work_is_due=self._is_busy()):
                    raise FaultError("hang", *alarm)
        raise FaultError("collective" if self.failures else "exit")

    def _on_message(self, rank: int, message: FromRank) -> None:
        if isinstance(message, StepReport):
            self._on_step(message)
            return
        if isinstance(message, Planned):
            self._steps.add(message)
        elif isinstance(message, Loading):
            self.loading.pop(rank, None)
            self.loading[rank] = message
            self.has_recorded |= message.phase in GRAPH_PHASES
            self._watchdog.phase_reported(rank, message.phase)
        elif isinstance(message, Fetch):
            self._watchdog.adapter_fetched()
            self.group.send(self._spool.answer(message))
        elif isinstance(message, FetchImage):
            self._images.answer_soon(message).add_done_callback(lambda answer: self.group.send(answer.result()))
        elif isinstance(message, Rendezvous):
            self.collective = message.collective
        elif isinstance(message, Ready):
            self.ready[rank] = message
            if rank == 0:
                self._watchdog.predictor = Predictor(message.costs_s, message.mark_shares)
                self._pipeline.measured(message.stages)
            self._watchdog.phase_reported(rank, READY)
            self._changed.set()
        elif isinstance(message, Failed):
            self.failures[rank] = message
            self._changed.set()

    def _on_step(self, report: StepReport) -> None:
        self._streams.meter.drafted(self.load.drafts, report.load.drafts)
        self._streams.meter.offloaded(self.load.host, report.load.host)
        self._drafter_watch.note(report.load)
        self.load = report.load
        if report.timing:
            self._time(report.timing, report.started)
        if any(output.error_kind == "not_finite" for output in report.outputs):
            self._trust.doubt()
        self._streams.deliver(report.outputs)
        if self._is_canary_due and report.outputs and report.outputs[-1].id == CANARY_ID:
            self._canary_answer, self._is_canary_due = report.outputs[-1], False
            if canary.difference(self._known_answer or self._canary_answer, self._canary_answer):
                self._trust.doubt()  # here, as a fault may end the wait for this answer
            self._changed.set()

    def _time(self, timing: Timing, started: list[int]) -> None:
        predictor = self._watchdog.predictor
        assert predictor is not None
        planned = self._steps.finish(timing.step)
        self._pipeline.retired = timing.step
        self._streams.note_prefill(planned.chunk_ends)
        if planned.ids:
            self._streams.meter.prefilled(Work(*timing.work).prefill_tokens)
            self.link_use.note(self.ready[0], timing)
        else:
            self._canary_took_s += timing.took_s
        predicted_s = predictor.predict_s(timing.work)
        self._streams.note_step(started, timing.took_s, predicted_s)
        self._watchdog.step_finished(timing.took_s / predicted_s)
        last_share = min(self._pipeline.layer_shares[-1], self._pipeline.time_shares[-1])
        predictor.learn(timing.work, predictor.alone_s(timing, last_share))
        if slowness := self.pace.step_finished(timing.took_s, predicted_s, self._statuses):
            self._on_slowness(slowness)

    def _on_loss(self, rank: int, reason: str) -> None:
        self._losses[rank] = reason
        self._changed.set()
