"""What one TP size and weight width would come to. The engine's own sizing is run on predicted memory. Pure."""

import dataclasses
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from xpuray.hardware.planning.drafts import Drafts, describe_drafts, drafter_on
from xpuray.hardware.planning.hardware import Product
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig
from xpuray_worker.dtypes import choose_dtype_name
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.quantization import Scheme, read_scheme
from xpuray_worker.models.split import Split, single_stage
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling import sizing
from xpuray_worker.scheduling.cache_size import ContextTooLongError, RankMemory, cache_layouts, slabs_for_sequence
from xpuray_worker.scheduling.footprint import Footprint, footprints
from xpuray_worker.scheduling.speculation.fitting import Fit, Room, limits_of

# An allowance for what a rank holds on its card before any weight: the driver's context, kernels and collectives.
# An H200 holds 0.60 GiB with no collective. For Intel's driver and for collectives it has not been measured.
RUNTIME_BYTES = 768 << 20
# How far a prediction may be out: a share of the cache, and at least so many bytes.
DOUBT_SHARE, DOUBT_BYTES = 0.05, 256 << 20


class Estimate(Struct, frozen=True, kw_only=True):
    """Bytes are those of the rank that has the most."""

    tensor_parallel_size: int
    width: str  # of the weights, as the report names it: "bfloat16", "fp8" or "awq int4"
    quantization: str | None  # as --quantization
    shards: dict[str, list[int]]  # what each rank holds of each part
    weight_bytes: int
    tokens_s_ceiling: float | None  # for one request
    longest_context: int = 0  # with this row's drafts
    problem: str | None = None  # why it would not start; the fields below are then empty
    capacity: Capacity | None = None
    working_bytes: int = 0  # kept free for a step
    cache_bytes: int = 0
    cache_tokens: int = 0
    slab_bytes: int = 0  # which holds one state, or some pages
    concurrent_requests: int = 0  # of `request_len` tokens each
    has_margin: bool = False  # whether the whole context would still fit on a little less memory
    drafts: Drafts | None = None
    fallbacks: list[str] = []  # what the engine would say of speculation that does not fit


def estimate(
    config: EngineConfig,
    architecture: Architecture,
    product: Product,
    world_size: int,
    request_len: int,
    drafter: DrafterArchitecture | None = None,
) -> Estimate:
    """Where no length was asked for and the model's own has no margin, the estimate is for `--max-model-len auto`."""
    dtype = choose_dtype_name(
        config.dtype, architecture.checkpoint_dtype, config.device, has_bfloat16=not product.is_alchemist
    )
    item_bytes = 4 if dtype == "float32" else 2
    scheme = read_scheme(architecture.quantization_config, config.quantization)
    architecture.shard(0, world_size)
    split = single_stage(architecture.num_layers, world_size)
    ranks = footprints(config, architecture, scheme, split, item_bytes)
    group = _Group(config, architecture, product, split, ranks, item_bytes)
    result = Estimate(
        tensor_parallel_size=world_size,
        width=dtype if scheme is None else _width(scheme),
        quantization=config.quantization,
        shards=_shard_sizes(architecture, ranks),
        weight_bytes=max(rank.weight_bytes for rank in ranks),
        tokens_s_ceiling=product.steps_s([rank.step_bytes for rank in ranks]),
    )
    asked, found, fallbacks = drafter_on(config, drafter, world_size)
    has_margin = group.has_margin(config.max_model_len or architecture.max_context)
    try:
        room = group.room(config.max_model_len or (None if has_margin else AUTO_LENGTH))
        fit = room.fit(asked, found)
        working_bytes, cache_bytes = group.check(room, fit)
    except ContextTooLongError as refusal:
        return replace(result, problem=str(refusal), longest_context=refusal.longest)
    except ConfigError as refusal:
        return replace(result, problem=str(refusal))
    longest = fit.capacity.max_model_len
    if longest == config.max_model_len:
        with suppress(ConfigError):
            longest = max(longest, group.room(AUTO_LENGTH).longest_context(asked, fit))
    capacity = fit.capacity
    num_fitting = capacity.num_slabs // slabs_for_sequence(capacity, request_len)
    return replace(
        result,
        longest_context=longest,
        has_margin=has_margin,
        capacity=capacity,
        drafts=describe_drafts(room, fit, product),
        fallbacks=[*fallbacks, *fit.fallbacks],
        working_bytes=working_bytes,
        cache_bytes=cache_bytes,
        cache_tokens=capacity.cache_tokens,
        slab_bytes=max(layout.slab_bytes for layout in fit.layouts),
        concurrent_requests=min(capacity.max_num_seqs, num_fitting) if request_len <= capacity.max_model_len else 0,
    )


@dataclasses.dataclass(frozen=True)
class _Group:
    """Ranks that are started on paper, as often as a search needs."""

    config: EngineConfig
    architecture: Architecture
    product: Product
    split: Split
    ranks: list[Footprint]
    item_bytes: int

    def room(self, max_model_len: int | None) -> Room:
        """It raises what the engine would."""
        config, architecture = self.config.replace(max_model_len=max_model_len), self.architecture
        split, total_bytes, on_cpu = self.split, self.product.memory_bytes, self.product.kind == "cpu"
        limits = sizing.choose_limits(config, architecture, 0 if on_cpu else total_bytes)
        if max_bytes := self.product.max_allocation_bytes:
            limits = sizing.fit_allocations(limits, architecture, split, self.item_bytes, max_bytes)
        held = self._held_bytes(limits)
        self._require(held, "The weights and the runtime")
        card_bytes = 0 if on_cpu else total_bytes
        layouts = cache_layouts(config, [architecture], limits, self.item_bytes, split, card_bytes)
        memories = [
            RankMemory(part, layout, total_bytes, None if on_cpu else total_bytes - own)
            for part, layout, own in zip(split, layouts, held, strict=True)
        ]
        return Room(config, architecture, limits, self.item_bytes, memories, card_bytes)

    def check(self, room: Room, fit: Fit) -> tuple[int, int]:
        """The bytes of a step and of the cache.

        A cache whose size was given is not checked by the engine until it runs out of memory.
        """
        step = sizing.step_bytes(
            room.config, self.architecture, limits_of(fit.capacity), self.split[0], self.item_bytes
        )
        caches = [layout.num_bytes(fit.capacity.num_slabs) for layout in fit.layouts]
        parts = zip(self._held_bytes(room.limits), fit.needs, caches, strict=True)
        self._require(
            [held + needs.fixed_bytes + step + cache for held, needs, cache in parts], "Weights, cache and a step"
        )
        return step, max(caches)

    def has_margin(self, max_model_len: int) -> bool:
        """Whether that context would start even on a little less memory. `auto` stands for the model's own."""
        length = self.architecture.max_context if max_model_len == AUTO_LENGTH else max_model_len
        try:
            doubt_bytes = max(DOUBT_BYTES, int(DOUBT_SHARE * self._plain_cache_bytes(length)))
            memory_bytes = self.product.memory_bytes - doubt_bytes * (self.product.kind != "cpu")
            smaller = dataclasses.replace(self.product, memory_bytes=memory_bytes)
            dataclasses.replace(self, product=smaller)._plain_cache_bytes(length)
        except ConfigError:
            return False
        return True

    def _plain_cache_bytes(self, max_model_len: int) -> int:
        room = self.room(max_model_len)
        return self.check(room, room.without_speculation())[1]

    def _held_bytes(self, limits: sizing.Limits) -> list[int]:
        on_card = self.product.kind != "cpu"
        weights = (rank.weight_bytes + on_card * rank.rounding_bytes for rank in self.ranks)
        tables = (rank.position_bytes * limits.max_model_len for rank in self.ranks)
        return [RUNTIME_BYTES + sum(own) for own in zip(weights, tables, strict=True)]

    def _require(self, rank_bytes: list[int], what: str) -> None:
        needed, place = (sum(rank_bytes), "the host") if self.product.kind == "cpu" else (max(rank_bytes), "a card")
        if needed > self.product.memory_bytes:
            raise ConfigError(
                f"{what} take {needed / 2**30:.1f} GiB of {place}, which has {self.product.memory_bytes / 2**30:.1f}."
            )


def _width(scheme: Scheme) -> str:
    return scheme.name if scheme.at_load or scheme.name == scheme.kind else f"{scheme.name} {scheme.kind}"


def _shard_sizes(architecture: Architecture, ranks: list[Footprint]) -> dict[str, list[int]]:
    shares = ([block.shares(rank.shard) for rank in ranks] for block in architecture.blocks)
    return {name: [len(own[name]) for own in each] for each in shares for name in each[0]}
