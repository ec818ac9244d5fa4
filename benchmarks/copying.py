"""Keeps pages on their way to host memory beside an engine's steps, to see what that costs them."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from unittest.mock import patch

from xpuray.hardware.host_segments import hold_segments, new_owner, release_segments
from xpuray_worker.engine.loop import Engine
from xpuray_worker.host_memory import open_segment
from xpuray_worker.offloading.segment import DIGEST_BYTES, Segment, bytes_per_host_slab, count_host_slabs
from xpuray_worker.offloading.store import SegmentStore
from xpuray_worker.offloading.transfer import Transfer
from xpuray_worker.protocol.messages import StepReport, Work
from xpuray_worker.scheduling.copies import CHUNK_BYTES, Copy, Item

SPELL = 16  # decode steps with copies, and then as many without
SEGMENT_BYTES = 1 << 30
COPY_TOKENS = 2048
COPIES_IN_FLIGHT = 2


@dataclass
class Spells:
    """The times from one decode step's end to the next's."""

    quiet_s: list[float] = field(default_factory=list)
    copying_s: list[float] = field(default_factory=list)
    num_bytes: int = 0


@contextmanager
def copying_in_spells(engine: Engine) -> Iterator[Spells]:
    """The engine's own kind of store saves its first pages again and again, to a segment that nothing else uses."""
    storage, capacity, owner = engine._runner.storage, engine.capacity, new_owner()
    layout, device, step = storage.layout, engine._device, engine.step
    num_slabs, per_slab = (
        count_host_slabs([SEGMENT_BYTES], [bytes_per_host_slab(layout)]),
        layout.groups[0].pages_per_slab,
    )
    segment = Segment(open_segment(hold_segments(owner, [0], SEGMENT_BYTES)[0]), layout, num_slabs, b"1" * DIGEST_BYTES)
    release_segments(owner)
    num_pages = min(COPY_TOKENS // capacity.block_size, capacity.num_pages)
    spells, ids, in_flight, ended_s = Spells(), count(1), 0, None

    def timed_step() -> StepReport | None:
        nonlocal in_flight, ended_s
        is_due = (len(spells.quiet_s) + len(spells.copying_s)) // SPELL % 2
        in_flight -= len(store.poll())
        while is_due and in_flight < COPIES_IN_FLIGHT:
            copy_id, in_flight = next(ids), in_flight + 1
            hosts = [1 + (copy_id * num_pages + page) % (num_slabs * per_slab) for page in range(num_pages)]
            items = [Item(0, 1 + page, host, bytes(DIGEST_BYTES)) for page, host in enumerate(hosts)]
            store.submit(Copy(copy_id, True, items))
            spells.num_bytes += num_pages * layout.slab_bytes // per_slab
        if (report := step()) and report.timing and not Work(*report.timing.work).prefill_tokens:
            before_s, ended_s = ended_s, time.perf_counter()
            if before_s is not None:
                (spells.copying_s if in_flight else spells.quiet_s).append(ended_s - before_s)
        return report

    store = SegmentStore(segment, Transfer(device, storage.planes, layout, CHUNK_BYTES), device, layout)
    with closing(store), patch.object(engine, "step", timed_step):
        yield spells
