"""An encoder's activation, norm and attention."""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.ops.encoder import Gelu, Spans


def activate(x: Tensor, activation: Gelu | None) -> Tensor:
    """In place."""
    if activation:
        torch.ops.aten.gelu_(x, approximate="tanh" if activation == "gelu_tanh" else "none")
    return x


def add_layer_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x if residual is None else x.add_(residual), weight.shape, weight, bias, eps)


def attend_both_ways(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    output, start = query.new_empty(query.shape), 0
    for length, equals in groupby(spans.lengths):
        tokens = slice(start, start + length * len(list(equals)))
        # [inputs, heads, length, head_size]
        *given, own = (each[tokens].unflatten(0, (-1, length)).transpose(1, 2) for each in (query, key, value, output))
        own.copy_(functional.scaled_dot_product_attention(given[0], given[1], given[2], scale=scale))
        start = tokens.stop
    return output
