"""A small model that drafts by decoding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.interface import Batch
from xpuray_worker.layers.model import Model
from xpuray_worker.running.drafters.interface import Computed, Drafter, Drafting, Pick


class DraftModel(Drafter):
    taps = ()

    def __init__(self, model: Model, vocab_size: int, pick: Pick) -> None:
        self._model = model
        self._last_id = vocab_size - 1  # the target may have more
        self._pick = pick
        self.cache_shapes = model.cache_shapes
        self._has_states = any(isinstance(shape, DeltaShape) for shape in model.cache_shapes)

    def observe(self, step: Computed, caches: Sequence[Any]) -> None:
        self._forward(step.token_ids, step.batch, caches)
        if step.accepted is not None:
            self._model.accept_tokens(caches, step.accepted)

    def draft(self, step: Drafting, count: int, caches: Sequence[Any]) -> None:
        token_ids = [step.token_ids(0)]
        for offset in range(count):
            if self._has_states:  # which must stay as they are, so each pass starts over
                batch = replace(step.batch(0, offset + 1), is_tentative=True)
                hidden = self._forward(torch.stack(token_ids, dim=1).flatten(), batch, caches)[offset :: offset + 1]
            else:
                hidden = self._forward(token_ids[-1], step.batch(offset), caches)
            logits = self._model.logits(hidden.contiguous())
            token_ids.append(step.propose(offset + 1, self._pick(logits, step.sampling(offset + 1))))

    def _forward(self, token_ids: Tensor, batch: Batch, caches: Sequence[Any]) -> Tensor:
        return self._model.forward(token_ids.clamp(max=self._last_id), batch, caches, None)
