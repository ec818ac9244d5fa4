"""How much cache a rank would have with some layers and some shard, before any weight is loaded. Pure.

It serves to compare splits. `cache_size` sizes the cache, from memory that was measured.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from xpuray_worker.config import EngineConfig
from xpuray_worker.dtypes import choose_dtype_name
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import DeltaNet, Layer, State
from xpuray_worker.models.drafters.found import with_precision
from xpuray_worker.models.drafters.mtp import read_mtp
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.split import Part
from xpuray_worker.scheduling.balancing import Contexts
from xpuray_worker.scheduling.cache_size import SNAPSHOTS
from xpuray_worker.scheduling.footprint import footprints
from xpuray_worker.scheduling.sizing import RUNTIME_BYTES, SCORED_ROWS, card_cache_bytes, choose_limits, step_bytes
from xpuray_worker.scheduling.speculation.choice import choose_speculation
from xpuray_worker.scheduling.speculation.memory import speculation_needs


class Headroom:
    """Of drafters it counts the model's own MTP head, since the config says nothing of the size of another."""

    def __init__(self, config: EngineConfig, architecture: Architecture, smallest_card_bytes: int) -> None:
        self._config, self._architecture = config, architecture
        dtype = choose_dtype_name(
            config.dtype,
            architecture.checkpoint_dtype,
            config.device,
            has_bfloat16=True,
            overflows_float16=architecture.overflows_float16,
        )
        self._item_bytes = 4 if dtype == "float32" else 2
        self._scheme = read_scheme(architecture.quantization_config, config.quantization)
        self._limits = choose_limits(config, architecture, smallest_card_bytes)
        if architecture.blocks_of(DeltaNet):  # where memory is short, so are the states for a larger batch
            self._limits = replace(self._limits, max_num_seqs=min(self._limits.max_num_seqs, SCORED_ROWS))
        asked = config.speculative_config
        has_mtp = asked.method == "mtp" or (asked.method == "auto" and asked.model is None)
        mtp = read_mtp(architecture) if has_mtp else None
        self._speculation = choose_speculation(asked, mtp, self._limits, smallest_card_bytes)
        self._found = with_precision(config, mtp, None) if mtp and self._speculation else None
        self._sums = cache(self._sum_layers)

    def of_stage(self, parts: Sequence[Part], card_bytes: Sequence[int]) -> Contexts:
        """By its fullest rank. The layers of `parts` stand in for any others in what little else depends on them."""
        ranks = [self._of_rank(part, size) for part, size in zip(parts, card_bytes, strict=True)]
        return lambda layers: min(contexts(layers) for contexts in ranks)

    def last_stage_bytes(self, parts: Sequence[Part]) -> int:
        """What its ranks hold together that another stage's do not."""
        return sum(self._fixed_bytes(part) - self._fixed_bytes(part._replace(is_last=False)) for part in parts)

    def _of_rank(self, part: Part, card_bytes: int) -> Contexts:
        config, (weights, caches) = self._config, self._sums(part.shard)
        fixed = self._fixed_bytes(part)
        allowed = card_cache_bytes(config, card_bytes, card_bytes, 0) - fixed
        drafting = self._found.architecture.own.layers.values() if self._found and part.is_last else ()
        drafter_cache = sum(self._context_bytes(layer, part.shard) for layer in drafting)

        def contexts(layers: range) -> float:
            room = allowed - weights[layers.stop] + weights[layers.start]
            needed = drafter_cache + caches[layers.stop] - caches[layers.start]
            return room if room < 0 else min(room, config.kv_cache_memory_bytes or room) / needed

        return contexts

    def _fixed_bytes(self, part: Part) -> int:
        config, architecture, limits, item_bytes = self._config, self._architecture, self._limits, self._item_bytes
        (around,) = footprints(config, architecture, self._scheme, (part._replace(layers=range(0)),), item_bytes)
        held = around.weight_bytes + around.rounding_bytes + around.position_bytes * limits.max_model_len
        if self._speculation:
            needs = speculation_needs(config, architecture, self._found, self._speculation, limits, part, item_bytes)
            held += needs.fixed_bytes
        return RUNTIME_BYTES + held + step_bytes(config, architecture, limits, part, item_bytes)

    def _sum_layers(self, shard: Shard) -> tuple[list[int], list[int]]:
        """Running sums of their weights, and of their cache for one context."""
        architecture = self._architecture
        alone = tuple(Part(0, range(index, index + 1), shard, False) for index in range(architecture.num_layers))
        layers = footprints(self._config, architecture, self._scheme, alone, self._item_bytes)
        weights = (each.weight_bytes + each.rounding_bytes for each in layers)
        caches = (self._context_bytes(layer, shard) for layer in architecture.layers.values())
        return list(accumulate(weights, initial=0)), list(accumulate(caches, initial=0))

    def _context_bytes(self, layer: Layer, shard: Shard) -> int:
        own, limits = layer.mixer.cache(shard), self._limits
        if isinstance(own, State):
            return (1 + SNAPSHOTS) * own.num_bytes(self._item_bytes)
        tokens = min(limits.max_model_len, (own.window or limits.max_model_len) + limits.max_num_batched_tokens)
        item_bytes = 1 if self._config.kv_cache_dtype == "fp8" else self._item_bytes
        return tokens * 2 * own.num_kv_heads * own.head_size * item_bytes
