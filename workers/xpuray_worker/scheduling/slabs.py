"""The cache's one budget of memory, and the pools that draw on it.

Memory is cut into equal slabs. At any time a slab holds pages of one cache group, or one state. A page that nobody
holds keeps its prefix until its memory is needed, for which the slab that was used least recently goes first.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from xpuray_worker.scheduling.pages import SPARE_PAGE


class Slabs:
    def __init__(self, num_slabs: int) -> None:
        self.num_slabs = num_slabs
        self.blank = list(reversed(range(num_slabs)))
        self.idle: OrderedDict[int, PagePool] = OrderedDict()  # with prefixes and no holder, the next to go first

    @property
    def num_free(self) -> int:
        return len(self.blank) + len(self.idle)

    def take(self) -> int:
        if self.blank:
            return self.blank.pop()
        slab, pool = self.idle.popitem(last=False)
        pool.empty(slab)
        return slab


class PagePool:
    """One group's pages, or the states. Slab s has those from 1 + s * `per_slab` on."""

    def __init__(self, slabs: Slabs, per_slab: int) -> None:
        self.per_slab = per_slab
        self._slabs = slabs
        self._holders = [0] * (slabs.num_slabs * per_slab + 1)
        self._num_held = [0] * slabs.num_slabs
        self._wanted: set[int] = set()  # slabs with a prefix that is worth its turn, whatever else they have
        self._spare: OrderedDict[int, None] = OrderedDict()  # free pages of slabs in use, those with no prefix first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    def __getitem__(self, key: bytes) -> int:
        return self._page_by_key[key]

    def slabs_needed(self, num_new: int, shared: Sequence[int] = ()) -> int:
        """The free slabs that it would take to hold the `shared` pages and allocate so many more."""
        holders, num_held, per_slab = self._holders, self._num_held, self.per_slab
        free = [page for page in shared if not holders[page]]
        opened = len(free if per_slab == 1 else {s for page in free if not num_held[s := (page - 1) // per_slab]})
        spare = len(self._spare) + opened * self.per_slab - len(free)
        return opened + -(-max(0, num_new - spare) // self.per_slab)

    def allocate(self, *, is_frugal: bool = False) -> int:
        """If frugal, it takes a slab only when none of its own has a free page."""
        page = next(iter(self._spare), SPARE_PAGE)
        if page == SPARE_PAGE or (page in self._key_by_page and self._slabs.num_free and not is_frugal):
            self._wanted.discard(slab := self._slabs.take())
            page = 1 + slab * self.per_slab
        elif (key := self._key_by_page.pop(page, None)) is not None:
            del self._page_by_key[key]
        self.share((page,))
        return page

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest known run of `keys`, from the first."""
        pages = []
        for key in keys:
            page = self._page_by_key.get(key)
            if page is None:
                break
            pages.append(page)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        holders, fresh = self._holders, []
        for page in pages:
            if not holders[page]:
                fresh.append(page)
            holders[page] += 1
        num_held, idle = self._num_held, self._slabs.idle
        if self._spare:
            for page in self._spare.keys() & fresh:
                del self._spare[page]
        for slab, count in self._count_by_slab(fresh).items():
            if not num_held[slab]:
                idle.pop(slab, None)
                for page in reversed(self._pages(slab)) if count < self.per_slab else ():
                    if not holders[page]:
                        self._add_spare(page)
            num_held[slab] += count

    def release(self, pages: Sequence[int], *, goes_first: bool = False) -> None:
        """The tail is evicted before the head, without which it is of no use. `goes_first` is for the least useful."""
        holders, freed = self._holders, []
        for page in reversed(pages):
            holders[page] -= 1
            if not holders[page]:
                freed.append(page)
        num_held, idle, keys, per_slab = self._num_held, self._slabs.idle, self._key_by_page, self.per_slab
        counts = self._count_by_slab(freed)
        if not goes_first:
            self._wanted.update(counts)
        for slab, count in counts.items():
            num_held[slab] -= count
            if num_held[slab]:
                continue
            for page in self._pages(slab) if count < per_slab else ():
                self._spare.pop(page, None)
            if 1 + slab * per_slab in keys or self._has_prefixes(slab):
                idle[slab] = self
                if goes_first and slab not in self._wanted:
                    idle.move_to_end(slab, last=False)
            else:
                self._slabs.blank.append(slab)
        for page in freed if per_slab > 1 else ():
            if num_held[(page - 1) // per_slab]:
                self._add_spare(page)

    def index(self, page: int, key: bytes) -> None:
        """Of a page that is held."""
        if page in self._key_by_page:
            return
        if (twin := self._page_by_key.get(key)) is not None and not self._holders[twin]:
            self.discard(key)  # the twin would be evicted first, and cut off the pages that follow this one
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._key_by_page[page] = key

    def forget(self, held_pages: Iterable[int]) -> None:
        """Keeps the content of these pages from being found again."""
        for page in held_pages:
            if (key := self._key_by_page.pop(page, None)) is not None:
                del self._page_by_key[key]

    def discard(self, key: bytes) -> None:
        """Likewise, of whichever page has this key, if any."""
        if (page := self._page_by_key.get(key)) is not None:
            self.forget((page,))
            if page in self._spare:
                self._add_spare(page)
            elif (slab := (page - 1) // self.per_slab) in self._slabs.idle and not self._has_prefixes(slab):
                del self._slabs.idle[slab]
                self._slabs.blank.append(slab)

    def touch(self, key: bytes, *, goes_first: bool = False) -> None:
        """Makes the slab with this key, if there is one, the last to be evicted or the first."""
        if key in self._page_by_key and (slab := (self._page_by_key[key] - 1) // self.per_slab) in self._slabs.idle:
            self._slabs.idle.move_to_end(slab, last=not goes_first)

    def next_to_go(self) -> int | None:
        """The first page of the slab that would be evicted next, if that is this pool's."""
        slab, pool = next(iter(self._slabs.idle.items()), (0, None))
        return self._pages(slab)[0] if pool is self and not self._slabs.blank else None

    def empty(self, slab: int) -> None:
        self.forget(self._pages(slab))

    def _pages(self, slab: int) -> range:
        return range(1 + slab * self.per_slab, 1 + (slab + 1) * self.per_slab)

    def _has_prefixes(self, slab: int) -> bool:
        return not self._key_by_page.keys().isdisjoint(self._pages(slab))

    def _add_spare(self, page: int) -> None:
        self._spare[page] = None
        self._spare.move_to_end(page, last=page in self._key_by_page)

    def _count_by_slab(self, pages: list[int]) -> dict[int, int]:
        """In the order of their first pages."""
        if (per_slab := self.per_slab) == 1 or len(pages) < 2:
            return {(page - 1) // per_slab: 1 for page in pages}
        return Counter([(page - 1) // per_slab for page in pages])
