"""A plan's ranking of layouts, in words and tables. Pure."""

from collections.abc import Iterator
from typing import Any

from xpuray.hardware.planning.hardware import count_names
from xpuray.hardware.planning.links import LINKS
from xpuray.hardware.planning.ranking import AGENTS, CLOSE, Ranked, wanted_context
from xpuray.hardware.planning.survey import Plan
from xpuray.hardware.planning.tables import shares, table, wrapped

MOST_ROWS = 10
WORTH_NAMING = 1.25  # times the speed


def ranking_as_text(plan: Plan) -> list[list[str]]:
    """Blocks of lines. One card has nothing to choose from."""
    if not plan.ranking or plan.hardware.count == 1:
        return []
    shown, num_hidden = plan.ranking[:MOST_ROWS], len(plan.ranking) - MOST_ROWS
    head = [
        ["", "", "", "", "layers of", "longest", "prefill", "decode", "with", "request", ""],
        ["TP", "PP", "DP", "cards", "the stages", "context", "tok/s", "tok/s", "drafts", "s", ""],
    ]
    rows = [_row(each, is_best=each is shown[0]) for each in shown]
    if not plan.hardware.is_mixed:
        head, rows = ([[*row[:3], *row[4:]] for row in each] for each in (head, rows))
    lines = [
        f"Layouts that fit in {shown[0].estimate.width}, with estimated speeds for one stream:",
        *table([*head, *rows], left={len(head[0]) - 1}),
        *[f"--json lists {num_hidden} more."] * (num_hidden > 0),
    ]
    return [lines, wrapped([*_legend(plan, shown), *_narrower(plan, shown[0])]), _parts(shown[0])]


def ranking_as_data(plan: Plan) -> dict[str, Any]:
    workload, link = plan.workload, plan.workload.interconnect
    layouts = [
        {"data_parallel_size": each.layout.num_replicas, "shortfall": each.shortfall, "estimate": each.estimate}
        for each in plan.ranking
    ]
    return {
        "link": link,
        "prompt_tokens": workload.prompt_tokens,
        "output_tokens": workload.output_tokens,
        "layouts": layouts,
    }


def _row(each: Ranked, *, is_best: bool) -> list[str]:
    layout, speeds, layers = each.layout, each.speeds, each.estimate.stage_layers
    return [
        *map(str, (layout.stage_size, layout.num_stages, layout.num_replicas)),
        count_names(sorted(layout.cards, key=lambda card: -card.memory_bytes)),
        "/".join(map(str, layers)) if len(layers) <= 4 else shares(layers),
        f"{each.estimate.longest_context:,}",
        f"{speeds.prefill_tokens_s:,.0f}",
        f"{speeds.decode_tokens_s:,.0f}{'' if speeds.has_graphs else '*'}",
        f"{speeds.drafted_tokens_s:,.0f}" if speeds.drafted_tokens_s else "-",
        _seconds(speeds.request_s),
        "best" if is_best else each.shortfall or "",
    ]


def _legend(plan: Plan, shown: list[Ranked]) -> Iterator[str]:
    workload, context = plan.workload, wanted_context(plan.max_model_len, plan.architecture.max_context)
    yield (
        "TP cards share each layer, PP stages of a pipeline follow each other, and DP replicas serve apart. "
        f"The order is for a few coding agents. Room comes first: a context of {context:,} tokens and {AGENTS} "
        f"histories of {workload.prompt_tokens:,}, or as near as any layout comes. Then comes the time of a request "
        f"that reads one history and writes {workload.output_tokens:,} tokens. "
        f"Within {CLOSE - 1:.0%}, more replicas win."
    )
    interconnect, link = workload.interconnect, workload.interconnect.all_reduce
    figures = f"{1e6 * link.latency_s:,.0f} us and {link.bytes_per_s / 1e9:g} GB/s"
    if interconnect is LINKS["p2p"]:
        yield (
            f"The link is taken to be peer-to-peer: {figures}. Many hosts lack that, and then another layout may be "
            "best. Pass --link host, or the figures that `xpuray selftest` prints."
        )
    elif interconnect is LINKS["host"]:
        yield f"The link is taken to go through host memory: {figures}. `xpuray selftest` measures yours."
    else:
        slow = "" if interconnect.can_record else " So slow a link is taken to go through host memory."
        yield f"The link is taken as measured across {interconnect.num_ranks} cards: {figures}.{slow}"
    if not all(each.speeds.has_graphs for each in shown):
        cause = "" if interconnect.can_record else ", as graphs cannot hold an all-reduce through host memory"
        yield f"* Decoding runs without graphs{cause}."


def _narrower(plan: Plan, best: Ranked) -> Iterator[str]:
    """What the next width would gain, as far as the table of widths tells."""
    context, widths = best.estimate.longest_context, list(dict.fromkeys(row.width for row in plan.estimates))
    for width in widths[widths.index(best.estimate.width) + 1 :][:1]:
        rows = [row for row in plan.estimates if row.width == width and row.longest_context >= context]
        timed = [(row.speeds.request_s, row) for row in rows if row.speeds]
        seconds, row = min(timed, key=lambda each: each[0], default=(0.0, None))
        if row and best.speeds.request_s >= WORTH_NAMING * seconds:
            yield (
                f"With --quantization {row.quantization}, which costs some accuracy, a request would take "
                f"{_seconds(seconds)} s or less, and the context could be {row.longest_context:,} tokens."
            )


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}"


def _parts(best: Ranked) -> list[str]:
    """What each card of the best layout holds, where they differ."""
    layout, row, size = best.layout, best.estimate, best.layout.stage_size
    if layout.num_stages == 1 and len(set(layout.cards)) == 1:
        return []
    names, rows, first = list(row.shards) if size > 1 else [], [], 0
    for stage, count in enumerate(row.stage_layers):
        ranks = range((layout.num_stages - 1 - stage) * size, (layout.num_stages - stage) * size)
        held = [[row.cards[rank], *(f"{row.shards[name][rank]:,}" for name in names)] for rank in ranks]
        for own in dict.fromkeys(map(tuple, held)):
            cards = f"{held.count(list(own))} x {own[0]}"
            rows.append([str(stage), f"{first}-{first + count - 1}", cards, *own[1:]])
        first += count
    return ["Each card of the best layout holds:", *table([["stage", "layers", "cards", *names], *rows])]
