"""One life of a group of ranks, from the creation of its actors to the end of their processes."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import ray
from msgspec.structs import replace

from xpuray.cluster import node_monitor, scratch
from xpuray.cluster.actor import RankActor, create_actor, kill_actor
from xpuray.cluster.host_cache import HostCache
from xpuray.cluster.link import Link
from xpuray.cluster.node_monitor import NodeMonitorClient, Processes, T
from xpuray.cluster.orphans import Orphans
from xpuray.cluster.placement import Placement
from xpuray.cluster.process import ProcessId
from xpuray.hardware.host import Host
from xpuray.supervision.executor import OnLoss, OnMessage
from xpuray.supervision.observations import Diagnostics, RankStatus
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.channel import SECRET_BYTES, listen
from xpuray_worker.protocol.messages import FromRank, Hello, Rendezvous, Shutdown, ToLeader, Wiring

FOLDER_DEADLINE_S = 60.0  # a node monitor's first call waits for its process to start
SPARE_DEADLINE_S = 15.0
READ_DEADLINE_S = 0.75
DIAGNOSTICS_DEADLINE_S = 3.0
DOCTOR_DEADLINE_S = 25.0
LAST_WORDS_S = 1.0
EXIT_DEADLINE_S = 30.0

logger = logging.getLogger(__name__)


@dataclass
class _Worker:
    actor: RankActor | None = None
    life: asyncio.Task[None] | None = None  # ends when the rank's loop returns or its process dies
    process: ProcessId | None = None
    link: Link | None = None
    is_lost: bool = False


class WorkerGroup:
    """A `Group` of Ray actors. `spares` are actors made ahead of need, by rank."""

    def __init__(
        self,
        placement: Placement,
        config: EngineConfig,
        monitors: Mapping[Host, NodeMonitorClient],
        host_cache: HostCache,
        spares: Mapping[int, RankActor],
        on_message: OnMessage,
        on_loss: OnLoss,
    ) -> None:
        self._placement = placement
        self._config = config
        self._monitors = monitors
        self._host_cache = host_cache
        self.host_cache_bytes = 0
        self._on_message = on_message
        self._on_loss = on_loss
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._workers = [_Worker(spares.get(rank)) for rank in range(len(placement.ranks))]
        self._ranks: dict[Link, int] = {}
        self._rendezvous: Rendezvous | None = None
        self._folders: dict[Host, str] = {}
        self._server: asyncio.Server | None = None
        self._silent_host: Host | None = None
        self._lingering: set[int] = set()
        self._stopping = False

    @property
    def fallbacks(self) -> list[str]:
        return [
            f"TMPDIR is full on {host.address}, so the ranks keep their files in {scratch.MEMORY}, and new ones "
            "write no log. Make room there."
            for host, folder in self._folders.items()
            if scratch.is_in_memory(folder)
        ]

    def create_actor(self, rank: int) -> RankActor:
        """After `launch`, for this group or the next."""
        folder = self._folders[self._placement.ranks[rank].host]
        return create_actor(self._placement, rank, is_disk_full=scratch.is_in_memory(folder))

    def pid(self, rank: int) -> int | None:
        process = self._workers[rank].process
        return process.pid if process else None

    async def launch(self, *, drops_unconfirmed: bool = True) -> None:
        placement = self._placement
        for host, monitor in self._monitors.items():
            if (folder := await monitor.ask(FOLDER_DEADLINE_S, scratch.make_folder)) is None:
                self._silent_host = host
                self._lose(min(self._processes_on(host)), "its host does not answer")
                return
            self._folders[host] = folder
        segments = {
            rank: replace(segment, drops_unconfirmed=drops_unconfirmed)
            for rank, segment in (await self._host_cache.segments()).items()
        }
        self.host_cache_bytes = sum(segment.num_bytes for segment in segments.values())
        shared = self._folders[placement.local_host] if placement.hosts == [placement.local_host] else None
        listener, address = listen(f"unix:{shared}/ranks" if shared else f"tcp:{placement.local_host.address}:0")
        loop = asyncio.get_running_loop()
        serve = loop.create_unix_server if shared else loop.create_server
        self._server = await serve(lambda: Link(self._secret, self._receive, self._disconnect), sock=listener)
        for rank, each in enumerate(placement.ranks):
            wiring = Wiring(
                rank=rank,
                world_size=len(placement.ranks),
                supervisor_address=address,
                secret=self._secret,
                folder=shared,
                host=None if shared else each.node,
                progress_folder=self._folders[each.host],
                device_index=placement.environments[rank].device_index,
                host_segment=segments.get(rank),
            )
            self._workers[rank].life = asyncio.create_task(self._live(wiring))

    def send(self, *messages: ToLeader) -> None:
        if link := self._workers[0].link:
            link.send(*messages)

    async def read(self) -> list[RankStatus]:
        statuses = await self._ask_all(READ_DEADLINE_S, node_monitor.read_ranks)
        return [
            statuses.get(
                rank, RankStatus("unreachable" if self._server or each.host == self._silent_host else "running")
            )
            for rank, each in enumerate(self._placement.ranks)
        ]

    async def collect_diagnostics(self) -> list[Diagnostics]:
        found = await self._ask_all(DIAGNOSTICS_DEADLINE_S, node_monitor.collect_diagnostics)
        return [found.get(rank, Diagnostics()) for rank in range(len(self._workers))]

    async def ask_doctor(self, rank: int) -> list[str] | None:
        monitor = self._monitors[self._placement.ranks[rank].host]
        return await monitor.ask(DOCTOR_DEADLINE_S, node_monitor.ask_doctor, self._placement.device)

    async def stop(self, gentle_s: float) -> list[int]:
        if not self._stopping:
            self._stopping = True
            # Killing a rank inside a collective can wedge its card, so they first get to leave by themselves.
            if link := self._workers[0].link:
                link.send(Shutdown())
            if lives := [worker.life for worker in self._workers if worker.life and worker.link]:
                await asyncio.wait(lives, timeout=gentle_s)
        for link in self._ranks:
            link.close()
        if self._server:
            self._server.close()
        for worker in self._workers:
            if worker.life:
                worker.life.cancel()
            if worker.actor is not None:
                kill_actor(worker.actor)
                worker.actor = None
        return [rank for ranks in await asyncio.gather(*map(self._clear, list(self._folders))) for rank in ranks]

    def orphans(self) -> list[Orphans]:
        """After `stop`."""
        return [Orphans(host.address, folder, self._processes_on(host)) for host, folder in self._folders.items()]

    async def _clear(self, host: Host) -> list[int]:
        folder, processes, monitor = self._folders[host], self._processes_on(host), self._monitors[host]
        lingering: list[int] | None = None
        if await monitor.answers():
            lingering = await monitor.ask(
                EXIT_DEADLINE_S + 5, node_monitor.end_ranks, folder, processes, EXIT_DEADLINE_S
            )
        if lingering == []:
            del self._folders[host]
            return []
        for rank in set(lingering or processes) - self._lingering:
            self._lingering.add(rank)
            logger.error("Rank %d (pid %s on %s) may still hold its device.", rank, self.pid(rank), host.address)
        return list(lingering or processes)

    def _processes_on(self, host: Host) -> dict[int, ProcessId | None]:
        placements = enumerate(self._placement.ranks)
        return {rank: self._workers[rank].process for rank, each in placements if each.host == host}

    async def _ask_all(self, deadline_s: float, function: Callable[[str, Processes], dict[int, T]]) -> dict[int, T]:
        asking = [
            self._monitors[host].ask(deadline_s, function, folder, self._processes_on(host))
            for host, folder in self._folders.items()
        ]
        return {rank: each for answer in await asyncio.gather(*asking) for rank, each in (answer or {}).items()}

    async def _live(self, wiring: Wiring) -> None:
        worker = self._workers[wiring.rank]
        reason = "its loop ended"
        try:
            actor = await self._take_actor(worker, wiring.rank)
            if not self._stopping:
                config = self._placement.config_of(wiring.rank, self._config)
                await actor.run.remote(self._placement.environments[wiring.rank], config, wiring)
        except ray.exceptions.RayTaskError as error:
            reason = f"{type(error.cause).__name__}: {error.cause}"
        except ray.exceptions.RayError as error:
            reason = "its process died" if worker.process else f"Ray could not start its process: {error}"
        if worker.link:  # its last words may still be in the socket, whose closing then reports the loss
            asyncio.get_running_loop().call_later(LAST_WORDS_S, self._lose, wiring.rank, reason)
        else:
            self._lose(wiring.rank, reason)

    async def _take_actor(self, worker: _Worker, rank: int) -> RankActor:
        """A spare that died or hung while it waited is no fault of this group's."""
        if worker.actor is not None:
            with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
                worker.process = await asyncio.wait_for(worker.actor.identify.remote(), SPARE_DEADLINE_S)
                return worker.actor
            kill_actor(worker.actor)
        worker.actor = actor = self.create_actor(rank)
        worker.process = await actor.identify.remote()
        return actor

    def _receive(self, link: Link, message: FromRank) -> None:
        if self._stopping:
            if link not in self._ranks:
                link.close()
            return
        if isinstance(message, Hello):
            self._ranks[link] = message.rank
            self._workers[message.rank].link = link
            if self._rendezvous:
                link.send(self._rendezvous)
        elif isinstance(message, Rendezvous):
            self._rendezvous = message
            for other in self._ranks.keys() - {link}:
                other.send(message)
        self._on_message(self._ranks[link], message)

    def _disconnect(self, link: Link) -> None:
        if link in self._ranks:
            self._lose(self._ranks[link], "its connection closed")

    def _lose(self, rank: int, reason: str) -> None:
        if not self._stopping and not self._workers[rank].is_lost:
            self._workers[rank].is_lost = True
            self._on_loss(rank, reason)
