"""`xpuray status`: reads a server or an incident log."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from xpuray.cli.status.client import Client, NoAnswer
from xpuray.cli.status.report import incident_texts, is_well, models_of, replica_parts
from xpuray.cli.status.watch import watch
from xpuray.escaping import harmless_fields
from xpuray.supervision import incident_log
from xpuray_worker.config import ConfigError

INTERVAL_S, MIN_INTERVAL_S, MAX_INTERVAL_S = 1.0, 0.1, 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    source.add_argument(
        "--incident-log",
        nargs="?",
        const=incident_log.default_path(),
        type=Path,
        metavar="FILE",
        help="read the incidents in this file, or in the default one, and ask no server",
    )
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"), help="or set VLLM_API_KEY")
    parser.add_argument("--json", action="store_true", help="print everything, stacks included, as JSON")
    parser.add_argument("--watch", action="store_true", help="keep it up to date, with throughput and latency")
    parser.add_argument(
        "--interval", type=float, metavar="SECONDS", help=f"between readings of --watch (default: {INTERVAL_S:g})"
    )


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if a replica that should be serving is not."""
    console = Console(markup=False, highlight=False, emoji=False)
    if arguments.watch:
        watch(Client(arguments.url, arguments.api_key), _watch_interval_s(arguments), console)  # it never returns
    if arguments.interval is not None:
        raise ConfigError("--interval is the pace of --watch. Add --watch, or leave it out.")
    log = arguments.incident_log
    status = _read_file(log) if log else _ask_server(Client(arguments.url, arguments.api_key))
    if arguments.json:
        print(json.dumps(status, indent=2))
    else:
        _show(harmless_fields(status, console.encoding), console)
    return int(not all(is_well(replica) for body in models_of(status) for replica in body["replicas"]))


def _watch_interval_s(arguments: argparse.Namespace) -> float:
    if arguments.json or arguments.incident_log:
        other = "--json" if arguments.json else "--incident-log"
        raise ConfigError(f"--watch shows a running server, and does not go with {other}. Leave one of them out.")
    interval_s: float = INTERVAL_S if arguments.interval is None else arguments.interval
    if not MIN_INTERVAL_S <= interval_s <= MAX_INTERVAL_S:
        raise ConfigError(f"--interval is {interval_s:g}. Give from {MIN_INTERVAL_S:g} to {MAX_INTERVAL_S:g} seconds.")
    return interval_s


def _ask_server(client: Client) -> dict[str, Any]:
    try:
        return client.status()
    except NoAnswer as error:
        raise ConfigError(f"{error} Name the server with --url, or read past incidents with --incident-log.") from None


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ConfigError(f"There is no incident log at {path}. It is made at the first incident.")
    try:
        incidents, problems = incident_log.read(path)
    except OSError as error:
        raise ConfigError(f"The incident log cannot be read: {error}.") from None
    return {"replicas": [], "incidents": msgspec.to_builtins(incidents), "unreadable": problems}


def _show(status: dict[str, Any], console: Console) -> None:
    for part in replica_parts(status):
        console.print(part)
    for text in [*incident_texts(status), *status.get("unreadable", [])]:
        console.print(text, soft_wrap=True)
