"""Estimates every TP size and weight width, ranks the layouts at the width that serves, and picks one. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from xpuray.config.settings import Settings
from xpuray.hardware.planning.estimate import Estimate, Workload, estimate
from xpuray.hardware.planning.hardware import Hardware, Product
from xpuray.hardware.planning.layouts import Layout, list_layouts
from xpuray.hardware.planning.links import DEFAULT_LINK, LINKS, Interconnect
from xpuray.hardware.planning.ranking import Ranked, prompt_tokens, rank_layouts
from xpuray_worker.config import AUTO_LENGTH, ConfigError
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.vision import Tower
from xpuray_worker.scheduling.sizing import choose_limits

USEFUL_CONTEXT = 8192  # with less, narrower weights are the better bargain
ROOMY_REQUESTS = 16  # with fewer, more cards are better spent on cache than on replicas

_WIDTHS = (None, "fp8", "sym_int4")  # the most exact first


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    architecture: Architecture
    max_model_len: int | None  # if one was asked for
    request_len: int
    workload: Workload
    estimates: list[Estimate]  # the most exact width first; a pipeline is among them if it was asked for or chosen
    chosen: Estimate | None = None
    num_replicas: int = 1
    has_tried_fp8_cache: bool = False  # as nothing else fitted. If a row was chosen, all rows have that cache.
    ranking: list[Ranked] = field(default_factory=list)  # the best first; none without the cards' number and speed


def make_plan(
    settings: Settings,
    architecture: Architecture,
    hardware: Hardware,
    request_len: int,
    drafter: DrafterArchitecture | None = None,
    interconnect: Interconnect = LINKS[DEFAULT_LINK],
    tower: Tower | None = None,
) -> Plan:
    """A TP size, stages, a width, a cache type or a number of replicas that `settings` states is kept."""
    if settings.ranks_per_device > 1:
        raise ConfigError("A plan gives each rank a card of its own. Leave ranks_per_device out.")
    config = settings.engine_config(hardware.product.kind or "xpu")
    choose_limits(config, architecture)  # what no card would mend is refused once
    asked = None if settings.max_model_len == AUTO_LENGTH else settings.max_model_len
    longest = asked or architecture.max_context
    request_len = min(request_len, longest)
    workload = Workload(interconnect, prompt_tokens(longest, request_len))
    is_ranked = hardware.is_counted and config.device != "cpu" and all(card.rates for card in hardware.cards)
    layouts = list_layouts(settings, architecture, hardware, with_pipelines=is_ranked)
    widths, useful_context = _widths(settings, architecture), asked or min(longest, USEFUL_CONTEXT)

    @cache
    def estimated(cache_dtype: str, width: str | None, cards: tuple[Product, ...], stages: int) -> Estimate:
        own = config.replace(kv_cache_dtype=cache_dtype, quantization=width, pipeline_parallel_size=stages)
        return estimate(own, architecture, cards, request_len, drafter, workload if is_ranked else None, tower)

    def survey(cache_dtype: str) -> tuple[list[Estimate], list[tuple[Layout, Estimate]]]:
        """The rows of the table, and the layouts to choose from."""

        def at(width: str | None, among: Sequence[Layout]) -> list[tuple[Layout, Estimate]]:
            return [(each, estimated(cache_dtype, width, each.cards, each.num_stages)) for each in among]

        # Of those with one TP size, the first has the best cards.
        listed = {
            each.stage_size: each for each in reversed(layouts) if each.num_stages == config.pipeline_parallel_size
        }
        rows = [row for width in widths for _, row in at(width, [listed[size] for size in sorted(listed)])]
        starting = []
        for width in widths:
            fitting = [(layout, row) for layout, row in at(width, layouts) if row.capacity]
            useful = [(layout, row) for layout, row in fitting if row.longest_context >= useful_context]
            if useful := [(layout, row) for layout, row in useful if row.concurrent_requests]:
                return rows, useful
            starting += fitting
        return rows, sorted(starting, key=lambda each: -each[1].cache_tokens)[:1]

    rows, options = survey(config.kv_cache_dtype)
    tries_fp8 = not (options or "kv_cache_dtype" in settings.model_fields_set)
    if tries_fp8 and (narrower := survey("fp8"))[1]:
        rows, options = narrower
    known = hardware, architecture, asked, request_len, workload
    if not options:
        return Plan(*known, rows, has_tried_fp8_cache=tries_fp8)
    ranking = rank_layouts(options, workload, asked, architecture.max_context) if is_ranked else []
    layout, chosen = (ranking[0].layout, ranking[0].estimate) if ranking else _by_room(options, hardware.count)
    if chosen not in rows:
        rows = sorted([*rows, chosen], key=lambda row: (widths.index(row.quantization), row.world_size))
    return Plan(*known, rows, chosen, layout.num_replicas, tries_fp8, ranking)


def _widths(settings: Settings, architecture: Architecture) -> tuple[str | None, ...]:
    is_settled = "quantization" in settings.model_fields_set or read_scheme(architecture.quantization_config, None)
    return (settings.quantization,) if is_settled else _WIDTHS


def _by_room(options: list[tuple[Layout, Estimate]], num_cards: int | None) -> tuple[Layout, Estimate]:
    """Without speeds: the smallest group that has room to spare and leaves no card idle, or else the most cache.

    Groups in which the drafter fits come first.
    """
    options = [(layout, row) for layout, row in options if row.drafts and row.drafts.drafter] or options
    for layout, row in options:
        assert row.capacity is not None
        has_room = row.concurrent_requests >= min(ROOMY_REQUESTS, row.capacity.max_num_seqs)
        if has_room and row.has_margin and num_cards in (None, layout.num_cards):
            return layout, row
    return max(options, key=lambda each: each[1].cache_tokens)
