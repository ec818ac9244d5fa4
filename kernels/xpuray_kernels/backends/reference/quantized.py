"""A product with a quantized matrix, of which only a bounded piece is ever dequantized."""

import torch
from torch import Tensor

from xpuray_kernels.ops.quantized import QuantizedWeight

_PIECE_ELEMENTS = 1 << 23


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if weight.columns is not None:
        x = x.index_select(1, weight.columns)
    outputs, step = len(weight.values), max(1, _PIECE_ELEMENTS // weight.num_columns)
    if outputs <= step:
        return torch.nn.functional.linear(x, weight.dequantize(x.dtype), bias)
    output = x.new_empty((len(x), outputs))
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        piece = weight.select(rows)
        output[:, rows] = torch.nn.functional.linear(x, piece.dequantize(x.dtype), None if bias is None else bias[rows])
    return output
