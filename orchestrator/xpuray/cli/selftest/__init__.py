"""`xpuray selftest`: its flags and its report."""

import argparse
import os
import platform
import re
from collections import Counter
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console

from xpuray.cli.selftest.processes import Selftest
from xpuray.config.flags import add_flag, default_text
from xpuray.config.settings import parse_settings
from xpuray.config.spellings import flag
from xpuray.hardware.doctor import examine
from xpuray_worker.config import ConfigError
from xpuray_worker.engine.selftest.records import RECORDING

_PACKAGES = re.compile(r"xpuray|torch|triton|ccl|^intel|xpu|^ray$|^impi", re.IGNORECASE)
# Not HF_*, or anything else that may hold a secret: the report is for sharing.
_VARIABLES = ("CCL_", "ZE_", "ZES_", "UR_", "SYCL_", "FI_", "ONEAPI_", "NCCL_", "CUDA_VISIBLE_DEVICES")
_SETTINGS = ("tensor_parallel_size", "device", "dtype", "ranks_per_device")
_MODEL_SETTINGS = ("revision", "quantization", "kv_cache_dtype")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="tries this model's shapes; no weights are fetched")
    for name in (*_SETTINGS, *_MODEL_SETTINGS):
        add_flag(parser, name, default_text(name))
    parser.epilog = "With -tp 2 or more, the collectives are tested too, and the link is measured."
    parser.add_argument("--output", type=Path, default=Path("xpuray-selftest.json"), help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if anything that is installed failed."""
    values = {name: getattr(arguments, name) for name in _SETTINGS if name in arguments}
    has_model = arguments.model is not None
    for_model = {name: getattr(arguments, name) for name in _MODEL_SETTINGS if name in arguments}
    if for_model and not has_model:
        raise ConfigError(
            f"{flag(next(iter(for_model)))} needs a MODEL. Name one, or leave the flag out: "
            "without a MODEL, int4 and FP8 weights and the FP8 cache are all tried."
        )
    values |= for_model | {"model": arguments.model if has_model else "none"}
    selftest = Selftest(parse_settings(values, environ={}), has_model=has_model)
    report: dict[str, Any] = _describe_host() | {"model": arguments.model, "devices": selftest.devices, "results": []}
    _write(arguments.output, report)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    with console.status("Testing"):
        for row in selftest.rows():
            console.print(_line(row), style={"failed": "red", "absent": "dim"}.get(row["state"]))
            report["results"].append(row)
            _write(arguments.output, report)  # as it goes, in case a card takes the host down
    states = Counter(row["state"] for row in report["results"])
    if link := _link_in_use(report["results"]):
        _write(arguments.output, report | {"link": link})
        console.print(f"Link: {_figures(link)}, with {link['name']}. To rank layouts for it: {link['plan']}")
    untried = dict.fromkeys(_subject(row) for row in report["results"] if row["state"] == "absent")
    if untried:
        console.print(f"Not tried: {', '.join(untried)}. The lines marked absent say why.")
    console.print(f"{states['passed']} passed and {states['failed']} failed. The report is in {arguments.output}.")
    return int(states["failed"] > 0)


def _describe_host() -> dict[str, Any]:
    versions = {each.name: each.version for each in metadata.distributions() if _PACKAGES.search(each.name or "")}
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "packages": dict(sorted(versions.items())),
        "variables": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)},
        "doctor": examine(),
    }


def _link_in_use(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """A server takes the first library that works, in the order of the rows, and records it in graphs if it can."""
    if not (timed := [row for row in rows if "link" in row]):
        return None
    *_, row = (row for row in timed if (row["name"], row["device"]) == (timed[0]["name"], timed[0]["device"]))
    link: dict[str, Any] = row["link"]
    command = f"xpuray plan --link {1e6 * link['latency_s']:.1f},{link['bytes_per_s'] / 1e9:.3g}"
    return link | {"name": row["name"], "is_in_a_graph": row["part"] == RECORDING, "plan": command}


def _figures(link: dict[str, Any]) -> str:
    return f"{1e6 * link['latency_s']:,.0f} µs, {link['bytes_per_s'] / 1e9:.3g} GB/s"


def _line(row: dict[str, Any]) -> str:
    error = [] if row.get("error") is None else [f"error {row['error']:.0e}"]
    times = [f"{case} {us:,.0f} µs" for case, us in row["times_us"].items()]
    details = row["problem"] or ", ".join(error + times + ([_figures(row["link"])] if "link" in row else []))
    return f"{row['state']:7}{row['device']:18} {row['name']:19}{_part(row):32} {details}"


def _part(row: dict[str, Any]) -> str:
    return f"{row['part']} ({row['form']})" if row["form"] else str(row["part"])


def _subject(row: dict[str, Any]) -> str:
    return f"{row['name']} {_part(row)}".strip()


def _write(path: Path, report: dict[str, Any]) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    except OSError as error:
        raise ConfigError(f"The report cannot be written: {error}. Name another file with --output.") from None
