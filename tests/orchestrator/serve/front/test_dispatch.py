"""The front and its links over real sockets, before two real APIs whose tokens are scripted."""

import asyncio
import contextlib
import json
import secrets
import socket

import httpx
import pytest
import uvicorn
from starlette.responses import Response

from tests.support.scripted import TEMPLATE, ScriptedService
from xpuray.api.app import build_api
from xpuray.config.models import parse_models
from xpuray.serve.front import dispatch, link, remote_model
from xpuray.serve.front.dispatch import Dispatcher
from xpuray.serve.front.link import address_of, listening
from xpuray.serve.front.remote_model import RemoteModel, Standing
from xpuray.serve.on_demand.messages import Presence
from xpuray.serve.on_demand.swapper import Swapper

ORIGIN = "https://app.example"


class Stalling:
    """A stream that gives no token."""

    def __init__(self):
        self.is_closed = asyncio.Event()

    async def read(self, wait_s):
        await asyncio.sleep(0.01)
        return []

    def close(self):
        self.is_closed.set()


@pytest.fixture(scope="module")
def apis(small_model):
    shared = {"device": "cpu", "chat_template": TEMPLATE, "api_key": ["k1", "k2"], "allowed_origins": [ORIGIN]}
    models = parse_models(shared | {"models": [{"model": small_model, "served_model_name": name} for name in "ab"]})
    services = [ScriptedService(small_model) for _ in models]
    for model, service in zip(models, services, strict=True):
        service.reply = f"I am {model.name}"
    return [(model, each, build_api(model.settings, each)) for model, each in zip(models, services, strict=True)]


@contextlib.asynccontextmanager
async def serving(apis, swapper=None):
    """Yields a client, and for each model a stack that ends its replica."""

    async def standing():
        return Standing({"index": 0, "state": "ready", "silent": []}, True, True, "generate", 4096, {})

    async def nothing():
        return None

    async with contextlib.AsyncExitStack() as stack:
        remotes, replicas, answers = [], [], {"standing": standing, "status": nothing, "metrics": nothing}
        for model, _, api in apis:
            address = address_of(secrets.token_hex(8), 1, 0)
            replicas.append(await stack.enter_async_context(contextlib.AsyncExitStack()))
            await replicas[-1].enter_async_context(listening(address, api, answers, 1))
            remotes.append(RemoteModel(model, [address]))
        front = Dispatcher(remotes, apis[0][0].settings)
        front.open(swapper or Swapper({}, lambda names: True))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(front, log_level="warning", ws="none"))
        stack.push_async_callback(asyncio.wait_for, asyncio.create_task(server.serve([listener])), 10)
        stack.callback(setattr, server, "should_exit", True)
        url, key = f"http://127.0.0.1:{listener.getsockname()[1]}", {"x-api-key": "k1"}
        yield await stack.enter_async_context(httpx.AsyncClient(base_url=url, headers=key, trust_env=False)), replicas


def complete(client, headers=None, **fields):
    return client.post("/v1/completions", json={"prompt": "Hi", **fields}, headers=headers)


def test_each_model_answers_under_its_name_behind_one_key(apis):
    async def scene():
        async with serving(apis) as (client, _):
            for name, text in (("a", "I am a"), ("b", "I am b"), (None, "I am a")):
                answer = await complete(client, {"origin": ORIGIN}, model=name, padding="x" * 3_000_000)
                assert answer.json()["choices"][0]["text"] == text
                assert answer.headers.get_list("access-control-allow-origin") == [ORIGIN]
            unknown = await client.post("/v1/messages", json={"model": "c"})
            assert (unknown.status_code, unknown.json()["error"]["type"]) == (404, "not_found_error")
            assert "Ask for a or b." in unknown.text
            assert (await complete(client, {"x-api-key": "wrong"})).status_code == 401
            assert (await client.post("/v1/nowhere", content=b" " * 5_000_000)).status_code == 404
            assert (await client.post("/v1/completions", content=b" " * (16 * 2**20 + 1))).status_code == 413
            assert [each["id"] for each in (await client.get("/v1/models")).json()["data"]] == ["a", "b"]
            assert (await client.get("/v1/models/b")).json()["max_model_len"] == 4096
            assert [each["status"] for each in (await client.get("/status")).json()["errors"]] == [404, 401, 413]
            salts = []
            for key in ("k1", "k2", "k1"):
                await complete(client, {"x-api-key": key}, model="b")
                salts.append(apis[1][1].opened[0][1].cache_salt)
            assert salts[0] == salts[2] != salts[1]

    asyncio.run(scene())


def test_a_route_that_needs_no_key_takes_no_body_to_a_model(apis):
    async def scene():
        async with serving(apis) as (client, _):
            for path in ("/health", "/live", "/metrics"):
                answer = await client.post(path, json={"model": "c"}, headers={"x-api-key": "wrong"})
                assert (answer.status_code, answer.headers.get("allow")) == (405, "GET, HEAD")

    asyncio.run(scene())


def test_health_fails_while_an_unloaded_model_has_a_rank_left(apis):
    async def scene():
        presence = Presence("stuck", "It would not end.")

        async def follow(order, epoch):
            return presence

        async with serving(apis, Swapper({"a": follow}, lambda names: True)) as (client, _), asyncio.timeout(10):
            assert [(await client.get(path)).status_code for path in ("/health", "/live")] == [503, 200]
            presence = Presence("unloaded")
            while (await client.get("/health")).status_code != 200:
                await asyncio.sleep(0.05)

    asyncio.run(scene())


def test_a_request_of_another_task_loads_no_on_demand_model(apis):
    class Loads(list):
        def __contains__(self, name):
            return name == "b"

        def __bool__(self):
            return True

        async def serve(self, name, scope, receive, send, forward, *, is_streamed):
            self.append(name)
            await forward(send)

    async def scene():
        async with serving(apis, loads := Loads()) as (client, _):
            await client.get("/health")
            refusal = await client.post("/v1/embeddings", json={"model": "b", "input": "Hi"})
            assert refusal.status_code == 400 and "its task is generate" in refusal.text and list(loads) == []
            assert (await complete(client, model="b")).status_code == 200 and list(loads) == ["b"]

    asyncio.run(scene())


def test_a_hang_up_frees_the_sequence_and_a_lost_replica_ends_only_its_own_streams(apis, monkeypatch):
    async def scene():
        stream, body = Stalling(), {"model": "b", "prompt": "Hi", "stream": True}
        monkeypatch.setattr(apis[1][1], "open", lambda sequences: stream)
        monkeypatch.setattr(link, "LAST_ANSWERS_S", 0.01)
        async with serving(apis) as (client, replicas):
            async with client.stream("POST", "/v1/completions", json=body) as answer:
                assert await anext(answer.aiter_lines()) == ": keep-alive"
            await asyncio.wait_for(stream.is_closed.wait(), 10)
            assert (await client.get("/health")).status_code == 200
            async with client.stream("POST", "/v1/completions", json=body) as answer:
                await replicas[1].aclose()
                *_, error, done = [line async for line in answer.aiter_lines() if line.startswith("data: ")]
            assert "replica died" in json.loads(error[6:])["error"]["message"] and done == "data: [DONE]"
            assert [(await complete(client, model=name)).status_code for name in "ab"] == [200, 503]
            assert [(await client.get(path)).status_code for path in ("/health", "/live")] == [503, 200]
            assert (await client.head("/health")).status_code == 503
            assert (await client.get("/status")).json()["models"][1]["replicas"][0]["state"] == "unreachable"
            assert 'model_name="b"' in (await client.get("/metrics")).text

    asyncio.run(scene())


def test_an_adapter_loaded_at_run_time_keeps_its_name_while_a_new_replica_starts(apis):
    async def scene():
        model, _, api = apis[0]
        address, said = address_of(secrets.token_hex(8), 1, 0), [{"sql": "/adapters/sql"}, None, {}]

        async def standing():
            return Standing({"index": 0, "state": "ready", "silent": []}, True, True, None, None, said.pop(0))

        remote = RemoteModel(model, [address])
        async with listening(address, api, {"standing": standing}, 1):
            for names in (("a", "sql"), ("a", "sql"), ("a",)):
                await remote.refresh()
                assert remote.offer.names == names

    asyncio.run(scene())


@pytest.mark.parametrize("hangs_up", [False, True])
def test_two_models_cannot_load_one_adapter_name_at_the_same_time(apis, hangs_up):
    async def scene():
        has_arrived, may_go_on = asyncio.Event(), asyncio.Event()

        async def loading(scope, receive, send):
            if not has_arrived.is_set():
                has_arrived.set()
                await may_go_on.wait()
            await Response()(scope, receive, send)

        async with serving([(model, service, loading) for model, service, _ in apis]) as (client, _):

            async def load(model, name):
                return (
                    await client.post("/v1/load_lora_adapter", json={"model": model, "lora_name": name})
                ).status_code

            first = asyncio.create_task(load("a", "sql"))
            await has_arrived.wait()
            if hangs_up:
                first.cancel()
                await asyncio.wait([first])
            meanwhile = [await load("b", name) for name in ("law", "sql")]
            may_go_on.set()
            assert meanwhile == [200, 429] and (hangs_up or await first == 200)
            async with asyncio.timeout(10):
                while (status := await load("a", "sql")) == 429 and hangs_up:
                    await asyncio.sleep(0.01)
            assert status == 200

    asyncio.run(scene())


def test_a_load_that_never_ends_or_is_refused_gives_its_name_back(apis, monkeypatch):
    async def stuck(scope, receive, send):
        while (await receive())["type"] != "http.disconnect":
            pass

    async def scene():
        async with serving([(model, service, stuck) for model, service, _ in apis]) as (client, _):
            bodies = [{"model": model, "lora_name": "sql"} for model in ("c", "a", "b")]
            answers = [await client.post("/v1/load_lora_adapter", json=body) for body in bodies]
            assert [each.status_code for each in answers] == [404, 503, 503]
            assert "b has not loaded the adapter" in answers[-1].text

    monkeypatch.setattr(dispatch, "ADAPTER_DEADLINE_S", 0.05)
    asyncio.run(scene())


def test_the_page_and_its_data_need_no_replica(apis):
    async def scene():
        async with serving(apis) as (client, replicas):
            for replica in replicas:
                await replica.aclose()
            for path in ("/", "/page/main.js", "/status", "/metrics"):
                assert (await client.get(path)).status_code == 200

    asyncio.run(scene())


def test_bodies_that_one_model_does_not_take_are_bounded_and_hold_up_no_other(apis, monkeypatch):
    async def scene():
        has_arrived, may_go_on = asyncio.Event(), asyncio.Event()

        async def frozen(scope, receive, send):
            has_arrived.set()
            await may_go_on.wait()
            await apis[1][2](scope, receive, send)

        monkeypatch.setattr(remote_model, "MAX_HELD_BYTES", 12_000_000)
        async with serving([apis[0], (*apis[1][:2], frozen)]) as (client, _):
            padding = "x" * 8_000_000
            first = asyncio.create_task(complete(client, model="b", padding=padding))
            await has_arrived.wait()
            assert [(await complete(client, model=name, padding=padding)).status_code for name in "ab"] == [200, 429]
            may_go_on.set()
            assert (await first).status_code == (await complete(client, model="b", padding=padding)).status_code == 200

    asyncio.run(scene())
