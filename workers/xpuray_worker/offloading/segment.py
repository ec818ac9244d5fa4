"""The format of one rank's shared memory: a header, a record for each place in a slab, and the slabs.

A record is cleared before the bytes of its entry change, and its serial is written last. So whenever the process is
killed, each record that has a serial describes whole bytes.
"""

import mmap
import os
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from xpuray_worker.scheduling.copies import STATE, Entry
from xpuray_worker.scheduling.layout import Layout

DIGEST_BYTES = 16  # of a key, a checksum and a fingerprint

_HEADER = np.dtype([("fingerprint", f"V{DIGEST_BYTES}"), ("confirmed", "i8")])  # the last serial that is trusted
_RECORD = np.dtype([("serial", "i8"), ("group", "i8"), ("key", f"V{DIGEST_BYTES}"), ("checksum", f"V{DIGEST_BYTES}")])
_HEADER_BYTES = 4096  # the slabs start at a multiple of it too

Bytes = NDArray[np.uint8]


def bytes_per_host_slab(layout: Layout) -> int:
    return layout.slab_bytes + _records_per_slab(layout) * _RECORD.itemsize


def count_host_slabs(segment_bytes: Sequence[int], slab_bytes: Sequence[int]) -> int:
    """For ranks that share out their segments' bytes. In one more, start-up proves a round trip and harms no entry."""
    return max(0, sum(size - 2 * _HEADER_BYTES for size in segment_bytes) // sum(slab_bytes) - 1)


def per_slab(layout: Layout, group: int) -> int:
    return 1 if group == STATE else layout.groups[group].pages_per_slab


def bytes_per_plane(layout: Layout, group: int) -> int:
    """Of a page of this group, or of a state."""
    return layout.state_bytes if group == STATE else layout.group_layouts[group].page_bytes


class Segment:
    """It takes over the descriptor, and grows the file to fit. Threads may use it at once for separate entries."""

    def __init__(self, descriptor: int, layout: Layout, num_slabs: int, fingerprint: bytes) -> None:
        weakref.finalize(self, os.close, descriptor)
        self._descriptor, self._layout, self._width = descriptor, layout, _records_per_slab(layout)
        table_bytes = (num_slabs + 1) * self._width * _RECORD.itemsize
        self._first_slab = _HEADER_BYTES * (1 + -(-table_bytes // _HEADER_BYTES))
        size = self._first_slab + (num_slabs + 1) * layout.slab_bytes
        os.ftruncate(descriptor, max(size, os.fstat(descriptor).st_size))
        self._bytes = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self._header = self._bytes[: _HEADER.itemsize].view(_HEADER)
        records = self._bytes[_HEADER_BYTES : _HEADER_BYTES + table_bytes].view(_RECORD)
        self._serials, self._groups, self._keys, self._checksums = (records[name] for name in _RECORD.names or ())
        if self._header["fingerprint"].tobytes() != fingerprint:
            self._header["fingerprint"] = bytes(DIGEST_BYTES)
            self._serials[:] = 0
            self._header["confirmed"] = 0
            self._header["fingerprint"] = fingerprint
        self._serials[num_slabs * self._width :] = 0

    @property
    def last_serial(self) -> int:
        return int(max(self._serials.max(), self._header["confirmed"][0]))

    def confirm(self, serial: int) -> None:
        self._header["confirmed"] = serial

    def drop_unconfirmed(self) -> None:
        self._serials[self._serials > self._header["confirmed"]] = 0

    def count_records(self) -> int:
        """Up to the last that is valid."""
        return int(np.flatnonzero(self._serials).max(initial=-1)) + 1

    def describe(self, num_records: int) -> NDArray[np.int64]:
        """[records, 4], by which ranks compare what they hold: 1 if it is valid, its group, and its key."""
        keys = self._keys[:num_records].copy().view(np.int64).reshape(num_records, -1)
        return np.column_stack([self._serials[:num_records] != 0, self._groups[:num_records], keys])

    def keep_only(self, are_kept: NDArray[np.bool_]) -> list[Entry]:
        """Of the first records, these, and none of the rest. It gives their entries, oldest first."""
        self._serials[len(are_kept) :] = 0
        self._serials[: len(are_kept)][~are_kept] = 0
        records = np.flatnonzero(self._serials)
        records = records[np.argsort(self._serials[records], kind="stable")]
        columns = self._groups[records], *np.divmod(records, self._width), self._keys[records]
        return [
            Entry(group, 1 + slab * per_slab(self._layout, group) + place, key)
            for group, slab, place, key in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def clear(self, entries: Sequence[Entry]) -> None:
        """Invalidates all that lies where these are to be written, and any other group's entries in their slabs."""
        records = np.array([self._record(entry) for entry in entries], np.int64)
        self._serials[records] = 0
        for slab, group in set(zip((records // self._width).tolist(), (each.group for each in entries), strict=True)):
            within = slice(slab * self._width, (slab + 1) * self._width)
            self._serials[within][self._groups[within] != group] = 0

    def commit(self, entry: Entry, checksum: bytes, serial: int) -> None:
        record = self._record(entry)
        self._groups[record], self._keys[record], self._checksums[record] = entry.group, entry.key, checksum
        self._serials[record] = serial

    def drop(self, entries: Iterable[Entry]) -> None:
        """Another entry that has taken the place of one of them stays."""
        for entry in entries:
            if self.checksum(entry) is not None:
                self._serials[self._record(entry)] = 0

    def checksum(self, entry: Entry) -> bytes | None:
        """None unless it is valid."""
        record = self._record(entry)
        if self._serials[record] and self._groups[record] == entry.group and self._keys[record].item() == entry.key:
            return bytes(self._checksums[record])
        return None

    def offset(self, entry: Entry) -> int:
        layout = self._layout
        slab, place = divmod(entry.host - 1, per_slab(layout, entry.group))
        entry_bytes = layout.num_planes * bytes_per_plane(layout, entry.group)
        return self._first_slab + slab * layout.slab_bytes + place * entry_bytes

    def read(self, offset: int, into: Bytes) -> None:
        """Through the mapping, which is faster than `pread` even while a new process takes its page faults."""
        np.copyto(into, self._bytes[offset : offset + len(into)])

    def write(self, offset: int, data: Bytes) -> None:
        """Through the descriptor, which takes no faults on new pages, and raises where the mapping would signal."""
        if os.pwrite(self._descriptor, data.data, offset) < len(data):
            raise OSError("The host has no memory left for the cache. Lower --kv-offloading-size.")

    def _record(self, entry: Entry) -> int:
        slab, place = divmod(entry.host - 1, per_slab(self._layout, entry.group))
        return slab * self._width + place


def _records_per_slab(layout: Layout) -> int:
    return max(group.pages_per_slab for group in layout.groups)
