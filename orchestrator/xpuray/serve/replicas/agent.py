"""A replica's agent: it reports to the coordinator, follows its orders, and answers for all through it."""

import asyncio
import contextlib
import itertools
import logging
import random
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from xpuray.api.replicas import SingleReplica
from xpuray.config.settings import LoraModule, Settings
from xpuray.errors import StartError, UnavailableError
from xpuray.metrics import Snapshot
from xpuray.serve.replicas.coordinator import AskCoordinator, Coordinator
from xpuray.serve.replicas.merging import carry_on, whole_metrics, whole_start_up, whole_status
from xpuray.serve.replicas.messages import HEARTBEAT_S, CoordinatorError, Orders, ReplicaView, Report, StartUp
from xpuray.serve.replicas.routing import RoutingStats
from xpuray.serve.replicas.sharing import SharedAdapters, laggards
from xpuray.supervision.incident import Incident, lost_replica
from xpuray_worker.protocol.messages import Capacity

if TYPE_CHECKING:
    from xpuray.lora.registry import AdapterRegistry

REGISTER_DEADLINE_S = 60.0  # beyond the time that the replica before may take to drain
SPREAD_DEADLINE_S = 60.0
POLL_S = 0.1
# Serve passes routing stats on to the router before it asks again. One more round lets the router take them in.
STATS_POLLS_UNTIL_ROUTED = 3
ROUTING_DEADLINE_S = 10.0
NOTE_DEADLINE_S = 0.5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Registration:
    """A replica's index, and the last report of the replica that had it before."""

    index: int
    instance_id: str
    past: Report | None

    def own_seed(self, seed: int | None) -> int | None:
        """From `--seed`. With one seed for all, replicas would give the same samples to different requests."""
        if seed is None or (self.index == 0 and self.past is None):
            return seed
        generation = self.past.snapshot.num_restarts + 1 if self.past else 0
        return random.Random(f"{seed}:{self.index}:{generation}").getrandbits(63)

    @property
    def first_capacity(self) -> Capacity | None:
        return self.past.first_capacity if self.past else None

    def loss(self) -> Incident | None:
        """Of the replica before, if that one died or froze."""
        if self.past is None or self.past.is_final:
            return None
        return lost_replica(self.past.snapshot.num_running + self.past.snapshot.num_waiting)


async def register(settings: Settings, ask: AskCoordinator, rank: int) -> Registration:
    """A replacement waits here until the replica before it has left or fallen silent, and takes over its index."""
    instance_id, clock = secrets.token_hex(8), asyncio.get_running_loop().time
    end_s = clock() + settings.shutdown_timeout + REGISTER_DEADLINE_S
    cause = ""
    while clock() < end_s:
        try:
            if slot := await ask(Coordinator.join, instance_id, rank):
                return Registration(slot[0], instance_id, slot[1])
            cause = f"All {settings.data_parallel_size} replicas run. Change their number with data_parallel_size."
        except CoordinatorError as error:
            cause = str(error)
        await asyncio.sleep(HEARTBEAT_S / 2)
    raise StartError(f"This replica found no place. {cause}")


class ReplicaAgent:
    def __init__(
        self,
        settings: Settings,
        ask: AskCoordinator,
        registration: Registration,
        own: SingleReplica,
        own_start_up: Callable[[], StartUp],
        own_drain: Callable[[], Awaitable[None]],
    ) -> None:
        self.is_displaced = False
        self._settings = settings
        self._ask = ask
        self._registration = registration
        self._own = own
        self._own_start_up = own_start_up
        self._own_drain = own_drain
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count()
        self._first_capacity: Capacity | None = None
        self._opened_s: float | None = None
        self._num_polls = 0  # of its routing stats, since it opened
        self._orders = Orders()
        self._adapters: SharedAdapters | None = None
        self._registry: AdapterRegistry | None = None
        self._catching_up: asyncio.Task[None] | None = None
        self._draining: asyncio.Future[None] | None = None
        self._reporting = asyncio.create_task(self._keep_reporting())

    @property
    def adapter_sources(self) -> dict[str, str] | None:
        """By name. None until it is open, as it may still be copying those that were loaded at run time."""
        if self._registry is None or not self._own.is_open:
            return None
        return {each.name: each.source or "" for each in self._registry.adapters}

    async def is_healthy(self) -> bool:
        return await self._is_serving() or any(each.is_serving for each in await self._reachable())

    async def is_live(self) -> bool:
        return await self._own.is_live() or any(each.is_live for each in await self._reachable())

    async def status(self) -> dict[str, Any]:
        try:
            return whole_status(self._settings.model_names[0], await self._ask(Coordinator.gather))
        except CoordinatorError as error:
            return whole_status(self._settings.model_names[0], await self._alone(), str(error))

    async def metrics(self) -> Sequence[Snapshot]:
        return whole_metrics(self._settings.model_names[0], await self._ask(Coordinator.gather))

    async def start_up(self) -> StartUp:
        try:
            return whole_start_up(await self._ask(Coordinator.gather))
        except CoordinatorError:
            return whole_start_up(await self._alone())

    async def routing_stats(self) -> RoutingStats:
        [snapshot] = await self._own.metrics()
        state = snapshot.state
        self._num_polls += self._own.is_open
        if self.is_displaced:
            state = "displaced"
        elif snapshot.is_healthy and snapshot.is_full:  # Serve balances requests, and the limits count other things
            state = "full"
        elif snapshot.is_healthy and self._adapters is not None and self._adapters.trouble is not None:
            state = "behind"
        return {"index": self._registration.index, "state": state, "silent": list(self._orders.silent)}

    async def drain(self) -> None:
        """Returns when every replica that can be reached has drained."""
        end_s = self._loop.time() + self._settings.shutdown_timeout + HEARTBEAT_S
        draining = self._begin_drain()
        with contextlib.suppress(CoordinatorError):
            await self._ask(Coordinator.drain)
        await asyncio.wait([draining])
        while self._loop.time() < end_s and not all(each.is_drained for each in await self._reachable()):
            await asyncio.sleep(POLL_S)

    async def leave(self) -> None:
        self._reporting.cancel()
        await asyncio.wait([self._reporting])
        final = msgspec.structs.replace(await self._report(), is_final=True)
        with contextlib.suppress(CoordinatorError):
            await self._ask(Coordinator.note, final)

    def equip(self, registry: "AdapterRegistry", fallbacks: Sequence[str], notes: Sequence[str] = ()) -> None:
        self._own.equip(registry, fallbacks, notes)
        self._registry = registry
        self._adapters = SharedAdapters(self._settings, registry, self._ask, self._loop)
        if self._settings.runtime_lora_dir:
            self._adapters.catch_up()

    def load_adapter(self, module: LoraModule, *, replace: bool) -> list[str]:
        assert self._adapters is not None
        return self._wait_for_spread(self._adapters.load(module, replace=replace))

    def unload_adapter(self, name: str) -> list[str]:
        assert self._adapters is not None
        return self._wait_for_spread(self._adapters.unload(name))

    async def _is_serving(self) -> bool:
        """Until the router has heard that this replica is open, it may send a request to one that is still loading."""
        if not await self._own.is_healthy():
            return False
        self._opened_s = self._opened_s or self._loop.time()
        return self._num_polls >= STATS_POLLS_UNTIL_ROUTED or self._loop.time() - self._opened_s > ROUTING_DEADLINE_S

    def _wait_for_spread(self, version: int) -> list[str]:
        """From another thread."""
        return asyncio.run_coroutine_threadsafe(self._see_spread(version), self._loop).result()

    async def _see_spread(self, version: int) -> list[str]:
        end_s = self._loop.time() + SPREAD_DEADLINE_S
        while True:
            try:
                sentences, is_copying = laggards(await self._ask(Coordinator.gather), version)
            except CoordinatorError as error:
                return [f"The other replicas could not be asked, and follow when they can. {error}"]
            if not is_copying or self._loop.time() > end_s:
                return sentences
            await asyncio.sleep(POLL_S)

    async def _keep_reporting(self) -> None:
        is_cut_off = False
        while True:
            report = await self._report()
            try:
                orders = await self._ask(Coordinator.exchange, report, self._orders)
            except CoordinatorError as error:
                if not is_cut_off:
                    logger.warning("%s This replica serves on.", error)
                is_cut_off, self._orders = True, Orders()
                await asyncio.sleep(HEARTBEAT_S / 2)
                continue
            if orders is None:
                self.is_displaced = True
                return
            is_cut_off = False
            self._follow(orders)

    def _follow(self, orders: Orders) -> None:
        self._orders = orders
        if orders.must_drain:
            self._begin_drain()
        adapters, is_busy = self._adapters, self._catching_up is not None and not self._catching_up.done()
        if adapters and not is_busy and (adapters.trouble or orders.catalog != adapters.catalog):
            self._catching_up = asyncio.create_task(asyncio.to_thread(adapters.catch_up))

    def _begin_drain(self) -> asyncio.Future[None]:
        self._draining = self._draining or asyncio.ensure_future(self._own_drain())
        return self._draining

    async def _report(self) -> Report:
        status, [snapshot], adapters = await self._own.status(), await self._own.metrics(), self._adapters
        [entry], trouble = status["replicas"], adapters.trouble if adapters else None
        if self._own.is_open:
            with contextlib.suppress(UnavailableError):  # a model on demand has none until it is loaded
                self._first_capacity = self._first_capacity or self._own.capacity
        report = Report(
            index=self._registration.index,
            instance_id=self._registration.instance_id,
            serial=next(self._serials),
            status=entry | {"fallbacks": [*entry["fallbacks"], *filter(None, [trouble])]},
            incidents=status["incidents"],
            snapshot=snapshot,
            start_up=self._own_start_up(),
            first_capacity=self._first_capacity,
            is_serving=await self._is_serving(),
            is_live=await self._own.is_live(),
            is_drained=self._draining is not None and self._draining.done(),
            adapters_version=adapters.catalog.version if adapters else None,
            adapters_trouble=trouble,
        )
        return carry_on(self._registration.past, report)

    async def _reachable(self) -> list[Report]:
        try:
            return [view.current for view in await self._ask(Coordinator.gather) if view.current]
        except CoordinatorError:
            return []

    async def _alone(self) -> list[ReplicaView]:
        views = [ReplicaView(None, is_reachable=False)] * self._settings.data_parallel_size
        views[self._registration.index] = ReplicaView(await self._report())
        return views


class SingleReplicaAgent(ReplicaAgent):
    """The only replica answers for itself. It needs the coordinator only to keep its last report for a replacement."""

    async def status(self) -> dict[str, Any]:
        return whole_status(self._settings.model_names[0], await self._alone())

    async def metrics(self) -> Sequence[Snapshot]:
        """The coordinator hears the counts first, so that a replacement never goes on from less than a scrape saw."""
        report = await self._report()
        with contextlib.suppress(CoordinatorError, TimeoutError):
            async with asyncio.timeout(NOTE_DEADLINE_S):
                await self._ask(Coordinator.note, report)
        return whole_metrics(self._settings.model_names[0], [ReplicaView(report)])

    async def start_up(self) -> StartUp:
        return self._own_start_up()

    async def drain(self) -> None:
        await asyncio.wait([self._begin_drain()])

    async def _is_serving(self) -> bool:
        return await self._own.is_healthy()

    async def _reachable(self) -> list[Report]:
        return []
