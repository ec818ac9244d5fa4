"""Grouped-query attention over the paged cache, for this rank's heads."""

from torch import Tensor

from xpuray_kernels.ops.interface import Batch, CacheShape, KVCache
from xpuray_worker.layers.cache_scales import fold_cache_scales
from xpuray_worker.layers.linear import load_linears
from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.blocks import Attention
from xpuray_worker.models.tensors import Tensors


class PagedAttention:
    def __init__(self, parts: Parts, block: Attention, tensors: Tensors, cos_sin: Tensor) -> None:
        tensors, cache_scales = fold_cache_scales(parts, block, tensors)
        self.input, self.output = load_linears(parts, tensors)
        norms = {"q_norm": 1.0, "k_norm": cache_scales.key} if block.qk_norm else {}
        self._qk_norms = [parts.load_norm(tensors.plain[name]) / scale for name, scale in norms.items()]
        self._value_norm = parts.load_norm(tensors.plain["v_norm"]) / cache_scales.value if block.v_norm else None
        sinks = parts.load(tensors.plain["sinks"]) if block.has_sinks else None
        self._extras = (sinks, block.soft_cap) if block.has_sinks or block.soft_cap else ()
        num_heads, num_kv_heads = map(len, block.heads(parts.shard))
        self._head_counts = (num_heads * (1 + block.is_gated), *[num_kv_heads] * (len(block.modules) - 1))
        self._qkv_shape = (-1, sum(self._head_counts), block.head_size)
        self._is_gated = block.is_gated
        self._eps = parts.architecture.norm_eps
        self._scale: float = (block.scale or block.head_size**-0.5) * cache_scales.key
        self._value_scale = cache_scales.value  # which `output` undoes
        self._sees_whole_images = block.sees_whole_images
        self._window = block.window
        self._cos_sin = cos_sin
        self._kernels = parts.kernels
        self.cache_shape = CacheShape(num_kv_heads, block.head_size, parts.cache_dtype)

    def forward(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        return self.output.forward(self.mix(self.input.forward(x, batch.routing), batch, cache), batch.routing)

    def mix(self, projected: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        """All that lies between the two projections."""
        query, gate = self._write(projected, batch, cache)
        attended = self._attend(query, batch, cache)
        if gate is not None:
            attended *= gate.sigmoid()
        return attended.flatten(1)

    def attend(self, query: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        """Only reads the cache. A drafter may bring queries of its own, already rotated."""
        attended = self._attend(query, batch, cache)
        return attended if self._value_scale == 1 else attended.mul_(self._value_scale)

    def _attend(self, query: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        batch = batch.of_group(cache.group)
        if batch.visible_ends is not None and not self._sees_whole_images:
            batch = batch.without_visible_ends()
        return self._kernels.attention.attend(query, cache, batch, self._scale, self._window, *self._extras)

    def write(self, x: Tensor, batch: Batch, cache: KVCache) -> None:
        """Only fills the batch's slots."""
        self._write(self.input.forward(x, batch.routing), batch, cache)

    def _write(self, projected: Tensor, batch: Batch, cache: KVCache) -> tuple[Tensor, Tensor | None]:
        """Returns the queries and their gates."""
        kernels, gate, batch = self._kernels, None, batch.of_group(cache.group)
        heads = projected.view(self._qkv_shape).split_with_sizes(self._head_counts, 1)
        query, key, value = heads[0], heads[1], heads[-1]
        if self._is_gated:
            query, gate = query[:, 0::2], query[:, 1::2]
        if self._value_norm is not None:
            (query_norm, key_norm), norm = self._qk_norms, kernels.norm.norm_query_key_and_value
            query, key, value = norm(query, key, value, query_norm, key_norm, self._value_norm, self._eps)
        elif self._qk_norms:
            query_norm, key_norm = self._qk_norms
            query, key = kernels.norm.norm_query_and_key(query, key, query_norm, key_norm, self._eps)
        if (turned := self._cos_sin.shape[1]) == query.shape[2] and batch.rope_rows is None:
            kernels.rope_and_write_cache(query, key, value, self._cos_sin, cache, batch)
        else:
            rows = batch.positions if batch.rope_rows is None else batch.rope_rows
            table = self._cos_sin if batch.rope_table is None else batch.rope_table
            kernels.rope.rope(query[..., :turned], key[..., :turned], rows, table)
            kernels.attention.write_cache(key, value, cache, batch.slots)
        return query, gate
