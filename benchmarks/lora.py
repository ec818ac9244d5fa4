"""What adapters cost: chat-length requests without them, through one, and through 16 mixed. One JSON line each.

    python -m benchmarks.lora llama-2-7b

Weights, prompts and adapters (rank 8, on all seven projections) are random, decoding is greedy to a fixed length, and
prefix caching is off. The base figure is of an engine without --enable-lora. A tenth of the requests warm up.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.shapes import RANDOM_WEIGHTS, SHAPES, write_shape
from xpuray import LLM, SamplingParams
from xpuray_worker.models import read_architecture

RANK, NUM_ADAPTERS = 8, 16


def chat_lengths(count: int) -> list[tuple[int, int]]:
    """Exponential, cut at four times the mean, from 4 tokens up, and averaging 246 in and 235 out."""
    rng, columns = random.Random(0), []
    for mean in (246, 235):
        samples = np.minimum([rng.expovariate(1) for _ in range(count)], 4)
        columns.append((4 + np.rint(samples * (mean - 4) / samples.mean())).astype(int).tolist())
    return list(zip(*columns, strict=True))


def write_adapter(shape: str, folder: Path) -> str:
    targets = {name: each for name, each in read_architecture(SHAPES[shape]).lora_targets().items() if "_proj" in name}
    weights = {}
    for name, (inputs, outputs) in targets.items():
        weights[f"base_model.model.{name}.lora_A.weight"] = (0.02 * torch.randn(RANK, inputs)).half()
        weights[f"base_model.model.{name}.lora_B.weight"] = (0.02 * torch.randn(outputs, RANK)).half()
    modules = sorted({name.rpartition(".")[2] for name in targets})
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def total_tok_s(llm: LLM, vocab_size: int, lengths: list[tuple[int, int]], adapters: list[str | None]) -> float:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(vocab_size, size=length).tolist() for length, _ in lengths]
    params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=length) for _, length in lengths]
    start = time.perf_counter()
    results = llm.generate(prompts, params, lora_request=random.Random(0).choices(adapters, k=len(prompts)))
    took_s = time.perf_counter() - start
    assert [len(result.outputs[0].token_ids) for result in results] == [length for _, length in lengths]
    return sum(map(sum, lengths)) / took_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=1, help="the figure is their median")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    arguments = parser.parse_args()
    lengths, vocab_size = chat_lengths(arguments.requests), SHAPES[arguments.shape]["vocab_size"]
    figures: dict[str, float] = {}

    def measure(llm: LLM, case: str, adapters: list[str | None]) -> None:
        total_tok_s(llm, vocab_size, [(prompt, 8) for prompt, _ in lengths[::10]], adapters)
        runs = [round(total_tok_s(llm, vocab_size, lengths, adapters)) for _ in range(arguments.runs)]
        figures[case] = statistics.median(runs)
        print(json.dumps({"case": case, "total_tok_s": runs, "of_base": round(figures[case] / figures["base"], 3)}))

    settings = {**RANDOM_WEIGHTS, "enable_prefix_caching": False}
    settings |= arguments.settings
    with tempfile.TemporaryDirectory() as folder:
        model = write_shape(arguments.shape, Path(folder))
        with LLM(model, **settings) as llm:
            measure(llm, "base", [None])
        modules = {f"a{n}": write_adapter(arguments.shape, Path(folder, f"a{n}")) for n in range(NUM_ADAPTERS)}
        lora = {"enable_lora": True, "lora_modules": modules, "max_loras": NUM_ADAPTERS, "max_lora_rank": RANK}
        with LLM(model, **settings, **lora) as llm:
            measure(llm, "one adapter", ["a0"])
            measure(llm, f"{NUM_ADAPTERS} adapters", list(modules))


if __name__ == "__main__":
    main()
