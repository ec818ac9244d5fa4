"""The cache that `xpuray plan` predicts for this host's cards, beside that of a real start.

    python -m benchmarks.plan llama-3.1-8b --settings '{"quantization": "fp8"}'

Weights are random, and the cards must be idle. The exit status is 1 if the two differ by more than 5%.
`context_gb` is the most cache that one sequence of the full context holds, with a chunk of its prompt in each window,
and `needed_gb` the keys and values that its last token reads, in 16 bits.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.shapes import RANDOM_WEIGHTS, SHAPES, write_shape
from xpuray.config.settings import Settings, parse_settings
from xpuray.hardware.planning.estimate import Estimate, estimate
from xpuray.hardware.planning.finding import found_hardware
from xpuray.hardware.planning.layouts import by_rank
from xpuray.offline.drivers import open_driver
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models import Architecture, read_architecture
from xpuray_worker.models.blocks import Pages
from xpuray_worker.models.sharding import WHOLE
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.cache_size import slabs_for_sequence

TOLERANCE = 0.05


def predict(settings: Settings, architecture: Architecture) -> Estimate:
    hardware = found_hardware(settings.device, os.environ)
    config = settings.engine_config(hardware.product.kind or "xpu")
    size = settings.world_size
    cards = hardware.cards * size if config.device == "cpu" else hardware.cards
    return estimate(config, architecture, by_rank(cards[:size], settings.pipeline_parallel_size), request_len=1)


def figures(predicted: Estimate, started: Capacity, architecture: Architecture) -> dict[str, Any]:
    assert predicted.capacity is not None
    length, caches = started.max_model_len, [layer.mixer.cache(WHOLE) for layer in architecture.layers.values()]
    pages = [each for each in caches if isinstance(each, Pages)]
    needed = sum(4 * each.num_kv_heads * each.head_size * min(each.window or length, length) for each in pages)
    held = slabs_for_sequence(started, length) * predicted.slab_bytes * len(predicted.cards)
    return {
        "device": predicted.cards[0],
        "planned_pages": predicted.capacity.num_pages,
        "started_pages": started.num_pages,
        "error": abs(predicted.capacity.num_pages / started.num_pages - 1),
        "context_gb": round(held / 1e9, 2),
        "needed_gb": round(needed / 1e9, 2),
    }


def compare(shape: str, folder: Path, more: dict[str, Any]) -> dict[str, Any]:
    # Graphs are recorded after the cache is sized, so they would only make the start longer.
    plain = {**RANDOM_WEIGHTS, "enforce_eager": True, "max_model_len": "auto"}
    settings = parse_settings({"model": write_shape(shape, folder), **plain, **more})
    architecture = read_architecture(read_config(folder, settings.hf_overrides))
    if (predicted := predict(settings, architecture)).capacity is None:
        raise SystemExit(f"The plan says that it does not fit. {predicted.problem}")
    with open_driver(settings) as driver:
        return {"shape": shape} | figures(predicted, driver.capacity, architecture)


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
