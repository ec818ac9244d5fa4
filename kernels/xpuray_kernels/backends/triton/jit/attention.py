# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Paged attention with a running softmax. Scores are in base 2: `scale` includes log2(e)."""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.cache import _from_cache


@triton.jit
def _load_tile(
    cache, offset, start, first, end, column,
    HEAD: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """WIDTH columns of the tile at `start`. If MASKED, positions outside [first, end) are zeros and are not read."""
    if DESCRIPTORS:
        # It covers only the rows that may be read, and a load fills the rest of the tile with zeros.
        skipped = tl.maximum(first - start, 0)
        height = tl.minimum(end - start, KEYS) - skipped
        # An older Triton looks up every attribute that it sees, even in a branch that it does not compile.
        rows = getattr(tl, "make_tensor_descriptor")(  # noqa: B009
            cache + offset + skipped * HEAD, [height, HEAD], [HEAD, 1], [KEYS, WIDTH]
        )
        tile = rows.load([0, column])
    else:
        rows = tl.arange(0, KEYS)
        columns = column + tl.arange(0, WIDTH)[None, :]
        elements = cache + (offset + (rows[:, None] * HEAD + columns))
        if MASKED:
            tile = tl.load(elements, ((start + rows >= first) & (start + rows < end))[:, None] & (columns < HEAD), 0.0)
        elif HEAD & (HEAD - 1) or HEAD < WIDTH:
            tile = tl.load(elements, columns < HEAD, 0.0)
        else:
            tile = tl.load(elements)
    return tile


@triton.jit
def _positions(start, first, end, KEYS: tl.constexpr, DESCRIPTORS: tl.constexpr):
    """Of the rows that `_load_tile` gives. A descriptor's begin at `first`, and its filling counts as `end`."""
    positions = start + tl.arange(0, KEYS)[None, :]
    if DESCRIPTORS:
        positions += tl.maximum(first - start, 0)
        positions = tl.where(positions < start + KEYS, positions, end)
    return positions


@triton.jit
def _scores_and_values(
    queries, key_cache, value_cache, table, kv_head, start, first, end,
    KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr, HEAD_PAD: tl.constexpr, KEYS: tl.constexpr,
    DEPTH: tl.constexpr, HAS_FP8: tl.constexpr, MASKED: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """For the tile at `start`, a multiple of KEYS. With a DEPTH below HEAD_PAD, `queries` points at each row.

    Intel's Triton gives every warp the whole tile of keys and of values when it sees one product feed the next. A loop
    over DEPTH columns at a time keeps the products apart, so the warps share out the tile.
    """
    if KEYS <= BLOCK:
        page = tl.load(table + start // BLOCK).to(tl.int64)
        offset = ((page * KV_HEADS + kv_head) * BLOCK + start % BLOCK) * HEAD
    else:
        rows = tl.arange(0, KEYS)
        entries = table + start // BLOCK + rows // BLOCK
        pages = tl.load(entries, start + rows < end, 0) if MASKED else tl.load(entries)
        # `_load_tile` adds each row's place in the tile.
        offset = ((pages.to(tl.int64) * KV_HEADS + kv_head - rows // BLOCK) * BLOCK)[:, None] * HEAD
    if DEPTH == HEAD_PAD:
        keys = _load_tile(key_cache, offset, start, first, end, 0, HEAD, KEYS, HEAD_PAD, MASKED, DESCRIPTORS)
        values = _load_tile(value_cache, offset, start, first, end, 0, HEAD, KEYS, HEAD_PAD, MASKED, DESCRIPTORS)
        keys, values = _from_cache(keys, queries.dtype, HAS_FP8), _from_cache(values, queries.dtype, HAS_FP8)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    else:
        scores = tl.zeros([queries.shape[0], KEYS], tl.float32)
        for column in range(0, HEAD, DEPTH):
            columns = column + tl.arange(0, DEPTH)[None, :]
            part = tl.load(queries + columns, columns < HEAD, 0.0) if HEAD % DEPTH else tl.load(queries + columns)
            keys = _load_tile(key_cache, offset, start, first, end, column, HEAD, KEYS, DEPTH, MASKED, DESCRIPTORS)
            scores = tl.dot(part, tl.trans(_from_cache(keys, part.dtype, HAS_FP8)), scores, input_precision="ieee")
        values = _load_tile(value_cache, offset, start, first, end, 0, HEAD, KEYS, HEAD_PAD, MASKED, DESCRIPTORS)
        values = _from_cache(values, queries.dtype.element_ty, HAS_FP8)
    return scores, values


@triton.jit
def _saturate_to_float16(queries):
    """They saturate, as the keys of an FP8 cache have."""
    return tl.clamp(queries.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, HEAD_PAD: tl.constexpr):
    # The peak starts finite, so that a row that sees nothing in a tile does not subtract -inf from -inf.
    return tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, HEAD_PAD], tl.float32)


@triton.jit
def _add_sinks(sinks, peak, total, weighted):
    """A sink is one more key, with no value. Only the first split has it. `sinks` points at each row's."""
    scores = tl.where(tl.program_id(1) == 0, tl.load(sinks).to(tl.float32) * 1.4426950408889634, float("-inf"))
    new_peak = tl.maximum(peak, scores)
    decay = tl.exp2(peak - new_peak)
    return new_peak, total * decay + tl.exp2(scores - new_peak), weighted * decay[:, None]


@triton.jit
def _capped(scores, cap):
    """cap * tanh(scores / cap), or as they are if `cap` is None. Like the scores, `cap` is not yet scaled."""
    if cap is not None:
        decay = tl.exp(tl.abs(scores) * (-2.0 / cap))
        scores = tl.where(scores < 0, -cap, cap) * ((1.0 - decay) / (1.0 + decay))
    return scores


@triton.jit
def _accumulate(scores, values, scale, peak, total, weighted, end, APART: tl.constexpr):
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    if APART:
        if end > 0:  # always, but in a branch of its own the product is laid out by itself (see `_scores_and_values`)
            weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
    else:
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
    return new_peak, total, weighted


@triton.jit
def _decode_rows(
    first_token, count, first_row, kv_head, GROUP: tl.constexpr, ROWS: tl.constexpr, SEVERAL: tl.constexpr
):
    """The token and the head of each row, and whether there is such a row."""
    rows = first_row + tl.arange(0, ROWS)
    if SEVERAL:
        tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    else:
        tokens, heads = first_token.to(tl.int64), kv_head * GROUP + rows
    return tokens, heads, rows < count * GROUP


@triton.jit(
    do_not_specialize=[
        "page_tables", "query_starts", "context_lens", "window", "ahead", "row_tiles", "short_splits", "split_tiles",
        "table_stride", "sinks",
    ]
)  # fmt: skip
def decode(
    query, key_cache, value_cache, output, partials, page_tables, query_starts, context_lens, sinks, cap,
    scale, window, ahead, row_tiles, short_splits, split_tiles, table_stride, query_stride, query_head_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr, HEAD_PAD: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, PARTIAL: tl.constexpr, SEVERAL: tl.constexpr,
    AS_FLOAT16: tl.constexpr, HAS_FP8: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """A tile of rows for one KV head of one sequence, over this split's share of the context.

    A row is a token and a head of the group. With SEVERAL, a sequence has any number of new tokens that `row_tiles`
    can hold, and each sees `ahead` tokens after itself. A context takes more than `short_splits` only where each then
    has `split_tiles` tiles of keys. A launch with several splits writes `partials`.
    """
    if SEVERAL:
        # The tiles of rows that read the same keys run together, so that all but one find them in the L2 cache.
        unit, first_row = tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles * ROWS
        first_token = tl.load(query_starts + unit // KV_HEADS)
        count = tl.load(query_starts + unit // KV_HEADS + 1) - first_token
    else:
        unit, first_row = tl.program_id(0), 0
        first_token, count = unit // KV_HEADS, 1
    sequence, kv_head = (unit // KV_HEADS).to(tl.int64), unit % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    end = tl.load(context_lens + sequence)

    tokens, heads, exists = _decode_rows(first_token, count, first_row, kv_head, GROUP, ROWS, SEVERAL)
    columns = tl.arange(0, HEAD_PAD)[None, :]
    queries = query + tl.where(exists, tokens * query_stride + heads * query_head_stride, 0)[:, None]
    if DEPTH == HEAD_PAD:
        queries = tl.load(queries + columns, exists[:, None] & (columns < HEAD), 0.0)
        if AS_FLOAT16:
            queries = _saturate_to_float16(queries)

    first = tl.maximum(end - count + 1 - window, 0)
    num_tiles = tl.maximum(tl.cdiv(end, KEYS) - first // KEYS, 1)
    share = tl.maximum(tl.cdiv(num_tiles, splits), tl.minimum(tl.cdiv(num_tiles, short_splits), split_tiles))
    if (split * share >= num_tiles) | (first_row >= count * GROUP):
        return

    first_tile = first // KEYS + split * share
    table = page_tables + sequence * table_stride
    peak, total, weighted = _empty_softmax(ROWS, HEAD_PAD)
    for tile in range(first_tile, tl.minimum(first_tile + share, tl.cdiv(end, KEYS))):
        scores, values = _scores_and_values(
            queries, key_cache, value_cache, table, kv_head, tile * KEYS, first, end,
            KV_HEADS, BLOCK, HEAD, HEAD_PAD, KEYS, DEPTH, HAS_FP8, True, DESCRIPTORS,
        )  # fmt: skip
        positions = _positions(tile * KEYS, first, end, KEYS, DESCRIPTORS)
        if SEVERAL:
            # The rows that see a key are a run, so the bounds go with the keys and no row has to keep its own.
            own_row = (positions - (end - count)) * GROUP - first_row
            run_start = tl.where(positions < end, own_row - ahead * GROUP, ROWS)
            rows = tl.arange(0, ROWS)[:, None]
            seen = (rows >= run_start) & (rows < own_row + tl.minimum(window, end) * GROUP)
        else:
            seen = (positions >= first) & (positions < end)
        scores = tl.where(seen, _capped(scores, cap), float("-inf"))
        peak, total, weighted = _accumulate(scores, values, scale, peak, total, weighted, end, DEPTH < HEAD_PAD)

    if SEVERAL:
        # This adds zero, which the compiler cannot know, so it works the rows out again in place of keeping them.
        first_row += (tl.load(query_starts + sequence, volatile=True) - first_token) * ROWS
        tokens, heads, exists = _decode_rows(first_token, count, first_row, kv_head, GROUP, ROWS, SEVERAL)
    if sinks is not None:
        own_sinks = sinks + kv_head * GROUP + (first_row + tl.arange(0, ROWS)) % GROUP
        peak, total, weighted = _add_sinks(own_sinks, peak, total, weighted)
    outputs, inside = tokens * (KV_HEADS * GROUP) + heads, exists[:, None] & (columns < HEAD)
    if splits == 1:
        tl.store(output + outputs[:, None] * HEAD + columns, weighted / total[:, None], inside)
    else:
        # A partial is the weighted values, then the peak, the total, and how many splits have written one.
        partial = partials + (outputs * splits + split) * PARTIAL
        tl.store(partial[:, None] + columns, weighted, inside)
        tl.store(partial + HEAD, peak, exists)
        tl.store(partial + HEAD + 1, total, exists)
        tl.store(partial + HEAD + 2, tl.cdiv(num_tiles, share).to(tl.float32), exists)


@triton.jit
def _join(partials, rows, splits, used, columns, least_peak, HEAD: tl.constexpr, PARTIAL: tl.constexpr):
    """The peak, total and weighted values of some splits. The loads do not wait for `used`, and may read anything."""
    partial = partials + rows * PARTIAL
    peaks = tl.where(rows < used, tl.load(partial + HEAD, rows < splits, 0.0), float("-inf"))
    totals = tl.where(rows < used, tl.load(partial + HEAD + 1, rows < splits, 0.0), 0.0)
    weighted = tl.load(partial[:, None] + columns[None, :], (rows < splits)[:, None] & (columns < HEAD)[None, :], 0.0)
    peak = tl.maximum(tl.max(peaks, 0), least_peak)
    decay = tl.exp2(peaks - peak)
    return peak, tl.sum(totals * decay, 0), tl.sum(tl.where((rows < used)[:, None], weighted, 0.0) * decay[:, None], 0)


@triton.jit(do_not_specialize=["splits"])
def merge(partials, output, splits, HEAD: tl.constexpr, PARTIAL: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr):
    """Joins the splits of `decode` or `prefill`, ROWS at a time, for a tile of one head's columns."""
    head = tl.program_id(0).to(tl.int64)
    rows, columns = tl.arange(0, ROWS), tl.program_id(1) * TILE + tl.arange(0, TILE)
    partials += head * splits * PARTIAL
    used = tl.minimum(tl.load(partials + HEAD + 2).to(tl.int32), splits)  # stale scratch must not make a long loop
    peak, total, weighted = _join(partials, rows, splits, used, columns, -1e30, HEAD, PARTIAL)
    for first in range(ROWS, used, ROWS):
        new_peak, more_total, more = _join(partials, first + rows, splits, used, columns, peak, HEAD, PARTIAL)
        decay = tl.exp2(peak - new_peak)
        peak, total, weighted = new_peak, total * decay + more_total, weighted * decay + more
    tl.store(output + head * HEAD + columns, weighted / total, columns < HEAD)


@triton.jit
def _first_tile(query_starts, sequence, num_decodes, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Numbers the tiles of all prompts with no prefix sum, by leaving each prompt room for one tile more."""
    return (tl.load(query_starts + sequence) - num_decodes) * GROUP // ROWS + sequence - num_decodes


@triton.jit(
    do_not_specialize=["query_starts", "context_lens", "window", "num_decodes", "num_sequences", "most", "at_once"]
)
def choose_splits(
    choice, query_starts, context_lens, window, num_decodes, num_sequences, most, at_once,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, OVERHEAD: tl.constexpr,
    OPTIONS: tl.constexpr,
):  # fmt: skip
    """For `prefill`: the splits of the longest context, and the tiles of keys in each, with which it ends soonest.

    Programs run in waves of `at_once`, and each takes as long as its tiles of keys and OVERHEAD more.
    """
    longest = 1
    for sequence in range(num_decodes, num_sequences):
        count = tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence)
        longest = tl.maximum(longest, tl.cdiv(tl.minimum(tl.load(context_lens + sequence), window + count), KEYS))
    splits = tl.minimum(1 + tl.arange(0, OPTIONS), most)
    shares, programs = tl.cdiv(longest, splits), tl.zeros([OPTIONS], tl.int32)
    for sequence in range(num_decodes, num_sequences):
        count = tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence)
        tiles = tl.cdiv(tl.minimum(tl.load(context_lens + sequence), window + count), KEYS)
        programs += KV_HEADS * tl.cdiv(count * GROUP, ROWS) * ((tiles + shares - shares // 4 - 1) // shares)
    times = tl.cdiv(programs, at_once) * (shares + OVERHEAD)  # programs under a quarter of a share fill the gaps
    best = tl.min(tl.where(times == tl.min(times, 0), splits, most), 0)
    tl.store(choice, best)
    tl.store(choice + 1, tl.cdiv(longest, best))


@triton.jit(
    do_not_specialize=[
        "page_tables", "query_starts", "context_lens", "window", "num_decodes", "num_sequences", "table_stride",
        "sinks", "visible_ends",
    ]
)  # fmt: skip
def prefill(
    query, key_cache, value_cache, output, choice, key_rows, value_rows, page_tables, query_starts, context_lens,
    visible_ends, sinks, cap, scale, window, num_decodes, num_sequences, table_stride, query_stride, query_head_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, HEAD: tl.constexpr, HEAD_PAD: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr, LEAN: tl.constexpr, HAS_FP8: tl.constexpr,
    PARTIAL: tl.constexpr, AS_FLOAT16: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """A tile of rows for one KV head. A row is a token and a head of the group, so any group fills the tile.

    LEAN spends arithmetic to save registers: every tile of keys takes the masked loop, and little is kept through it.
    With a PARTIAL size, a program takes one split of the `choice`, and `output` gets partials as those of `decode`.
    `key_rows` and `value_rows` are None, or descriptors of the caches as matrices of [rows, HEAD].
    `sinks`, `cap` and `visible_ends` may each be None, and then leave no trace in the code.
    """
    if PARTIAL:
        splits = tl.load(choice)
        if tl.program_id(1) >= splits:
            return
    kv_head = tl.program_id(0) % KV_HEADS
    # Late tokens see the most keys, so they start first and the short tiles fill the gaps at the end.
    row_tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    sequence, beyond = num_decodes, num_sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = _first_tile(query_starts, middle, num_decodes, GROUP, ROWS) <= row_tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)
    first_row = (row_tile - _first_tile(query_starts, sequence, num_decodes, GROUP, ROWS)) * ROWS
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    cached = tl.load(context_lens + sequence) - count
    if first_row >= count * GROUP:
        return

    rows = first_row + tl.arange(0, ROWS)[:, None]
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    columns = tl.arange(0, HEAD_PAD)[None, :]
    inside = (rows < count * GROUP) & (columns < HEAD)
    if DEPTH == HEAD_PAD:
        queries = tl.load(query + tokens * query_stride + heads * query_head_stride + columns, inside, 0.0)
        if AS_FLOAT16:
            queries = _saturate_to_float16(queries)
    else:
        queries = query + tl.minimum(tokens, first_token + count - 1) * query_stride + heads * query_head_stride

    # Some row sees each of the keys [first, end), and every row sees all of the tiles [first_full, end_full).
    earliest = cached + first_row // GROUP
    end = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
    first = tl.maximum(earliest + 1 - window, 0)
    first_full = tl.cdiv(tl.maximum(end - window, 0), KEYS)
    end_full = tl.maximum((earliest + 1) // KEYS, first_full)
    if visible_ends is not None:  # they never fall, so the last row's is the furthest
        end = tl.load(visible_ends + first_token + (end - cached - 1))
    first_tile, end_tile = first // KEYS, tl.cdiv(end, KEYS)
    if PARTIAL:
        share = tl.maximum(tl.load(choice + 1), tl.cdiv(end_tile - first_tile, splits))
        used = tl.cdiv(end_tile - first_tile, share)
        if tl.program_id(1) >= used:
            return
        first_tile += tl.program_id(1) * share
        end_tile = tl.minimum(first_tile + share, end_tile)
        first_full = tl.minimum(tl.maximum(first_full, first_tile), end_tile)
        end_full = tl.minimum(tl.maximum(end_full, first_full), end_tile)

    table = page_tables + sequence.to(tl.int64) * table_stride
    peak, total, weighted = _empty_softmax(ROWS, HEAD_PAD)
    if LEAN:
        end_full = first_full
    elif key_rows is not None:
        for tile in range(first_full, end_full):
            row = (tl.load(table + tile * KEYS // BLOCK) * KV_HEADS + kv_head) * BLOCK + tile * KEYS % BLOCK
            scores = _capped(tl.dot(queries, tl.trans(key_rows.load([row, 0]))), cap)
            values = value_rows.load([row, 0])
            peak, total, weighted = _accumulate(scores, values, scale, peak, total, weighted, end, False)
    else:
        for tile in range(first_full, end_full):
            scores, values = _scores_and_values(
                queries, key_cache, value_cache, table, kv_head, tile * KEYS, first, end,
                KV_HEADS, BLOCK, HEAD, HEAD_PAD, KEYS, DEPTH, HAS_FP8, False, DESCRIPTORS,
            )  # fmt: skip
            scores = _capped(scores, cap)
            peak, total, weighted = _accumulate(scores, values, scale, peak, total, weighted, end, DEPTH < HEAD_PAD)

    own = tl.minimum(cached + rows // GROUP, end - 1)
    if visible_ends is not None:
        own_end = tl.load(visible_ends + first_token + tl.minimum(rows // GROUP, count - 1))
    num_full = end_full - first_full
    for edge in range(first_tile, end_tile - num_full):
        start = tl.where(edge < first_full, edge, edge + num_full) * KEYS
        scores, values = _scores_and_values(
            queries, key_cache, value_cache, table, kv_head, start, first, end,
            KV_HEADS, BLOCK, HEAD, HEAD_PAD, KEYS, DEPTH, HAS_FP8, True, DESCRIPTORS,
        )  # fmt: skip
        positions = _positions(start, first, end, KEYS, DESCRIPTORS)
        if LEAN:
            # The rows that see a key are a run, so the bounds go with the keys and no row has to keep its own.
            run_start = (positions - cached) * GROUP - first_row
            tile_rows = tl.arange(0, ROWS)[:, None]
            is_due = tile_rows >= run_start if visible_ends is None else positions < own_end
            seen = is_due & (tile_rows < run_start + tl.minimum(window, end) * GROUP)
        else:
            is_due = positions <= own if visible_ends is None else positions < own_end
            seen = is_due & (positions > own - window)
        scores = tl.where(seen, _capped(scores, cap), float("-inf"))
        peak, total, weighted = _accumulate(scores, values, scale, peak, total, weighted, end, DEPTH < HEAD_PAD)

    if LEAN:
        # This adds zero, which the compiler cannot know, so it works the rows out again in place of keeping them.
        first_row += (tl.load(query_starts + sequence, volatile=True) - first_token) * ROWS
        rows = first_row + tl.arange(0, ROWS)[:, None]
        tokens = (first_token + rows // GROUP).to(tl.int64)
        heads = kv_head * GROUP + rows % GROUP
        inside = (rows < count * GROUP) & (columns < HEAD)
    if sinks is not None:
        own_sinks = sinks + kv_head * GROUP + (first_row + tl.arange(0, ROWS)) % GROUP
        peak, total, weighted = _add_sinks(own_sinks, peak, total, weighted)
    if PARTIAL:
        outputs = (tokens - num_decodes) * (KV_HEADS * GROUP) + heads
        partial, exists = output + (outputs * tl.num_programs(1) + tl.program_id(1)) * PARTIAL, rows < count * GROUP
        tl.store(partial + columns, weighted, inside)
        tl.store(partial + HEAD, peak[:, None], exists)
        tl.store(partial + HEAD + 1, total[:, None], exists)
        tl.store(partial + HEAD + 2, used.to(tl.float32), exists)
    else:
        tl.store(output + (tokens * (KV_HEADS * GROUP) + heads) * HEAD + columns, weighted / total[:, None], inside)
