# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Sampling from shards of the vocabulary. `ops/candidates.py` describes the table.

Each part of a shard has candidates of its own, and the shard's are the candidates among those.
"""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.sampling import _best, _best_of_parts, _gumbel, _midpoint, _row_keys
from xpuray_kernels.ops import candidates

_UNITS_PER_NAT = tl.constexpr(candidates.UNITS_PER_NAT)
_MAX_DEPTH = tl.constexpr(float(candidates.MAX_DEPTH))
_MAX_COUNT = tl.constexpr(float(candidates.MAX_COUNT))
_INF = tl.constexpr(0x7F800000)  # as a key, and as bits
_MINUS_INF_BITS = tl.constexpr(-0x00800000)
_LOWEST = tl.constexpr(-0x7FFFFFFF)


@triton.jit
def _keys(bits):
    """Integers in the order of the floats, with one key for both zeros."""
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _bits(key):
    return tl.where(key < 0, ~(-key ^ 0x7FFFFFFF), key)


@triton.jit
def _floor(keys, amounts, wanted):
    """The highest key at and above which the amounts come to `wanted`, or else the lowest key."""
    low, high = tl.min(keys, 0), tl.max(keys, 0)
    while low < high:
        pivot = _midpoint(low, high)
        enough = tl.sum(tl.where(keys > pivot, amounts, 0), 0).to(tl.float32) >= wanted
        low = tl.where(enough, pivot + 1, low)
        high = tl.where(enough, high, pivot)
    return low


@triton.jit
def _depths(bits, peak_key, scale):
    depths = (_bits(peak_key).to(tl.float32, bitcast=True) - bits.to(tl.float32, bitcast=True)) * scale
    return tl.where(depths < _MAX_DEPTH, depths, _MAX_DEPTH).to(tl.int32)


@triton.jit
def _weights(depths):
    """The same integers as the reference's."""
    nats = (depths & 0xFFFFFF).to(tl.int64) * 744261118 >> 24
    series = 26630 - (2958 * nats >> 30)
    series = 213044 - (series * nats >> 30)
    series = 1491308 - (series * nats >> 30)
    series = 8947848 - (series * nats >> 30)
    series = 44739242 - (series * nats >> 30)
    series = 178956970 - (series * nats >> 30)
    series = 536870912 - (series * nats >> 30)
    series = 1073741824 - (series * nats >> 30)
    series = 1073741824 - (series * nats >> 30)
    return series >> tl.minimum(depths >> 24, 31).to(tl.int64)


@triton.jit
def _top_k(temperatures, top_ks):
    return tl.where(tl.load(temperatures + tl.program_id(0)) > 0, tl.load(top_ks + tl.program_id(0)), 1)


@triton.jit
def _load(row, places, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """From a run of sets of SIZE candidates."""
    at, mask = row + places // SIZE * (4 * SIZE + 1) + places % SIZE, places < COUNT
    bits, noise = tl.load(at, mask, _MINUS_INF_BITS), tl.load(at + SIZE, mask, 0)
    return bits, noise, tl.load(at + 2 * SIZE, mask, 0), tl.load(at + 3 * SIZE, mask, 0)


@triton.jit
def _store(at, bits, noise, ids, counts, mask, SIZE: tl.constexpr):
    tl.store(at, bits, mask)
    tl.store(at + SIZE, noise, mask)
    tl.store(at + 2 * SIZE, ids, mask)
    tl.store(at + 3 * SIZE, counts, mask)


@triton.jit
def _condense(table, bits, noise, ids, counts, temperatures, top_ks, rank, RANKS: tl.constexpr, SIZE: tl.constexpr):
    """Writes this program's RANKS sets of candidates, of which all but one are zeros."""
    words: tl.constexpr = 4 * SIZE + 1
    table += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * (RANKS * words)
    own, places = table + rank * words, tl.arange(0, SIZE)
    for other in range(RANKS):
        if other != rank:
            tl.store(table + other * words + tl.arange(0, 4 * SIZE), 0)
            tl.store(table + other * words + 4 * SIZE, 0)
    scale = _UNITS_PER_NAT / tl.maximum(tl.load(temperatures + tl.program_id(0)), 1e-20)
    tl.store(own + 4 * SIZE, scale.to(tl.int32, bitcast=True))

    top_k, keys = _top_k(temperatures, top_ks), _keys(bits)
    floor = _floor(keys, counts, tl.where((top_k > 0) & (top_k < SIZE), top_k, SIZE - 1).to(tl.float32))
    is_above = (keys > floor).to(tl.int32)
    _store(own + tl.cumsum(is_above, 0) - 1, bits, noise, ids, counts, keys > floor, SIZE)
    _store(own + places, _MINUS_INF_BITS, 0, 0, 0, (places >= tl.sum(is_above, 0)) & (places < SIZE - 2), SIZE)

    luck, token = _best(tl.where(keys == floor, noise, _LOWEST), ids)
    _store(own + SIZE - 2, _bits(floor), luck, token, tl.sum(tl.where(keys == floor, counts, 0), 0), None, SIZE)

    depths, is_rest = _depths(bits, tl.max(keys, 0), scale), (keys < floor) & (counts > 0)
    score, token = _best(tl.where(is_rest, noise - depths, _LOWEST), ids)
    is_winner = is_rest & (ids == token)
    depth = tl.sum(tl.where(is_winner, depths, 0), 0)
    masses = counts.to(tl.float32) * tl.exp2((depth - depths).to(tl.float32) * (1.0 / 16777216.0))
    count = tl.minimum(tl.sum(tl.where(is_rest, masses, 0.0), 0) + 0.5, _MAX_COUNT).to(tl.int32)
    _store(own + SIZE - 1, _bits(tl.max(tl.where(is_winner, keys, -_INF), 0)), score + depth, token, count, None, SIZE)


@triton.jit(do_not_specialize=["first_id", "rank"])
def place_peak(
    peaks, peak_ids, table, first_id, rank,
    PARTS: tl.constexpr, PARTS_PAD: tl.constexpr, RANKS: tl.constexpr, RANKS_PAD: tl.constexpr,
):  # fmt: skip
    peak, token = _best_of_parts(peaks, peak_ids, PARTS, PARTS_PAD)
    ranks = tl.arange(0, RANKS_PAD)
    at = table + tl.program_id(0) * RANKS + ranks
    tl.store(at, tl.where(ranks == rank, peak.to(tl.int32, bitcast=True), 0), ranks < RANKS)
    tl.store(at + tl.num_programs(0) * RANKS, tl.where(ranks == rank, token + first_id, 0), ranks < RANKS)


@triton.jit
def pick_peak(table, tokens, RANKS: tl.constexpr, RANKS_PAD: tl.constexpr):
    ranks = tl.arange(0, RANKS_PAD)
    at = table + tl.program_id(0) * RANKS + ranks
    keys = _keys(tl.load(at, ranks < RANKS, _MINUS_INF_BITS))
    peak, token = _best(keys, tl.load(at + tl.num_programs(0) * RANKS, ranks < RANKS, 0))
    tl.store(tokens + tl.program_id(0), tl.where(tl.abs(peak) < _INF, token, -1))


@triton.jit(do_not_specialize=["logits", "temperatures", "top_ks", "seeds", "positions", "row_stride", "first_id"])
def find_candidates(
    logits, table, temperatures, top_ks, seeds, positions, row_stride, first_id,
    WIDTH: tl.constexpr, PART: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(1) * PART + tl.arange(0, PART)
    row = logits + tl.program_id(0).to(tl.int64) * row_stride
    values = tl.load(row + columns, columns < WIDTH, float("-inf")).to(tl.float32)
    bits = tl.where(values == values, values.to(tl.int32, bitcast=True), _INF)
    first_key, second_key = _row_keys(seeds, positions)
    units = tl.where(tl.load(temperatures + tl.program_id(0)) > 0, _UNITS_PER_NAT, 0.0)
    ids = columns + first_id
    noise = (_gumbel(ids, first_key, second_key) * units).to(tl.int32)
    _condense(table, bits, noise, ids, (bits != _MINUS_INF_BITS).to(tl.int32), temperatures, top_ks, 0, 1, SIZE)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "rank"])
def merge_candidates(
    sets, table, temperatures, top_ks, rank,
    SETS: tl.constexpr, PART: tl.constexpr, RANKS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    row = sets + tl.program_id(0).to(tl.int64) * (SETS * (4 * SIZE + 1))
    bits, noise, ids, counts = _load(row, tl.program_id(1) * PART + tl.arange(0, PART), SETS * SIZE, SIZE)
    _condense(table, bits, noise, ids, counts, temperatures, top_ks, rank, RANKS, SIZE)


@triton.jit(do_not_specialize=["temperatures", "min_ps", "top_ks", "top_ps"])
def pick_candidate(
    table, tokens, temperatures, min_ps, top_ks, top_ps, RANKS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
):
    index = tl.program_id(0)
    row = table + index.to(tl.int64) * (RANKS * (4 * SIZE + 1))
    bits, noise, ids, counts = _load(row, tl.arange(0, TILE), RANKS * SIZE, SIZE)
    keys = _keys(bits)
    peak = tl.max(keys, 0)
    depths = _depths(bits, peak, tl.load(row + 4 * SIZE).to(tl.float32, bitcast=True))
    weights = _weights(depths)
    top_k, top_p = _top_k(temperatures, top_ks), tl.load(top_ps + index)
    is_kept = (counts > 0) & (weights.to(tl.float32) >= tl.load(min_ps + index) * 1073741824.0)
    if top_k > 0:
        is_kept &= keys >= _floor(keys, counts, top_k.to(tl.float32))
    if top_p < 1:
        masses = tl.where(is_kept, weights * counts, 0)
        is_kept &= keys >= _floor(keys, masses, tl.maximum(top_p * tl.sum(masses, 0).to(tl.float32), 1.0))
    _, token = _best(tl.where(is_kept, noise - depths, _LOWEST), ids)
    tl.store(tokens + index, tl.where(tl.abs(peak) < _INF, token, -1))
