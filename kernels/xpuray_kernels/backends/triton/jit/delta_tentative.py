# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The gated delta rule for tokens that may be rejected: a step that only logs them, and the replay of those accepted.

A token takes a state S to decay * S + key.T @ written. A row of the log of updates holds the keys, what each value
head wrote, and the decays. If TRANSPOSED, a head's state is stored as [VALUE, KEY].
"""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.delta_inputs import (
    _activate,
    _beta_and_log_decay,
    _head_channels,
    _load_inputs,
    _silu,
)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["state_slots", "context_lens"])
def prepare_tentative(
    projected, taps, windows, rates, biases, gains, mixed, gates, betas, arrivals, logged_inputs, updates,
    state_slots, context_lens, width, token_stride, slot_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    SIZE_PAD: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr,
):  # fmt: skip
    """All that does not depend on the state, for one token and one head of the queries, the keys or the values."""
    KEYS: tl.constexpr = KEY_HEADS * KEY
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE
    channels, is_channel, is_value = _head_channels(tl.program_id(0), KEY_HEADS, KEY, VALUE, SIZE_PAD)
    channels, is_channel = channels[None, :], is_channel[None, :]
    head, place, sequence = tl.program_id(0) - 2 * KEY_HEADS, tl.program_id(1), tl.program_id(2).to(tl.int64)
    token, rows = sequence * width + place, tl.arange(0, WIDTH_PAD)[:, None]
    window = windows + tl.load(state_slots + sequence) * slot_stride + channels
    has_past = tl.load(context_lens + sequence) > width
    inside, own = (rows < WIDTH) & is_channel, projected + token * token_stride
    weights = tl.load(taps + rows * CHANNELS + channels, inside, 0.0).to(tl.float32)
    latest = tl.load(own + channels, is_channel, 0.0)
    is_gated = is_channel & (channels >= 2 * KEYS)
    gate = tl.load(own + HEADS * VALUE + channels, is_gated, 0.0).to(tl.float32)
    gain = tl.load(gains + tl.arange(0, SIZE_PAD)[None, :], is_gated, 0.0).to(tl.float32)
    b = own + CHANNELS + HEADS * VALUE
    beta, log_decay = _beta_and_log_decay(b, rates, biases, tl.maximum(head, 0), is_value, HEADS)
    new = projected + sequence * width * token_stride + channels
    inputs = _load_inputs(new, token_stride, window, rows + (place + 1 - WIDTH), inside, has_past, CHANNELS, WIDTH)
    result = _activate(tl.sum(inputs.to(tl.float32) * weights, 0)[None, :], is_value, 1.0)

    tl.store(mixed + token * CHANNELS + channels, result, is_channel)
    tl.store(logged_inputs + token * CHANNELS + channels, latest, is_channel)
    updates += token * (KEYS + HEADS * (VALUE + 1))
    if is_value:
        tl.store(gates + token * (HEADS * VALUE) + (channels - 2 * KEYS), gain * _silu(gate), is_channel)
        tl.store(betas + token * HEADS + head, beta)
        tl.store(updates + KEYS + HEADS * VALUE + head, tl.exp(log_decay))
        tl.store(arrivals + sequence * HEADS + head, 0, place == 0)
    elif tl.program_id(0) >= KEY_HEADS:
        tl.store(updates + (channels - KEYS), result, is_channel)


@triton.jit
def _state_offsets(rows, columns, KEY: tl.constexpr, VALUE: tl.constexpr, TRANSPOSED: tl.constexpr):
    return columns * KEY + rows if TRANSPOSED else rows * VALUE + columns


@triton.jit
def _load_token(
    mixed, betas, updates, token, head, rows, columns, is_column,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY
    mixed += token * (2 * KEYS + HEADS * VALUE)
    key = tl.load(mixed + KEYS + head // (HEADS // KEY_HEADS) * KEY + rows, rows < KEY, 0.0)
    value = tl.load(mixed + 2 * KEYS + head * VALUE + columns, is_column, 0.0)
    decay = tl.load(updates + token * (KEYS + HEADS * (VALUE + 1)) + KEYS + HEADS * VALUE + head)
    return key, value, tl.load(betas + token * HEADS + head), decay


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["state_slots", "context_lens"])
def delta_tentative(
    mixed, gates, betas, arrivals, reads, updates, states, output, state_slots, context_lens, width, eps, slot_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr, COLUMNS: tl.constexpr, NORM_TOKENS: tl.constexpr,
    COPIES: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Some columns of one value head, in registers through a sequence's tokens.

    The norm needs all of a head's columns, so if several programs share them, the last to arrive does it.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY
    PARTS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    head, sequence = tl.program_id(0) // PARTS, tl.program_id(1).to(tl.int64)
    rows, part_columns = tl.arange(0, KEY_PAD)[:, None], tl.arange(0, COLUMNS)[None, :]
    columns = tl.program_id(0) % PARTS * COLUMNS + part_columns
    is_column = (columns if VALUE % COLUMNS else part_columns) < VALUE  # the second is known to be true
    first = sequence * width
    states += tl.load(state_slots + sequence) * slot_stride + head * (KEY * VALUE)
    is_read = (rows < tl.where(tl.load(context_lens + sequence) > width, KEY, 0)) & is_column
    state = tl.load(states + _state_offsets(rows, columns, KEY, VALUE, TRANSPOSED), is_read, 0.0)

    key, value, beta, decay = _load_token(
        mixed, betas, updates, first, head, rows, columns, is_column, KEY_HEADS, HEADS, KEY, VALUE
    )
    # Results are stored as the first of COPIES rows. These have the state's layout, so no barrier is needed.
    copies = tl.arange(0, COPIES)[:, None]
    targets, is_stored = head * VALUE + columns + copies * VALUE, (copies == 0) & is_column
    for place in range(width):
        token, later = first + place, first + tl.minimum(place + 1, width - 1)
        queries = mixed + token * (2 * KEYS + HEADS * VALUE) + head // (HEADS // KEY_HEADS) * KEY
        query = tl.load(queries + rows, rows < KEY, 0.0)
        state *= decay
        written = beta * (value - tl.sum(state * key, 0)[None, :])
        state += key * written
        key, value, beta, decay = _load_token(  # they arrive during the sum below
            mixed, betas, updates, later, head, rows, columns, is_column, KEY_HEADS, HEADS, KEY, VALUE
        )
        read = tl.sum(state * query, 0)[None, :] * KEY**-0.5
        tl.store(updates + token * (KEYS + HEADS * (VALUE + 1)) + KEYS + targets, written, is_stored)
        tl.store(reads + token * (HEADS * VALUE) + targets, read, is_stored)

    tl.debug_barrier()  # a thread reads what another has written
    if PARTS > 1:  # noqa: SIM102 (only this condition is known when compiling)
        if tl.atomic_add(arrivals + sequence * HEADS + head, 1, sem="acq_rel") < PARTS - 1:
            return
    places, all_columns = tl.arange(0, NORM_TOKENS)[:, None], tl.arange(0, VALUE_PAD)[None, :]
    for start in range(0, width, NORM_TOKENS):
        origin, offsets = ((first + start) * HEADS + head) * VALUE, places * (HEADS * VALUE) + all_columns
        inside = (places < width - start) & (all_columns < VALUE)
        whole = tl.load(reads + origin + offsets, inside, 0.0, cache_modifier=".cg")
        gate = tl.load(gates + origin + offsets, inside, 0.0)
        normed = whole * tl.rsqrt(tl.sum(whole * whole, 1) / VALUE + eps)[:, None]
        tl.store(output + origin + offsets, normed * gate, inside)


@triton.jit
def _replay(
    state, updates, start, end, head, rows, columns,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """The loads of TOKENS tokens wait for memory together. Tokens from `end` on are not read."""
    KEYS: tl.constexpr = KEY_HEADS * KEY
    for place in range(start, end, TOKENS):
        for later in tl.static_range(TOKENS):
            update, stands = updates + (place + later) * (KEYS + HEADS * (VALUE + 1)), place + later < end
            key = tl.load(update + head // (HEADS // KEY_HEADS) * KEY + rows, rows < tl.where(stands, KEY, 0), 0.0)
            written = tl.load(update + KEYS + head * VALUE + columns, columns < tl.where(stands, VALUE, 0), 0.0)
            state = state * tl.load(update + KEYS + HEADS * VALUE + head, stands, 1.0) + key * written
    return state


@triton.jit(
    do_not_specialize=["width"], do_not_specialize_on_alignment=["state_slots", "counts", "save_slots", "save_counts"]
)
def delta_accept(
    logged_inputs, updates, windows, states, state_slots, counts, save_slots, save_counts,
    width, window_stride, slot_stride,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr, WINDOW_TILE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """A sequence's first programs each move some channels of its window on, and the others a tile of its state."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    ACROSS: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    PARTS: tl.constexpr = (KEY + ROWS - 1) // ROWS * ACROSS
    part, sequence = tl.program_id(0) - (CHANNELS + WINDOW_TILE - 1) // WINDOW_TILE, tl.program_id(1).to(tl.int64)
    slot, save_slot = tl.load(state_slots + sequence), tl.load(save_slots + sequence)
    count, save_count = tl.load(counts + sequence).to(tl.int32), tl.load(save_counts + sequence).to(tl.int32)
    if part < 0:
        channels = tl.program_id(0) * WINDOW_TILE + tl.arange(0, WINDOW_TILE)[None, :]
        kept = tl.arange(0, WIDTH_PAD)[:, None]
        is_kept, places = (kept < WIDTH - 1) & (channels < CHANNELS), kept + (1 - WIDTH)
        new, window = logged_inputs + sequence * width * CHANNELS + channels, windows + slot * window_stride + channels
        saved = _load_inputs(new, CHANNELS, window, places + save_count, is_kept, True, CHANNELS, WIDTH)
        latest = _load_inputs(new, CHANNELS, window, places + count, is_kept, True, CHANNELS, WIDTH)
        tl.debug_barrier()  # a thread overwrites what another has read
        if save_count > 0:
            tl.store(windows + save_slot * window_stride + channels + kept * CHANNELS, saved, is_kept)
        tl.store(window + kept * CHANNELS, latest, is_kept)
    else:
        head = part // PARTS
        rows = part % PARTS // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
        columns = part % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        offsets = _state_offsets(rows, columns, KEY, VALUE, TRANSPOSED)
        inside = (rows < tl.where(count > 0, KEY, 0)) & (columns < VALUE)
        states += head * (KEY * VALUE)
        updates += sequence * width * (KEY_HEADS * KEY + HEADS * (VALUE + 1))
        state = tl.load(states + slot * slot_stride + offsets, inside, 0.0)
        if save_count > 0:
            state = _replay(state, updates, 0, save_count, head, rows, columns, KEY_HEADS, HEADS, KEY, VALUE, 1)
            tl.store(states + save_slot * slot_stride + offsets, state, inside)
        state = _replay(state, updates, save_count, count, head, rows, columns, KEY_HEADS, HEADS, KEY, VALUE, TOKENS)
        tl.store(states + slot * slot_stride + offsets, state, inside)
