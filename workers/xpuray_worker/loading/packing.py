"""Packs pieces of a quantized matrix into the kernels' form, in which groups are consecutive and all of one size.

A piece has one byte for each number, in the order of the inputs. A shard may cut a group anywhere, and act-order
scatters each group over the row. So a rank holds some number of the columns of each group, and these are cut into
stored groups of a common size, the last of them padded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xpuray_kernels.ops.quantized import (
    FOUR_BIT_KINDS,
    FP4_GROUP_SIZES,
    Kind,
    QuantizedWeight,
    decode_e2m1,
    decode_scales,
)
from xpuray_worker.models.quantization.scheme import stored_groups

Indices = NDArray[np.int64]

MIDPOINTS: dict[Kind, int] = {"int4": 8, "int8": 128, "fp8": 0, "mxfp4": 0, "nvfp4": 0}
PADDING = -1
_SCALE_DTYPES: dict[Kind, torch.dtype] = {"fp8": torch.float32, "mxfp4": torch.uint8, "nvfp4": torch.uint8}


@dataclass(frozen=True)
class Levels:
    values: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # uint8, like `scales`; None is the midpoint
    row_scales: Tensor | None = None  # float32 [rows], for nvfp4


@dataclass(frozen=True)
class Piece:
    """Rows of a matrix. What is needed to lay them out is known before they are read."""

    kind: Kind
    height: int
    groups: Indices  # for each column, the index of its scale
    read: Callable[[], Levels]

    @property
    def is_in_order(self) -> bool:
        return bool((self.groups[1:] >= self.groups[:-1]).all())

    def times(self, factor: float) -> "Piece":
        """`factor` is a power of two."""

        def read() -> Levels:
            levels = self.read()
            if levels.row_scales is not None:
                return replace(levels, row_scales=levels.row_scales * factor)
            if self.kind == "mxfp4":
                return replace(levels, scales=(levels.scales.int() + round(math.log2(factor))).clamp_(0, 254).byte())
            return replace(levels, scales=levels.scales.float() * factor)

        return self if factor == 1 else replace(self, read=read)

    def dequantize(self) -> Tensor:
        levels = self.read()
        groups = torch.from_numpy(self.groups).to(levels.values.device)
        if self.kind in FP4_GROUP_SIZES:
            scales = decode_scales(self.kind, levels.scales, levels.row_scales)
            return decode_e2m1(levels.values).mul_(scales[:, groups])
        numbers = (levels.values.view(torch.float8_e4m3fn) if self.kind == "fp8" else levels.values).float()
        numbers -= MIDPOINTS[self.kind] if levels.zeros is None else levels.zeros[:, groups]
        return numbers.mul_(levels.scales[:, groups])


@dataclass(frozen=True)
class Placement:
    """Of one piece."""

    columns: Indices  # for each stored column, the piece's column or PADDING
    groups: Indices  # for each stored group, the piece's group


@dataclass(frozen=True)
class Layout:
    """Of pieces that stand one below the other, and so share their inputs."""

    inputs: Indices  # for each stored column
    placements: list[Placement]
    is_plain: bool  # stored column j is input j, and there is no padding


def can_share_columns(first: Piece, second: Piece) -> bool:
    return np.array_equal(first.groups, second.groups) or (first.is_in_order and second.is_in_order)


def plan(matrices: list[list[Piece]], kind: Kind) -> list[Layout]:
    """All get the same group size and the same number of stored columns. Equal groupings get the same object."""
    keys = [tuple(piece.groups.tobytes() for piece in pieces) for pieces in matrices]
    distinct = dict(zip(keys, matrices, strict=True))
    sections = {key: _sections(pieces) for key, pieces in distinct.items()}
    counts = [np.concatenate([np.bincount(groups) for groups in each]) for each in sections.values()]
    size, num_groups = stored_groups([each.tolist() for each in counts], kind)
    layouts = {key: _lay_out(pieces, sections[key], size, num_groups * size) for key, pieces in distinct.items()}
    return [layouts[key] for key in keys]


def _sections(pieces: list[Piece]) -> list[Indices]:
    """One grouping that serves all the pieces. Failing that, each has its own part of the row, and is 0 elsewhere."""
    if not all(can_share_columns(pieces[0], piece) for piece in pieces):
        return [piece.groups for piece in pieces]
    # Among groupings that are equal or in order, the sum changes wherever one of them does.
    return [np.unique(np.sum([piece.groups for piece in pieces], axis=0), return_inverse=True)[1]]


def _lay_out(pieces: list[Piece], sections: list[Indices], size: int, width: int) -> Layout:
    rows = np.full((len(sections), width), PADDING)
    end = 0
    for row, groups in zip(rows, sections, strict=True):
        order, counts = np.argsort(groups, kind="stable"), np.bincount(groups)
        padding = -counts % size
        row[end + np.arange(len(order)) + (padding.cumsum() - padding)[groups[order]]] = order
        end += len(order) + padding.sum()
    own_rows = np.broadcast_to(rows, (len(pieces), width))
    placements = [
        Placement(row.copy(), piece.groups[row[::size].clip(0)]) for piece, row in zip(pieces, own_rows, strict=True)
    ]
    return Layout(rows.max(axis=0).clip(0), placements, bool((rows == np.arange(width)).all()))


def common_kind(pieces: list[Piece]) -> Kind | None:
    """One that holds all of the pieces without loss."""
    kinds = {piece.kind for piece in pieces}
    if len(kinds) == 1:
        return kinds.pop()
    return "int8" if kinds == {"int4", "int8"} else None


def pack(
    matrices: list[list[Piece]], device: torch.device, scale_dtype: torch.dtype, *, expert_height: int | None = None
) -> QuantizedWeight:
    """One matrix, or with `expert_height` a stack, for which each of `matrices` is one or more whole experts."""
    kind = common_kind([piece for pieces in matrices for piece in pieces])
    assert kind is not None
    layouts = plan(matrices, kind)
    heights = [sum(piece.height for piece in pieces) for pieces in matrices]
    width, num_groups = len(layouts[0].inputs), len(layouts[0].placements[0].groups)
    is_paired = kind in FOUR_BIT_KINDS
    values = torch.empty(sum(heights), width // 2 if is_paired else width, dtype=torch.uint8, device=device)
    scales = torch.empty(sum(heights), num_groups, dtype=_SCALE_DTYPES.get(kind, scale_dtype), device=device)
    zeros = torch.full(scales.shape, MIDPOINTS[kind], dtype=torch.uint8, device=device)
    row_scales = torch.empty(sum(heights), dtype=torch.float32, device=device) if kind == "nvfp4" else None
    rows = slice(0, 0)
    for pieces, layout in zip(matrices, layouts, strict=True):
        for piece, placement in zip(pieces, layout.placements, strict=True):
            rows = slice(rows.stop, rows.stop + piece.height)
            levels = _place(_widen(piece.read(), MIDPOINTS[kind] - MIDPOINTS[piece.kind]), placement, MIDPOINTS[kind])
            values[rows] = _pair(levels.values) if is_paired else levels.values
            scales[rows] = levels.scales
            if levels.zeros is not None:
                zeros[rows] = levels.zeros
            if row_scales is not None and levels.row_scales is not None:
                row_scales[rows] = levels.row_scales
    columns = None
    if not all(layout.is_plain for layout in layouts):
        inputs = np.stack([layout.inputs for layout in layouts]).astype(np.int32)
        inputs = inputs[0] if expert_height is None else inputs.repeat(np.array(heights) // expert_height, axis=0)
        columns = torch.from_numpy(inputs).to(device)
    if expert_height is not None:
        values, scales, zeros = (each.view(-1, expert_height, each.shape[1]) for each in (values, scales, zeros))
        row_scales = None if row_scales is None else row_scales.view(-1, expert_height)
    has_zeros = (zeros != MIDPOINTS[kind]).any()
    return QuantizedWeight(kind, values, scales, zeros if has_zeros else None, columns, row_scales)


def _widen(levels: Levels, shift: int) -> Levels:
    if not shift:
        return levels
    return Levels(levels.values + shift, levels.scales, None if levels.zeros is None else levels.zeros + shift)


def _place(levels: Levels, placement: Placement, midpoint: int) -> Levels:
    values, scales, zeros = levels.values, levels.scales, levels.zeros
    if not np.array_equal(placement.groups, np.arange(scales.shape[1])):
        groups = torch.from_numpy(placement.groups).to(values.device)
        scales, zeros = scales.index_select(1, groups), None if zeros is None else zeros.index_select(1, groups)
    if not np.array_equal(placement.columns, np.arange(values.shape[1])):
        columns = torch.from_numpy(placement.columns).to(values.device)
        grouped = values.index_select(1, columns.clamp(min=0)).view(*scales.shape, -1)
        is_padding = (columns == PADDING).view(grouped.shape[1:])
        values = torch.where(is_padding, midpoint if zeros is None else zeros[..., None], grouped).flatten(1)
    return Levels(values, scales, zeros, levels.row_scales)


def _pair(values: Tensor) -> Tensor:
    return values[:, 0::2].add(values[:, 1::2], alpha=16)
