"""Decode speed at a real model's shape, beside the time that one token's weights take to read.

    python -m benchmarks.decode qwen2.5-32b --requests 1 64 --settings '{"quantization": "sym_int4"}'

Weights and prompts (512 tokens) are random, and decoding is greedy. A step's time is the difference between runs of
129 output tokens and of one, over 128. The weights are read at the speed of a large copy in the same run:
`read_ms` is for 16 bits, and `stored_read_ms` for the form in which they are held.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.floors import copy_bytes_s
from benchmarks.shapes import RANDOM_WEIGHTS, SHAPES, write_shape
from xpuray import LLM, SamplingParams
from xpuray.hardware.cards import resolve_device
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import open_device
from xpuray_worker.models import read_architecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.footprint import footprints
from xpuray_worker.scheduling.work import count_weights

PROMPT_TOKENS, STEPS = 512, 128


def start(shape: str, folder: Path, max_requests: int, settings: dict[str, Any]) -> LLM:
    limits = {"max_model_len": 704, "max_num_seqs": max_requests, "num_gpu_blocks_override": 11 * max_requests}
    plain = {"block_size": 64, **RANDOM_WEIGHTS, "enable_prefix_caching": False}
    return LLM(write_shape(shape, folder), **limits | plain | settings)


def stored_read_bytes(shape: str, quantization: str | None = None) -> int:
    """Of the weights that one token reads."""
    architecture = read_architecture(SHAPES[shape])
    scheme = read_scheme(architecture.quantization_config, quantization)
    [whole] = footprints(EngineConfig(model=shape), architecture, scheme, single_stage(architecture.num_layers), 2)
    return whole.read_bytes


def measure(llm: LLM, shape: str, requests: int, runs: int, quantization: str | None = None) -> dict[str, Any]:
    architecture, rng = read_architecture(SHAPES[shape]), np.random.default_rng(0)

    def run_s(output: int) -> float:
        prompts = rng.integers(architecture.vocab_size, size=(requests, PROMPT_TOKENS)).tolist()
        began = time.perf_counter()
        results = llm.generate(prompts, SamplingParams(temperature=0, ignore_eos=True, max_tokens=output))
        assert [len(result.outputs[0].token_ids) for result in results] == [output] * requests
        return time.perf_counter() - began

    first_s, whole_s = (statistics.median(run_s(output) for _ in range(runs)) for output in (1, 1 + STEPS))
    step_ms = 1e3 * (whole_s - first_s) / STEPS
    byte_ms = 1e3 / copy_bytes_s(open_device(resolve_device("auto"), 0))
    figures = {
        "prefill_s": first_s,
        "whole_s": whole_s,
        "step_ms": step_ms,
        "read_ms": 2 * count_weights(architecture).active * byte_ms,
        "stored_read_ms": stored_read_bytes(shape, quantization) * byte_ms,
    }
    return {"shape": shape, "requests": requests} | {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--requests", type=int, nargs="+", default=[1])
    parser.add_argument("--runs", type=int, default=3, help="the figure is their median")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        start(arguments.shape, Path(folder), max(arguments.requests), arguments.settings) as llm,
    ):
        for requests in arguments.requests:
            figures = measure(llm, arguments.shape, requests, arguments.runs, arguments.settings.get("quantization"))
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
