"""Launches attention: one kernel for a step's decodes, and one for its prompts. Both split long contexts."""

import math
from dataclasses import replace
from typing import NamedTuple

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
_PARTIAL_EXTRA = 4  # room for three numbers after a head, in a size that keeps rows aligned
_MAX_PROMPT_SPLITS, _MERGED_PROMPT_SPLITS = 32, 4  # in all, and at a time
PROMPT_PARTIALS_BYTES = 96 << 20


class _Scoring(NamedTuple):
    """In the order of the kernels' arguments."""

    sinks: Tensor | None
    cap: float | None  # of scores that are not yet scaled
    scale: float  # with log2(e)
    window: int


def attend(
    query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None, tiles: Tiles,
    sinks: Tensor | None = None, soft_cap: float | None = None, *, descriptors: bool = False,
) -> Tensor:  # fmt: skip
    output = query.new_empty(query.shape)
    cap = soft_cap / scale if soft_cap else None
    scoring = _Scoring(sinks, cap, scale * _LOG2_E, min(window or _NO_WINDOW, _NO_WINDOW))
    if batch.num_decodes < len(batch.host_query_lens):
        choices = tiles.narrow_prefill, tiles.prefill, tiles.broad_prefill, tiles.widest_prefill, tiles.wide_prefill
        tile = _tile_for(query, *choices, needs_room=cap is not None or batch.visible_ends is not None)
        tile = _with_descriptors(tile, cache, tiles) if descriptors else tile
        _prefill(query, cache, batch, scoring, tiles, tile, output)
    if batch.num_decodes:
        choices = tiles.narrow_decode, tiles.decode, tiles.broad_decode, tiles.widest_decode, tiles.wide_decode
        tile = _tile_for(query, *choices, needs_room=cap is not None)
        tile = _tall_enough(tile, batch.decode_width, query.shape[1] // cache.keys.shape[1], tiles)
        tile = _with_descriptors(tile, cache, tiles) if descriptors else tile
        _decode(query, cache, batch, scoring, tiles, tile, output)
    return output


def _tile_for(
    query: Tensor, narrow: AttentionTile | None, usual: AttentionTile, broad: AttentionTile | None,
    widest: AttentionTile | None, wide: AttentionTile, *, needs_room: bool,
) -> AttentionTile:  # fmt: skip
    """By dtype and head size. The fields of `Tiles` say what each of the five is for.

    A cap or an image needs more registers, which a broad tile with a `depth` has to spare at smaller heads.
    """
    if query.itemsize > 2 or query.shape[2] > 512:
        return wide
    if query.shape[2] > 256:
        return widest or wide
    if query.shape[2] > 128 or (needs_room and broad and broad.depth):
        return broad or wide
    return narrow if narrow and query.shape[2] <= 64 else usual


def _depth(tile: AttentionTile, width: int) -> int:
    """A tile with a `depth` sums at least two parts, as only then do its warps share out the keys."""
    return max(MIN_DOT_SIZE, min(tile.depth, width // 2)) if tile.depth else width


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
    query: Tensor, cache: KVCache, batch: Batch, scoring: _Scoring, tiles: Tiles, tile: AttentionTile, output: Tensor
) -> None:
    tokens, heads, head_size = query.shape
    kv_heads, sequences, decodes = cache.keys.shape[1], len(batch.host_query_lens), batch.num_decodes
    group, width = heads // kv_heads, max(MIN_DOT_SIZE, padded(head_size))
    row_tiles = (tokens - decodes) * group // tile.rows + sequences - decodes
    starts, lengths = batch.query_starts.contiguous(), batch.context_lens.contiguous()
    window, ends = scoring.window, None if batch.visible_ends is None else batch.visible_ends.int().contiguous()
    splits, partial, target, choice = _most_splits(query, batch, window, tiles), 0, output, output
    if splits > 1:
        partial = head_size + _PARTIAL_EXTRA
        target = query.new_empty((tokens - decodes) * heads * splits * partial, dtype=torch.float32)
        scratch, entry = batch.lasting_scratch, ("triton", "splits", window, kv_heads, group, splits, tile)
        if entry not in scratch:
            scratch[entry] = starts.new_empty(2)
            kernels.choose_splits[(1,)](
                scratch[entry], starts, lengths, window, decodes, sequences, splits, tiles.prefill_programs,
                kv_heads, group, tile.rows, tile.keys, tiles.split_overhead, _MAX_PROMPT_SPLITS, num_warps=1,
            )  # fmt: skip
        choice = scratch[entry]
    kernels.prefill[(row_tiles * kv_heads, splits)](
        query, cache.keys, cache.values, target, choice, *_row_descriptors(cache, tile), batch.page_tables,
        starts, lengths, ends, *scoring, decodes, sequences, batch.page_tables.stride(0), *query.stride()[:2],
        kv_heads, group, cache.block_size, head_size, width,
        tile.rows, tile.keys, _depth(tile, width), tile.lean, tiles.has_fp8,
        partial, splits > 1 and _as_float16(query, cache, tiles), DESCRIPTORS=tile.descriptors,
        num_warps=tile.warps, num_stages=tile.stages, **register_options(tile.large_registers),
    )  # fmt: skip
    if splits > 1:
        kernels.merge[((tokens - decodes) * heads, 1)](
            target, output[decodes:], splits, head_size, partial, _MERGED_PROMPT_SPLITS, width,
            num_warps=tiles.warps(width),
        )  # fmt: skip


def _row_descriptors(cache: KVCache, tile: AttentionTile) -> list[object]:
    """Of the keys and of the values, where a tile is whole 16-bit rows of one page."""
    head_size = cache.keys.shape[-1]
    suits = cache.keys.itemsize == 2 and head_size == padded(head_size) and tile.keys <= cache.block_size
    if not tile.bulk or tile.descriptors or not suits or not fits_descriptor(cache.keys):
        return [None, None]
    from triton.tools.tensor_descriptor import TensorDescriptor  # Intel's Triton 3.3 lacks it

    shape = [cache.keys.numel() // head_size, head_size]
    return [TensorDescriptor(x, shape, [head_size, 1], [tile.keys, head_size]) for x in (cache.keys, cache.values)]


def _most_splits(query: Tensor, batch: Batch, window: int, tiles: Tiles) -> int:
    """Of a prompt's context, as memory allows. The device chooses how many it uses."""
    tokens, heads, head_size = query.shape
    # An image has rows enough, and so needs only the variant that the trial compiled.
    if batch.visible_ends is not None:
        return 1
    if (lengths := batch.host_context_lens) is not None:
        prompts = zip(lengths[batch.num_decodes :], batch.host_query_lens[batch.num_decodes :], strict=True)
        if min(window, max(length - count for length, count in prompts)) < tiles.long_context:
            return 1
    split_bytes = 4 * (tokens - batch.num_decodes) * heads * (head_size + _PARTIAL_EXTRA)
    return max(1, min(_MAX_PROMPT_SPLITS, tiles.max_splits, PROMPT_PARTIALS_BYTES // split_bytes))


def _as_float16(query: Tensor, cache: KVCache, tiles: Tiles) -> bool:
    """Such a device turns FP8 into float16 directly, but into bfloat16 only by way of float16 and float32."""
    return tiles.has_fp8 and cache.keys.dtype == torch.uint8 and query.dtype == torch.bfloat16


def _decode(
    query: Tensor, cache: KVCache, batch: Batch, scoring: _Scoring, tiles: Tiles, tile: AttentionTile, output: Tensor
) -> None:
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
    partial = head_size + _PARTIAL_EXTRA
    partials = query.new_empty(tokens * heads * splits * partial if splits > 1 else 1, dtype=torch.float32)
    kernels.decode[(programs, splits)](
        query, cache.keys, cache.values, output, partials,
        batch.page_tables, batch.query_starts.contiguous(), batch.context_lens.contiguous(),
        *scoring, 0 if batch.is_causal else batch.decode_width, row_tiles,
        short_splits, count_tiles(tiles.split_keys, tile.keys),
        batch.page_tables.stride(0), query.stride(0), query.stride(1),
        kv_heads, group, cache.block_size, head_size, width,
        tile.rows, tile.keys, _depth(tile, width), partial, has_several, _as_float16(query, cache, tiles),
        tiles.has_fp8, DESCRIPTORS=tile.descriptors, num_warps=tile.warps, num_stages=tile.stages,
        **register_options(tile.large_registers),
    )  # fmt: skip
    if splits > 1:
        rows = padded(tiles.short_splits)
        columns = min(width, tiles.merge_columns * _MERGE_WIDENING) if has_several else tiles.merge_columns
        kernels.merge[(tokens * heads, count_tiles(head_size, columns))](
            partials, output, splits, head_size, partial, rows, columns, num_warps=tiles.warps(rows * columns // 4)
        )
