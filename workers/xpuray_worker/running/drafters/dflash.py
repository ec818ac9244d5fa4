"""DFlash and DFlash2. One pass over the last token and some masks fills in the masks.

The cache holds no hidden state of the drafter's own: every layer projects its keys and values from the target's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpuray_kernels.ops.interface import Batch, CacheShape, KVCache
from xpuray_worker.layers.feed_forward import GatedMLP
from xpuray_worker.layers.linear import Linear, RowParallelLinear
from xpuray_worker.layers.parts import Parts, RMSNorm
from xpuray_worker.models.blocks import MLP, Attention
from xpuray_worker.models.drafters.dflash import CODEBOOKS, CONVOLUTIONS, SELECTOR_PROJECTION, DFlashArchitecture
from xpuray_worker.models.rope import Rope
from xpuray_worker.models.tensors import Tensors
from xpuray_worker.running.drafters.interface import Computed, Drafter, Drafting, Pick

Function = Callable[[Tensor], Tensor]


class DFlashDrafter(Drafter):
    """A block has the size that it was trained with, however many of its drafts are wanted."""

    def __init__(
        self,
        architecture: DFlashArchitecture,
        parts: Parts,
        tables: Mapping[Rope, Tensor],
        embed: Function,
        head: Function,
        pick: Pick,
    ) -> None:
        plain, second = architecture.extra.plain, architecture.second_version
        self._architecture = architecture
        self._layers = [_Layer(architecture, parts, name, tables) for name in architecture.own.layers]
        self._join = Linear.load(parts, architecture.matmul("fc"))
        self._context_norm, self._norm = RMSNorm(parts, plain["hidden_norm"]), RMSNorm(parts, plain["norm"])
        self._selector = _Selector(architecture, parts, second.selector_top_k, pick) if second else None
        self._embed, self._head, self._pick = embed, head, pick
        self._dtype = parts.weights.dtype  # which may differ from the target's
        self.taps = architecture.taps
        self.cache_shapes = [layer.attention.cache_shape for layer in self._layers]

    def observe(self, step: Computed, caches: Sequence[Any]) -> None:
        context = self._context_norm.forward(self._join.forward(step.features.to(self._dtype), None))
        for layer, cache in zip(self._layers, caches, strict=True):
            layer.attention.write(context, None, step.batch, cache)

    def draft(self, step: Drafting, count: int, caches: Sequence[Any]) -> None:
        width, first = self._architecture.reach, self._architecture.first_draft
        token_ids = step.rows.new_full((len(step.rows), width), self._architecture.mask_token_id)
        token_ids[:, 0] = step.token_ids(0)
        embedded = self._embed(token_ids.flatten())
        hidden = self._forward(embedded.to(self._dtype), step.batch(0, width), caches)
        # From here on, all sequences' first drafts come first.
        hidden = hidden.unflatten(0, (-1, width))[:, first : first + count].transpose(0, 1).flatten(0, 1).contiguous()
        logits = self._head(hidden)
        if self._selector:
            self._selector.propose(step, hidden, logits)
            return
        offsets = torch.arange(1, count + 1, device=logits.device)[:, None]
        every = replace(step, rows=step.rows.repeat(count), starts=(step.starts + offsets).flatten(), host_starts=None)
        every.propose(0, self._pick(logits, every.sampling(0)))

    def _forward(self, residual: Tensor, batch: Batch, caches: Sequence[Any]) -> Tensor:
        batches = {True: batch, False: replace(batch, is_causal=False, scratch={})}
        update: Tensor | None = None
        for layer, is_causal, cache in zip(self._layers, self._architecture.are_causal, caches, strict=True):
            attend = partial(layer.attention.forward, batch=batches[is_causal], cache=cache)
            blocks = attend, partial(layer.mlp.forward, routing=None)
            for norm, convolution, block in zip(layer.norms, layer.convolutions, blocks, strict=True):
                x = norm.forward(residual) if update is None else norm.add_and_forward(update, residual)
                update = convolution.around(block, x) if convolution else block(x)
        assert update is not None
        return self._norm.add_and_forward(update, residual)


class _Layer:
    def __init__(
        self, architecture: DFlashArchitecture, parts: Parts, name: str, tables: Mapping[Rope, Tensor]
    ) -> None:
        layer, second = architecture.own.layers[name], architecture.second_version
        assert isinstance(layer.mixer, Attention) and isinstance(layer.feed_forward, MLP)
        attention, mlp, norms = layer.tensors(name, parts.shard)
        self.attention = _Attention(parts, layer.mixer, attention, tables[layer.mixer.rope])
        self.mlp = GatedMLP(parts, layer.feed_forward, mlp)
        self.norms = [RMSNorm(parts, norms.plain[norm]) for norm in layer.norms]
        self.convolutions = [
            _Convolution(architecture, parts, f"{name}.{each}", second.conv_group_size) if second else None
            for each in CONVOLUTIONS
        ]


class _Attention:
    """The queries have a matmul of their own, as the context needs none."""

    def __init__(self, parts: Parts, block: Attention, tensors: Tensors, cos_sin: Tensor) -> None:
        qkv, output = tensors.matmuls
        self._query = Linear.load(parts, qkv._replace(slices=qkv.slices[:1]))
        self._key_value = Linear.load(parts, qkv._replace(slices=qkv.slices[1:]))
        self._output = RowParallelLinear.load(parts, output)
        self._query_norm, self._key_norm = (RMSNorm(parts, tensors.plain[name]) for name in ("q_norm", "k_norm"))
        self._block, self._cos_sin, self._kernels = block, cos_sin, parts.kernels
        self.cache_shape = CacheShape(block.cache(parts.shard).num_kv_heads, block.head_size, parts.cache_dtype)

    def forward(self, x: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        query = self._query_norm.forward(self._heads(self._query, x))
        self.write(x, query, batch, cache)
        batch, scale = batch.of_group(cache.group), self._block.head_size**-0.5
        attended = self._kernels.attention.attend(query, cache, batch, scale, self._block.window)
        return self._output.forward(attended.flatten(1), None)

    def write(self, x: Tensor, query: Tensor | None, batch: Batch, cache: KVCache) -> None:
        """Fills the batch's slots, and rotates `query`. The kernel needs one, so the spent keys can stand in."""
        spent, value = self._heads(self._key_value, x).chunk(2, dim=1)
        key, batch = self._key_norm.forward(spent), batch.of_group(cache.group)
        self._kernels.rope_and_write_cache(spent if query is None else query, key, value, self._cos_sin, cache, batch)

    def _heads(self, linear: Linear, x: Tensor) -> Tensor:
        return torch.unflatten(linear.forward(x, None), 1, (-1, self._block.head_size))


class _Convolution:
    """Two causal convolutions within a block of tokens. Each token adds to their weights, for groups of channels."""

    def __init__(self, architecture: DFlashArchitecture, parts: Parts, name: str, group_size: int) -> None:
        self._base = parts.load(architecture.extra.plain[name]).unflatten(2, (-1, group_size))
        self._changes = Linear.load(parts, architecture.matmul(f"{name}.kernel_projection"))
        self._width = architecture.reach

    def around(self, block: Function, x: Tensor) -> Tensor:
        changes = self._changes.forward(x, None).reshape(-1, self._width, *self._base.shape[:3], 1)
        before, after = (self._base + changes).flatten(4).unbind(2)  # each [sequences, width, taps, hidden]
        return self._convolve(block(self._convolve(x, before)), after)

    def _convolve(self, x: Tensor, weights: Tensor) -> Tensor:
        x = x.unflatten(0, (-1, self._width))
        output = x * weights[:, :, 0]
        for back in range(1, min(weights.shape[2], self._width)):
            output[:, back:].addcmul_(x[:, :-back], weights[:, back:, back])
        return output.flatten(0, 1)


class _Selector:
    """Picks each draft among the likeliest tokens, with a score for how well it follows the token before."""

    def __init__(self, architecture: DFlashArchitecture, parts: Parts, top_k: int, pick: Pick) -> None:
        self._predecessors, successors = (parts.load(architecture.extra.plain[name]) for name in CODEBOOKS)
        span = parts.shard.aligned(architecture.own.vocab_size)
        self._successors = successors[span.start : span.stop]
        self._projection = Linear.load(parts, architecture.matmul(SELECTOR_PROJECTION))
        self._top_k, self._pick, self._collective = top_k, pick, parts.collective

    def propose(self, step: Drafting, hidden: Tensor, logits: Tensor) -> None:
        values, columns = self._own_candidates(logits)
        edges = self._successors[columns].float() * self._projection.forward(hidden, None)[:, None]
        token_ids, size = step.token_ids(0), len(step.rows)
        for offset, first in enumerate(range(0, len(logits), size), 1):
            place = slice(first, first + size)
            scores = values[place] + (edges[place] * self._predecessors[token_ids, None]).sum(dim=2)
            spread = scores.new_full((size, logits.shape[1]), -math.inf).scatter_(1, columns[place], scores)
            token_ids = step.propose(offset, self._pick(spread, step.sampling(offset)))

    def _own_candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """This shard's best logits and their columns. Those that are not among the best of all shards get -inf."""
        values, columns = logits.topk(min(self._top_k, logits.shape[1]))
        values, collective = values.float(), self._collective
        if collective.world_size > 1:
            table = values.new_zeros(len(values), collective.world_size, self._top_k)
            table[:, collective.rank].fill_(-math.inf)[:, : values.shape[1]] = values
            floor = collective.all_reduce(table.flatten(1)).topk(self._top_k).values[:, -1:]
            values = values.masked_fill(values < floor, -math.inf)
        return values, columns
