"""The cache in host memory, as the scheduler and the engine see it: orders go out, and the ranks' reports come in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from xpuray_worker.protocol.messages import Capacity, HostLoad
from xpuray_worker.scheduling.cache import Cache, Hit
from xpuray_worker.scheduling.copies import Confirm, Copied, Copy, Drop, Entry, Item
from xpuray_worker.scheduling.host.index import HostIndex
from xpuray_worker.scheduling.host.prefixes import Prefixes, Speeds
from xpuray_worker.scheduling.host.restoring import Restore, Restorer
from xpuray_worker.scheduling.host.saving import Intervals, Saver
from xpuray_worker.scheduling.sequence import Sequence

DEADLINE_S = 10.0  # for some copy to end
_LONGEST_TICK_S = 1.0  # copies wait for steps, and nobody looks at them meanwhile
_STEPS_A_RESTORE = 2  # that pass before even the smallest is reported, while others run
STUCK = (
    f"The cache in host memory is switched off, because no copy ended for {DEADLINE_S:.0f} s. "
    "Prefixes that leave the device are computed again until the workers restart."
)

Order = Copy | Drop | Confirm


@dataclass(frozen=True)
class HostMemory:
    """What a group finds at its start."""

    entries: list[Entry] = field(default_factory=list)  # oldest first
    speeds: Speeds = field(default_factory=Speeds)
    world_size: int = 1
    intervals: Intervals = field(default_factory=Intervals)
    last_copy_id: int = 0


@dataclass
class _Open:
    conclude: Callable[[set[int]], None]  # takes the items that failed on any rank
    num_reports: int = 0
    failed: set[int] = field(default_factory=set)


class HostTier:
    """Without `memory` or slabs, it does nothing."""

    def __init__(self, capacity: Capacity, cache: Cache, memory: HostMemory | None) -> None:
        self.is_on = memory is not None and capacity.num_host_slabs > 0
        memory = memory or HostMemory()
        self._block_size = capacity.block_size
        self._world_size = memory.world_size
        self.index = HostIndex(capacity, memory.entries)
        prefixes = Prefixes(capacity, memory.speeds)
        self._saver = Saver(capacity, cache, self.index, prefixes, memory.intervals)
        self._restorer = Restorer(cache, self.index, prefixes)
        self._open: dict[int, _Open] = {}
        self._copies: list[Copy] = []
        self._last_id = self._before_canary = memory.last_copy_id
        self._to_confirm: int | None = None
        self._quiet_s = self._step_s = 0.0
        self._num_queried_tokens = self._num_restored_tokens = 0
        self._off_reason: str | None = None

    @property
    def is_copying(self) -> bool:
        """Memory is held on the device, and will be free soon."""
        return self.is_on and bool(self._open)

    @property
    def load(self) -> HostLoad:
        counts = self._saver.num_saved_tokens, self._num_queried_tokens, self._num_restored_tokens
        return HostLoad(self.index.num_used_slabs, *counts, self._restorer.num_damaged_entries, self._off_reason)

    def find(self, sequence: Sequence, hit: Hit, *, is_alone: bool) -> Restore | None:
        wait_s = 0.0 if is_alone else _STEPS_A_RESTORE * self._step_s
        return self._restorer.find(sequence, hit, wait_s) if self.is_on else None

    def is_restoring(self, sequence: Sequence) -> bool:
        return self.is_on and self._restorer.is_under_way(sequence)

    def is_coming(self, restore: Restore) -> bool:
        return self._restorer.is_coming(restore)

    def pages_wanted(self, restore: Restore, end: int) -> list[int]:
        return self._restorer.pages_wanted(restore, end)

    def restore(self, sequence: Sequence, restore: Restore, end: int) -> None:
        """It goes on if the sequence is aborted, as a client that gave up is likely to ask again."""
        reservation, pieces = self._restorer.begin(sequence, restore, end)
        for items in pieces:
            self._add_copy(items, partial(self._restorer.arrived, reservation, items), is_save=False)

    def start(self, sequence: Sequence) -> None:
        """After it has taken its cached pages."""
        if self.is_on:
            cached = sequence.num_computed_tokens
            on_device = min([cached, *(count * self._block_size for count in sequence.restored_from)])
            self._num_queried_tokens += sequence.num_tokens - on_device
            self._num_restored_tokens += cached - on_device
            sequence.restored_from.clear()
            self._saver.start(sequence)

    def retire(self, sequences: list[Sequence], counts: list[int], took_s: float) -> None:
        """`counts` are the tokens that stand."""
        if self.is_on:
            self._step_s = took_s
            self._saver.retire(sequences, counts)

    def forget(self, sequence: Sequence) -> None:
        self._saver.forget(sequence)

    def release(self, sequence: Sequence) -> None:
        if self.is_on:
            self._saver.release(sequence)

    def canary_asked(self) -> None:
        self._before_canary = self._last_id

    def canary_passed(self) -> None:
        self._to_confirm = self._before_canary

    def take_orders(self, *, is_pressed: bool) -> list[Order]:
        """For all ranks, once they have launched every step that is planned. `is_pressed` if requests lack memory."""
        for trail, items in self._saver.take_batches(is_pressed=is_pressed) if self.is_on else ():
            self._add_copy(items, partial(self._saver.arrived, trail, items), is_save=True)
        dropped = self.index.take_dropped()
        orders: list[Order] = [*([Drop(dropped)] if dropped else []), *self._copies]
        self._copies = []
        if self._to_confirm is not None and all(copy_id > self._to_confirm for copy_id in self._open):
            orders.append(Confirm(self._to_confirm))
            self._to_confirm = None
        return orders

    def receive(self, reports: list[Copied], elapsed_s: float) -> bool:
        """Takes one report of each rank for each copy. True if a sequence that could not start might now.

        A copy that is stuck keeps its memory, as it may yet read or write there. Nothing waits for it any more.
        """
        num_open = len(self._open)
        for report in reports:
            copy = self._open[report.id]
            copy.num_reports += 1
            copy.failed.update(report.failed)
            if copy.num_reports == self._world_size:
                self._open.pop(report.id).conclude(copy.failed)
        has_ended = len(self._open) < num_open
        self._quiet_s = self._quiet_s + min(elapsed_s, _LONGEST_TICK_S) if self.is_copying and not has_ended else 0.0
        if is_stuck := self._quiet_s > DEADLINE_S:
            self.is_on, self._off_reason = False, STUCK
        return has_ended or is_stuck

    def _add_copy(self, items: list[Item], conclude: Callable[[set[int]], None], *, is_save: bool) -> None:
        self._last_id += 1
        self._open[self._last_id] = _Open(conclude)
        self._copies.append(Copy(self._last_id, is_save, items))
