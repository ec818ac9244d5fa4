"""Launches sampling from shards of the vocabulary: three kernels when every row is greedy, and else three or four."""

import torch
from torch import Tensor

from xpuray_kernels.backends.triton.jit import candidates as kernels
from xpuray_kernels.backends.triton.sampling import find_peaks
from xpuray_kernels.backends.triton.tiles import Tiles, count_tiles, padded
from xpuray_kernels.ops.candidates import Place, candidate_words
from xpuray_kernels.ops.interface import SamplingInputs


def find_candidates(logits: Tensor, inputs: SamplingInputs | None, place: Place, size: int, tiles: Tiles) -> Tensor:
    (rows, width), (first_id, rank, ranks) = logits.shape, place
    if inputs is None:
        peaks, peak_ids = find_peaks(logits, tiles)
        table, parts = peak_ids.new_empty(2, rows, ranks), peaks.shape[1]
        kernels.place_peak[(rows,)](
            peaks, peak_ids, table, first_id, rank, parts, padded(parts), ranks, padded(ranks), num_warps=1
        )
        return table

    temperature, top_k, seeds, positions = (
        column.contiguous() for column in (inputs.temperature, inputs.top_k, inputs.seeds, inputs.positions)
    )
    part, words = tiles.sample_part, candidate_words(size)
    parts = count_tiles(width, part)
    table = logits.new_empty((rows, parts, words), dtype=torch.int32)
    kernels.find_candidates[(rows, parts)](
        logits, table, temperature, top_k, seeds, positions, logits.stride(0), first_id,
        width, part, size, num_warps=tiles.warps(part),
    )  # fmt: skip
    while True:
        sets, count = table, table.shape[1]
        tile = min(part, padded(count * size))
        parts = count_tiles(count * size, tile)
        own, places = (rank, ranks) if parts == 1 else (0, 1)
        table = sets.new_empty(rows, parts * places, words)
        kernels.merge_candidates[(rows, parts)](
            sets, table, temperature, top_k, own, count, tile, places, size, num_warps=tiles.warps(tile)
        )
        if parts == 1:
            return table


def pick_candidate(table: Tensor, inputs: SamplingInputs | None, tiles: Tiles) -> Tensor:
    if inputs is None:
        _, rows, ranks = table.shape
        tokens = table.new_empty(rows, dtype=torch.int64)
        kernels.pick_peak[(rows,)](table, tokens, ranks, padded(ranks), num_warps=1)
        return tokens

    rows, ranks, words = table.shape
    tokens, size = table.new_empty(rows, dtype=torch.int64), words // 4
    filters = (column.contiguous() for column in (inputs.temperature, inputs.min_p, inputs.top_k, inputs.top_p))
    tile = padded(ranks * size)
    kernels.pick_candidate[(rows,)](table, tokens, *filters, ranks, size, tile, num_warps=tiles.warps(2 * tile))
    return tokens
