"""Which waiting sequences start. They go in order, but a short prompt passes those that would keep it waiting."""

from collections.abc import Iterator
from typing import NamedTuple

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.adapters import AdapterPlaces
from xpuray_worker.scheduling.admission import Queue
from xpuray_worker.scheduling.cache import Cache, Ends, Hit
from xpuray_worker.scheduling.sequence import Sequence

_MOST_PASSED = 256  # bounds the time that looking for a short prompt takes


class Candidate(NamedTuple):
    sequence: Sequence
    hit: Hit
    num_new_tokens: int


class Admitter:
    def __init__(
        self,
        capacity: Capacity,
        cache: Cache,
        adapters: AdapterPlaces,
        waiting: Queue,
        running: dict[int, Sequence],
        lookahead_tokens: int,
    ) -> None:
        self._capacity = capacity
        self._cache = cache
        self._adapters = adapters
        self._waiting = waiting
        self._running = running
        self._lookahead_tokens = lookahead_tokens
        self._fruitless: dict[bool, object] = {}  # how things stood when a search, by `only_short`, last found none

    def horizon(self, sequence: Sequence) -> int:
        """The length up to which it is promised pages. Its last token is never computed."""
        return min(sequence.num_known_tokens + self._lookahead_tokens, sequence.max_len - 1)

    def pages_owed(self, at_least: Ends = ()) -> list[int]:
        """In each group, to the running sequences."""
        lengths = {each: self.horizon(each) for each in self._running.values()}
        lengths |= {each: max(end, lengths[each]) for each, end in at_least}
        return self._cache.pages_missing(lengths.items())

    def look_again(self) -> None:
        """After a change that neither the queue nor the cache shows."""
        self._fruitless.clear()

    def candidates(self, short: int, *, only_short: bool = False, is_alone: bool = False) -> Iterator[Candidate]:
        """Those that have room now. To take more than one, start each before asking for the next.

        A prompt is short with up to `short` new tokens. `is_alone` says that only running sequences hold any cache.
        """
        ready = [sequence for sequence in self._waiting if not sequence.is_held]
        state = self._cache.slabs.num_changes, self._waiting.num_changes, len(ready), is_alone and not self._running
        if not ready or self._fruitless.get(only_short) == state:
            return
        has_found = False
        for candidate in self._search(ready, short, only_short=only_short, is_alone=is_alone):
            has_found = True
            yield candidate
        if not has_found:
            self._fruitless[only_short] = state

    def _search(self, ready: list[Sequence], short: int, *, only_short: bool, is_alone: bool) -> Iterator[Candidate]:
        passed: Sequence | None = None  # the first that must wait for its turn or for memory
        owed, num_passed = self.pages_owed(), 0
        for sequence in self._adapters.admissible(ready, self._running.values()):
            if num_passed == _MOST_PASSED or (passed and sequence.sampling.priority > passed.sampling.priority):
                return
            num_passed += 1
            hit = self._cache.find(sequence)
            if self._cache.is_coming(sequence, hit, self._running.values()):
                continue
            if is_alone and not self._running and not self._fits(sequence, hit, owed):
                hit = self._cache.no_hit  # its pages lie scattered over slabs that it needs for something else
            count = sequence.num_tokens - hit.num_pages * self._capacity.block_size
            is_its_turn = (
                count <= short and self._may_pass(sequence, passed) if passed else count <= short or not only_short
            )
            if not (is_its_turn and self._fits(sequence, hit, owed)):
                passed = passed or sequence
                continue
            num_passed -= 1
            yield Candidate(sequence, hit, count)
            own = self._cache.pages_missing(
                [(sequence, self.horizon(sequence))] if sequence.id in self._running else []
            )
            owed = [sum(pair) for pair in zip(owed, own, strict=False)]

    def _fits(self, sequence: Sequence, hit: Hit, owed: list[int]) -> bool:
        wanted = self._cache.pages_wanted(hit, self.horizon(sequence))
        return self._cache.fits([sum(pair) for pair in zip(owed, wanted, strict=True)], hit)

    def _may_pass(self, sequence: Sequence, passed: Sequence) -> bool:
        """Only if the one that it passes will have room once all that came before that one have ended."""
        together = [passed, sequence, *(each for each in self._running.values() if each.arrival > passed.arrival)]
        slabs = sum(self._cache.slabs_alone(self.horizon(each)) for each in together)
        return len(together) <= self._capacity.max_num_seqs and slabs <= self._capacity.num_slabs
