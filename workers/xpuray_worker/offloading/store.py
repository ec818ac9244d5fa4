"""Carries out one rank's copies on threads, beside its steps.

Each thread has one pinned buffer of the ring, and takes a chunk all the way. So while one waits for the device, the
others move bytes to or from the segment. A save waits for all earlier orders. A restore or a drop waits only for those
that touch the same memory, and so a restore may end before a save that was asked for earlier.
"""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from xpuray_worker.device import Device, Event
from xpuray_worker.offloading.segment import DIGEST_BYTES, Bytes, Segment, per_slab
from xpuray_worker.offloading.transfer import Chunk, Transfer
from xpuray_worker.scheduling.copies import Copied, Copy, Drop, Entry
from xpuray_worker.scheduling.layout import Layout

NUM_THREADS = 4
DEADLINE_S = 120.0  # for the next chunk to end, which includes the steps in flight

_NUM_SAVING_THREADS = 2
_CLOSE_DEADLINE_S = 5.0


class CopyError(RuntimeError):
    """A copy between the device and host memory failed or did not end."""


class _Footprint:
    """Some pages or states, on the device or on the host."""

    def __init__(self, layout: Layout, places: Iterable[tuple[int, int]]) -> None:
        self.places = set(places)
        self.groups = {(place - 1) // per_slab(layout, group): group for group, place in self.places}  # by slab

    def overlaps(self, other: "_Footprint") -> bool:
        slabs = self.groups.keys() & other.groups.keys()
        return not self.places.isdisjoint(other.places) or any(self.groups[s] != other.groups[s] for s in slabs)


@dataclass(eq=False)
class _Job:
    order: Copy | Drop
    entries: list[Entry]
    on_host: _Footprint
    on_device: _Footprint
    is_save: bool = False
    serial: int = 0
    after: Event | None = None  # the steps that were launched before it
    blockers: set["_Job"] = field(default_factory=set)
    chunks: deque[Chunk] = field(default_factory=deque)  # that no thread has taken
    num_running: int = 0
    has_begun: bool = False
    digests: list[dict[int, bytes]] = field(default_factory=list)  # of each item, by the start of each piece


class SegmentStore:
    """A `HostStore`. Its threads use the device only between `submit` and `poll`, when no graph may be recorded."""

    def __init__(self, segment: Segment, transfer: Transfer, device: Device, layout: Layout) -> None:
        self.entries: list[Entry] = []
        self.bytes_per_s = 0.0
        self.slab_bytes = layout.slab_bytes
        self._segment, self._transfer, self._device, self._layout = segment, transfer, device, layout
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []  # bounded by the pages that the scheduler holds for them
        self._ended: deque[Copied] = deque()
        self._error: Exception | None = None
        self._is_closed = False
        self._progress_s = 0.0
        self._serial_base, self._last_id = segment.last_serial, 0  # a copy's serial is the base plus its id
        ring = [device.host_buffer(transfer.chunk_bytes // 8, torch.int64) for _ in range(NUM_THREADS)]
        self._threads = [threading.Thread(target=self._work, args=[each], name="copy", daemon=True) for each in ring]
        for thread in self._threads:
            thread.start()

    def submit(self, order: Copy | Drop) -> None:
        job = self._job_for(order)
        with self._changed:
            if not self._jobs:
                self._progress_s = time.monotonic()
            if not job.is_save:
                job.blockers = {
                    each for each in self._jobs if each.on_device.overlaps(job.on_device) or self._clash(each, job)
                }
            self._jobs.append(job)
            self._end_those_without_chunks()
            self._changed.notify(len(job.chunks))

    def poll(self) -> list[Copied]:
        if self._error:
            raise CopyError(f"A copy between the device and host memory failed: {self._error}") from self._error
        if self._jobs and time.monotonic() - self._progress_s > DEADLINE_S:
            raise CopyError(f"A copy between the device and host memory has not moved for {DEADLINE_S:.0f} s.")
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def wait(self) -> list[Copied]:
        """Polls once every order has ended."""
        with self._changed:
            while self._jobs and not self._error and time.monotonic() - self._progress_s <= DEADLINE_S:
                self._changed.wait(DEADLINE_S)
        return self.poll()

    def confirm(self, copy_id: int) -> None:
        self._segment.confirm(self._serial_base + min(copy_id, self._last_id))

    def restart_ids(self) -> None:
        """The next copy may have the id 1 again."""
        self._serial_base, self._last_id = self._serial_base + self._last_id, 0

    def close(self) -> None:
        """Abandons the copies that have not ended."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        deadline_s = time.monotonic() + _CLOSE_DEADLINE_S
        for thread in self._threads:
            thread.join(max(0.0, deadline_s - time.monotonic()))

    def _job_for(self, order: Copy | Drop) -> _Job:
        entries = [Entry(item.group, item.host, item.key) for item in order.items]
        on_host = _Footprint(self._layout, (entry[:2] for entry in entries))
        if isinstance(order, Drop):
            return _Job(order, entries, on_host, _Footprint(self._layout, ()))
        if order.id <= self._last_id:
            self.restart_ids()
        self._last_id = order.id
        on_device = _Footprint(self._layout, (item[:2] for item in order.items))
        job = _Job(order, entries, on_host, on_device, order.is_save, self._serial_base + order.id, self._device.mark())
        job.chunks.extend(self._transfer.split(order.items))
        job.digests = [{} for _ in entries]
        return job

    @staticmethod
    def _clash(first: _Job, second: _Job) -> bool:
        """Restores only read the host's memory."""
        is_changed = any(job.is_save or isinstance(job.order, Drop) for job in (first, second))
        return is_changed and first.on_host.overlaps(second.on_host)

    def _end_those_without_chunks(self) -> None:
        for job in list(self._jobs):
            if not (job.chunks or job.has_begun or job.blockers):
                self._end(job, [])

    def _end(self, job: _Job, failed: list[int]) -> None:
        if isinstance(job.order, Drop):
            self._segment.drop(job.entries)
        else:
            self._ended.append(Copied(job.order.id, failed))
        self._jobs.remove(job)
        for each in self._jobs:
            each.blockers.discard(job)

    def _work(self, buffer: Tensor) -> None:
        try:
            with torch.inference_mode():
                while taken := self._take():
                    self._carry_out(*taken, buffer)
        except Exception as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()

    def _take(self) -> tuple[_Job, Chunk] | None:
        with self._changed:
            while not (self._is_closed or self._error):
                restores = (job for job in self._jobs if job.chunks and not job.is_save and not job.blockers)
                saves = (job for job in self._jobs[:1] if job.chunks and job.num_running < _NUM_SAVING_THREADS)
                if job := next(restores, None) or next(saves, None):
                    if job.is_save and not job.has_begun:
                        self._segment.clear(job.entries)
                    job.has_begun = True
                    job.num_running += 1
                    return job, job.chunks.popleft()
                self._changed.wait()  # for work, of which there may never be any
        return None

    def _carry_out(self, job: _Job, chunk: Chunk, buffer: Tensor) -> None:
        assert job.after is not None
        runs = self._runs(job, chunk, buffer.numpy().view("u1"))
        if job.is_save:
            job.after.synchronize()
            sums = self._transfer.to_host(chunk, buffer)
            for offset, data in runs:
                self._segment.write(offset, data)
        else:
            for offset, data in runs:
                self._segment.read(offset, data)
            job.after.synchronize()
            sums = self._transfer.to_device(chunk, buffer)
        for index, own in zip(chunk.indices, sums, strict=True):
            job.digests[index][chunk.start] = _digest(own.tobytes())
        with self._changed:
            self._progress_s = time.monotonic()
            job.num_running -= 1
            if job.chunks or job.num_running:
                return
        failed = self._conclude(job, buffer)
        with self._changed:
            self._end(job, failed)
            self._end_those_without_chunks()
            self._changed.notify_all()

    def _runs(self, job: _Job, chunk: Chunk, buffer: Bytes) -> Iterator[tuple[int, Bytes]]:
        """Offsets in the segment, each with the part of the buffer that belongs there. Neighbours go together."""
        size, start = self._layout.num_planes * chunk.width, self._layout.num_planes * chunk.start
        offsets, first = [self._segment.offset(job.entries[index]) + start for index in chunk.indices], 0
        for end in range(1, len(offsets) + 1):
            if end == len(offsets) or offsets[end] != offsets[end - 1] + size:
                yield offsets[first], buffer[first * size : end * size]
                first = end

    def _conclude(self, job: _Job, buffer: Tensor) -> list[int]:
        """Validates what was saved, or checks what was restored. What fails is wiped from both sides."""
        assert isinstance(job.order, Copy)
        failed = []
        for index, (entry, pieces) in enumerate(zip(job.entries, job.digests, strict=True)):
            checksum = _digest(b"".join([b"%d" % entry.group, entry.key, *(pieces[at] for at in sorted(pieces))]))
            if job.is_save:
                self._segment.commit(entry, checksum, job.serial)
            elif self._segment.checksum(entry) != checksum:
                failed.append(index)
        if failed:
            self._segment.drop(job.entries[index] for index in failed)
            buffer.zero_()
            for chunk in self._transfer.split([job.order.items[index] for index in failed]):
                self._transfer.to_device(chunk, buffer)
        return failed


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()
