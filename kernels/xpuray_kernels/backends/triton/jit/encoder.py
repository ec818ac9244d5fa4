# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""An encoder's LayerNorm, GELU and attention."""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.activations import _activate
from xpuray_kernels.backends.triton.jit.attention import _accumulate, _empty_softmax


@triton.jit
def add_layer_norm(
    x, residual, weight, bias, eps, x_stride, residual_stride, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH_PAD)
    inside = columns < WIDTH
    values = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + token * residual_stride + columns, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, values - tl.sum(values, 0) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    shifts = tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(x + token * x_stride + columns, normed * gains + shifts, inside)


@triton.jit
def gelu(x, WIDTH: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr):
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    x += tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x, columns < WIDTH, 0.0).to(tl.float32)
    if ACTIVATION == "gelu":
        values = 0.5 * values * (1.0 + tl.erf(values * 0.7071067811865476))
    else:
        values = _activate(values, 1.0, None, ACTIVATION)
    tl.store(x, values, columns < WIDTH)


@triton.jit
def _load_rows(first, stride, count, ROWS: tl.constexpr, HEAD: tl.constexpr, HEAD_PAD: tl.constexpr):
    """Rows from `count` on are zeros and are not read, so another input's NaN stays out."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_PAD)[None, :]
    if HEAD == HEAD_PAD:
        tile = tl.load(first + (rows * stride + columns), rows < count, 0.0)
    else:
        tile = tl.load(first + (rows * stride + columns), (rows < count) & (columns < HEAD), 0.0)
    return tile


@triton.jit
def attend_both_ways(
    query, key, value, output, tiles, scale,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride,
    HEADS: tl.constexpr, HEAD: tl.constexpr, HEAD_PAD: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One head of a tile of one input's tokens. A row of `tiles` is the tile's first token, and its input's bounds.

    Scores are in base 2: `scale` includes log2(e).
    """
    tiles += tl.program_id(0) // HEADS * 3
    head = tl.program_id(0) % HEADS
    first, start, end = tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2)
    query += first.to(tl.int64) * query_stride + head * query_head_stride
    queries = _load_rows(query, query_stride, end - first, ROWS, HEAD, HEAD_PAD)
    key += start.to(tl.int64) * key_stride + head * key_head_stride
    value += start.to(tl.int64) * value_stride + head * value_head_stride

    length = end - start
    peak, total, weighted = _empty_softmax(ROWS, HEAD_PAD)
    for done in range(0, length, KEYS):
        keys = _load_rows(key + done * key_stride, key_stride, length - done, KEYS, HEAD, HEAD_PAD)
        values = _load_rows(value + done * value_stride, value_stride, length - done, KEYS, HEAD, HEAD_PAD)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = tl.where(tl.arange(0, KEYS)[None, :] < length - done, scores, float("-inf"))
        peak, total, weighted = _accumulate(scores, values, scale, peak, total, weighted, end, False)

    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_PAD)[None, :]
    output += (first.to(tl.int64) * HEADS + head) * HEAD
    inside = (rows < end - first) & (columns < HEAD)
    tl.store(output + (rows * (HEADS * HEAD) + columns), weighted / total[:, None], inside)
