"""Where one rank's pages and states lie in the memory that they share. Pure.

The cache is a few allocations of equal size, the planes, since some cards limit the size of one. A slab is the same
stretch of every plane. Each layer's keys, its values or its state take a part of that stretch in one plane, so kernels
see plain tensors: a layer's pages are those of its plane, of which its page table names every few.

A plane starts with a spare page for each group and a spare state, which take the writes of padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xpuray_worker.models.blocks import Attention, DeltaNet, Pages, State
from xpuray_worker.models.sharding import Shard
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
    tensors_a_plane: int
    offset: int  # of its spare page

    @property
    def page_bytes(self) -> int:
        """In each plane."""
        return self.tensor_bytes * self.tensors_a_plane


@dataclass(frozen=True)
class Layout:
    groups: tuple[CacheGroup, ...]  # the same on every rank
    group_layouts: tuple[GroupLayout, ...]
    layers: tuple[PagesPlace | Place, ...]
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
    world_size: int,
    block_size: int,
    item_bytes: int,
    cache_item_bytes: int,
    fewest_planes: int = 0,
) -> list[Layout]:
    """One for each rank. `mixers` are the model's and then its drafter's."""
    shards = Shard(0, world_size).group

    def tensor_bytes(pages: Pages) -> int:
        return block_size * pages.num_kv_heads * pages.head_size * cache_item_bytes

    # Layers share a group if their window is the same, and their pages are of one size on each rank.
    kind_of = {
        mixer: (mixer.window, tuple(tensor_bytes(mixer.cache(shard)) for shard in shards))
        for mixer in set(mixers)
        if isinstance(mixer, Attention)
    }
    kinds = [kind_of[mixer] if isinstance(mixer, Attention) else None for mixer in mixers]
    groups = sorted(dict.fromkeys(filter(None, kinds)), key=lambda kind: kind[0] is not None)  # a full one leads
    counts = [2 * kinds.count(kind) for kind in groups]
    nets = [mixer for mixer in mixers if isinstance(mixer, DeltaNet)]
    state_sizes = [[state_parts(net.cache(shard), item_bytes)[1] for net in nets] for shard in shards]

    def typical_bytes(num_planes: int) -> float:
        tokens = (min(window or _TYPICAL_TOKENS, _TYPICAL_TOKENS) for window, _ in groups)
        pairs = zip(counts, groups, strict=True)
        sizes = (_round_up(count, num_planes) * ranks[0] / block_size for count, (_, ranks) in pairs)
        states = num_planes * _pack(state_sizes[0], num_planes)[1]
        return sum(size * each for size, each in zip(sizes, tokens, strict=True)) + _TYPICAL_STATES * states

    fewest = min(max(_FEWEST_PLANES, fewest_planes), max(counts))
    choices = {each: typical_bytes(each) for each in range(fewest, max(counts) + 1)}
    num_planes = max(each for each, size in choices.items() if size <= (1 + _TOLERATED_WASTE) * min(choices.values()))
    depths = [-(-count // num_planes) for count in counts]
    tensors = [[kind[1][shard.rank] for kind in groups] for shard in shards]
    pages = [[size * depth for size, depth in zip(sizes, depths, strict=True)] for sizes in tensors]
    states = [_pack(sizes, num_planes) for sizes in state_sizes]
    per_slab = _pages_per_slab(pages, [size for _, size in states])

    def of_rank(rank: int) -> Layout:
        unit = math.lcm(*tensors[rank], *[_ALIGNMENT] * bool(states[rank][1]))
        stride = _round_up(max(size * count for size, count in zip(pages[rank], per_slab, strict=True)), unit)
        own, offset = [], 0
        for size, depth in zip(tensors[rank], depths, strict=True):
            own.append(GroupLayout(size, depth, offset))
            offset += _round_up(size * depth, unit)
        state_places, state_bytes = iter(states[rank][0]), states[rank][1]
        layers: list[PagesPlace | Place] = []
        for index, kind in enumerate(kinds):
            if kind is None:
                plane, within = next(state_places)
                layers.append(Place(plane, offset + within))
                continue
            group, first = groups.index(kind), 2 * kinds[:index].count(kind)
            pair = (divmod(tensor, num_planes) for tensor in (first, first + 1))
            places = (Place(plane, own[group].offset + depth * own[group].tensor_bytes) for depth, plane in pair)
            layers.append(PagesPlace(group, *places))
        described = tuple(CacheGroup(window, count) for (window, _), count in zip(groups, per_slab, strict=True))
        first_slab = offset + stride * bool(state_bytes)
        return Layout(described, tuple(own), tuple(layers), num_planes, state_bytes, stride, first_slab)

    return [of_rank(shard.rank) for shard in shards]


def _pack(sizes: list[int], num_planes: int) -> tuple[list[Place], int]:
    """Each goes to the plane that has the least. It also gives the most that any plane gets."""
    loads, places = [0] * num_planes, []
    for size in sizes:
        plane = loads.index(min(loads))
        places.append(Place(plane, loads[plane]))
        loads[plane] += size
    return places, max(loads)


def _pages_per_slab(page_bytes: list[list[int]], state_bytes: list[int]) -> list[int]:
    """For each group, from each rank's sizes. The first group fills a slab on every rank, and the others nearly."""

    def counts_and_waste(multiple: int) -> tuple[list[int], float]:
        ranks = zip(page_bytes, state_bytes, strict=True)
        first = max(-(-max(multiple * max(sizes), state) // sizes[0]) for sizes, state in ranks)
        counts = [min(first * sizes[0] // sizes[group] for sizes in page_bytes) for group in range(len(page_bytes[0]))]
        sizes = page_bytes[0]
        return counts, max(1 - count * size / (first * sizes[0]) for count, size in zip(counts, sizes, strict=True))

    choices = [counts_and_waste(multiple) for multiple in range(1, _MOST_PAGES_OF_THE_LARGEST + 1)]
    least = min(waste for _, waste in choices)
    return next(counts for counts, waste in choices if waste <= least + _TOLERATED_WASTE)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
