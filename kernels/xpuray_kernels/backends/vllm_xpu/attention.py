"""The paged cache and attention of vllm-xpu-kernels, in 16 bits or FP8."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from xpuray_kernels.backends.ipex import arguments, pages
from xpuray_kernels.backends.vllm_xpu import parts
from xpuray_kernels.ops.interface import Batch, CacheShape, KVCache, UnsupportedError

_MAX_HEAD_SIZE = 512
_LOAD_BYTES = 16  # a head must fill whole loads


def allocate(flash: ModuleType, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
    if not flash.FA2_AVAILABLE:
        raise UnsupportedError(f"its attention does not load ({flash.FA2_UNAVAILABLE_REASON})")
    if block_size not in (16, 32) and block_size % 64:
        raise UnsupportedError(f"its attention takes a --block-size of 16, 32 or a multiple of 64, not {block_size}")
    unit = _LOAD_BYTES if shape.is_fp8 else _LOAD_BYTES // 2
    if shape.head_size % unit or shape.head_size > _MAX_HEAD_SIZE:
        raise UnsupportedError(
            f"its attention takes a head size that is a multiple of {unit} up to {_MAX_HEAD_SIZE}, "
            f"not {shape.head_size}"
        )
    return arguments.allocate_xpu_cache(shape, num_pages, block_size, device)


def write(key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
    key, value, scale = arguments.adjacent_heads(key), arguments.adjacent_heads(value), _unit_scale(key.device)
    kind = "fp8_e4m3" if cache.keys.dtype == torch.uint8 else "auto"
    torch.ops._C_cache_ops.reshape_and_cache_flash(
        key, value, cache.keys, cache.values, slots.contiguous(), kind, scale, scale
    )


def attend(
    flash: ModuleType, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    arguments.require_16_bit_attention(query.dtype)
    if sinks is not None:  # it reads them as the query's dtype, whatever they are
        sinks = arguments.rounded_table(sinks, query.dtype)
    tables = pages.clean(cache, batch, window, query.dtype, write).contiguous()
    # Its prefill kernel gives a whole context to one work-group. The library itself sends causal decodes of up to 16
    # tokens to the split kernel, a token at a time, and this does the same for the others.
    if not batch.is_causal and window is None:
        batch = arguments.once_a_step(batch, "token by token", cache.keys, batch.token_by_token)
        tables = batch.page_tables.contiguous()
    keys, values, descale = cache.keys, cache.values, None
    if keys.dtype == torch.uint8:
        keys, values = keys.view(torch.float8_e4m3fn), values.view(torch.float8_e4m3fn)
        descale = _unit_scale(query.device)
    query, lengths, output = query.contiguous(), batch.context_lens.contiguous(), query.new_empty(query.shape)
    for part in arguments.once_a_step(batch, "parts", cache.keys, lambda: parts.split(batch)):
        flash.flash_attn_varlen_func(
            query[part.tokens],
            keys,
            values,
            max_seqlen_q=max(batch.host_query_lens[part.sequences]),
            cu_seqlens_q=part.query_starts,
            max_seqlen_k=arguments.longest_context(batch, cache, part.sequences),
            seqused_k=lengths[part.sequences],
            softmax_scale=scale,
            causal=batch.is_causal,
            window_size=None if window is None else list(arguments.window_sides(batch, window)),
            block_table=tables[part.sequences],
            out=output[part.tokens],
            k_descale=descale,
            v_descale=descale,
            s_aux=sinks,
            is_mix_batch=False,
        )
    # For a shape that its build left out it falls back to slow torch code, and this set is the only sign.
    if missing := getattr(flash, "_warned_missing_configs", None):
        reason = missing.pop()
        missing.clear()
        raise UnsupportedError(f"its attention was built without this shape: {reason}")
    return output


@functools.cache
def _unit_scale(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
