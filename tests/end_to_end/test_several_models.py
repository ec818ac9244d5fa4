import ast
import contextlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import pytest

from tests.support.adapters import make_adapter
from tests.support.server import BIN, CHECKOUT, EXIT_DEADLINE_S, HTTP, Sandbox, free_port, wait_until
from tests.support.several_models import RETRIEVAL, model_status, serve_models
from tests.support.tiny_models import make_checkpoint
from xpuray.supervision import incident_log

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def tiny_pair(tmp_path_factory):
    entries = []
    for name, variant in (("a", "llama"), ("b", "qwen3")):
        make_checkpoint(folder := tmp_path_factory.mktemp(name), variant)
        entries.append({"model": str(folder), "served_model_name": name, "skip_tokenizer_init": True})
    return entries


@contextlib.contextmanager
def streaming(server, model, prompt=PROMPT, **fields):
    """Yields the events that follow the first."""
    body = {"model": model, "prompt": prompt, "stream": True, "ignore_eos": True, "max_tokens": 200, **fields}
    with HTTP.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as answer:
        events = (line[6:] for line in answer.raise_for_status().iter_lines() if line.startswith("data: "))
        next(events)
        yield events


def finish_reason(events):
    *_, last, done = events
    assert done == "[DONE]"
    return json.loads(last)["choices"][0]["finish_reason"]


def rank_of(server, name):
    return model_status(server, name)["replicas"][0]["workers"][0]["pid"]


def total(server, name, metric):
    return sum(map(float, re.findall(rf'^{metric}{{.*model_name="{name}".*}} (.+)', server.get("/metrics").text, re.M)))


def actor(sandbox, deployment):
    title = re.compile(rf"ray::ServeReplica:xpuray:{re.escape(deployment)}(?!\.\d)")
    return next(each for each in sandbox.processes() if title.match(" ".join(each.cmdline())))


@pytest.mark.own_server
def test_two_models_serve_on_one_port_and_finish_their_streams_at_sigterm(tiny_pair):
    with Sandbox() as sandbox:
        server = serve_models(sandbox, tiny_pair)
        server.wait_for(lambda: "Serving b at" in server.output)
        assert server.get("/health").status_code == 200
        assert [each["id"] for each in server.get("/v1/models").json()["data"]] == ["a", "b"]
        assert [server.complete(PROMPT, model=name)["model"] for name in ("b", "a", None)] == ["b", "a", "a"]
        assert rank_of(server, "a") != rank_of(server, "b")
        assert all(f'model_name="{name}"' in server.get("/metrics").text for name in "ab")
        assert "b: xpuray" in server.output
        with streaming(server, "a") as one, streaming(server, "b") as other:
            server.process.terminate()
            assert finish_reason(one) == finish_reason(other) == "length"
        assert server.wait_exit() == 0 and "Traceback" not in server.output, server.output
        wait_until(lambda: not sandbox.processes(), EXIT_DEADLINE_S, sandbox.processes)


@pytest.mark.slow
def test_a_model_that_cannot_load_is_named_and_ends_the_command(tiny_pair):
    with Sandbox() as sandbox:
        make_checkpoint(folder := sandbox.folder / "broken")
        weights = next(folder.glob("*.safetensors"))
        os.truncate(weights, weights.stat().st_size - 1000)
        server = serve_models(sandbox, [tiny_pair[0], tiny_pair[1] | {"model": str(folder)}])
        assert server.wait_exit(300) == 1, server.output
        assert "b did not start" in server.output or "b cannot be served" in server.output
        assert "Serving" not in server.output


@pytest.mark.slow
def test_a_dead_replica_or_front_is_replaced_and_costs_the_other_models_no_rank(tiny_pair):
    with Sandbox() as sandbox:
        server = serve_models(sandbox, [tiny_pair[0] | {"data_parallel_size": 2}, tiny_pair[1] | {"on_demand": True}])
        server.wait_for(lambda: "Serving b at" in server.output)
        server.complete(PROMPT, model="b")
        rank, replica = rank_of(server, "a"), actor(sandbox, "xpuray.2")
        with streaming(server, "b", max_tokens=500) as lost:
            replica.kill()
            assert "replica died" in list(lost)[-2]
        server.complete(PROMPT, model="a")
        server.complete(PROMPT, model="b")
        actor(sandbox, "xpuray").kill()
        server.wait_for(lambda: server.post("/v1/completions", {"model": "b", "prompt": PROMPT}).status_code == 200)
        assert rank_of(server, "a") == rank
        assert [each["state"] for each in model_status(server, "a")["replicas"]] == ["ready", "ready"]


@pytest.mark.slow
def test_an_on_demand_model_and_its_adapter_outlast_a_rank_that_dies_loading_and_a_frozen_replica(tiny_pair, tmp_path):
    def ask(name, timeout=120):
        body = {"model": name, "prompt": PROMPT, "temperature": 0, "max_tokens": 32, "return_token_ids": True}
        return HTTP.post(f"{server.url}/v1/completions", json=body, timeout=timeout)

    def tokens(name):
        return ask(name).raise_for_status().json()["choices"][0]["token_ids"]

    def hang_up_on(name):
        with pytest.raises(httpx.ReadTimeout):
            ask(name, timeout=0.5)

    def state():
        return model_status(server, "b")["replicas"][0]

    def serves_the_adapter():
        answer = ask("x")
        assert answer.status_code in (200, 503), answer.text
        return answer.status_code == 200

    make_adapter(tmp_path / "x", tiny_pair[1]["model"], lora_alpha=64)
    adapted = tiny_pair[1] | {"on_demand": True, "enable_lora": True, "runtime_lora_dir": str(tmp_path)}
    with Sandbox() as sandbox:
        server = serve_models(sandbox, [tiny_pair[0], adapted]).wait_healthy()
        server.post("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "x"}).raise_for_status()
        assert server.get("/v1/models/x").json()["parent"] == "b" and state()["state"] == "unloaded"

        hang_up_on("x")
        server.wait_for(lambda: state()["workers"] and rank_of(server, "b"))
        psutil.Process(rank_of(server, "b")).kill()
        expected = tokens("x")
        assert expected != tokens("b") and state()["restarts"] == 1, server.output

        replica, rank = actor(sandbox, "xpuray.2"), rank_of(server, "a")
        with streaming(server, "b", max_tokens=500) as lost:
            replica.suspend()
            assert tokens("a") and server.get("/live").status_code == 200
            assert "replica died or froze" in list(lost)[-2]
        hang_up_on("x")
        server.wait_for(serves_the_adapter)
        assert tokens("x") == expected and rank_of(server, "a") == rank

        server.post("/v1/unload_lora_adapter", {"lora_name": "x"}).raise_for_status()
        assert ask("x").status_code == 404


@pytest.mark.slow
def test_killing_the_embedders_rank_loses_no_request_and_does_not_pause_a_chat(small_model):
    with Sandbox() as sandbox, ThreadPoolExecutor(4) as threads:
        server = serve_models(sandbox, RETRIEVAL, incident_log=str(sandbox.folder / "incidents")).wait_healthy()

        def embed(number):
            return server.post("/v1/embeddings", {"input": f"Text number {number}."}).raise_for_status().json()

        before, rank = [embed(number) for number in range(4)], psutil.Process(rank_of(server, "embedder"))
        with streaming(server, "chat", "Once upon a time", max_tokens=2000) as events:
            rank.suspend()  # so that the requests are open when it dies, and stay so until another has loaded
            answers = [threads.submit(embed, number) for number in range(4)]
            server.wait_for(lambda: total(server, "embedder", "vllm:num_requests_(?:running|waiting)") == 4)
            rank.kill()
            at_the_kill = total(server, "chat", "vllm:generation_tokens_total")
            server.wait_for(lambda: total(server, "chat", "vllm:generation_tokens_total") >= at_the_kill + 3)
            assert not any(each.done() for each in answers)
            wait(answers)
            assert "error" not in json.loads(next(events))
        for old, new in zip(before, answers, strict=True):
            assert new.result()["data"][0]["embedding"] == pytest.approx(old["data"][0]["embedding"], abs=1e-4)
        assert [model_status(server, each)["replicas"][0]["restarts"] for each in ("chat", "embedder")] == [0, 1]
        assert {each.model for each in incident_log.read(sandbox.folder / "incidents")[0]} == {"embedder"}


@pytest.mark.slow
def test_serve_run_serves_a_list_of_models_and_lets_a_stream_finish_when_it_is_deleted(small_model):
    config, port = ast.literal_eval((CHECKOUT / "deploy/app.py").read_text()), free_port()
    config["http_options"]["port"] = port
    config["applications"][0]["args"] = {"device": "cpu", "shutdown_timeout": 200, "models": RETRIEVAL}
    with Sandbox() as sandbox:
        sandbox.start_cluster()
        (sandbox.folder / "app.py").write_text(repr(config))
        server = sandbox.launch(BIN / "serve", "run", "app.py", port=port).wait_healthy()
        assert server.complete("The capital of France is")["choices"][0]["text"].startswith(" Paris")
        assert len(server.post("/v1/embeddings", {"input": "Paris"}).json()["data"][0]["embedding"]) == 384
        ranked = server.post(
            "/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}
        )
        assert (ranked.json()["model"], ranked.json()["results"][0]["index"]) == ("reranker", 1)
        rank = psutil.Process(rank_of(server, "chat"))
        code = "import ray.serve; ray.init('auto'); ray.serve.delete('xpuray')"
        with streaming(server, "chat", "Once upon a time", max_tokens=40) as events:
            rank.suspend()  # so that the stream is still open
            deletion = sandbox.launch(BIN / "python", "-c", code)
            server.wait_for(lambda: server.get("/health").status_code != 200)
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.resume()
            assert finish_reason(events) == "length"
        assert deletion.wait_exit() == 0, deletion.output
