"""One model as the front sees it: what its replicas last said, and the way to them."""

import asyncio
import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope, Send

from xpuray.config.models import Model
from xpuray.errors import OverloadedError, UnavailableError
from xpuray.metrics import Snapshot
from xpuray.serve.front.link import LINK_ERRORS, Link, ask, connect
from xpuray.serve.front.routing import Offer
from xpuray.serve.proxy_errors import CUT_OFF, ResponseTracker
from xpuray.serve.replicas.merging import whole_metrics, whole_status
from xpuray.serve.replicas.messages import SILENT_S, ReplicaView
from xpuray.serve.replicas.routing import RoutingStats, choose

MAX_HELD_BYTES = 128 * 2**20  # of bodies that one model has not taken yet
LEAST_CHARGE_BYTES = 2**15
POLL_S = 0.5
SESSION_HEADER = "x-session-id"


class Standing(NamedTuple):
    """What a replica tells the front."""

    routing: RoutingStats
    is_healthy: bool  # of the whole model, as is the next
    is_live: bool
    task: str | None
    max_model_len: int | None
    adapters: dict[str, str] | None  # the source of each, by name; None while it starts


class Parcel:
    """A body on its way. It counts against its model's bound until that has taken it, or the request ends."""

    def __init__(self, body: bytearray) -> None:
        self.body = body

    @property
    def charge(self) -> int:
        return max(len(self.body), LEAST_CHARGE_BYTES)


class RemoteModel:
    def __init__(self, model: Model, addresses: Sequence[str]) -> None:
        self.name = model.name
        self.settings = model.settings
        self.task: str | None = None
        self.max_model_len: int | None = None
        self.adapters = {module.name: module.path for module in model.settings.lora_modules}
        self._addresses = addresses
        self._standings: list[Standing | None] = [None] * len(addresses)
        self._is_silent = [False] * len(addresses)  # it takes a connection and does not answer
        self._num_open = [0] * len(addresses)
        self._held: dict[Parcel, int] = {}
        self._num_held_bytes = 0

    @property
    def offer(self) -> Offer:
        names = (*self.settings.model_names, *self.adapters)
        return Offer(names, self.task, bool(self.settings.runtime_lora_dir), self.settings.model)

    @property
    def is_healthy(self) -> bool:
        return any(each and each.is_healthy for each in self._standings)

    @property
    def is_live(self) -> bool:
        return any(each and each.is_live for each in self._standings)

    async def keep_polling(self) -> None:
        async def poll(replica: int) -> None:
            while True:
                await self._poll(replica)
                await asyncio.sleep(POLL_S)

        await asyncio.gather(*map(poll, range(len(self._addresses))))

    async def refresh(self) -> None:
        """Nobody waits for a replica that is known to be silent."""
        await asyncio.gather(*(self._poll(at) for at, is_silent in enumerate(self._is_silent) if not is_silent))

    async def status(self) -> dict[str, Any]:
        body = await self._ask_any("status") or whole_status(self.name, self._unreachable, self._why_absent)
        return {**body, "task": self.task}

    async def metrics(self) -> Sequence[Snapshot]:
        return await self._ask_any("metrics") or whole_metrics(self.name, self._unreachable)

    @contextlib.contextmanager
    def holding(self, parcel: Parcel) -> Iterator[None]:
        if self._num_held_bytes + parcel.charge > MAX_HELD_BYTES:
            raise OverloadedError(
                f"Requests that wait for {self.name} are at the limit of {MAX_HELD_BYTES >> 20} MiB. Try again later."
            )
        self._held[parcel] = parcel.charge
        self._num_held_bytes += parcel.charge
        try:
            yield
        finally:
            self._release(parcel)

    async def forward(self, scope: Scope, parcel: Parcel, send: Send) -> bool:
        """Whether the model's own answer was complete. If it raises, nothing has been sent."""
        tracker = ResponseTracker(scope["path"])
        replica, link = await self._connect(Headers(scope=scope).get(SESSION_HEADER, ""))
        self._num_open[replica] += 1
        try:
            await link.send_request(scope, parcel.body)
            self._release(parcel)
            while not tracker.is_complete:
                tracker.note(message := await link.receive())
                await send(message)
        except LINK_ERRORS:
            for message in tracker.ending(CUT_OFF):
                await send(message)
        finally:
            link.close()
            self._num_open[replica] -= 1
        return tracker.is_complete

    @property
    def _unreachable(self) -> list[ReplicaView]:
        return [ReplicaView(None, is_reachable=False)] * len(self._addresses)

    @property
    def _why_absent(self) -> str:
        return f"No replica of {self.name} answers. Serve is starting one, so try again soon."

    def _release(self, parcel: Parcel) -> None:
        self._num_held_bytes -= self._held.pop(parcel, 0)
        parcel.body = bytearray()

    def _in_order(self, session: str = "") -> list[int]:
        """As Serve's router chooses among one model's replicas, and then all the others."""
        replicas = random.sample(range(len(self._addresses)), len(self._addresses))
        stats = [each.routing if (each := self._standings[at]) else {"state": "absent"} for at in replicas]
        groups = [[replicas[position] for position in group] for group in choose(stats, session)]
        best = [at for group in groups for at in sorted(group, key=self._num_open.__getitem__)]
        return list(dict.fromkeys([*best, *replicas]))

    async def _connect(self, session: str) -> tuple[int, Link]:
        for replica in self._in_order(session):
            with contextlib.suppress(*LINK_ERRORS):
                return replica, await connect(self._addresses[replica])
        raise UnavailableError(self._why_absent)

    async def _ask_any(self, question: str) -> Any:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SILENT_S):
                for replica in self._in_order():
                    with contextlib.suppress(*LINK_ERRORS):
                        if not self._is_silent[replica] and (answer := await ask(self._addresses[replica], question)):
                            return answer
        return None

    async def _poll(self, replica: int) -> None:
        try:
            async with asyncio.timeout(SILENT_S):
                standing: Standing = await ask(self._addresses[replica], "standing")
        except LINK_ERRORS as error:
            self._standings[replica], self._is_silent[replica] = None, isinstance(error, TimeoutError)
            return
        self._standings[replica], self._is_silent[replica] = standing, False
        self.task = standing.task or self.task
        self.max_model_len = standing.max_model_len or self.max_model_len
        if known := [each.adapters for each in self._standings if each and each.adapters is not None]:
            self.adapters = {name: source for adapters in known for name, source in adapters.items()}
