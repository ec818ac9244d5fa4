"""Packs a mixture of experts, and launches it: two kernels for a few tokens, and five for more.

A quantized row is cut into chunks of four 32-bit words. Column 8 * field + 2 * word + half of a chunk lies in that
field of that half of that word, counting from the low bits. So one mask gives two neighbouring columns, and a word
holds just those that a matrix engine wants from one thread.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.backends.triton.descriptor_rules import PREFETCH_STAGES, fits_descriptor
from xpuray_kernels.backends.triton.experts_tiles import BlockTile, ExpertTiles, VectorTile, WidthTiles
from xpuray_kernels.backends.triton.jit import experts_grouped, experts_routing, experts_vector
from xpuray_kernels.backends.triton.tiles import count_tiles, padded, register_options
from xpuray_kernels.ops.backend import UnsupportedError
from xpuray_kernels.ops.experts import ActivationName, Experts
from xpuray_kernels.ops.quantized import FOUR_BIT_KINDS, FP4_GROUP_SIZES, GROUP_UNIT, Kind, Matrix

_CHUNK_BYTES = 16
_BYTES_AT_A_TIME = 1 << 24
_MAX_EXPERTS = 4096  # an expert's index shares an integer with its logit
_NEIGHBOURING_BLOCKS = 8
# Whatever the model, steps of these sizes are a batch and a prompt, so a warm-up compiles for both.
_SURE_BATCH, _SURE_PROMPT = 33, 1024


@dataclass(frozen=True)
class Stack:
    """One matrix of every expert."""

    values: Tensor  # [experts, outputs, stored], or int32 [experts, outputs, words]
    scales: Tensor | None
    zeros: Tensor | None
    columns: Tensor | None
    row_scales: Tensor | None
    biases: Tensor | None
    bits: int
    kind: Kind | None
    outputs: int
    stored: int  # columns, without those that fill up the last chunk
    group: int

    @property
    def arguments(self) -> tuple[object, ...]:
        tensors = self.values, self.scales, self.zeros, self.columns, self.row_scales, self.biases
        return *tensors, self.bits, self.kind, self.outputs, self.stored, self.group

    def tiles(self, tiles: ExpertTiles) -> WidthTiles:
        return tiles.fp4 if self.kind in FP4_GROUP_SIZES else tiles.by_bits[self.bits]


@dataclass(frozen=True)
class PackedExperts:
    gate_up: Stack
    down: Stack
    count: int
    per_token: int
    normalizes: bool
    expert_scales: Tensor | None
    activation: ActivationName
    limit: float | None

    @property
    def width(self) -> int:
        return self.gate_up.outputs // 2

    @property
    def routing(self) -> tuple[object, ...]:
        return self.expert_scales, self.count, padded(self.count), self.per_token, self.normalizes


def pack(mixture: Experts) -> PackedExperts:
    gate_up, down = _pack_stack(mixture.gate_up, mixture.gate_up_bias), _pack_stack(mixture.down, mixture.down_bias)
    count = len(gate_up.values)
    if not 1 <= mixture.per_token <= count <= _MAX_EXPERTS:
        raise UnsupportedError(
            f"the Triton kernels cannot choose {mixture.per_token} of {count:,} experts "
            f"(they take at most {_MAX_EXPERTS:,})"
        )
    limit = float(mixture.limit) if mixture.activation == "clamped_swiglu" else None
    return PackedExperts(
        gate_up, down, count, mixture.per_token, mixture.normalizes, mixture.expert_scales, mixture.activation, limit
    )


def _pack_stack(matrix: Matrix, biases: Tensor | None) -> Stack:
    """Quantized values are reordered in place, unless their rows have to be filled up to whole chunks."""
    if isinstance(matrix, Tensor):
        _, outputs, inputs = matrix.shape
        return Stack(
            matrix.contiguous(), None, None, None, None, biases, 8 * matrix.itemsize, None, outputs, inputs, inputs
        )
    values, bits = matrix.values, 4 if matrix.kind in FOUR_BIT_KINDS else 8
    if missing := -values.shape[2] % _CHUNK_BYTES:
        values = functional.pad(values, (0, missing))
    for part in values.view(-1, _CHUNK_BYTES).split(_BYTES_AT_A_TIME // _CHUNK_BYTES):
        part.copy_(_reordered(part, bits))
    return Stack(
        values.view(torch.int32), matrix.scales, matrix.zeros, matrix.columns, matrix.row_scales, biases,
        bits, matrix.kind, values.shape[1], matrix.num_columns, matrix.group_size,
    )  # fmt: skip


def _reordered(chunks: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return chunks.view(-1, 2, 8).mT.reshape(chunks.shape)
    even, odd = chunks.view(-1, 2, 2, 4).unbind(2)  # the fields that will share a byte
    halves = (even & 15) | (odd << 4), (even >> 4) | (odd & 240)
    return torch.stack([half.mT for half in halves], dim=2).reshape(chunks.shape)


def mix(
    x: Tensor, router_logits: Tensor, experts: PackedExperts, tiles: ExpertTiles, *, descriptors: bool = False
) -> Tensor:
    tokens, pairs = len(x), len(x) * experts.per_token
    chosen = x.new_empty(16 * count_tiles(pairs, 16), dtype=torch.int32)
    shares = x.new_empty(pairs, dtype=torch.float32)
    # The vector kernels unpack an expert again for each token that has it.
    is_few = tokens <= experts.gate_up.tiles(tiles).few_tokens and 2 * pairs <= experts.count
    if tokens == 1 or is_few:
        return _mix_vectors(x, router_logits, chosen, shares, experts, tiles)
    return _mix_blocks(x, router_logits, chosen, shares, experts, tiles, descriptors=descriptors)


def _mix_vectors(
    x: Tensor, logits: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts, tiles: ExpertTiles
) -> Tensor:
    gate_up, down, per_token, width = experts.gate_up, experts.down, experts.per_token, experts.width
    activations, mixed = x.new_empty((len(shares), width)), x.new_empty(x.shape)
    tile = gate_up.tiles(tiles).gate_up
    experts_vector.activate_experts[(per_token, len(x), 1 + count_tiles(width, tile.rows))](
        x, logits, activations, chosen, shares, x.stride(0), logits.stride(0), experts.limit, experts.activation,
        *gate_up.arguments, *experts.routing, tile.rows, *_steps(gate_up, tile, 1), tiles.denormals,
        num_warps=tile.warps, **register_options(tiles.large_vectors and _spills(gate_up, tile, 1, ("int4", "int8"))),
    )  # fmt: skip
    tile = down.tiles(tiles).down
    experts_vector.project_experts[(len(x), count_tiles(down.outputs, tile.rows))](
        activations, chosen, shares, mixed, *down.arguments, width, per_token, padded(per_token),
        tile.rows, *_steps(down, tile, padded(per_token)), tiles.denormals, num_warps=tile.warps,
        **register_options(tiles.large_vectors and _spills(down, tile, padded(per_token), ("int8",))),
    )  # fmt: skip
    return mixed


def _steps(stack: Stack, tile: VectorTile, num_experts: int) -> tuple[int, int, int]:
    """The columns of a step, the steps whose loads are in flight together, and how often their loop is unrolled."""
    step = max(GROUP_UNIT, min(tile.columns // num_experts, padded(stack.stored)))
    steps = min(padded(count_tiles(stack.stored, step)), tile.steps)
    return step, steps, min(count_tiles(stack.stored, step * steps), tile.unroll)


def _spills(stack: Stack, tile: VectorTile, num_experts: int, kinds: tuple[Kind, ...]) -> bool:
    """With small registers on Intel's cards. Gathered inputs do, and so does a masked last step in these `kinds`."""
    step, steps, _ = _steps(stack, tile, num_experts)
    is_masked = stack.stored % (step * steps) != 0
    return stack.columns is not None or (is_masked and stack.kind in kinds)


def _mix_blocks(
    x: Tensor, logits: Tensor, chosen: Tensor, shares: Tensor, experts: PackedExperts, tiles: ExpertTiles,
    *, descriptors: bool,
) -> Tensor:  # fmt: skip
    (tokens, hidden), pairs, count, per_token = x.shape, len(shares), experts.count, experts.per_token
    tile = _block_tile(x, experts, tiles)
    members = chosen.new_empty(count * tokens)
    blocks = chosen.new_empty((min(pairs, pairs // tile.tokens + count), 3))
    experts_routing.route_tokens[(tokens,)](logits, chosen, shares, logits.stride(0), *experts.routing, num_warps=1)
    experts_routing.sort_pairs[(count,)](
        chosen, members, blocks, tokens, tile.tokens, per_token, tiles.sort_pairs, num_warps=tiles.sort_warps
    )

    def multiply(inputs: Tensor, stack: Stack, *, is_gated: bool) -> Tensor:
        output = x.new_empty((pairs, experts.width if is_gated else hidden))
        depth = max(GROUP_UNIT, min(tile.depth, padded(stack.stored)))
        span = depth if stack.group == stack.stored else math.gcd(depth, stack.group)
        runs = count_tiles(len(blocks), _NEIGHBOURING_BLOCKS)
        scales_sums = tile.scales_sums and stack.kind == "int4" and span == depth and x.dtype != torch.float32
        fits = descriptors and fits_descriptor(stack.values)
        stages = max(tile.stages, PREFETCH_STAGES) if fits else tile.stages
        experts_grouped.multiply_blocks[(_NEIGHBOURING_BLOCKS, count_tiles(stack.outputs, tile.rows), runs)](
            inputs, output, members, blocks, len(blocks), inputs.stride(0),
            experts.limit, experts.activation, *stack.arguments,
            is_gated, per_token if is_gated else 1, tile.tokens, tile.rows, depth, span, tiles.has_ptx,
            scales_sums, DESCRIPTORS=fits,
            num_warps=tile.warps, num_stages=stages, **register_options(tile.large_registers),
        )  # fmt: skip
        return output

    outputs = multiply(multiply(x, experts.gate_up, is_gated=True), experts.down, is_gated=False)
    mixed = x.new_empty(x.shape)
    experts_routing.sum_pairs[(tokens, count_tiles(hidden, tiles.sum_columns))](
        outputs, shares, mixed, hidden, per_token, tiles.sum_columns, num_warps=tiles.sum_warps
    )
    return mixed


def _block_tile(x: Tensor, experts: PackedExperts, tiles: ExpertTiles) -> BlockTile:
    if x.dtype == torch.float32:
        return tiles.wide
    # The wider weights need more shared memory, and of two as wide, the smaller groups need more registers.
    own = max(experts.gate_up, experts.down, key=lambda stack: (stack.bits, -stack.group)).tiles(tiles)
    limit = own.batch_load * experts.count // experts.per_token
    return own.batch if len(x) <= max(_SURE_BATCH, min(limit, _SURE_PROMPT - 1)) else own.prompt
