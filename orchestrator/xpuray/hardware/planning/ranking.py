"""Which layout is best for a few coding agents with long histories. Pure."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xpuray.hardware.planning.estimate import Estimate, Speeds, Workload
from xpuray.hardware.planning.layouts import Layout
from xpuray_worker.scheduling.cache_size import slabs_for_sequence

AGENTS = 4
HISTORY_TOKENS = 32_768
AGENT_CONTEXT = 131_072  # where none was asked for
NEARLY = 0.8  # of the longest context, where no layout has the wanted one
CLOSE = 1.05  # times that differ by less are beyond what the formula can tell apart


class Ranked(NamedTuple):
    layout: Layout
    estimate: Estimate
    speeds: Speeds
    shortfall: str | None = None  # why it stands below slower ones


def prompt_tokens(max_model_len: int, request_len: int = 0) -> int:
    """A history, which leaves room for its output."""
    return max(1, min(max(HISTORY_TOKENS, request_len), max_model_len * 8 // 9))


def wanted_context(asked: int | None, max_context: int) -> int:
    return asked or min(AGENT_CONTEXT, max_context)


def rank_layouts(
    options: Sequence[tuple[Layout, Estimate]], workload: Workload, asked: int | None, max_context: int
) -> list[Ranked]:
    """All of `options` fit. Room comes first, and then one stream's time. Close times go to the more replicas."""
    ranked = [Ranked(layout, row, row.speeds) for layout, row in options if row.speeds]
    wanted, longest = wanted_context(asked, max_context), max(each.estimate.longest_context for each in ranked)
    context = wanted if longest >= wanted else NEARLY * longest
    needs: list[tuple[str, Callable[[Ranked], int]]] = [
        ("short context", lambda each: each.estimate.longest_context >= context),
        ("small cache", lambda each: min(AGENTS, _count_histories(each, workload.prompt_tokens))),
    ]
    lesser: list[Ranked] = []
    for shortfall, measure in needs:
        most = max(map(measure, ranked))
        lesser[:0] = _by_time([each._replace(shortfall=shortfall) for each in ranked if measure(each) < most])
        ranked = [each for each in ranked if measure(each) == most]
    ranked = _by_time(ranked)
    close = (each for each in ranked if each.speeds.request_s <= CLOSE * ranked[0].speeds.request_s)
    best = max(close, key=lambda each: each.layout.num_replicas)
    return [best, *(each for each in ranked if each is not best), *lesser]


def _by_time(ranked: list[Ranked]) -> list[Ranked]:
    return sorted(ranked, key=lambda each: each.speeds.request_s)


def _count_histories(each: Ranked, tokens: int) -> int:
    capacity = each.estimate.capacity
    assert capacity is not None
    return each.layout.num_replicas * (capacity.num_slabs // slabs_for_sequence(capacity, tokens))
