"""The reference backend. On a CPU a small step costs what its torch calls cost, so they are few."""

import torch
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.backends.reference import attention, candidates, delta, encoder, experts, lora, quantized, sampling
from xpuray_kernels.ops.encoder import Gelu
from xpuray_kernels.ops.interface import Batch, CacheShape, EveryOperation, KVCache
from xpuray_kernels.ops.quantized import QuantizedWeight


class ReferenceBackend(EveryOperation):
    """Keys and values are each [slots, kv_heads, head_size]."""

    name = "reference"

    def __init__(self, device: torch.device | None = None) -> None:
        # Under a graph it must read the longest possible context for every sequence.
        self.capturable = self.replays_prompts = device is None or device.type == "cpu"

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(residual.add_(x), weight.shape, weight, eps)

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.gelu(gate, approximate="tanh").mul_(up)

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        rotation = _rotation(positions, cos_sin)
        _rotate(query, *rotation)
        _rotate(key, *rotation)

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        size = (num_pages * block_size, shape.num_kv_heads, shape.head_size)
        keys = torch.empty(size, dtype=shape.stored_dtype, device=device)
        return KVCache(keys, torch.empty_like(keys), block_size)

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        cache.keys.index_copy_(0, slots, attention.to_cache(key, cache))
        cache.values.index_copy_(0, slots, attention.to_cache(value, cache))

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        rotate_step(query, key, cos_sin, batch)
        self.write_cache(key, value, cache, batch.slots)

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        batch = batch.with_host_lengths()
        if batch.host_context_lens is None:
            reads = attention.plan_any_lengths(batch, cache, window, query.dtype)
            return attention.attend(query, cache, reads, scale, sinks, soft_cap)
        entry = (self.name, "reads", window, cache.block_size, query.dtype)
        if entry not in batch.scratch:
            batch.scratch[entry] = attention.plan(batch, batch.host_context_lens, cache, window, query.dtype)
        return attention.attend(query, cache, batch.scratch[entry], scale, sinks, soft_cap)

    def quantized_linear(self, x: Tensor, packed: tuple[QuantizedWeight, Tensor | None]) -> Tensor:
        return quantized.linear(x, *packed)

    def project(self, x: Tensor, packed: tuple[Tensor, Tensor | None], activation: Gelu | None = None) -> Tensor:
        return encoder.activate(functional.linear(x, *packed), activation)

    add_layer_norm = staticmethod(encoder.add_layer_norm)
    attend_both_ways = staticmethod(encoder.attend_both_ways)
    mix_experts = staticmethod(experts.mix)
    delta_net = staticmethod(delta.delta_net)
    accept_tokens = staticmethod(delta.accept_tokens)
    lora_shrink = staticmethod(lora.shrink)
    lora_expand = staticmethod(lora.expand)
    sample = staticmethod(sampling.sample)
    find_candidates = staticmethod(candidates.find_candidates)
    pick_candidate = staticmethod(candidates.pick_candidate)


def rotate_step(query: Tensor, key: Tensor, cos_sin: Tensor, batch: Batch) -> None:
    """RoPE, with the factors looked up once for all layers."""
    scratch, entry = batch.lasting_scratch, ("reference", "rotation", cos_sin.data_ptr())
    if entry not in scratch:
        scratch[entry] = _rotation(batch.positions, cos_sin)
    _rotate(query, *scratch[entry])
    _rotate(key, *scratch[entry])


def _rotation(positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of each element and of its partner, each [tokens, 1, head_size]."""
    cos, sin = cos_sin.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
    return torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)


def _rotate(x: Tensor, own: Tensor, partner: Tensor) -> None:
    torch.addcmul(x * own, x.roll(x.shape[-1] // 2, dims=-1), partner, out=x)
