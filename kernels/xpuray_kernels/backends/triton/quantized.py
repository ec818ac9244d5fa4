"""Packs quantized weights, and launches the product that suits the number of tokens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xpuray_kernels.backends.triton.descriptor_rules import PREFETCH_STAGES, fits_descriptor
from xpuray_kernels.backends.triton.jit import quantized as kernels
from xpuray_kernels.backends.triton.jit.quantized_matvec import quantized_matvec
from xpuray_kernels.backends.triton.quantized_tiles import MatmulTile, MatvecTile, QuantizedTiles
from xpuray_kernels.backends.triton.tiles import count_tiles, padded, register_options
from xpuray_kernels.ops.quantized import FOUR_BIT_KINDS, Kind, QuantizedWeight

_PACKED_AT_ONCE_BYTES = 1 << 22
_WIDEST_PLANE = 32
_LEAST_STEPS = 4  # of a part: with fewer, its sums cost more than its weights
_PIECE_UNIT = 128
_STREAMING_WARPS = 4
_ADDED_AT_ONCE = 512


@dataclass(frozen=True)
class Packed:
    kind: Kind
    halves: Tensor  # int16 [outputs, halves], in the layout of the kernels
    scales: Tensor
    zeros: Tensor | None
    columns: Tensor | None
    bias: Tensor | None
    group_size: int
    chunk: int
    row_scales: Tensor | None


def pack(weight: QuantizedWeight, bias: Tensor | None) -> Packed:
    """Reorders the values in place, within each chunk."""
    values, is_narrow = _aligned(weight.values), weight.kind in FOUR_BIT_KINDS
    scales, zeros = _aligned(weight.scales), None if weight.zeros is None else _aligned(weight.zeros)
    if weight.kind == "nvfp4":
        scales = scales.view(torch.int16)
    group_size = weight.num_columns // scales.shape[-1]
    chunk = math.gcd(group_size, _WIDEST_PLANE * (4 if is_narrow else 2))
    chunk_bytes = chunk // 2 if is_narrow else chunk
    for piece in values.view(-1, chunk_bytes).split(_PACKED_AT_ONCE_BYTES // chunk_bytes):
        planes = piece.unflatten(1, (2, -1))  # those for the low byte of each half, and those for the high byte
        if is_narrow:
            low, high = planes.unflatten(2, (2, -1)).unbind(2)
            planes = torch.stack(((low & 15) | (high << 4), (low >> 4) | (high & 240)), dim=-1).flatten(2)
        piece.copy_(torch.stack(planes.unbind(1), dim=-1).flatten(1))
    halves = values.view(torch.int16)
    return Packed(weight.kind, halves, scales, zeros, weight.columns, bias, group_size, chunk, weight.row_scales)


def linear(x: Tensor, weight: Packed, tiles: QuantizedTiles, *, descriptors: bool = False) -> Tensor:
    if weight.columns is not None:
        x = x.index_select(1, weight.columns)
    tokens, outputs, is_narrow = x.shape[0], weight.halves.shape[0], weight.kind in FOUR_BIT_KINDS
    output = x.new_empty((tokens, outputs))
    for tile in () if x.dtype == torch.float32 else tiles.matmuls if is_narrow else tiles.byte_matmuls:
        is_for_the_matrix = outputs >= tile.least_outputs and x.shape[1] >= tile.least_inputs
        if is_for_the_matrix and tokens <= tile.most_tokens and (tokens != 1 or tile.most_tokens == 1):
            fits = descriptors and tile.fold == 1 and fits_descriptor(x) and fits_descriptor(weight.halves)
            _matmul(x, weight, output, tiles, tile, descriptors=fits)
            return output
    if tokens == 1:
        _matvec(x, weight, output, tiles, tiles.matvec if is_narrow else tiles.byte_matvec)
    else:
        _matmul_in_pieces(x, weight, output, tiles)
    return output


def _matvec(x: Tensor, weight: Packed, output: Tensor, tiles: QuantizedTiles, tile: MatvecTile) -> None:
    (outputs, halves), bias = weight.halves.shape, weight.bias
    quantized_matvec[(count_tiles(outputs, tile.rows),)](
        x, *_tensors(weight), x if bias is None else bias, output,
        outputs, x.shape[1], *_format(weight), bias is not None,
        tiles.is_nvidia, tiles.has_fp8, tile.rows, min(tile.units, padded(halves // 8)), tile.stages,
        num_warps=tile.warps, **register_options(tile.large_registers),
    )  # fmt: skip


def _matmul(
    x: Tensor, weight: Packed, output: Tensor, tiles: QuantizedTiles, tile: MatmulTile, *, descriptors: bool
) -> None:
    (tokens, inputs), outputs, bias = x.shape, output.shape[1], weight.bias
    row_tiles, all_steps = count_tiles(outputs, tile.rows), count_tiles(inputs, tile.fold * tile.depth)
    # The parts depend on the tile and not on the batch, which keeps the variants few.
    parts = max(1, min(tile.programs // row_tiles, all_steps // _LEAST_STEPS))
    run = tile.depth if weight.group_size == inputs else math.gcd(weight.group_size, tile.depth)
    # Scales in float32 would take the weights there and back.
    scales_sums = run == tile.depth and weight.group_size < inputs and (tile.scales_sums or weight.kind == "fp8")
    shifts_sums = scales_sums and tile.shifts_sums and weight.kind == "int4"
    stages = max(tile.stages, PREFETCH_STAGES) if descriptors else tile.stages
    sums = output if parts == 1 else x.new_empty((parts, tokens, outputs), dtype=torch.float32)
    kernels.quantized_matmul[(row_tiles * count_tiles(tokens, tile.tokens), parts)](
        x, *_tensors(weight), x if bias is None else bias, sums, tokens, x.stride(0),
        outputs, inputs, *_format(weight), bias is not None,
        tiles.is_nvidia, tile.tokens, tile.rows, tile.depth, tile.fold, parts > 1, run, stages,
        scales_sums, shifts_sums, DESCRIPTORS=descriptors,
        num_warps=tile.warps, num_stages=stages, **register_options(tile.large_registers),
    )  # fmt: skip
    if parts > 1:
        kernels.add_parts[(count_tiles(tokens * outputs, _ADDED_AT_ONCE),)](
            sums, output, tokens, outputs, parts, _ADDED_AT_ONCE, num_warps=_STREAMING_WARPS
        )


def _matmul_in_pieces(x: Tensor, weight: Packed, output: Tensor, tiles: QuantizedTiles) -> None:
    outputs, inputs = output.shape[1], x.shape[1]
    pieces = count_tiles(outputs * inputs, tiles.piece_elements)
    height = min(outputs, _PIECE_UNIT * count_tiles(outputs, pieces * _PIECE_UNIT))
    room, chunks = x.new_empty((height, inputs)), tiles.streamed_elements // weight.chunk
    for first in range(0, outputs, height):
        rows = min(height, outputs - first)
        kernels.dequantize[(count_tiles(rows * inputs // weight.chunk, chunks),)](
            *_tensors(weight), room, first, rows, inputs, *_format(weight),
            tiles.is_nvidia, chunks, num_warps=_STREAMING_WARPS,
        )  # fmt: skip
        if weight.bias is None:
            torch.mm(x, room[:rows].T, out=output[:, first : first + rows])
        else:
            torch.addmm(weight.bias[first : first + rows], x, room[:rows].T, out=output[:, first : first + rows])


def _aligned(tensor: Tensor) -> Tensor:
    """The kernels read whole words, and a slice of another tensor may start anywhere."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _tensors(weight: Packed) -> tuple[Tensor, Tensor, Tensor]:
    third = weight.row_scales if weight.zeros is None else weight.zeros
    return weight.halves, weight.scales, weight.scales if third is None else third


def _format(weight: Packed) -> tuple[Kind, int, int, bool]:
    return weight.kind, weight.group_size, weight.chunk, weight.zeros is not None
