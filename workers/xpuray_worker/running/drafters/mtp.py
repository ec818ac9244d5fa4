"""Qwen3.5's MTP head. From the target's output at one position and the token after it, it predicts the next token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpuray_worker.layers.attention import PagedAttention
from xpuray_worker.layers.linear import Linear
from xpuray_worker.layers.model import Model, load_layer
from xpuray_worker.layers.parts import Parts, RMSNorm
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.drafters.mtp import NORMS
from xpuray_worker.running.drafters.interface import Computed, Drafter, Drafting, Pick


class MTPDrafter(Drafter):
    """A pair is cached at the position of its hidden state, so a page's last entry depends on the token after the page.

    A prefix hit keeps that page all the same. Where the next token differs, one key of many is off, which can cost a
    draft and never changes a token.
    """

    def __init__(
        self,
        architecture: DrafterArchitecture,
        parts: Parts,
        target: Model,
        head: Callable[[Tensor], Tensor],
        pick: Pick,
        num_rows: int,
    ) -> None:
        [(name, layer)] = architecture.own.layers.items()
        self._layer = load_layer(parts, name, layer, target.rotation_tables)
        assert isinstance(self._layer.attention, PagedAttention)
        self._attention = self._layer.attention
        self._join = Linear.load(parts, *architecture.extra.matmuls)
        self._embedding_norm, self._hidden_norm, self._norm = (
            RMSNorm(parts, architecture.extra.plain[norm]) for norm in NORMS
        )
        self._embed, self._head, self._pick = target.embed, head, pick
        self._last_hidden = self._norm.weight.new_zeros(num_rows, architecture.own.hidden_size)
        self.taps = architecture.taps
        self.cache_shapes = [self._attention.cache_shape]

    def observe(self, step: Computed, caches: Sequence[Any]) -> None:
        """With one layer, keys and values follow from its input. So nothing after them is computed."""
        x = self._layer.attention_norm.forward(self._joined(step.next_token_ids, step.features))
        self._attention.write(x, step.batch, caches[0])
        step.keep_last(step.features, self._last_hidden)

    def draft(self, step: Drafting, count: int, caches: Sequence[Any]) -> None:
        layer, hidden, token_ids = self._layer, self._last_hidden[step.rows], step.token_ids(0)
        for offset in range(count):
            residual = self._joined(token_ids, hidden)
            update = self._attention.forward(layer.attention_norm.forward(residual), step.batch(offset - 1), caches[0])
            update = layer.mlp.forward(layer.mlp_norm.add_and_forward(update, residual), None)
            hidden = self._norm.add_and_forward(update, residual)
            token_ids = step.propose(offset + 1, self._pick(self._head(hidden), step.sampling(offset + 1)))

    def _joined(self, token_ids: Tensor, hidden: Tensor) -> Tensor:
        embedded = self._embedding_norm.forward(self._embed(token_ids))
        return self._join.forward(torch.cat((embedded, self._hidden_norm.forward(hidden)), dim=1), None)
