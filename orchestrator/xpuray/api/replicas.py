"""What the routes need to know of the whole service, and the answers of one replica by itself."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from xpuray.config.settings import LoraModule
from xpuray.metrics import Snapshot
from xpuray.metrics.request_log import RequestLog
from xpuray.supervision.service import LOADING, TokenService
from xpuray_worker.protocol.messages import Capacity

if TYPE_CHECKING:
    from xpuray.lora.registry import AdapterRegistry

logger = logging.getLogger(__name__)


class Replicas(Protocol):
    async def is_healthy(self) -> bool:
        """Whether any replica serves."""

    async def is_live(self) -> bool:
        """Whether any replica has hope of serving."""

    async def status(self) -> dict[str, Any]:
        """The body of `/status`."""

    async def metrics(self) -> Sequence[Snapshot]:
        """One for each replica. Raises `UnavailableError` rather than give a counter that is out of date."""

    def equip(self, registry: "AdapterRegistry", fallbacks: Sequence[str], notes: Sequence[str] = ()) -> None:
        """Takes what the API has built, and the API's own fallbacks. It blocks, as do the two below.

        `notes` are shown among the fallbacks and not counted, since many a sound chat template has one.
        """

    def load_adapter(self, module: LoraModule, *, replace: bool) -> list[str]:
        """Gives a sentence for each replica that has yet to follow."""

    def unload_adapter(self, name: str) -> list[str]:
        """Gives a sentence for each replica that has yet to follow."""


class SingleReplica:
    """This replica and no other."""

    _registry: "AdapterRegistry"

    def __init__(self, service: TokenService, *, is_open: bool, logs_requests: bool = False) -> None:
        self.requests = RequestLog(logs_all=logs_requests)
        self._started_s = time.monotonic()
        self.is_open = is_open  # the ranks can be ready before the tokenizer is
        self.error: str | None = None  # why it will never open
        self._waits_for = LOADING
        self._service = service
        self._fallbacks: Sequence[str] = ()
        self._notes: Sequence[str] = ()

    @property
    def capacity(self) -> Capacity:
        return self._service.capacity

    @property
    def why_closed(self) -> str:
        return self.error or self._waits_for

    async def back_off(self, delay_s: float) -> None:
        """Before its ranks start, after the faults of the replicas that it replaces."""
        if delay_s:
            self._waits_for = (
                f"The workers start after {delay_s:.0f} s, as restarts in quick succession can wedge a card."
            )
            logger.warning("%s", self._waits_for)
            await asyncio.sleep(delay_s)
            self._waits_for = LOADING

    async def is_healthy(self) -> bool:
        return self.is_open and self._service.healthy

    async def is_live(self) -> bool:
        return self._service.live if self.is_open else self.error is None

    async def status(self) -> dict[str, Any]:
        status = self._service.status()
        for replica in status.get("replicas", ()):
            replica.update(index=0, fallbacks=[*replica["fallbacks"], *self._fallbacks, *self._notes])
            replica.update(self.requests.status(), uptime_s=round(time.monotonic() - self._started_s))
            if not self.is_open:
                replica.update(state=self._closed_state, cause=self.why_closed)
        for incident in status.get("incidents", ()):
            incident["replica"] = 0
        return status

    async def metrics(self) -> Sequence[Snapshot]:
        responses = self.requests.responses
        snapshots = [
            msgspec.structs.replace(each, responses=responses, num_fallbacks=each.num_fallbacks + len(self._fallbacks))
            for each in self._service.metrics()
        ]
        if self.is_open:
            return snapshots
        return [msgspec.structs.replace(each, state=self._closed_state, is_healthy=False) for each in snapshots]

    def equip(self, registry: "AdapterRegistry", fallbacks: Sequence[str], notes: Sequence[str] = ()) -> None:
        self._registry, self._fallbacks, self._notes = registry, fallbacks, notes

    def load_adapter(self, module: LoraModule, *, replace: bool) -> list[str]:
        self._registry.load(module, replace=replace, is_for_a_client=True)
        return []

    def unload_adapter(self, name: str) -> list[str]:
        self._registry.unload(name)
        return []

    @property
    def _closed_state(self) -> str:
        return "failed" if self.error else "starting"
