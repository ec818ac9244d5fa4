"""State slots, for models with linear attention: one for each running sequence, and the rest for snapshots.

Such a model can resume a prefix only where it has both the pages and a snapshot of the state, so a snapshot is taken
whenever a step fills a page. A sequence keeps only its latest, and those at its `save_points`: the
boundaries at which its chunks are cut, because another request is likely to go on from there.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from xpuray_worker.scheduling.sequence import Sequence

SPARE_SLOT = 0  # takes the writes of padding, and is never handed out
# A chat template ends a prompt with tokens, such as an opening <think>, that it leaves out of the next turn's history.
VOLATILE_TAIL_TOKENS = 8

Copies = list[tuple[int, int]]  # from a slot, to a slot


@dataclass
class _Trail:
    """The keys of the snapshots that one sequence left."""

    length: int  # of its state, after the steps that have been retired
    at_fork: bytes = b""
    at_prompt_end: bytes = b""
    latest: bytes = b""
    is_running: bool = True


class StateSlots:
    """With no slots, as for a model without states, it allows everything and does nothing."""

    def __init__(self, num_slots: int, block_size: int, *, takes_snapshots: bool) -> None:
        self.is_needed = num_slots > 0
        self._block_size = block_size
        self._takes_snapshots = takes_snapshots and self.is_needed
        self._blank = list(range(num_slots, SPARE_SLOT, -1))
        self._snapshots: OrderedDict[bytes, tuple[int, _Trail]] = OrderedDict()  # by page key, the next to go first
        self._trails: dict[Sequence, _Trail] = {}
        self._restores: Copies = []
        self._in_flight: deque[tuple[list[Sequence], dict[int, int]]] = deque()  # with the slots of those that save

    @property
    def has_room(self) -> bool:
        return not self.is_needed or bool(self._blank or self._snapshots)

    def resumable(self, sequence: Sequence, found: list[int]) -> list[int]:
        """Those of the pages that were found which a snapshot completes."""
        count = len(found)
        while self.is_needed and count and sequence.keys[count - 1] not in self._snapshots:
            count -= 1
        return found[:count]

    def is_coming(self, sequence: Sequence, num_pages: int, running: Iterable[Sequence]) -> bool:
        """Whether it would resume further on by waiting for another sequence's save point."""
        return self._takes_snapshots and any(
            point > num_pages * self._block_size and sequence.could_resume_from(other, point, self._block_size)
            for other in running
            for point in other.save_points
        )

    def assign(self, sequence: Sequence, num_found_pages: int) -> None:
        """After it has taken its cached pages."""
        if not self.is_needed:
            return
        if self._takes_snapshots:
            # Where it parts from known pages, others will too, as after a system prompt.
            points = {num_found_pages * self._block_size, self._prompt_end(sequence)}
            sequence.save_points = sorted(point for point in points if point > sequence.num_computed_tokens)
        source = self._resume(sequence) if sequence.pages else None
        sequence.state_slot = self._allocate()
        self._trails[sequence] = _Trail(sequence.num_computed_tokens)
        if source is not None:
            self._restores.append((source, sequence.state_slot))

    def plan(self, sequences: list[Sequence]) -> tuple[Copies, dict[int, int]]:
        """What to copy before the step that has just advanced these sequences, and the slots of those that may save.

        With drafts in this step or in one before it, only the device can tell whether a page is filled.
        """
        saves = {}
        for index, sequence in enumerate(sequences if self._takes_snapshots else ()):
            if -(length := sequence.num_computed_tokens) % self._block_size <= sequence.slack:
                is_save_point = length in sequence.save_points
                if self.has_room if is_save_point else self._make_room_in_passing(sequence):
                    saves[index] = self._allocate()
                elif is_save_point:
                    sequence.save_points.remove(length)
        self._in_flight.append((sequences if self._takes_snapshots else [], saves))
        restores, self._restores = self._restores, []
        return restores, saves

    def retire(self, counts: list[int]) -> None:
        """Only now are all the tokens of a snapshot on the host, to name it by. `counts` are the tokens that stand."""
        sequences, saves = self._in_flight.popleft()
        for sequence, count in zip(sequences, counts, strict=False):
            self._trails[sequence].length += count
        for index, slot in saves.items():
            sequence, end = sequences[index], self._trails[sequences[index]].length
            if is_save_point := (length := end - end % self._block_size) in sequence.save_points:
                sequence.save_points.remove(length)
            place = length // self._block_size - 1
            is_sound = not sequence.failed and end - counts[index] < length <= sequence.num_tokens
            if not is_sound or (key := sequence.page_keys(place + 1, self._block_size)[place]) in self._snapshots:
                self._blank.append(slot)
                continue
            trail = self._trails[sequence]
            self._snapshots[key] = slot, trail
            if not is_save_point:
                self._discard(trail.latest)
                trail.latest = key
            elif length == self._prompt_end(sequence):
                trail.at_prompt_end = key
            else:
                trail.at_fork = key

    def release(self, sequence: Sequence) -> None:
        if self.is_needed:
            self._blank.append(sequence.state_slot)
            sequence.save_points = []
            trail = self._trails.pop(sequence)
            trail.is_running = False
            for key in (trail.at_fork, trail.at_prompt_end, trail.latest) if sequence.failed else ():
                self._discard(key)

    def _prompt_end(self, sequence: Sequence) -> int:
        return (sequence.prompt_len - VOLATILE_TAIL_TOKENS) // self._block_size * self._block_size

    def _resume(self, sequence: Sequence) -> int:
        """The slot of its snapshot. If it is the next turn of a conversation, the last turn's snapshots go next."""
        self._snapshots.move_to_end(key := sequence.keys[len(sequence.pages) - 1])
        slot, trail = self._snapshots[key]
        if key != trail.at_fork and self._prompt_end(sequence) in sequence.save_points:
            for outdated in filter(self._snapshots.__contains__, (trail.at_prompt_end, trail.latest)):
                self._snapshots.move_to_end(outdated, last=False)
        return slot

    def _make_room_in_passing(self, sequence: Sequence) -> bool:
        """A save between points replaces the one before it, and never evicts what another running sequence has left.

        One that may not come about gives up the one before it last.
        """
        if not self._blank:
            idle = next((key for key, (_, trail) in self._snapshots.items() if not trail.is_running), b"")
            own = self._trails[sequence].latest
            keys = (idle, own) if sequence.slack else (own, idle)
            self._discard(next(filter(self._snapshots.__contains__, keys), b""))
        return bool(self._blank)

    def _allocate(self) -> int:
        """A snapshot that is evicted may still be restored in this step, as all restores read before any writes."""
        return self._blank.pop() if self._blank else self._snapshots.popitem(last=False)[1][0]

    def _discard(self, key: bytes) -> None:
        if key in self._snapshots:
            self._blank.append(self._snapshots.pop(key)[0])
