"""What every layer is built from, and the norm that all of them use."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from xpuray_kernels.ops.interface import Kernels
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.loading.lora.bank import AdapterBank
from xpuray_worker.loading.weights import Weights
from xpuray_worker.models import Architecture
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.tensors import Plain


@dataclass(frozen=True)
class Parts:
    architecture: Architecture
    shard: Shard
    weights: Weights
    kernels: Kernels
    collective: Collective
    cache_dtype: torch.dtype
    adapters: AdapterBank | None = None
    scheme: Scheme | None = None  # what the kernels were chosen for
    fallbacks: list[str] = field(default_factory=list)  # a sentence for each thing that was built in a lesser way

    def load(self, plain: Plain) -> Tensor:
        dtype = torch.float32 if plain.is_float32 else None
        return self.weights.load(*plain.slices, zero_rows=plain.zero_rows, dtype=dtype)

    def load_norm(self, weight: Plain) -> Tensor:
        """Ones, for a norm that has no weight."""
        if not weight.slices:
            return torch.ones(weight.zero_rows, dtype=self.weights.dtype, device=self.weights.device)
        stored = self.weights.load(*weight.slices, dtype=torch.float32)
        return (stored + self.architecture.norm_offset).to(self.weights.dtype)


class RMSNorm:
    def __init__(self, parts: Parts, weight: Plain) -> None:
        self.weight = parts.load_norm(weight)
        self._eps = parts.architecture.norm_eps
        self._backend = parts.kernels.norm

    def forward(self, x: Tensor) -> Tensor:
        return self._backend.rms_norm(x, self.weight, self._eps)

    def add_and_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        """Adds `x` to `residual` in place, and normalises the sum."""
        return self._backend.add_rms_norm(x, residual, self.weight, self._eps)
