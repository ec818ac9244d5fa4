"""What the layers of a BERT-style encoder are given: whole inputs laid end to end, with no padding and no cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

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
