"""What the layers of a BERT-style encoder are given: whole inputs laid end to end, with no padding and no cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from xpuray_kernels.ops.backend import Backend

Gelu = Literal["gelu", "gelu_tanh"]  # exact, and approximated by tanh


@dataclass(frozen=True)
class Spans:
    """Which of a step's tokens belong to which input. On a CPU, neighbours of equal length attend in one call."""

    starts: Tensor  # [inputs + 1] int32
    lengths: tuple[int, ...]  # each at least 1
    scratch: dict[Any, Any] = field(default_factory=dict)  # what a backend works out once for all layers

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Spans":
        return cls(to_device([0, *accumulate(lengths)], device), tuple(lengths))


def to_device(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """As int32. From pinned memory, the copy does not wait for the step before."""
    host = torch.tensor(numbers, dtype=torch.int32)
    return (host.pin_memory() if device.type in ("cuda", "xpu") else host).to(device, non_blocking=True)


class Encoder(Backend, Protocol):
    """All that the layers of a BERT-style encoder compute. No graph records it."""

    operation: ClassVar[str] = "encoder"

    def pack_projection(self, weight: Tensor, bias: Tensor | None) -> Any:
        """Whatever `project` wants in place of a weight of [outputs, inputs] and its bias."""
        return weight, bias

    def project(self, x: Tensor, packed: Any, activation: Gelu | None = None) -> Tensor:
        """A new, contiguous [tokens, outputs]: the linear layer, and then the activation."""

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """LayerNorm of the sum, as [tokens, hidden]. It may overwrite `x`, and leaves `residual` as it was."""

    def attend_both_ways(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
        """Each token sees all of its own input. All are [tokens, heads, head_size], and the result is contiguous.

        What one input holds, NaN included, has no effect on another.
        """
