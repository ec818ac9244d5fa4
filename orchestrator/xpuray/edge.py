"""Runs inside Serve's proxy, bounds what that holds for one client, and leaves no client without an answer.

Left alone, the proxy takes in a whole body whatever the replica does, and keeps all that a stream writes for a client
that has stopped reading. When a replica dies it breaks the connection, and when Ray does it says nothing.
Serve loads `middlewares` where it finds `PROXY_HOOK_VARIABLE` in its environment.
"""

import asyncio
import logging
from collections.abc import Callable

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xpuray.api.limits import MAX_BODY_BYTES, declared_length
from xpuray.cluster.ray_watchdog import RayWatchdog, watch_this_node
from xpuray.serve.pacing import Pacer
from xpuray.serve.proxy_errors import CUT_OFF, ResponseTracker

MAX_UNREAD_BYTES = 16 * 2**20
STALL_DEADLINE_S = 60.0

_PIECE_BYTES = 2**18  # a socket takes any write whole, so only between pieces does a stall show
_DISCONNECT: Message = {"type": "http.disconnect"}

logger = logging.getLogger(__name__)


def middlewares() -> list[Middleware]:
    return [Middleware(Pacer), Middleware(Edge, watch=watch_this_node)]


class Edge:
    def __init__(self, app: ASGIApp, watch: Callable[[Callable[[str], None]], RayWatchdog] | None = None) -> None:
        self._app = app
        self._open: set[_Exchange] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watchdog = watch(self._on_loss) if watch else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._watchdog and (loss := self._watchdog.loss):
            for message in ResponseTracker(scope["path"]).ending(loss):
                await send(message)
        else:
            self._loop, exchange = asyncio.get_running_loop(), _Exchange(scope, receive, send)
            self._open.add(exchange)
            try:
                await exchange.run(self._app)
            finally:
                self._open.remove(exchange)

    def _on_loss(self, cause: str) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._end_all, cause)

    def _end_all(self, cause: str) -> None:
        for exchange in self._open:
            exchange.end(cause)


class _Exchange:
    """To the application, a client that is cut off looks like one that hung up."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._from_client = receive
        self._to_client = send
        self._is_oversized = (declared_length(scope) or 0) > MAX_BODY_BYTES
        self._num_received_bytes = 0
        self._unread: asyncio.Queue[Message | None] = asyncio.Queue()
        self._num_unread_bytes = 0
        self._tracker = ResponseTracker(scope["path"])
        self._has_ended = self._has_hung_up = False
        self._writer = asyncio.create_task(self._write())

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
            self.end(CUT_OFF)
            await asyncio.wait([self._writer])
            if not self._writer.cancelled():
                self._writer.result()
        finally:
            self._writer.cancel()

    def end(self, cause: str) -> None:
        """With an error, if the answer is not complete."""
        if not (self._has_ended or self._has_hung_up or self._tracker.is_complete):
            for message in self._tracker.ending(cause):
                self._queue(message)
        self._has_ended = True
        self._unread.put_nowait(None)

    async def _receive(self) -> Message:
        """Passes on no more of a body than the replica needs in order to refuse it."""
        while not self._writer.done():
            arrival = asyncio.ensure_future(self._from_client())
            try:
                await asyncio.wait([arrival, self._writer], return_when=asyncio.FIRST_COMPLETED)
                message = arrival.result() if arrival.done() else _DISCONNECT
            finally:
                arrival.cancel()
            self._has_hung_up |= message["type"] == "http.disconnect"
            if message["type"] != "http.request" or not self._is_oversized:
                self._num_received_bytes += len(message.get("body", b""))
                self._is_oversized |= self._num_received_bytes > MAX_BODY_BYTES
                return message
        return _DISCONNECT

    async def _send(self, message: Message) -> None:
        if self._has_ended or self._writer.done():
            return
        if self._num_unread_bytes > MAX_UNREAD_BYTES:
            logger.warning("A client was cut off: it left over %d MiB of its answer unread.", MAX_UNREAD_BYTES >> 20)
            self._writer.cancel()
            await asyncio.wait([self._writer])
        else:
            self._tracker.note(message)
            self._queue(message)

    def _queue(self, message: Message) -> None:
        self._num_unread_bytes += _charge(message)
        self._unread.put_nowait(message)

    async def _write(self) -> None:
        try:
            while message := await self._unread.get():
                body = message.get("body", b"")
                self._num_unread_bytes -= _charge(message)
                last = max(len(body) - 1, 0) // _PIECE_BYTES * _PIECE_BYTES
                for start in range(0, last, _PIECE_BYTES):
                    await self._write_piece({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
                await self._write_piece({**message, "body": body[last:]} if last else message)
        except TimeoutError:
            logger.warning("A client was cut off: it read nothing of its answer for %.0f s.", STALL_DEADLINE_S)

    async def _write_piece(self, message: Message) -> None:
        async with asyncio.timeout(STALL_DEADLINE_S):
            await self._to_client(message)


def _charge(message: Message) -> int:
    """One event with a long prompt's logprobs can pass the limit alone, however fast its client reads."""
    return min(len(message.get("body", b"")), MAX_UNREAD_BYTES // 4)
