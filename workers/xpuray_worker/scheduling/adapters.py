"""Which adapters the ranks hold, on the host and in device slots, and which sequences must wait for theirs.

Adapters are named by the digest of their content. A sequence that finds every slot busy closes one of them: that
slot takes only sequences that were already waiting when it went into use, so it drains. Everyone else passes.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from xpuray_worker.protocol.messages import AdapterPart, Fetch
from xpuray_worker.scheduling.admission import Queue
from xpuray_worker.scheduling.plan import Staging
from xpuray_worker.scheduling.sequence import NO_ADAPTER, Sequence


@dataclass
class _Slot:
    number: int
    holders: int = 0
    last_arrival: int = 0  # the latest arrival that it takes when closed


class AdapterPlaces:
    def __init__(self, num_slots: int, num_host_places: int) -> None:
        self._num_slots = num_slots
        self._num_host_places = num_host_places
        self._slots: OrderedDict[str, _Slot] = OrderedDict()  # both with the least recently used first
        self._host: OrderedDict[str, None] = OrderedDict()
        self._loads: list[tuple[int, str]] = []
        self._fetch: Fetch | None = None  # one adapter comes at a time, and one part of it
        self._is_asked = False

    def next_fetch(self, waiting: Queue) -> Fetch | None:
        if self._is_asked or not self._num_slots:
            return None
        if self._fetch is None or all(each.sampling.adapter != self._fetch.adapter for each in waiting):
            self._fetch = self._begin_fetch(waiting)
        self._is_asked = self._fetch is not None
        return self._fetch

    def receive(self, part: AdapterPart) -> Staging:
        """Takes the answer to the last fetch."""
        is_last = part.index + 1 >= part.count
        self._fetch, self._is_asked = None if is_last else Fetch(part.adapter, part.index + 1), False
        if is_last and part.count:
            self._host[part.adapter] = None
        return Staging(part, list(self._host))

    def admissible(self, waiting: list[Sequence], running: Collection[Sequence]) -> Iterator[Sequence]:
        """Those that adapters do not hold back, in order. The caller calls `assign` before it asks for the next."""
        closed: set[str] = set()
        blocked: set[str] = set()
        for sequence in waiting:
            if (adapter := sequence.sampling.adapter) is None:
                yield sequence
            elif adapter in self._slots:
                if adapter not in closed or sequence.arrival <= self._slots[adapter].last_arrival:
                    yield sequence
            elif adapter in self._host and adapter not in blocked:
                if len(self._slots) < self._num_slots or self._idle() is not None:
                    yield sequence
                else:
                    blocked.add(adapter)
                    if len(closed) < self._num_slots:
                        closed.add(self._first_to_drain(running, closed))

    def has_slots_for(self, *sequences: Sequence) -> bool:
        """Whether all of them could run now."""
        busy = {adapter for adapter, slot in self._slots.items() if slot.holders}
        return len((busy | {each.sampling.adapter for each in sequences}) - {None}) <= self._num_slots

    def assign(self, sequence: Sequence, last_arrival: int) -> None:
        if (adapter := sequence.sampling.adapter) is None:
            return
        if adapter not in self._slots:
            idle = self._idle() if len(self._slots) == self._num_slots else None
            number = NO_ADAPTER + 1 + len(self._slots) if idle is None else self._slots.pop(idle).number
            self._slots[adapter] = _Slot(number)
            self._loads.append((number, adapter))
        if adapter in self._host:
            self._host.move_to_end(adapter)
        slot = self._slots[adapter]
        if not slot.holders:
            slot.last_arrival = last_arrival
        slot.holders += 1
        sequence.adapter_slot = slot.number

    def release(self, sequence: Sequence) -> None:
        if (adapter := sequence.sampling.adapter) is not None:
            self._slots[adapter].holders -= 1
            self._slots.move_to_end(adapter)

    def take_loads(self) -> list[tuple[int, str]]:
        loads, self._loads = self._loads, []
        return loads

    def _idle(self) -> str | None:
        return next((adapter for adapter, slot in self._slots.items() if not slot.holders), None)

    def _first_to_drain(self, running: Iterable[Sequence], closed: set[str]) -> str:
        tokens_left = {adapter: 0 for adapter in self._slots if adapter not in closed}
        for sequence in running:
            if (adapter := sequence.sampling.adapter) in tokens_left:
                tokens_left[adapter] = max(tokens_left[adapter], sequence.max_len - sequence.num_known_tokens)
        return min(tokens_left, key=tokens_left.__getitem__)

    def _begin_fetch(self, waiting: Iterable[Sequence]) -> Fetch | None:
        """For the first sequence whose adapter is nowhere, unless those before it need the whole host cache."""
        needed: set[str] = set()
        for sequence in waiting:
            adapter = sequence.sampling.adapter
            if adapter is None or adapter in self._slots:
                continue
            if adapter in self._host:
                needed.add(adapter)
                continue
            if len(needed) == self._num_host_places:
                break
            if len(self._host) == self._num_host_places:
                del self._host[next(each for each in self._host if each not in needed)]
            return Fetch(adapter, 0)
        return None
