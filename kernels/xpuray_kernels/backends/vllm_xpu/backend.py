"""The backend over vllm-xpu-kernels. No call of the library waits for the device, so a graph may record them all."""

import importlib
from functools import cached_property

import torch
from torch import Tensor

from xpuray_kernels.backends.ipex import arguments
from xpuray_kernels.backends.vllm_xpu import attention, delta, experts, quantized, tentative
from xpuray_kernels.ops import interface as ops
from xpuray_kernels.ops.delta import Accepted, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch, CacheShape, KVCache, UnsupportedError, require_plain_attention
from xpuray_kernels.ops.lora import LoraWeights, Routing


class VllmXpuBackend(
    ops.Norm, ops.Activation, ops.RopeThenWrite, ops.Lora, ops.QuantizedLinear, ops.Mixture, ops.DeltaNet
):
    name = "vllm-xpu"
    write_cache = staticmethod(attention.write)
    pack_quantized = staticmethod(quantized.pack)
    pack_experts = staticmethod(experts.pack)
    mix_experts = staticmethod(experts.mix)

    def __init__(self, device: torch.device) -> None:
        try:
            for library in ("_C", "_xpu_C", "_moe_C"):  # they register their operations under torch.ops
                importlib.import_module(f"vllm_xpu_kernels.{library}")
            self._flash = importlib.import_module("vllm_xpu_kernels.flash_attn_interface")
        except (ImportError, OSError) as error:
            raise UnsupportedError(
                f"vllm-xpu-kernels does not load beside torch {torch.__version__} ({error}); "
                "install the XPU build of torch that its release was made for"
            ) from error
        index = -1 if device.index is None else device.index
        if not (torch.ops._xpu_C.is_xe2_arch(index) or torch.ops._xpu_C.is_xe3_arch(index)):
            raise UnsupportedError(
                "its kernels are built for Battlemage, Max and Xe3, not for older cards like the A770"
            )
        self._device = device
        self._scale_dtypes: quantized.ScaleDtypes = {}

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        output = x.new_empty(x.shape)
        torch.ops._C.rms_norm(output, x, weight.contiguous(), eps)
        return output

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        with arguments.written_back(residual, residual.contiguous()) as total:
            torch.ops._C.fused_add_rms_norm(x, total, weight.contiguous(), eps)
        return x

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        torch.ops._C.silu_and_mul(output, gate_up.contiguous())
        return output

    def gated_gelu(self, gate_up: Tensor) -> Tensor:
        output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        torch.ops._C.gelu_tanh_and_mul(output, gate_up.contiguous())
        return output

    def rope(self, query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
        size, table = query.shape[2], arguments.rounded_table(cos_sin, query.dtype)
        with (
            arguments.written_back(query, arguments.adjacent_heads(query)) as queries,
            arguments.written_back(key, arguments.adjacent_heads(key)) as keys,
        ):
            torch.ops._C.rotary_embedding(
                positions.contiguous(), queries.flatten(1), keys.flatten(1), size, table, True
            )

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        return attention.allocate(self._flash, shape, num_pages, block_size, device)

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        require_plain_attention(batch, None, soft_cap)  # the library takes a cap, and ignores it
        return attention.attend(self._flash, query, cache, batch, scale, window, sinks)

    def quantized_linear(self, x: Tensor, packed: quantized.Packed) -> Tensor:
        return quantized.linear(x, packed, self._scale_dtypes)

    def delta_net(self, projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        delta.require_supported(weights.shape, projected.dtype)
        advance = self._tentative.delta_net if batch.is_tentative else delta.delta_net
        return advance(projected, weights, states, batch)

    def accept_tokens(self, weights: DeltaWeights, states: States, accepted: Accepted) -> None:
        self._tentative.accept_tokens(weights, states, accepted)

    def tentative_fallback(self) -> str | None:
        return self._tentative.fallback

    @cached_property
    def _tentative(self) -> tentative.Tentative:
        return tentative.load(self._device)

    def recurrent_states(self, states: States) -> Tensor:
        return delta.recurrent_as_stored(states).mT

    def lora_shrink(self, x: Tensor, weights: LoraWeights, routing: Routing) -> Tensor:
        arguments.require_16_bit_adapters(weights)
        # A is one tensor for all slices, so they pass for one slice of a higher rank.
        low = x.new_empty(1, len(x), weights.a.shape[1], dtype=torch.float32)
        slots = arguments.skipping_base(routing, len(weights.a), torch.int32)
        torch.ops._xpu_C.lora_shrink(x.contiguous(), [weights.a], low, slots, 1.0)
        return low

    def lora_expand(self, low: Tensor, weights: LoraWeights, routing: Routing, output: Tensor) -> None:
        arguments.require_16_bit_adapters(weights)
        slots = arguments.skipping_base(routing, len(weights.a), torch.int32)
        torch.ops._xpu_C.lora_expand(arguments.by_slice(low, weights), weights.b, output, slots, 0, True)
