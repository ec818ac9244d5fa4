"""Requests through the gate, the guard and the real routes, and the trace that they leave."""

import asyncio
import json
import logging

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import TEMPLATE, ScriptedService
from xpuray.api.app import build_api
from xpuray.api.recording import OTHER, route_label
from xpuray.config.settings import Settings
from xpuray.metrics import Snapshot
from xpuray.serve.gate import Gate
from xpuray_worker.scheduling.scheduler import NOT_FINITE

PRIVATE = "a-very-private-word"
CHAT = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 50}
BODIES = {"/v1/chat/completions": CHAT, "/v1/messages": CHAT, "/v1/responses": {"input": PRIVATE}}


@pytest.fixture(scope="module")
def built(small_model):
    service = ScriptedService(small_model)
    service.metrics = lambda: [Snapshot(model_name="small", state="ready", is_healthy=True)]
    settings = Settings(model=small_model, device="cpu", chat_template=TEMPLATE, api_key=("key",))
    return service, settings, build_api(settings, service)


class Server:
    def __init__(self, built, caplog, *, is_open=True, **changes):
        self.service, settings, api = built
        self.service.reply, self.service.error = f"Yes, {PRIVATE}.", None
        self.gate, self._caplog = Gate(self.service, settings.model_copy(update=changes)), caplog
        caplog.set_level(logging.INFO, "xpuray")
        if is_open:
            self.gate.open(api)

    @property
    def lines(self):
        return [each.getMessage() for each in self._caplog.records if each.name.endswith("request_log")]

    def call(self, path, body=None, method=None, **headers):
        async def call():
            transport = httpx.ASGITransport(self.gate, raise_app_exceptions=False)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
                verb = method or ("POST" if body else "GET")
                return await client.request(verb, path, json=body, headers={"x-api-key": "key"} | headers)

        return asyncio.run(call())


@pytest.fixture
def server(built, caplog):
    return Server(built, caplog)


def test_by_default_only_failures_are_logged_and_all_are_counted(server):
    assert server.call("/v1/chat/completions", CHAT).status_code == 200
    server.call("/v1/chat/completions", CHAT, **{"x-api-key": PRIVATE, "x-request-id": "trace-7"})
    server.call("/v1/chat/completions", CHAT | {"temperature": PRIVATE})
    server.call(f"/{PRIVATE}", method="SECRET")
    assert [line.split(" total=")[0] + line.partition("s:")[2] for line in server.lines] == [
        "POST /v1/chat/completions 401 id=trace-7 invalid_api_key.",
        "POST /v1/chat/completions 400 id=- Bad Request, in the field temperature.",
        "OTHER other 404 id=- Not Found.",
    ]
    assert server.gate.own.requests.responses == {"/v1/chat/completions": {200: 1, 401: 1, 400: 1}, "other": {404: 1}}


@pytest.mark.parametrize("change", [{"model": PRIVATE}, {PRIVATE: 1}, {"messages": [{"role": PRIVATE}]}])
def test_a_refusal_that_quotes_the_request_is_logged_without_the_quote(server, change):
    assert server.call("/v1/messages", CHAT | {"top_p": 7} | change).is_client_error
    assert len(server.lines) == 1
    assert PRIVATE not in server.lines[0] + json.dumps(server.gate.own.requests.status())


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_an_error_of_the_engine_counts_as_one_even_after_a_200(server, path, stream):
    server.service.error = NOT_FINITE
    assert server.call(path, BODIES[path] | {"stream": stream}).status_code == (200 if stream else 500)
    [line] = server.lines
    assert line.startswith(f"POST {path} 500 ") and NOT_FINITE in line and ("had begun" in line) == stream


def test_with_the_option_every_request_has_a_line_with_its_usage_but_probes_have_none(built, caplog):
    server = Server(built, caplog, enable_log_requests=True)
    usage = server.call("/v1/chat/completions", CHAT | {"n": 2}).json()["usage"]
    for path in ("/health", "/status", "/metrics", "/", "/page/main.js"):
        assert server.call(path).status_code == 200
    [line] = server.lines
    assert f"200 id=- prompt={usage['prompt_tokens']} cached=0 output={usage['completion_tokens']} first_token=" in line
    assert PRIVATE not in line


def test_a_request_id_is_short_and_plain(server):
    server.call("/nowhere", **{"x-request-id": "\x1b[2J :job_id:__x__" + "y" * 500})
    assert f" id=??2J??job_id?_?x_?{'y' * 46} total=" in server.lines[0]


@pytest.mark.parametrize("way", ["in the body", "in the answer", "cancelled"])
def test_a_client_that_leaves_is_logged(server, way):
    body = json.dumps(CHAT | {"stream": True}).encode()
    messages = [{"type": "http.request", "body": body, "more_body": way == "in the body"}]
    scope = {"type": "http", "method": "POST", "path": "/v1/messages", "query_string": b""}

    async def scene():
        answering = asyncio.Event()

        async def receive():
            if messages:
                return messages.pop()
            if way != "in the body":
                await (asyncio.Event() if way == "cancelled" else answering).wait()
            return {"type": "http.disconnect"}

        async def send(_):
            answering.set()
            await asyncio.sleep(0.01)

        task = asyncio.create_task(server.gate(scope | {"headers": [(b"x-api-key", b"key")]}, receive, send))
        await answering.wait()
        if way == "cancelled":
            task.cancel()
        await asyncio.wait([task])

    asyncio.run(scene())
    [line] = server.lines
    assert line.startswith("POST /v1/messages 499 ") and line.endswith("The client disconnected.")


def test_an_upload_that_serve_cancels_is_a_hang_up_and_no_failure(server):
    async def receive():
        raise RuntimeError("The task was cancelled.")

    async def send(_):
        pass

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b""}
    asyncio.run(server.gate(scope | {"headers": [(b"x-api-key", b"key")]}, receive, send))
    [line] = server.lines
    assert line.startswith("POST /v1/completions 499 ")


def test_refusals_during_start_up_reach_the_log_the_status_and_the_metrics(built, caplog):
    server = Server(built, caplog, is_open=False)
    assert [server.call("/v1/messages", CHAT).status_code, server.call("/health").status_code] == [503, 503]
    [line], [error] = server.lines, server.call("/status").json()["replicas"][0]["errors"]
    assert line.endswith("still loading.") and (error["route"], error["status"]) == ("/v1/messages", 503)
    families = {each.name: each for each in text_string_to_metric_families(server.call("/metrics").text)}
    samples = families["xpuray:http_responses"].samples
    counts = {(each.labels["route"], each.labels["status"]): each.value for each in samples}
    assert counts == {("/v1/messages", "503"): 1, ("/health", "503"): 1, ("/status", "200"): 1}


def test_every_route_has_a_label(server):
    paths = server.call("/openapi.json").json()["paths"]
    assert len(paths) > 10 and [path for path in paths if route_label(path) == OTHER] == []
