"""What the cache in host memory saves coding agents, through `xpuray serve`. One JSON line a figure.

    python -m benchmarks.host_cache qwen3.5-27b

Weights and prompts are random, and speculation is off. The card's cache is cut down to three histories. All figures
come from one server, and say how many tokens were restored from host memory and how many were computed.

  first    each agent's first turn, of 100 tokens in and 32 out, which computes its whole history
  agents   all agents work at the same time, and each sends its next turn when it has its reply. For the same load
           without the cache in host memory, run with `--size 0 --only agents`.
  evicted  the first token of 100 more tokens on a history of twice the length, which the agents' turns have displaced
  killed   rank 0 is killed under a stream on that history and a short one. Both wait for the same restart.
"""

import argparse
import json
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.server import serving
from benchmarks.shapes import SHAPES, write_shape

WORKLOADS = ("agents", "evicted", "killed")
TURN_IN, TURN_OUT, HISTORIES_ON_THE_CARD = 100, 32, 3
BLOCK_SIZE, STREAM_TOKENS, GROWTH = 64, 1024, 2048  # a history's room to grow
DEADLINE_S = 600

Figure = dict[str, Any]


class Agents:
    def __init__(self, http: httpx.Client, arguments: argparse.Namespace) -> None:
        self._http, self._arguments = http, arguments
        self._rng = np.random.default_rng(0)
        self._histories = [self._tokens(arguments.history) for _ in range(arguments.agents)]
        self._long: list[int] = []

    def first(self) -> Iterator[Figure]:
        """The long history continues the first agent's, so that only its second half has to be computed."""
        turns = [self._turn(self._histories[0], TURN_OUT)]
        if {"evicted", "killed"} & set(self._arguments.only):
            self._long = self._histories[0] + self._tokens(self._arguments.history)
            self._turn(self._long, 1)
        turns += [self._turn(history, TURN_OUT) for history in self._histories[1:]]
        yield _summed(turns, sum(turn["took_s"] for turn in turns))

    def agents(self) -> Iterator[Figure]:
        def work(history: list[int]) -> list[Figure]:
            return [self._turn(history, TURN_OUT) for _ in range(self._arguments.rounds)]

        restored, began_s = self._restored(), time.perf_counter()
        with ThreadPoolExecutor(len(self._histories)) as pool:
            turns = [turn for each in pool.map(work, self._histories) for turn in each]
        yield _summed(turns, time.perf_counter() - began_s) | {"restored_tokens": self._restored() - restored}

    def evicted(self) -> Iterator[Figure]:
        context, restored = len(self._long), self._restored()
        yield {"context": context} | self._turn(self._long, 1) | {"restored_tokens": self._restored() - restored}

    def killed(self) -> Iterator[Figure]:
        pid, is_over = self._replica()["workers"][0]["pid"], threading.Event()
        long_s: list[float] = []
        short_s: list[float] = []

        def wait_until(condition: Callable[[], bool]) -> float:
            end_s = time.monotonic() + DEADLINE_S
            while not condition():
                for ended in [each for each in followers if each.done()]:
                    raise SystemExit(f"A stream ended before the fault: {ended.exception() or 'it was complete'}.")
                if time.monotonic() > end_s:
                    raise SystemExit(f"The streams did not go on within {DEADLINE_S} s.")
                time.sleep(0.02)
            return time.monotonic()

        with ThreadPoolExecutor(2) as pool:
            try:
                followers = [pool.submit(self._follow, self._long, long_s, is_over)]
                wait_until(lambda: len(long_s) > 0)
                followers.append(pool.submit(self._follow, self._tokens(16), short_s, is_over))
                wait_until(lambda: len(short_s) >= 8)
                restored = self._restored()
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: not self._http.get("/health").is_success)
                followers.clear()  # from here on, a stream may reach its end
                ready_s = wait_until(lambda: self._http.get("/health").is_success)
                wait_until(lambda: min(long_s[-1], short_s[-1]) > ready_s)
            finally:
                is_over.set()
        (long_from_s, long_to_s), (short_from_s, short_to_s) = map(_longest_pause, (long_s, short_s))
        yield {
            "context": len(self._long),
            "short_pause_s": round(short_to_s - short_from_s, 2),
            "long_pause_s": round(long_to_s - long_from_s, 2),
            "long_after_short_s": round(long_to_s - short_to_s, 2),
            "long_after_healthy_s": round(long_to_s - ready_s, 2),  # a short stream that is held up cannot lower this
            "restored_tokens": self._restored() - restored,
        }

    def start(self) -> Figure:
        replica = self._replica()
        about = {
            "device": replica["workers"][0]["device_name"],
            "card_tokens": replica["capacity"]["num_pages"] * BLOCK_SIZE,
        }
        return about | {"host_cache": replica["host_cache"], "fallbacks": replica["fallbacks"]}

    def _turn(self, history: list[int], num_out: int) -> Figure:
        """Adds the turn to the history."""
        history += self._tokens(TURN_IN)
        body = json.dumps(_request(history, num_out))
        began_s = time.perf_counter()
        response = self._http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
        took_s = time.perf_counter() - began_s
        reply = response.raise_for_status().json()
        computed = len(history) - reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        history += reply["choices"][0]["token_ids"]
        return {"took_s": round(took_s, 3), "computed_tokens": computed}

    def _follow(self, prompt: list[int], times_s: list[float], is_over: threading.Event) -> None:
        body = _request(prompt, STREAM_TOKENS) | {"stream": True, "return_token_ids": False}
        with self._http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                assert not line.startswith('data: {"error"'), line
                if line.startswith("data: {"):
                    times_s.append(time.monotonic())
                if is_over.is_set():
                    return

    def _tokens(self, count: int) -> list[int]:
        return self._rng.integers(SHAPES[self._arguments.shape]["vocab_size"], size=count).tolist()

    def _replica(self) -> dict[str, Any]:
        return self._http.get("/status").json()["replicas"][0]

    def _restored(self) -> int:
        return (self._replica()["host_cache"] or {}).get("restored_tokens", 0)


def _request(prompt: list[int], num_out: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": num_out, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def _summed(turns: list[Figure], took_s: float) -> Figure:
    per_minute = round(60 * len(turns) / took_s, 1)
    return {"turns_a_minute": per_minute} | {name: [turn[name] for turn in turns] for name in turns[0]}


def _longest_pause(times_s: list[float]) -> tuple[float, float]:
    return max(pairwise(times_s), key=lambda pair: pair[1] - pair[0])


def measure(arguments: argparse.Namespace, folder: Path) -> Iterator[Figure]:
    num_pages = HISTORIES_ON_THE_CARD * (arguments.history + GROWTH) // BLOCK_SIZE
    flags = [write_shape(arguments.shape, folder), "--load-format", "dummy", "--skip-tokenizer-init"]
    flags += ["--max-num-seqs", max(2, arguments.agents), "--max-model-len", 2 * (arguments.history + GROWTH)]
    flags += ["--block-size", BLOCK_SIZE]
    flags += ["--num-gpu-blocks-override", num_pages, "--kv-offloading-size", arguments.size]
    flags += ["--incident-log", folder / "incidents.jsonl", *arguments.flags.split()]
    began_s = time.perf_counter()
    with (
        serving(flags, arguments.port) as (url, _),
        httpx.Client(base_url=url, timeout=DEADLINE_S, trust_env=False) as http,
    ):
        agents = Agents(http, arguments)
        about = {"shape": arguments.shape, "agents": arguments.agents, "history": arguments.history}
        yield {"workload": "start", **about, **agents.start(), "start_s": round(time.perf_counter() - began_s)}
        for name in ("first", *(name for name in WORKLOADS if name in arguments.only)):
            yield from ({"workload": name} | figure for figure in getattr(agents, name)())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--agents", type=int, default=8, help="from 5 on, a history has left the card by its next turn")
    parser.add_argument("--history", type=int, default=65536, help="tokens of each agent")
    parser.add_argument("--rounds", type=int, default=2, help="further turns of each agent")
    parser.add_argument("--size", type=float, default=72, help="GiB of host memory")
    parser.add_argument("--flags", default="", help="more flags for the server, as in --flags='-tp 2'")
    parser.add_argument("--port", type=int, default=8000)
    with tempfile.TemporaryDirectory() as folder:
        for figure in measure(parser.parse_args(), Path(folder)):
            print(json.dumps(figure), flush=True)


if __name__ == "__main__":
    main()
