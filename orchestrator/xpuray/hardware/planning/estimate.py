"""What one group of cards would come to at one width. The engine's own sizing is run on predicted memory. Pure."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from xpuray.hardware.planning.drafts import DraftedStep, Drafts, ceiling, describe_drafts, drafted_step, drafter_on
from xpuray.hardware.planning.hardware import Product
from xpuray.hardware.planning.links import Interconnect
from xpuray.hardware.planning.speed import Group
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig
from xpuray_worker.dtypes import choose_dtype_name
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.quantization import Scheme, read_scheme
from xpuray_worker.models.split import Split, stages_of
from xpuray_worker.models.vision import Tower
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling import sizing
from xpuray_worker.scheduling.cache_size import ContextTooLongError, RankMemory, cache_layouts, slabs_for_sequence
from xpuray_worker.scheduling.footprint import Footprint, footprints
from xpuray_worker.scheduling.images.fitting import fit_tower, image_bytes, left_out
from xpuray_worker.scheduling.speculation.fitting import Fit, Room, limits_of
from xpuray_worker.scheduling.splitting import choose_split

# How far a prediction may be out: a share of the cache, and at least so many bytes.
DOUBT_SHARE, DOUBT_BYTES = 0.05, 256 << 20


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a speed is estimated for: a prompt, and then output, over a link."""

    interconnect: Interconnect
    prompt_tokens: int

    @property
    def output_tokens(self) -> int:
        """A coding agent reads much more than it writes."""
        return max(1, self.prompt_tokens // 8)


class Speeds(Struct, frozen=True, kw_only=True):
    """Of one stream."""

    prefill_tokens_s: float
    decode_tokens_s: float
    drafted_tokens_s: float | None  # with a trained drafter, at the assumed acceptance
    request_s: float  # of the whole workload
    has_graphs: bool


class Estimate(Struct, frozen=True, kw_only=True):
    """Bytes are those of the rank that has the most."""

    tensor_parallel_size: int
    pipeline_parallel_size: int
    stage_layers: list[int]  # how many each stage has, from the first
    cards: list[str]  # by rank, and so from the last stage
    width: str  # of the weights, as the report names it: "bfloat16", "fp8" or "awq int4"
    quantization: str | None  # as --quantization
    shards: dict[str, list[int]]  # what each rank holds of each part, likewise
    weight_bytes: int
    tokens_s_ceiling: float | None  # for one request
    longest_context: int = 0  # with this row's drafts
    problem: str | None = None  # why it would not start; the fields below are then empty
    capacity: Capacity | None = None
    working_bytes: int = 0  # kept free for a step
    cache_bytes: int = 0
    cache_tokens: int = 0
    slab_bytes: int = 0  # which holds one state, or some pages; this is the mean over the ranks
    concurrent_requests: int = 0  # of `request_len` tokens each
    has_margin: bool = False  # whether the whole context would still fit on a little less memory
    drafts: Drafts | None = None
    tower_bytes: int = 0  # of rank 0, with the working memory for images
    fallbacks: list[str] = []  # what the engine would say of speculation or a vision tower that does not fit
    speeds: Speeds | None = None

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size


def estimate(
    config: EngineConfig,
    architecture: Architecture,
    cards: Sequence[Product],
    request_len: int,
    drafter: DrafterArchitecture | None = None,
    workload: Workload | None = None,
    tower: Tower | None = None,
) -> Estimate:
    """`cards` are by rank.

    Where no length was asked for, and the model's own has no margin or crowds out the drafter, the estimate is for
    `--max-model-len auto`.
    """
    has_bfloat16 = not any(card.is_alchemist for card in cards)
    dtype = choose_dtype_name(
        config.dtype,
        architecture.checkpoint_dtype,
        config.device,
        has_bfloat16=has_bfloat16,
        overflows_float16=architecture.overflows_float16,
    )
    group = _Group.of(config, architecture, cards, 4 if dtype == "float32" else 2)
    has_margin = group.has_margin(config.max_model_len or architecture.max_context)
    if not (config.max_model_len or has_margin):
        group = group.under(config.replace(max_model_len=AUTO_LENGTH))
    split, ranks, size = group.split, group.ranks, len(cards) // config.pipeline_parallel_size
    result = Estimate(
        tensor_parallel_size=size,
        pipeline_parallel_size=config.pipeline_parallel_size,
        stage_layers=[len(layers) for layers in stages_of(split)],
        cards=[card.name for card in cards],
        width=dtype if group.scheme is None else _width(group.scheme),
        quantization=config.quantization,
        shards=_shard_sizes(architecture, ranks),
        weight_bytes=max(rank.weight_bytes for rank in ranks),
        tokens_s_ceiling=ceiling(split, cards, [rank.step_bytes for rank in ranks]),
    )
    asked, found, fallbacks = drafter_on(config, drafter, size)
    try:
        room = group.room(group.config.max_model_len)
        fit = room.fit(asked, found)
        working_bytes, cache_bytes = group.check(room, fit)
    except ContextTooLongError as refusal:
        return replace(result, problem=str(refusal), longest_context=refusal.longest)
    except ConfigError as refusal:
        return replace(result, problem=str(refusal))
    if found and not fit.found and not group.config.max_model_len:
        shorter = estimate(
            config.replace(max_model_len=AUTO_LENGTH), architecture, cards, request_len, drafter, workload, tower
        )
        if shorter.drafts and shorter.drafts.drafter:
            return replace(shorter, has_margin=False)
    longest = fit.capacity.max_model_len
    if longest == config.max_model_len:
        with suppress(ConfigError):
            longest = max(longest, group.room(AUTO_LENGTH).longest_context(asked, fit))
    tower_bytes = 0
    if tower:
        try:
            fit = fit_tower(room, fit, tower)
        except ConfigError as error:
            fallbacks = [*fallbacks, left_out(error)]
        else:
            tower_bytes = image_bytes(room, tower, fit.capacity)[0]
            working_bytes, cache_bytes = group.check(room, fit)
    capacity, step = fit.capacity, drafted_step(room, fit, ranks)
    num_fitting = capacity.num_slabs // slabs_for_sequence(capacity, request_len)
    return replace(
        result,
        longest_context=longest,
        has_margin=has_margin,
        capacity=capacity,
        drafts=describe_drafts(split, cards, fit, ranks, step),
        fallbacks=[*fallbacks, *fit.fallbacks],
        tower_bytes=tower_bytes,
        working_bytes=working_bytes,
        cache_bytes=cache_bytes,
        cache_tokens=capacity.cache_tokens,
        slab_bytes=sum(layout.slab_bytes for layout in fit.layouts) // len(fit.layouts),
        concurrent_requests=min(capacity.max_num_seqs, num_fitting) if request_len <= capacity.max_model_len else 0,
        speeds=group.speeds(workload, capacity, step) if workload else None,
    )


@dataclasses.dataclass(frozen=True)
class _Group:
    """Ranks that are started on paper, as often as a search needs."""

    config: EngineConfig
    architecture: Architecture
    cards: Sequence[Product]
    scheme: Scheme | None
    split: Split
    ranks: list[Footprint]
    item_bytes: int

    @staticmethod
    def of(config: EngineConfig, architecture: Architecture, cards: Sequence[Product], item_bytes: int) -> "_Group":
        scheme = read_scheme(architecture.quantization_config, config.quantization)
        return _Group(config, architecture, cards, scheme, (), [], item_bytes).under(config)

    def under(self, config: EngineConfig) -> "_Group":
        """Stages and shards follow from the context too."""
        split, ranks = choose_split(config, self.architecture, self._card_bytes), self.ranks
        if split != self.split:
            ranks = footprints(config, self.architecture, self.scheme, split, self.item_bytes)
        return dataclasses.replace(self, config=config, split=split, ranks=ranks)

    def room(self, max_model_len: int | None) -> Room:
        """It raises what the engine would."""
        config, architecture = self.config.replace(max_model_len=max_model_len), self.architecture
        split, card_bytes = self.split, min(self._card_bytes)
        limits = sizing.choose_limits(config, architecture, card_bytes)
        if max_bytes := min(filter(None, (card.max_allocation_bytes for card in self.cards)), default=None):
            limits = sizing.fit_allocations(limits, architecture, split, self.item_bytes, max_bytes)
        held = self._held_bytes(limits)
        self._require(held, "The weights and the runtime")
        layouts = cache_layouts(config, [architecture], limits, self.item_bytes, split, card_bytes)
        memories = [
            RankMemory(part, layout, card.memory_bytes, card.memory_bytes - own if self._is_on_cards else None)
            for part, layout, card, own in zip(split, layouts, self.cards, held, strict=True)
        ]
        return Room(config, architecture, limits, self.item_bytes, memories, card_bytes)

    def check(self, room: Room, fit: Fit) -> tuple[int, int]:
        """The bytes of a step and of the cache.

        A cache whose size was given is not checked by the engine until it runs out of memory.
        """
        limits = limits_of(fit.capacity)
        steps = [sizing.step_bytes(room.config, self.architecture, limits, own, self.item_bytes) for own in self.split]
        caches = [layout.num_bytes(fit.capacity.num_slabs) for layout in fit.layouts]
        parts = zip(self._held_bytes(room.limits), (own.fixed_bytes for own in fit.needs), steps, caches, strict=True)
        self._require([sum(own) for own in parts], "Weights, cache and a step")
        return max(steps), max(caches)

    def has_margin(self, max_model_len: int) -> bool:
        """Whether that context would start even on a little less memory. `auto` stands for the model's own."""
        length = self.architecture.max_context if max_model_len == AUTO_LENGTH else max_model_len
        try:
            doubt_bytes = max(DOUBT_BYTES, int(DOUBT_SHARE * self._plain_cache_bytes(length))) * self._is_on_cards
            smaller = [dataclasses.replace(card, memory_bytes=card.memory_bytes - doubt_bytes) for card in self.cards]
            dataclasses.replace(self, cards=smaller)._plain_cache_bytes(length)
        except ConfigError:
            return False
        return True

    def speeds(self, workload: Workload, capacity: Capacity, step: DraftedStep | None) -> Speeds | None:
        rates = [rates for card in self.cards if (rates := card.rates)]
        if len(rates) < len(self.cards):
            return None
        group = Group(
            self.architecture,
            self.split,
            self.ranks,
            rates,
            workload.interconnect,
            self.item_bytes,
            is_int4=self.scheme is not None and self.scheme.bits == 4,
            is_eager=self.config.enforce_eager,
            unpacks=self.scheme is not None,
        )
        decode, prefill = group.speed(workload.prompt_tokens, capacity.max_num_batched_tokens)
        drafted = step.tokens_s(group, workload.prompt_tokens) if step else None
        return Speeds(
            prefill_tokens_s=prefill,
            decode_tokens_s=decode,
            drafted_tokens_s=drafted,
            # The engine stops drafting where that does not pay.
            request_s=workload.prompt_tokens / prefill + workload.output_tokens / max(decode, drafted or 0),
            has_graphs=group.has_graphs,
        )

    @property
    def _is_on_cards(self) -> bool:
        return self.cards[0].kind != "cpu"

    @property
    def _card_bytes(self) -> list[int]:
        return [card.memory_bytes * self._is_on_cards for card in self.cards]

    def _plain_cache_bytes(self, max_model_len: int) -> int:
        room = self.room(max_model_len)
        return self.check(room, room.without_speculation())[1]

    def _held_bytes(self, limits: sizing.Limits) -> list[int]:
        weights = (rank.weight_bytes + self._is_on_cards * rank.rounding_bytes for rank in self.ranks)
        tables = (rank.position_bytes * limits.max_model_len for rank in self.ranks)
        return [sizing.RUNTIME_BYTES + sum(own) for own in zip(weights, tables, strict=True)]

    def _require(self, rank_bytes: list[int], what: str) -> None:
        loads, place = (rank_bytes, "a card") if self._is_on_cards else ([sum(rank_bytes)], "the host")
        pairs = zip(loads, (card.memory_bytes for card in self.cards), strict=False)
        needed, memory_bytes = max(pairs, key=lambda pair: pair[0] - pair[1])
        if needed > memory_bytes:
            raise ConfigError(f"{what} take {needed / 2**30:.1f} GiB of {place}, which has {memory_bytes / 2**30:.1f}.")


def _width(scheme: Scheme) -> str:
    return scheme.name if scheme.at_load or scheme.name == scheme.kind else f"{scheme.name} {scheme.kind}"


def _shard_sizes(architecture: Architecture, ranks: list[Footprint]) -> dict[str, list[int]]:
    shares = ([block.shares(rank.shard) for rank in ranks] for block in architecture.blocks)
    return {name: [len(own[name]) for own in each] for each in shares for name in each[0]}
