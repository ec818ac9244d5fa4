"""A run's figures, from the times of its replies, and their table and plot."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table

from xpuray.cli.bench.load import Point, Reply

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Figures:
    """Rates count the replies that came whole, over the time of all."""

    point: Point
    duration_s: float
    requests_s: float
    output_tok_s: float
    total_tok_s: float
    first_token_ms: dict[str, float]
    inter_token_ms: dict[str, float]  # between two events of a stream, each of which may hold several tokens
    per_token_ms: dict[str, float]  # a request's mean, after its first
    errors: dict[str, int]


def summarise(point: Point, replies: Sequence[Reply]) -> Figures:
    whole = [reply for reply in replies if reply.error is None]
    duration_s = max(reply.ended_s for reply in replies) - min(reply.sent_s for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in whole)
    several = [reply for reply in whole if reply.output_tokens > 1]
    return Figures(
        point=point,
        duration_s=round(duration_s, 3),
        requests_s=round(len(whole) / duration_s, 3),
        output_tok_s=round(output_tokens / duration_s, 1),
        total_tok_s=round((output_tokens + sum(reply.input_tokens for reply in whole)) / duration_s, 1),
        first_token_ms=_spread([reply.arrivals_s[0] - reply.sent_s for reply in whole]),
        inter_token_ms=_spread([b - a for reply in whole for a, b in pairwise(reply.arrivals_s)]),
        per_token_ms=_spread([(r.arrivals_s[-1] - r.arrivals_s[0]) / (r.output_tokens - 1) for r in several]),
        errors=dict(Counter(reply.error for reply in replies if reply.error is not None)),
    )


def _spread(times_s: list[float]) -> dict[str, float]:
    if not times_s:
        return {}
    return {name: round(1e3 * float(np.percentile(times_s, rank)), 2) for name, rank in PERCENTILES.items()}


def table(sweep: Sequence[Figures]) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    titles = ("in/out", "load", "failed", "output\ntok/s", "first token ms\np50/p90/p99", "inter-token ms\np50/p90/p99")
    for title in (*titles, "ms a\ntoken"):
        shown.add_column(title, justify="right", overflow="fold")
    for figures in sweep:
        point = figures.point
        shown.add_row(
            f"{point.input_len}/{point.output_len}",
            describe_load(point),
            f"{sum(figures.errors.values())}/{point.num_requests}",
            f"{figures.output_tok_s:,.1f}",
            *(
                "/".join(f"{spread[name]:.{int(spread[name] < 100)}f}" for name in ("p50", "p90", "p99") if spread)
                for spread in (figures.first_token_ms, figures.inter_token_ms)
            ),
            f"{figures.per_token_ms['p50']:.1f}" if figures.per_token_ms else "",
        )
    return shown


def describe_load(point: Point) -> str:
    return f"{point.rate:g}/s" if point.rate else f"{point.concurrency} open"


def plot(sweep: Sequence[Figures], path: Path) -> None:
    """Latency against throughput, with a line for each pair of lengths."""
    from matplotlib.figure import Figure

    lines = defaultdict(list)
    for figures in sweep:
        lines[f"{figures.point.input_len} in, {figures.point.output_len} out"].append(figures)
    figure = Figure(figsize=(15, 4.5), layout="constrained")
    for axes, field in zip(figure.subplots(1, 3), ("first_token_ms", "inter_token_ms", "per_token_ms"), strict=True):
        for number, (label, line) in enumerate(lines.items()):
            points = [(each.output_tok_s, getattr(each, field), each.point) for each in line if getattr(each, field)]
            for name, style in (("p50", "o-"), ("p99", "x:")):
                latencies = [spread[name] for _, spread, _ in points]
                axes.plot([x for x, _, _ in points], latencies, style, color=f"C{number}", label=f"{label}, {name}")
            for x, spread, point in points:
                axes.annotate(describe_load(point), (x, spread["p50"]), xytext=(4, -12), textcoords="offset points")
        axes.set(xlabel="output tokens a second", ylabel=field.removesuffix("_ms").replace("_", " ") + ", ms")
        axes.margins(0.12)
        axes.set_ylim(bottom=0)
        axes.legend()
    figure.savefig(path)
