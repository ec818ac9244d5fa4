"""Sizes the cache with as much speculation as fits: a trained drafter, or text matches alone, or none. Pure.

What starts without speculation also starts with it, and with the context that was asked for.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from msgspec import structs

from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig, RestartConfig, SpeculativeConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters.found import FoundDrafter
from xpuray_worker.models.split import Split
from xpuray_worker.protocol.messages import Capacity, Speculation
from xpuray_worker.scheduling.cache_size import ONLY_JUST_FITS, ContextTooLongError, RankMemory, Sizer, cache_layouts
from xpuray_worker.scheduling.layout import Layout
from xpuray_worker.scheduling.pooling import pooling_capacity
from xpuray_worker.scheduling.resizing import resize_cache
from xpuray_worker.scheduling.sizing import Limits, step_bytes
from xpuray_worker.scheduling.speculation.choice import choose_speculation
from xpuray_worker.scheduling.speculation.memory import Needs, speculation_needs

# The least that is kept of an automatic context, where the method is `auto` and where it was named.
KEPT_CONTEXT, KEPT_CONTEXT_IF_NAMED = 2 / 3, 1 / 4
_KEPT_SEQUENCES = 0.5  # in a restart


@dataclass(frozen=True)
class Fit:
    capacity: Capacity  # without graphs
    layouts: list[Layout]  # of each rank
    needs: list[Needs]  # likewise
    found: FoundDrafter | None = None  # if it is used
    losses: list[str] = field(default_factory=list)  # of a restart
    fallbacks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Room:
    """A group with the model's weights loaded, and no drafter's."""

    config: EngineConfig
    architecture: Architecture
    limits: Limits
    item_bytes: int
    ranks: list[RankMemory]
    card_bytes: int  # of the smallest card

    @property
    def split(self) -> Split:
        return tuple(rank.part for rank in self.ranks)

    def fit(self, asked: SpeculativeConfig, found: FoundDrafter | None, measured: list[int] | None = None) -> Fit:
        """`measured` is what each rank's card lost to loading the drafter, which then replaces the prediction."""
        plain, last = self.without_speculation(), self.split[0].layers
        options = [(asked, found)] * bool(found) + [(asked.without_drafter(), None)]
        chosen, too_short, too_large = plain, [], []
        for option, drafter in options:
            name = f"The {drafter.architecture.method} drafter" if drafter else "Speculative decoding"
            if drafter and (first := min(drafter.architecture.reads, default=last.start)) < last.start:
                too_short.append(
                    f"{name} is off, which is slower, as it reads the cache of the last {last.stop - first} layers, "
                    f"and the last stage has only {len(last)}. Give it more with VLLM_PP_LAYER_PARTITION."
                )
                continue
            if self._speculation(option, drafter, plain.capacity) is None:
                if option.method not in ("auto", "none") or option.model:
                    too_short.append(f"{name} is off, as the context or --max-num-batched-tokens is too short for it.")
                continue
            with suppress(ConfigError):
                fit = self._with(option, drafter, measured if drafter else None)
                if self._is_worth_it(option, fit, plain):
                    chosen = fit
                    break
            too_large.append((name, self._advice(option, drafter)))
        crowded_out = (
            f"{name} is off, which is slower, as it does not fit in memory beside a context of "
            f"{chosen.capacity.max_model_len:,} tokens. {advice}"
            for name, advice in too_large
        )
        return replace(chosen, fallbacks=[*too_short, *crowded_out, *chosen.fallbacks])

    def longest_context(self, asked: SpeculativeConfig, like: Fit) -> int:
        """Within the limits, and with the same drafts as that fit."""
        room = replace(self, config=self.config.replace(max_model_len=AUTO_LENGTH))
        if like.capacity.speculation is None:
            return room.without_speculation().capacity.max_model_len
        return room._with(asked if like.found else asked.without_drafter(), like.found, None).capacity.max_model_len

    def without_speculation(self) -> Fit:
        capacity, said = self._size(self.limits, self.ranks)
        if pooler := self.architecture.pooler:
            capacity = pooling_capacity(capacity, self.config, pooler)
        fit = Fit(capacity, [rank.layout for rank in self.ranks], [Needs()] * len(self.ranks))
        return replace(fit, fallbacks=said) if said == [ONLY_JUST_FITS] else replace(fit, losses=said)

    def holds(self, capacity: Capacity, ranks: list[RankMemory]) -> bool:
        """The cache and a step. A cache whose size was given does not shrink to make room."""
        for rank in ranks:
            step = step_bytes(self.config, self.architecture, limits_of(capacity), rank.part, self.item_bytes)
            needed = (step + rank.layout.num_bytes(capacity.num_slabs)) * self.config.ranks_per_device
            if rank.free_bytes is not None and needed > rank.free_bytes:
                return False
        return True

    def _with(self, asked: SpeculativeConfig, found: FoundDrafter | None, measured: list[int] | None) -> Fit:
        config, limits = self.config, self.limits
        widest = self._speculation(asked, found, limits)
        assert widest is not None
        needs = [
            speculation_needs(config, self.architecture, found, widest, limits, part, self.item_bytes)
            for part in self.split
        ]
        if measured:
            shared = config.ranks_per_device
            needs = [replace(own, weight_bytes=size // shared) for own, size in zip(needs, measured, strict=True)]
        models = [self.architecture, *([found.architecture.own] if found and not found.architecture.reads else ())]
        largest = max(rank.total_bytes for rank in self.ranks)
        layouts = cache_layouts(config, models, limits, self.item_bytes, self.split, largest)
        ranks = []
        for rank, own, layout in zip(self.ranks, needs, layouts, strict=True):
            free = rank.free_bytes and max(0, rank.free_bytes - config.ranks_per_device * own.fixed_bytes)
            ranks.append(replace(rank, layout=layout, free_bytes=free))
        capacity, losses = self._size(limits, ranks, widest)
        if (config.kv_cache_memory_bytes or config.num_gpu_blocks_override) and not self.holds(capacity, ranks):
            raise ConfigError("The cache of the given size leaves no room for speculation.")
        capacity = structs.replace(capacity, speculation=self._speculation(asked, found, capacity))
        return Fit(capacity, layouts, needs, found, losses)

    def _is_worth_it(self, asked: SpeculativeConfig, fit: Fit, plain: Fit) -> bool:
        capacity, most = fit.capacity, plain.capacity
        if capacity.speculation is None:
            return False
        if not isinstance(self.config, RestartConfig):
            kept = KEPT_CONTEXT if asked.method == "auto" and not asked.model else KEPT_CONTEXT_IF_NAMED
            return self.config.max_model_len != AUTO_LENGTH or capacity.max_model_len >= kept * most.max_model_len
        earlier = self.config.earlier.speculation
        if not earlier or (fit.found and not earlier.drafter):  # nothing gives way to what the first group lacked
            return not fit.losses
        sequences = min(most.max_num_seqs, self.config.earlier.max_num_seqs)
        return capacity.max_num_seqs >= _KEPT_SEQUENCES * sequences and capacity.max_model_len >= most.max_model_len

    def _advice(self, asked: SpeculativeConfig, found: FoundDrafter | None) -> str:
        if isinstance(self.config, RestartConfig) and self.config.earlier.speculation:
            return "A restart may have found less memory free. See what else uses the card."
        if self.config.kv_cache_memory_bytes or self.config.num_gpu_blocks_override:
            return "Lower --max-model-len, or leave --kv-cache-memory-bytes and --num-gpu-blocks-override out."
        narrower = "" if self.config.kv_cache_dtype == "fp8" else "--kv-cache-dtype fp8, "
        more = f"{narrower}--gpu-memory-utilization, --tensor-parallel-size or --pipeline-parallel-size"
        with suppress(ConfigError):
            shorter = replace(self, config=self.config.replace(max_model_len=AUTO_LENGTH))._with(asked, found, None)
            return f"Lower --max-model-len to {shorter.capacity.max_model_len:,}, or make room with {more}."
        return f"Make room with {more}."

    def _size(
        self, limits: Limits, ranks: list[RankMemory], speculation: Speculation | None = None
    ) -> tuple[Capacity, list[str]]:
        sizer = Sizer(self.config, self.architecture, self.item_bytes, ranks, speculation)
        if isinstance(self.config, RestartConfig):
            return resize_cache(sizer, limits, self.config.earlier)
        try:
            return sizer.size(limits), []
        except ContextTooLongError:
            if capacity := sizer.size_tightly(limits):
                return capacity, [ONLY_JUST_FITS]
            raise

    def _speculation(
        self, asked: SpeculativeConfig, found: FoundDrafter | None, within: Limits | Capacity
    ) -> Speculation | None:
        if self.architecture.pooler:
            return None
        return choose_speculation(asked, found.architecture if found else None, limits_of(within), self.card_bytes)


def limits_of(within: Limits | Capacity) -> Limits:
    return Limits(within.max_model_len, within.max_num_seqs, within.max_num_batched_tokens, within.block_size)
