"""An encoder's layers, over whole inputs laid end to end."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.ops.encoder import Spans
from xpuray_kernels.ops.interface import Kernels
from xpuray_worker.loading.weights import Weights
from xpuray_worker.loading.weights.interface import split_rows
from xpuray_worker.models.encoder import Affine, Encoder, EncoderLayer
from xpuray_worker.models.pooling import Method


class EncoderBatch(NamedTuple):
    rows: Tensor  # [3, tokens] int32: in the tables of tokens, positions and token types
    spans: Spans


class EncoderModel:
    def __init__(
        self,
        encoder: Encoder,
        weights: Weights,
        kernels: Kernels,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.encoder = encoder
        self._kernels = kernels.encoder
        # In pieces: a multilingual table takes 1 GB in float32, and is converted on the device.
        self._tables = [weights.load(*split_rows(table)) for table in encoder.embeddings]
        self._norm = _load(weights, encoder.embedding_norm)
        self._layers: list[_Layer] = []
        for layer in encoder.layers:
            on_progress(len(self._layers), encoder.num_layers)
            self._layers.append(_Layer(encoder, layer, weights, kernels))

    def forward(self, batch: EncoderBatch, on_layer: Callable[[], None] = lambda: None) -> Tensor:
        """[tokens, hidden]"""
        words, positions, types = map(functional.embedding, batch.rows, self._tables)
        x = self._kernels.add_layer_norm(words.add_(types), positions, *self._norm, self.encoder.norm_eps)
        for layer in self._layers:
            x = layer.forward(x, batch.spans)
            on_layer()
        return x


class _Layer:
    def __init__(self, encoder: Encoder, layer: EncoderLayer, weights: Weights, kernels: Kernels) -> None:
        self._encoder = encoder
        self._kernels = kernels.encoder
        self._query_key_value, self._attention_output, self._up, self._down = (
            kernels.encoder.pack_projection(*_load(weights, affine))
            for affine in (layer.query_key_value, layer.attention_output, layer.up, layer.down)
        )
        self._attention_norm = _load(weights, layer.attention_norm)
        self._output_norm = _load(weights, layer.output_norm)

    def forward(self, x: Tensor, spans: Spans) -> Tensor:
        encoder, kernels, eps = self._encoder, self._kernels, self._encoder.norm_eps
        query, key, value = kernels.project(x, self._query_key_value).view(len(x), 3, encoder.num_heads, -1).unbind(1)
        attended = kernels.attend_both_ways(query, key, value, spans, encoder.head_size**-0.5).flatten(1)
        x = kernels.add_layer_norm(kernels.project(attended, self._attention_output), x, *self._attention_norm, eps)
        inner = kernels.project(x, self._up, encoder.activation)
        return kernels.add_layer_norm(kernels.project(inner, self._down), x, *self._output_norm, eps)


class Classifier:
    def __init__(self, encoder: Encoder, weights: Weights) -> None:
        self._dense, self._output = (_load(weights, affine, torch.float32) for affine in encoder.classifier)

    def logits(self, first_tokens: Tensor) -> Tensor:
        return functional.linear(functional.linear(first_tokens, *self._dense).tanh_(), *self._output)


def pool(hidden: Tensor, spans: Spans, method: Method) -> Tensor:
    """[inputs, hidden] in float32."""
    if method == "MEAN":
        tokens = torch.arange(len(hidden), dtype=spans.starts.dtype, device=hidden.device)
        return functional.embedding_bag(tokens, hidden.float(), spans.starts[:-1], mode="mean")
    return hidden.index_select(0, spans.starts[:-1] if method == "CLS" else spans.starts[1:] - 1).float()


def _load(weights: Weights, affine: Affine, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    return weights.load(*affine.weights, dtype=dtype), weights.load(*affine.biases, dtype=dtype)
