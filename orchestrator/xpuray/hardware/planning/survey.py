"""Estimates every TP size and weight width, and picks the one to run. Pure."""

from dataclasses import dataclass

from xpuray.config.settings import MAX_REPLICAS, Settings
from xpuray.hardware.planning.estimate import Estimate, estimate
from xpuray.hardware.planning.hardware import Hardware
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.scheduling.sizing import choose_limits

USUAL_MOST_CARDS = 8  # every TP size up to this is tried; above it, those that use all of the cards
USEFUL_CONTEXT = 8192  # with less, narrower weights are the better bargain
ROOMY_REQUESTS = 16  # with fewer, more cards are better spent on cache than on replicas

_WIDTHS = (None, "fp8", "sym_int4")  # the most exact first


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    architecture: Architecture
    max_model_len: int | None  # if one was asked for
    request_len: int
    estimates: list[Estimate]  # the most exact width first
    chosen: Estimate | None
    num_replicas: int
    has_tried_fp8_cache: bool = False  # as nothing else fitted. If a row was chosen, all rows have that cache.


def make_plan(
    settings: Settings,
    architecture: Architecture,
    hardware: Hardware,
    request_len: int,
    drafter: DrafterArchitecture | None = None,
) -> Plan:
    """A TP size, a width, a cache type or a number of replicas that `settings` states is kept."""
    if settings.ranks_per_device > 1:
        raise ConfigError("A plan gives each rank a card of its own. Leave ranks_per_device out.")
    config = settings.engine_config(hardware.product.kind or "xpu")
    choose_limits(config, architecture)  # what no card would mend is refused once
    sizes = _sizes(settings, architecture, hardware)
    asked = None if settings.max_model_len == AUTO_LENGTH else settings.max_model_len
    request_len = min(request_len, asked or architecture.max_context)

    def survey(config: EngineConfig) -> list[Estimate]:
        return [
            estimate(config.replace(quantization=width), architecture, hardware.product, size, request_len, drafter)
            for width in _widths(settings, architecture)
            for size in sizes
        ]

    estimates = survey(config)
    tries_fp8 = not (any(each.capacity for each in estimates) or "kv_cache_dtype" in settings.model_fields_set)
    narrower = survey(config.replace(kv_cache_dtype="fp8")) if tries_fp8 else []
    if any(each.capacity for each in narrower):
        estimates = narrower
    replicas = settings.data_parallel_size
    may_replicate = "data_parallel_size" not in settings.model_fields_set and hardware.product.kind != "cpu"
    cards = hardware.count // replicas if hardware.count else None
    chosen = _choose(estimates, asked, architecture.max_context, cards, may_replicate=may_replicate)
    if chosen and cards and may_replicate:
        replicas = min(cards // chosen.tensor_parallel_size, MAX_REPLICAS)
    return Plan(hardware, architecture, asked, request_len, estimates, chosen, replicas, tries_fp8)


def _widths(settings: Settings, architecture: Architecture) -> tuple[str | None, ...]:
    is_settled = "quantization" in settings.model_fields_set or read_scheme(architecture.quantization_config, None)
    return (settings.quantization,) if is_settled else _WIDTHS


def _sizes(settings: Settings, architecture: Architecture, hardware: Hardware) -> list[int]:
    size, replicas, count = settings.tensor_parallel_size, settings.data_parallel_size, hardware.count
    if hardware.product.kind == "cpu":
        if replicas > 1:
            raise ConfigError("A plan for the CPU is for one replica. Leave --data-parallel-size out.")
        return [size]
    if count is not None and size * replicas > count:
        raise ConfigError(
            f"{size * replicas} cards are needed, and the plan has {count}. "
            "Lower --tensor-parallel-size or --data-parallel-size, or name more with --cards."
        )
    if "tensor_parallel_size" in settings.model_fields_set:
        return [size]
    most = USUAL_MOST_CARDS if count is None else count // replicas
    sizes = (each for each in range(1, most + 1) if each <= USUAL_MOST_CARDS or most % each == 0)
    return [each for each in sizes if _can_split(architecture, each)]


def _can_split(architecture: Architecture, world_size: int) -> bool:
    try:
        architecture.shard(0, world_size)
    except ConfigError:
        return False
    return True


def _choose(
    estimates: list[Estimate], asked: int | None, max_context: int, cards: int | None, *, may_replicate: bool
) -> Estimate | None:
    """The most exact width that is of use, in the smallest group that has room to spare, or else with most cache.

    Within a width, groups in which the drafter fits come first.
    """
    starting = [each for each in estimates if each.capacity]
    context = asked or min(max_context, USEFUL_CONTEXT)
    useful = [each for each in starting if each.longest_context >= context and each.concurrent_requests]
    if not useful:
        return max(starting, key=lambda each: each.cache_tokens, default=None)
    alike = [each for each in useful if each.width == useful[0].width]
    alike = [each for each in alike if each.drafts and each.drafts.drafter] or alike
    if cards is None or may_replicate:
        for each in alike:
            assert each.capacity is not None
            has_room = each.concurrent_requests >= min(ROOMY_REQUESTS, each.capacity.max_num_seqs)
            leaves_none_idle = cards is None or cards % each.tensor_parallel_size == 0
            if has_room and each.has_margin and leaves_none_idle:
                return each
    return max(alike, key=lambda each: each.cache_tokens)
