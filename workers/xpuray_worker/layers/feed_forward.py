"""The gated MLP, and a mixture of experts."""

from torch import Tensor

from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.lora import Routing
from xpuray_worker.layers.linear import load_linears
from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.blocks import MLP, Mixture
from xpuray_worker.models.tensors import Tensors

_OUT_OF_REACH = -1e4  # a bias under which the router never chooses an expert


class GatedMLP:
    def __init__(self, parts: Parts, block: MLP, tensors: Tensors) -> None:
        self._gate_up, self._down = load_linears(parts, tensors)
        self._activate = {"silu": parts.kernels.activation.gated_silu}[block.activation]

    def forward(self, x: Tensor, routing: Routing | None) -> Tensor:
        return self._down.forward(self._activate(self._gate_up.forward(x, routing)), routing)

    def share(self, x: Tensor, routing: Routing | None) -> Tensor:
        """This rank's term of the sum."""
        return self._down.share(self._activate(self._gate_up.forward(x, routing)), routing)


class MixtureOfExperts:
    """Each rank holds some columns of every expert, so it needs one sum, as an MLP does."""

    def __init__(self, parts: Parts, mixture: Mixture, tensors: Tensors) -> None:
        self._shared = GatedMLP(parts, mixture.shared, tensors) if mixture.shared else None
        router = parts.load(tensors.plain["router"])
        self._router = router, router.new_zeros(len(router))  # not packed, so that the bias can be changed
        kernels, matrices = parts.kernels, parts.weights.load_experts(*tensors.stacks)
        self._experts = kernels.experts.pack_experts(Experts(*matrices, mixture.per_token, mixture.normalizes))
        self._count = mixture.count
        self._per_token = mixture.per_token
        self._kernels = kernels
        self._collective = parts.collective

    def pin_routes(self, is_pinned: bool) -> None:
        self._router[1][: self._count - self._per_token] = _OUT_OF_REACH if is_pinned else 0

    def forward(self, x: Tensor, routing: Routing | None) -> Tensor:
        return self._collective.all_reduce(self.share(x, routing))

    def share(self, x: Tensor, routing: Routing | None) -> Tensor:
        """This rank's term of the sum."""
        logits = self._kernels.linear.linear(x, self._router)
        mixed = self._kernels.experts.mix_experts(x, logits[:, : self._count], self._experts)
        if self._shared is not None:
            mixed.addcmul_(self._shared.share(x, routing), logits[:, self._count, None].sigmoid())
        return mixed
