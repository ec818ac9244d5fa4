"""EAGLE-3. From the target's features at one position and the token after it, it predicts the next token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xpuray_worker.layers.attention import PagedAttention
from xpuray_worker.layers.linear import Linear
from xpuray_worker.layers.model import load_layer
from xpuray_worker.layers.parts import Parts, RMSNorm
from xpuray_worker.models.drafters.eagle3 import Eagle3Architecture
from xpuray_worker.models.rope import Rope
from xpuray_worker.running.drafters.interface import Computed, Drafter, Drafting, Pick


class Eagle3Drafter(Drafter):
    """It caches its pairs as `MTPDrafter` does, with the same effect on a prefix hit."""

    def __init__(
        self,
        architecture: Eagle3Architecture,
        parts: Parts,
        tables: Mapping[Rope, Tensor],
        embed: Callable[[Tensor], Tensor],
        head: Callable[[Tensor], Tensor],
        pick: Pick,
        num_rows: int,
    ) -> None:
        [(name, layer)], plain = architecture.own.layers.items(), architecture.extra.plain
        self._architecture = architecture
        self._layer = load_layer(parts, name, layer, tables)
        assert isinstance(self._layer.attention, PagedAttention)
        self._attention = self._layer.attention
        self._feature_norms = [RMSNorm(parts, plain[norm]) for norm in architecture.feature_norms]
        self._join = Linear.load(parts, architecture.matmul("fc"))
        self._hidden_norm, self._norm = RMSNorm(parts, plain[f"{name}.hidden_norm"]), RMSNorm(parts, plain["norm"])
        self._embed, self._head, self._pick = embed, head, pick
        self._last_hidden = self._norm.weight.new_zeros(num_rows, architecture.own.hidden_size)
        self.taps = architecture.taps
        self.cache_shapes = [self._attention.cache_shape]

    def observe(self, step: Computed, caches: Sequence[Any]) -> None:
        features = step.features
        if norms := self._feature_norms:
            pairs = zip(norms, features.chunk(len(norms), dim=1), strict=True)
            features = torch.cat([norm.forward(part) for norm, part in pairs], dim=1)
        hidden = self._join.forward(features, None)
        self._attention.write(self._pair(step.next_token_ids, self._hidden_norm.forward(hidden)), step.batch, caches[0])
        step.keep_last(hidden, self._last_hidden)

    def draft(self, step: Drafting, count: int, caches: Sequence[Any]) -> None:
        layer, hidden, token_ids = self._layer, self._last_hidden[step.rows], step.token_ids(0)
        for offset in range(count):
            normed = self._hidden_norm.forward(hidden)
            update = self._attention.forward(self._pair(token_ids, normed), step.batch(offset - 1), caches[0])
            residual = normed if self._architecture.norm_before_residual else hidden
            update = layer.mlp.forward(layer.mlp_norm.add_and_forward(update, residual), None)
            output = self._norm.add_and_forward(update, residual)
            hidden = output if self._architecture.norm_output else residual
            token_ids = step.propose(offset + 1, self._pick(self._head(output), step.sampling(offset + 1)))

    def _pair(self, token_ids: Tensor, normed: Tensor) -> Tensor:
        return torch.cat((self._layer.attention_norm.forward(self._embed(token_ids)), normed), dim=1)
