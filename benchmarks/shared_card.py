"""Two models on one card: the caches that `xpuray plan` predicts, beside those of a real server.

    python -m benchmarks.shared_card llama-3.1-8b llama-2-7b
    python -m benchmarks.shared_card toy toy --settings '{"device": "cpu", "max_model_len": 512}'

Weights are random. The host must show one card, which must be idle. Both models start at once, and then each takes a
batch of long prompts. The exit status is 1 if a cache differs from the plan by more than 5%, or if the two together
hold more than their shares. On a card that is the driver's figure, and on the CPU the ranks' resident memory.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.plan import TOLERANCE
from benchmarks.server import serving
from benchmarks.shapes import RANDOM_WEIGHTS, SHAPES, write_shape
from xpuray.config.models import parse_models
from xpuray.hardware.cards import resolve_device
from xpuray.hardware.packing.needs import device_of
from xpuray.hardware.packing.this_host import pack_here
from xpuray_worker.config import ConfigError
from xpuray_worker.device import open_device

NUM_PROMPTS = 16
LOAD_DEADLINE_S = 600


def write_settings(shapes: list[str], folder: Path, more: dict[str, Any]) -> dict[str, Any]:
    entries = []
    for name, shape in zip(("first", "second"), shapes, strict=True):
        (folder / name).mkdir()
        entries.append({"model": write_shape(shape, folder / name), "served_model_name": name})
    values = {**RANDOM_WEIGHTS, "max_model_len": 4096, **more, "models": entries}
    (folder / "models.yaml").write_text(json.dumps(values))
    return values


def load(url: str, name: str, context: int) -> None:
    prompts = [[first + 1] * (context // 2) for first in range(NUM_PROMPTS)]
    body = {"model": name, "prompt": prompts, "max_tokens": 8, "ignore_eos": True}
    httpx.post(f"{url}/v1/completions", json=body, timeout=LOAD_DEADLINE_S, trust_env=False).raise_for_status()


def compare(shapes: list[str], folder: Path, more: dict[str, Any], port: int) -> dict[str, Any]:
    models = parse_models(write_settings(shapes, folder, more))
    plan = pack_here(models, os.environ)
    if len(places := {share.place for each in plan.packing.assignments.values() for share in each.shares}) > 1:
        raise SystemExit("The models would not share a card. Show this program one, with the device mask.")
    (place,) = places
    device = open_device(resolve_device(device_of(models)), 0)
    idle = device.used_and_total_bytes()
    with serving(["--config", folder / "models.yaml"], port) as (url, _), ThreadPoolExecutor() as pool:
        for job in [pool.submit(load, url, name, each.capacity.max_model_len) for name, each in plan.forecasts.items()]:
            job.result()
        status = httpx.get(f"{url}/status", trust_env=False).json()
        replicas = {each["model"]: each["replicas"][0] for each in status["models"]}
        if idle and (busy := device.used_and_total_bytes()):
            used_bytes = busy[0] - idle[0]
        else:
            ranks = [psutil.Process(rank["pid"]) for each in replicas.values() for rank in each["workers"]]
            used_bytes = sum(rank.memory_info().rss for rank in ranks)
    planned = [plan.forecasts[name].capacity.num_pages for name in replicas]
    started = [each["capacity"]["num_pages"] for each in replicas.values()]
    return {
        "device": place.product,
        "shapes": shapes,
        "planned_pages": planned,
        "started_pages": started,
        "error": max(abs(one / other - 1) for one, other in zip(planned, started, strict=True)),
        "shares_gb": round(sum(plan.packing.held_on(place).values()) / 1e9, 2),
        "used_gb": round(used_bytes / 1e9, 2),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs=2, choices=SHAPES)
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings of both, as a JSON object")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = compare(arguments.shapes, Path(folder), arguments.settings, arguments.port)
        except ConfigError as refusal:
            raise SystemExit(str(refusal)) from None
    print(json.dumps(result))
    return int(result["error"] > TOLERANCE or result["used_gb"] > result["shares_gb"])


if __name__ == "__main__":
    sys.exit(main())
