"""A whole model: its layers, and what stands around them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, get_args

from xpuray_worker.config import ConfigError
from xpuray_worker.models.blocks import Attention, Block, Layer
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.models.rope import Rope
from xpuray_worker.models.sharding import WHOLE, Shard
from xpuray_worker.models.tensors import EMBEDDING, HEAD, Tensors

Kind = TypeVar("Kind", bound=Block)
Targets = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # that of the text-only form
    layers: Mapping[str, Layer] = field(hash=False)  # in order, by their names in a checkpoint
    hidden_size: int
    vocab_size: int
    max_context: int
    checkpoint_dtype: str | None
    norm_eps: float
    norm_offset: float  # added to the weight of every norm but the delta net's own
    tied_embeddings: bool
    quantization_config: Mapping[str, Any] | None = field(hash=False)  # as it stands in config.json
    num_mtp_layers: int = 0  # of the head for multi-token prediction that the config declares
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    overflows_float16: bool = False
    pooler: Pooler | None = None  # with one, it has no head and generates nothing

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def blocks(self) -> Counter[Block]:
        """Each distinct block, kind by kind, and how many layers have it."""
        blocks: list[Block] = [each for layer in self.layers.values() for each in (layer.mixer, layer.feed_forward)]
        return Counter(block for kind in get_args(Block) for block in blocks if isinstance(block, kind))

    def blocks_of(self, kind: type[Kind]) -> list[Kind]:
        return [block for block in self.blocks if isinstance(block, kind)]

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(block.rope for block in self.blocks_of(Attention)))

    @property
    def sees_whole_images(self) -> bool:
        return any(block.sees_whole_images for block in self.blocks_of(Attention))

    @property
    def operations(self) -> Counter[str]:
        """How many layers run each of the blocks' own kernels."""
        return Counter(operation for block in self.blocks.elements() for operation in block.operations)

    def tensors(self, shard: Shard = WHOLE) -> list[Tensors]:
        """Of all layers."""
        return [each for name, layer in self.layers.items() for each in layer.tensors(name, shard)]

    def lora_targets(self) -> Targets:
        """The inputs and outputs of each module that an adapter may change. The embedding's inputs are the tokens."""
        slices = (part for each in self.tensors() for matmul in each.matmuls for part in matmul.slices)
        inner = {part.module: part.shape[::-1] for part in slices}
        return {EMBEDDING: (self.vocab_size, self.hidden_size), **inner, HEAD: (self.hidden_size, self.vocab_size)}

    def shard(self, rank: int, world_size: int) -> Shard:
        """Refuses a group in which some rank would hold nothing of some part."""
        sizes = [(size, what) for block in self.blocks for what, size in block.sizes().items()]
        limit, what = min([(self.vocab_size, "tokens"), *sizes])
        if world_size > limit:
            raise ConfigError(
                f"This model has {limit} {what}, too few for {world_size} ranks. "
                f"Lower --tensor-parallel-size to {limit} or less."
            )
        if not 0 <= rank < world_size:
            raise ValueError(f"there is no rank {rank} in a group of {world_size}")
        return Shard(rank, world_size)
