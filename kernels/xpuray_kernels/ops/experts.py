"""A mixture of experts as the kernels see it."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from torch import Tensor

from xpuray_kernels.ops.backend import Backend
from xpuray_kernels.ops.quantized import Matrix

ActivationName = Literal["silu", "gelu_tanh", "clamped_swiglu"]

SWIGLU_ALPHA = 1.702


@dataclass(frozen=True)
class Experts:
    """One rank's columns of every expert. An expert is down(activation(gate(x)) * up(x)).

    gpt-oss's `clamped_swiglu` keeps the gate below `limit` and up within -limit and limit, and is then
    gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1).

    A token takes the `per_token` experts with the highest softmax of the router's logits, the lowest index among
    equals. Their outputs are weighted by those probabilities, which `normalizes` first scales to a sum of 1, and then
    by `expert_scales`. An output includes `down_bias`, so where ranks add up their results, only one may have it.

    Biases and scales are contiguous, and of any float type.
    """

    gate_up: Matrix  # [experts, 2 * width, hidden], the gate first
    down: Matrix  # [experts, hidden, width]
    per_token: int
    normalizes: bool
    activation: ActivationName = "silu"
    gate_up_bias: Tensor | None = None  # [experts, 2 * width], the gate first
    down_bias: Tensor | None = None  # [experts, hidden]
    expert_scales: Tensor | None = None  # [experts]
    limit: float = 7.0


class Mixture(Backend, Protocol):
    operation: ClassVar[str] = "experts"

    def pack_experts(self, mixture: Experts) -> Any:
        """Whatever `mix_experts` wants. It takes no more memory than `mixture`, which it may overwrite."""
        return mixture

    def mix_experts(self, x: Tensor, router_logits: Tensor, packed: Any, /) -> Tensor:
        """A contiguous [tokens, hidden]. A token whose logits are not finite may get any result, and harms no other."""
