"""What is copied to host memory, and when: soon after it is computed, so that a fault loses only a tail.

Each sequence is saved up to one point after another. What has not been handed to the ranks yet holds no memory on the
device. It is looked up by key when its turn comes, so a backlog is dropped simply by being evicted.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.cache import Cache
from xpuray_worker.scheduling.copies import STATE, Entry, Item
from xpuray_worker.scheduling.host.index import HostIndex
from xpuray_worker.scheduling.host.prefixes import Part, Prefixes
from xpuray_worker.scheduling.sequence import Sequence
from xpuray_worker.scheduling.states import prompt_end, query_end

_LONGEST_COPY_S = 0.25  # of all open saves together, and so the longest that anything waits for their memory
_MOST_HELD = 1 / 8  # of the device's cache. One checkpoint may exceed both bounds.
_MOST_ENDED = 512
_MOST_TURNS = 1024


@dataclass(frozen=True)
class Intervals:
    """Tokens between the points that are saved in passing."""

    pages: int = 256  # where checkpoints are empty
    output: int = 1024
    prompt: int = 4096


@dataclass(eq=False)
class _Point:
    count: int  # of pages
    is_passing: bool  # so the next replaces it
    is_fork: bool = False
    left: list[Part] = field(default_factory=list)  # of its checkpoint, and not held yet
    held: list[Entry] = field(default_factory=list)


@dataclass(eq=False)
class Trail:
    """How far one sequence has been saved, in one stay on the device. It holds its prefix on the host."""

    sequence: Sequence
    length: int  # after the steps that have been retired
    save_points: list[int] | None = None  # those still to come, in pages; None until it has been looked at
    last: int = 0  # the newest point, saved or under way
    num_saved: int = 0
    cursor: int = 0  # pages that it holds in each group without a window
    found: dict[int, list[int]] = field(default_factory=dict)  # those of them that the host had at its start
    added: list[Entry] = field(default_factory=list)
    under_way: deque[_Point] = field(default_factory=deque)
    saved: list[_Point] = field(default_factory=list)
    source: _Point | None = None  # what an earlier sequence had left on its way
    own: set[Part] = field(default_factory=set)  # written for points in passing alone
    num_copies: int = 0
    is_running: bool = True
    is_backlog: bool = False
    is_stopped: bool = False  # by a gap or a full host, until it fills another page


class Saver:
    def __init__(
        self, capacity: Capacity, cache: Cache, host: HostIndex, prefixes: Prefixes, intervals: Intervals
    ) -> None:
        self._cache = cache
        self._device = [*cache.pools, cache.states.pool]
        self._host = host
        self._prefixes = prefixes
        self._intervals = intervals
        self._block_size = capacity.block_size
        self._has_drafter = bool(capacity.speculation and capacity.speculation.drafter)
        self._most_slabs = min(_MOST_HELD * capacity.num_slabs, _LONGEST_COPY_S / max(prefixes.speeds.slab_s, 1e-9))
        self._running: dict[Sequence, Trail] = {}
        self._ended: dict[Trail, None] = {}
        self._due: dict[Trail, None] = {}
        self._turns: OrderedDict[bytes, tuple[Entry, ...]] = OrderedDict()  # by a point: all that its sequence left
        self._num_copies = 0
        self._num_slabs = 0.0  # in open copies
        self.num_saved_tokens = 0

    def start(self, sequence: Sequence) -> None:
        self._running[sequence] = trail = Trail(sequence, sequence.num_computed_tokens)
        self._due[trail] = None

    def retire(self, sequences: list[Sequence], counts: list[int]) -> None:
        for sequence, count in zip(sequences, counts, strict=False):
            trail = self._running[sequence]
            trail.length += count
            if trail.length % self._block_size < count:
                self._cache.index_full_pages(sequence)
                self._due[trail] = None

    def release(self, sequence: Sequence) -> None:
        trail = self._running.pop(sequence)
        trail.is_running = False
        self._ended[trail] = self._due[trail] = None
        if sequence.failed:
            self._give_up(trail)
        elif len(self._ended) > _MOST_ENDED:
            self._give_up(next(iter(self._ended)))

    def forget(self, sequence: Sequence) -> None:
        """Its pages and snapshots may hold a NaN."""
        for key in sequence.keys:
            for group in range(STATE, len(self._device) - 1):
                self._host.drop(group, key)

    def take_batches(self, *, is_pressed: bool) -> list[tuple[Trail, list[Item]]]:
        """While requests wait for memory, a backlog lets go of all that it holds between one copy and the next."""
        batches = []
        for trail in list(self._due):
            is_full = self._num_slabs >= self._most_slabs or (trail.is_backlog and is_pressed)
            if (self._num_copies and is_full) or trail.sequence.failed:
                continue
            del self._due[trail]
            items: list[Item] = []
            trail.is_backlog = trail.is_stopped = False
            if self._advance(trail, items):
                self._due[trail] = None
            if items:
                trail.num_copies += 1
                self._num_copies += 1
                batches.append((trail, items))
            self._settle(trail)
        return batches

    def arrived(self, trail: Trail, items: list[Item], failed: set[int]) -> None:
        for index, (group, page, host, key) in reversed(list(enumerate(items))):
            self._host.arrived(Entry(group, host, key), is_whole=index not in failed)
            self._device[group].release((page,))
            self._num_slabs -= self._prefixes.shares[group]
        trail.num_copies -= 1
        self._num_copies -= 1
        self._settle(trail)

    def _advance(self, trail: Trail, items: list[Item]) -> bool:
        """Adds what can be copied now. True if more may follow before the sequence fills another page."""
        sequence = trail.sequence
        count = min(trail.length, sequence.num_tokens) // self._block_size
        keys = sequence.page_keys(count, self._block_size)
        if trail.save_points is None:
            self._find_source(trail, keys, count)
        while True:
            if self._continue(trail, keys, items):
                return True
            if trail.is_stopped or (point := self._next_point(trail, keys, count)) is None:
                return False
            if items and self._num_slabs + self._prefixes.slabs(point.left) > self._most_slabs:
                trail.is_backlog = True
                return True
            trail.last = point.count
            trail.under_way.append(point)

    def _find_source(self, trail: Trail, keys: list[bytes], count: int) -> None:
        """Holds what the host has of it already, which also makes that the most recently used."""
        host, groups, sequence = self._host, self._prefixes.whole_groups, trail.sequence
        found = {group: host.pools[group].find(keys[:count]) for group in groups}
        trail.cursor = min(map(len, found.values()), default=count)
        for group, pages in found.items():
            trail.found[group] = pages[: trail.cursor]
            host.pools[group].share(trail.found[group])
        while trail.cursor < count and all(host.will_have(group, keys[trail.cursor]) for group in groups):
            trail.added += [host.hold(group, keys[trail.cursor]) for group in groups]
            trail.cursor += 1
        trail.last = trail.num_saved = last = self._prefixes.last_checkpoint(keys, trail.cursor, 0, host.will_have)
        if last:
            held = [host.hold(*part) for part in self._prefixes.checkpoint(keys, last)]
            trail.source = _Point(last, is_passing=False, held=held)
        # A conversation's next turn parts from the last one's output, where nothing else will.
        is_next_turn = bool(last) and keys[last - 1] in self._turns
        points = {prompt_end(sequence, self._block_size), query_end(sequence, self._block_size)}
        points.add(0 if is_next_turn else sequence.fork)
        trail.save_points = sorted(point // self._block_size for point in points)

    def _next_point(self, trail: Trail, keys: list[bytes], count: int) -> _Point | None:
        prefixes, sequence = self._prefixes, trail.sequence
        while trail.save_points and (wanted := trail.save_points[0]) <= count:
            if wanted > trail.last and self._last_at_hand(keys, wanted, wanted - 1) == wanted:
                is_fork = wanted * self._block_size != prompt_end(sequence, self._block_size)
                if point := self._if_worth_it(trail, keys, _Point(wanted, is_passing=False, is_fork=is_fork)):
                    return point
            del trail.save_points[0]
        floor = trail.last
        if trail.is_running:
            in_passing = self._intervals.prompt if trail.length < sequence.prompt_len else self._intervals.output
            floor += max(0, (in_passing if prefixes.has_checkpoints else self._intervals.pages) // self._block_size - 1)
        if (found := self._last_at_hand(keys, count, floor)) == floor:
            return None
        return self._if_worth_it(trail, keys, _Point(found, is_passing=trail.is_running))

    def _last_at_hand(self, keys: list[bytes], count: int, floor: int) -> int:
        return self._prefixes.last_checkpoint(keys, count, floor, self._is_at_hand)

    def _is_at_hand(self, group: int, key: bytes) -> bool:
        return key in self._device[group] or self._host.will_have(group, key)

    def _if_worth_it(self, trail: Trail, keys: list[bytes], point: _Point) -> _Point | None:
        """Part of a prefix is of no use without its checkpoint, so the host must have room for both."""
        prefixes = self._prefixes
        if not prefixes.is_worth_copying(trail.last, point.count, prefixes.slabs_between(trail.last, point.count)):
            return None
        point.left = prefixes.checkpoint(keys, point.count)
        counts = [0] * len(self._device)
        for group, key in point.left:
            counts[group] += not self._host.will_have(group, key)
        for group in prefixes.whole_groups:
            counts[group] = max(0, point.count - trail.cursor)
            if counts[group] and not self._is_at_hand(group, keys[trail.cursor]):
                return None
        return point if not prefixes.has_checkpoints or self._host.has_room(counts) else None

    def _continue(self, trail: Trail, keys: list[bytes], items: list[Item]) -> bool:
        """With the newest point, its checkpoint first, as that soon leaves the device. True if some of it must wait."""
        if not trail.under_way:
            return False
        point, groups = trail.under_way[-1], self._prefixes.whole_groups
        # A drafter writes its last entry of a page in the step that goes on from there.
        is_late = self._has_drafter and trail.is_running
        is_late = is_late and trail.sequence.num_computed_tokens <= point.count * self._block_size
        late = [part for part in point.left if is_late and part[0] != STATE and part[1] == keys[point.count - 1]]
        now, point.left = [part for part in point.left if part not in late], late
        if point.is_passing:
            trail.own.update(part for part in now if not self._host.will_have(*part))
        if not self._take(now, point.held, items):
            return self._abandon(trail)
        while trail.cursor < point.count - is_late:
            if items and groups and self._num_slabs >= self._most_slabs:
                trail.is_backlog = True
                return True
            if not self._take([(group, keys[trail.cursor]) for group in groups], trail.added, items):
                return self._abandon(trail)
            trail.cursor += 1
        return is_late

    def _take(self, parts: list[Part], held: list[Entry], items: list[Item]) -> bool:
        """Holds them on the host, and copies those that it lacks. False if one has left the device or finds no room."""
        host = self._host
        held += [host.hold(*part) for part in parts if host.will_have(*part)]
        for group, key in [part for part in parts if not host.will_have(*part)]:
            if key not in self._device[group] or (entry := host.add(group, key)) is None:
                return False
            self._device[group].share((page := self._device[group][key],))
            self._num_slabs += self._prefixes.shares[group]
            held.append(entry)
            items.append(Item(group, page, entry.host, key))
        return True

    def _abandon(self, trail: Trail) -> bool:
        self._drop_own(trail, trail.under_way.pop())
        trail.last = trail.under_way[-1].count if trail.under_way else trail.num_saved
        trail.is_stopped = True
        return False

    def _settle(self, trail: Trail) -> None:
        """A point replaces older ones only once it is whole."""
        while trail.under_way and (parts := self._parts_once_copied(trail, trail.under_way[0])):
            point = trail.under_way.popleft()
            if not all(self._host.has(*part) for part in parts):
                self._drop_own(trail, point)
                continue
            self.num_saved_tokens += (point.count - trail.num_saved) * self._block_size
            trail.num_saved = point.count
            if trail.saved and trail.saved[-1].is_passing:
                self._drop_own(trail, trail.saved.pop())
            trail.saved.append(point)
        if trail in self._ended and not trail.num_copies and trail not in self._due:
            self._finish(trail)

    def _parts_once_copied(self, trail: Trail, point: _Point) -> list[Part] | None:
        """Its checkpoint and its last pages. Saves end in their order, so the others have come before."""
        if point.left or trail.cursor < point.count:
            return None
        parts = [(group, trail.sequence.keys[point.count - 1]) for group in self._prefixes.whole_groups]
        parts += [(entry.group, entry.key) for entry in point.held]
        return None if any(self._host.is_arriving(*part) for part in parts) else parts

    def _drop_own(self, trail: Trail, point: _Point) -> None:
        self._host.release(point.held)
        for part in trail.own.intersection((entry.group, entry.key) for entry in point.held):
            if not self._host.is_held(*part):
                self._host.drop(*part)
                trail.own.remove(part)

    def _give_up(self, trail: Trail) -> None:
        self._due.pop(trail, None)
        self._finish(trail)

    def _finish(self, trail: Trail) -> None:
        """Its checkpoints outlast its pages, and those of its conversation's last turn go before anything else."""
        del self._ended[trail]
        self._host.release(trail.added)
        for group, pages in trail.found.items():
            self._host.pools[group].release(pages)
        source, keys = trail.source, trail.sequence.keys
        kept = [point for point in trail.saved if not point.is_fork and point.held]
        is_next_turn = source and source.count * self._block_size < prompt_end(trail.sequence, self._block_size)
        outdated = self._turns.pop(keys[source.count - 1], ()) if source and kept and is_next_turn else ()
        for point in (*([source] if source else []), *reversed((*trail.saved, *trail.under_way))):
            self._host.release(point.held)
        trail.under_way.clear()
        self._note_turn([keys[point.count - 1] for point in kept], (entry for point in kept for entry in point.held))
        current = {entry for point in trail.saved for entry in point.held}
        for entry in outdated:
            if entry not in current:
                self._host.pools[entry.group].touch(entry.key, goes_first=True)
        self._keep_for_next_query(trail.sequence)

    def _keep_for_next_query(self, sequence: Sequence) -> None:
        prefixes, most = self._prefixes, query_end(sequence, self._block_size) // self._block_size
        keys = sequence.page_keys(most, self._block_size)
        if count := prefixes.last_checkpoint(keys, most, 0, self._host.has):
            for group, key in prefixes.checkpoint(keys, count):
                self._host.pools[group].touch(key)

    def _note_turn(self, keys: list[bytes], entries: Iterable[Entry]) -> None:
        self._turns.update(dict.fromkeys(keys, tuple(entries)))
        while len(self._turns) > _MOST_TURNS:
            self._turns.popitem(last=False)
