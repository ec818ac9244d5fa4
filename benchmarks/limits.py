"""How soon each limit refuses ten times its value, under a memory cap and beside an open stream.

    python -m benchmarks.limits HuggingFaceTB/SmolLM2-135M-Instruct

It starts `xpuray serve` on the CPU. Linux only: the cap is RLIMIT_DATA, on the proxy and on the replica.
"""

import argparse
import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Iterator
from itertools import pairwise
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.server import serving
from xpuray.api import completions, limits, turns
from xpuray.requests import chatting, grammars, sampling_params
from xpuray.text.tools import lark

CONTEXT, NUM_SEQS, NUM_QUEUED = 4096, 4, 8
FLAGS = ("--max-model-len", CONTEXT, "--max-num-seqs", NUM_SEQS, "--max-num-queued-seqs", NUM_QUEUED)
HEADROOM_BYTES = {"ProxyActor": 128 << 20, "ServeReplica": 384 << 20}  # a body of ten times the limit has 160 MiB
REFUSAL_DEADLINE_S = 1.0
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Case(NamedTuple):
    name: str
    status: int
    says: str
    body: bytes
    path: str = COMPLETIONS
    is_chunked: bool = False


class Outcome(NamedTuple):
    case: Case
    status: int
    message: str
    refused_s: float
    longest_gap_s: float  # of the other stream, until its first event after the refusal

    @property
    def is_as_expected(self) -> bool:
        is_right = self.status == self.case.status and self.case.says in self.message
        return is_right and self.refused_s <= REFUSAL_DEADLINE_S


def cases() -> Iterator[Case]:
    def body(**fields: object) -> bytes:
        return json.dumps({"prompt": "Hi", "messages": [hello], "max_tokens": 1} | fields).encode()

    hello, depth = {"role": "user", "content": "Hi"}, 10 * limits.MAX_JSON_DEPTH
    huge = b'{"prompt": "%b"}' % (b"a" * 10 * limits.MAX_BODY_BYTES)
    yield Case("body", 413, "16 MiB", huge)
    yield Case("body in chunks", 413, "16 MiB", huge, is_chunked=True)
    yield Case("JSON depth", 400, "levels", b'{"prompt": %b}' % (b"[" * depth + b"]" * depth))
    yield Case("JSON parts", 400, "arrays and keys", body(prompt=[[]] * 10 * limits.MAX_JSON_NODES))
    yield Case("context", 400, "context length", body(prompt="the " * 10 * CONTEXT))
    yield Case("prompts", 400, "1,024", body(prompt=["Hi"] * 10 * completions.MAX_CHOICES))
    yield Case("n", 400, "128", body(n=10 * sampling_params.MAX_N))
    yield Case("stop strings", 400, "64", body(stop=["a"] * 10 * sampling_params.MAX_STOP_STRINGS))
    yield Case("stop length", 400, "1,024", body(stop="a" * 10 * sampling_params.MAX_STOP_LENGTH))
    yield Case("stop ids", 400, "256", body(stop_token_ids=list(range(10 * sampling_params.MAX_STOP_TOKEN_IDS))))
    yield Case(
        "logit_bias", 400, "1,024", body(logit_bias=dict.fromkeys(range(10 * sampling_params.MAX_LOGIT_BIASES), 1))
    )
    yield Case("bad words", 400, "256", body(bad_words=["a"] * 10 * sampling_params.MAX_BAD_WORDS))
    yield Case("bad word length", 400, "256", body(bad_words=["a" * 10 * sampling_params.MAX_BAD_WORD_LENGTH]))
    yield Case("request_id", 400, "256", body(request_id="a" * 2560))
    yield Case("cache_salt", 400, "1,024", body(cache_salt="a" * 10 * sampling_params.MAX_SALT_LENGTH))
    yield Case("logprobs", 400, "20", body(logprobs=200))
    yield Case("messages", 400, "limit", body(messages=[hello] * 10 * chatting.MAX_TURNS), CHAT)
    blocks = [{"type": "text"}] * 10 * turns.MAX_BLOCKS  # like the messages, they pass the limit on JSON parts first
    yield Case("blocks", 400, "limit", body(messages=[hello | {"content": blocks}]), "/v1/messages")
    tools = [{"type": "function", "function": {"name": f"f{index}"}} for index in range(10 * chatting.MAX_TOOLS)]
    yield Case("tools", 400, "1,024", body(tools=tools), CHAT)
    schema = {"enum": [f"{index:06}" for index in range(lark.MAX_SCHEMA_BYTES)]}  # ten bytes each
    yield Case("schema", 400, "262,144", body(structured_outputs={"json": schema}), CHAT)
    rules = 'root ::= "a"\n' + "".join(f'r{index} ::= "a"\n' for index in range(10 * grammars.MAX_GBNF_RULES))
    yield Case("GBNF rules", 400, "500", body(structured_outputs={"grammar": rules}), CHAT)
    yield Case("queue", 400, "--max-num-queued-seqs", body(n=10 * (NUM_SEQS + NUM_QUEUED)))


def cap_memory(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Returns the proxy and the replica. From now on an allocation beyond their headroom fails."""
    capped = []
    for title, headroom in HEADROOM_BYTES.items():
        [process] = [each for each in processes if title in "".join(each.cmdline()[:1])]
        cap = process.memory_info().data + headroom
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        capped.append(process)
    return capped


async def try_all(url: str, headers: dict[str, str] | None = None) -> list[Outcome]:
    """Raises if the other stream does not go on."""
    stream = {"prompt": "Once upon a time", "max_tokens": CONTEXT - 8, "ignore_eos": True, "stream": True}
    arrivals_s: list[float] = []
    arrived, outcomes, every_case = asyncio.Event(), [], list(cases())

    async def follow(http: aiohttp.ClientSession) -> None:
        while True:  # a fast model reaches the end of its context before the cases do
            last = b""
            async with http.post(COMPLETIONS, json=stream) as response:
                async for line in response.content:
                    if b'"choices"' in line:
                        last = line
                        arrivals_s.append(time.monotonic())
                        arrived.set()
            if b'"finish_reason":"length"' not in last:
                raise RuntimeError(f"The other stream ended early, with status {response.status}.")

    async def next_event() -> None:
        arrived.clear()
        await asyncio.wait_for(arrived.wait(), 120)

    async with (
        aiohttp.ClientSession(url, headers=headers) as http,
        asyncio.TaskGroup() as tasks,
    ):
        following = tasks.create_task(follow(http))
        await next_event()
        for case in every_case:
            del arrivals_s[:-1]
            length = {} if case.is_chunked else {"Content-Length": str(len(case.body))}
            start_s = time.monotonic()
            async with http.post(case.path, data=_pieces(case.body), headers=length) as response:
                message = await response.text()
                refused_s = time.monotonic() - start_s
            await next_event()
            gap_s = max(later - earlier for earlier, later in pairwise(arrivals_s))
            outcomes.append(Outcome(case, response.status, message, refused_s, gap_s))
        following.cancel()
    return outcomes


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), 2**18):
        yield body[start : start + 2**18]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    environ = os.environ | {"RAY_ADDRESS": "local"}
    with serving((arguments.model, "--device", "cpu", *FLAGS), arguments.port, environ) as (url, pid):
        cap_memory(psutil.Process(pid).children(recursive=True))
        outcomes = asyncio.run(try_all(url))
    print("| Limit | Status | Refused after, ms | Other stream's longest gap, ms |\n|---|---|---|---|")
    for each in outcomes:
        print(f"| {each.case.name} | {each.status} | {each.refused_s * 1e3:.0f} | {each.longest_gap_s * 1e3:.0f} |")
    if wrong := [each.case.name for each in outcomes if not each.is_as_expected]:
        raise SystemExit(f"Not refused as expected, or not within {REFUSAL_DEADLINE_S:.0f} s: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
