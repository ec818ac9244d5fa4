"""Launches attention: one kernel for a step's decodes, and one for its prompts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from xpuray_kernels.backends.triton.descriptor_rules import PREFETCH_STAGES, fits_descriptor
from xpuray_kernels.backends.triton.jit import attention as kernels
from xpuray_kernels.backends.triton.tiles import (
    MIN_DOT_SIZE,
    AttentionTile,
    Tiles,
    count_tiles,
    padded,
    register_options,
)
from xpuray_kernels.ops.interface import Batch, KVCache

_NO_WINDOW = 1 << 30
_LOG2_E = math.log2(math.e)
_MERGE_WIDENING = 4  # several tokens for each sequence would otherwise make too many small programs


def attend(
    query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None, tiles: Tiles,
    *, descriptors: bool = False,
) -> Tensor:  # fmt: skip
    output = query.new_empty(query.shape)
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    if batch.num_decodes < len(batch.host_query_lens):
        tile = _tile_for(query, tiles.narrow_prefill, tiles.prefill, tiles.broad_prefill, tiles.wide_prefill)
        tile = _with_descriptors(tile, cache, tiles) if descriptors else tile
        _prefill(query, cache, batch, scale * _LOG2_E, window, tiles, tile, output)
    if batch.num_decodes:
        tile = _tile_for(query, tiles.narrow_decode, tiles.decode, tiles.broad_decode, tiles.wide_decode)
        tile = _tall_enough(tile, batch.decode_width, query.shape[1] // cache.keys.shape[1], tiles)
        tile = _with_descriptors(tile, cache, tiles) if descriptors else tile
        _decode(query, cache, batch, scale * _LOG2_E, window, tiles, tile, output)
    return output


def _tile_for(
    query: Tensor, narrow: AttentionTile | None, usual: AttentionTile, broad: AttentionTile | None, wide: AttentionTile
) -> AttentionTile:
    """By dtype and head size. The fields of `Tiles` say what each of the four is for."""
    if query.itemsize > 2 or query.shape[2] > 256:
        return wide
    if query.shape[2] > 128:
        return broad or wide
    return narrow if narrow and query.shape[2] <= 64 else usual


def _tall_enough(tile: AttentionTile, decode_width: int, group: int, tiles: Tiles) -> AttentionTile:
    """A lone token's heads share one tile. Several tokens take the first that holds them, or several of the last."""
    if decode_width == 1:
        rows = max(tile.rows, padded(group))
        warps = min(tiles.max_warps, tile.warps * rows // tile.rows) if tile.lean else tile.warps
        return tile if rows == tile.rows else replace(tile, rows=rows, warps=warps)
    while tile.taller and tile.rows < decode_width * group:
        tile = tile.taller
    return tile


def _with_descriptors(tile: AttentionTile, cache: KVCache, tiles: Tiles) -> AttentionTile:
    """A descriptor covers rows of one page. A cache whose pages or rows do not suit that keeps pointers."""
    if cache.block_size < MIN_DOT_SIZE or not fits_descriptor(cache.keys):
        return tile
    # For NVIDIA, Triton 3.6 cannot pipeline a loop that makes descriptors.
    stages = 1 if tiles.kind == "cuda" else PREFETCH_STAGES
    return replace(tile, keys=min(tile.keys, cache.block_size), stages=stages, descriptors=True)


def _prefill(
    query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int, tiles: Tiles, tile: AttentionTile,
    output: Tensor,
) -> None:  # fmt: skip
    tokens, heads, head_size = query.shape
    kv_heads, sequences, decodes = cache.keys.shape[1], len(batch.host_query_lens), batch.num_decodes
    group, width = heads // kv_heads, max(MIN_DOT_SIZE, padded(head_size))
    row_tiles = (tokens - decodes) * group // tile.rows + sequences - decodes
    kernels.prefill[(row_tiles * kv_heads,)](
        query, cache.keys, cache.values, output,
        batch.page_tables, batch.query_starts.contiguous(), batch.context_lens.contiguous(),
        scale, window, decodes, sequences, batch.page_tables.stride(0), query.stride(0), query.stride(1),
        kv_heads, group, cache.block_size, head_size, width,
        tile.rows, tile.keys, tile.depth or width, tile.lean, tiles.has_fp8, DESCRIPTORS=tile.descriptors,
        num_warps=tile.warps, num_stages=tile.stages, **register_options(tile.large_registers),
    )  # fmt: skip


def _decode(
    query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int, tiles: Tiles, tile: AttentionTile,
    output: Tensor,
) -> None:  # fmt: skip
    """The lengths on the host play no part: a graph replays this for any. `decode_width` is only an upper bound."""
    _, heads, head_size = query.shape
    kv_heads, decodes, has_several = cache.keys.shape[1], batch.num_decodes, batch.decode_width > 1
    group, width = heads // kv_heads, max(MIN_DOT_SIZE, padded(head_size))
    tokens, row_tiles = len(query) if has_several else decodes, count_tiles(batch.decode_width * group, tile.rows)
    programs = decodes * kv_heads * row_tiles
    splits = max(1, min(tiles.max_splits, tiles.decode_programs // programs))
    # A split writes a partial for each row, so where keys are few, taller tiles gain less from it.
    cost = count_tiles(tile.rows, MIN_DOT_SIZE) if has_several else 1
    short_splits = max(1, min(tiles.short_splits, tiles.decode_programs // (programs * cost)))
    partial = head_size + 4  # room for three numbers more, in a size that keeps rows aligned
    partials = query.new_empty(tokens * heads * splits * partial if splits > 1 else 1, dtype=torch.float32)
    # Such a device turns FP8 into float16 directly, but into bfloat16 only by way of float16 and float32.
    as_float16 = tiles.has_fp8 and cache.keys.dtype == torch.uint8 and query.dtype == torch.bfloat16
    kernels.decode[(programs, splits)](
        query, cache.keys, cache.values, output, partials,
        batch.page_tables, batch.query_starts.contiguous(), batch.context_lens.contiguous(),
        scale, window, 0 if batch.is_causal else batch.decode_width, row_tiles,
        short_splits, count_tiles(tiles.split_keys, tile.keys),
        batch.page_tables.stride(0), query.stride(0), query.stride(1),
        kv_heads, group, cache.block_size, head_size, width,
        tile.rows, tile.keys, tile.depth or width, partial, has_several, as_float16, tiles.has_fp8,
        DESCRIPTORS=tile.descriptors, num_warps=tile.warps, num_stages=tile.stages,
        **register_options(tile.large_registers),
    )  # fmt: skip
    if splits > 1:
        rows = padded(tiles.short_splits)
        columns = min(width, tiles.merge_columns * _MERGE_WIDENING) if has_several else tiles.merge_columns
        kernels.merge[(tokens * heads, count_tiles(head_size, columns))](
            partials, output, splits, head_size, partial, rows, columns, num_warps=tiles.warps(rows * columns // 4)
        )
