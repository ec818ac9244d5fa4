"""The bytes that one rank's part of a model takes, from its config alone. Pure.

Its tests hold it to models that were really built.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from xpuray_worker.config import EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import Layer, Pages, State
from xpuray_worker.models.drafters.found import FoundDrafter
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.quantization.sizes import quantized_bytes
from xpuray_worker.models.sharding import WHOLE, Shard
from xpuray_worker.models.split import Split
from xpuray_worker.models.tensors import HEAD, Slice, Tensors, padded_lora_rank

# On a card, torch gives a tensor of this size or more a block of its own, which is a multiple of the unit.
_OWN_BLOCK_BYTES, _BLOCK_UNIT_BYTES = 10 << 20, 2 << 20


@dataclass(frozen=True)
class Footprint:
    shard: Shard
    weight_bytes: int  # with the adapters' slots
    rounding_bytes: int  # what a card's allocator adds to those
    read_bytes: int  # of the weights, for one token
    position_bytes: int  # of the RoPE table, for each position of the context
    token_bytes: int  # of keys and values, over all layers
    slot_bytes: int  # of one state of linear attention, over all layers

    @property
    def step_bytes(self) -> int:
        """What a decode step moves. A state is read and written."""
        return self.read_bytes + 2 * self.slot_bytes


class _Held(NamedTuple):
    num_bytes: int
    read_share: float = 1.0  # by one token


def footprints(
    config: EngineConfig,
    architecture: Architecture,
    scheme: Scheme | None,
    split: Split,
    item_bytes: int,
    width: int = 1,
) -> list[Footprint]:
    """One for each rank. `read_bytes` is for a step of `width` tokens, which choose their experts at random."""
    meter = _Meter(config, architecture, scheme, item_bytes, width)
    return [
        meter.footprint(part.shard, meter.vocabulary(part.shard) if part.is_last else (), part.layers) for part in split
    ]


def drafter_footprint(
    config: EngineConfig, target: Architecture, found: FoundDrafter, own: Shard, item_bytes: int
) -> Footprint:
    """What the drafter adds to its target. `read_bytes` is for one pass of it."""
    drafter = found.architecture
    meter = _Meter(config.replace(enable_lora=False), drafter.own, found.rounding or found.scheme, item_bytes)
    if drafter.has_vocabulary:
        return meter.footprint(own, meter.vocabulary(own))
    rows, hidden = own.aligned(target.vocab_size), drafter.own.hidden_size
    head = Slice(f"{HEAD}_copy.weight", (target.vocab_size, hidden), rows)
    copy = replace(meter, scheme=found.head_scheme).tensor_bytes([head])
    is_held = found.head_scheme or drafter.reads  # an assistant's head is its own
    footprint = meter.footprint(own, [*meter.block(drafter.extra), *map(_Held, copy if is_held else ())])
    return replace(
        footprint,
        read_bytes=footprint.read_bytes + (0 if is_held or drafter.has_head else sum(copy)),
        position_bytes=0 if drafter.method == "mtp" else footprint.position_bytes,  # which shares the target's table
    )


@dataclass(frozen=True)
class _Meter:
    config: EngineConfig
    architecture: Architecture
    scheme: Scheme | None
    item_bytes: int
    width: int = 1
    _measured: dict[object, list[_Held]] = field(default_factory=dict, init=False)

    def footprint(self, own: Shard, around_layers: Iterable[_Held], stage: range | None = None) -> Footprint:
        architecture = self.architecture
        layers = [each for index, each in enumerate(architecture.layers.items()) if stage is None or index in stage]
        held = [*around_layers, *self._layers(layers, own)]
        caches = [layer.mixer.cache(own) for _, layer in layers]
        cached = sum(2 * each.num_kv_heads * each.head_size for each in caches if isinstance(each, Pages))
        return Footprint(
            shard=own,
            weight_bytes=sum(each.num_bytes for each in held),
            rounding_bytes=sum(-size % _BLOCK_UNIT_BYTES for size, _ in held if size >= _OWN_BLOCK_BYTES),
            read_bytes=round(sum(each.num_bytes * each.read_share for each in held)),
            position_bytes=sum(4 * rope.size for rope in architecture.ropes),
            token_bytes=cached * (1 if self.config.kv_cache_dtype == "fp8" else self.item_bytes),
            slot_bytes=sum(each.num_bytes(self.item_bytes) for each in caches if isinstance(each, State)),
        )

    def _layers(self, layers: list[tuple[str, Layer]], own: Shard) -> Iterator[_Held]:
        """Layers that are alike are measured once. A checkpoint may quantize them by name."""
        by_name = self.scheme if self.architecture.quantization_config else None
        for name, layer in layers:
            if (held := self._measured.get(key := (own, layer, by_name and _rounded(by_name, name, layer)))) is None:
                held = self._measured[key] = [each for block in layer.tensors(name, own) for each in self.block(block)]
            yield from held

    def vocabulary(self, own: Shard) -> Iterator[_Held]:
        architecture, hidden, is_split = self.architecture, self.architecture.hidden_size, own.world_size > 1
        width = len(own.aligned(architecture.vocab_size))
        rows = width + is_split
        if self.scheme and self.scheme.rounds(HEAD) and not architecture.tied_embeddings:
            head = Slice(f"{HEAD}.weight", (architecture.vocab_size, hidden), own.aligned(architecture.vocab_size))
            yield from map(_Held, self.tensor_bytes([head]))
        else:
            yield self._plain(rows * hidden)  # the head
        yield self._plain(hidden)  # the final norm
        if not architecture.tied_embeddings:
            yield self._plain(rows * hidden, read_share=1 / rows)
        if is_split:
            yield _Held(8 * architecture.vocab_size, 0)  # each token's row
        yield self._adapters(hidden + width)
        yield self._adapters(rows + hidden)

    def block(self, tensors: Tensors) -> Iterator[_Held]:
        for matmul in tensors.matmuls:
            yield from map(_Held, self.tensor_bytes(matmul.slices))
            yield self._plain(matmul.height if matmul.has_bias else 0)
            yield self._adapters(len(matmul.outputs) * len(matmul.slices[0].spans[1]) + matmul.height)
        for plain in tensors.plain.values():
            yield _Held(plain.num_elements * (4 if plain.is_float32 else self.item_bytes))
        for stack in tensors.stacks:
            for slices, biases in zip(stack.matrices, stack.biases, strict=True):
                sizes = self.tensor_bytes([part.of_expert(stack.name, 0) for part in slices])
                sizes.append(sum(len(part.spans[0]) for part in biases) * self.item_bytes)
                share = 1 - (1 - stack.per_token / stack.num_experts) ** self.width
                yield from (_Held(stack.num_experts * size, share) for size in sizes)

    def tensor_bytes(self, slices: list[Slice]) -> list[int]:
        """Of each tensor that holds these slices, which stand one below the other."""
        heights: Counter[Scheme | None] = Counter()
        for part in slices:
            heights[self.scheme and self.scheme.of(part.module)] += len(part.spans[0])
        width, columns = slices[0].shape[1], slices[0].spans[1]
        packed = (quantized_bytes(scheme, height, width, columns) for scheme, height in heights.items() if scheme)
        return [heights[None] * len(columns) * self.item_bytes, *(size for sizes in packed for size in sizes)]

    def _adapters(self, length: int) -> _Held:
        """`length` is the inputs of each A and the outputs of each B together."""
        config = self.config
        slots = config.max_loras + 1 if config.enable_lora else 0  # one of zeros stands for the base model
        rank = padded_lora_rank(config.max_lora_rank)
        return self._plain(slots * rank * length, read_share=0)

    def _plain(self, elements: int, read_share: float = 1.0) -> _Held:
        return _Held(elements * self.item_bytes, read_share)


@lru_cache(maxsize=1024)
def _rounded(scheme: Scheme, name: str, layer: Layer) -> tuple[Scheme | None, ...]:
    """For each of the layer's matrices."""
    blocks = layer.tensors(name, WHOLE)
    slices = [part for block in blocks for matmul in block.matmuls for part in matmul.slices]
    for stack in (stack for block in blocks for stack in block.stacks):
        slices += [part.of_expert(stack.name, 0) for matrix in stack.matrices for part in matrix]
    return tuple(scheme.of(part.module) for part in slices)
