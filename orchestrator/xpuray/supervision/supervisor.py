"""The `TokenService` that outlives its workers: it starts a group, watches it, and replaces it when it fails."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from xpuray.config.settings import Settings
from xpuray.errors import OverloadedError, RequestError, StartError, UnavailableError
from xpuray.lora.spool import Spool
from xpuray.metrics.snapshot import Prefill, Snapshot
from xpuray.supervision.blame import Verdict
from xpuray.supervision.drafter_watch import FAILING
from xpuray.supervision.executor import Executor
from xpuray.supervision.group_monitor import FaultError, GroupMonitor
from xpuray.supervision.incident import Incident, IncidentBook, make_incident
from xpuray.supervision.journal import fit_to_context
from xpuray.supervision.observations import RankPlacement
from xpuray.supervision.open_images import OpenImages
from xpuray.supervision.recovery import LONGEST_DELAY_ON_THE_CPU_S, Recovery
from xpuray.supervision.replica_status import (
    describe_adapters,
    describe_cache,
    describe_capacity,
    describe_group,
    describe_host_cache,
    describe_loading,
)
from xpuray.supervision.service import LOADING, TokenStream
from xpuray.supervision.streams import MAX_EVENTS_BESIDE_CPU_RANKS_S, Streams
from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Capacity, Load, Loading, Ready, Sampling
from xpuray_worker.protocol.progress import TIME_SCALE
from xpuray_worker.protocol.tokens import Tokens

State = Literal["starting", "ready", "recovering", "failed", "stopped"]

STALLED_S = 300.0  # far beyond the longest backoff and the longest wait for a process to end
GENTLE_S = 5.0 * TIME_SCALE
DRAIN_POLL_S = 0.1

REPLACING = "The workers failed, and are being replaced."
SHUTTING_DOWN = "The server is shutting down."

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, settings: Settings, executor: Executor, keep: Callable[[Incident], None]) -> None:
        """`keep` stores an incident, and may raise `OSError`."""
        self._settings = settings
        self._executor = executor
        self.spool = Spool()
        self.images = OpenImages()
        self.lingering: list[int] = []  # the ranks that `stop` did not see end
        self._state: State = "starting"
        self._cause = LOADING
        self._draining = False
        self._streams = Streams()
        self._book = IncidentBook(keep)
        self._recovery = Recovery(executor, self._streams, self._book, settings, self._on_wait)
        self._restarts = 0
        self._logged_fallbacks = list(settings.fallbacks)
        self._monitor: GroupMonitor | None = None
        self._capacity: Capacity | None = None
        self._ready_since_s: float | None = None
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns when requests can be taken. If it raises a `ConfigError` or `StartError`, nothing is left running."""
        self._clock = asyncio.get_running_loop().time
        self._recovery.acted_s = self._clock()
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._supervise())
        try:
            await self._started
        except asyncio.CancelledError:
            await self.stop()
            raise

    async def drain(self, deadline_s: float) -> None:
        """Takes no more requests, and lets the open ones finish. Those that outlast the deadline get an error."""
        self._draining = True
        clock = asyncio.get_running_loop().time  # it may not have started
        end_s = clock() + deadline_s
        while len(self._streams) and clock() < end_s:
            await asyncio.sleep(DRAIN_POLL_S)
        self._streams.fail_all("The server shut down before this request was finished. Send it again.")

    async def stop(self) -> None:
        """Ends open streams with an error, and returns when the ranks are gone."""
        if self._task is not None:
            if self._state not in ("failed", "stopped"):
                self._leave_service("stopped", SHUTTING_DOWN)
                self._task.cancel()
            await asyncio.wait([self._task])
            if not self._started.done():
                self._started.set_exception(StartError(self._cause))

    async def end_lingering(self) -> bool:
        """After `stop`, tries again. True if no rank is left."""
        return await self._executor.end_orphans()

    @property
    def capacity(self) -> Capacity:
        if self._capacity is None:
            raise UnavailableError(self._cause)
        return self._capacity

    @property
    def ranks(self) -> list[tuple[RankPlacement, Ready]]:
        """Of the group that serves: where each is, and what it found at start-up."""
        if not (self._monitor and self._state == "ready"):
            return []
        return [(placement, self._monitor.ready[rank]) for rank, placement in enumerate(self._executor.placements)]

    @property
    def healthy(self) -> bool:
        return self._state == "ready" and not self._draining and self.live

    @property
    def live(self) -> bool:
        if self._task is None:
            return True
        acted_s = max(self._recovery.acted_s, self._monitor.checked_s if self._monitor else 0.0)
        return self._state not in ("failed", "stopped") and self._clock() - acted_s < STALLED_S

    @property
    def loading(self) -> Loading:
        return describe_loading(self._monitor)

    def open(self, sequences: Sequence[tuple[Tokens, Sampling]]) -> TokenStream:
        if self._state not in ("ready", "recovering"):
            raise UnavailableError(self._cause)
        if self._draining:
            raise UnavailableError(SHUTTING_DOWN)
        limit = self._max_num_open
        if len(sequences) > limit:
            raise RequestError(
                f"This request has {len(sequences):,} sequences, and at most {limit:,} can be open at once. "
                "Send fewer prompts or inputs, lower n, or raise --max-num-queued-seqs."
            )
        if len(self._streams) + len(sequences) > limit:
            raise OverloadedError(
                f"{len(self._streams):,} sequences are open, and {len(sequences):,} more would pass the limit of "
                f"{limit:,}. Try again later, or raise --max-num-queued-seqs."
            )
        return self._streams.open(sequences)

    def record(self, incident: Incident) -> None:
        """One that is not of this supervisor's ranks."""
        self._book.add(incident)

    def inherit(self, restart_debt: float) -> float:
        """That of the replica before. Gives the time to wait before `start`."""
        delay_s = self._recovery.policy.inherit(restart_debt)
        return TIME_SCALE * (min(delay_s, LONGEST_DELAY_ON_THE_CPU_S) if self._settings.device == "cpu" else delay_s)

    def status(self) -> dict[str, Any]:
        monitor, (state, cause) = self._monitor, self._shown_state()
        replica = {
            "state": state,
            "cause": cause,
            "loading": msgspec.to_builtins(self.loading) if state in ("starting", "recovering") else None,
            "restarts": self._restarts,
            **describe_group(self._executor.placements, monitor, len(self._streams), self._prefills()),
            "capacity": describe_capacity(self._capacity),
            "fallbacks": self._fallbacks(),
        }
        incidents = msgspec.to_builtins(list(self._book.recent))
        return {"model": self._settings.model_names[0], "replicas": [replica], "incidents": incidents}

    def metrics(self) -> Sequence[Snapshot]:
        monitor, streams = self._monitor, self._streams
        load = monitor.load if monitor and self._state == "ready" else Load()
        prefills = self._prefills()
        num_running = min(max(load.num_running, len(prefills)), streams.num_sent)  # the engine's figure is a step old
        host_cache_bytes, host_cache_usage = describe_host_cache(monitor, self._capacity)
        snapshot = Snapshot(
            model_name=self._settings.model_names[0],
            state=self._shown_state()[0],
            is_healthy=self.healthy,
            is_full=self._is_full(),
            num_running=num_running,
            num_waiting=len(streams) - num_running,
            num_used_pages=load.num_used_pages,
            host_cache_bytes=host_cache_bytes,
            host_cache_usage=host_cache_usage,
            num_preemptions=monitor.num_preemptions if monitor else 0,
            num_restarts=self._restarts,
            restart_debt=self._recovery.policy.debt(self._served_s),
            num_fallbacks=len(self._fallbacks()),
            incidents=dict(self._book.counts),
            cache=describe_cache(self._settings, self._capacity),
            adapters=describe_adapters(self._settings, streams, self.spool),
            traffic=streams.meter.read(),
            prefills=prefills,
        )
        return [snapshot]

    @property
    def _served_s(self) -> float | None:
        return None if self._ready_since_s is None else self._clock() - self._ready_since_s

    @property
    def _max_num_open(self) -> int:
        return self.capacity.max_num_seqs + self._settings.max_num_queued_seqs

    def _is_full(self) -> bool:
        if self._capacity is None:
            return False
        return len(self._streams) >= self._max_num_open or self._streams.may_refuse(self._capacity.max_model_len)

    def _prefills(self) -> list[Prefill]:
        return self._monitor.prefills() if self._monitor and self._state == "ready" else []

    def _shown_state(self) -> tuple[str, str | None]:
        if self._state != "ready":
            return self._state, self._cause
        if self._draining:
            return "draining", SHUTTING_DOWN
        slowness = self._monitor.pace.slowness if self._monitor else None
        return ("degraded", slowness.evidence) if slowness else ("ready", None)

    async def _supervise(self) -> None:
        try:
            await self._executor.open()
            if self._executor.placements[0].device == "cpu":
                self._streams.max_events_s = MAX_EVENTS_BESIDE_CPU_RANKS_S
            self._recovery.fallbacks.recall()
            while True:
                self._monitor = GroupMonitor(
                    self._executor, self.spool, self.images, self._monitor, self._streams, self._on_slowness
                )
                try:
                    await self._serve(self._monitor)
                except FaultError as fault:
                    await self._recover(self._monitor, fault)
                self._restarts += 1
        except Exception as error:
            failure = error
            is_explained = isinstance(error, ConfigError | StartError)
            if not is_explained:
                logger.exception("The supervisor failed.")
            self._leave_service("failed", str(error) if is_explained else f"The supervisor failed: {error!r}")
        finally:
            with contextlib.closing(self._executor):
                self._book.close()
                if self._monitor:
                    self.lingering = await self._monitor.group.stop(GENTLE_S)
        if not self._started.done():
            self._started.set_exception(failure)

    async def _serve(self, monitor: GroupMonitor) -> None:
        """Ends only by a fault."""
        await monitor.start()
        await monitor.check_canary()
        self._recovery.fallbacks.started()
        self._capacity = monitor.ready[0].capacity
        self._state, self._ready_since_s = "ready", self._clock()
        fit_to_context(self._streams, self._capacity.max_model_len)
        self._streams.attach(monitor.group.send)
        if self._started.done():
            logger.info("Recovered. Sequences that go on: %d.", len(self._streams))
        else:
            self._started.set_result(None)
        for fallback in self._fallbacks():
            if fallback not in self._logged_fallbacks:
                logger.warning("%s", fallback)
        self._logged_fallbacks = self._fallbacks()
        self._recovery.end_outage()
        self._executor.prepare_next()
        while True:
            await monitor.wait_for_the_canarys_turn()
            await monitor.check_canary()

    async def _recover(self, monitor: GroupMonitor, fault: FaultError) -> None:
        """Returns when the next group may start. Raises when there is to be none."""
        served_s, self._ready_since_s = self._served_s, None
        if self._capacity:
            self._state, self._cause = "recovering", REPLACING
        await self._recovery.run(monitor, fault, self._capacity, served_s)
        self._cause = REPLACING if self._capacity else LOADING

    def _on_wait(self, cause: str) -> None:
        self._cause = cause

    def _on_slowness(self, verdict: Verdict) -> None:
        assert self._monitor is not None
        self._book.add(
            make_incident(verdict, "Nothing is restarted.", self._monitor.last_seen(), self._streams.in_flight)
        )

    def _fallbacks(self) -> list[str]:
        of_ranks = [each for ready in self._monitor.ready.values() for each in ready.fallbacks] if self._monitor else []
        if self._monitor and self._monitor.load.drafts.is_drafter_failing:
            of_ranks.append(FAILING)
        if self._monitor and (off_reason := self._monitor.load.host.off_reason):
            of_ranks.append(off_reason)
        of_the_host = [*self._executor.fallbacks, *self._recovery.fallbacks.sentences]
        return list(dict.fromkeys([*self._settings.fallbacks, *of_the_host, *of_ranks]))

    def _leave_service(self, state: State, cause: str) -> None:
        self._state, self._cause = state, cause
        self._recovery.policy.excuse(self._served_s)
        self._ready_since_s = None  # the time until a replacement comes pays off no debt
        self._streams.fail_all(cause)
