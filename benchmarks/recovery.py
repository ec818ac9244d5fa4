"""How long a fault holds up a stream. It kills and stops the ranks of a server on this host.

xpuray serve HuggingFaceTB/SmolLM2-135M-Instruct -tp 2
python -m benchmarks.recovery
"""

import argparse
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx

STREAMS = 4
CALM_S = 10  # between faults, so that each meets a server that has settled
DEADLINE_S = 120


def follow(http: httpx.Client, times_s: list[float]) -> None:
    body = {"prompt": "Once upon a time", "max_tokens": 60, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            assert not line.startswith('data: {"error"'), line
            if line.startswith("data: {"):
                times_s.append(time.monotonic())


def measure(http: httpx.Client, number: signal.Signals, rank: int) -> dict[str, float]:
    pid = http.get("/status").json()["replicas"][0]["workers"][rank]["pid"]
    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    with ThreadPoolExecutor(STREAMS) as pool:
        followers = [pool.submit(follow, http, times_s) for times_s in streams]
        while min(map(len, streams)) < 20 and not any(each.done() for each in followers):
            time.sleep(0.05)
        os.kill(pid, number)
        struck_s = time.monotonic()
        while http.get("/health").status_code == 200 and time.monotonic() < struck_s + DEADLINE_S:
            time.sleep(0.1)
        detected_s = time.monotonic() - struck_s
        for follower in followers:
            follower.result()
    pause_s = max(later - earlier for times_s in streams for earlier, later in pairwise(times_s))
    return {"health_503_after_s": round(detected_s, 1), "longest_pause_s": round(pause_s, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    with httpx.Client(base_url=f"http://127.0.0.1:{parser.parse_args().port}", timeout=60, trust_env=False) as http:
        for number, rank in ((signal.SIGKILL, 0), (signal.SIGSTOP, -1), (signal.SIGKILL, -1), (signal.SIGSTOP, 0)):
            time.sleep(CALM_S)
            figures = measure(http, number, rank)
            print(json.dumps({"signal": number.name, "rank": "first" if rank == 0 else "last", **figures}), flush=True)


if __name__ == "__main__":
    main()
