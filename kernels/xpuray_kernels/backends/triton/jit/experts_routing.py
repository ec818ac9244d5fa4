# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""Sends tokens to their experts, and sums what comes back.

A pair is a token with one of its choices, and is numbered token * PER_TOKEN + choice.
"""

import triton
import triton.language as tl

_INDEX_MASK = tl.constexpr((1 << 13) - 1)  # the bits that are 0 in a 16-bit number made float32


@triton.jit
def _keys(logits, experts, COUNT: tl.constexpr):
    """Distinct integers in the order of preference, whatever the logits are, and one below them all."""
    bits = tl.where(logits == 0, 0, logits.to(tl.float32).to(tl.int32, bitcast=True))
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    if logits.dtype != tl.float32:
        keys, lowest = ordered >> 13 << 13, tl.full([], -(1 << 31), tl.int32)
    else:
        keys, lowest = ordered.to(tl.int64) << 13, tl.full([], -(1 << 44), tl.int64)
    return tl.where(experts < COUNT, keys | (~experts & _INDEX_MASK), lowest), lowest


@triton.jit
def _find_expert(logits, choice, COUNT: tl.constexpr, COUNT_PAD: tl.constexpr):
    experts = tl.arange(0, COUNT_PAD)
    keys, lowest = _keys(tl.load(logits + experts, experts < COUNT, 0.0), experts, COUNT)
    best = tl.max(keys, 0)
    for _ in range(choice):
        best = tl.max(tl.where(keys < best, keys, lowest), 0)
    return (~best & _INDEX_MASK).to(tl.int64)


@triton.jit
def _route(
    logits, chosen, shares, expert_scales,
    COUNT: tl.constexpr, COUNT_PAD: tl.constexpr, PER_TOKEN: tl.constexpr, NORMALIZES: tl.constexpr,
):  # fmt: skip
    """Writes one token's experts, the best first, and their shares of its result."""
    experts = tl.arange(0, COUNT_PAD)
    values = tl.load(logits + experts, experts < COUNT, float("-inf"))
    keys, lowest = _keys(values, experts, COUNT)
    choices = tl.full([COUNT_PAD], PER_TOKEN, tl.int32)
    for choice in range(PER_TOKEN):
        is_best = keys == tl.max(keys, 0)
        choices, keys = tl.where(is_best, choice, choices), tl.where(is_best, lowest, keys)
    is_chosen = choices < PER_TOKEN
    odds = tl.exp(values.to(tl.float32) - tl.max(values.to(tl.float32), 0))
    if NORMALIZES:
        odds = tl.where(is_chosen, odds, 0.0)
    tl.store(chosen + choices, experts, is_chosen)
    parts = odds / tl.sum(odds, 0)
    if expert_scales is not None:
        parts *= tl.load(expert_scales + experts, experts < COUNT, 0.0).to(tl.float32)
    tl.store(shares + choices, parts, is_chosen)


@triton.jit
def route_tokens(
    logits, chosen, shares, logit_stride, expert_scales,
    COUNT: tl.constexpr, COUNT_PAD: tl.constexpr, PER_TOKEN: tl.constexpr, NORMALIZES: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    first = token * PER_TOKEN
    logits += token * logit_stride
    _route(logits, chosen + first, shares + first, expert_scales, COUNT, COUNT_PAD, PER_TOKEN, NORMALIZES)


@triton.jit(do_not_specialize=["num_tokens", "block_size"])
def sort_pairs(chosen, members, blocks, num_tokens, block_size, PER_TOKEN: tl.constexpr, TILE: tl.constexpr):
    """A program lists one expert's pairs in its row of `members`, and cuts them into blocks.

    A block is (expert, first place in `members`, pairs from there on). The experts before this one fill at most a
    block for each of their pairs, and at most one partial block each. So no program waits for another's count, and the
    blocks that turn out to be spare are empty.
    """
    expert, pairs = tl.program_id(0), num_tokens * PER_TOKEN
    row = expert * num_tokens
    count, earlier = 0, tl.zeros([TILE], tl.int32)
    for first in range(0, pairs, TILE):
        places = first + tl.arange(0, TILE)
        # `chosen` is padded, so that loads can be wide.
        owners = tl.load(chosen + places, places < (pairs + 15) // 16 * 16, 0)
        is_own = (owners == expert) & (places < pairs)
        earlier += ((owners < expert) & (places < pairs)).to(tl.int32)
        tl.store(members + row + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, places, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    start = tl.sum(earlier, 0)
    first_block = tl.minimum(start, start // block_size + expert)
    own_blocks = tl.minimum(start + count, (start + count) // block_size + expert + 1) - first_block
    for first in range(0, own_blocks, 128):
        indices = first + tl.arange(0, 128)
        entries, inside = blocks + 3 * (first_block + indices), indices < own_blocks
        tl.store(entries, expert, inside)
        tl.store(entries + 1, row + indices * block_size, inside)
        tl.store(entries + 2, count - indices * block_size, inside)


@triton.jit
def sum_pairs(outputs, shares, mixed, HIDDEN: tl.constexpr, PER_TOKEN: tl.constexpr, TILE: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + choice
        total += tl.load(shares + pair) * tl.load(outputs + pair * HIDDEN + columns, columns < HIDDEN).to(tl.float32)
    tl.store(mixed + token * HIDDEN + columns, total, columns < HIDDEN)
