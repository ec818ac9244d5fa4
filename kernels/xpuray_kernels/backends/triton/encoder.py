"""Launches an encoder's kernels."""

import math
from itertools import accumulate, pairwise

from torch import Tensor

from xpuray_kernels.backends.triton.jit import encoder as kernels
from xpuray_kernels.backends.triton.tiles import MIN_DOT_SIZE, Tiles, count_tiles, padded, register_options
from xpuray_kernels.ops.encoder import Gelu, Spans, to_device

_LOG2_E = math.log2(math.e)
_WIDEST_NARROW_HEAD = 64


def add_layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float, tiles: Tiles
) -> Tensor:
    tokens, width = x.shape
    kernels.add_layer_norm[(tokens,)](
        x, residual, weight, bias, eps, x.stride(0), 0 if residual is None else residual.stride(0),
        width, padded(width), num_warps=tiles.warps(padded(width)),
    )  # fmt: skip
    return x


def gelu(x: Tensor, activation: Gelu, tiles: Tiles) -> Tensor:
    """In place, on a contiguous [tokens, width]."""
    (tokens, width), tile = x.shape, tiles.activation_columns
    kernels.gelu[(tokens, count_tiles(width, tile))](x, width, tile, activation, num_warps=tiles.warps(tile))
    return x


def attend_both_ways(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, tiles: Tiles) -> Tensor:
    _, heads, head_size = query.shape
    tile = tiles.encoder if query.itemsize == 2 and head_size <= _WIDEST_NARROW_HEAD else tiles.wide_prefill
    if (entry := ("triton", "tiles", tile.rows)) not in spans.scratch:
        spans.scratch[entry] = to_device(_row_tiles(spans.lengths, tile.rows), query.device)
    row_tiles, output = spans.scratch[entry], query.new_empty(query.shape)
    kernels.attend_both_ways[(len(row_tiles) * heads,)](
        query, key, value, output, row_tiles, scale * _LOG2_E,
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
        heads, head_size, max(MIN_DOT_SIZE, padded(head_size)), tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages, **register_options(tile.large_registers),
    )  # fmt: skip
    return output


def _row_tiles(lengths: tuple[int, ...], rows: int) -> list[tuple[int, int, int]]:
    """Each tile's first token and its input's bounds. The longest inputs come first, so the short fill the gaps."""
    bounds = sorted(pairwise(accumulate(lengths, initial=0)), key=lambda span: span[0] - span[1])
    return [(first, start, end) for start, end in bounds for first in range(start, end, rows)]
