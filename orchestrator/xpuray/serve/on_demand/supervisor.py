"""In the replica of an on-demand model: a supervisor for each load, and the counts of all of them."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from xpuray.errors import StartError, UnavailableError
from xpuray.metrics.snapshot import Snapshot, add_counts
from xpuray.serve.on_demand.messages import Order, Presence
from xpuray.supervision.incident import MAX_INCIDENTS, Incident
from xpuray.supervision.service import TokenStream
from xpuray.supervision.supervisor import SHUTTING_DOWN, Supervisor
from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Capacity, Loading, Sampling
from xpuray_worker.protocol.progress import TIME_SCALE
from xpuray_worker.protocol.tokens import Tokens

NOT_LOADED = "The model is not loaded. Send the request again, and it will be."
LOOK_AGAIN_S = 5.0 * TIME_SCALE

logger = logging.getLogger(__name__)


class OnDemandSupervisor:
    """Stands in for a `Supervisor`. It loads only on the front's order, so a replacement starts with no ranks."""

    def __init__(self, make: Callable[[], Supervisor]) -> None:
        self._make = make
        self._id = uuid.uuid4().hex
        self._current = make()  # it has not started while the model is unloaded
        self.spool, self.images = self._current.spool, self._current.images
        self._phase: Literal["unloaded", "loading", "loaded", "unloading", "stuck"] = "unloaded"
        self._error: str | None = None
        self._capacity: Capacity | None = None
        [self._past] = self._current.metrics()
        self._past_incidents: list[dict[str, Any]] = []
        self._epoch = 0
        self._work: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None  # of the ranks that it is stuck on
        self._context = contextvars.copy_context()
        self._is_closing = False

    async def follow(self, order: Order, epoch: int, start_error: str | None = None) -> Presence:
        """`epoch` is higher for each new front. `start_error` is why this replica cannot serve at all."""
        self._epoch = max(self._epoch, epoch)
        await self._finish_work()
        while self._phase == "loaded" and not self._current.live:
            self._begin(self._unload_failed)
            await self._finish_work()
        if order == "load" and self._phase == "unloaded":
            if refusal := start_error or (SHUTTING_DOWN if self._is_closing or epoch < self._epoch else None):
                return Presence("unloaded", refusal, self._id)
            self._begin(self._load)
        elif order == "unload" and self._phase == "loaded" and epoch == self._epoch and not self._has_streams():
            self._phase = "unloading"
            self._begin(self._unload)
        await self._finish_work()
        return Presence(self._phase if self._phase in ("loaded", "stuck") else "unloaded", self._error, self._id)

    async def start(self) -> None:
        """The ranks start with the first request."""

    async def drain(self, deadline_s: float) -> None:
        self._is_closing = True
        await self._current.drain(deadline_s)

    async def stop(self) -> None:
        self._is_closing = True
        await self._current.stop()
        await self._finish_work()
        if self._watch:
            self._watch.cancel()

    @property
    def capacity(self) -> Capacity:
        """That of the latest load."""
        if self._phase == "loaded":
            return self._current.capacity
        if self._capacity is None:
            raise UnavailableError(NOT_LOADED)
        return self._capacity

    @property
    def healthy(self) -> bool:
        """Only a model that should be serving can be unhealthy."""
        return not self._is_closing and (self._phase != "loaded" or not self._current.live or self._current.healthy)

    @property
    def live(self) -> bool:
        """Workers that gave up get another try at a later request, with no new replica.

        That one would know nothing of a rank that is stuck.
        """
        return True

    @property
    def loading(self) -> Loading:
        return self._current.loading

    def open(self, sequences: Sequence[tuple[Tokens, Sampling]]) -> TokenStream:
        if self._phase != "loaded":
            raise UnavailableError(NOT_LOADED)
        return self._current.open(sequences)

    def record(self, incident: Incident) -> None:
        self._current.record(incident)

    def inherit(self, restart_debt: float) -> float:
        return self._current.inherit(restart_debt)

    def status(self) -> dict[str, Any]:
        status = self._current.status()
        [replica] = status["replicas"]
        replica.update(on_demand=True, restarts=self._past.num_restarts + replica["restarts"])
        if state := self._own_state():
            replica.update(state=state, cause=self._error, loading=None)
        return status | {"incidents": [*self._past_incidents, *status["incidents"]][-MAX_INCIDENTS:]}

    def metrics(self) -> Sequence[Snapshot]:
        [now] = self._current.metrics()
        return [replace(add_counts(self._past, now), state=self._own_state() or now.state, is_on_demand=True)]

    def _own_state(self) -> str | None:
        """None while the supervisor's state holds."""
        if self._phase in ("loading", "loaded"):
            return None
        return "failed" if self._error else "draining" if self._phase == "unloading" else "unloaded"

    def _has_streams(self) -> bool:
        """A front that is being replaced may have some, of which the new one knows nothing."""
        [now] = self._current.metrics()
        return now.num_running + now.num_waiting > 0

    def _begin(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Apart from the front's call. If that is cancelled, Ray cancels every call made in its context."""
        self._work = asyncio.create_task(work(), context=self._context.copy())

    async def _finish_work(self) -> None:
        while self._work and not self._work.done():
            await asyncio.wait([self._work])

    async def _load(self) -> None:
        if self._is_closing:
            return
        self._phase, self._error, clock = "loading", None, asyncio.get_running_loop().time
        began_s = clock()
        try:
            await self._current.start()
        except Exception as error:
            is_explained = isinstance(error, ConfigError | StartError)
            self._error = str(error) if is_explained else f"Start-up failed: {type(error).__name__}: {error}"
            logger.error("The model could not be loaded. %s", self._error)
            self._past.traffic.num_failed_loads += 1
            await self._end_ranks()
            return
        self._phase, self._capacity = "loaded", self._current.capacity
        self._past.traffic.num_loads += 1
        self._past.traffic.load_s += clock() - began_s
        logger.info("Loaded on demand in %.1f s.", clock() - began_s)

    async def _unload(self) -> None:
        await self._end_ranks()
        self._past.traffic.num_unloads += 1
        if self._phase == "unloaded":
            logger.info("Unloaded, to make room for another model.")

    async def _unload_failed(self) -> None:
        self._error = self._current.status()["replicas"][0]["cause"] or "The supervisor has stalled."
        await self._end_ranks()

    async def _end_ranks(self) -> None:
        self._phase, old = "unloading", self._current
        await old.stop()
        if old.lingering:
            self._phase = "stuck"
            self._error = (
                f"Rank {old.lingering[0]} of {self._past.model_name} could not be seen to end, and may hold its "
                "device. Reboot its host or bring it back. If it is gone for good, start the server again."
            )
            self._watch = asyncio.create_task(self._outlast_ranks())
        else:
            self._renew()

    async def _outlast_ranks(self) -> None:
        while not await self._current.end_lingering():
            await asyncio.sleep(LOOK_AGAIN_S)
        logger.info("The ranks have ended, so their devices can be used again.")
        self._error = None
        self._renew()

    def _renew(self) -> None:
        [last] = self._current.metrics()
        self._past, self._past_incidents = add_counts(self._past, last), self.status()["incidents"]
        self._current = self._make()
        self._current.spool, self._current.images = self.spool, self.images
        self._phase = "unloaded"
