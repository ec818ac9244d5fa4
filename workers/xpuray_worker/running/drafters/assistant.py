"""Gemma 4's assistant. It caches nothing, so it needs no pass over a prompt, and a prefix hit serves it too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpuray_kernels.ops.interface import Batch
from xpuray_worker.layers.attention import PagedAttention
from xpuray_worker.layers.linear import Linear
from xpuray_worker.layers.model import LoadedLayer, Model, load_layer
from xpuray_worker.layers.parts import Parts, RMSNorm
from xpuray_worker.layers.sandwich import norm_after
from xpuray_worker.models.blocks import Attention
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.drafters.assistant import INWARD, OUTWARD
from xpuray_worker.running.drafters.interface import Computed, Drafter, Drafting, Pick


class _Reader:
    """One layer's attention, over the pages of one of the target's layers."""

    def __init__(
        self, own: LoadedLayer, block: Attention, norm: RMSNorm, target: Model, layer: int, num_rows: int
    ) -> None:
        self._index = layer - target.parts.architecture.num_layers  # from the end, as a stage lacks earlier layers
        read = target.layers[self._index].attention
        assert isinstance(own.attention, PagedAttention) and isinstance(read, PagedAttention)
        self._input, self._output, self._attend = own.attention.input, own.attention.output, read.attend
        self._norm, self._rope, self._cos_sin = norm, target.parts.kernels.rope.rope, target.rotation_tables[block.rope]
        self._no_keys = norm.weight.new_zeros(num_rows, 1, block.head_size)  # the kernels rotate a key too

    def forward(self, x: Tensor, step: Drafting, batch: Batch) -> Tensor:
        query = self._norm.forward(self._input.forward(x, None).view(len(x), -1, self._no_keys.shape[2]))
        self._rope(query, self._no_keys[: len(x)], step.starts, self._cos_sin)
        return self._output.forward(self._attend(query, batch, step.target_caches[self._index]).flatten(1), None)


class Assistant(Drafter):
    """Every draft is made at the position of the last known token, and sees the tokens before that."""

    def __init__(
        self,
        architecture: DrafterArchitecture,
        parts: Parts,
        target: Model,
        head: Callable[[Tensor], Tensor],
        pick: Pick,
        num_rows: int,
    ) -> None:
        self._layers: list[tuple[LoadedLayer, _Reader]] = []
        norms, ending = architecture.extra.plain, None
        for (name, layer), read in zip(architecture.own.layers.items(), architecture.reads, strict=True):
            assert isinstance(layer.mixer, Attention)
            own = load_layer(parts, name, layer, target.rotation_tables, ending)
            self._layers.append((own, _Reader(own, layer.mixer, RMSNorm(parts, norms[name]), target, read, num_rows)))
            ending = own.ending
        self._norm = norm_after(ending, parts, norms["norm"])
        self._inward, self._outward = (Linear.load(parts, architecture.matmul(name)) for name in (INWARD, OUTWARD))
        self._embed, self._head, self._pick = target.embed, head, pick
        self._last_hidden = self._norm.weight.new_zeros(num_rows, target.hidden_size)
        self.taps = architecture.taps
        self.cache_shapes = ()

    def observe(self, step: Computed, caches: Sequence[Any]) -> None:
        step.keep_last(step.features, self._last_hidden)

    def draft(self, step: Drafting, count: int, caches: Sequence[Any]) -> None:
        batch, hidden, token_ids = step.batch(-1), self._last_hidden[step.rows], step.token_ids(0)
        for offset in range(1, count + 1):
            joined = torch.cat((self._embed(token_ids), hidden), dim=1)
            output = self._forward(self._inward.forward(joined, None), step, batch)
            token_ids = step.propose(offset, self._pick(self._head(output), step.sampling(offset)))
            if offset < count:
                hidden = self._outward.forward(output, None)

    def _forward(self, residual: Tensor, step: Drafting, batch: Batch) -> Tensor:
        update: Tensor | None = None
        for layer, attention in self._layers:
            norm = layer.attention_norm
            x = norm.forward(residual) if update is None else norm.add_and_forward(update, residual)
            update = attention.forward(x, step, batch)
            update = layer.mlp.forward(layer.mlp_norm.add_and_forward(update, residual), None)
        assert update is not None
        return self._norm.add_and_forward(update, residual)
