"""The `TokenService` over a group of Ray actors."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec.structs import asdict

from xpuray.cluster.environment import operator_variables
from xpuray.cluster.group import WorkerGroup
from xpuray.cluster.placement import Placement, place
from xpuray.service import OverloadedError, TokenStream, UnavailableError
from xpuray.settings import Settings
from xpuray.streams import Streams
from xpuray_worker.protocol import Abort, Capacity, Failed, FromRank, Load, Loading, Ready, Sampling, StepReport, Submit

State = Literal["starting", "ready", "failed", "stopped"]

logger = logging.getLogger(__name__)


class Supervisor:
    """Needs a connection to Ray. `environ` is the operator's environment, where that is not this process's."""

    def __init__(self, settings: Settings, environ: Mapping[str, str] = os.environ) -> None:
        self._settings = settings
        self._operator = operator_variables(environ)
        self._state: State = "starting"
        self._cause = "The model is still loading."
        self._placement: Placement | None = None
        self._group: WorkerGroup | None = None
        self._group_stopping: asyncio.Task[list[int]] | None = None
        self._loading: dict[int, Loading] = {}
        self._ready: list[Ready] = []
        self._load = Load()
        self._incidents: list[dict[str, Any]] = []
        self._streams = Streams(self._send)

    async def start(self) -> None:
        """Returns when requests can be taken. If it raises, as with a `ConfigError`, nothing is left running."""
        try:
            self._placement = placement = await place(self._settings, self._operator)
            config = self._settings.engine_config(placement.device)
            self._group = WorkerGroup(placement, config, self._on_message, self._on_loss)
            self._ready = await self._group.start()
        except BaseException as error:
            self._leave_service("failed", str(error) or "Start-up was interrupted.")
            await self._release()
            raise
        self._state = "ready"
        for fallback in self._fallbacks():
            logger.warning("%s", fallback)

    async def stop(self) -> None:
        """Ends open streams with an error. To stop during start-up, cancel `start`."""
        self._leave_service("stopped", "The server is shutting down.")
        await self._release()

    @property
    def capacity(self) -> Capacity:
        if not self._ready:
            raise UnavailableError(self._cause)
        return self._ready[0].capacity

    @property
    def healthy(self) -> bool:
        return self._state == "ready"

    @property
    def live(self) -> bool:
        return self._state in ("starting", "ready")

    @property
    def loading(self) -> Loading:
        """Start-up as one figure: the phase of the rank that spoke last, summed over the ranks in that phase."""
        if not self._loading:
            return Loading("ranks")
        phase = next(reversed(self._loading.values())).phase
        alike = [report for report in self._loading.values() if report.phase == phase]
        return Loading(phase, sum(report.done for report in alike), sum(report.total for report in alike))

    def open(self, sequences: Sequence[tuple[list[int], Sampling]]) -> TokenStream:
        if not self.healthy:
            raise UnavailableError(self._cause)
        limit = self.capacity.max_num_seqs + self._settings.max_num_queued_seqs
        if len(self._streams) + len(sequences) > limit:
            raise OverloadedError(
                f"{len(self._streams):,} sequences are open, and {len(sequences):,} more would pass the limit of "
                f"{limit:,}. Try again later, or raise --max-num-queued-seqs."
            )
        return self._streams.open(sequences)

    def status(self) -> dict[str, Any]:
        replica = {
            "state": self._state,
            "cause": None if self.healthy else self._cause,
            "loading": asdict(self.loading) if self._state == "starting" else None,
            "restarts": 0,
            "workers": self._describe_workers(),
            "load": asdict(self._load) | {"num_open": len(self._streams)},
            "capacity": asdict(self.capacity) if self._ready else None,
            "fallbacks": self._fallbacks(),
        }
        return {"model": self._settings.model_names[0], "replicas": [replica], "incidents": list(self._incidents)}

    def _describe_workers(self) -> list[dict[str, Any]]:
        if self._placement is None or self._group is None:
            return []
        workers = []
        for rank, seat in enumerate(self._placement.seats):
            ready = self._ready[rank] if self._ready else None
            workers.append(
                {
                    "rank": rank,
                    "pid": self._group.pid(rank),
                    "node": seat.host.address,
                    "device": str(seat.card or "cpu"),
                    "device_name": ready and ready.device,
                    "dtype": ready and ready.dtype,
                    "kernels": ready and ready.kernels,
                    "collective": ready and ready.collective,
                }
            )
        return workers

    def _fallbacks(self) -> list[str]:
        of_placement = self._placement.fallbacks if self._placement else ()
        return list(dict.fromkeys([*of_placement, *(each for ready in self._ready for each in ready.fallbacks)]))

    def _send(self, *messages: Submit | Abort) -> None:
        if self._group:
            self._group.send(*messages)

    def _on_message(self, rank: int, message: FromRank) -> None:
        if isinstance(message, StepReport):
            self._load = message.load
            self._streams.deliver(message.outputs)
        elif isinstance(message, Loading):
            self._loading.pop(rank, None)
            self._loading[rank] = message
        elif isinstance(message, Failed):
            self._on_fault(message.kind, None if message.kind == "peer" else rank, message.message, message.traceback)

    def _on_loss(self, rank: int, reason: str) -> None:
        self._on_fault("exit", rank, reason)

    def _on_fault(self, kind: str, rank: int | None, evidence: str, traceback: str = "") -> None:
        if not self.healthy or self._group is None:  # a fault in start-up is raised by the group
            return
        cause = f"{'A rank' if rank is None else f'Rank {rank}'} failed: {evidence.rstrip('.')}."
        logger.error("%s", f"{cause}\n{traceback}".rstrip())
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._incidents.append({"time": time, "kind": kind, "rank": rank, "evidence": evidence})
        self._leave_service("failed", cause)
        self._group_stopping = asyncio.create_task(self._group.stop())

    def _leave_service(self, state: State, cause: str) -> None:
        self._state, self._cause = state, cause
        self._streams.fail_all(cause)

    async def _release(self) -> None:
        try:
            if self._group:
                await self._group.stop()
        finally:
            if self._placement:
                self._placement.release()
