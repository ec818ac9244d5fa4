"""RMS norms, alone and fused with their neighbours."""

from typing import ClassVar, Protocol

from torch import Tensor

from xpuray_kernels.ops.backend import Backend


class Norm(Backend, Protocol):
    operation: ClassVar[str] = "norm"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """A new tensor, normalised over the last dimension. `x` is [tokens, hidden] or [tokens, heads, head_size]."""

    def norm_query_and_key(
        self, query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """`rms_norm` of both, each [tokens, heads, head_size], for backends that can do them at once."""
        return self.rms_norm(query, query_weight, eps), self.rms_norm(key, key_weight, eps)

    def norm_query_key_and_value(
        self, query: Tensor, key: Tensor, value: Tensor, query_weight: Tensor, key_weight: Tensor,
        value_weight: Tensor, eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """Likewise of all three. `value` may be the same view as `key`."""
        queries, keys = self.norm_query_and_key(query, key, query_weight, key_weight, eps)
        return queries, keys, self.rms_norm(value, value_weight, eps)

    def sandwich_norm(
        self, x: Tensor, x_weight: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None
    ) -> Tensor:
        """`add_rms_norm` of the norm of `x`, as a new tensor. `scale` has one element, and multiplies the sum."""
        x = self.rms_norm(x, x_weight, eps)
        if scale is None:
            return self.add_rms_norm(x, residual, weight, eps)
        return self.rms_norm(residual.add_(x).mul_(scale), weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place and returns the norm of the sum. It may overwrite `x`."""
