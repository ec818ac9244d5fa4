"""The gated MLP, and a mixture of experts."""

import torch
from torch import Tensor

from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.lora import Routing
from xpuray_worker.layers.linear import load_linears
from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.blocks import MLP, Mixture, MixtureBesideMLP
from xpuray_worker.models.tensors import Tensors

_OUT_OF_REACH = -1e4  # a bias under which the router never chooses an expert


class GatedMLP:
    def __init__(self, parts: Parts, block: MLP, tensors: Tensors) -> None:
        self._gate_up, self._down = load_linears(parts, tensors)
        backend = parts.kernels.activation
        self._activate = backend.gated_silu if block.activation == "silu" else backend.gated_gelu

    def forward(self, x: Tensor, routing: Routing | None) -> Tensor:
        return self._down.forward(self._activate(self._gate_up.forward(x, routing)), routing)

    def share(self, x: Tensor, routing: Routing | None) -> Tensor:
        """This rank's term of the sum."""
        return self._down.share(self._activate(self._gate_up.forward(x, routing)), routing)


class MixtureOfExperts:
    """Each rank holds some columns of every expert, so it needs one sum, as an MLP does."""

    def __init__(self, parts: Parts, mixture: Mixture, tensors: Tensors) -> None:
        self._shared = GatedMLP(parts, mixture.shared, tensors) if mixture.shared else None
        router, bias, scales = (tensors.plain.get(name) for name in ("router", "router_bias", "expert_scales"))
        assert router and bias
        weight = parts.load(router)
        # It is not packed, so that the bias can be changed.
        self._router = weight, parts.load(bias) if bias.slices else weight.new_zeros(len(weight))
        self._unpinned: Tensor | None = None  # the bias, while it is changed
        kernels, matrices = parts.kernels, parts.weights.load_experts(*tensors.stacks)
        experts = Experts(
            *matrices,
            mixture.per_token,
            mixture.normalizes,
            mixture.activation,
            *parts.weights.load_expert_biases(*tensors.stacks),
            parts.load(scales) if scales else None,
            mixture.limit,
        )
        self._experts = kernels.experts.pack_experts(experts)
        self._count = mixture.count
        self._per_token = mixture.per_token
        self._kernels = kernels
        self._collective = parts.collective

    def pin_routes(self, is_pinned: bool) -> None:
        bias = self._router[1]
        if self._unpinned is not None:
            bias.copy_(self._unpinned)
        self._unpinned = bias.clone() if is_pinned else None
        if is_pinned:
            bias[: self._count - self._per_token] = _OUT_OF_REACH

    def forward(self, x: Tensor, routing: Routing | None) -> Tensor:
        return self._collective.all_reduce(self.share(x, routing))

    def share(self, x: Tensor, routing: Routing | None) -> Tensor:
        """This rank's term of the sum."""
        logits = self._kernels.linear.linear(x, self._router)
        mixed = self._kernels.experts.mix_experts(x, logits[:, : self._count], self._experts)
        if self._shared is not None:
            mixed.addcmul_(self._shared.share(x, routing), logits[:, self._count, None].sigmoid())
        return mixed


class ExpertsBesideMLP(MixtureOfExperts):
    """It takes the residual normalised with no weight, and gives the outputs of the MLP and the experts side by side.

    Each of those has a norm of its own, which must wait for the sum over ranks. So one exchange sums both.
    """

    def __init__(self, parts: Parts, mixture: MixtureBesideMLP, tensors: Tensors) -> None:
        super().__init__(parts, mixture, tensors)
        plain = tensors.plain
        before = [parts.load_norm(plain[name]) for name in ("before_router", "before_mlp", "before_experts")]
        before[0] *= mixture.hidden_size**-0.5
        self._before = torch.stack(before)[:, None]  # [3, 1, hidden]
        self._after = [parts.load_norm(plain[name]) for name in ("after_mlp", "after_experts")]
        self._eps = parts.architecture.norm_eps

    def share(self, x: Tensor, routing: Routing | None) -> Tensor:
        assert self._shared is not None
        for_router, for_mlp, for_experts = x * self._before
        logits = self._kernels.linear.linear(for_router, self._router)
        mixed = self._kernels.experts.mix_experts(for_experts, logits[:, : self._count], self._experts)
        return torch.cat((self._shared.share(for_mlp, routing), mixed), dim=1)

    def merge(self, outputs: Tensor) -> Tensor:
        (dense, mixed), norm = outputs.chunk(2, dim=1), self._kernels.norm
        total = norm.rms_norm(mixed, self._after[1], self._eps)
        norm.sandwich_norm(dense, self._after[0], total, self._after[0], self._eps)  # only for its sum, in one launch
        return total


def load_feed_forward(parts: Parts, block: MLP | Mixture, tensors: Tensors) -> GatedMLP | MixtureOfExperts:
    if isinstance(block, MLP):
        return GatedMLP(parts, block, tensors)
    if isinstance(block, MixtureBesideMLP):
        return ExpertsBesideMLP(parts, block, tensors)
    return MixtureOfExperts(parts, block, tensors)
