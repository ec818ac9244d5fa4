"""Tensors in the forms that IPEX's kernels read, and those of vllm-xpu-kernels, which follow the same conventions.

These kernels take a pointer and a stride or two on trust: another layout gives wrong numbers and no error.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from xpuray_kernels.interface import Batch, CacheShape, KVCache, UnsupportedError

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


def rounded_table(cos_sin: Tensor, dtype: torch.dtype) -> Tensor:
    """The rotation table in `dtype`. It is made once and lasts as long as `cos_sin`, so a graph may read it."""
    if dtype == cos_sin.dtype:
        return cos_sin.contiguous()
    tables: dict[torch.dtype, Tensor] = _ROUNDED_TABLES.setdefault(cos_sin, {})
    if dtype not in tables:
        tables[dtype] = cos_sin.to(dtype).contiguous()
    return tables[dtype]


def longest_context(batch: Batch, cache: KVCache) -> int:
    """Under a graph, the most that the tables can hold."""
    if batch.host_context_lens is None:
        return batch.page_tables.shape[1] * cache.block_size
    return max(batch.host_context_lens)


def allocate_xpu_cache(shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
    """Keys and values are each [pages, block_size, kv_heads, head_size]."""
    if shape.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"its attention takes float16 or bfloat16, and the model is in {shape.dtype}")
    # Attention loads whole tiles and gives the slots past a context no weight, but 0 * NaN is NaN.
    keys = torch.zeros(num_pages, block_size, shape.num_kv_heads, shape.head_size, dtype=shape.dtype, device=device)
    return KVCache(keys, torch.zeros_like(keys), block_size)
