# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Sampling with no sort. A row is cut into parts for the passes that every row needs.

Every filter keeps the tokens at or above some logit, the floor. The noise is fixed, so the winner above a low floor is
also the winner above any higher floor that keeps it: most rows only have to confirm their first winner.
"""

import triton
import triton.language as tl


@triton.jit
def _load(row, ids, vocabulary):
    return tl.load(row + ids, ids < vocabulary, float("-inf")).to(tl.float32)


@triton.jit
def _best(scores, ids):
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, ids, 0x7FFFFFFF), 0)


@triton.jit
def _best_of_parts(scores, ids, PARTS: tl.constexpr, PARTS_PAD: tl.constexpr):
    parts = tl.arange(0, PARTS_PAD)
    offsets = tl.program_id(0) * PARTS + parts
    return _best(tl.load(scores + offsets, parts < PARTS, float("-inf")), tl.load(ids + offsets, parts < PARTS, 0))


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _row_keys(seeds, positions):
    whole = tl.load(seeds + tl.program_id(0))
    position = tl.load(positions + tl.program_id(0)).to(tl.uint32)
    seed = _mix(whole.to(tl.uint32) + 0x3C6EF372)
    return _mix(seed ^ _mix(position + 0x1B873593)), _mix(_mix(seed ^ (whole >> 32).to(tl.uint32)) + position)


@triton.jit
def _gumbel(ids, first_key, second_key):
    """The noise of the reference backend."""
    bits = _mix(_mix(ids.to(tl.uint32) + first_key) ^ second_key) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * (1.0 / 2147483648.0), 1.0 - 1.0 / 16777216.0)
    # There is no portable log1p. Its series keeps the small uniforms, from which winners come, exact.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.03125, series, -tl.log(1.0 - uniform)))


@triton.jit
def _scores(logits, ids, floor, peak, temperature, first_key, second_key):
    """Scaled logits plus the noise, and -inf under the floor."""
    scores = (logits - peak) * (1.0 / temperature) + _gumbel(ids, first_key, second_key)
    return tl.where(logits >= floor, scores, float("-inf"))


@triton.jit
def _temperature_and_floor(temperatures, min_ps, peak):
    temperature = tl.maximum(tl.load(temperatures + tl.program_id(0)), 1e-20)
    return temperature, peak + temperature * tl.log(tl.load(min_ps + tl.program_id(0)))


@triton.jit
def _flip_negatives(bits):
    """Turns the bits of floats into integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _rank(logits):
    return _flip_negatives(logits.to(tl.int32, bitcast=True))


@triton.jit
def _midpoint(low, high):
    return (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _kth_largest(row, vocabulary, k, peak, TILE: tl.constexpr):
    lanes = tl.arange(0, TILE)
    lane_peaks = tl.full([TILE], float("-inf"), tl.float32)
    for start in range(0, vocabulary, TILE):
        lane_peaks = tl.maximum(lane_peaks, _load(row, start + lanes, vocabulary))
    # The kth largest of the lanes' peaks is a lower bound that needs no memory traffic.
    lane_ranks = _rank(lane_peaks)
    low = _rank(tl.full([], float("-inf"), tl.float32))
    high = _rank(peak)
    while low < high:
        pivot = _midpoint(low, high)
        enough = tl.sum((lane_ranks > pivot).to(tl.int32), 0) >= k
        low = tl.where(enough, pivot + 1, low)
        high = tl.where(enough, high, pivot)

    # For a small k the bound is the answer or just under it, so step up a few times before bisecting.
    high = _rank(peak)
    passes = 0
    while low < high:
        pivot = tl.where(passes < 3, low, _midpoint(low, high))
        counts = tl.zeros([TILE], tl.int32)
        next_up = tl.zeros([TILE], tl.int32) + high
        next_down = tl.zeros([TILE], tl.int32) + low
        for start in range(0, vocabulary, TILE):
            ranks = _rank(_load(row, start + lanes, vocabulary))
            counts += (ranks > pivot).to(tl.int32)
            next_up = tl.where(ranks > pivot, tl.minimum(next_up, ranks), next_up)
            next_down = tl.where(ranks > pivot, next_down, tl.maximum(next_down, ranks))
        enough = tl.sum(counts, 0) >= k
        low = tl.where(enough, tl.min(next_up, 0), low)
        high = tl.where(enough, high, tl.max(next_down, 0))
        passes += 1
    return _flip_negatives(low).to(tl.float32, bitcast=True)


@triton.jit
def _share_above(row, vocabulary, logit, floor, peak, temperature, TILE: tl.constexpr):
    """The share of the mass from `floor` up that is strictly above `logit`, and the least logit in that share."""
    total = tl.zeros([TILE], tl.float32)
    above = tl.zeros([TILE], tl.float32)
    next_up = tl.zeros([TILE], tl.float32) + peak
    for start in range(0, vocabulary, TILE):
        logits = _load(row, start + tl.arange(0, TILE), vocabulary)
        weights = tl.exp((logits - peak) * (1.0 / temperature))
        total += tl.where(logits >= floor, weights, 0.0)
        above += tl.where(logits > logit, weights, 0.0)
        next_up = tl.where(logits > logit, tl.minimum(next_up, logits), next_up)
    return tl.sum(above, 0) / tl.sum(total, 0), tl.min(next_up, 0)


@triton.jit
def _winner(row, vocabulary, floor, peak, temperature, first_key, second_key, TILE: tl.constexpr):
    best = tl.full([TILE], float("-inf"), tl.float32)
    best_ids = tl.zeros([TILE], tl.int32)
    for start in range(0, vocabulary, TILE):
        ids = start + tl.arange(0, TILE)
        scores = _scores(_load(row, ids, vocabulary), ids, floor, peak, temperature, first_key, second_key)
        best_ids = tl.where(scores > best, ids, best_ids)
        best = tl.maximum(best, scores)
    _, token = _best(best, best_ids)
    return token


@triton.jit(do_not_specialize=["logits", "row_stride"])
def find_peaks(logits, peaks, peak_ids, row_stride, VOCABULARY: tl.constexpr, PART: tl.constexpr):
    ids = tl.program_id(1) * PART + tl.arange(0, PART)
    values = _load(logits + tl.program_id(0).to(tl.int64) * row_stride, ids, VOCABULARY)
    # A maximum may drop a NaN, so it travels as +inf, which spoils the row all the same.
    peak, token = _best(tl.where(values == values, values, float("inf")), ids)
    part = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + part, peak)
    tl.store(peak_ids + part, token)


@triton.jit
def pick_greedy(peaks, peak_ids, tokens, PARTS: tl.constexpr, PARTS_PAD: tl.constexpr):
    peak, token = _best_of_parts(peaks, peak_ids, PARTS, PARTS_PAD)
    tl.store(tokens + tl.program_id(0), tl.where(tl.abs(peak) < float("inf"), token, -1))


@triton.jit(do_not_specialize=["logits", "temperatures", "min_ps", "seeds", "positions", "row_stride"])
def find_winners(
    logits, peaks, peak_ids, winners, winner_ids, temperatures, min_ps, seeds, positions, row_stride,
    VOCABULARY: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, PARTS_PAD: tl.constexpr,
):  # fmt: skip
    """Each part's winner under min_p alone."""
    ids = tl.program_id(1) * PART + tl.arange(0, PART)
    values = _load(logits + tl.program_id(0).to(tl.int64) * row_stride, ids, VOCABULARY)
    peak, _ = _best_of_parts(peaks, peak_ids, PARTS, PARTS_PAD)
    temperature, floor = _temperature_and_floor(temperatures, min_ps, peak)
    first_key, second_key = _row_keys(seeds, positions)
    score, token = _best(_scores(values, ids, floor, peak, temperature, first_key, second_key), ids)
    part = tl.program_id(0) * PARTS + tl.program_id(1)
    tl.store(winners + part, score)
    tl.store(winner_ids + part, token)


@triton.jit(
    do_not_specialize=["logits", "temperatures", "min_ps", "top_ks", "top_ps", "seeds", "positions", "row_stride"]
)
def pick_drawn(
    logits, peaks, peak_ids, winners, winner_ids, tokens,
    temperatures, min_ps, top_ks, top_ps, seeds, positions, row_stride,
    VOCABULARY: tl.constexpr, PARTS: tl.constexpr, PARTS_PAD: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Takes the row's winner, and while top_k or top_p rejects it, raises the floor and finds the next."""
    index = tl.program_id(0)
    peak, token = _best_of_parts(peaks, peak_ids, PARTS, PARTS_PAD)
    sound = tl.abs(peak) < float("inf")
    if sound & (tl.load(temperatures + index) > 0):
        row = logits + index.to(tl.int64) * row_stride
        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        temperature, floor = _temperature_and_floor(temperatures, min_ps, peak)
        first_key, second_key = _row_keys(seeds, positions)
        _score, token = _best_of_parts(winners, winner_ids, PARTS, PARTS_PAD)
        logit = _load(row, token, VOCABULARY)
        # No filter rejects the peak, and the floor only rises towards it, so the loop ends.
        pending = logit < peak
        if pending & (top_k > 0) & (top_k < VOCABULARY):
            floor = tl.maximum(floor, _kth_largest(row, VOCABULARY, top_k, peak, TILE))
        while pending:
            pending = logit < floor
            raised = floor
            if (logit >= floor) & (top_p < 1):
                share, raised = _share_above(row, VOCABULARY, logit, floor, peak, temperature, TILE)
                pending = share >= top_p
            if pending:
                token = _winner(row, VOCABULARY, raised, peak, temperature, first_key, second_key, TILE)
                logit = _load(row, token, VOCABULARY)
                pending = (logit >= raised) & (logit < peak)
    tl.store(tokens + index, tl.where(sound, token, -1))
