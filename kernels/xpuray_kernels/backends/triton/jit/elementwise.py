# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The norms."""

import triton
import triton.language as tl


@triton.jit
def _norm_heads(
    x, weight, output, eps, token_stride, head_stride, tile,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, WIDTH_PAD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = tile * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    columns = tl.arange(0, WIDTH_PAD)[None, :]
    inside = (heads < HEADS) & (columns < WIDTH)
    values = tl.load(x + token * token_stride + heads * head_stride + columns, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    tl.store(output + (token * HEADS + heads) * WIDTH + columns, values * factor * gains, inside)


@triton.jit
def rms_norm(
    x, weight, output, eps, token_stride, head_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, WIDTH_PAD: tl.constexpr,
):  # fmt: skip
    _norm_heads(x, weight, output, eps, token_stride, head_stride, tl.program_id(1), HEADS, WIDTH, HEAD_TILE, WIDTH_PAD)


@triton.jit
def norm_query_and_key(
    query, key, query_weight, key_weight, query_output, key_output, eps,
    query_stride, query_head_stride, key_stride, key_head_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, WIDTH_PAD: tl.constexpr,
):  # fmt: skip
    key_tile = tl.program_id(1) - (HEADS + HEAD_TILE - 1) // HEAD_TILE
    if key_tile < 0:
        _norm_heads(
            query, query_weight, query_output, eps, query_stride, query_head_stride, tl.program_id(1),
            HEADS, WIDTH, HEAD_TILE, WIDTH_PAD,
        )  # fmt: skip
    else:
        _norm_heads(
            key, key_weight, key_output, eps, key_stride, key_head_stride, key_tile,
            KV_HEADS, WIDTH, HEAD_TILE, WIDTH_PAD,
        )  # fmt: skip


@triton.jit
def norm_query_key_and_value(
    query, key, value, query_weight, key_weight, value_weight, query_output, key_output, value_output, eps,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, HEAD_TILE: tl.constexpr, WIDTH_PAD: tl.constexpr,
):  # fmt: skip
    key_tile = tl.program_id(1) - (HEADS + HEAD_TILE - 1) // HEAD_TILE
    value_tile = key_tile - (KV_HEADS + HEAD_TILE - 1) // HEAD_TILE
    if key_tile < 0:
        _norm_heads(
            query, query_weight, query_output, eps, query_stride, query_head_stride, tl.program_id(1),
            HEADS, WIDTH, HEAD_TILE, WIDTH_PAD,
        )  # fmt: skip
    elif value_tile < 0:
        _norm_heads(
            key, key_weight, key_output, eps, key_stride, key_head_stride, key_tile,
            KV_HEADS, WIDTH, HEAD_TILE, WIDTH_PAD,
        )  # fmt: skip
    else:
        _norm_heads(
            value, value_weight, value_output, eps, value_stride, value_head_stride, value_tile,
            KV_HEADS, WIDTH, HEAD_TILE, WIDTH_PAD,
        )  # fmt: skip


@triton.jit
def sandwich_norm(
    x, x_weight, residual, weight, scale, output, eps, x_stride, residual_stride,
    WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr,
):  # fmt: skip
    """Each step is rounded to the model's dtype, as it would be in an operation of its own. `scale` may be None."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH_PAD)
    inside = columns < WIDTH
    residual += token * residual_stride + columns
    values = tl.load(x + token * x_stride + columns, inside, 0.0).to(tl.float32)
    x_gains = tl.load(x_weight + columns, inside, 0.0).to(tl.float32)
    earlier = tl.load(residual, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    normed = (values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * x_gains).to(output.dtype.element_ty)
    stored = (earlier + normed.to(tl.float32)).to(output.dtype.element_ty)
    if scale is not None:
        stored = (stored.to(tl.float32) * tl.load(scale).to(tl.float32)).to(output.dtype.element_ty)
    tl.store(residual, stored, inside)
    total = stored.to(tl.float32)
    tl.store(output + token * WIDTH + columns, total * tl.rsqrt(tl.sum(total * total, 0) / WIDTH + eps) * gains, inside)


@triton.jit
def add_rms_norm(x, residual, weight, eps, x_stride, residual_stride, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH_PAD)
    inside = columns < WIDTH
    x += token * x_stride + columns
    residual += token * residual_stride + columns
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    total = tl.load(x, inside, 0.0).to(tl.float32) + tl.load(residual, inside, 0.0).to(tl.float32)
    # The norm is of the sum as it is stored, as it would be with two operations.
    stored = total.to(residual.dtype.element_ty)
    tl.store(residual, stored, inside)
    values = stored.to(tl.float32)
    tl.store(x, values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gains, inside)
