"""Rotary position embeddings."""

from typing import ClassVar, Protocol

from torch import Tensor

from xpuray_kernels.ops.backend import Backend


class Rope(Backend, Protocol):
    operation: ClassVar[str] = "rope"

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        """Rotates [tokens, heads, head_size] in place, pairing element i with element i + head_size / 2.

        `cos_sin` is [positions, head_size] in float32: the cosines, then the sines. To rotate only the start of each
        head, pass views of that part and a table of its width.
        """
