"""State slots, for models with linear attention: one for each running sequence, and others for snapshots.

Such a model can resume a prefix only where it has both the pages and a snapshot of the state, so a snapshot is taken
whenever a step fills a page. A sequence keeps only its latest, and those at its `save_points`: the boundaries from
which another request is likely to go on. A chunk ends at such a point, or saves the state in passing.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from xpuray_worker.scheduling.plan import PrefixSave
from xpuray_worker.scheduling.sequence import Sequence
from xpuray_worker.scheduling.slabs import PagePool, Slabs

SPARE_SLOT = 0  # takes the writes of padding, and is never handed out
# A chat template ends a prompt with tokens, such as an opening <think>, that it leaves out of the next turn's history.
VOLATILE_TAIL_TOKENS = 8

Copies = list[tuple[int, int]]  # from a slot, to a slot


def prompt_end(sequence: Sequence, block_size: int) -> int:
    """The last page boundary that the next turn of its conversation is sure to share."""
    return (sequence.prompt_len - VOLATILE_TAIL_TOKENS) // block_size * block_size


def query_end(sequence: Sequence, block_size: int) -> int:
    """In a tool loop, the same for the user's next query, which shares only the prompt that began the loop. Else 0."""
    return max(0, sequence.sampling.query_len - VOLATILE_TAIL_TOKENS) // block_size * block_size


@dataclass
class _Trail:
    """The keys of the snapshots that one sequence left."""

    length: int  # of its state, after the steps that have been retired
    at_fork: bytes = b""
    at_prompt_end: bytes = b""
    latest: bytes = b""
    resumed: bytes = b""  # the one that it started from, unless it leaves a better one
    is_running: bool = True


class StateSlots:
    """A slot is a slab. Without a pool, as for a model without states, it allows everything and does nothing."""

    def __init__(self, slabs: Slabs, pool: PagePool | None, block_size: int, *, takes_snapshots: bool) -> None:
        self.is_needed = pool is not None
        self.pool = pool or PagePool(Slabs(0), 1)
        self._slabs = slabs
        self._block_size = block_size
        self._takes_snapshots = takes_snapshots and self.is_needed
        self._trails: dict[Sequence, _Trail] = {}
        self._trail_of_slot: dict[int, _Trail] = {}  # whose snapshot it last held
        self._restores: Copies = []
        self._in_flight: deque[tuple[list[Sequence], dict[int, int], list[PrefixSave]]] = deque()  # as `plan` gives

    def has_snapshot(self, key: bytes) -> bool:
        return not self.is_needed or key in self.pool

    def is_coming(self, sequence: Sequence, num_pages: int, running: Iterable[Sequence]) -> bool:
        """Whether it would resume further on by waiting for another sequence's save point."""
        return self._takes_snapshots and any(
            point > num_pages * self._block_size and sequence.could_resume_from(other, point, self._block_size)
            for other in running
            for point in other.save_points
        )

    def assign(self, sequence: Sequence) -> None:
        """After it has taken its cached pages."""
        if not self.is_needed:
            return
        if self._takes_snapshots:
            # Where it parts from known pages, others will too, as after a system prompt.
            points = {sequence.fork, query_end(sequence, self._block_size), prompt_end(sequence, self._block_size)}
            sequence.save_points = sorted(point for point in points if point > sequence.num_computed_tokens)
        self._trails[sequence] = _Trail(sequence.num_computed_tokens)
        source = self._resume(sequence) if sequence.num_pages else None
        # A snapshot that this evicts may still be restored in this step, as all restores read before any writes.
        sequence.state_slot = self.pool.allocate()
        if source is not None:
            self._restores.append((source, sequence.state_slot))

    def plan(self, sequences: list[Sequence], starts: list[int]) -> tuple[Copies, dict[int, int], list[PrefixSave]]:
        """Of the step that has just advanced these sequences from `starts`.

        What to copy before it, the slots of those that may save at its end, and the saves inside its chunks.
        With drafts in this step or in one before it, only the device can tell whether a page is filled.
        """
        saves, prefixes = {}, []
        for index, sequence in enumerate(sequences if self._takes_snapshots else ()):
            if sequence.save_points and (prefix := self._save_prefix(sequence, index, starts[index])):
                prefixes.append(prefix)
            if -(length := sequence.num_computed_tokens) % self._block_size <= sequence.slack:
                is_save_point = length in sequence.save_points
                if self._slabs.num_free if is_save_point else self._make_room_in_passing(sequence):
                    saves[index] = self.pool.allocate()
                elif is_save_point:
                    sequence.save_points.remove(length)
        self._in_flight.append((sequences if self._takes_snapshots else [], saves, prefixes))
        restores, self._restores = self._restores, []
        return restores, saves, prefixes

    def retire(self, counts: list[int]) -> None:
        """Only now are all the tokens of a snapshot on the host, to name it by. `counts` are the tokens that stand."""
        sequences, saves, prefixes = self._in_flight.popleft()
        for prefix in prefixes:
            sequence = sequences[prefix.index]
            sequence.save_points.remove(length := self._trails[sequence].length + prefix.count)
            if not sequence.failed:
                self._keep(sequence, length, prefix.slot, is_save_point=True)
            self.pool.release([prefix.slot])
        for sequence, count in zip(sequences, counts, strict=False):
            self._trails[sequence].length += count
        for index, slot in saves.items():
            sequence, end = sequences[index], self._trails[sequences[index]].length
            if is_save_point := (length := end - end % self._block_size) in sequence.save_points:
                sequence.save_points.remove(length)
            if not sequence.failed and end - counts[index] < length <= sequence.num_tokens:
                self._keep(sequence, length, slot, is_save_point=is_save_point)
            self.pool.release([slot])

    def touch_latest(self, sequence: Sequence) -> None:
        """Before its pages are released, so that this snapshot goes just before the last page, which it needs."""
        if self.is_needed:
            self.pool.touch(self._trails[sequence].latest)

    def release(self, sequence: Sequence) -> None:
        """After its pages, so that the snapshots at its save points outlast those."""
        if self.is_needed:
            self.pool.release([sequence.state_slot])
            sequence.save_points = []
            trail = self._trails.pop(sequence)
            trail.is_running = False
            for key in (trail.at_prompt_end, trail.resumed, self._at_query_end(sequence), trail.at_fork):
                self.pool.touch(key)

    def _save_prefix(self, sequence: Sequence, index: int, start: int) -> PrefixSave | None:
        point = next((each for each in sequence.save_points if start < each < sequence.num_computed_tokens), None)
        if point is None:
            return None
        if not self._slabs.num_free:
            sequence.save_points.remove(point)
            return None
        slot, own = self.pool.allocate(), sequence.state_slot
        if start:  # its own slot may be filled by the same copies
            self._restores.append((next((source for source, target in self._restores if target == own), own), slot))
        return PrefixSave(index, point - start, slot)

    def _keep(self, sequence: Sequence, length: int, slot: int, *, is_save_point: bool) -> None:
        count, trail = length // self._block_size, self._trails[sequence]
        if (key := sequence.page_keys(count, self._block_size)[count - 1]) not in self.pool:
            self.pool.index(slot, key)
            self._trail_of_slot[slot] = trail
        elif is_save_point:
            self._claim(key)
        else:
            return
        if not is_save_point:
            self.pool.discard(trail.latest)
            trail.latest = key
        elif length == prompt_end(sequence, self._block_size):
            trail.at_prompt_end = key
        elif length == sequence.fork:
            trail.at_fork = key

    def _resume(self, sequence: Sequence) -> int:
        """The slot of its snapshot. If it is the next turn of a conversation, the last turn's snapshots go next."""
        self.pool.touch(key := sequence.keys[sequence.num_pages - 1])
        last = self._trail_of_slot.get(slot := self.pool[key])
        is_next_turn = last and not last.is_running and key != last.at_fork and key in (last.at_prompt_end, last.latest)
        if last and is_next_turn and prompt_end(sequence, self._block_size) in sequence.save_points:
            for outdated in (last.at_prompt_end, last.latest):
                self.pool.touch(outdated, goes_first=outdated != self._at_query_end(sequence))
        else:
            self._claim(key)
            self._trails[sequence].resumed = key
        return slot

    def _at_query_end(self, sequence: Sequence) -> bytes:
        count = query_end(sequence, self._block_size) // self._block_size
        return sequence.page_keys(count, self._block_size)[count - 1] if count else b""

    def _claim(self, key: bytes) -> None:
        """Keeps a running sequence that left this snapshot in passing from replacing it."""
        if (trail := self._trail_of_slot.get(self.pool[key])) and trail.is_running and trail.latest == key:
            trail.latest = b""

    def _make_room_in_passing(self, sequence: Sequence) -> bool:
        """A save between points replaces the one before it, and never evicts what another running sequence has left.

        One that may not come about gives up the one before it last.
        """

        def has_room() -> bool:
            trail = self._trail_of_slot.get(self.pool.next_to_go() or SPARE_SLOT)
            return self._slabs.num_free > 0 and not (trail and trail.is_running)

        if not self._slabs.blank and not (sequence.slack and has_room()):
            self.pool.discard(self._trails[sequence].latest)
        return has_room()
