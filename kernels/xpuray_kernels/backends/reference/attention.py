"""Paged attention as a gather and torch's fused attention.

A plan says which slots each call reads. It names only slots that were written, since a mask does not stop a NaN.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from xpuray_kernels.backends.reference.scores import attend_by_scores
from xpuray_kernels.ops.interface import Batch, KVCache

# Bytes of keys that one call gathers. A CPU is quickest when they stay in its cache; a GPU, when calls are few.
_CPU_GATHER_BYTES = 2 << 20
_GPU_GATHER_BYTES = 256 << 20
# Reading this many slots in vain costs about as much as another call.
_PADDING_SLOTS = 256
# Queries of one masked call: this bounds the mask, and the work on keys that are hidden from most of its rows.
_MASKED_QUERIES = 512
_LARGEST_FP8 = 448.0


@dataclass(frozen=True)
class Read:
    """One attention call: several decodes padded to one length, or a run of one sequence's tokens."""

    tokens: slice | Tensor  # of decodes, the sequences
    slots: slice | Tensor
    num_decodes: int  # 0 for a run
    mask: Tensor | None  # added to the scores; a run without one is plainly causal
    decode_width: int = 1


def to_cache(x: Tensor, cache: KVCache) -> Tensor:
    if cache.keys.dtype != torch.uint8:
        return x
    return x.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)


def _from_cache(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype != torch.uint8:
        return x
    # In the places of a float16's fields, the bits mean a 256th of the value. On a CPU torch's cast is slower.
    bits = x.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).to(dtype).mul_(256)


def plan(batch: Batch, context_lens: list[int], cache: KVCache, window: int | None, dtype: torch.dtype) -> list[Read]:
    spans = [_span(length, batch, window) for length in context_lens[: batch.num_decodes]]
    reads = []
    for group in _similar_spans(spans, _gather_slots(cache, dtype)):
        longest, padded = spans[group[0]], spans[group[0]] != spans[group[-1]]
        reads.append(_decodes(batch, _rows(sorted(group), batch), longest, padded, cache, window, dtype))
    token = batch.num_decodes
    for sequence in range(batch.num_decodes, len(context_lens)):
        count = batch.host_query_lens[sequence]
        table, length = batch.page_tables[sequence], context_lens[sequence]
        reads.extend(_runs(table, token, count, length, cache, window, dtype, batch.visible_ends))
        token += count
    return reads


def plan_any_lengths(batch: Batch, cache: KVCache, window: int | None, dtype: torch.dtype) -> Iterator[Read]:
    """For a graph: each decode is padded to the most that its table can hold."""
    span = _span(batch.page_tables.shape[1] * cache.block_size, batch, window)
    step = max(1, _gather_slots(cache, dtype) // span)
    for first in range(0, batch.num_decodes, step):
        yield _decodes(batch, slice(first, min(first + step, batch.num_decodes)), span, True, cache, window, dtype)


def attend(
    query: Tensor, cache: KVCache, reads: Iterable[Read], scale: float, sinks: Tensor | None, soft_cap: float | None
) -> Tensor:
    _, kv_heads, head_size = cache.keys.shape
    grouped: Tensor = query.unflatten(1, (kv_heads, -1))  # [tokens, kv_heads, group, head_size]
    output = grouped.new_empty(grouped.shape)
    for read in reads:
        keys, values = (_from_cache(_take(x, read.slots), query.dtype) for x in (cache.keys, cache.values))
        if read.num_decodes:
            shape = (read.num_decodes, -1, kv_heads, head_size)
            keys, values = keys.view(shape).transpose(1, 2), values.view(shape).transpose(1, 2)
            _attend_decodes(grouped, keys, values, read, scale, sinks, soft_cap, output)
        elif sinks is not None or soft_cap:
            queries, keys, values = _take(grouped, read.tokens), keys.transpose(0, 1), values.transpose(0, 1)
            result = attend_by_scores(queries.permute(1, 2, 0, 3), keys, values, read.mask, scale, sinks, soft_cap)
            output[read.tokens] = result.permute(2, 0, 1, 3)
        else:
            # KV heads stand in for the batch, and a stride of 0 shares each among its group.
            queries, shape = _take(grouped, read.tokens), (-1, -1, grouped.shape[2], -1)
            keys, values = (x.unsqueeze(2).expand(shape).permute(1, 2, 0, 3) for x in (keys, values))
            output[read.tokens] = scaled_dot_product_attention(
                queries.permute(1, 2, 0, 3), keys, values, read.mask, is_causal=read.mask is None, scale=scale
            ).permute(2, 0, 1, 3)
    return output.flatten(1, 2)


def _attend_decodes(
    grouped: Tensor, keys: Tensor, values: Tensor, read: Read, scale: float, sinks: Tensor | None,
    soft_cap: float | None, output: Tensor,
) -> None:  # fmt: skip
    """A sequence's tokens and the heads of a group stand in for query positions, so each key is read once."""
    width = read.decode_width
    if sinks is not None or soft_cap:
        queries = _take(grouped.unflatten(0, (-1, width)), read.tokens).permute(0, 2, 3, 1, 4)
        mask = None if read.mask is None else read.mask.unsqueeze(1)
        result = attend_by_scores(queries, keys, values, mask, scale, sinks, soft_cap)
        output.unflatten(0, (-1, width))[read.tokens] = result.permute(0, 3, 1, 2, 4)
        return
    if width == 1:
        queries = _take(grouped, read.tokens)
        output[read.tokens] = scaled_dot_product_attention(queries, keys, values, read.mask, scale=scale)
        return
    queries = _take(grouped.unflatten(0, (-1, width)), read.tokens).transpose(1, 2)
    assert read.mask is not None
    mask = read.mask.repeat_interleave(grouped.shape[2], dim=2)
    result = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, mask, scale=scale)
    output.unflatten(0, (-1, width))[read.tokens] = result.unflatten(2, (width, -1)).transpose(1, 2)


def _span(length: int, batch: Batch, window: int | None) -> int:
    """How many keys some token of a decode sees."""
    return length if window is None else min(length, window + batch.decode_width - 1)


def _take(x: Tensor, rows: slice | Tensor) -> Tensor:
    return x[rows] if isinstance(rows, slice) else x.index_select(0, rows)


def _gather_slots(cache: KVCache, dtype: torch.dtype) -> int:
    limit = _CPU_GATHER_BYTES if cache.keys.is_cpu else _GPU_GATHER_BYTES
    return limit // (cache.keys.stride(0) * dtype.itemsize)


def _similar_spans(spans: list[int], max_slots: int) -> list[list[int]]:
    """Groups of indices, each from its longest span to its shortest."""
    groups: list[list[int]] = []
    for index in sorted(range(len(spans)), key=lambda index: -spans[index]):
        if groups:
            longest = spans[groups[-1][0]]
            close = longest - spans[index] <= max(_PADDING_SLOTS, longest // 8)
            if close and longest * (len(groups[-1]) + 1) <= max_slots:
                groups[-1].append(index)
                continue
        groups.append([index])
    return groups


def _rows(ascending: list[int], batch: Batch) -> slice | Tensor:
    if ascending[-1] - ascending[0] == len(ascending) - 1:
        return slice(ascending[0], ascending[-1] + 1)
    return torch.tensor(ascending).to(batch.context_lens.device, non_blocking=True)


def _decodes(
    batch: Batch, rows: slice | Tensor, span: int, padded: bool, cache: KVCache, window: int | None, dtype: torch.dtype
) -> Read:
    lengths, width = _take(batch.context_lens, rows).unsqueeze(1), batch.decode_width
    positions = torch.arange(span, device=lengths.device).expand(len(lengths), span)
    if window is not None:
        positions = positions + (lengths - (window + width - 1)).clamp_(min=0)
    mask = None
    if width > 1:
        keys, ends = positions[:, None, None], lengths[:, None, None]
        own = ends + torch.arange(-width, 0, device=ends.device)[:, None]
        hidden = keys > own if batch.is_causal else (keys >= ends).expand(-1, -1, width, -1)
        mask = _hide(hidden if window is None else hidden | (keys <= own - window), dtype)
    elif padded:
        mask = _hide(positions >= lengths, dtype)[:, None, None]
    if padded:
        positions = torch.minimum(positions, lengths - 1)
    return Read(rows, _slots(_take(batch.page_tables, rows), positions, cache), len(lengths), mask, width)


def _runs(
    table: Tensor, token: int, count: int, length: int, cache: KVCache, window: int | None, dtype: torch.dtype,
    visible_ends: Tensor | None,
) -> Iterator[Read]:  # fmt: skip
    reach = window or length
    if count == length <= reach and visible_ends is None:
        positions = torch.arange(length, device=table.device)
        yield Read(slice(token, token + count), _slots(table, positions, cache), 0, None)
        return
    for first in range(length - count, length, _MASKED_QUERIES):
        size = min(_MASKED_QUERIES, length - first)
        start, stop = max(0, first - reach + 1), first + size if visible_ends is None else length
        positions = torch.arange(start, stop, device=table.device)
        own = positions[first - start :][:size, None]
        later = positions > own if visible_ends is None else positions >= visible_ends[token : token + size, None]
        mask = _hide(later | (positions <= own - reach), dtype)
        yield Read(slice(token, token + size), _slots(table, positions, cache), 0, mask)
        token += size


def _hide(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _slots(tables: Tensor, positions: Tensor, cache: KVCache) -> slice | Tensor:
    pages = tables.gather(-1, positions // cache.block_size).long()
    slots = (pages * cache.block_size + positions % cache.block_size).flatten()
    # On a CPU the values are at hand, and consecutive pages need no copy.
    if slots.is_cpu and bool((slots.diff() == 1).all()):
        return slice(int(slots[0]), int(slots[-1]) + 1)
    return slots
