"""What each sequence holds of the cache: pages in every group, and a state. And what it need not compute."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.pages import SPARE_PAGE, first_page_seen, pages_for
from xpuray_worker.scheduling.plan import NewPages
from xpuray_worker.scheduling.sequence import Sequence
from xpuray_worker.scheduling.slabs import PagePool, Slabs
from xpuray_worker.scheduling.states import StateSlots, prompt_end, query_end

Ends = Iterable[tuple[Sequence, int]]  # sequences, each with the length up to which it wants pages


class Hit(NamedTuple):
    """A prefix that the cache holds in every group, with a snapshot of the state if there is one."""

    num_pages: int
    pages: list[list[int]]  # of each group, up to `num_pages`; a window's begin at the first that it sees
    num_found: int  # pages that other sequences have had in common with it, resumable or not


class Cache:
    def __init__(self, capacity: Capacity, *, prefix_caching: bool) -> None:
        self._block_size = capacity.block_size
        self._windows = [group.window for group in capacity.groups]
        self._most_held = most_pages_held(capacity)
        self._shares_prefixes = prefix_caching
        self.slabs = Slabs(capacity.num_slabs)
        self.pools = [PagePool(self.slabs, group.pages_per_slab) for group in capacity.groups]
        state_pool = PagePool(self.slabs, 1) if capacity.num_state_slots else None
        self.states = StateSlots(self.slabs, state_pool, capacity.block_size, takes_snapshots=prefix_caching)
        self.no_hit = Hit(0, [[] for _ in self.pools], 0)
        self._promised = [0] * len(self.pools)  # slabs that each group may still need
        self._new_pages: list[NewPages] = []
        self.num_queries = self.num_hits = 0

    @property
    def num_used_pages(self) -> int:
        """All the memory that is held, counted in the first group's pages."""
        return (self.slabs.num_slabs - self.slabs.num_free) * self.pools[0].per_slab

    @property
    def is_unused(self) -> bool:
        return self.slabs.num_free == self.slabs.num_slabs

    def find(self, sequence: Sequence) -> Hit:
        if not self._shares_prefixes or sequence.scores_prompt:
            return self.no_hit
        count = (sequence.num_tokens - 1) // self._block_size  # the last token is computed for its logits
        keys = sequence.page_keys(count, self._block_size)[:count]
        groups = list(zip(self.pools, self._windows, strict=True))
        whole = {pool: pool.find(keys) for pool, window in groups if window is None}
        if whole:
            count = min(map(len, whole.values()))
        while count and keys[count - 1] not in self.pools[0]:
            count -= 1
        num_found = count
        while count and (resumable := self._resumable(keys, count)) < count:
            count = resumable
        pages = [
            whole[pool][:count] if window is None else pool.find(keys[self._first_seen(count, window) : count])
            for pool, window in groups
        ]
        return Hit(count, pages, num_found)

    def is_coming(self, sequence: Sequence, hit: Hit, prompts: Iterable[Sequence]) -> bool:
        """Whether a prompt under way will compute what it needs next. Starting now would repeat all the rest."""
        if self.states.is_needed:
            return self.states.is_coming(sequence, hit.num_pages, prompts)
        end = (hit.num_pages + 1) * self._block_size
        return self._shares_prefixes and any(
            sequence.could_resume_from(other, end, self._block_size)
            for other in prompts
            if other.num_computed_tokens < end <= other.num_tokens
        )

    def pages_missing(self, ends: Ends) -> list[int]:
        """In each group. A window gives pages back as it moves on, so it never wants more than it can hold."""
        missing = [0] * len(self.pools)
        for sequence, end in ends:
            if (count := pages_for(end, self._block_size) - sequence.num_pages) > 0:
                for group, (most, first) in enumerate(zip(self._most_held, sequence.first_held, strict=True)):
                    missing[group] += max(0, min(count, most - sequence.num_pages + first))
        return missing

    def pages_wanted(self, hit: Hit, end: int) -> list[int]:
        """The same, of a sequence that would start from `hit`."""
        count = pages_for(end, self._block_size) - hit.num_pages
        return [min(count, most - len(pages)) for most, pages in zip(self._most_held, hit.pages, strict=True)]

    def fits(self, counts: list[int], hit: Hit | None = None, spare_slabs: int = 0) -> bool:
        """Whether each group can allocate so many pages, and a sequence can also start from the `hit`."""
        groups = zip(self.pools, counts, (hit or self.no_hit).pages, strict=True)
        needed = sum(pool.slabs_needed(count, shared) for pool, count, shared in groups)
        return needed + (hit is not None and self.states.is_needed) + spare_slabs <= self.slabs.num_free

    def wants_snapshot(self, sequence: Sequence, hit: Hit) -> bool:
        """At the end of its prompt, without which the conversation's next turn would compute it again."""
        is_new = prompt_end(sequence, self._block_size) > hit.num_pages * self._block_size
        return is_new and self.states.is_needed and self._shares_prefixes

    def slabs_alone(self, end: int) -> int:
        """That a sequence of this length takes, if it shares nothing."""
        counts = zip(self.pools, self.pages_wanted(self.no_hit, end), strict=True)
        return self.states.is_needed + sum(-(-count // pool.per_slab) for pool, count in counts)

    def promise(self, counts: list[int]) -> None:
        """Keeps one group from taking, for the sake of its prefixes, the slabs that another needs for these pages."""
        self._promised = [pool.slabs_needed(count) for pool, count in zip(self.pools, counts, strict=True)]

    def start(self, sequence: Sequence, hit: Hit) -> None:
        """It has its row already."""
        sequence.first_held = [hit.num_pages - len(pages) for pages in hit.pages]
        sequence.pages = [[SPARE_PAGE] * first + own for first, own in zip(sequence.first_held, hit.pages, strict=True)]
        for group, (pool, pages) in enumerate(zip(self.pools, hit.pages, strict=True)):
            pool.share(pages)
            if pages:
                self._new_pages.append(NewPages(group, sequence.row, sequence.first_held[group], pages))
        sequence.num_pages = sequence.num_indexed_pages = hit.num_pages
        sequence.num_computed_tokens = hit.num_pages * self._block_size
        sequence.fork = hit.num_found * self._block_size
        if self._shares_prefixes and sequence.num_tokens == sequence.prompt_len:
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self.num_queries += sequence.prompt_len
            self.num_hits += sequence.num_cached_tokens
        self.states.assign(sequence)

    def advance(self, sequence: Sequence, count: int, num_drafts: int = 0) -> None:
        """Gives it the pages for a step of `count` tokens, and for the drafts that may follow them."""
        sequence.num_computed_tokens += count
        if (new := pages_for(sequence.num_computed_tokens + num_drafts, self._block_size) - sequence.num_pages) > 0:
            for group, pool in enumerate(self.pools):
                for_others = sum(self._promised) - self._promised[group]
                pages = [pool.allocate(is_frugal=self.slabs.num_free <= for_others) for _ in range(new)]
                sequence.pages[group] += pages
                self._new_pages.append(NewPages(group, sequence.row, sequence.num_pages, pages))
            sequence.num_pages += new
        self.index_full_pages(sequence)

    def slide_windows(self, sequences: Iterable[Sequence]) -> None:
        """Frees the pages that no later step will read. Steps in flight run before any that could reuse them.

        It keeps the window of the last page boundary, from which the next turn goes on if the sequence ends here.
        """
        windows = [(group, window) for group, window in enumerate(self._windows) if window is not None]
        for sequence, (group, window) in product(sequences, windows) if windows else ():
            count = min(sequence.num_computed_tokens, sequence.num_tokens - 1) // self._block_size
            first = self._first_seen(count, window)
            if first > (held := sequence.first_held[group]):
                self.index_full_pages(sequence)
                pages, sequence.first_held[group] = sequence.pages[group], first
                spans = self._wanted_spans(sequence, window)
                for place in range(held, first):
                    self.pools[group].release([pages[place]], goes_first=not any(place in span for span in spans))

    def take_new_pages(self) -> list[NewPages]:
        new_pages, self._new_pages = self._new_pages, []
        return new_pages

    def forget(self, sequence: Sequence) -> None:
        """Its pages and any snapshot on its way may hold a NaN."""
        for pool, pages, first in zip(self.pools, sequence.pages, sequence.first_held, strict=True):
            pool.forget(pages[first:])
        for pool, key in product((*self.pools, self.states.pool), sequence.keys):
            pool.discard(key)
        sequence.num_indexed_pages = sequence.num_pages

    def release(self, sequence: Sequence) -> None:
        self.index_full_pages(sequence)
        self.states.touch_latest(sequence)
        for pool, window, pages, first in zip(
            self.pools, self._windows, sequence.pages, sequence.first_held, strict=True
        ):
            pool.release(pages[first:])
            for span in self._wanted_spans(sequence, window) if window is not None else ():
                for key in sequence.keys[span.start : min(span.stop, first)]:
                    pool.touch(key)
        self.states.release(sequence)
        sequence.pages, sequence.first_held = [], []
        sequence.num_computed_tokens = sequence.num_pages = sequence.num_indexed_pages = 0

    def _first_seen(self, num_pages: int, window: int | None) -> int:
        return first_page_seen(num_pages * self._block_size, window, self._block_size)

    def _resumable(self, keys: list[bytes], count: int) -> int:
        """`count` if a sequence could go on after so many pages. Otherwise the next lower number to try."""
        if not self.states.has_snapshot(keys[count - 1]):
            return count - 1
        for pool, window in zip(self.pools, self._windows, strict=True):
            for place in reversed(range(self._first_seen(count, window), count)) if window is not None else ():
                if keys[place] not in pool:
                    return place
        return count

    def _wanted_spans(self, sequence: Sequence, window: int) -> list[range]:
        """The pages in the window at each point from which a later request is likely to go on."""
        points = prompt_end(sequence, self._block_size), sequence.fork, query_end(sequence, self._block_size)
        counts = (max(0, point) // self._block_size for point in points)
        return [range(self._first_seen(count, window), count) for count in counts]

    def index_full_pages(self, sequence: Sequence) -> None:
        """A page can be shared as soon as it is planned: each layer writes the cache before it reads it."""
        num_full = min(sequence.num_computed_tokens, sequence.num_tokens) // self._block_size
        if num_full > sequence.num_indexed_pages and self._shares_prefixes:
            keys = sequence.page_keys(num_full, self._block_size)
            for pool, pages in zip(self.pools, sequence.pages, strict=True):
                for place in range(sequence.num_indexed_pages, num_full):
                    pool.index(pages[place], keys[place])
            sequence.num_indexed_pages = num_full


def most_pages_held(capacity: Capacity) -> list[int]:
    """By one sequence in each group. Beyond a window at a page boundary, it holds a chunk or the drafts in flight."""
    speculation, whole = capacity.speculation, pages_for(capacity.max_model_len, capacity.block_size)
    ahead = 3 * max(speculation.widths[-1], speculation.drafter_reach) if speculation else 3
    beyond = 1 + pages_for(max(capacity.max_step_tokens, ahead), capacity.block_size)
    return [
        whole if group.window is None else min(whole, pages_for(group.window, capacity.block_size) + beyond)
        for group in capacity.groups
    ]
