"""What a prefix consists of, and whether it is quicker to copy than to compute.

To go on after some pages takes all of them in the groups without a window, and a checkpoint: the pages that each
window sees from there, and a snapshot of the state. In a model with neither, every checkpoint is empty.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.copies import STATE
from xpuray_worker.scheduling.pages import first_page_seen

Part = tuple[int, bytes]  # a cache group or `STATE`, and a key


class Speeds(NamedTuple):
    """In seconds. Where steps were not timed, a prompt is taken to be as quick as a large model's on the best card."""

    slab_s: float = 0.0  # to copy
    token_s: float = 1e-4
    attention_pair_s: float = 1e-9
    latency_s: float = 1e-3  # of any copy


class Prefixes:
    def __init__(self, capacity: Capacity, speeds: Speeds) -> None:
        self.block_size = capacity.block_size
        self.speeds = speeds
        self.whole_groups = [index for index, group in enumerate(capacity.groups) if group.window is None]
        self._windows = {index: group.window for index, group in enumerate(capacity.groups) if group.window}
        self._has_states = bool(capacity.num_state_slots)
        self.has_checkpoints = self._has_states or bool(self._windows)
        self.shares = [*(1 / group.pages_per_slab for group in capacity.groups), 1.0]  # of a slab, by group

    def checkpoint(self, keys: list[bytes], count: int) -> list[Part]:
        """After `count` pages."""
        state = [(STATE, keys[count - 1])] if self._has_states else []
        return state + [(group, key) for group in self._windows for key in keys[self._first_seen(group, count) : count]]

    def last_checkpoint(self, keys: list[bytes], count: int, floor: int, has: Callable[[int, bytes], bool]) -> int:
        """The most pages, up to `count`, after which one is whole. `floor` if that is no more."""
        while count > floor and (lower := self._next_to_try(keys, count, has)) < count:
            count = lower
        return max(count, floor)

    def slabs(self, parts: Iterable[Part]) -> float:
        return sum(self.shares[group] for group, _ in parts)

    def slabs_between(self, first: int, count: int) -> float:
        """What a prefix of `count` pages has beyond one of `first`."""
        seen = (self.shares[group] * (count - max(first, self._first_seen(group, count))) for group in self._windows)
        return self._has_states + sum(seen) + (count - first) * sum(self.shares[group] for group in self.whole_groups)

    def is_worth_copying(self, first: int, count: int, slabs: float, wait_s: float = 0.0) -> bool:
        """Rather than computing the pages from `first` up to `count`."""
        speeds, start, end = self.speeds, first * self.block_size, count * self.block_size
        compute_s = (end - start) * (speeds.token_s + speeds.attention_pair_s * (start + end) / 2)
        return wait_s + speeds.latency_s + slabs * speeds.slab_s < compute_s

    def _first_seen(self, group: int, count: int) -> int:
        return first_page_seen(count * self.block_size, self._windows[group], self.block_size)

    def _next_to_try(self, keys: list[bytes], count: int, has: Callable[[int, bytes], bool]) -> int:
        if self._has_states and not has(STATE, keys[count - 1]):
            return count - 1
        for group in self._windows:
            for place in reversed(range(self._first_seen(group, count), count)):
                if not has(group, keys[place]):
                    return place
        return count
