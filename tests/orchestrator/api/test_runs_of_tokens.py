"""A reply is the same whether its tokens come one at a time or, as under speculation, in runs."""

import json
import re
from collections import deque

import httpx
import pytest

from tests.support.local_server import serve
from tests.support.scripted import TEMPLATE, ScriptedService, ScriptedStream
from xpuray.config.settings import Settings
from xpuray_worker.protocol.messages import Logprobs, Output

CALL = json.dumps({"name": "read", "arguments": {"path": "src/🦊.py"}}, ensure_ascii=False)
REPLY = f"<think>Où est 🦊?</think>\n\nI will look. HALT and more\n<tool_call>\n{CALL}\n</tool_call>"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
ASK = [{"role": "user", "content": "Read it."}]
USAGE = {"stream_options": {"include_usage": True}}
# The body, and the names of its fields for stop strings and for the limit.
ROUTES = {
    "completions": ({"prompt": "Read it.", "logprobs": 1, "return_token_ids": True}, "stop", "max_tokens"),
    "chat/completions": (
        {"messages": ASK, "logprobs": True, "tools": [{"type": "function", "function": {"name": "read"}}]},
        "stop",
        "max_tokens",
    ),
    "messages": (
        {"messages": ASK, "tools": [{"name": "read", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}},
        "stop_sequences",
        "max_tokens",
    ),
    "responses": (
        {"input": "Read it.", "tools": [{"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}]},
        None,
        "max_output_tokens",
    ),
}
ENDINGS = {"its end": (None, 200), "a stop string": ("HALT", 200), "a stop in a call": ("src", 200), "cut": (None, 17)}
PIECES = ("text", "content", "reasoning", "reasoning_content", "thinking", "arguments", "partial_json", "delta")
VOLATILE = re.compile(r"^(id|.*_id|created|.*_at|sequence_number)$")


class RunsService(ScriptedService):
    run = 1

    def open(self, sequences):
        self.stream = NotingStream([self._script(sampling) for _, sampling in sequences])
        return self.stream

    def _script(self, sampling):
        singles, runs = list(super()._script(sampling)), deque()
        for start in range(0, len(singles), self.run):
            some = singles[start : start + self.run]
            tokens = [each.token_ids[0] for each in some]
            scores = [Logprobs(-position / 8, [position], [-0.5]) for position in range(start, start + len(some))]
            runs.append(Output(0, tokens, some[-1].finish_reason, None if sampling.logprobs is None else scores))
        return runs


class NotingStream(ScriptedStream):
    was_stopped = False

    def cancel(self, index):
        self.was_stopped = True
        super().cancel(index)


@pytest.fixture(scope="module")
def server(small_model):
    service = RunsService(small_model)
    service.reply = REPLY
    settings = Settings(model=small_model, served_model_name=("small",), device="cpu", chat_template=TEMPLATE)
    with serve(settings, service) as url, httpx.Client(base_url=f"{url}/v1/", timeout=60, trust_env=False) as http:
        yield service, http


def leaves(value, path=()):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from () if VOLATILE.match(key) else leaves(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, path)
    elif value not in (None, ""):
        yield path, value


def gathered(response):
    """Each field's values over all events: pieces of text joined, scores listed, and other repeats dropped."""
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")] or [response.text]
    fields = {}
    for event in map(json.loads, lines):
        for path, value in leaves(event, (event.get("type"), event.get("index"), event.get("output_index"))):
            if "logprobs" in path or "token_ids" in path:
                fields.setdefault(path, []).append(value)
            elif path[-1] in PIECES:
                fields[path] = fields.get(path, "") + value
            else:
                fields.setdefault(path, set()).add(value)
    return fields


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("route", "ending"),
    [(route, end) for route in ROUTES for end in ENDINGS if ROUTES[route][1] or not ENDINGS[end][0]],
)
def test_text_calls_logprobs_usage_and_ending_do_not_depend_on_the_runs(server, route, ending, stream):
    (service, http), (body, stop_field, limit_field), (stop, limit) = server, ROUTES[route], ENDINGS[ending]
    body = body | {"model": "small", "stream": stream, limit_field: limit} | ({stop_field: [stop]} if stop else {})
    replies = []
    for service.run in (1, 2, 5, 32, 200):
        response = http.post(route, json=body | (USAGE if stream and "completions" in route else {}))
        assert response.status_code == 200, response.text
        replies.append(gathered(response))
    assert all(reply == replies[0] for reply in replies)
    assert "Où est 🦊?" in str(replies[0]) and any("usage" in path for path in replies[0])
    assert ("and more" in str(replies[0])) == (ending in ("its end", "a stop in a call"))


def test_a_stop_string_within_the_run_that_reaches_the_limit_counts_as_a_stop(server):
    service, http = server
    service.run = 32
    reply = http.post("completions", json={"model": "small", "prompt": "a", "max_tokens": 20, "stop": "est"}).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("<think>Où ", "stop")
    assert service.stream.was_stopped and reply["usage"]["completion_tokens"] < 10
