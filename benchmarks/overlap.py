"""How much of a prefill's all-reduce time the overlap hides. The link is SCRIPTED: a delay that takes no CPU.

One rank of two computes a small dense model with random weights, on one core. For each share, the link's speed is set
so that all-reduces take that much of a plain prefill. It shows the schedule's effect, and says nothing about a card.

python -m benchmarks.overlap
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from tests.support.scripted_link import ScriptedLink, start_over
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.engine.step_costs import timed_plan

# The 32B's proportions.
SHAPE = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 2048,
    "hidden_size": 320,
    "intermediate_size": 1600,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.33, 0.84], help="default: none, P2P, host")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE))
        config = EngineConfig(
            model=folder,
            load_format="dummy",
            dtype="float32",
            kernels="reference",
            max_model_len=arguments.tokens + 1,
            max_num_batched_tokens=arguments.tokens,
            max_num_seqs=1,
            speculative_config=SpeculativeConfig(method="none"),
        )

        def best_s(link: ScriptedLink) -> tuple[float, float, dict[str, object]]:
            runner, ready = start_over(link, config)
            plan, times_s = timed_plan(ready.capacity, [0], arguments.tokens), []
            for min_tokens in (None, 2) * arguments.rounds:  # by turns, so that other load falls on both
                runner._model.overlap_from = min_tokens
                began_s = time.perf_counter()
                runner.compute(plan)
                times_s.append(time.perf_counter() - began_s)
            choice = {"start_up_speedup": ready.overlap.speedup, "is_chosen": bool(ready.overlap.min_tokens)}
            return min(times_s[0::2]), min(times_s[1::2]), choice

        free = best_s(ScriptedLink())
        num_bytes = (1 + 2 * SHAPE["num_hidden_layers"]) * arguments.tokens * SHAPE["hidden_size"] * 4
        for share in arguments.shares:
            link_s = free[0] * share / (1 - share)
            plain_s, halves_s, choice = best_s(ScriptedLink(num_bytes / link_s)) if share else free
            times_ms = {"link_ms": link_s, "plain_ms": plain_s, "overlapped_ms": halves_s}
            figures = {name: round(1e3 * each, 1) for name, each in times_ms.items()}
            print(
                json.dumps(
                    {"link": "scripted", "share": share, **figures, "speedup": round(plain_s / halves_s, 2), **choice}
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
