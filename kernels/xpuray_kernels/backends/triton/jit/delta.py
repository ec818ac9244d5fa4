# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The gated delta rule: a step of the recurrence for decodes, and a chunk at a time for prompts.

Let S be the state before a chunk, and f each token's decay since then. The chunk's values differ from what S predicts
by R = V - f * (K @ S). Its results are f * (Q @ S) + reads @ R, and it leaves f[-1] * S + K.T @ (writes @ R).
`reads` and `writes` are triangular and do not depend on S, so all chunks find theirs at once, ahead of the scan.
"""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.delta_inputs import (
    HEADROOM,
    _beta_and_log_decay,
    _find_chunk,
    _first_chunk,
    _silu,
)


@triton.jit(do_not_specialize_on_alignment=["state_slots", "context_lens"])
def delta_step(
    projected, mixed, states, output, rates, biases, gains, state_slots, context_lens, eps, token_stride, slot_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
):  # fmt: skip
    """One value head of one decode, with its norm. The whole state is in registers."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    head, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows, columns = tl.arange(0, KEY_PAD)[:, None], tl.arange(0, VALUE_PAD)[None, :]
    is_row, is_column = rows < KEY, columns < VALUE
    states += tl.load(state_slots + token) * slot_stride + head * (KEY * VALUE) + columns
    length = tl.load(context_lens + token)
    state = tl.load(states + rows * VALUE, (rows < tl.where(length > 1, KEY, 0)) & is_column, 0.0)

    mixed += token * CHANNELS
    queries = mixed + head // (HEADS // KEY_HEADS) * KEY + rows
    query, key = tl.load(queries, is_row, 0.0), tl.load(queries + KEY_HEADS * KEY, is_row, 0.0)
    value = tl.load(mixed + 2 * KEY_HEADS * KEY + head * VALUE + columns, is_column, 0.0)
    projected += token * token_stride + CHANNELS
    gate = tl.load(projected + head * VALUE + columns, is_column, 0.0).to(tl.float32)
    gain = tl.load(gains + columns, is_column, 0.0).to(tl.float32)
    beta, log_decay = _beta_and_log_decay(projected + HEADS * VALUE, rates, biases, head, head < HEADS, HEADS)

    state *= tl.exp(log_decay)
    state += key * (beta * (value - tl.sum(state * key, 0)[None, :]))
    # This adds zero, which the compiler cannot know, so it works the addresses out again in place of keeping them.
    tl.store(states + (rows + (length >> 31)) * VALUE, state, is_row & is_column)
    read = tl.sum(state * query, 0)[None, :] * KEY**-0.5
    normed = read * tl.rsqrt(tl.sum(read * read, 1) / VALUE + eps)[:, None]
    tl.store(output + (token * HEADS + head) * VALUE + columns, normed * gain * _silu(gate), is_column)


@triton.jit
def _invert(lower, rows, columns, LEVELS: tl.constexpr):
    """(1 + lower)^-1 for a strictly lower triangle, from the inverses of blocks on the diagonal that double in size.

    With keys of unit length no element on the way exceeds 1. The powers in a series would be huge, and cancel.
    """
    apart = rows ^ columns
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(lower.dtype)
    for level in range(1, LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0).to(lower.dtype)
        half = tl.dot(inverse, corners, input_precision="ieee").to(lower.dtype)
        inverse -= tl.dot(half, inverse, input_precision="ieee").to(lower.dtype)
    return inverse


@triton.jit(do_not_specialize=["num_decodes", "num_sequences"], do_not_specialize_on_alignment=["query_starts"])
def delta_solve(
    projected, mixed, triangles, fades, rates, biases, query_starts, num_decodes, num_sequences, token_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, TOKENS: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """One value head of one chunk. It gives each token's f, and its rows of `reads` and `writes`."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    _, first, count, start = _find_chunk(query_starts, chunk, num_decodes, num_sequences, TOKENS)
    if start >= count:
        return
    places, depths = tl.arange(0, TOKENS), tl.arange(0, KEY_PAD)[None, :]
    rows, columns, is_token = places[:, None], places[None, :], places < count - start
    b = projected + (first + start + places) * token_stride + (CHANNELS + HEADS * VALUE)
    beta, log_decay = _beta_and_log_decay(b, rates, biases, head, is_token, HEADS)
    # A difference of running sums would lose weak decays after a strong one. The coarse parts add up exactly.
    log_decay = tl.maximum(log_decay, -64.0)
    rounded = tl.ceil(log_decay * 256.0) / 256.0
    coarse, fine = tl.cumsum(rounded, 0), tl.cumsum(log_decay - rounded, 0)
    until_end = tl.exp((tl.sum(rounded, 0) - coarse) + (tl.sum(log_decay - rounded, 0) - fine))
    token = first + start - num_decodes
    tl.store(fades + tl.program_id(0).to(tl.int64) * TOKENS + places, tl.exp(coarse + fine))

    queries = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * KEY + (rows * CHANNELS + depths)
    inside = is_token[:, None] & (depths < KEY)
    query, key = tl.load(queries, inside, 0.0), tl.load(queries + KEY_HEADS * KEY, inside, 0.0)
    # Nothing here needs the range of bfloat16, and the inverse needs more than its precision.
    precision: tl.constexpr = tl.float32 if key.dtype == tl.float32 else tl.float16
    overlaps = beta[:, None] * tl.dot(key, tl.trans(key), input_precision="ieee")
    scores = tl.where(rows >= columns, tl.dot(query, tl.trans(key), input_precision="ieee"), 0.0).to(precision)
    # Decays telescope, so they apply after the inverse.
    inverse = _invert(tl.where(rows > columns, overlaps, 0.0).to(precision), rows, columns, LEVELS)
    targets = triangles + (token * HEADS + head) * (2 * TOKENS) + (rows * (HEADS * 2 * TOKENS) + columns)
    tl.store(targets + TOKENS, inverse.to(tl.float32) * (beta * until_end)[None, :], is_token[:, None])
    between = tl.exp(tl.minimum((coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :]), 0.0))
    tl.store(targets, tl.dot(scores, inverse, input_precision="ieee") * between * beta[None, :], is_token[:, None])


@triton.jit
def _axes(SIZE: tl.constexpr, FLIPPED: tl.constexpr):
    """The indices of SIZE rows, and those of SIZE columns."""
    indices = tl.arange(0, SIZE)
    if FLIPPED:
        rows, columns = indices[None, :], indices[:, None]
    else:
        rows, columns = indices[:, None], indices[None, :]
    return rows, columns


@triton.jit
def _product(left, right, total, FLIPPED: tl.constexpr):
    if FLIPPED:
        total = tl.dot(right, left, total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(
    do_not_specialize=["num_decodes"], do_not_specialize_on_alignment=["state_slots", "context_lens", "query_starts"]
)
def delta_scan(
    mixed, triangles, fades, states, output, state_slots, context_lens, query_starts, num_decodes, slot_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, FLIPPED: tl.constexpr,
):  # fmt: skip
    """Some columns of one value head, through all chunks of one prompt. The results still need their norm.

    If FLIPPED, every matrix is held transposed. The left operand of each product then comes from registers and the
    right from memory, and no warp needs another's results. That suits matrix engines, given enough COLUMNS.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    PARTS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    head, sequence = tl.program_id(0) // PARTS, num_decodes + tl.program_id(1)
    places, earlier = _axes(TOKENS, FLIPPED)
    rows, depths = _axes(KEY_PAD, FLIPPED)
    part_rows, part_columns = _axes(COLUMNS, FLIPPED)
    columns = tl.program_id(0) % PARTS * COLUMNS + part_columns
    is_column = (columns if VALUE % COLUMNS else part_columns) < VALUE  # the second is known to be true
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    if count == 0:
        return
    states += tl.load(state_slots + sequence) * slot_stride + head * (KEY * VALUE)
    state = tl.load(states + (rows * VALUE + columns), (rows < KEY) & is_column, 0.0)
    state = tl.where(tl.load(context_lens + sequence) > count, state / HEADROOM, 0.0)
    fades += (_first_chunk(query_starts, sequence, num_decodes, TOKENS).to(tl.int64) * HEADS + head) * TOKENS
    identity = tl.where(part_rows == part_columns, 1.0, 0.0).to(mixed.dtype.element_ty)

    for start in tl.range(0, count, TOKENS, num_stages=STAGES):
        if STAGES == 1:
            places += start >> 31  # zero, as in `delta_step`
        token, is_token = (first - num_decodes + start).to(tl.int64), places < count - start
        queries = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * KEY + (places * CHANNELS + depths)
        key = tl.load(queries + KEY_HEADS * KEY, is_token & (depths < KEY), 0.0)
        query = tl.load(queries, is_token & (depths < KEY), 0.0)
        values = mixed + token * CHANNELS + 2 * KEY_HEADS * KEY + head * VALUE + (places * CHANNELS + columns)
        value = tl.load(values, is_token & is_column, 0.0)
        triangle = triangles + (token * HEADS + head) * (2 * TOKENS) + (places * (HEADS * 2 * TOKENS) + earlier)
        reads, writes = tl.load(triangle, is_token, 0.0), tl.load(triangle + TOKENS, is_token, 0.0)
        fade = tl.expand_dims(tl.load(fades + start * HEADS + tl.arange(0, TOKENS)), 0 if FLIPPED else 1)
        last_fade = tl.load(fades + start * HEADS + TOKENS - 1)

        narrow, zeros = state.to(key.dtype), tl.zeros(value.shape, tl.float32)
        missed = -fade * _product(key, narrow, zeros, FLIPPED)
        if STAGES > 1:
            # Only the operands of products are fetched ahead without being waited for, so the values are made one.
            missed = _product(value, identity, missed, FLIPPED).to(key.dtype)
        else:
            missed = (missed + value.to(tl.float32)).to(key.dtype)
        read = _product(reads, missed, fade * _product(query, narrow, zeros, FLIPPED), FLIPPED)
        targets = output + ((token + num_decodes) * HEADS + head) * VALUE + (places * (HEADS * VALUE) + columns)
        tl.store(targets, read, is_token & is_column)
        written = _product(writes, missed, zeros, FLIPPED).to(key.dtype)
        if STAGES == 1:
            key = tl.load(queries + KEY_HEADS * KEY, is_token & (depths < KEY), 0.0)  # again, to save registers
        state = _product(tl.trans(key), written, state * last_fade, FLIPPED)

    columns += (tl.load(query_starts + sequence, volatile=True) - first) * COLUMNS  # zero again
    tl.store(states + (rows * VALUE + columns), state * HEADROOM, (rows < KEY) & is_column)


@triton.jit(do_not_specialize=["num_decodes"])
def delta_norm(
    projected, output, gains, eps, num_decodes, token_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    VALUE_PAD: tl.constexpr, HEAD_TILE: tl.constexpr,
):  # fmt: skip
    """Scales, normalises and gates in place what the scan has left for one token."""
    token = (num_decodes + tl.program_id(0)).to(tl.int64)
    heads, columns = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, VALUE_PAD)[None, :]
    offsets, inside = heads * VALUE + columns, (heads < HEADS) & (columns < VALUE)
    output += token * (HEADS * VALUE) + offsets
    read = tl.load(output, inside, 0.0).to(tl.float32) * (HEADROOM * KEY**-0.5)
    gate = tl.load(projected + token * token_stride + (2 * KEY_HEADS * KEY + HEADS * VALUE) + offsets, inside, 0.0)
    gain = tl.load(gains + columns, columns < VALUE, 0.0).to(tl.float32)
    normed = read * tl.rsqrt(tl.sum(read * read, 1) / VALUE + eps)[:, None]
    tl.store(output, normed * gain * _silu(gate.to(tl.float32)), inside)
