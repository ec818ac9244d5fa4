"""The gated activations, and the soft cap of logits."""

from typing import ClassVar, Protocol

from torch import Tensor

from xpuray_kernels.ops.backend import Backend, UnsupportedError


class Activation(Backend, Protocol):
    operation: ClassVar[str] = "activation"

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, where `gate_up` is [tokens, 2 * width] with the gate first."""

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        """The same with GELU, in its approximation by tanh."""
        raise UnsupportedError("it has no kernel for GELU")

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap) of [rows, vocabulary]. It may overwrite `logits`."""
        return logits.div_(cap).tanh_().mul_(cap)
