"""Launches a delta net's tentative step, in two kernels, and its acceptance, in one. All widths share their code."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xpuray_kernels.backends.triton.jit import delta_tentative as kernels
from xpuray_kernels.backends.triton.tiles import count_tiles, padded, register_options
from xpuray_kernels.ops.delta import Accepted, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch


@dataclass(frozen=True)
class TentativeTiles:
    columns: int  # of a state, for one program of the step
    warps: int
    accept: tuple[int, int, int]  # rows, columns, warps
    accept_tokens: int  # loaded at once
    copies: int = 1  # the rows of those columns that the warps span, with four numbers for a thread
    prepare_warps: int = 1
    norm_tokens: int = 8
    window_channels: int = 256
    large_registers: bool = False  # Intel only


_CUDA = TentativeTiles(columns=16, warps=1, accept=(64, 64, 4), accept_tokens=5, copies=8)
# Chosen so that nothing spills registers (`make arc`), and not timed. A program for each head already fills the card.
_BATTLEMAGE = TentativeTiles(columns=256, warps=32, accept=(64, 64, 16), accept_tokens=3, prepare_warps=4)

TILES = {
    "cuda": _CUDA,
    "cuda-small": _CUDA,
    "battlemage": _BATTLEMAGE,
    "a770": replace(_BATTLEMAGE, large_registers=True),
    "interpreter": TentativeTiles(columns=64, warps=1, accept=(64, 64, 1), accept_tokens=2, norm_tokens=4),
}


def delta_net(
    projected: Tensor, weights: DeltaWeights, states: States, batch: Batch, tiles: TentativeTiles,
    *, is_transposed: bool = False,
) -> Tensor:  # fmt: skip
    shape, sequences, width, tokens = weights.shape, batch.num_decodes, batch.decode_width, len(projected)
    states.require_log(tokens)
    slots, lengths = batch.require_state_slots().contiguous(), batch.context_lens.contiguous()
    heads, key_pad, value_pad = shape.value_heads, padded(shape.key_size), padded(shape.value_size)
    sizes, values = (shape.key_heads, heads, shape.key_size, shape.value_size), heads * shape.value_size
    mixed, gates, reads, betas = (
        projected.new_empty((tokens, size), dtype=torch.float32) for size in (shape.channels, values, values, heads)
    )
    arrivals, output = projected.new_empty((sequences, heads), dtype=torch.int32), projected.new_empty((tokens, values))
    registers, columns = register_options(tiles.large_registers), min(tiles.columns, value_pad)
    kernels.prepare_tentative[(2 * shape.key_heads + heads, width, sequences)](
        projected, weights.conv.contiguous(), states.conv, weights.decay_rates, weights.decay_biases, weights.norm,
        mixed, gates, betas, arrivals, states.logged_inputs, states.logged_updates, slots, lengths,
        width, projected.stride(0), states.conv.stride(0),
        *sizes, max(key_pad, value_pad), shape.conv_width, padded(shape.conv_width),
        num_warps=tiles.prepare_warps, **registers,
    )  # fmt: skip
    kernels.delta_tentative[(heads * count_tiles(shape.value_size, columns), sequences)](
        mixed, gates, betas, arrivals, reads, states.logged_updates, states.recurrent, output, slots, lengths,
        width, weights.eps, states.recurrent.stride(0), *sizes, key_pad, value_pad, columns, tiles.norm_tokens,
        tiles.copies, is_transposed, num_warps=tiles.warps, num_stages=1, **registers,
    )  # fmt: skip
    return output


def accept_tokens(
    weights: DeltaWeights, states: States, accepted: Accepted, tiles: TentativeTiles, *, is_transposed: bool = False
) -> None:
    shape, sequences, (rows, columns, warps) = weights.shape, len(accepted.state_slots), tiles.accept
    states.require_log(sequences * accepted.width)
    rows, columns = min(rows, padded(shape.key_size)), min(columns, padded(shape.value_size))
    parts = shape.value_heads * count_tiles(shape.key_size, rows) * count_tiles(shape.value_size, columns)
    kernels.delta_accept[(count_tiles(shape.channels, tiles.window_channels) + parts, sequences)](
        states.logged_inputs, states.logged_updates, states.conv, states.recurrent,
        accepted.state_slots, accepted.counts, accepted.save_slots, accepted.save_counts,
        accepted.width, states.conv.stride(0), states.recurrent.stride(0),
        shape.key_heads, shape.value_heads, shape.key_size, shape.value_size,
        shape.conv_width, padded(shape.conv_width), tiles.window_channels, rows, columns, tiles.accept_tokens,
        is_transposed, num_warps=warps, num_stages=1, **register_options(tiles.large_registers),
    )  # fmt: skip
