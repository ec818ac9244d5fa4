"""How many slabs the cache gets, and so how long the context and how large the batch can be. Pure.

Pages and states share the slabs by need, so the cache takes all the memory that it may, whatever the context.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from xpuray_kernels.alchemist import MAX_ALLOCATION_BYTES
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.split import Part, Split
from xpuray_worker.protocol.messages import Capacity, Speculation
from xpuray_worker.scheduling.cache import most_pages_held
from xpuray_worker.scheduling.layout import Layout, lay_out
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.sizing import Limits, card_cache_bytes, step_bytes

HOST_MEMORY_SHARE = 0.1  # for the caches of all CPU ranks together
CHUNK_BESIDE_DECODES = 1024  # the default of --long-prefill-token-threshold
CHECKED_TOKENS = 200  # the longest text of the start-up checks
SNAPSHOTS = 2  # of a sequence: at the end of its prompt, and of its output

ONLY_JUST_FITS = (
    "The context only just fits. No memory is set aside for copies to host memory, or for snapshots of a state near "
    "the end of the context. Lower --max-model-len a little."
)


class ContextTooLongError(ConfigError):
    def __init__(self, message: str, longest: int = 0) -> None:
        super().__init__(message)
        self.longest = longest


@dataclass(frozen=True)
class RankMemory:
    """One rank with its weights loaded. The engine measures it, and `xpuray plan` predicts it."""

    part: Part
    layout: Layout
    total_bytes: int  # of its card, or of its host
    free_bytes: int | None  # None on the CPU


def cache_layouts(
    config: EngineConfig,
    models: Sequence[Architecture],
    limits: Limits,
    item_bytes: int,
    split: Split,
    card_bytes: int,
) -> list[Layout]:
    """One for each rank. `models` are the target and then its drafter, if it has one. The card is the largest."""
    mixers = [layer.mixer for model in models for layer in model.layers.values()]
    cache_item_bytes = 1 if config.kv_cache_dtype == "fp8" else item_bytes
    # Only Alchemist refuses 4 GiB in one piece, but Intel's drivers have had faults past it on other cards too.
    fewest_planes = card_bytes // MAX_ALLOCATION_BYTES if config.device == "xpu" else 0
    return lay_out(mixers, split, limits.block_size, item_bytes, cache_item_bytes, fewest_planes)


def slabs_for_pages(capacity: Capacity, num_tokens: int) -> int:
    """That hold so many tokens in every group, with nothing freed behind a window."""
    return _slabs(capacity, [pages_for(num_tokens, capacity.block_size)] * len(capacity.groups))


def slabs_for_sequence(capacity: Capacity, num_tokens: int) -> int:
    """The most that one sequence of this length holds, with its state."""
    count = pages_for(num_tokens, capacity.block_size)
    return _slabs(capacity, [min(count, most) for most in most_pages_held(capacity)]) + bool(capacity.num_state_slots)


def _slabs(capacity: Capacity, pages: list[int]) -> int:
    return sum(-(-count // group.pages_per_slab) for count, group in zip(pages, capacity.groups, strict=True))


@dataclass(frozen=True)
class Sizer:
    config: EngineConfig
    architecture: Architecture
    item_bytes: int
    ranks: list[RankMemory]
    speculation: Speculation | None = None
    image_limits: tuple[int, bool] = 0, False  # the tokens of the largest, and whether they attend both ways

    def size(self, limits: Limits, *, is_frugal: bool = False) -> Capacity:
        """It has no graphs yet. If frugal, the cache is no larger than the context and the batch need."""
        if self.config.max_model_len == AUTO_LENGTH:
            limits = replace(limits, max_model_len=self._longest_context(limits) or limits.block_size)
        if (capacity := self._fit(limits)) is None:
            raise self._refusal(limits)
        if is_frugal and not self.config.num_gpu_blocks_override:
            return self._with_slabs(capacity, max(self._for_context(capacity, limits), self._for_checks(capacity)))
        return capacity

    def size_tightly(self, limits: Limits) -> Capacity | None:
        """Rather than refuse a context that was asked for, it sets nothing aside for the prefix cache."""
        if self.speculation or self.config.max_model_len == AUTO_LENGTH:
            return None
        bare = replace(self, config=self.config.replace(enable_prefix_caching=False))
        return bare.size(limits, is_frugal=True) if bare._fit(limits) else None

    @property
    def _has_states(self) -> bool:
        return any(rank.layout.state_bytes for rank in self.ranks)

    def _fit(self, limits: Limits) -> Capacity | None:
        capacity = self._largest_batch(limits)
        if override := self.config.num_gpu_blocks_override:
            fits = override >= max(self._fewest_pages(capacity)) and capacity.num_slabs <= self._most_slabs(limits)
        else:
            fits = capacity.num_slabs >= max(self._for_context(capacity, limits), self._for_checks(capacity))
        return capacity if fits else None

    def _longest_context(self, limits: Limits) -> int:
        """It is searched for, since a longer one needs a larger step, which leaves a smaller cache."""

        def length(pages: int) -> int:
            return min(limits.max_model_len, pages * limits.block_size)

        counts = range(1, pages_for(limits.max_model_len, limits.block_size) + 1)
        return length(bisect_left(counts, True, key=lambda n: not self._fit(replace(limits, max_model_len=length(n)))))

    def _largest_batch(self, limits: Limits) -> Capacity:
        """Each sequence needs a state. Fewer of them also make a smaller step, which leaves a larger cache."""

        def is_too_many(sequences: int) -> bool:
            smaller = replace(limits, max_num_seqs=sequences)
            capacity = self._divide(smaller, limits)
            if self.config.num_gpu_blocks_override:
                return capacity.num_slabs > self._affordable_slabs(smaller)
            return capacity.num_slabs < self._for_checks(capacity)

        most = limits.max_num_seqs
        if self._has_states and is_too_many(most):
            most = max(1, bisect_left(range(1, most), True, key=is_too_many))
        return self._divide(replace(limits, max_num_seqs=most), limits)

    def _divide(self, limits: Limits, asked: Limits) -> Capacity:
        config, threshold = self.config, self.config.long_prefill_token_threshold
        capacity = Capacity(
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            block_size=limits.block_size,
            num_pages=0,
            num_state_slots=self._has_states,
            groups=self.ranks[0].layout.groups,
            vocab_size=self.architecture.vocab_size,
            max_chunk_beside_decodes=CHUNK_BESIDE_DECODES if threshold is None else threshold,
            max_loras=config.max_loras if config.enable_lora else 0,
            max_cpu_loras=(config.max_cpu_loras or config.max_loras) if config.enable_lora else 0,
            speculation=self.speculation,
            num_stages=self.ranks[0].part.stage + 1,
            max_image_tokens=self.image_limits[0],
            images_attend_both_ways=self.image_limits[1],
        )
        if override := config.num_gpu_blocks_override:
            states = self._has_states * (limits.max_num_seqs + max(1, self._snapshots(asked)))
            return self._with_slabs(capacity, slabs_for_pages(capacity, override * limits.block_size) + states)
        count = self._affordable_slabs(limits)
        if config.device == "cpu":  # it takes no more than the batch can use
            each = slabs_for_pages(capacity, limits.max_model_len) + self._has_states * (1 + SNAPSHOTS)
            count = min(count, limits.max_num_seqs * each)
        return self._with_slabs(capacity, count)

    def _with_slabs(self, capacity: Capacity, count: int) -> Capacity:
        pages = count * capacity.groups[0].pages_per_slab
        return structs.replace(capacity, num_pages=pages, num_state_slots=count * self._has_states)

    def _room_bytes(self, limits: Limits, rank: RankMemory) -> int:
        if self.config.kv_cache_memory_bytes:
            return self.config.kv_cache_memory_bytes
        if rank.free_bytes is None:
            share = rank.layout.slab_bytes / sum(each.layout.slab_bytes for each in self.ranks)
            return int(HOST_MEMORY_SHARE * share * rank.total_bytes)
        step = step_bytes(self.config, self.architecture, limits, rank.part, self.item_bytes)
        return card_cache_bytes(self.config, rank.free_bytes, rank.total_bytes, step)

    def _affordable_slabs(self, limits: Limits) -> int:
        counts = (rank.layout.count_slabs(self._room_bytes(limits, rank)) for rank in self.ranks)
        return min(*counts, self._most_slabs(limits))

    def _most_slabs(self, limits: Limits) -> int:
        """With which no plane is too large for one allocation."""
        is_in_few_planes = self.config.device == "xpu" and self.ranks[0].part.stage > 0  # as a stage has few layers
        plane_bytes = limits.max_allocation_bytes or (MAX_ALLOCATION_BYTES if is_in_few_planes else 1 << 62)
        return min(rank.layout.count_slabs(plane_bytes * rank.layout.num_planes) for rank in self.ranks)

    def _snapshots(self, asked: Limits) -> int:
        return min(SNAPSHOTS, asked.max_num_seqs) * self.config.enable_prefix_caching

    def _fewest_pages(self, capacity: Capacity) -> list[int]:
        checked = pages_for(_checked_tokens(capacity), capacity.block_size)
        return [max(most, checked) for most in most_pages_held(capacity)]

    def _for_context(self, capacity: Capacity, asked: Limits) -> int:
        """The slabs of the longest sequence, with its state and its snapshots."""
        return _slabs(capacity, self._fewest_pages(capacity)) + self._has_states * (1 + self._snapshots(asked))

    def _for_checks(self, capacity: Capacity) -> int:
        """The slabs of the start-up checks: a state for each row, one snapshot, and a text that all rows share."""
        return slabs_for_pages(capacity, _checked_tokens(capacity)) + self._has_states * (capacity.max_num_seqs + 1)

    def _refusal(self, limits: Limits) -> ContextTooLongError:
        config, capacity, longest = self.config, self._largest_batch(limits), self._longest_context(limits)
        override, pages = config.num_gpu_blocks_override, max(self._fewest_pages(capacity))
        needed = max(self._for_context(capacity, limits), self._for_checks(capacity))
        shorter = f"Lower --max-model-len to {longest:,}" if longest else "Use a smaller model"
        if override and override < pages:
            return ContextTooLongError(
                f"{limits.max_model_len:,} tokens need {pages:,} pages, and --num-gpu-blocks-override gives "
                f"{override:,}. Raise it, or lower --max-model-len to {longest:,}.",
                longest,
            )
        if override or needed > self._most_slabs(limits):
            allowed = self._with_slabs(capacity, self._most_slabs(limits)).num_pages
            way_out = "Lower --num-gpu-blocks-override" if override else shorter
            return ContextTooLongError(
                f"This card cannot allocate 4 GiB in one piece, which allows {allowed:,} pages. {way_out}.", longest
            )
        batch = replace(limits, max_num_seqs=capacity.max_num_seqs)
        rank = min(self.ranks, key=lambda each: self._room_bytes(batch, each) / each.layout.slab_bytes)
        more = "raise --gpu-memory-utilization, --tensor-parallel-size or --pipeline-parallel-size"
        if config.kv_cache_memory_bytes:
            more = "raise --kv-cache-memory-bytes"
        elif config.device == "cpu":
            more = "set --num-gpu-blocks-override"
        elif self.architecture.pooler:
            more = "raise --gpu-memory-utilization or --tensor-parallel-size"
        narrower = " also helps" if config.kv_cache_dtype == "fp8" else " and --kv-cache-dtype fp8 also help"
        return ContextTooLongError(
            f"{limits.max_model_len:,} tokens need {rank.layout.num_bytes(needed) / 2**30:.2f} GiB of cache a rank, "
            f"and {self._room_bytes(batch, rank) / 2**30:.2f} GiB is free for it. {shorter}, or {more}. "
            f"A lower --max-num-seqs{narrower}.",
            longest,
        )


def _checked_tokens(capacity: Capacity) -> int:
    return min(capacity.max_model_len, max(CHECKED_TOKENS, 2 * capacity.block_size))
