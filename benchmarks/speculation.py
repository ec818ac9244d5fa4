"""What speculation gains with real weights and real acceptance. One JSON line a workload.

    python -m benchmarks.speculation edit prose random clients

Each ratio is the time with speculation off over the time with it, from the prompt to the last token. One engine runs
the two in turn, greedily and with no prefix cache, and the figure is the median of the rounds. The exit status is 1 if
their tokens differ. Outside float32, rounding alone can cause that.

  edit     SmolLM2-360M-Instruct repeats a source file with a function renamed, under `auto`
  prose    SmolLM2-1.7B-Instruct explains something, with drafts from SmolLM2-135M-Instruct
  random   SmolLM2-135M-Instruct continues random tokens, under `auto`
  clients  the same, with 16 at once
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.drafting import Switch, acceptance_length
from xpuray import LLM, SamplingParams

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
CLIENTS, RANDOM_PROMPT = 16, 32
SOURCE = '''\
import csv
from pathlib import Path


def load(path: Path) -> list[dict[str, str]]:
    """Reads the orders of one day."""
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def total_by_customer(orders: list[dict[str, str]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for order in orders:
        amount = int(order["quantity"]) * float(order["price"])
        totals[order["customer"]] = totals.get(order["customer"], 0.0) + amount
    return totals


def main() -> None:
    totals = total_by_customer(load(Path("orders.csv")))
    for customer, total in sorted(totals.items()):
        print(f"{customer:<20} {total:>10.2f}")
'''
EDIT = f"```python\n{SOURCE}```\nRename the function `load` to `read_orders`. Reply with the whole file."
QUESTIONS = ("Explain why the seasons change.", "Describe how bread is made.", "How does a library work?")

Prompts = list[list[int]]


def _asking(questions: tuple[str, ...], llm: LLM, turn: int) -> Prompts:
    messages = [{"role": "user", "content": questions[turn % len(questions)]}]
    return [llm.get_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)]


def _random(clients: int, llm: LLM, turn: int) -> Prompts:
    return np.random.default_rng(turn).integers(len(llm.get_tokenizer()), size=(clients, RANDOM_PROMPT)).tolist()


@dataclass(frozen=True)
class Workload:
    model: str
    prompts: Callable[[LLM, int], Prompts]  # of each round
    output: int
    rounds: int
    may_stop: bool = False
    drafter: str | None = None


WORKLOADS = {
    "edit": Workload(MEDIUM, partial(_asking, (EDIT,)), 256, 1, may_stop=True),
    "prose": Workload(LARGE, partial(_asking, QUESTIONS), 48, 2, may_stop=True, drafter=SMALL),
    "random": Workload(SMALL, partial(_random, 1), 64, 3),
    "clients": Workload(SMALL, partial(_random, CLIENTS), 32, 7),
}


def measure(workload: Workload, settings: dict[str, Any], rounds: int, output: int) -> dict[str, Any]:
    usual = {"dtype": "float32", "max_model_len": 1024, "max_num_seqs": CLIENTS, "enable_prefix_caching": False}
    usual |= {"block_size": 32, "num_gpu_blocks_override": 96}
    if workload.drafter:
        usual["speculative_config"] = {"method": "draft_model", "model": workload.drafter}
    params = partial(SamplingParams, temperature=0, ignore_eos=not workload.may_stop)
    with LLM(workload.model, **usual | settings) as llm:
        switch = Switch(llm)
        if switch.started_with is None:
            raise SystemExit(" ".join(["The engine started without speculation.", *switch.engine.ready.fallbacks]))

        def run(prompts: Prompts, *, drafts: bool, length: int = output) -> tuple[float, list[Any]]:
            switch.use(switch.started_with if drafts else None)
            began = time.perf_counter()
            results = llm.generate(prompts, params(max_tokens=length), use_tqdm=False)
            return time.perf_counter() - began, [each.outputs[0].token_ids for each in results]

        run(_random(1, llm, rounds), drafts=True, length=4)
        ratios, is_equal, num_tokens, plain_s, before = [], True, 0, 0.0, switch.counts()
        for turn in range(rounds):
            prompts = workload.prompts(llm, turn)
            sides = {drafts: run(prompts, drafts=drafts) for drafts in ((False, True) if turn % 2 else (True, False))}
            (off_s, off_ids), (on_s, on_ids) = sides[False], sides[True]
            ratios.append(round(off_s / on_s, 3))
            is_equal &= off_ids == on_ids
            num_tokens, plain_s = num_tokens + sum(map(len, off_ids)), plain_s + off_s
        switch.use(switch.started_with)
        num_drafts, num_accepted = np.subtract(switch.counts(), before).tolist()
    return {
        "ratio": round(statistics.median(ratios), 2),
        "ratios": ratios,
        "is_equal": is_equal,
        "acceptance_length": acceptance_length(num_drafts, num_accepted),
        "tokens": num_tokens,
        "tokens_from_drafts": num_accepted,
        "plain_tok_s": round(num_tokens / plain_s, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, help="in place of each workload's own")
    parser.add_argument("--output", type=int, help="the most tokens of a reply, likewise")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as a JSON object")
    arguments, are_equal = parser.parse_args(), True
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        rounds, output = arguments.rounds or workload.rounds, arguments.output or workload.output
        figures = measure(workload, arguments.settings, rounds, output)
        print(json.dumps({"workload": name, "model": workload.model, **arguments.settings, **figures}), flush=True)
        are_equal &= figures["is_equal"]
    raise SystemExit(0 if are_equal else 1)


if __name__ == "__main__":
    main()
