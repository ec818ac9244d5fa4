"""From the text of `/metrics` to plots of throughput and latency. The status page's figures.js does the same."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.text import Text

WINDOW_S = 3.0
MAX_POINTS = 300
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_TEXT_WIDTH = 44  # of the name, the latest value and the peak


class Totals(NamedTuple):
    output_tokens: float
    prompt_tokens: float
    first_token_s: float
    num_first_tokens: float
    between_tokens_s: float
    num_later_tokens: float


_COUNTERS = (  # in the order of `Totals`
    "vllm:generation_tokens_total",
    "vllm:prompt_tokens_total",
    "vllm:time_to_first_token_seconds_sum",
    "vllm:time_to_first_token_seconds_count",
    "vllm:inter_token_latency_seconds_sum",
    "vllm:inter_token_latency_seconds_count",
)


@dataclass(frozen=True)
class Point:
    """A figure is None where nothing was measured."""

    time_s: float
    totals: Totals | None
    output_rate: float | None = None
    prompt_rate: float | None = None
    first_token_s: float | None = None
    between_tokens_s: float | None = None


def read_totals(text: str) -> Totals:
    """Summed over models and replicas. A label may hold spaces and braces, so a line is read from its two ends."""
    sums = dict.fromkeys(_COUNTERS, 0.0)
    for line in text.split("\n"):
        if (name := line.partition("{")[0]) in sums:
            sums[name] += float(line.rpartition(" ")[2])
    return Totals(*sums.values())


def with_reading(points: Sequence[Point], time_s: float, totals: Totals | None) -> list[Point]:
    """`totals` is None when the server did not answer."""
    return [*points[1 - MAX_POINTS :], _point(points, time_s, totals)]


def _point(points: Sequence[Point], time_s: float, totals: Totals | None) -> Point:
    if totals is None:
        return Point(time_s, None)
    base, span_s = totals, 0.0
    for point in reversed(points):
        # Rates never reach back over a silence, or over a restart of the server.
        if point.totals is None or any(earlier > later for earlier, later in zip(point.totals, base, strict=True)):
            break
        base, span_s = point.totals, time_s - point.time_s
        if span_s >= WINDOW_S:
            break
    if not span_s:
        return Point(time_s, totals)
    rise = Totals(*(now - then for now, then in zip(totals, base, strict=True)))
    return Point(
        time_s,
        totals,
        output_rate=rise.output_tokens / span_s,
        prompt_rate=rise.prompt_tokens / span_s,
        first_token_s=rise.first_token_s / rise.num_first_tokens if rise.num_first_tokens else None,
        between_tokens_s=rise.between_tokens_s / rise.num_later_tokens if rise.num_later_tokens else None,
    )


def plot_lines(points: Sequence[Point], width: int, *, ascii_only: bool) -> Iterator[Text]:
    shown = points[-max(width - _TEXT_WIDTH, 1) :]
    plots: list[tuple[str, list[float | None], Callable[[float], str]]] = [
        ("Output tokens/s", [point.output_rate for point in shown], _count),
        ("Prompt tokens/s", [point.prompt_rate for point in shown], _count),
        ("To first token", [point.first_token_s for point in shown], _duration),
        ("Between tokens", [point.between_tokens_s for point in shown], _duration),
    ]
    for name, values, spell in plots:
        peak = max(filter(None, values), default=0.0)
        latest = "-" if values[-1] is None else spell(values[-1])
        bars = _bars(values, peak, _ASCII_BARS if ascii_only else _BARS)
        yield Text.assemble(
            f"{name:<16}",
            (f"{latest:>9}", "bold"),
            (f"  peak {spell(peak) if peak else '-':<10}", "dim"),
            (bars, "cyan"),
            no_wrap=True,
            overflow="crop",
        )


def _bars(values: Sequence[float | None], peak: float, bars: str) -> str:
    return "".join(" " if value is None else bars[round(value / (peak or 1) * (len(bars) - 1))] for value in values)


def _count(number: float) -> str:
    return f"{number:.1f}" if number < 100 else f"{number:,.0f}"


def _duration(seconds: float) -> str:
    return f"{_count(seconds * 1000)} ms" if seconds < 1 else f"{_count(seconds)} s"
