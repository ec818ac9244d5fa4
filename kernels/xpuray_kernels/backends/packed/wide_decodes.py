"""Decodes of several tokens: a sequence's keys and values are gathered once, for two matrix products."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xpuray_kernels.ops.interface import Batch, KVCache

_GATHER_BYTES = 1 << 20  # short sequences go together until their keys take this much, and so stay in the CPU's cache


@dataclass(frozen=True)
class Gather:
    """Neighbouring sequences, padded to the pages of the longest."""

    tokens: slice
    num_sequences: int
    key_rows: Tensor  # [sequences * kv_heads * head_size * pages]
    value_rows: Tensor  # [sequences * kv_heads * places]
    hidden: tuple[NDArray[np.intp], ...]  # the sequence, token and place of each score that must not count


def plan(batch: Batch, cache: KVCache, window: int | None) -> list[Gather]:
    lengths, size = batch.context_lens.numpy(), cache.block_size
    firsts = np.maximum(lengths - (window + batch.decode_width - 1), 0) if window else np.zeros_like(lengths)
    counts = ((lengths - 1) // size - firsts // size + 1).tolist()
    most_pages = _GATHER_BYTES // cache.keys[0].nbytes
    gathers, start = [], 0
    for stop in range(1, len(counts) + 1):
        if stop == len(counts) or max(counts[start : stop + 1]) * (stop + 1 - start) > most_pages:
            gathers.append(_gather(slice(start, stop), batch, firsts, max(counts[start:stop]), cache, window))
            start = stop
    return gathers


def attend(query: Tensor, cache: KVCache, gathers: list[Gather], scale: float) -> Tensor:
    _, kv_heads, head_size, block_size = cache.keys.shape
    output, group = query.new_empty(query.shape), query.shape[1] // kv_heads
    for each in gathers:
        shape, products = (each.num_sequences, -1, kv_heads, group, head_size), each.num_sequences * kv_heads
        queries = (query[each.tokens] * scale).view(shape).transpose(1, 2)
        keys = cache.keys.view(-1, block_size).index_select(0, each.key_rows).view(products, head_size, -1)
        scores = torch.bmm(queries.reshape(products, -1, head_size), keys)
        sequences, tokens, places = each.hidden
        scores.numpy().reshape(*queries.shape[:4], -1)[sequences, :, tokens, :, places] = -np.inf
        values = cache.values.view(-1, head_size).index_select(0, each.value_rows).view(products, -1, head_size)
        result = torch.bmm(torch.softmax(scores, -1, out=scores), values)
        output[each.tokens].view(shape).copy_(result.view(queries.shape).transpose(1, 2))
    return output


def _gather(
    rows: slice, batch: Batch, all_firsts: NDArray[np.int32], num_pages: int, cache: KVCache, window: int | None
) -> Gather:
    _, kv_heads, head_size, size = cache.keys.shape
    width, firsts, lengths = batch.decode_width, all_firsts[rows, None], batch.context_lens.numpy()[rows, None]
    positions = firsts // size * size + np.arange(num_pages * size)
    # A weight of zero does not stop a NaN, so a hidden place reads the value of one that was written.
    written = positions.clip(firsts, lengths - 1)
    pages = np.take_along_axis(batch.page_tables.numpy()[rows], written // size, 1).astype(np.int64)
    heads = pages[:, None] * kv_heads + np.arange(kv_heads)[:, None]  # [sequences, kv_heads, places]
    key_rows = heads[:, :, None, ::size] * head_size + np.arange(head_size)[:, None]
    value_rows = heads * size + written[:, None] % size

    keys, own = positions[:, None], (lengths + np.arange(-width, 0))[:, :, None]
    hidden = (keys > (own if batch.is_causal else own[:, -1:])) | (keys <= own - (window or lengths.max()))
    indices = torch.from_numpy(key_rows.reshape(-1)), torch.from_numpy(value_rows.reshape(-1))
    return Gather(slice(rows.start * width, rows.stop * width), len(lengths), *indices, hidden.nonzero())
