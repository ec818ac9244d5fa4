"""What the cases of every operation are made from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVarTuple

import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.records import AttentionShapes, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import Backend, Batch, Kernels

EPS = 1e-5
_Arguments = TypeVarTuple("_Arguments")


@dataclass(frozen=True)
class Case:
    name: str
    call: Callable[[], tuple[Tensor, ...]]  # the first call's results are compared, and later calls are timed
    is_timed: bool = True


class Cases:
    """A backend, and inputs for it. At any `dtype` they are the same: random ones that the model's can hold."""

    def __init__(self, backend: Backend, shapes: Shapes, device: torch.device, dtype: torch.dtype) -> None:
        self.kernels = Kernels.all_from(backend, ReferenceBackend(device))
        self.shapes = shapes
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator(device).manual_seed(0)
        self.prompt, self.context = (64, 200) if device.type == "cpu" else (1024, 2500)
        self.row_counts = {"one": 1, "batch": 16, "prompt": self.prompt}

    def random(self, *size: int) -> Tensor:
        values = torch.randn(size, generator=self.generator, device=self.device)
        return values.to(getattr(torch, self.shapes.dtype)).to(self.dtype)

    def qkv(self, kind: AttentionShapes, rows: int) -> tuple[Tensor, ...]:
        """Views of one tensor, as the fused projection gives them."""
        heads = kind.num_heads, kind.num_kv_heads, kind.num_kv_heads
        return self.random(rows, sum(heads), kind.head_size).split_with_sizes(heads, 1)

    def rotations(self, size: int, *, are_exact: bool = False) -> Tensor:
        angles = 6 * torch.rand(self.context, size // 2, generator=self.generator, device=self.device)
        if are_exact:
            right_angles = angles.floor() * (torch.pi / 2)
            return torch.cat((right_angles.cos(), right_angles.sin()), dim=1).round()
        return torch.cat((angles.cos(), angles.sin()), dim=1)

    def batch(self, step: list[tuple[int, int]], positions: Tensor, slots: Tensor, tables: Tensor) -> Batch:
        counts, lengths = [count for count, _ in step], [length for _, length in step]
        starts = torch.tensor([0, *counts]).cumsum(0).to(self.device, torch.int32)
        context_lens = torch.tensor(lengths, dtype=torch.int32, device=self.device)
        return Batch(positions, slots, tables, starts, context_lens, counts.count(1), counts, lengths)


def one_result(function: Callable[[*_Arguments], Tensor], *arguments: *_Arguments) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: (function(*arguments),)
