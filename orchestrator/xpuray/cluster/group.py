"""One life of a tensor-parallel group, from the creation of its actors to the end of their processes."""

import asyncio
import contextlib
import logging
import secrets
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from xpuray.cluster.actor import create_actor
from xpuray.cluster.hosts import run_on
from xpuray.cluster.link import Link
from xpuray.cluster.placement import Placement
from xpuray.cluster.process import ProcessId, end_process
from xpuray_worker.channel import SECRET_BYTES, listen
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.protocol import Abort, Failed, FromRank, Hello, Loading, Ready, Rendezvous, Shutdown, Submit, Wiring

CONNECT_DEADLINE_S = 300.0
SILENCE_DEADLINE_S = 1800.0  # between two reports of a starting group
DOWNLOAD_DEADLINE_S = 6 * 3600.0
CAUSE_WAIT_S = 1.0
GENTLE_DEADLINE_S = 5.0
RAY_KILL_WAIT_S = 2.0  # Ray takes a death that it did not cause for a crash, and says so at length
EXIT_DEADLINE_S = 30.0

logger = logging.getLogger(__name__)


class StartError(RuntimeError):
    """A group did not start, for a reason other than its settings."""


@dataclass
class _Member:
    actor: Any
    life: asyncio.Task[None]  # ends when the rank's loop returns or its process dies
    process: ProcessId | None = None
    link: Link | None = None
    phase: str = ""
    ready: Ready | None = None
    failure: Failed | None = None
    loss: str | None = None


class WorkerGroup:
    """`on_message` gets all that a rank says, and `on_loss` its end, once. Both fall silent when `stop` begins."""

    def __init__(
        self,
        placement: Placement,
        config: EngineConfig,
        on_message: Callable[[int, FromRank], None],
        on_loss: Callable[[int, str], None],
    ) -> None:
        self._placement = placement
        self._config = config
        self._on_message = on_message
        self._on_loss = on_loss
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._members: list[_Member] = []
        self._ranks: dict[Link, int] = {}
        self._rendezvous: Rendezvous | None = None
        self._changed = asyncio.Event()
        self._folder: str | None = None
        self._server: asyncio.Server | None = None
        self._stopping: asyncio.Task[list[int]] | None = None

    def pid(self, rank: int) -> int | None:
        process = self._members[rank].process if rank < len(self._members) else None
        return process.pid if process else None

    async def start(self) -> list[Ready]:
        """Raises `ConfigError` or `StartError`, after which the caller still has to `stop` the group."""
        placement = self._placement
        if placement.is_local:
            self._folder = tempfile.mkdtemp(prefix="xpuray-")
        listener, address = listen(f"unix:{self._folder}/front" if self._folder else f"tcp:{placement.front.address}:0")
        loop = asyncio.get_running_loop()
        serve = loop.create_unix_server if self._folder else loop.create_server
        self._server = await serve(lambda: Link(self._secret, self._receive, self._disconnect), sock=listener)
        for rank, seat in enumerate(placement.seats):
            wiring = Wiring(
                rank=rank,
                world_size=len(placement.seats),
                front_address=address,
                secret=self._secret,
                folder=self._folder,
                host=None if self._folder else seat.host.address,
                device_index=placement.environments[rank].device_index,
            )
            self._members.append(_Member(create_actor(placement, rank), asyncio.create_task(self._live(wiring))))
        await self._wait_for_all(lambda member: member.link, CONNECT_DEADLINE_S, "did not connect")
        await self._wait_for_all(lambda member: member.ready, SILENCE_DEADLINE_S, "made no progress in start-up")
        return [member.ready for member in self._members if member.ready]

    def send(self, *messages: Submit | Abort) -> None:
        """To rank 0. What is sent to a lost rank is dropped."""
        if link := self._members[0].link:
            link.send(*messages)

    async def stop(self) -> list[int]:
        """Returns the ranks whose process could not be seen to end. It may be called twice."""
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        return await asyncio.shield(self._stopping)

    async def _live(self, wiring: Wiring) -> None:
        member = self._members[wiring.rank]
        reason = "its loop ended"
        try:
            member.process = await member.actor.identify.remote()
            if not self._stopping:
                await member.actor.run.remote(self._placement.environments[wiring.rank], self._config, wiring)
        except ray.exceptions.RayTaskError as error:
            reason = f"{type(error.cause).__name__}: {error.cause}"
        except ray.exceptions.RayError as error:
            reason = "its process died" if member.process else f"Ray could not start its process: {error}"
        if member.link:  # its last words may still be in the socket, whose closing then reports the loss
            asyncio.get_running_loop().call_later(CAUSE_WAIT_S, self._lose, wiring.rank, reason)
        else:
            self._lose(wiring.rank, reason)

    def _receive(self, link: Link, message: FromRank) -> None:
        if self._stopping:
            if link not in self._ranks:
                link.close()
            return
        if isinstance(message, Hello):
            self._ranks[link] = message.rank
            self._members[message.rank].link = link
            if self._rendezvous:
                link.send(self._rendezvous)
        rank = self._ranks[link]
        if isinstance(message, Rendezvous):
            self._rendezvous = message
            for other in self._ranks.keys() - {link}:
                other.send(message)
        elif isinstance(message, Loading):
            self._members[rank].phase = message.phase
        elif isinstance(message, Ready):
            self._members[rank].ready = message
        elif isinstance(message, Failed):
            self._members[rank].failure = message
        self._changed.set()
        self._on_message(rank, message)

    def _disconnect(self, link: Link) -> None:
        if link in self._ranks:
            self._lose(self._ranks[link], "its connection closed")

    def _lose(self, rank: int, reason: str) -> None:
        if not self._stopping and self._members[rank].loss is None:
            self._members[rank].loss = reason
            self._changed.set()
            self._on_loss(rank, reason)

    async def _wait_for_all(self, reached: Callable[[_Member], object], silence_s: float, complaint: str) -> None:
        while True:
            if self._stopping:
                raise StartError("The group was stopped while it started.")
            if any(member.failure or member.loss for member in self._members):
                raise await self._start_error()
            late = [str(rank) for rank, member in enumerate(self._members) if not reached(member)]
            if not late:
                return
            is_downloading = any(member.phase == "download" for member in self._members)
            wait_s = DOWNLOAD_DEADLINE_S if is_downloading else silence_s
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), wait_s)
            except TimeoutError:
                raise StartError(f"Rank {', '.join(late)} {complaint} within {wait_s:.0f} s.") from None

    async def _start_error(self) -> Exception:
        """The first rank to fail may only have missed a peer, so its word counts last."""
        if not any(member.failure and member.failure.kind == "config" for member in self._members):
            await asyncio.sleep(CAUSE_WAIT_S)
        errors: list[tuple[int, Exception]] = []
        for rank, member in enumerate(self._members):
            if (failure := member.failure) and failure.kind == "config":
                errors.append((0, ConfigError(failure.message)))
            elif failure:
                text = f"Rank {rank} failed in start-up: {failure.message}\n{failure.traceback}".rstrip()
                errors.append((3 if failure.kind == "peer" else 1, StartError(text)))
            elif member.loss:
                errors.append((2, StartError(f"Rank {rank} was lost in start-up: {member.loss}.")))
        return min(errors, key=lambda error: error[0])[1]

    async def _stop(self) -> list[int]:
        self._changed.set()
        if self._members and all(member.ready for member in self._members):
            # Killing a rank inside a collective can wedge its card, so they first get to leave by themselves.
            for link, rank in self._ranks.items():
                if rank == 0:
                    link.send(Shutdown())
            await asyncio.wait([member.life for member in self._members], timeout=GENTLE_DEADLINE_S)
        for link in self._ranks:
            link.close()
        if self._server:
            self._server.close()
        gone = await asyncio.gather(*(self._kill(rank) for rank in range(len(self._members))))
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        return [rank for rank, is_gone in enumerate(gone) if not is_gone]

    async def _kill(self, rank: int) -> bool:
        member, host = self._members[rank], self._placement.seats[rank].host
        ray.kill(member.actor)
        member.life.cancel()
        if member.process is None:  # it was never asked to run, so it holds no device
            return True
        with contextlib.suppress(ray.exceptions.RayError, TimeoutError):
            if host == self._placement.front:
                gone = await asyncio.to_thread(end_process, member.process, RAY_KILL_WAIT_S, EXIT_DEADLINE_S)
            else:
                gone = await run_on(host.node_id, end_process, member.process, RAY_KILL_WAIT_S, EXIT_DEADLINE_S)
            if gone:
                return True
        logger.error("Rank %d (pid %d on %s) may still hold its device.", rank, member.process.pid, host.address)
        return False
