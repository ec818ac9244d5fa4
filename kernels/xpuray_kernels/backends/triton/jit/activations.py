# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The gated activations, and the soft cap of logits."""

import triton
import triton.language as tl

_SWIGLU_ALPHA = tl.constexpr(1.702)  # as in ops/experts.py, which imports torch


@triton.jit
def _activate(gate, up, limit, ACTIVATION: tl.constexpr):
    """In float32. Each is the gate times a sigmoid, since (1 + tanh(z)) / 2 is the sigmoid of 2 * z."""
    if ACTIVATION == "clamped_swiglu":
        gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit) + 1.0
        odds = _SWIGLU_ALPHA * gate
    elif ACTIVATION == "gelu_tanh":
        odds = 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)  # the first is 2 * sqrt(2 / pi)
    else:
        odds = gate
    return gate / (1.0 + tl.exp(-odds)) * up


@triton.jit
def gated_activation(gate_up, output, token_stride, WIDTH: tl.constexpr, TILE: tl.constexpr, ACTIVATION: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * token_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * token_stride + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + columns, _activate(gate, up, None, ACTIVATION), inside)


@triton.jit
def soft_cap(logits, cap, row_stride, WIDTH: tl.constexpr, TILE: tl.constexpr):
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    logits += tl.program_id(0).to(tl.int64) * row_stride + columns
    values = tl.load(logits, columns < WIDTH, 0.0).to(tl.float32)
    decay = tl.exp(tl.abs(values) * (-2.0 / cap))
    tl.store(logits, tl.where(values < 0, -cap, cap) * (1.0 - decay) / (1.0 + decay), columns < WIDTH)
