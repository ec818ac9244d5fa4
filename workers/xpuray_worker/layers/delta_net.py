"""Gated delta-net, the linear attention of Qwen3.5, for this rank's heads."""

from torch import Tensor

from xpuray_kernels.ops.delta import Accepted, DeltaShape, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch
from xpuray_worker.layers.linear import load_linears
from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.blocks import DeltaNet
from xpuray_worker.models.tensors import Tensors


class GatedDeltaNet:
    def __init__(self, parts: Parts, block: DeltaNet, tensors: Tensors) -> None:
        self.input, self.output = load_linears(parts, tensors)
        conv, log_rates, biases, norm = (
            parts.load(tensors.plain[name]) for name in ("conv", "log_rates", "biases", "norm")
        )
        self.cache_shape, eps = DeltaShape(*block.cache(parts.shard)), parts.architecture.norm_eps
        self._weights = DeltaWeights(self.cache_shape, conv[:, 0].T.contiguous(), log_rates.exp(), biases, norm, eps)
        self._delta_net = parts.kernels.delta.delta_net
        self._accept_tokens = parts.kernels.delta.accept_tokens

    def forward(self, x: Tensor, batch: Batch, states: States) -> Tensor:
        return self.output.forward(self.mix(self.input.forward(x, batch.routing), batch, states), batch.routing)

    def mix(self, projected: Tensor, batch: Batch, states: States) -> Tensor:
        """All that lies between the two projections."""
        if prefixes := batch.prefixes:
            self._delta_net(projected.index_select(0, prefixes.tokens), self._weights, states, prefixes.batch)
        return self._delta_net(projected, self._weights, states, batch)

    def accept_tokens(self, states: States, accepted: Accepted) -> None:
        self._accept_tokens(self._weights, states, accepted)
