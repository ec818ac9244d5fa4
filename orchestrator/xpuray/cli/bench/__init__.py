"""`xpuray bench`: its flags, and the sweep of runs that they describe."""

import argparse
import asyncio
import importlib.util
import itertools
import json
import math
import os
import random
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from xpuray.cli.bench.figures import Figures, describe_load, plot, summarise, table
from xpuray.cli.bench.load import Point, Target, first_model, run_point, warm_up
from xpuray_worker.config import ConfigError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_REQUESTS_A_CLIENT = 3
_ARRIVALS_S = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count, number = parser.add_argument, _positive(int), _positive(float)
    add("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    add("--model", help="by default, the first of the server's models that generates")
    add("--api-key", default=os.environ.get("XPURAY_BENCH_API_KEY"), help="or set XPURAY_BENCH_API_KEY")
    add("--input-len", type=count, nargs="+", default=[128], metavar="N", help="tokens a prompt (default: 128)")
    add("--output-len", type=count, nargs="+", default=[128], metavar="N", help="tokens an answer (default: 128)")
    load = parser.add_mutually_exclusive_group()
    load.add_argument("--concurrency", type=count, nargs="+", metavar="N", help="requests kept open (default: 1)")
    load.add_argument("--rate", type=number, nargs="+", metavar="N", help="Poisson arrivals a second")
    add("--num-requests", type=count, metavar="N", help="for each run (default: 3 a client, or 20 s of arrivals)")
    add("--text", action="store_true", help="send words, about a token each, to a server that takes no token ids")
    add("--extra-body", type=_json_object, default={}, metavar="JSON", help='such as {"temperature": 0.7}')
    add("--timeout", type=number, default=600.0, metavar="S", help="the longest silence of a request (default: 600)")
    add("--seed", type=int, help="repeats the prompts, which a prefix cache will then know")
    add("--json", type=Path, metavar="FILE", help="write all figures here")
    add("--plot", type=Path, metavar="FILE", help="plot latency against throughput: .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if a request failed."""
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"{path} cannot be written. Name a file in a folder that exists.")
    if arguments.plot and arguments.plot.suffix not in _PLOT_SUFFIXES:
        raise ConfigError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Run: pip install matplotlib")
    if (clients := max(arguments.concurrency or [1])) > (arguments.num_requests or clients):
        raise ConfigError(f"--num-requests {arguments.num_requests} cannot keep {clients} open. Raise it, or omit it.")

    about, sweep = asyncio.run(_sweep(arguments))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table(sweep))
    errors = dict.fromkeys(error for figures in sweep for error in figures.errors)
    for error in list(errors)[:5]:
        console.print(f"Failed: {error}", soft_wrap=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(about | {"runs": [asdict(each) for each in sweep]}, indent=2) + "\n")
    if arguments.plot:
        plot(sweep, arguments.plot)
    return int(bool(errors))


async def _sweep(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[Figures]]:
    url = (arguments.url if "://" in arguments.url else f"http://{arguments.url}").rstrip("/")
    url = url.removesuffix("/v1") + "/v1"
    model = arguments.model or await first_model(url, arguments.api_key)
    target = Target(url, model, arguments.api_key, arguments.timeout, arguments.text, arguments.extra_body)
    points, rng = _points(arguments), random.Random(arguments.seed)
    await warm_up(target, points[0].input_len, rng)

    sweep = []
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=sum(point.num_requests for point in points))
        for point in points:
            bar.update(task, description=f"{point.input_len} in, {point.output_len} out, {describe_load(point)}")
            sweep.append(summarise(point, await run_point(target, point, rng, lambda: bar.advance(task))))
    return {"url": url, "model": model, "extra_body": arguments.extra_body}, sweep


def _points(arguments: argparse.Namespace) -> list[Point]:
    """A run for each input length, output length and load."""
    points, asked = [], arguments.num_requests
    for input_len, output_len in itertools.product(arguments.input_len, arguments.output_len):
        if arguments.rate:
            for rate in arguments.rate:
                points.append(Point(input_len, output_len, asked or math.ceil(_ARRIVALS_S * rate), rate=rate))
        else:
            for clients in arguments.concurrency or [1]:
                points.append(Point(input_len, output_len, asked or _REQUESTS_A_CLIENT * clients, concurrency=clients))
    return points


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def positive_number(word: str) -> float:
        if not 0 < (value := kind(word)) < math.inf:
            raise ValueError(word)
        return value

    return positive_number


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError('it must be a JSON object, such as {"temperature": 0.7}')
