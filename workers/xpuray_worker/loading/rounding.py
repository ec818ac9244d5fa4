"""Quantizes floating-point weights. A group's result depends on that group alone, not on the TP size or dtype."""

import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from xpuray_kernels.ops.quantized import FP4_GROUP_SIZES, Kind, decode_scales
from xpuray_worker.loading.packing import MIDPOINTS, Levels, Piece
from xpuray_worker.models.quantization.scheme import Scheme

FP8_LIMIT = 448.0
_E2M1_LIMIT = 6.0
_E2M1_BOUNDS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between one size and the next
_DUMMY_GLOBAL_SCALE = 2.0**-10

# Where a group's largest weight may be put, in steps from its end of the range. They stop short of clipping it:
# a search up to a whole step away finds less squared error, yet moves SmolLM2's logits further than no search at all.
_REACHES = (0.0, -0.4, -0.2, 0.2, 0.4)


def rounded_piece(
    read: Callable[[range], Tensor],
    height: int,
    width: int,
    columns: range,
    scheme: Scheme,
    *,
    searches: bool,
) -> Piece:
    """`columns` of rows that are `width` long. `read` gives any columns of them, in float32."""
    size = scheme.rounding_group_size(width)
    first = columns.start // size * size
    whole_groups = range(first, min(width, -(-columns.stop // size) * size))
    sources = np.arange(columns.start, columns.stop) - first
    if scheme.has_columns:  # dummy weights, which imitate act-order
        whole_groups = range(width)
        sources = np.random.default_rng(zlib.crc32(b"act-order")).permutation(width)[columns.start : columns.stop]

    def read_levels() -> Levels:
        weights = read(whole_groups)
        if padding := -len(whole_groups) % size:
            weights = torch.nn.functional.pad(weights, (0, padding))
        levels = _round(weights.view(height, -1, size), scheme, searches)
        values = levels.values.flatten(1)
        if scheme.has_columns:
            values = values.index_select(1, torch.from_numpy(sources).to(values.device))
        else:
            values = values[:, columns.start - first : columns.stop - first]
        zeros = None if levels.zeros is None else levels.zeros[..., 0]
        return Levels(values, levels.scales[..., 0], zeros, levels.row_scales)

    return Piece(scheme.kind, height, sources // size, read_levels)


def _round(groups: Tensor, scheme: Scheme, searches: bool) -> Levels:
    """Of [rows, groups, size]. Scales are rounded to what can be stored before the values are chosen."""
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    if scheme.kind in FP4_GROUP_SIZES:
        return _round_to_fp4(groups, torch.maximum(-lowest, highest)[..., 0] / _E2M1_LIMIT, scheme.kind)
    if scheme.kind == "fp8":
        scales = _divisor(torch.maximum(-lowest, highest) / FP8_LIMIT)
        values = (groups / scales).clamp_(-FP8_LIMIT, FP8_LIMIT).to(torch.float8_e4m3fn)
        return Levels(values.view(torch.uint8), scales)
    midpoint = MIDPOINTS[scheme.kind]
    if scheme.has_zeros:
        lowest, top = lowest.clamp(max=0), 2 * midpoint - 1
        scales = _storable((highest.clamp(min=0) - lowest) / top)
        zeros = (-lowest / scales).round_().clamp_(0, top)
        return Levels((groups / scales).round_().add_(zeros).clamp_(0, top).byte(), scales, zeros.byte())
    # The range has one more step below zero than above. The scale's sign turns the largest weight to that side.
    largest = torch.where(-lowest > highest, lowest, highest)
    scales = _search(groups, largest, scheme.kind) if searches else _storable(largest / -midpoint)
    return Levels(_steps(groups, scales, midpoint).add_(midpoint).byte(), scales)


def _round_to_fp4(groups: Tensor, wanted: Tensor, kind: Kind) -> Levels:
    """Only dummy weights are, whose size is known. So one global scale serves all, and every shard agrees on it."""
    if kind == "mxfp4":
        scales, row_scales = (wanted.log2().ceil_() + 127).clamp_(1, 254).byte(), None
    else:
        scales = (wanted / _DUMMY_GLOBAL_SCALE).clamp_(2**-6, FP8_LIMIT).to(torch.float8_e4m3fn).view(torch.uint8)
        row_scales = groups.new_full((len(groups),), _DUMMY_GLOBAL_SCALE)
    sizes = groups.abs().div_(decode_scales(kind, scales, row_scales)[..., None])
    codes = torch.bucketize(sizes, groups.new_tensor(_E2M1_BOUNDS), out_int32=True).byte()
    return Levels(codes.add_(groups < 0, alpha=8), scales[..., None], None, row_scales)


def _search(groups: Tensor, largest: Tensor, kind: Kind) -> Tensor:
    """For each group, the candidate scale with the least squared error."""
    midpoint = MIDPOINTS[kind]
    magnification = 1024 / _divisor(largest)
    best, least = torch.empty_like(largest), torch.full_like(largest, torch.inf)
    for reach in _REACHES:
        scales = _storable(largest / -(midpoint + reach))
        misses = _steps(groups, scales, midpoint).mul_(scales).sub_(groups).mul_(magnification)
        # Small whole numbers add up exactly, in whatever order a device takes them for a shard of this shape.
        error = misses.square_().round_().clamp_(max=1 << 16).sum(dim=-1, keepdim=True)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    return best


def _steps(groups: Tensor, scales: Tensor, midpoint: int) -> Tensor:
    return (groups / scales).round_().clamp_(-midpoint, midpoint - 1)


def _storable(scales: Tensor) -> Tensor:
    """Numbers that both 16-bit types hold exactly."""
    return _divisor(scales.bfloat16().half().float())


def _divisor(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales.abs() < 1e-30, 1.0)
