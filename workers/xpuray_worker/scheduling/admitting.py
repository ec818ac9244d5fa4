"""Whether a waiting sequence can start: it needs a row, its adapter and memory, and must starve none that it passes."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice, takewhile
from typing import Literal

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.adapters import AdapterPlaces
from xpuray_worker.scheduling.admission import Queue, is_later
from xpuray_worker.scheduling.cache import Cache, Ends, Hit
from xpuray_worker.scheduling.host.restoring import Restore
from xpuray_worker.scheduling.host.tier import HostTier
from xpuray_worker.scheduling.images.places import ImagePlaces
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.sequence import NO_ROW, Sequence

Found = Hit | Restore

_MOST_FAILED_PASSES = 32  # in one step, which bounds the time that they take


class Admitter:
    def __init__(
        self,
        capacity: Capacity,
        cache: Cache,
        host: HostTier,
        adapters: AdapterPlaces,
        waiting: Queue,
        running: dict[int, Sequence],
        lookahead_tokens: int,
    ) -> None:
        self.capacity = capacity
        self.cache = cache
        self.host = host
        self.adapters = adapters
        self.images = ImagePlaces(capacity)
        self.waiting = waiting
        self.running = running
        self.free_rows = list(reversed(range(capacity.max_num_seqs)))
        self._lookahead_tokens = lookahead_tokens
        self._num_changes = 0

    @property
    def state(self) -> object:
        """While it stays the same, a sequence that could not start still cannot."""
        upcoming = islice(self.waiting, self.capacity.max_num_seqs if self.free_rows else 0)
        return self._num_changes, self.waiting.num_changes, [each for each in upcoming if each.is_held]

    def look_again(self) -> None:
        """After a change that the queue does not show, such as memory that has become free."""
        self._num_changes += 1

    def horizon(self, sequence: Sequence) -> int:
        """The length up to which it is promised pages. Its last token is never computed."""
        return min(sequence.num_known_tokens + self._lookahead_tokens, sequence.max_len - 1)

    def pages_owed(self, at_least: Ends = ()) -> list[int]:
        """In each group, to the running sequences."""
        lengths = {each: self.horizon(each) for each in self.running.values()}
        lengths |= {each: max(end, lengths[each]) for each, end in at_least}
        return self.cache.pages_missing(lengths.items())

    def promise_pages(self, at_least: Ends = ()) -> None:
        """Those that are owed. A single group has no other to keep them from."""
        if len(self.cache.pools) > 1:
            self.cache.promise(self.pages_owed(at_least))

    def has_room_for_drafts(self, sequences: list[Sequence], reach: int) -> bool:
        """Drafts never take a page that is promised to another sequence, so they cause no preemption."""
        ends = [sequence.num_computed_tokens + sequence.slack + reach for sequence in sequences]
        if max(ends) >= self.capacity.max_model_len:
            return False
        wanted = list(zip(sequences, ends, strict=True))
        if not any(missing := self.cache.pages_missing(wanted)):
            return True
        horizon, size = self.horizon, self.capacity.block_size
        if all(pages_for(end, size) <= pages_for(horizon(each), size) for each, end in wanted):
            self.promise_pages(wanted)
            return self.cache.fits(missing)
        if has_room := self.cache.fits(owed := self.pages_owed(wanted)):
            self.cache.promise(owed)
        return has_room

    def begin_restore(self, sequence: Sequence, restore: Restore) -> None:
        """It waits on, in its place in the queue."""
        self.host.restore(sequence, restore, self.horizon(sequence))
        sequence.num_new_tokens = 0
        self.promise_pages()

    def search(self) -> "Search":
        return Search(self)


class Search:
    """The admissions of one step. What an attempt finds must be started or restored before the next one."""

    def __init__(self, admitter: Admitter) -> None:
        self._admitter = admitter
        self._cache = admitter.cache
        self._running = admitter.running.values()
        self.started: list[Sequence] = []
        self._num_failed_passes = 0
        self._passers: dict[Sequence, list[int]] = {}  # for one that is passed, the slabs of each that came later
        self.ready = list(self._admissible(list(admitter.waiting))) if admitter.free_rows else []

    def in_order(self) -> Iterator[Sequence]:
        """Those that are still ready. A request's further choices are left out once one has stayed behind."""
        before = None
        for sequence in self._admissible(self.ready):
            if not self._admitter.free_rows:
                return
            if not (before and before.row == NO_ROW and before.prompt is sequence.prompt and not before.output):
                yield (before := sequence)

    def count_new_tokens(self, sequence: Sequence, *, may_look_up: bool) -> int | None:
        """As last seen. None while it waits for a prefix."""
        if not sequence.num_new_tokens and may_look_up and self._look_up(sequence) is None:
            return None
        return sequence.num_new_tokens or sequence.num_tokens

    def attempt(self, sequence: Sequence, passed: Sequence | None, most: int) -> Found | Literal["coming", "blocked"]:
        """To start with at `most` so many new tokens, ahead of the one that is `passed`."""
        if passed and passed.row != NO_ROW:
            ahead = takewhile(lambda each: each is not sequence, self.ready)
            passed = next((each for each in ahead if each.row == NO_ROW and each.num_new_tokens), None)
        if not self._admitter.free_rows or (passed and self._num_failed_passes == _MOST_FAILED_PASSES):
            return "blocked"
        self._num_failed_passes += passed is not None
        if not any(self._admissible([sequence])) or (passed and not self._may_pass(sequence, passed)):
            return "blocked"
        if (hit := self._look_up(sequence)) is None:
            return "coming"
        if self._cache.is_unused and not self._fits(sequence, hit):
            hit = self._cache.no_hit  # its pages lie scattered over slabs that it needs for something else
        if sequence.num_new_tokens > most or not self._fits(sequence, hit):
            return "blocked"
        if isinstance(hit, Restore) and self._follows_a_restored_one(sequence):
            return "blocked"
        self._num_failed_passes -= passed is not None
        if not isinstance(hit, Restore):
            start = hit.num_pages * self._admitter.capacity.block_size
            if sequence.sampling.images and not self._admitter.images.may_start(sequence, start):
                return "coming"
            self.started.append(sequence)
        for earlier, slabs in self._passers.items():
            slabs += [self._slabs_alone(sequence)] * is_later(sequence, earlier)
        return hit

    @cached_property
    def _under_way(self) -> list[Sequence]:
        """The prompts of earlier steps."""
        return [each for each in self._running if (each.num_left > 1 or each.save_points) and each not in self.started]

    @cached_property
    def _owed_to_the_rest(self) -> list[int]:
        """To those that get no more pages in this step."""
        unfinished, horizon = set(self._unfinished()), self._admitter.horizon
        return self._cache.pages_missing((each, horizon(each)) for each in self._running if each not in unfinished)

    def _unfinished(self) -> list[Sequence]:
        return self._under_way + self.started

    def _admissible(self, sequences: list[Sequence]) -> Iterator[Sequence]:
        unstarted = [each for each in sequences if not each.is_held and each.row == NO_ROW]
        return self._admitter.adapters.admissible(unstarted, self._running)

    def _look_up(self, sequence: Sequence) -> Found | None:
        """None if it gains by waiting."""
        host, sequence.num_new_tokens = self._admitter.host, 0
        if host.is_restoring(sequence):
            return None
        hit = self._cache.find(sequence)
        if restore := host.find(sequence, hit, is_alone=not self._running):
            hit = restore.hit
        if self._cache.is_coming(sequence, hit, self._unfinished()) or (restore and host.is_coming(restore)):
            return None
        sequence.num_new_tokens = sequence.num_tokens - hit.num_pages * self._admitter.capacity.block_size
        return restore or hit

    def _fits(self, sequence: Sequence, hit: Found) -> bool:
        """Beside the pages that the others are owed. Unless it is alone, its snapshot must fit too."""
        horizon = self._admitter.horizon
        growing = self._cache.pages_missing((each, horizon(each)) for each in self._unfinished())
        if isinstance(hit, Restore):
            wanted = self._admitter.host.pages_wanted(hit, horizon(sequence))
            hit = hit.hit
        else:
            wanted = self._cache.pages_wanted(hit, horizon(sequence))
        counts = [sum(each) for each in zip(self._owed_to_the_rest, growing, wanted, strict=True)]
        return self._cache.fits(counts, hit, not self._cache.is_unused and self._cache.wants_snapshot(sequence, hit))

    def _follows_a_restored_one(self, sequence: Sequence) -> bool:
        """Nothing holds that one's pages until it starts, so another restore could evict them."""
        ahead = takewhile(lambda each: each is not sequence, self.ready)
        return any(each.restored_from and not self._admitter.host.is_restoring(each) for each in ahead)

    def _slabs_alone(self, sequence: Sequence) -> int:
        return self._cache.slabs_alone(self._admitter.horizon(sequence))

    def _may_pass(self, sequence: Sequence, passed: Sequence) -> bool:
        """Only if the one that it passes will have room once all that came before that one have ended.

        Those that pass take the last free row only while they hold less than half of the rows.
        """
        admitter = self._admitter
        if passed not in self._passers:
            holders = *self._running, *filter(admitter.host.is_restoring, admitter.waiting)
            self._passers[passed] = [self._slabs_alone(each) for each in holders if is_later(each, passed)]
        later = self._passers[passed]
        return (
            sequence.sampling.priority <= passed.sampling.priority
            and (len(admitter.free_rows) > 1 or len(later) < admitter.capacity.max_num_seqs // 2)
            and admitter.adapters.has_slots_for(sequence, passed)
            and sum(later) + self._slabs_alone(sequence) + self._slabs_alone(passed) <= admitter.capacity.num_slabs
        )
