"""The embedding and the output head, each split over ranks by token."""

import torch
from torch import Tensor

from xpuray_kernels.ops.lora import Routing
from xpuray_kernels.ops.quantized import Matrix
from xpuray_worker.layers.linear import Linear
from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.tensors import EMBEDDING, HEAD, Slice


class Vocabulary:
    """In a group, each rank has one more row, of zeros: the embedding of every token held elsewhere."""

    def __init__(self, parts: Parts) -> None:
        architecture, weights, world_size = parts.architecture, parts.weights, parts.shard.world_size
        span = parts.shard.aligned(architecture.vocab_size)

        def rows_of(name: str) -> Slice:
            return Slice(f"{name}.weight", (architecture.vocab_size, architecture.hidden_size), span)

        def load(name: str) -> Tensor:
            return weights.load(rows_of(name), zero_rows=int(world_size > 1))

        tied, head_stored = architecture.tied_embeddings, weights.stores(f"{HEAD}.weight")
        if architecture.pooler and weights.stores(f"{EMBEDDING}.weight"):
            head_stored = False  # it has no use for one
        self.head_rows = rows_of(EMBEDDING if tied and not head_stored else HEAD)
        packs_head = not tied and parts.scheme is not None and parts.scheme.rounds(HEAD)
        if tied and head_stored and not weights.stores(f"{EMBEDDING}.weight"):
            self._table = head = load(HEAD)
        else:
            self._table = load(EMBEDDING)
            head = self._table if packs_head or (tied and not head_stored) else load(HEAD)
            # Some tied checkpoints store the matrix twice. Where the two differ, a fine-tune has untied them.
            if tied and head_stored and torch.equal(head, self._table):
                head = self._table
        hidden = range(architecture.hidden_size)
        pieces: list[Matrix] = weights.load_matrix(self.head_rows) if packs_head else [head[: len(span)]]
        self._head = Linear(parts, pieces, None, hidden, {HEAD: [span]})
        bank, padding = parts.adapters, (len(self._table) - len(span), 0)
        self._adapters = bank.allocate(span, {EMBEDDING: [hidden]}, padding) if bank else None
        scale = architecture.embedding_scale  # it is rounded to the model's dtype, as it was in training
        self._scale = None if scale == 1 else float(torch.tensor(scale, dtype=weights.dtype, device="cpu"))
        self._cap = architecture.logit_cap
        self._activation = parts.kernels.activation
        self._lora = parts.kernels.lora
        self._collective = parts.collective
        self._row_of_token: Tensor | None = None
        if world_size > 1:
            row_of_token = torch.full((architecture.vocab_size,), len(span))
            row_of_token[span.start : span.stop] = torch.arange(len(span))
            self._row_of_token = row_of_token.to(weights.device)

    def embed(self, token_ids: Tensor, routing: Routing | None) -> Tensor:
        rows = token_ids if self._row_of_token is None else self._row_of_token.index_select(0, token_ids)
        embedded = self._table.index_select(0, rows)
        if routing is not None and self._adapters is not None:
            low = self._adapters.a[routing.slots, :, rows].contiguous()  # A times a one-hot vector
            self._lora.lora_expand(low[None], self._adapters, routing, embedded)
        if self._scale is not None:
            embedded *= self._scale
        return embedded if self._row_of_token is None else self._collective.all_reduce(embedded)

    def logits(self, hidden: Tensor, routing: Routing | None) -> Tensor:
        logits = self._head.forward(hidden, routing)
        return logits if self._cap is None else self._activation.soft_cap(logits, self._cap)
