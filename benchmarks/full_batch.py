"""Is there a cliff when clients fill the batch? Wall time for each request, by the number of clients.

    xpuray serve HuggingFaceTB/SmolLM2-135M-Instruct --max-num-seqs 4 --max-model-len 128 \\
        --num-gpu-blocks-override 16 --speculative-config.method none
    python -m benchmarks.full_batch

Each client sends 32 random tokens and asks for 96, so those 16 pages of 32 hold exactly four requests.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

CLIENTS = (1, 3, 4, 5, 16)
REQUESTS_EACH = 4


def seconds_a_request(http: httpx.Client, model: str, clients: int) -> float:
    def client(_: int) -> None:
        for _ in range(REQUESTS_EACH):
            prompt = random.choices(range(100, 1000), k=32)
            body = {"model": model, "prompt": prompt, "max_tokens": 96, "temperature": 0, "ignore_eos": True}
            assert http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 96

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return (time.perf_counter() - start) / (clients * REQUESTS_EACH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with httpx.Client(base_url=arguments.url, timeout=600, trust_env=False) as http:
        model = http.get("/v1/models").json()["data"][0]["id"]
        rounds = [{n: seconds_a_request(http, model, n) for n in CLIENTS} for _ in range(arguments.rounds)]
        seconds = {n: statistics.median(each[n] for each in rounds) for n in CLIENTS}
        for n in CLIENTS:
            ratios = {"over_1": round(seconds[n] / seconds[1], 2), "over_3": round(seconds[n] / seconds[3], 2)}
            print(json.dumps({"clients": n, "seconds_a_request": round(seconds[n], 3), **ratios}))
        print(json.dumps(http.get("/status").json()["replicas"][0]["load"]))


if __name__ == "__main__":
    main()
