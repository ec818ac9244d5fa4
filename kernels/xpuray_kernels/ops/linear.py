"""Products with a matrix that is not quantized."""

from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from xpuray_kernels.ops.backend import Backend


class Linear(Backend, Protocol):
    operation: ClassVar[str] = "linear"

    def pack_weight(self, weight: Tensor, bias: Tensor | None) -> Any:
        """Whatever `linear` wants in place of a weight of [outputs, inputs] and its bias. It also takes the pair."""
        return weight, bias

    def linear(self, x: Tensor, packed: Any) -> Tensor:
        return torch.nn.functional.linear(x, *packed)
