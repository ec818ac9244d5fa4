"""Offline speed at a real model's shape, beside the floors of the same run: one JSON line for each workload.

    python -m benchmarks.offline llama-3.1-8b single batch long

Weights and prompts are random, decoding is greedy to a fixed length, and prefix caching is off. Each figure is the
median of three runs, after one that warms up.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.floors import copy_bytes_s, matmul_floors_ms, workload_floors
from benchmarks.shapes import RANDOM_WEIGHTS, SHAPES, write_shape
from xpuray import LLM, SamplingParams
from xpuray.hardware.cards import resolve_device
from xpuray_worker.device import open_device


class Workloads:
    def __init__(self, llm: LLM, vocab_size: int) -> None:
        self._llm = llm
        self._vocab_size = vocab_size
        self._rng = np.random.default_rng(0)

    def median_s(self, requests: int, prompt: int, output: int, **sampling: Any) -> float:
        params = SamplingParams(**{"temperature": 0} | sampling, ignore_eos=True, max_tokens=output)
        times = []
        for _ in range(4):
            prompts = self._rng.integers(self._vocab_size, size=(requests, prompt)).tolist()
            start = time.perf_counter()
            results = self._llm.generate(prompts, params)
            times.append(time.perf_counter() - start)
            assert [len(result.outputs[0].token_ids) for result in results] == [output] * requests
        return statistics.median(times[1:])

    def alone(self, prompt: int, output: int) -> dict[str, float]:
        first_s, whole_s = self.median_s(1, prompt, 1), self.median_s(1, prompt, output)
        return {
            "first_token_ms": round(1e3 * first_s, 2),
            "decode_ms": round(1e3 * (whole_s - first_s) / (output - 1), 3),
        }

    def together(self, **sampling: Any) -> dict[str, float]:
        return {"output_tok_s": round(256 * 256 / self.median_s(256, 1024, 256, **sampling), 1)}


WORKLOADS = {
    "single": lambda run: run.alone(512, 256),
    "batch": lambda run: run.together(),
    "long": lambda run: run.alone(20480, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    arguments = parser.parse_args()

    shape = SHAPES[arguments.shape]
    device = open_device(resolve_device("auto"), 0)
    floors = matmul_floors_ms(shape, device, (1, 256, 8192))
    bytes_s = copy_bytes_s(device)
    device.release_memory()
    print(
        json.dumps(
            {
                "device": device.name,
                "shape": arguments.shape,
                "matmuls_ms": floors,
                "copy_tb_s": round(bytes_s / 1e12, 2),
            }
        ),
        flush=True,
    )
    settings = {**RANDOM_WEIGHTS, "enable_prefix_caching": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(write_shape(arguments.shape, Path(folder)), **settings | arguments.settings) as llm,
    ):
        for name in arguments.workloads:
            figures = WORKLOADS[name](Workloads(llm, shape["vocab_size"]))
            floor = {key: round(value, 2) for key, value in workload_floors(shape, floors, bytes_s)[name].items()}
            print(json.dumps({"workload": name, **figures, "floor": floor}), flush=True)


if __name__ == "__main__":
    main()
