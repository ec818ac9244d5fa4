"""Gemma's norms after each block. They need the sum over ranks, so they run inside the next block's norm."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from xpuray_worker.layers.parts import Parts, RMSNorm
from xpuray_worker.models.tensors import Plain


class Ending(NamedTuple):
    """How a block's output joins the residual."""

    weight: Tensor  # of its norm
    scale: Tensor | None = None  # of the residual afterwards
    merge: Callable[[Tensor], Tensor] | None = None  # for a block that gives two outputs, side by side

    def join(self, parts: Parts, x: Tensor, residual: Tensor) -> Tensor:
        """The new residual, where no norm follows: at the end of a pipeline's stage."""
        x = parts.kernels.norm.rms_norm(self.merge(x) if self.merge else x, self.weight, parts.architecture.norm_eps)
        return residual + x if self.scale is None else (residual + x).mul_(self.scale)


class SandwichNorm(RMSNorm):
    def __init__(self, parts: Parts, weight: Plain, ending: Ending) -> None:
        super().__init__(parts, weight)
        self._ending = ending

    def add_and_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        weight, scale, merge = self._ending
        return self._backend.sandwich_norm(merge(x) if merge else x, weight, residual, self.weight, self._eps, scale)


def norm_after(ending: Ending | None, parts: Parts, weight: Plain) -> RMSNorm:
    """The norm that follows a block with this ending."""
    return RMSNorm(parts, weight) if ending is None else SandwichNorm(parts, weight, ending)
