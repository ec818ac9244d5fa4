"""Sends streamed completions, and notes when each piece of each arrives."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from xpuray.escaping import harmless
from xpuray_worker.config import ConfigError

CONNECT_DEADLINE_S = 10.0
# Random ids from here are ordinary tokens in every common vocabulary, and make the length exact.
_TOKEN_IDS = range(200, 500)
_GIVE_KEY = "Give the server's key with --api-key."
_JSON_HEADERS = {"Content-Type": "application/json"}
_WORDS = ("air", "art", "bank", "book", "car", "city", "day", "dog", "door", "fire", "food", "game", "hand", "home")


@dataclass(frozen=True)
class Target:
    url: str  # ends in /v1
    model: str
    api_key: str | None = field(default=None, repr=False)
    timeout_s: float = 600.0  # for one request to stay silent
    sends_text: bool = False
    extra_body: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Point:
    """One run. With a `rate`, requests arrive at random at that many a second, however many are open."""

    input_len: int
    output_len: int
    num_requests: int
    concurrency: int | None = None
    rate: float | None = None


@dataclass
class Reply:
    sent_s: float = 0.0
    arrivals_s: list[float] = field(default_factory=list)
    ended_s: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    status: int | None = None  # None if no HTTP answer came


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] = []
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


def connect(api_key: str | None, timeout_s: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_DEADLINE_S, sock_read=timeout_s),
        read_bufsize=1 << 20,
    )


async def first_model(url: str, api_key: str | None) -> str:
    try:
        async with connect(api_key, CONNECT_DEADLINE_S) as http, http.get(f"{url}/models") as response:
            response.raise_for_status()
            listed = (await response.json())["data"]
            generating = [each for each in listed if each.get("task", "generate") == "generate"]
            return str((generating or listed)[0]["id"])  # the warm-up then gets the server's own refusal
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError) as error:
        needs_key = isinstance(error, aiohttp.ClientResponseError) and error.status == 401
        way_out = _GIVE_KEY if needs_key else "Check --url, or give --model."
        raise ConfigError(f"No model is listed at {url}/models: {error}. {way_out}") from None


async def warm_up(target: Target, input_len: int, rng: random.Random) -> None:
    """Sends one small request, so that a mistake is told once and before any load."""
    [reply] = await run_point(target, Point(min(16, input_len), 2, 1), rng, lambda: None)
    if reply.error:
        ways_out = {None: "Check --url, and that the server is running.", 401: _GIVE_KEY}
        way_out = ways_out.get(reply.status, "Check --model, or try --text.")
        raise ConfigError(f"A first small request to {target.url} failed: {reply.error}. {way_out}")


def make_body(target: Target, input_len: int, output_len: int, rng: random.Random) -> bytes:
    prompt = " ".join(rng.choices(_WORDS, k=input_len)) if target.sends_text else rng.choices(_TOKEN_IDS, k=input_len)
    body = {"model": target.model, "prompt": prompt, "max_tokens": output_len, "temperature": 0, "ignore_eos": True}
    return msgspec.json.encode(body | {"stream": True, "stream_options": {"include_usage": True}} | target.extra_body)


async def run_point(target: Target, point: Point, rng: random.Random, on_reply: Callable[[], None]) -> list[Reply]:
    bodies = [make_body(target, point.input_len, point.output_len, rng) for _ in range(point.num_requests)]
    replies = [Reply() for _ in bodies]
    slots = asyncio.Semaphore(point.concurrency or len(bodies))

    async def send(body: bytes, reply: Reply) -> None:
        async with slots:
            await follow(http, target, body, reply)
        on_reply()

    async with connect(target.api_key, target.timeout_s) as http, asyncio.TaskGroup() as tasks:
        due_s = time.perf_counter()
        for body, reply in zip(bodies, replies, strict=True):
            if point.rate:
                await asyncio.sleep(due_s - time.perf_counter())
                due_s += rng.expovariate(point.rate)
            tasks.create_task(send(body, reply))
    return replies


async def follow(http: aiohttp.ClientSession, target: Target, body: bytes, reply: Reply) -> None:
    reply.sent_s = time.perf_counter()
    try:
        async with http.post(f"{target.url}/completions", data=body, headers=_JSON_HEADERS) as response:
            reply.status = response.status
            if response.status != 200:
                refusal = (await response.content.read(300)).decode(errors="replace")
                raise ValueError(f"HTTP {response.status}: {refusal}")
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _take(_decode_event(data), reply)
        if not reply.output_tokens or not reply.arrivals_s:
            raise ValueError("the stream ended with no usage or no tokens")
    except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
        reply.error = harmless(str(error)) or type(error).__name__
    reply.ended_s = time.perf_counter()


def _take(event: _Event, reply: Reply) -> None:
    if event.error:
        raise ValueError(str(event.error)[:300])
    if event.choices:
        reply.arrivals_s.append(time.perf_counter())
    if event.usage:
        reply.input_tokens, reply.output_tokens = event.usage.prompt_tokens, event.usage.completion_tokens
