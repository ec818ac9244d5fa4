"""The host's CPU time for one turn of a coding agent through HTTP, on a short history and on a long one.

    python -m benchmarks.host_time HuggingFaceTB/SmolLM2-135M-Instruct --chat-template qwen3_5.jinja

The API, the journal, the channel and rank 0 are real, and are threads of this process, under uvicorn and without Ray.
The model is a stand-in: a toy hybrid whose layers are skipped. The tokenizer gets Qwen's markers if it lacks them.

Figures are medians in milliseconds. `body` is the time to receive and parse the same body, which is then refused for
its model's name, and is not part of `turn`. Every prompt is compared with a fresh one from transformers.
"""

import argparse
import asyncio
import gc
import http.client
import json
import socket
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import uvicorn
from transformers import AutoTokenizer

from benchmarks.agent_history import BODIES, TOOLS, History
from benchmarks.shapes import SHAPES
from xpuray.api.app import build_api
from xpuray.config.settings import Settings
from xpuray.lora.spool import Spool
from xpuray.requests.input_processor import InputProcessor
from xpuray.supervision.streams import Stream, Streams
from xpuray.text.prompting import Prompter
from xpuray.text.tokenizer import Tokenizer
from xpuray_worker.engine.loop import Engine, start_engine
from xpuray_worker.protocol.channel import Channel, Unframer, frame
from xpuray_worker.protocol.messages import FromRank, Sampling, StepReport, Submit, ToLeader
from xpuray_worker.protocol.tokens import Tokens
from xpuray_worker.running.input_batch import InputBatch
from xpuray_worker.scheduling.scheduler import Scheduler
from xpuray_worker.scheduling.speculation.text_match import TextMatch

SHORT_TOKENS, NEW_CHARACTERS, MAX_TOKENS, NUM_TURNS, DEADLINE_S = 2000, 120, 8, 8, 120
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
MARKERS += ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TOY = {"num_hidden_layers": 4, "hidden_size": 16, "intermediate_size": 16, "mtp_num_hidden_layers": 0}
TOY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
TOY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
STAGES: list[tuple[str, type, str]] = [
    ("arrange", Prompter, "for_template"),
    ("render", Tokenizer, "render_chat"),
    ("tokenize", InputProcessor, "encode"),
    ("check", InputProcessor, "admit"),
    ("journal", Streams, "open"),
    ("channel", Channel, "receive"),
    ("plan", Scheduler, "plan"),
    ("upload", InputBatch, "update"),
    ("retire", Scheduler, "retire"),
    ("text_match", TextMatch, "update"),
]

spent_s: Counter[str] = Counter()


def time_stage(name: str, owner: type, method: str) -> None:
    call = getattr(owner, method)

    def timed(*arguments: Any, **options: Any) -> Any:
        start_s = time.thread_time()
        result = call(*arguments, **options)
        spent_s[name] += time.thread_time() - start_s
        return result

    setattr(owner, method, timed)


class Service(asyncio.Protocol):
    """What the supervisor does for a request, and none of its watching."""

    healthy = live = True

    def __init__(self, engine: Engine) -> None:
        self.capacity, self.spool, self.streams = engine.capacity, Spool(), Streams()
        self.prompt: Tokens = []
        self.num_cached_tokens = 0
        self._unframer: Unframer[FromRank] = Unframer(FromRank)

    def connection_made(self, transport: Any) -> None:
        self.streams.attach(lambda *messages: transport.writelines(map(frame, messages)))

    def data_received(self, data: bytes) -> None:
        for report in self._unframer.feed(data):
            assert isinstance(report, StepReport)
            self.num_cached_tokens += sum(output.num_cached_tokens for output in report.outputs)
            self.streams.deliver(report.outputs)

    def open(self, sequences: Sequence[tuple[Tokens, Sampling]]) -> Stream:
        self.prompt, self.num_cached_tokens = sequences[0][0], 0
        return self.streams.open(sequences)


def lead(engine: Engine, channel: Channel[ToLeader]) -> None:
    while True:
        for message in channel.receive(0 if engine.busy else DEADLINE_S):
            if isinstance(message, Submit):
                engine.submit(message)
        if report := engine.step():
            channel.send(report)


def start_idle_engine(settings: Settings) -> Engine:
    def forward(token_ids: torch.Tensor, _batch: object, _caches: object, kept: Any, *_: object) -> torch.Tensor:
        return torch.zeros(len(token_ids if kept is None else kept.tokens), TOY["hidden_size"])

    engine = start_engine(settings.engine_config("cpu"))
    model = engine._runner._model
    model.forward, model.num_collectives = forward, 0
    return engine


@contextmanager
def serving(settings: Settings) -> Iterator[tuple[Service, http.client.HTTPConnection]]:
    engine, (ours, its) = start_idle_engine(settings), socket.socketpair()
    service = Service(engine)
    server = uvicorn.Server(uvicorn.Config(build_api(settings, service), log_level="warning", timeout_keep_alive=600))

    gc.freeze()  # as the replica and rank 0 do

    async def serve(listener: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: service, sock=ours)
        await server.serve([listener])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=lead, args=(engine, Channel(its, ToLeader)), daemon=True).start()
        threading.Thread(target=asyncio.run, args=(serve(listener),), daemon=True).start()
        yield service, http.client.HTTPConnection(*listener.getsockname(), timeout=DEADLINE_S)


def post(client: http.client.HTTPConnection, path: str, body: dict[str, Any], status: int) -> float:
    """The CPU time of all threads but the client's, in seconds."""
    data = json.dumps(body, ensure_ascii=False).encode()
    start_s = time.process_time() - time.thread_time()
    client.request("POST", path, data, {"content-type": "application/json"})
    response = client.getresponse()
    answer = response.read()
    assert response.status == status and (status != 200 or b'"error":{' not in answer), answer
    time.sleep(0.02)  # rank 0 frees the sequence after its last token has left
    return time.process_time() - time.thread_time() - start_s


def measure(
    service: Service, client: http.client.HTTPConnection, oracle: Any, path: str, history: History
) -> dict[str, float]:
    """Every fourth turn is a new query."""
    tools, turns, computed = [{"type": "function", "function": tool} for tool in TOOLS], [], []
    for number in range(-1, NUM_TURNS):
        history.ask() if number % 4 == 3 else history.step(NEW_CHARACTERS)
        body = BODIES[path](history.messages, MAX_TOKENS) | {"stream": True, "temperature": 0}
        body_s = post(client, path, body | {"model": "another"}, 404)
        spent_s.clear()
        turn_s = post(client, path, body, 200) - body_s
        stages = {name: spent_s[name] for name, _, _ in STAGES}
        turns.append({"body": body_s, "turn": turn_s, **stages, "rest": turn_s - sum(stages.values())})
        computed.append(len(service.prompt) - service.num_cached_tokens)
        fresh = oracle.apply_chat_template(history.messages, tools, add_generation_prompt=True, return_dict=False)
        assert list(service.prompt) == fresh, "The prompt's ids are not those of a fresh render."
    del turns[0]  # it computed the history
    figures = {name: round(1e3 * statistics.median(turn[name] for turn in turns), 1) for name in turns[0]}
    slowest = {
        "slowest_turn": round(1e3 * max(turn["turn"] for turn in turns), 1),
        "most_new_tokens": max(computed[1:]),
    }
    return {"tokens": len(fresh), "messages": len(history.messages), **figures, **slowest}


def history_of(num_tokens: int, num_characters: int, oracle: Any, seed: int) -> History:
    history, count = History(seed), 0
    while count < num_tokens - SHORT_TOKENS // 2:  # about so much goes to the tools and the turns that are timed
        history.work(max(1, (num_tokens - count) // (num_characters // 2 + 200)), num_characters)
        count = len(oracle.apply_chat_template(history.messages, return_dict=False))
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("--chat-template", type=Path, help="a file; it must render tools and reasoning")
    parser.add_argument("--tokens", type=int, default=200_000, help="of the long history")
    parser.add_argument("--result-characters", type=int, default=2000, help="the mean of a tool's results")
    parser.add_argument("--block-size", type=int, default=64)
    parser.add_argument("--routes", nargs="+", choices=BODIES, default=list(BODIES))
    arguments = parser.parse_args()
    oracle = AutoTokenizer.from_pretrained(arguments.tokenizer, model_max_length=2**30)
    oracle.add_tokens([marker for marker in MARKERS if marker not in oracle.get_added_vocab()], special_tokens=True)
    oracle.chat_template = arguments.chat_template.read_text() if arguments.chat_template else oracle.chat_template
    for stage in STAGES:
        time_stage(*stage)
    with tempfile.TemporaryDirectory() as folder:
        oracle.save_pretrained(folder)
        config = SHAPES["qwen3.5-27b"] | TOY | {"vocab_size": len(oracle)}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        limits = {"max_num_seqs": 8, "block_size": arguments.block_size, "kv_cache_memory_bytes": 2**26}
        engine = {"load_format": "dummy", "dtype": "float32", "speculative_config": {"method": "ngram"}}
        with serving(Settings(model=folder, device="cpu", **limits, **engine)) as (service, client):
            for path in arguments.routes:
                turn_ms, seed = [], list(BODIES).index(path)
                for num_tokens in (SHORT_TOKENS, arguments.tokens):
                    history = history_of(num_tokens, arguments.result_characters, oracle, seed + num_tokens)
                    figures = measure(service, client, oracle, path, history)
                    turn_ms.append(figures["turn"])
                    print(json.dumps({"route": path, **figures}), flush=True)
                print(json.dumps({"route": path, "long_turn_costs_more": round(turn_ms[1] - turn_ms[0], 1)}))


if __name__ == "__main__":
    main()
