"""Where one rank's pages and states lie in the memory that they share. Pure.

The cache is a few allocations of equal size, the planes, since some cards limit the size of one. A slab is the same
stretch of every plane. Each layer's keys, its values or its state take a part of that stretch in one plane, so kernels
see plain tensors: a layer's pages are those of its plane, of which its page table names every few.

A plane starts with a spare page for each group and a spare state, which take the writes of padding.

A slab has the same use on every rank. A stage of a pipeline may have no layer of some group, or no states. Such a page
or state then has no bytes there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpuray_worker.models.blocks import Attention, DeltaNet, Pages, State
from xpuray_worker.models.split import Split
from xpuray_worker.protocol.messages import CacheGroup

_FEWEST_PLANES = 8  # so that each is under 4 GiB on the largest Arc card
_ALIGNMENT = 256
_TOLERATED_WASTE = 0.02
_MOST_PAGES_OF_THE_LARGEST = 8  # in a slab, so that those of the other groups fill it too
_TYPICAL_TOKENS, _TYPICAL_STATES = 32_768, 3  # of a conversation, by which waste is weighed


class Place(NamedTuple):
    plane: int
    offset: int  # in bytes, of the spare page or the spare state


class PagesPlace(NamedTuple):
    group: int
    keys: Place
    values: Place


class GroupLayout(NamedTuple):
    tensor_bytes: int  # of one page of one layer's keys
    tensors_a_plane: int  # 0 where the rank has no layer of the group
    offset: int  # of its spare page

    @property
    def page_bytes(self) -> int:
        """In each plane."""
        return self.tensor_bytes * self.tensors_a_plane


@dataclass(frozen=True)
class Layout:
    groups: tuple[CacheGroup, ...]  # the same on every rank
    group_layouts: tuple[GroupLayout, ...]
    layers: tuple[PagesPlace | Place, ...]  # of its own stage
    num_planes: int
    state_bytes: int  # this and the rest are in each plane; 0 without states
    stride: int  # of a slab
    first_slab: int  # its offset; the spare state is one stride before it

    @property
    def slab_bytes(self) -> int:
        return self.num_planes * self.stride

    def plane_bytes(self, num_slabs: int) -> int:
        return self.first_slab + num_slabs * self.stride

    def num_bytes(self, num_slabs: int) -> int:
        return self.num_planes * self.plane_bytes(num_slabs)

    def count_slabs(self, num_bytes: int) -> int:
        return max(0, (num_bytes // self.num_planes - self.first_slab) // self.stride)

    def page_offset(self, group: int, pages: NDArray[np.int64]) -> NDArray[np.int64]:
        """In each plane. None of them is the spare page."""
        slab, place = np.divmod(pages - 1, self.groups[group].pages_per_slab)
        offsets: NDArray[np.int64] = self.first_slab + slab * self.stride + place * self.group_layouts[group].page_bytes
        return offsets

    def state_offset(self, slot: int) -> int:
        return self.first_slab + (slot - 1) * self.stride


def state_parts(state: State, item_bytes: int) -> tuple[int, int]:
    """The offset of the convolution's inputs, which follow the recurrent state, and the bytes of both."""
    recurrent = 4 * state.value_heads * state.key_size * state.value_size
    conv = _round_up(recurrent, _ALIGNMENT)
    return conv, _round_up(conv + state.num_bytes(item_bytes) - recurrent, _ALIGNMENT)


def lay_out(
    mixers: Sequence[Attention | DeltaNet],
    split: Split,
    block_size: int,
    item_bytes: int,
    cache_item_bytes: int,
    fewest_planes: int = 0,
) -> list[Layout]:
    """One for each rank. `mixers` are the model's and then its drafter's, which go with the last stage."""

    def tensor_bytes(pages: Pages) -> int:
        return block_size * pages.num_kv_heads * pages.head_size * cache_item_bytes

    # Layers share a group if their window is the same, and their pages are of one size on each rank.
    kind_of = {
        mixer: (mixer.window, tuple(tensor_bytes(mixer.cache(part.shard)) for part in split))
        for mixer in dict.fromkeys(mixers)
        if isinstance(mixer, Attention)
    }
    kinds = sorted(dict.fromkeys(kind_of.values()), key=lambda kind: kind[0] is not None)  # a full one leads
    groups = [kinds.index(kind_of[mixer]) if isinstance(mixer, Attention) else None for mixer in mixers]
    typical_pages = [min(window or _TYPICAL_TOKENS, _TYPICAL_TOKENS) / block_size for window, _ in kinds]
    ranks = []
    for rank, part in enumerate(split):
        own = slice(part.layers.start, None if part.is_last else part.layers.stop)
        states = [state_parts(net.cache(part.shard), item_bytes)[1] for net in mixers[own] if isinstance(net, DeltaNet)]
        held = _Held(groups[own], [sizes[rank] for _, sizes in kinds], states)
        ranks.append(held.in_best_planes(typical_pages, max(_FEWEST_PLANES, fewest_planes)))
    per_slab = _pages_per_slab([held.page_bytes for held in ranks], [held.state_bytes for held in ranks])
    described = tuple(CacheGroup(window, count) for (window, _), count in zip(kinds, per_slab, strict=True))
    return [held.layout(described) for held in ranks]


@dataclass(frozen=True)
class _Held:
    """What one rank's layers keep."""

    layers: list[int | None]  # the group of each, or None for one with a state
    tensor_bytes: list[int]  # by group
    state_sizes: list[int]
    num_planes: int = 1

    @property
    def depths(self) -> list[int]:
        """Each group's tensors in a plane."""
        return [-(-2 * self.layers.count(group) // self.num_planes) for group in range(len(self.tensor_bytes))]

    @property
    def page_bytes(self) -> list[int]:
        return [size * depth for size, depth in zip(self.tensor_bytes, self.depths, strict=True)]

    @property
    def state_bytes(self) -> int:
        return _pack(tuple(self.state_sizes), self.num_planes)[1]

    def in_best_planes(self, typical_pages: list[float], fewest: int) -> "_Held":
        """The most planes that waste little of a typical conversation."""

        def typical_bytes(held: _Held) -> float:
            pages = sum(size * count for size, count in zip(held.page_bytes, typical_pages, strict=True))
            return held.num_planes * (pages + _TYPICAL_STATES * held.state_bytes)

        most = max(replace(self, num_planes=1).depths) or len(self.state_sizes)
        choices = [replace(self, num_planes=count) for count in range(most, min(fewest, most) - 1, -1)]
        sizes = [typical_bytes(each) for each in choices]
        tolerated = (1 + _TOLERATED_WASTE) * min(sizes)
        return next(each for each, size in zip(choices, sizes, strict=True) if size <= tolerated)

    def layout(self, groups: tuple[CacheGroup, ...]) -> Layout:
        places, state_bytes = _pack(tuple(self.state_sizes), self.num_planes)
        tensors = list(zip(self.tensor_bytes, self.depths, strict=True))
        unit = math.lcm(*(size for size, depth in tensors if depth), *[_ALIGNMENT] * bool(state_bytes))
        filled = (size * group.pages_per_slab for size, group in zip(self.page_bytes, groups, strict=True))
        stride = _round_up(max(state_bytes, *filled), unit)
        own, offset = [], 0
        for size, depth in tensors:
            own.append(GroupLayout(size, depth, offset))
            offset += _round_up(size * depth, unit)
        layers: list[PagesPlace | Place] = []
        for index, group in enumerate(self.layers):
            before = self.layers[:index].count(group)
            if group is None:
                layers.append(Place(places[before].plane, offset + places[before].offset))
                continue
            pair = (divmod(tensor, self.num_planes) for tensor in (2 * before, 2 * before + 1))
            keys, values = (Place(plane, own[group].offset + depth * own[group].tensor_bytes) for depth, plane in pair)
            layers.append(PagesPlace(group, keys, values))
        first_slab = offset + stride * bool(state_bytes)
        return Layout(groups, tuple(own), tuple(layers), self.num_planes, state_bytes, stride, first_slab)


@lru_cache(maxsize=1024)
def _pack(sizes: tuple[int, ...], num_planes: int) -> tuple[tuple[Place, ...], int]:
    """Each goes to the plane that has the least. It also gives the most that any plane gets."""
    loads, places = [0] * num_planes, []
    for size in sizes:
        plane = loads.index(min(loads))
        places.append(Place(plane, loads[plane]))
        loads[plane] += size
    return tuple(places), max(loads)


def _pages_per_slab(page_bytes: list[list[int]], state_bytes: list[int]) -> list[int]:
    """For each group, from each rank's sizes.

    The first group fills a slab on every rank that has it, and the others nearly. Any other rank fits its slab to them.
    """
    ranks = [(sizes, state) for sizes, state in zip(page_bytes, state_bytes, strict=True) if sizes[0]]

    def counts_and_waste(multiple: int) -> tuple[list[int], float]:
        first = max(-(-max(multiple * max(sizes), state) // sizes[0]) for sizes, state in ranks)
        counts = [
            min((first * sizes[0] // sizes[group] for sizes, _ in ranks if sizes[group]), default=first)
            for group in range(len(page_bytes[0]))
        ]
        sizes = ranks[0][0]
        pairs = zip(counts, sizes, strict=True)
        return counts, max(1 - count * size / (first * sizes[0]) for count, size in pairs if size)

    choices = [counts_and_waste(multiple) for multiple in range(1, _MOST_PAGES_OF_THE_LARGEST + 1)]
    least = min(waste for _, waste in choices)
    return next(counts for counts, waste in choices if waste <= least + _TOLERATED_WASTE)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
