"""Typed messages over a stream socket: a 4-byte length, then MessagePack. Nothing is ever unpickled.

A connection opens with the group's secret, so a listener hears only from its own group. ZeroMQ would
not be shorter: it reconnects in silence, where a closed connection here is the news that a rank is gone.
"""

import hmac
import select
import socket
import struct
import time
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")

HEADER = struct.Struct("!I")
SECRET_BYTES = 32
GREETING_DEADLINE_S = 5
SEND_DEADLINE_S = 600.0
PROBE_PERIOD_S = 10
NUM_PROBES = 12  # two minutes, so that the supervisor has judged a cut link before a rank leaves over it
REST_OF_A_MESSAGE_S = 0.005  # a large one is many socket buffers, and would otherwise take as many steps

_encoder = msgspec.msgpack.Encoder()


class ChannelClosedError(ConnectionError):
    """The other end is gone."""


def frame(message: msgspec.Struct) -> bytes:
    body = _encoder.encode(message)
    return HEADER.pack(len(body)) + body


class Unframer(Generic[Incoming]):
    """Turns received bytes, however they were cut, into whole messages."""

    def __init__(self, incoming: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self.buffer = bytearray()  # the beginning of the next message

    def feed(self, data: bytes) -> list[Incoming]:
        buffer = self.buffer
        buffer += data
        messages, start = [], 0
        while len(buffer) - start >= HEADER.size:
            end = start + HEADER.size + HEADER.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            messages.append(self._decoder.decode(buffer[start + HEADER.size : end]))
            start = end
        del buffer[:start]
        return messages


class Channel(Generic[Incoming]):
    """The blocking end of a connection. `incoming` is the type, or union of types, that it receives."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        set_options(connection)
        self._socket = connection
        self._unframer: Unframer[Incoming] = Unframer(incoming)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def send(self, message: msgspec.Struct) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise ChannelClosedError(str(error)) from error

    def receive(self, wait_s: float) -> list[Incoming]:
        """The messages that have arrived, waiting up to `wait_s` for the first."""
        messages: list[Incoming] = []
        deadline = time.monotonic() + wait_s
        while self._poller.poll(0 if messages else max(0.0, deadline - time.monotonic()) * 1000):
            try:
                data = self._socket.recv(1 << 18)
            except OSError:
                data = b""
            if not data:
                if messages:
                    break
                raise ChannelClosedError("the connection was closed")
            messages += self._unframer.feed(data)
            if self._unframer.buffer:
                deadline = max(deadline, time.monotonic() + REST_OF_A_MESSAGE_S)
        return messages

    def close(self) -> None:
        self._socket.close()


def set_options(connection: socket.socket) -> None:
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # An idle rank only listens, so it would never learn that the other end gave up behind a cut link.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_PERIOD_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_PERIOD_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, NUM_PROBES)
    connection.settimeout(SEND_DEADLINE_S)


def listen(address: str) -> tuple[socket.socket, str]:
    """A listening socket and its address, which differs from the one given where that asked for port 0."""
    scheme, _, place = address.partition(":")
    if scheme == "unix":
        return socket.create_server(place, family=socket.AF_UNIX), address
    host, _, port = place.rpartition(":")
    listener = socket.create_server((host, int(port)))
    return listener, f"tcp:{host}:{listener.getsockname()[1]}"


def connect(address: str, secret: bytes, deadline_s: float) -> socket.socket:
    scheme, _, place = address.partition(":")
    if scheme == "unix":
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(deadline_s)
        connection.connect(place)
    else:
        host, _, port = place.rpartition(":")
        connection = socket.create_connection((host, int(port)), deadline_s)
    connection.sendall(secret)
    return connection


def accept(listener: socket.socket, secret: bytes, deadline_s: float) -> socket.socket:
    """The next connection that knows the secret."""
    deadline = time.monotonic() + deadline_s
    while (left_s := deadline - time.monotonic()) > 0:
        listener.settimeout(left_s)
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            break
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", GREETING_DEADLINE_S, 0))
        with suppress(OSError):
            if hmac.compare_digest(connection.recv(SECRET_BYTES, socket.MSG_WAITALL), secret):
                return connection
        connection.close()
    raise TimeoutError(f"no rank of the group connected within {deadline_s:.0f} s")
