"""Moves pages and states between the planes of the cache and a pinned buffer, a chunk at a time, and sums them.

In host memory an entry is its bytes of each plane in turn. One that is larger than a chunk is several such pieces.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xpuray_worker.device import Device
from xpuray_worker.offloading.segment import bytes_per_plane
from xpuray_worker.scheduling.copies import STATE, Item
from xpuray_worker.scheduling.layout import Layout

_LARGEST_ROW_BYTES = 16 << 10
_WORD = 8


class Chunk(NamedTuple):
    """The same stretch of bytes, in every plane, of some items of one group."""

    group: int
    indices: list[int]  # of the items in their copy
    places: list[int]  # their pages or slots on the device
    start: int
    width: int


class Transfer:
    """Any thread may call it. Work runs on a side stream, in the order of the calls, and is done when they return.

    The sums are [items, rows]. Each is of a row's 32-bit words, times random 64-bit weights: integer arithmetic that
    any device does alike, and that misses a change to a row about once in 2**32 times, whatever the change.
    """

    def __init__(self, device: Device, planes: Sequence[Tensor], layout: Layout, chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self._device, self._layout = device, layout
        self._lock = threading.Lock()
        self._side_stream = device.side_stream()
        self._staging, self._scratch = torch.empty(2, chunk_bytes // _WORD, dtype=torch.int64, device=planes[0].device)
        self._weights = device.upload(np.random.PCG64(0).random_raw(_LARGEST_ROW_BYTES // 4).view(np.int64) | 1)
        largest = min(_LARGEST_ROW_BYTES, 1 << (chunk_bytes // layout.num_planes // 2).bit_length() - 1)
        self._row_bytes = {
            group: math.gcd(largest, bytes_per_plane(layout, group), layout.stride, layout.first_slab)
            for group in range(STATE, len(layout.groups))
        }
        self._rows = {
            group: [plane.view(torch.int64).view(-1, size // _WORD) for plane in planes]
            for group, size in self._row_bytes.items()
        }

    def split(self, items: Sequence[Item]) -> Iterator[Chunk]:
        room = self.chunk_bytes // self._layout.num_planes
        for group in dict.fromkeys(item.group for item in items):
            indices = [index for index, item in enumerate(items) if item.group == group]
            size = bytes_per_plane(self._layout, group)
            if not size:  # the rank's stage has no such layer, but its records must stay like the other ranks'
                yield Chunk(group, indices, [], 0, 0)
                continue
            width = min(size, room - room % self._row_bytes[group])
            for first in range(0, len(indices), count := room // width):
                places = [items[index].device for index in indices[first : first + count]]
                for start in range(0, size, width):
                    yield Chunk(group, indices[first : first + count], places, start, min(width, size - start))

    def to_host(self, chunk: Chunk, buffer: Tensor) -> NDArray[np.int64]:
        if not chunk.width:
            return np.zeros((len(chunk.indices), 0), np.int64)
        with self._lock, self._side_stream():
            rows, by_plane, by_item = self._views(chunk)
            for plane, part in zip(self._rows[chunk.group], by_plane.view(len(by_plane), len(rows), -1), strict=True):
                torch.index_select(plane, 0, rows, out=part)
            by_item.copy_(by_plane.transpose(0, 1))
            buffer[: by_item.numel()].copy_(by_item.view(-1), non_blocking=True)
            sums, done = self._sum(chunk, by_item), self._device.mark()
        done.synchronize()
        return sums.numpy()

    def to_device(self, chunk: Chunk, buffer: Tensor) -> NDArray[np.int64]:
        if not chunk.width:
            return np.zeros((len(chunk.indices), 0), np.int64)
        with self._lock, self._side_stream():
            rows, by_plane, by_item = self._views(chunk)
            by_item.view(-1).copy_(buffer[: by_item.numel()], non_blocking=True)
            by_plane.copy_(by_item.transpose(0, 1))
            for plane, part in zip(self._rows[chunk.group], by_plane.view(len(by_plane), len(rows), -1), strict=True):
                plane.index_copy_(0, rows, part)
            sums, done = self._sum(chunk, by_item), self._device.mark()
        done.synchronize()
        return sums.numpy()

    def _views(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """Its rows in each plane, and room for it as [planes, items, words] and as [items, planes, words]."""
        layout, size = self._layout, self._row_bytes[chunk.group]
        if chunk.group == STATE:
            offsets = np.array([layout.state_offset(slot) for slot in chunk.places])
        else:
            offsets = layout.page_offset(chunk.group, np.array(chunk.places))
        rows = (offsets[:, None] + chunk.start) // size + np.arange(chunk.width // size)
        planes, count, words = layout.num_planes, len(offsets), chunk.width // _WORD
        by_plane = self._scratch[: planes * count * words].view(planes, count, words)
        by_item = self._staging[: planes * count * words].view(count, planes, words)
        return self._device.upload(rows.ravel()), by_plane, by_item

    def _sum(self, chunk: Chunk, by_item: Tensor) -> Tensor:
        """The products are twice as large as the words, so the scratch buffer takes half of them at a time."""
        words = by_item.view(torch.int32).view(-1, width := self._row_bytes[chunk.group] // 4)
        products = self._scratch[: len(self._scratch) // width * width].view(-1, width)
        sums = [
            products[: len(part)].copy_(part).mul_(self._weights[:width]).sum(1) for part in words.split(len(products))
        ]
        return self._device.download(torch.cat(sums).view(len(by_item), -1))
