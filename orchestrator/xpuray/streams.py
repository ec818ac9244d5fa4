"""Hands each step's outputs to the requests that wait for them."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Sequence

from xpuray_worker.protocol import Abort, Output, Sampling, Submit


class Stream:
    """A `TokenStream`. What it holds for a slow reader is bounded by its sequences' `max_tokens`."""

    def __init__(self, ids: list[int], abort: Callable[[Iterable[int]], None]) -> None:
        self._ids = ids
        self._abort = abort
        self._unread: list[tuple[int, Output]] = []
        self._arrived = asyncio.Event()

    async def read(self, wait_s: float) -> list[tuple[int, Output]]:
        if not self._unread:
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(wait_s, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()
        unread, self._unread = self._unread, []
        return unread

    def cancel(self, index: int) -> None:
        self._unread = [entry for entry in self._unread if entry[0] != index]
        self._abort([self._ids[index]])

    def close(self) -> None:
        self._unread = []
        self._abort(self._ids)

    def put(self, index: int, output: Output) -> None:
        self._unread.append((index, output))
        self._arrived.set()


class Streams:
    """The open sequences. `send` carries messages to the engine."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._open: dict[int, tuple[Stream, int]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def open(self, sequences: Sequence[tuple[list[int], Sampling]]) -> Stream:
        submits = [Submit(next(self._ids), prompt, sampling) for prompt, sampling in sequences]
        stream = Stream([submit.id for submit in submits], self._abort)
        self._send(*submits)
        self._open.update((submit.id, (stream, index)) for index, submit in enumerate(submits))
        return stream

    def deliver(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            if reader := self._open.get(output.id):  # steps in flight still report on an aborted sequence
                stream, index = reader
                stream.put(index, output)
                if output.finish_reason:
                    del self._open[output.id]

    def fail_all(self, cause: str) -> None:
        self.deliver([Output(sequence_id, [], "error", error=cause) for sequence_id in self._open])

    def _abort(self, ids: Iterable[int]) -> None:
        if aborts := [Abort(sequence_id) for sequence_id in ids if self._open.pop(sequence_id, None)]:
            self._send(*aborts)
