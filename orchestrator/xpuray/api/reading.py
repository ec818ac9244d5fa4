"""Takes in bodies and works on them off the event loop, with a bound on the threads and the bytes that this holds."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from xpuray.api.guard import caller_of
from xpuray.api.limits import MAX_BODY_BYTES, declared_length
from xpuray.errors import OverloadedError, RequestError
from xpuray.requests.grammar_check import checks_for, deferred_checks

BODY_DEADLINE_S = 120.0
STALLED_S = 2.0
MAX_HELD_BYTES = 128 * 2**20  # in each pool
LEAST_CHARGE_BYTES = 2**15  # a request takes memory however short its body is

# The largest body of each pool, and its threads. A body waits only behind others of its own size. The tokenizer needs
# many times a text's size in memory, so the largest go one at a time. Every busy thread competes with the event loop
# for the GIL, so there are few.
_SIZE_CLASSES = ((2**13, 1), (2**16, 1), (2**20, 2), (MAX_BODY_BYTES, 1))

Result = TypeVar("Result")


class NotReadyError(Exception):
    """Raised by work that must not wait on its thread. It is done again once `prepare` has returned."""

    def __init__(self, prepare: Callable[[], Awaitable[None]]) -> None:
        self.prepare = prepare


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout | None = None  # only while it is arriving
    heard_s: float = field(default_factory=time.monotonic)
    is_displaced: bool = False


class _Pool:
    def __init__(self, largest_bytes: int, num_threads: int) -> None:
        self.largest_bytes = largest_bytes
        self.threads: Executor = ThreadPoolExecutor(num_threads, thread_name_prefix="xpuray-reading")
        self._held: dict[_Upload, int] = {}
        self._num_held_bytes = 0
        self._lock = threading.Lock()

    def hold(self, upload: _Upload, num_bytes: int) -> None:
        with self._lock:
            charge = max(num_bytes, LEAST_CHARGE_BYTES)
            more = charge - self._held.get(upload, 0)
            while self._num_held_bytes + more > MAX_HELD_BYTES:
                self._displace_one(upload, charge)
            self._num_held_bytes += more
            self._held[upload] = charge

    def release(self, upload: _Upload) -> None:
        with self._lock:
            self._num_held_bytes -= self._held.pop(upload, 0)

    def _displace_one(self, newcomer: _Upload, charge: int) -> None:
        """A body that is still arriving gives way if it has stalled, or to one of half its size or less."""
        stalled_s = time.monotonic() - STALLED_S
        for other, held in self._held.items():
            if other.deadline and other is not newcomer and (other.heard_s < stalled_s or held >= 2 * charge):
                self._num_held_bytes -= self._held.pop(other)
                other.is_displaced = True
                if not other.deadline.expired():
                    other.deadline.reschedule(0)
                return
        raise _overload()


class BodyReader:
    def __init__(self) -> None:
        self._pools = [_Pool(*shape) for shape in _SIZE_CLASSES]

    async def read(self, request: Request, work: Callable[[bytearray], Result]) -> Result:
        """Work that has begun keeps its place when its client hangs up, since a thread cannot be stopped.

        No thread waits for a new grammar's check. If that finds a fault, the work is done again, and words the refusal.
        """
        upload, work = _Upload(), partial(_as_caller, caller_of(request.scope), work)
        job: Future[Any] | None = None
        try:
            data, pool = await self._take_in(request, upload)
            job = pool.threads.submit(_without_waiting, work, data)
            result: Result
            try:
                result, checks = await asyncio.wrap_future(job)
            except NotReadyError as wait:
                await wait.with_traceback(None).prepare()
                job = pool.threads.submit(_without_waiting, work, data)
                result, checks = await asyncio.wrap_future(job)
            if any([await asyncio.shield(asyncio.wrap_future(check)) for check in checks]):
                job = pool.threads.submit(work, data)
                result = await asyncio.wrap_future(job)
            return result
        finally:
            if job is None:
                self._release(upload)
            else:
                job.add_done_callback(lambda _: self._release(upload))
            job = None  # or its error's traceback and this frame keep each other, and the body, until a collection

    async def _take_in(self, request: Request, upload: _Upload) -> tuple[bytearray, _Pool]:
        data, declared = bytearray(), declared_length(request.scope) or 0
        pool = self._hold(upload, declared)
        try:
            async with asyncio.timeout(BODY_DEADLINE_S) as upload.deadline:
                async for part in request.stream():
                    if upload.is_displaced:
                        raise TimeoutError
                    if len(data) + len(part) > declared:
                        pool = self._hold(upload, len(data) + len(part))
                    data += part
                    upload.heard_s = time.monotonic()
        except ClientDisconnect:
            raise RequestError("The connection closed before the body was whole.") from None
        except TimeoutError:
            data.clear()
            if upload.is_displaced:
                raise _overload() from None
            message = f"The body did not arrive within {BODY_DEADLINE_S:.0f} s. Send the request again."
            raise RequestError(message, status=408) from None
        finally:
            upload.deadline = None
        return data, pool

    def _hold(self, upload: _Upload, num_bytes: int) -> _Pool:
        for pool in self._pools:
            if num_bytes <= pool.largest_bytes:
                pool.hold(upload, num_bytes)
                return pool
            pool.release(upload)  # a body of no declared length has outgrown it
        raise RequestError(f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less at once.", status=413)

    def _release(self, upload: _Upload) -> None:
        for pool in self._pools:
            pool.release(upload)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _as_caller(caller: bytes, work: Callable[[bytearray], Result], data: bytearray) -> Result:
    with checks_for(caller):
        return work(data)


def _without_waiting(work: Callable[[bytearray], Result], data: bytearray) -> tuple[Result, list[Future[str]]]:
    with deferred_checks() as checks:
        return work(data), checks


def _overload() -> OverloadedError:
    limit = f"{MAX_HELD_BYTES >> 20} MiB"
    return OverloadedError(f"Requests of this size that wait to be read are at the limit of {limit}. Try again later.")
