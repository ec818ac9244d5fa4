"""Small steps go through numpy, whose calls cost a fraction of torch's, and which shares the tensors' memory."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from xpuray_kernels.backends.packed import attention, prompts, wide_decodes
from xpuray_kernels.backends.reference import encoder
from xpuray_kernels.backends.reference.backend import rotate_step
from xpuray_kernels.ops.encoder import Gelu
from xpuray_kernels.ops.interface import (
    Attention,
    Batch,
    CacheShape,
    Encoder,
    KVCache,
    Linear,
    Norm,
    UnsupportedError,
    require_plain_attention,
)

_FEW_TOKENS = 32  # beyond this, torch's threads are worth its calls
_NARROW_DECODE = 3  # up to this width, to read the pages for each token costs less than to gather them
_MANTISSA_BEYOND_FLOAT16 = (1 << 13) - 1
# float16 rounds the tiniest values to multiples of 2**-24, which beside a weight of this size is nothing.
_LEAST_PEAK = 2.0**-7


class PackedBackend(Norm, Attention, Linear, Encoder):
    """Keys are [pages, kv_heads, head_size, block_size], and values [pages, kv_heads, block_size, head_size]."""

    name = "packed"
    replays_prompts = True

    def __init__(self, device: torch.device) -> None:
        if torch.backends.quantized.engine not in ("x86", "fbgemm"):
            raise UnsupportedError("it needs an x86 CPU with AVX2")
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default._op

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.dtype != torch.float32 or x.shape[0] > _FEW_TOKENS:
            return self.rms_norm(residual.add_(x), weight, eps)
        result, total = x.numpy(), residual.numpy()
        total += result
        np.multiply(total, weight.numpy(), out=result)
        if len(total) == 1:
            result *= 1 / math.sqrt(float(np.vdot(total, total)) / total.size + eps)
        else:
            result /= np.sqrt(np.einsum("ij,ij->i", total, total) / total.shape[1] + eps)[:, None]
        return x

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        if shape.is_fp8:
            raise UnsupportedError("its attention is for float32, and does not take --kv-cache-dtype fp8")
        if shape.dtype != torch.float32:
            raise UnsupportedError("its attention is for float32")
        keys = torch.empty(num_pages, shape.num_kv_heads, shape.head_size, block_size)
        return KVCache(keys, torch.empty(num_pages, shape.num_kv_heads, block_size, shape.head_size), block_size)

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        pages, places = slots // cache.block_size, slots % cache.block_size
        cache.keys[pages, :, :, places] = key
        cache.values[pages, :, places] = value

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        """A few tokens are each turned by a matrix, which is made once for all layers."""
        if query.shape[0] > _FEW_TOKENS or batch.host_context_lens is None:
            rotate_step(query, key, cos_sin, batch)
            return self.write_cache(key, value, cache, batch.slots)
        if (entry := (self.name, "turns", cos_sin.data_ptr())) not in batch.scratch:
            batch.scratch[entry] = _turns(cos_sin[batch.positions]), *np.divmod(batch.slots.numpy(), cache.block_size)
        turns, pages, places = batch.scratch[entry]
        queries = query.numpy()
        queries[:] = queries @ turns
        cache.keys.numpy()[pages, :, :, places] = key.numpy() @ turns
        cache.values.numpy()[pages, :, places] = value.numpy()
        return None

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        require_plain_attention(batch, sinks, soft_cap)
        batch = batch.with_host_lengths()
        if batch.decode_width <= _NARROW_DECODE and batch.is_causal:
            batch = batch.token_by_token()
        scratch = batch.lasting_scratch
        if batch.decode_width > 1:
            if (entry := (self.name, "wide decodes", window, query.shape[1])) not in scratch:
                scratch[entry] = wide_decodes.plan(batch, cache, window)
            return wide_decodes.attend(query, cache, scratch[entry], scale)
        if (entry := (self.name, "decodes", window, query.shape[1])) not in scratch:
            scratch[entry] = list(attention.plan(batch, cache, query.shape[1], window))
        groups = scratch[entry]
        if len(groups) == 1 and batch.num_decodes == query.shape[0]:
            return attention.attend(query, cache, groups[0], scale)
        output = query.new_empty(query.shape)
        for group in groups:
            output[group.rows] = attention.attend(query[group.rows], cache, group, scale)
        token = batch.num_decodes
        for sequence in range(batch.num_decodes, len(batch.host_query_lens)):
            tokens, length = slice(token, token + batch.host_query_lens[sequence]), int(batch.context_lens[sequence])
            output[tokens] = prompts.attend(query[tokens], cache, batch.page_tables[sequence], length, scale, window)
            token = tokens.stop
        return output

    def pack_weight(self, weight: Tensor, bias: Tensor | None) -> Any:
        """As float16, for fbgemm's float32 matmul, which then reads half the memory.

        Checkpoints hold 16 bits, so nothing is lost. A weight that float16 cannot hold stays as it is.
        """
        if weight.dtype == torch.float32 and weight.numel() and _fits_float16(weight):
            return torch.ops.quantized.linear_prepack_fp16(weight, bias)
        return super().pack_weight(weight, bias)

    def linear(self, x: Tensor, packed: Any) -> Tensor:
        if isinstance(packed, tuple):
            return super().linear(x, packed)
        with torch._C.DisableTorchFunction():  # asking a packed weight for that hook costs a C++ exception
            result: Tensor = self._multiply(x, packed)
        return result

    def pack_projection(self, weight: Tensor, bias: Tensor | None) -> Any:
        """A weight that float16 cannot hold is laid out by columns, which the matmul reads a little faster."""
        packed = self.pack_weight(weight, bias)
        return (weight.T.contiguous().T, bias) if isinstance(packed, tuple) and weight.itemsize == 4 else packed

    def project(self, x: Tensor, packed: Any, activation: Gelu | None = None) -> Tensor:
        return encoder.activate(self.linear(x, packed), activation)

    add_layer_norm = staticmethod(encoder.add_layer_norm)
    attend_both_ways = staticmethod(encoder.attend_both_ways)


def _turns(cos_sin: Tensor) -> NDArray[np.float32]:
    """[tokens, head_size, head_size]"""
    cos, sin = np.split(cos_sin.numpy(), 2, axis=1)
    first = np.arange(cos.shape[1])
    second = first + len(first)
    turns = np.zeros((len(cos), 2 * len(first), 2 * len(first)), np.float32)
    turns[:, first, first] = turns[:, second, second] = cos
    turns[:, first, second], turns[:, second, first] = sin, -sin
    return turns


def _fits_float16(weight: Tensor) -> bool:
    values = weight.numpy()
    is_short = not np.bitwise_or.reduce(values.view(np.int32), axis=None) & _MANTISSA_BEYOND_FLOAT16
    return is_short and _LEAST_PEAK <= float(max(values.max(), -values.min())) <= torch.finfo(torch.float16).max
