"""Launches a gated delta-net layer: two kernels for a step's decodes, and four for its prompts.

Beside the output, a decode needs its channels in float32. A prompt's token needs its channels, and for each value head
two rows of a chunk's length and a float32.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xpuray_kernels.backends.triton.jit import delta as kernels
from xpuray_kernels.backends.triton.jit import delta_inputs as inputs
from xpuray_kernels.backends.triton.tiles import MIN_DOT_SIZE, count_tiles, padded, register_options
from xpuray_kernels.ops.delta import DeltaWeights, States
from xpuray_kernels.ops.interface import Batch

_FULL_STATE = 128 * 128


@dataclass(frozen=True)
class ChunkTile:
    tokens: int
    solve_warps: int
    columns: int  # of a state, for one program of the scan
    scan_warps: int
    stages: int = 1
    flipped: bool = False  # the scan holds its matrices transposed, and its warps share out the columns
    solve_registers: int | None = None  # as `step_registers`


@dataclass(frozen=True)
class DeltaTiles:
    chunk: ChunkTile
    wide_chunk: ChunkTile  # for float32, and for keys over 128
    step_warps: int  # for a state of 128 by 128; a smaller one gets fewer
    conv: tuple[int, int]  # tokens, warps
    norm: tuple[int, int]  # heads, warps
    step_registers: int | None = None  # NVIDIA only: the most for a thread, so that programs share a multiprocessor
    large_registers: bool = False  # Intel only: for the chunks
    large_decode_registers: bool = False


_CUDA = DeltaTiles(
    chunk=ChunkTile(tokens=64, solve_warps=4, columns=64, scan_warps=4, stages=3, flipped=True, solve_registers=168),
    wide_chunk=ChunkTile(tokens=16, solve_warps=4, columns=16, scan_warps=4),
    step_warps=8,
    conv=(32, 4),
    norm=(16, 4),
    step_registers=128,
)
# Chosen so that nothing spills registers in 16 bits (`make arc`), and not timed.
_BATTLEMAGE = DeltaTiles(
    chunk=ChunkTile(tokens=32, solve_warps=4, columns=128, scan_warps=16, flipped=True),
    wide_chunk=ChunkTile(tokens=16, solve_warps=8, columns=16, scan_warps=16, flipped=True),
    step_warps=32,
    conv=(16, 8),
    norm=(8, 8),
    large_registers=True,
)
_SMALL_CHUNK = ChunkTile(tokens=32, solve_warps=1, columns=16, scan_warps=1)

TILES = {
    "cuda": _CUDA,
    "cuda-small": replace(
        _CUDA, chunk=ChunkTile(tokens=32, solve_warps=2, columns=64, scan_warps=4, stages=2, flipped=True)
    ),
    "battlemage": _BATTLEMAGE,
    "a770": replace(_BATTLEMAGE, chunk=_BATTLEMAGE.wide_chunk, large_decode_registers=True),
    "interpreter": DeltaTiles(
        replace(_SMALL_CHUNK, tokens=64, stages=2, flipped=True), _SMALL_CHUNK, step_warps=1, conv=(32, 1), norm=(4, 1)
    ),
}


def delta_net(projected: Tensor, weights: DeltaWeights, states: States, batch: Batch, tiles: DeltaTiles) -> Tensor:
    output = projected.new_empty((len(projected), weights.shape.value_heads * weights.shape.value_size))
    slots = batch.require_state_slots().contiguous()
    if batch.decode_width > 1:  # to these kernels they are short prompts
        batch = replace(batch, num_decodes=0, decode_width=1)
    if batch.num_decodes < len(batch.host_query_lens):
        _prompts(projected, weights, states, batch, slots, tiles, output)
    if batch.num_decodes:
        _decodes(projected, weights, states, batch, slots, tiles, output)
    return output


def _decodes(
    projected: Tensor, weights: DeltaWeights, states: States, batch: Batch, slots: Tensor, tiles: DeltaTiles,
    output: Tensor,
) -> None:  # fmt: skip
    shape, decodes, lengths = weights.shape, batch.num_decodes, batch.context_lens.contiguous()
    key_pad, value_pad = padded(shape.key_size), padded(shape.value_size)
    registers = register_options(tiles.large_decode_registers)
    mixed = projected.new_empty((decodes, shape.channels), dtype=torch.float32)
    inputs.convolve_decodes[(2 * shape.key_heads + shape.value_heads, decodes)](
        projected, weights.conv.contiguous(), states.conv, mixed, slots, lengths,
        projected.stride(0), states.conv.stride(0), shape.key_heads, shape.key_size, shape.value_size,
        max(key_pad, value_pad), shape.channels, shape.conv_width, padded(shape.conv_width), num_warps=1, **registers,
    )  # fmt: skip
    kernels.delta_step[(shape.value_heads, decodes)](
        projected, mixed, states.recurrent, output, weights.decay_rates, weights.decay_biases, weights.norm,
        slots, lengths, weights.eps, projected.stride(0), states.recurrent.stride(0),
        shape.key_heads, shape.value_heads, shape.key_size, shape.value_size, key_pad, value_pad,
        num_warps=count_tiles(tiles.step_warps * min(key_pad * value_pad, _FULL_STATE), _FULL_STATE),
        **registers, **_at_most(tiles.step_registers),
    )  # fmt: skip


def _prompts(
    projected: Tensor, weights: DeltaWeights, states: States, batch: Batch, slots: Tensor, tiles: DeltaTiles,
    output: Tensor,
) -> None:  # fmt: skip
    shape, decodes, sequences = weights.shape, batch.num_decodes, len(batch.host_query_lens)
    tokens, prompts = len(projected) - decodes, sequences - decodes
    heads, stride = shape.value_heads, projected.stride(0)
    starts, lengths = batch.query_starts.contiguous(), batch.context_lens.contiguous()
    sizes = shape.key_heads, heads, shape.key_size, shape.value_size
    key_pad, value_pad = (max(MIN_DOT_SIZE, padded(size)) for size in sizes[2:])
    chunk = tiles.wide_chunk if projected.itemsize > 2 or key_pad > 128 else tiles.chunk
    registers = register_options(tiles.large_registers)

    mixed = projected.new_empty((tokens, shape.channels))
    width_pad = padded(shape.conv_width)
    rows = max(tiles.conv[0], width_pad)
    inputs.convolve_prompts[((tokens // rows + prompts) * (2 * shape.key_heads + heads),)](
        projected, weights.conv.contiguous(), states.conv, mixed, slots, lengths, starts,
        decodes, sequences, stride, states.conv.stride(0), shape.key_heads, shape.key_size, shape.value_size,
        max(key_pad, value_pad), shape.channels, shape.conv_width, width_pad, rows, num_warps=tiles.conv[1],
    )  # fmt: skip

    triangles = projected.new_empty((tokens, heads, 2, chunk.tokens))
    fades = projected.new_empty((tokens // chunk.tokens + prompts, heads, chunk.tokens), dtype=torch.float32)
    kernels.delta_solve[(len(fades) * heads,)](
        projected, mixed, triangles, fades, weights.decay_rates, weights.decay_biases, starts,
        decodes, sequences, stride, *sizes, key_pad, chunk.tokens, chunk.tokens.bit_length() - 1,
        num_warps=chunk.solve_warps, num_stages=1, **registers, **_at_most(chunk.solve_registers),
    )  # fmt: skip

    columns = min(chunk.columns, value_pad)
    kernels.delta_scan[(heads * count_tiles(shape.value_size, columns), prompts)](
        mixed, triangles, fades, states.recurrent, output, slots, lengths, starts, decodes, states.recurrent.stride(0),
        *sizes, key_pad, chunk.tokens, columns, chunk.stages, chunk.flipped,
        num_warps=chunk.scan_warps, num_stages=chunk.stages, **registers,
    )  # fmt: skip

    head_tile = min(tiles.norm[0], padded(heads))
    kernels.delta_norm[(tokens, count_tiles(heads, head_tile))](
        projected, output, weights.norm, weights.eps, decodes, stride, *sizes, value_pad, head_tile,
        num_warps=tiles.norm[1],
    )  # fmt: skip


def _at_most(registers: int | None) -> dict[str, int]:
    """Only NVIDIA's Triton has this option."""
    return {"maxnreg": registers} if registers else {}
