"""Attention over a paged cache."""

from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from xpuray_kernels.ops.backend import Backend, UnsupportedError
from xpuray_kernels.ops.batch import Batch
from xpuray_kernels.ops.rope import Rope


@dataclass(frozen=True)
class CacheShape:
    """One layer's keys and values on one rank."""

    num_kv_heads: int
    head_size: int
    dtype: torch.dtype  # the model's, or float8_e4m3fn: then values are stored unscaled, and saturate

    @property
    def is_fp8(self) -> bool:
        return self.dtype == torch.float8_e4m3fn

    @property
    def stored_dtype(self) -> torch.dtype:
        """FP8 is held as its bits, since most devices and most of torch's operations do not know it."""
        return torch.uint8 if self.is_fp8 else self.dtype

    def page_bytes(self, block_size: int) -> int:
        return 2 * block_size * self.num_kv_heads * self.head_size * self.dtype.itemsize


@dataclass(frozen=True)
class KVCache:
    """One layer's pages, in the layout of the backend that allocated them."""

    keys: Tensor
    values: Tensor
    block_size: int
    group: int = 0  # whose page table names them


@runtime_checkable
class Attention(Backend, Protocol):
    """It also writes the cache, whose layout is its own."""

    operation: ClassVar[str] = "attention"
    capturable: bool = True  # whether it is of use under a graph

    def allocate_cache(self, shape: CacheShape, num_pages: int, block_size: int, device: torch.device) -> KVCache:
        """Raises `UnsupportedError` for a cache that `attend` could not read.

        Keys and values are each contiguous, page after page. The engine lays out its own memory like them.
        """

    def write_cache(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        """Stores [tokens, kv_heads, head_size].

        FP8 takes the nearest value, the even one in a tie, and at most 448. A NaN may be read back as a number.
        """

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        """`Rope.rope` and then `write_cache`, fused if it can be. What `key` holds afterwards is not defined."""

    def attend(
        self, query: Tensor, cache: KVCache, batch: Batch, scale: float, window: int | None,
        sinks: Tensor | None = None, soft_cap: float | None = None,
    ) -> Tensor:  # fmt: skip
        """Causal attention over the cache, as a contiguous [tokens, heads, head_size].

        With a `window`, a token sees itself and the window - 1 tokens before it. In a batch that is not causal, it
        also sees the new tokens after it, and with `visible_ends` those before its end. No window hides a later token.

        A `soft_cap` turns each scaled score s into cap * tanh(s / cap). `sinks` is [heads], contiguous, in any floating
        dtype: one more score for each head, neither scaled nor capped, that joins only the softmax's denominator.
        """


def require_plain_attention(batch: Batch, sinks: Tensor | None, soft_cap: float | None) -> None:
    extras = {"sinks": sinks, "soft cap": soft_cap, "images that attend both ways": batch.visible_ends}
    if lacking := [name for name, value in extras.items() if value is not None]:
        raise UnsupportedError(f"its attention has no {' and no '.join(lacking)}")


class RopeThenWrite(Rope, Attention, Protocol):
    """For a backend that has both operations, and no kernel that fuses them."""

    def rope_and_write_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, cache: KVCache, batch: Batch
    ) -> None:
        self.rope(query, key, batch.positions, cos_sin)
        self.write_cache(key, value, cache, batch.slots)
