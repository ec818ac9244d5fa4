"""Hands hidden states from one stage of a pipeline to the next, through host memory and a socket.

It needs no peer-to-peer access and no collective library, and it is the same within a host and between hosts.
"""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Queue

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C._distributed_c10d import Store

from xpuray_worker.device import Device, Event
from xpuray_worker.distributed.interface import CollectiveError
from xpuray_worker.distributed.rendezvous import DEADLINE, listen_for_ranks
from xpuray_worker.protocol.channel import accept, connect, set_options
from xpuray_worker.protocol.messages import Wiring
from xpuray_worker.protocol.progress import ProgressPage

_HEADER = struct.Struct("!qq")  # the step, and the number of bytes
_DEADLINE_S = DEADLINE.total_seconds()
_CONNECT_DEADLINE_S = 60.0
_CLOSE_DEADLINE_S = 1.0

_Arrival = tuple[int, NDArray[np.uint8]]


class Ring:
    """One rank's two neighbours. Threads do the waiting, so that neither direction holds up a launch."""

    def __init__(
        self, inward: socket.socket, outward: socket.socket, device: Device, progress: ProgressPage, depth: int
    ) -> None:
        """At most `depth` steps are in flight."""
        self._inward, self._outward = inward, outward
        self._device = device
        self._progress = progress
        self._outbox: Queue[tuple[int, Tensor, Event] | None] = Queue(depth + 1)
        self._inbox: Queue[_Arrival | Exception] = Queue(depth + 2)
        self._arrived: _Arrival | None = None
        self._sent = threading.Semaphore(0)
        self._num_unsent = 0
        self._threads = [
            threading.Thread(target=self._reporting_errors, args=[work], name="xpuray-handoff", daemon=True)
            for work in (self._send_all, self._receive_all)
        ]
        for thread in self._threads:
            thread.start()

    def send(self, step: int, hidden: Tensor) -> None:
        """It does not wait for the device."""
        self._outbox.put((step, self._device.download(hidden.contiguous()), self._device.mark()), timeout=_DEADLINE_S)
        self._num_unsent += 1

    def flush(self) -> None:
        """Waits until all is sent. No thread may wait for the device while a graph is recorded."""
        for _ in range(self._num_unsent):
            if not self._sent.acquire(timeout=_DEADLINE_S):
                raise CollectiveError(f"the next stage took no hidden states for {_DEADLINE_S:.0f} s")
        self._num_unsent = 0

    def has_arrived(self, wait_s: float) -> bool:
        if self._arrived is None:
            with suppress(Empty):
                if isinstance(arrival := self._inbox.get(timeout=wait_s), Exception):
                    raise arrival
                self._arrived = arrival
        return self._arrived is not None

    def receive(self, step: int, into: Tensor) -> None:
        """Waits for the step's hidden states, but not for their copy to the device."""
        if not self.has_arrived(0):
            self._progress.awaits(step)
            with self._progress.held_up():
                self.has_arrived(_DEADLINE_S)
        if self._arrived is None:
            raise CollectiveError(f"the stage before this one sent nothing for {_DEADLINE_S:.0f} s")
        (sent_step, data), self._arrived = self._arrived, None
        self._progress.awaits(0)
        if (sent_step, len(data)) != (step, into.nbytes):
            raise RuntimeError(f"Step {step} expected {into.nbytes} bytes, and got {len(data)} of step {sent_step}")
        into.copy_(self._device.upload(data, np.uint8).view(into.dtype).view(into.shape))

    def close(self) -> None:
        self._outbox.put(None, timeout=_CLOSE_DEADLINE_S)
        for connection in (self._inward, self._outward):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(_CLOSE_DEADLINE_S)
        self._inward.close()
        self._outward.close()

    def _reporting_errors(self, work: Callable[[], None]) -> None:
        """The rank's own thread raises them when it next waits for a step."""
        try:
            work()
        except OSError as error:
            self._inbox.put(CollectiveError(f"the connection to a neighbouring stage failed: {error}"))
        except RuntimeError as error:
            self._inbox.put(error)
        self._sent.release(self._outbox.maxsize + 1)

    def _send_all(self) -> None:
        while (item := self._outbox.get()) is not None:
            step, hidden, copied = item
            copied.synchronize()
            self._progress.handed_on(step)
            self._outward.sendall(_HEADER.pack(step, hidden.nbytes))
            self._outward.sendall(hidden.view(-1).view(torch.uint8).numpy().data)
            self._sent.release()

    def _receive_all(self) -> None:
        while True:
            step, size = _HEADER.unpack(self._read(_HEADER.size).data)
            self._inbox.put((step, self._read(size)))

    def _read(self, size: int) -> NDArray[np.uint8]:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := self._inward.recv_into(data[done:].data, 0, socket.MSG_WAITALL)):
                raise ConnectionError("it was closed")
            done += count
        return data


def open_ring(store: Store, wiring: Wiring, num_stages: int, device: Device, progress: ProgressPage) -> Ring:
    """Each rank hands on to the one with the same shard in the next stage, and the last stage to the first."""
    following = (wiring.rank - wiring.world_size // num_stages) % wiring.world_size
    listener, address = listen_for_ranks(wiring, "ring")
    with listener:
        store.set(f"ring-{wiring.rank}", address)
        try:
            outward = connect(store.get(f"ring-{following}").decode(), wiring.secret, _CONNECT_DEADLINE_S)
            inward = accept(listener, wiring.secret, _CONNECT_DEADLINE_S)
        except OSError as error:
            raise CollectiveError(f"a neighbouring stage could not be reached: {error}") from error
    for connection in (inward, outward):
        set_options(connection)
    # An idle stage waits for as long as no request comes. The ends of steps have the supervisor's deadlines.
    inward.settimeout(None)
    inward.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
    return Ring(inward, outward, device, progress, num_stages + 1)
