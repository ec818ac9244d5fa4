"""The set of backends that a model computes with, and the one place to import any operation's Protocol from.

No operation waits for the device or reads a device value on the host, so a graph can record any of them. One that
cannot be done rightly for its arguments raises `UnsupportedError`. Activations may be views: the last
dimension is contiguous, and the others have any stride.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, cast

from torch import Tensor

from xpuray_kernels.ops.activation import Activation
from xpuray_kernels.ops.attention import Attention, CacheShape, KVCache, RopeThenWrite, require_plain_attention
from xpuray_kernels.ops.backend import OPERATIONS, OPTIONAL_OPERATIONS, Backend, UnsupportedError
from xpuray_kernels.ops.batch import Batch, Prefixes
from xpuray_kernels.ops.delta import DeltaNet
from xpuray_kernels.ops.encoder import Encoder
from xpuray_kernels.ops.experts import Mixture
from xpuray_kernels.ops.linear import Linear
from xpuray_kernels.ops.lora import Lora
from xpuray_kernels.ops.norm import Norm
from xpuray_kernels.ops.quantized import QuantizedLinear
from xpuray_kernels.ops.rope import Rope
from xpuray_kernels.ops.sampling import Sampler, SamplingInputs

__all__ = [
    "OPERATIONS", "OPTIONAL_OPERATIONS", "Activation", "Attention", "Backend", "Batch", "CacheShape", "DeltaNet",
    "Encoder", "EveryOperation", "KVCache", "Kernels", "Linear", "Lora", "Mixture", "Norm", "Prefixes",
    "QuantizedLinear", "Rope", "RopeThenWrite", "Sampler", "SamplingInputs", "UnsupportedError",
    "require_plain_attention",
]  # fmt: skip


class EveryOperation(
    Norm, Activation, Rope, Attention, Linear, Sampler, Lora, QuantizedLinear, Mixture, DeltaNet, Encoder, Protocol
):
    """For a backend that has them all."""


@dataclass(frozen=True)
class Kernels:
    """The backend for each operation."""

    norm: Norm
    activation: Activation
    rope: Rope
    attention: Attention
    linear: Linear
    sample: Sampler
    lora: Lora
    quantized: QuantizedLinear
    experts: Mixture
    delta: DeltaNet
    encoder: Encoder

    @classmethod
    def of(cls, backends: Mapping[str, Backend]) -> "Kernels":
        return cls(**cast(Mapping[str, Any], backends))

    @classmethod
    def all_from(cls, *backends: Backend) -> "Kernels":
        """Each operation from the first backend that has it."""
        return cls.of({operation: backend for backend in reversed(backends) for operation in backend.operations})

    def names(self, operations: Iterable[str] = OPERATIONS) -> dict[str, str]:
        return {operation: getattr(self, operation).name for operation in operations}

    @cached_property
    def fuses_rope(self) -> bool:
        """Attention with no RoPE of its own may still fuse the reference's, or that of the backend it derives from."""
        rope: Backend = self.rope
        if "rope" in self.attention.operations:
            return rope is self.attention
        return rope.name == "reference" or type(rope) in type(self.attention).__mro__

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        if self.fuses_rope:
            self.attention.rope_and_write_cache(query, key, value, cos_sin, cache, batch)
        else:
            self.rope.rope(query, key, batch.positions, cos_sin)
            self.attention.write_cache(key, value, cache, batch.slots)
