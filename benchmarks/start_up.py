"""How long one rank takes to start, by phase, with what it chose and proved.

    python -m benchmarks.start_up qwen3.5-27b --settings '{"quantization": "sym_int4"}'

MODEL is a shape, which gets random weights, or a real model. Run it twice: a first start also tries and compiles the
kernels. Importing torch is not counted.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

from benchmarks.shapes import RANDOM_WEIGHTS, SHAPES, write_shape
from xpuray.hardware.cards import resolve_device
from xpuray_worker.config import EngineConfig
from xpuray_worker.engine.loop import start_engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"model": arguments.model, "device": resolve_device("auto")}
        if arguments.model in SHAPES:
            model = write_shape(arguments.model, Path(folder))
            settings |= {"model": model, **RANDOM_WEIGHTS}
        marks = [("device", time.perf_counter())]
        config = EngineConfig(**settings | arguments.settings)
        ready = start_engine(config, lambda loading: marks.append((loading.phase, time.perf_counter()))).ready
        marks.append(("", time.perf_counter()))
    phases_s: Counter[str] = Counter()
    for (phase, began), (_, ended) in pairwise(marks):
        phases_s[phase] += ended - began
    figures = {name: round(value, 2) for name, value in [("start_s", phases_s.total()), *phases_s.items()]}
    found = {"backends": ready.kernels, "fallbacks": ready.fallbacks, "checks": ready.checks}
    print(json.dumps({"model": arguments.model} | figures | found))


if __name__ == "__main__":
    main()
