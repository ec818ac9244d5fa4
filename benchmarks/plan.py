"""The cache that `xpuray plan` predicts for this host's cards, beside that of a real start.

    python -m benchmarks.plan llama-3.1-8b --settings '{"quantization": "fp8"}'

Weights are random, and the cards must be idle. The exit status is 1 if the two differ by more than 5%.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.shapes import RANDOM_WEIGHTS, SHAPES, write_shape
from xpuray.config.settings import parse_settings
from xpuray.hardware.planning.estimate import estimate
from xpuray.hardware.planning.finding import found_hardware
from xpuray.hardware.planning.layouts import by_rank
from xpuray.offline.drivers import open_driver
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models import read_architecture

TOLERANCE = 0.05


def compare(shape: str, folder: Path, more: dict[str, Any]) -> dict[str, Any]:
    # Graphs are recorded after the cache is sized, so they would only make the start longer.
    plain = {**RANDOM_WEIGHTS, "enforce_eager": True, "max_model_len": "auto"}
    settings = parse_settings({"model": write_shape(shape, folder), **plain, **more})
    hardware = found_hardware(settings.device, os.environ)
    architecture = read_architecture(read_config(folder, settings.hf_overrides))
    config = settings.engine_config(hardware.product.kind or "xpu")
    size = settings.world_size
    cards = hardware.cards * size if config.device == "cpu" else hardware.cards
    predicted = estimate(config, architecture, by_rank(cards[:size], settings.pipeline_parallel_size), request_len=1)
    if (planned := predicted.capacity) is None:
        raise SystemExit(f"The plan says that it does not fit. {predicted.problem}")
    with open_driver(settings) as driver:
        started = driver.capacity
    return {
        "shape": shape,
        "device": hardware.product.name,
        "planned_pages": planned.num_pages,
        "started_pages": started.num_pages,
        "error": abs(planned.num_pages / started.num_pages - 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = compare(arguments.shape, Path(folder), arguments.settings)
        except ConfigError as refusal:
            raise SystemExit(str(refusal)) from None
    print(json.dumps(result))
    return int(result["error"] > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
