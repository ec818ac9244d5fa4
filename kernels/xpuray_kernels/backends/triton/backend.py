"""The Triton backend. Launches go to the process's current device."""

import math
import os

import torch
import triton
from torch import Tensor

from xpuray_kernels.alchemist import is_alchemist
from xpuray_kernels.backends.triton import (
    attention,
    candidates,
    delta,
    delta_tentative,
    encoder,
    experts,
    quantized,
    sampling,
)
from xpuray_kernels.backends.triton.experts_tiles import TILES as EXPERT_TILES
from xpuray_kernels.backends.triton.jit import activations, elementwise, lora, matvec, rotary
from xpuray_kernels.backends.triton.quantized_tiles import TILES as QUANTIZED_TILES
from xpuray_kernels.backends.triton.tiles import MIN_DOT_SIZE, TILES, Tiles, count_tiles, padded, register_options
from xpuray_kernels.ops.backend import UnsupportedError
from xpuray_kernels.ops.candidates import Place
from xpuray_kernels.ops.delta import Accepted, DeltaWeights, States
from xpuray_kernels.ops.encoder import Gelu, Spans
from xpuray_kernels.ops.experts import ActivationName
from xpuray_kernels.ops.interface import (
    Batch,
    CacheShape,
    EveryOperation,
    KVCache,
    SamplingInputs,
)
from xpuray_kernels.ops.lora import RUN_TOKENS, LoraWeights, Routing

_NORM_TILE_ELEMENTS = 1024
_MAX_SLICES = 4
_LONG_ROW = 8192  # a weight with more inputs takes `Tiles.long_matvec`
_SMALL_MATRIX = 1 << 21  # elements, which stay in the cache from one token to the next
_FEW_TOKENS = 16


class TritonBackend(EveryOperation):
    """Keys and values are each [pages, kv_heads, block_size, head_size].

    For one model, every kernel has compiled after a step with a prompt, one with a chunk after a long context, one
    with a decode, and a greedy and a random sample for each dtype of logits.
    """

    name = "triton"
    joins_lora = True
    replays_prompts = True
    descriptors = False  # whether the matrix products load through tensor descriptors
    pack_quantized = staticmethod(quantized.pack)
    pack_experts = staticmethod(experts.pack)

    def __init__(self, device: torch.device, tiles: Tiles | None = None) -> None:
        self.tiles = tiles or TILES[device_kind(device)]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        heads, head_stride = (x.shape[1], x.stride(1)) if x.dim() == 3 else (1, 0)
        width = x.shape[-1]
        head_tile = min(padded(heads), max(1, _NORM_TILE_ELEMENTS // padded(width)))
        output = x.new_empty(x.shape)
        elementwise.rms_norm[(x.shape[0], count_tiles(heads, head_tile))](
            x, weight, output, eps, x.stride(0), head_stride, heads, width, head_tile, padded(width),
            num_warps=self.tiles.warps(head_tile * padded(width)),
        )  # fmt: skip
        return output

    def norm_query_and_key(
        self, query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        (tokens, heads, width), kv_heads = query.shape, key.shape[1]
        tile = min(padded(heads), max(1, _NORM_TILE_ELEMENTS // padded(width)))
        outputs = query.new_empty(query.shape), key.new_empty(key.shape)
        elementwise.norm_query_and_key[(tokens, count_tiles(heads, tile) + count_tiles(kv_heads, tile))](
            query, key, query_weight, key_weight, *outputs, eps, *query.stride()[:2], *key.stride()[:2],
            heads, kv_heads, width, tile, padded(width), num_warps=self.tiles.warps(tile * padded(width)),
        )  # fmt: skip
        return outputs

    def norm_query_key_and_value(
        self, query: Tensor, key: Tensor, value: Tensor, query_weight: Tensor, key_weight: Tensor,
        value_weight: Tensor, eps: float,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        (tokens, heads, width), kv_heads = query.shape, key.shape[1]
        tile = min(padded(heads), max(1, _NORM_TILE_ELEMENTS // padded(width)))
        outputs = query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)
        elementwise.norm_query_key_and_value[(tokens, count_tiles(heads, tile) + 2 * count_tiles(kv_heads, tile))](
            query, key, value, query_weight, key_weight, value_weight, *outputs, eps,
            *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
            heads, kv_heads, width, tile, padded(width), num_warps=self.tiles.warps(tile * padded(width)),
        )  # fmt: skip
        return outputs

    def sandwich_norm(
        self, x: Tensor, x_weight: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None
    ) -> Tensor:
        (tokens, width), output = x.shape, x.new_empty(x.shape)
        elementwise.sandwich_norm[(tokens,)](
            x, x_weight, residual, weight, scale, output, eps, x.stride(0), residual.stride(0), width, padded(width),
            num_warps=self.tiles.warps(padded(width)),
        )  # fmt: skip
        return output

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, width = x.shape
        elementwise.add_rms_norm[(tokens,)](
            x, residual, weight, eps, x.stride(0), residual.stride(0), width, padded(width),
            num_warps=self.tiles.warps(padded(width)),
        )  # fmt: skip
        return x

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return self._gated(gate_up, "silu")

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        return self._gated(gate_up, "gelu_tanh")

    def _gated(self, gate_up: Tensor, activation: ActivationName) -> Tensor:
        tokens, width, tile = gate_up.shape[0], gate_up.shape[1] // 2, self.tiles.activation_columns
        output = gate_up.new_empty((tokens, width))
        activations.gated_activation[(tokens, count_tiles(width, tile))](
            gate_up, output, gate_up.stride(0), width, tile, activation, num_warps=self.tiles.warps(tile)
        )
        return output

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        (rows, width), tile = logits.shape, self.tiles.activation_columns
        activations.soft_cap[(rows, count_tiles(width, tile))](
            logits, float(cap), logits.stride(0), width, tile, num_warps=self.tiles.warps(tile)
        )
        return logits

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        (tokens, heads, head_size), kv_heads, tile = query.shape, key.shape[1], self.tiles.rope_heads
        rotary.rope[(tokens, count_tiles(heads, tile) + count_tiles(kv_heads, tile))](
            query, key, positions.contiguous(), cos_sin, *query.stride()[:2], *key.stride()[:2],
            heads, kv_heads, head_size, padded(head_size), tile,
            num_warps=self.tiles.warps(tile * padded(head_size) // 2),
        )  # fmt: skip

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        if block_size != padded(block_size):
            raise UnsupportedError(f"the Triton kernels need a block size that is a power of two, not {block_size}")
        size = (num_pages, shape.num_kv_heads, block_size, shape.head_size)
        keys = torch.empty(size, dtype=shape.stored_dtype, device=device)
        return KVCache(keys, torch.empty_like(keys), block_size)

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        tokens, kv_heads, head_size = key.shape
        tile = self.tiles.write_heads
        rotary.write_cache[(count_tiles(tokens * kv_heads, tile),)](
            key, value, cache.keys, cache.values, slots.contiguous(), tokens, *key.stride()[:2], *value.stride()[:2],
            kv_heads, cache.block_size, head_size, padded(head_size), tile,
            num_warps=self.tiles.warps(tile * padded(head_size) // 2),
        )  # fmt: skip

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        (tokens, heads, head_size), kv_heads, tile = query.shape, key.shape[1], self.tiles.rope_heads
        rotary.rope_and_write_cache[(tokens, count_tiles(heads, tile) + count_tiles(kv_heads, tile))](
            query, key, value, cache.keys, cache.values, batch.positions.contiguous(), batch.slots.contiguous(),
            cos_sin, *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
            heads, kv_heads, cache.block_size, head_size, padded(head_size), tile,
            num_warps=self.tiles.warps(tile * padded(head_size) // 2),
        )  # fmt: skip

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        self._prepare_product(query)
        return attention.attend(
            query, cache, batch, scale, window, self.tiles, sinks, soft_cap, descriptors=self.descriptors
        )

    def linear(self, x: Tensor, packed: tuple[Tensor, Tensor | None]) -> Tensor:
        """For more than one row, the vendor's matmul is not to be beaten, except on a matrix as small as a router."""
        weight, bias = packed
        is_small = 0 < len(x) * len(weight) <= self.tiles.matvec_results and weight.numel() <= _SMALL_MATRIX
        if not (len(x) == 1 or (is_small and len(x) <= _FEW_TOKENS)) or not weight.is_contiguous():
            return torch.nn.functional.linear(x, weight, bias)
        outputs, inputs = weight.shape
        rows, columns, warps = self.tiles.long_matvec if inputs > _LONG_ROW else self.tiles.matvec
        output = x.new_empty((len(x), outputs))
        matvec.matvec[(count_tiles(outputs, rows), len(x))](
            x, weight, weight if bias is None else bias, output, x.stride(0),
            outputs, inputs, bias is not None, rows, min(columns, padded(inputs)), num_warps=warps,
        )  # fmt: skip
        return output

    def quantized_linear(self, x: Tensor, packed: quantized.Packed) -> Tensor:
        self._prepare_product(x)
        return quantized.linear(x, packed, QUANTIZED_TILES[self.tiles.kind], descriptors=self.descriptors)

    def mix_experts(self, x: Tensor, router_logits: Tensor, packed: experts.PackedExperts) -> Tensor:
        self._prepare_product(x)
        return experts.mix(x, router_logits, packed, EXPERT_TILES[self.tiles.kind], descriptors=self.descriptors)

    def delta_net(self, projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        _refuse_interpreted_bfloat16(projected)
        if batch.is_tentative:
            return delta_tentative.delta_net(projected, weights, states, batch, delta_tentative.TILES[self.tiles.kind])
        return delta.delta_net(projected, weights, states, batch, delta.TILES[self.tiles.kind])

    def accept_tokens(self, weights: DeltaWeights, states: States, accepted: Accepted) -> None:
        delta_tentative.accept_tokens(weights, states, accepted, delta_tentative.TILES[self.tiles.kind])

    def lora_shrink(self, x: Tensor, weights: LoraWeights, routing: Routing) -> Tensor:
        _refuse_interpreted_bfloat16(x)
        (tokens, inputs), width, tile = x.shape, weights.a.shape[1], self.tiles.shrink
        # The parts do not depend on the batch, so neither does the rounding of a token's sum.
        part = tile.depth * count_tiles(inputs, tile.depth * tile.parts)
        parts, columns = count_tiles(inputs, part), max(MIN_DOT_SIZE, min(padded(width), tile.columns))
        low = x.new_empty((parts, tokens, width), dtype=torch.float32)
        lora.shrink[(len(routing.runs), parts, count_tiles(width, columns))](
            x, weights.a, low, routing.runs, tokens, x.stride(0), inputs, width, part, RUN_TOKENS, columns, tile.depth,
            num_warps=tile.warps, num_stages=tile.stages, **register_options(tile.large_registers),
        )  # fmt: skip
        return low

    def lora_expand(
        self, low: Tensor, weights: LoraWeights, routing: Routing, output: Tensor, *, is_joined: bool = False
    ) -> None:
        _refuse_interpreted_bfloat16(output)
        widths, (slots, _, rank), tile = [b.shape[1] for b in weights.b], weights.b[0].shape, self.tiles.expand
        lora.expand[(sum(count_tiles(width, tile.columns) for width in widths), len(routing.runs))](
            low, weights.b[0], output, routing.runs, len(output), output.stride(0), low.stride(1),
            is_joined, slots, rank, len(widths), len(low),
            *widths, *[0] * (_MAX_SLICES - len(widths)), math.gcd(16, *widths), RUN_TOKENS, tile.columns, tile.depth,
            num_warps=tile.warps, num_stages=tile.stages, **register_options(tile.large_registers),
        )  # fmt: skip

    def lora_expand_joined(self, products: Tensor, weights: LoraWeights, routing: Routing) -> None:
        outputs = sum(b.shape[1] for b in weights.b)
        self.lora_expand(products[None, :, outputs:], weights, routing, products, is_joined=True)

    def sample(self, logits: Tensor, inputs: SamplingInputs | None) -> Tensor:
        return sampling.sample(logits, inputs, self.tiles)

    def find_candidates(self, logits: Tensor, inputs: SamplingInputs | None, place: Place, size: int) -> Tensor:
        return candidates.find_candidates(logits, inputs, place, size, self.tiles)

    def pick_candidate(self, table: Tensor, inputs: SamplingInputs | None) -> Tensor:
        return candidates.pick_candidate(table, inputs, self.tiles)

    def project(self, x: Tensor, packed: tuple[Tensor, Tensor | None], activation: Gelu | None = None) -> Tensor:
        output = torch.nn.functional.linear(x, *packed)
        return encoder.gelu(output, activation, self.tiles) if activation else output

    def add_layer_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return encoder.add_layer_norm(x, residual, weight, bias, eps, self.tiles)

    def attend_both_ways(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
        _refuse_interpreted_bfloat16(query)
        return encoder.attend_both_ways(query, key, value, spans, scale, self.tiles)

    def _prepare_product(self, x: Tensor) -> None:
        _refuse_interpreted_bfloat16(x)
        if self.descriptors:
            # An NVIDIA card builds them in memory. Triton keeps an allocator for each thread, so each call sets it.
            device = x.device
            triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device=device))


class DescriptorBackend(TritonBackend):
    """The same matrix products, caches and packed weights, loaded through tensor descriptors. Trials time both."""

    name = "triton-descriptors"
    operations = ("attention", "quantized", "experts")
    descriptors = True


def _refuse_interpreted_bfloat16(x: Tensor) -> None:
    if x.is_cpu and x.dtype == torch.bfloat16:
        raise UnsupportedError("Triton's interpreter multiplies bfloat16 matrices wrongly, unlike float32 and float16")


def device_kind(device: torch.device) -> str:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "interpreter"
    if device.type == "xpu":
        return "a770" if is_alchemist(torch.xpu.get_device_name(device)) else "battlemage"
    # Only these generations have the shared memory for the large tiles.
    return "cuda" if torch.cuda.get_device_capability(device)[0] in (9, 10) else "cuda-small"
