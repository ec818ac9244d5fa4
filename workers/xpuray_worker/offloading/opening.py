"""Opens the cache in host memory on every rank, proves it, and finds the entries that all ranks hold."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.host_memory import open_segment
from xpuray_worker.offloading.fingerprint import fingerprint
from xpuray_worker.offloading.segment import (
    DIGEST_BYTES,
    Segment,
    bytes_per_host_slab,
    bytes_per_plane,
    count_host_slabs,
    per_slab,
)
from xpuray_worker.offloading.store import CopyError, SegmentStore
from xpuray_worker.offloading.transfer import Transfer
from xpuray_worker.protocol.messages import HostSegment
from xpuray_worker.scheduling.copies import CHUNK_BYTES, STATE, Copied, Copy, Drop, Entry, Item
from xpuray_worker.scheduling.layout import Layout

_TIMED_BYTES = 512 << 20
_TIMED_BYTES_ON_THE_CPU = 2 << 20
_OFF = "The cache in host memory is off, so a prompt that has left the device's cache is computed again, because"


class StoreUnavailableError(Exception):
    """Raised on every rank alike, with a sentence for the fallbacks."""


def open_store(
    source: HostSegment,
    content: object,
    planes: Sequence[Tensor],
    layout: Layout,
    device: Device,
    group: Collective,
    chunk_bytes: int = CHUNK_BYTES,
) -> tuple[SegmentStore, int]:
    """The store, and how many slabs it has on every rank. It overwrites the device's cache."""
    num_slabs = _count_slabs(source, layout, device, group)
    if not num_slabs:
        raise StoreUnavailableError(f"{_OFF} it is too small to hold anything. Raise --kv-offloading-size.")
    name = fingerprint(content, layout, group.rank, group.world_size, num_slabs, chunk_bytes)
    store, problem, bytes_per_s = None, None, 0.0
    try:
        segment = Segment(open_segment(source), layout, num_slabs, name)
        if source.drops_unconfirmed:
            segment.drop_unconfirmed()
        store = SegmentStore(segment, Transfer(device, planes, layout, chunk_bytes), device, layout)
        bytes_per_s = _prove(store, planes, layout, num_slabs, device)
    except (OSError, RuntimeError, MemoryError) as error:
        problem = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    have_failed = gather_numbers(problem is not None, device, group)
    if store is None or any(have_failed):
        if store:
            store.close()
        failed = f"rank {have_failed.index(1)} could not copy through it"
        raise StoreUnavailableError(f"{_OFF} {failed}{f' ({problem})' if problem else ''}.")
    slab_ns = max(gather_numbers(round(1e9 * layout.slab_bytes / bytes_per_s), device, group))
    store.bytes_per_s = 1e9 * layout.slab_bytes / max(1, slab_ns)  # at the pace of the slowest rank
    store.entries = _agree(segment, device, group)
    return store, num_slabs


def _count_slabs(source: HostSegment, layout: Layout, device: Device, group: Collective) -> int:
    """A slab takes more of some ranks than of others, where stages or shards are uneven."""
    own = source.pool, source.num_bytes, bytes_per_host_slab(layout)
    pools, sizes, slabs = (np.array(gather_numbers(number, device, group)) for number in own)
    return min(count_host_slabs(sizes[pools == pool].tolist(), slabs[pools == pool].tolist()) for pool in set(pools))


def _agree(segment: Segment, device: Device, collective: Collective) -> list[Entry]:
    """Each rank invalidates what another lacks."""
    if not (count := min(gather_numbers(segment.count_records(), device, collective))):
        return segment.keep_only(np.zeros(0, bool))
    held = collective.all_gather(device.upload(segment.describe(count))).cpu().numpy()  # [ranks, records, 4]
    return segment.keep_only((held == held[0]).all(axis=(0, 2)))


def _prove(store: SegmentStore, planes: Sequence[Tensor], layout: Layout, host_slab: int, device: Device) -> float:
    """Sends a slab of each kind there and back, and gives the rate of a larger restore in bytes a second."""

    def items(group: int, slab: int) -> list[Item]:
        count = per_slab(layout, group)
        firsts = 1 + slab * count, 1 + host_slab * count
        return [Item(group, firsts[0] + at, firsts[1] + at, at.to_bytes(DIGEST_BYTES)) for at in range(count)]

    def copy(copied: list[Item], *, is_save: bool) -> None:
        store.submit(Copy(1, is_save, copied))
        if store.wait() != [Copied(1)]:
            raise CopyError("a checksum did not hold")

    slabs = [plane[layout.first_slab :].view(torch.int32).view(-1, layout.stride // 4) for plane in planes]
    held = [group for group in (*range(len(layout.groups)), STATE) if bytes_per_plane(layout, group)]
    for group in reversed(held):  # the first stays
        size = per_slab(layout, group) * bytes_per_plane(layout, group) // 4
        pattern = device.upload(np.random.default_rng(group - STATE).integers(1 << 31, size=size), np.int32)
        for index, plane in enumerate(slabs):
            torch.bitwise_xor(pattern, index, out=plane[0, :size])
        copy(items(group, 0), is_save=True)
        for plane in slabs:
            plane[0].zero_()
        copy(items(group, 0), is_save=False)
        if not all(torch.equal(plane[0, :size], pattern ^ index) for index, plane in enumerate(slabs)):
            raise CopyError("the bytes that came back differ from those that were sent")

    timed_bytes = _TIMED_BYTES_ON_THE_CPU if device.kind == "cpu" else _TIMED_BYTES
    count = min(len(slabs[0]), -(-timed_bytes // layout.slab_bytes))
    timed = [item for slab in range(count) for item in items(held[0], slab)]
    began_s = time.perf_counter()
    copy(timed, is_save=False)
    took_s = time.perf_counter() - began_s
    store.submit(Drop([Entry(item.group, item.host, item.key) for item in items(held[0], 0)]))
    store.restart_ids()
    for plane in slabs:
        plane[:count].zero_()
    return count * layout.slab_bytes / took_s
