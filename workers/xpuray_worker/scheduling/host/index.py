"""Which prefixes host memory holds, and where. It has slabs and pools as the device has, and evicts alike."""

from collections.abc import Iterable
from itertools import groupby

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.copies import STATE, Entry
from xpuray_worker.scheduling.host.prefixes import Part
from xpuray_worker.scheduling.slabs import PagePool, Slabs


class _Pool(PagePool):
    """Notes the entries that it gives up, as the ranks must drop them too."""

    def __init__(self, slabs: Slabs, per_slab: int, group: int, dropped: list[Entry]) -> None:
        super().__init__(slabs, per_slab)
        self._group = group
        self._dropped = dropped

    def entries(self, pages: Iterable[int]) -> list[Entry]:
        return [Entry(self._group, page, self._key_by_page[page]) for page in pages if page in self._key_by_page]

    def entries_in(self, slab: int) -> list[Entry]:
        return self.entries(self._pages(slab))

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def forget(self, held_pages: Iterable[int]) -> None:
        entries = self.entries(held_pages)
        self._dropped += entries
        super().forget(entry.host for entry in entries)


class HostIndex:
    def __init__(self, capacity: Capacity, entries: list[Entry]) -> None:
        """`entries` come oldest first."""
        self.slabs = Slabs(capacity.num_host_slabs)
        self._dropped: list[Entry] = []
        sizes = [*enumerate(group.pages_per_slab for group in capacity.groups), (STATE, 1)]
        self.pools = [_Pool(self.slabs, per_slab, group, self._dropped) for group, per_slab in sizes]
        self._arriving: dict[Part, int] = {}  # being saved, and so not to be restored yet
        self._rebuild(entries)

    @property
    def num_used_slabs(self) -> int:
        return self.slabs.num_slabs - len(self.slabs.blank)

    def entries(self) -> list[Entry]:
        """Those that count, the next to be evicted first."""
        held = set(range(self.slabs.num_slabs)).difference(self.slabs.blank, self.slabs.idle)
        return [entry for slab in (*self.slabs.idle, *held) for pool in self.pools for entry in pool.entries_in(slab)]

    def has(self, group: int, key: bytes) -> bool:
        return key in self.pools[group]

    def is_arriving(self, group: int, key: bytes) -> bool:
        return (group, key) in self._arriving

    def will_have(self, group: int, key: bytes) -> bool:
        return key in self.pools[group] or (group, key) in self._arriving

    def hold(self, group: int, key: bytes) -> Entry:
        """One that it has or will have."""
        pool = self.pools[group]
        pool.share((page := pool[key] if key in pool else self._arriving[group, key],))
        return Entry(group, page, key)

    def has_room(self, counts: Iterable[int]) -> bool:
        """For so many more in each group, and then states."""
        needed = sum(pool.slabs_needed(count) for pool, count in zip(self.pools, counts, strict=True))
        return needed <= self.slabs.num_free

    def add(self, group: int, key: bytes) -> Entry | None:
        """Held twice: for the caller, and until it has `arrived`. None if all the memory is held."""
        if self.pools[group].slabs_needed(1) > self.slabs.num_free:
            return None
        self._arriving[group, key] = self.pools[group].allocate()
        return self.hold(group, key)

    def arrived(self, entry: Entry, *, is_whole: bool) -> None:
        """Once every rank has reported."""
        group, page, key = entry
        is_wanted = self._arriving.get((group, key)) == page
        if is_wanted:
            del self._arriving[group, key]
        if is_wanted and is_whole:
            self.pools[group].index(page, key)
        elif is_wanted:
            self._dropped.append(entry)
        self.pools[group].release((page,))

    def release(self, entries: list[Entry]) -> None:
        """The last of them is evicted first."""
        for group, run in groupby(reversed(entries), key=lambda entry: entry.group):
            self.pools[group].release([entry.host for entry in run][::-1])

    def is_held(self, group: int, key: bytes) -> bool:
        pool = self.pools[group]
        return pool.is_held(pool[key]) if key in pool else (group, key) in self._arriving

    def drop(self, group: int, key: bytes) -> None:
        if (page := self._arriving.pop((group, key), None)) is not None:
            self._dropped.append(Entry(group, page, key))
        self.pools[group].discard(key)

    def take_dropped(self) -> list[Entry]:
        dropped = self._dropped.copy()
        self._dropped.clear()
        return dropped

    def _rebuild(self, entries: list[Entry]) -> None:
        """A group may have died between writing an entry and dropping those that it replaced. The newer one wins."""
        owners: dict[int, int] = {}
        kept = []
        for entry in reversed(entries):
            pool = self.pools[entry.group]
            owner = owners.get(slab := (entry.host - 1) // pool.per_slab, entry.group)
            if owner != entry.group or entry.key in pool:
                self._dropped.append(entry)
            elif not pool.is_held(entry.host):
                owners[slab] = entry.group
                pool.share((entry.host,))
                pool.index(entry.host, entry.key)
                kept.append(entry)
        self.slabs.blank = [slab for slab in self.slabs.blank if slab not in owners]
        self.release(kept)
