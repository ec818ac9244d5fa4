"""The first token of a long prompt on the CPU: a pipeline against one rank, with one thread in each rank.

    python -m benchmarks.pipeline HuggingFaceTB/SmolLM2-135M-Instruct

Both servers run throughout, and take turns. It needs a core for each stage, and nothing else running.
"""

import argparse
import json
import os
import statistics
import time

import httpx
import numpy as np

from benchmarks.server import serving

DEADLINE_S = 600


def first_token_s(url: str, prompt: list[int]) -> float:
    began_s = time.perf_counter()
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
    httpx.post(f"{url}/v1/completions", json=body, timeout=DEADLINE_S, trust_env=False).raise_for_status()
    return time.perf_counter() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=4096, help="tokens")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--port", type=int, default=8000, help="and the next one")
    arguments = parser.parse_args()
    environ, flags = os.environ | {"OMP_NUM_THREADS": "1"}, [arguments.model, "--device", "cpu"]
    with (
        serving(flags, arguments.port, environ) as (alone, _),
        serving([*flags, "-pp", arguments.stages], arguments.port + 1, environ) as (pipeline, _),
    ):
        ratios = []
        for prompt in np.random.default_rng(0).integers(1000, size=(arguments.rounds, arguments.prompt)).tolist():
            alone_s, pipeline_s = first_token_s(alone, prompt), first_token_s(pipeline, prompt)
            ratios.append(alone_s / pipeline_s)
            print(json.dumps({"one_rank_s": round(alone_s, 2), "pipeline_s": round(pipeline_s, 2)}), flush=True)
    print(json.dumps({"median_speedup": round(statistics.median(ratios), 2)}))


if __name__ == "__main__":
    main()
