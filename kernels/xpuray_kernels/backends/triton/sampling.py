"""Launches sampling: two kernels when every row is greedy, and three otherwise."""

import torch
from torch import Tensor

from xpuray_kernels.backends.triton.jit import sampling as kernels
from xpuray_kernels.backends.triton.tiles import Tiles, count_tiles, padded
from xpuray_kernels.ops.interface import SamplingInputs


def find_peaks(logits: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """[rows, parts]: the highest logit in each part of a row, and its column."""
    (rows, vocabulary), part = logits.shape, tiles.sample_part
    peaks = logits.new_empty((rows, count_tiles(vocabulary, part)), dtype=torch.float32)
    peak_ids, warps = torch.empty_like(peaks, dtype=torch.int32), tiles.warps(part // 2)
    kernels.find_peaks[tuple(peaks.shape)](logits, peaks, peak_ids, logits.stride(0), vocabulary, part, num_warps=warps)
    return peaks, peak_ids


def sample(logits: Tensor, inputs: SamplingInputs | None, tiles: Tiles) -> Tensor:
    rows, vocabulary = logits.shape
    part = tiles.sample_part
    parts, part_warps = count_tiles(vocabulary, part), tiles.warps(part // 2)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    peaks, peak_ids = find_peaks(logits, tiles)
    if inputs is None:
        kernels.pick_greedy[(rows,)](peaks, peak_ids, tokens, parts, padded(parts), num_warps=1)
        return tokens

    # The settings may be columns of one table.
    temperature, min_p, top_k, top_p, seeds, positions = (
        column.contiguous()
        for column in (inputs.temperature, inputs.min_p, inputs.top_k, inputs.top_p, inputs.seeds, inputs.positions)
    )
    winners, winner_ids = torch.empty_like(peaks), torch.empty_like(peak_ids)
    kernels.find_winners[(rows, parts)](
        logits, peaks, peak_ids, winners, winner_ids, temperature, min_p, seeds, positions, logits.stride(0),
        vocabulary, part, parts, padded(parts), num_warps=part_warps,
    )  # fmt: skip
    kernels.pick_drawn[(rows,)](
        logits, peaks, peak_ids, winners, winner_ids, tokens,
        temperature, min_p, top_k, top_p, seeds, positions, logits.stride(0),
        vocabulary, parts, padded(parts), tiles.sample_tile, num_warps=tiles.warps(tiles.sample_tile),
    )  # fmt: skip
    return tokens
