"""A formula for one stream's speed on a group of cards. Pure.

A step passes the stages in turn. In each it takes as long as the slowest rank, plus the stage's all-reduces. A rank
reads its weights and its cache, multiplies, and starts kernels: from a graph, or one by one from the host.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from xpuray.hardware.planning.hardware import Rates
from xpuray.hardware.planning.links import Interconnect
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import MLP, Attention, Block, DeltaNet, Mixture
from xpuray_worker.models.sharding import WHOLE, Shard
from xpuray_worker.models.split import Part, Split
from xpuray_worker.scheduling.footprint import Footprint

_KERNELS = {Attention: 7, DeltaNet: 7, MLP: 4, Mixture: 7}  # about so many for each block, with its norm
_KERNELS_AROUND_LAYERS = 12  # the embedding, the head and the sampler
_EXCHANGES_AROUND_LAYERS = 2  # the embedding's, and one of candidates for the sampler


class Speed(NamedTuple):
    """Tokens a second, of one stream."""

    decode: float
    prefill: float


class _Attended(NamedTuple):
    window: int | None
    cache_elements: int  # for each token of the context
    flops: int  # for each pair of tokens


@dataclass(frozen=True)
class _Rank:
    rates: Rates
    footprint: Footprint
    weights_bytes_s: float
    kernels: int
    exchanges: int  # were it one of several
    flops: int  # of the matmuls, for each token
    unpacked_bytes: float  # that a chunk moves to unpack quantized weights, whatever its size
    activation_bytes: float  # that a token's other kernels read and write
    attended: list[_Attended]

    def decode_s(self, context: int, width: int) -> float:
        """On the device. With drafts, a state is read once more, to replay those that were accepted."""
        rates, own = self.rates, self.footprint
        states = (2 + (width > 1)) * own.slot_bytes
        moved = self._cache_bytes(context) + states + width * self.activation_bytes
        matmuls_s = max(own.read_bytes / self.weights_bytes_s, width * self.flops / rates.matmul_flops_s)
        return matmuls_s + moved / rates.bytes_s + self.kernels * rates.kernel_s

    def chunk_s(self, start: int, count: int) -> float:
        """A chunk reads every expert."""
        rates, context = self.rates, start + (count + 1) // 2
        attention = count * sum(each.flops * min(context, each.window or context) for each in self.attended)
        matmuls_s = max(self.footprint.weight_bytes / self.weights_bytes_s, count * self.flops / rates.matmul_flops_s)
        others_s = (count * self.activation_bytes + self.unpacked_bytes) / rates.bytes_s + self.kernels * rates.kernel_s
        return matmuls_s + attention / rates.attention_flops_s + others_s

    def eager_s(self, device_s: float) -> float:
        """The host launches while the device works."""
        return max(device_s, self.kernels * self.rates.launch_s)

    def _cache_bytes(self, context: int) -> float:
        read = sum(each.cache_elements * min(context, each.window or context) for each in self.attended)
        return read and self.footprint.token_bytes * read / sum(each.cache_elements for each in self.attended)


@dataclass(frozen=True)
class Group:
    """A model on some cards. A drafter is a group of its own, with the ranks of the last stage."""

    architecture: Architecture
    split: Split
    footprints: Sequence[Footprint]  # of each rank
    rates: Sequence[Rates]  # likewise
    interconnect: Interconnect
    item_bytes: int = 2
    is_int4: bool = False
    is_eager: bool = False  # even where graphs could be had
    unpacks: bool = False  # as our Triton kernels do before a large matmul with quantized weights, but for experts

    @property
    def has_graphs(self) -> bool:
        return not self.is_eager and (self.interconnect.can_record or len(self._stages[0]) == 1)

    def speed(self, context: int, chunk: int) -> Speed:
        """Without drafts: of a prompt of `context` tokens, and of decoding after it."""
        return Speed(1 / self.decode_s(context), context / self.prefill_s(context, chunk))

    def decode_s(self, context: int, width: int = 1) -> float:
        """One step, of a token and `width - 1` drafts. The footprints should be for that width."""
        total = len(self._stages) * self._handoff_s(width)
        for ranks in self._stages:
            times = [rank.decode_s(context, width) for rank in ranks]
            total += max(times if self.has_graphs else map(_Rank.eager_s, ranks, times))
            total += self._all_reduces_s(ranks, width, is_recorded=self.has_graphs)
        return total

    def prefill_s(self, num_tokens: int, chunk: int) -> float:
        """A stage begins a chunk once that has arrived and the one before is done, which leaves a bubble."""
        done = [0.0] * len(self._stages)
        for start in range(0, num_tokens, chunk):
            count, left_s = min(chunk, num_tokens - start), 0.0
            for stage, ranks in enumerate(self._stages):
                begun_s = max(done[stage], left_s + self._handoff_s(count))
                left_s = done[stage] = begun_s + self._chunk_s(ranks, start, count)
        return done[-1]

    def _chunk_s(self, ranks: list[_Rank], start: int, count: int) -> float:
        compute_s = max(rank.eager_s(rank.chunk_s(start, count)) for rank in ranks)
        sums_s = self._all_reduces_s(ranks, count, is_recorded=False)
        return compute_s + sums_s - self.interconnect.overlap * min(compute_s, sums_s)

    def _all_reduces_s(self, ranks: list[_Rank], num_tokens: int, *, is_recorded: bool) -> float:
        if len(ranks) == 1:
            return 0.0
        calls, link = ranks[0].exchanges, self.interconnect.among(len(ranks))
        launches_s = 0.0 if is_recorded else calls * max(rank.rates.launch_s for rank in ranks)
        return launches_s + link.time_s(calls, calls * self._hidden_bytes(num_tokens))

    def _handoff_s(self, num_tokens: int) -> float:
        """There is one into each stage, as the last holds the embedding."""
        return self.interconnect.handoff.time_s(1, self._hidden_bytes(num_tokens)) if len(self._stages) > 1 else 0.0

    def _hidden_bytes(self, num_tokens: int) -> int:
        return num_tokens * self.architecture.hidden_size * self.item_bytes

    @cached_property
    def _stages(self) -> list[list[_Rank]]:
        stages: list[list[_Rank]] = [[] for _ in range(self.split[0].stage + 1)]
        for part, footprint, rates in zip(self.split, self.footprints, self.rates, strict=True):
            stages[part.stage].append(self._rank(part, footprint, rates))
        return stages

    def _rank(self, part: Part, footprint: Footprint, rates: Rates) -> _Rank:
        layers = list(self.architecture.layers.values())[part.layers.start : part.layers.stop]
        blocks = Counter[Block](block for layer in layers for block in (layer.mixer, layer.feed_forward))
        weights = {block: _active_weights(block, part.shard) for block in blocks}
        # What a block holds for a token is written once and read once. Its norm is not shared among the ranks.
        elements = sum(
            count * (2 * block.scratch(WHOLE) * weights[block] / _active_weights(block, WHOLE) + 4 * block.hidden_size)
            for block, count in blocks.items()
        )
        dense = sum(count * _dense_weights(block, part.shard) for block, count in blocks.items())
        return _Rank(
            rates=rates,
            footprint=footprint,
            weights_bytes_s=rates.bytes_s * (rates.int4_share if self.is_int4 else 1),
            kernels=sum(map(_count_kernels, blocks.elements())) + part.is_last * _KERNELS_AROUND_LAYERS,
            exchanges=blocks.total() + part.is_last * _EXCHANGES_AROUND_LAYERS,
            flops=sum(2 * count * weights[block] for block, count in blocks.items()),
            unpacked_bytes=self.unpacks * dense * (self.item_bytes + (0.5 if self.is_int4 else 1)),
            activation_bytes=elements * self.item_bytes,
            attended=list(_attended(blocks, part.shard)),
        )


def _active_weights(block: Block, shard: Shard) -> int:
    """Those that a token is multiplied by."""
    stacks = block.tensors(block.name, shard).stacks
    return _dense_weights(block, shard) + sum(3 * each.per_token * each.hidden_size * len(each.span) for each in stacks)


def _dense_weights(block: Block, shard: Shard) -> int:
    return sum(each.height * len(each.slices[0].spans[1]) for each in block.tensors(block.name, shard).matmuls)


def _count_kernels(block: Block) -> int:
    shared = _KERNELS[MLP] if isinstance(block, Mixture) and block.shared else 0
    return next(count for kind, count in _KERNELS.items() if isinstance(block, kind)) + shared


def _attended(blocks: Counter[Block], shard: Shard) -> Iterable[_Attended]:
    for block, count in blocks.items():
        if isinstance(block, Attention):
            heads, kv_heads = (count * len(each) * block.head_size for each in block.heads(shard))
            yield _Attended(block.window, 2 * kv_heads, 4 * heads)
