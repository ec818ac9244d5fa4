"""Brings a waiting sequence's prefix back into the device's prefix cache. It is then admitted as any other is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xpuray_worker.scheduling.cache import Cache, Hit
from xpuray_worker.scheduling.copies import STATE, Entry, Item
from xpuray_worker.scheduling.host.index import HostIndex
from xpuray_worker.scheduling.host.prefixes import Part, Prefixes
from xpuray_worker.scheduling.pages import SPARE_PAGE
from xpuray_worker.scheduling.sequence import Sequence

_PIECE_S = 0.1  # each piece that ends is a sign of progress, and frees those who wait for the prefix's beginning
_MOST_RESTORES = 8  # before it starts, as others may evict what came back while it waits for a row


class Restore(NamedTuple):
    """A longer hit, of which the device lacks some parts."""

    hit: Hit  # with the pages that the device has
    missing: list[Part]
    first: int  # pages of the device's own hit


@dataclass(eq=False)
class Reservation:
    """All the memory that a sequence will start with."""

    sequence: Sequence
    pages: list[list[int]]  # of each group, and then the state
    entries: list[Entry]
    num_copies: int = 0


class Restorer:
    def __init__(self, cache: Cache, host: HostIndex, prefixes: Prefixes) -> None:
        self._cache = cache
        self._device = [*cache.pools, cache.states.pool]
        self._host = host
        self._prefixes = prefixes
        self._under_way: set[Sequence] = set()
        self._arriving: set[Part] = set()
        self._num_slabs = 0.0  # of those
        self.num_damaged_entries = 0

    def is_under_way(self, sequence: Sequence) -> bool:
        return sequence in self._under_way

    def is_coming(self, restore: Restore) -> bool:
        """Whether another sequence's restore brings some of it."""
        return not self._arriving.isdisjoint(restore.missing)

    def find(self, sequence: Sequence, hit: Hit, wait_s: float) -> Restore | None:
        """None unless it is quicker than computing. `wait_s` is what the steps of others would add."""
        if sequence.scores_prompt or len(sequence.restored_from) >= _MOST_RESTORES:
            return None
        prefixes, first = self._prefixes, hit.num_pages
        count = (sequence.num_tokens - 1) // prefixes.block_size
        keys = sequence.page_keys(count, prefixes.block_size)
        for group in prefixes.whole_groups:
            count = next((place for place in range(first, count) if not self._has(group, keys[place])), count)
        if (count := prefixes.last_checkpoint(keys, count, first, self._has)) == first:
            return None
        parts = [(group, key) for key in keys[first:count] for group in prefixes.whole_groups]
        pages = [list(own) if group in prefixes.whole_groups else [] for group, own in enumerate(hit.pages)]
        missing = []
        for group, key in parts + prefixes.checkpoint(keys, count):
            if key not in self._device[group]:
                missing.append((group, key))
            elif group != STATE:
                pages[group].append(self._device[group][key])
        slabs = self._num_slabs + prefixes.slabs(part for part in missing if part not in self._arriving)
        if not missing or not prefixes.is_worth_copying(first, count, slabs, wait_s):
            return None
        return Restore(Hit(count, pages, count), missing, first)

    def pages_wanted(self, restore: Restore, end: int) -> list[int]:
        """In each group, for the sequence to reach the length `end`."""
        return [sum(each) for each in zip(*self._new_pages(restore, end), strict=True)]

    def begin(self, sequence: Sequence, restore: Restore, end: int) -> tuple[Reservation, list[list[Item]]]:
        """The snapshot's slab stands in for that of the state, which may take its place at the start."""
        key, states = sequence.keys[restore.hit.num_pages - 1], self._device[STATE]
        pages = [*map(list, restore.hit.pages), [states[key]] if key in states else []]
        for pool, own in zip(self._device, pages, strict=True):
            pool.share(own)
        entries, items = [self._host.hold(*part) for part in restore.missing], []
        for group, host, key in entries:
            pages[group].append(page := self._device[group].allocate(is_frugal=True))
            items.append(Item(group, page, host, key))
        for group, count in enumerate(self._new_pages(restore, end)[1]):
            pages[group] += [self._device[group].allocate(is_frugal=True) for _ in range(count)]
        sequence.restored_from.append(restore.first)
        self._under_way.add(sequence)
        self._arriving.update(restore.missing)
        self._num_slabs += self._prefixes.slabs(restore.missing)
        pieces = list(self._cut(items))
        return Reservation(sequence, pages, entries, len(pieces)), pieces

    def arrived(self, reservation: Reservation, items: list[Item], failed: set[int]) -> None:
        for index, (group, page, host, key) in enumerate(items):
            self._arriving.remove((group, key))
            self._num_slabs -= self._prefixes.shares[group]
            if not self._host.has(group, key) or self._host.pools[group][key] != host:
                continue  # a sequence that failed meanwhile had it too
            if index in failed:
                self._host.drop(group, key)
                self.num_damaged_entries += 1
            else:
                self._device[group].index(page, key)
        reservation.num_copies -= 1
        if not reservation.num_copies:
            self._under_way.discard(reservation.sequence)
            self._host.release(reservation.entries)
            for pool, pages in zip(self._device, reservation.pages, strict=True):
                pool.release(pages)

    def _has(self, group: int, key: bytes) -> bool:
        return key in self._device[group] or self._host.has(group, key)

    def _new_pages(self, restore: Restore, end: int) -> tuple[list[int], list[int]]:
        """In each group: for the copy, and for the tokens that follow it."""
        copied = [0] * len(self._device)
        for group, _ in restore.missing:
            copied[group] += 1
        whole = [own + [SPARE_PAGE] * count for own, count in zip(restore.hit.pages, copied, strict=False)]
        return copied[:STATE], self._cache.pages_wanted(restore.hit._replace(pages=whole), end)

    def _cut(self, items: list[Item]) -> Iterator[list[Item]]:
        first, took_s = 0, 0.0
        for end, item in enumerate(items, 1):
            took_s += self._prefixes.shares[item.group] * self._prefixes.speeds.slab_s
            if took_s >= _PIECE_S or end == len(items):
                yield items[first:end]
                first, took_s = end, 0.0
