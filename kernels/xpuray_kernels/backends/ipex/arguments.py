"""Tensors in the forms that IPEX's kernels read, and those of vllm-xpu-kernels, which follow the same conventions.

These kernels take a pointer and a stride or two on trust: another layout gives wrong numbers and no error.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from xpuray_kernels.ops.interface import Batch, CacheShape, KVCache, UnsupportedError
from xpuray_kernels.ops.lora import BASE_SLOT, LoraWeights, Routing

_T = TypeVar("_T")
_ROUNDED_TABLES = WeakTensorKeyDictionary()


def adjacent_heads(x: Tensor) -> Tensor:
    """[tokens, heads, head_size] with no gap between the heads of a token. There may be one between tokens."""
    return x if x.stride(1) == x.shape[2] else x.contiguous()


@contextmanager
def written_back(original: Tensor, stand_in: Tensor) -> Iterator[Tensor]:
    """For a kernel that works in place, and may have been given a copy."""
    yield stand_in
    if stand_in is not original:
        original.copy_(stand_in)


def rounded_table(table: Tensor, dtype: torch.dtype) -> Tensor:
    """Rotations or sinks in `dtype`. The copy is made once and lasts as long as `table`, so a graph may read it."""
    if dtype == table.dtype:
        return table.contiguous()
    tables: dict[torch.dtype, Tensor] = _ROUNDED_TABLES.setdefault(table, {})
    if dtype not in tables:
        tables[dtype] = table.to(dtype).contiguous()
    return tables[dtype]


def once_a_step(batch: Batch, name: Hashable, layer: Tensor, compute: Callable[[], _T]) -> _T:
    """What the first layer works out for all. `layer` is a tensor that only the calling layer has.

    Under a graph, a layer that comes again starts a new step, so that a recording does not lean on its warm-up run.
    """
    entry = ("once a step", name)
    if entry not in batch.scratch or (batch.host_context_lens is None and id(layer) in batch.scratch[entry][1]):
        batch.scratch[entry] = compute(), set()
    result: _T = batch.scratch[entry][0]
    batch.scratch[entry][1].add(id(layer))
    return result


def longest_context(batch: Batch, cache: KVCache, sequences: slice = slice(None)) -> int:
    """Under a graph, the most that the tables can hold."""
    if batch.host_context_lens is None:
        return batch.page_tables.shape[1] * cache.block_size
    return max(batch.host_context_lens[sequences])


def window_sides(batch: Batch, window: int | None) -> tuple[int, int]:
    """How many tokens before and after itself a token sees; -1 is no limit."""
    if window is None:
        return -1, -1
    return window - 1, 0 if batch.is_causal else batch.decode_width - 1


def require_16_bit_attention(dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"its attention takes float16 or bfloat16, and the model is in {dtype}")


def allocate_xpu_cache(shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
    """Keys and values are each [pages, block_size, kv_heads, head_size]."""
    if not shape.is_fp8:
        require_16_bit_attention(shape.dtype)
    size = num_pages, block_size, shape.num_kv_heads, shape.head_size
    keys = torch.zeros(size, dtype=shape.stored_dtype, device=device)
    return KVCache(keys, torch.zeros_like(keys), block_size)


def require_16_bit_adapters(weights: LoraWeights) -> None:
    """In float32 IPEX's CPU kernels do nothing, and raise nothing."""
    if weights.a.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"its adapter kernels take a --dtype of float16 or bfloat16, not {weights.a.dtype}")


def by_slice(low: Tensor, weights: LoraWeights) -> Tensor:
    """The one part of a shrink, as a contiguous [slices, tokens, rank]."""
    return low.view(low.shape[1], len(weights.b), weights.rank).transpose(0, 1).contiguous()


def skipping_base(routing: Routing, num_slots: int, dtype: torch.dtype) -> Tensor:
    """Each token's slot, with -1 for the base slot."""
    scratch, entry = routing.lasting_scratch, ("skipping base", dtype)
    if entry not in scratch:
        scratch[entry] = _slot_indices(num_slots, dtype, routing.slots.device).index_select(0, routing.slots)
    slots: Tensor = scratch[entry]
    return slots


@functools.cache
def _slot_indices(num_slots: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As a table, since a look-up is one launch where comparing, choosing and casting are three."""
    slots = torch.arange(num_slots, dtype=dtype, device=device)
    return slots.masked_fill_(slots == BASE_SLOT, -1)
