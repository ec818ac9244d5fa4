"""Carries requests from the front to a model's replica on the same host, over a Unix socket for each request.

A hop through a Serve handle costs over a millisecond for each token. Here ASGI's messages pass as they are, the
socket's buffer holds back a writer, and a closed socket tells either end that the other has gone.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from starlette.types import ASGIApp, Message, Scope

LINK_ERRORS = (OSError, EOFError)
BACKLOG = 4096
BIND_RETRY_S = 0.5
LINGER_S = 10.0
LAST_ANSWERS_S = 3.0  # after a drain, for answers whose tokens are all there

_LENGTH = struct.Struct("!Q")
_PEER = struct.Struct("iII")  # pid, uid, gid
_PIECE_BYTES = 2**20
_CARRIED = ("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string")

logger = logging.getLogger(__name__)


def address_of(server_id: str, model: int, replica: int) -> str:
    """In Linux's abstract namespace, so that a killed process leaves no file."""
    return f"\0xpuray-{server_id}-{model}-{replica}"


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._reading = asyncio.Lock()  # a watcher for hang-ups may still be unwinding when its answer has ended

    def check_peer(self) -> None:
        """Any user of the host can reach an abstract socket, and only our own may be unpickled."""
        peer = self._writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
        if _PEER.unpack(peer)[1] != os.geteuid():
            raise PermissionError("The other end of the link belongs to another user.")

    async def send(self, value: object, body: bytes | bytearray = b"") -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        data = pickle.dumps(value)
        self._writer.write(_LENGTH.pack(len(data)) + data)
        if body:
            self._writer.write(body)
        await self._writer.drain()

    async def send_request(self, scope: Scope, body: bytes | bytearray) -> None:
        """With no Origin, since the front has checked that and writes the headers of CORS."""
        headers = [(name, value) for name, value in scope["headers"] if name != b"origin"]
        carried = {name: scope[name] for name in _CARRIED if name in scope}
        await self.send((carried | {"headers": headers}, len(body)), body)

    async def receive(self) -> Any:
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        return pickle.loads(await self._reader.readexactly(length))

    async def receive_piece(self) -> bytes:
        """Of a body. Empty once the other end has gone."""
        try:
            async with self._reading:
                return await self._reader.read(_PIECE_BYTES)
        except OSError:
            return b""

    def close(self) -> None:
        self._writer.transport.abort()


async def connect(address: str) -> Link:
    """It never waits: an address takes a connection at once, or refuses."""
    with contextlib.ExitStack() as on_failure:
        plug = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        plug.setblocking(False)
        plug.connect(address)
        link = Link(*await asyncio.open_unix_connection(sock=plug, limit=_PIECE_BYTES))
        on_failure.callback(link.close)
        link.check_peer()
        on_failure.pop_all()
    return link


async def ask(address: str, question: str) -> Any:
    with contextlib.closing(await connect(address)) as link:
        await link.send(question)
        return await link.receive()


@contextlib.asynccontextmanager
async def listening(
    address: str, app: ASGIApp, answers: Mapping[str, Callable[[], Awaitable[object]]], deadline_s: float
) -> AsyncIterator[None]:
    """A replica's end. It waits this long for the address, which the replica before holds until it has ended."""
    tasks: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.add(task := asyncio.create_task(_answer(Link(reader, writer), app, answers)))
        task.add_done_callback(tasks.discard)

    async with asyncio.timeout(deadline_s):
        while (bound := _bind(address)) is None:
            await asyncio.sleep(BIND_RETRY_S)
    server = await asyncio.start_unix_server(accept, sock=bound, backlog=BACKLOG, limit=_PIECE_BYTES)
    try:
        yield
    finally:
        server.close()
        if tasks:
            await asyncio.wait(tasks, timeout=LAST_ANSWERS_S)
        for task in tasks:
            task.cancel()


def _bind(address: str) -> socket.socket | None:
    bound = socket.socket(socket.AF_UNIX)
    try:
        bound.bind(address)
    except OSError:
        bound.close()
        return None
    return bound


async def _answer(link: Link, app: ASGIApp, answers: Mapping[str, Callable[[], Awaitable[object]]]) -> None:
    with contextlib.closing(link), contextlib.suppress(*LINK_ERRORS):
        link.check_peer()
        opening = await link.receive()
        try:
            if isinstance(opening, str):
                answer = await answers[opening]()
                with contextlib.suppress(*LINK_ERRORS):
                    await link.send(answer)
            elif not await _run(link, app, *opening):
                return
        except Exception:
            logger.exception("A request from the front failed.")
            return
        # The front closes first. Until then it may be writing a body that was refused unread, or still be reading.
        async with asyncio.timeout(LINGER_S):
            while await link.receive_piece():
                pass


async def _run(link: Link, app: ASGIApp, scope: Scope, num_bytes: int) -> bool:
    """Whether the answer was complete."""
    is_first, is_complete = True, False

    async def receive() -> Message:
        nonlocal num_bytes, is_first
        is_empty, is_first = is_first and not num_bytes, False
        piece = b"" if is_empty else await link.receive_piece()
        num_bytes -= len(piece)
        if piece or is_empty:
            return {"type": "http.request", "body": piece, "more_body": num_bytes > 0}
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        nonlocal is_complete
        is_complete = message["type"] == "http.response.body" and not message.get("more_body")
        with contextlib.suppress(*LINK_ERRORS):  # `receive` tells of it
            await link.send(message)

    await app(scope, receive, send)
    return is_complete
