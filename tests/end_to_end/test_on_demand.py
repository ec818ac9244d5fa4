"""Two tiny models that take turns on the CPU, through a real server."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.server import Sandbox, is_alive
from tests.support.several_models import serve_models
from tests.support.tiny_models import make_worded_checkpoint

pytestmark = pytest.mark.slow

NUM_SWAPS = 50
SETTLED_AFTER = 10  # swaps
MAX_GROWTH_BYTES = 24 * 2**20  # of any one process


@pytest.fixture
def sandbox():
    with Sandbox(XPURAY_TIME_SCALE="0.2") as sandbox:
        yield sandbox


@pytest.fixture
def server(sandbox, small_model, tmp_path):
    entries = [
        {
            "model": str(make_worded_checkpoint(tmp_path / name, small_model, num_hidden_layers=num_layers)),
            "served_model_name": name,
            "on_demand": True,
        }
        for name, num_layers in (("a", 1), ("b", 2))
    ]
    return serve_models(sandbox, entries, max_model_len=512, cpu_memory_limit="2GiB").wait_healthy()


def replicas(server):
    return {body["model"]: body["replicas"][0] for body in server.get("/status").json()["models"]}


def ask(server, name):
    return server.complete("Hello", model=name)["choices"][0]["text"]


def rank_of(server, name):
    return psutil.Process(replicas(server)[name]["workers"][0]["pid"])


def test_two_models_alternate_for_fifty_swaps_with_flat_memory(server, sandbox):
    assert [each["state"] for each in replicas(server).values()] == ["unloaded"] * 2
    answers, times_s, readings = {"b": ask(server, "b")}, [], []
    for name, other in [("a", "b"), ("b", "a")] * (NUM_SWAPS // 2):
        old_rank, began_s = rank_of(server, other), time.monotonic()
        answer = ask(server, name)
        times_s.append(time.monotonic() - began_s)
        assert answer == answers.setdefault(name, answer)
        assert not is_alive(old_rank) and replicas(server)[other]["state"] == "unloaded"
        assert server.get("/health").status_code == 200
        readings.append({each: each.as_dict(["name", "memory_info", "num_fds"]) for each in sandbox.processes()})

    early, late = readings[SETTLED_AFTER - 1], readings[-1]
    lasting = early.keys() & late.keys()
    growth = {each: late[each]["memory_info"].rss - early[each]["memory_info"].rss for each in lasting}
    print(f"A swap: median {statistics.median(times_s):.1f} s, {min(times_s):.1f} to {max(times_s):.1f} s")
    for each in lasting:
        files = f"{early[each]['num_fds']} to {late[each]['num_fds']} files"
        print(f"{late[each]['name']}: {growth[each] / 2**20:+.1f} MiB, {files}")
    assert answers["a"] != answers["b"]
    assert max(growth.values()) < MAX_GROWTH_BYTES and len(late) <= len(early) + 2
    assert all(late[each]["num_fds"] <= early[each]["num_fds"] + 20 for each in lasting)
    swaps = [each.value for each in server.scrape().samples if each.name == "xpuray:model_swaps_total"]
    assert swaps == [NUM_SWAPS / 2] * 2


def test_the_models_still_take_turns_after_the_front_and_then_a_replica_is_killed(server, sandbox):
    def kill(deployment):
        title = f"ray::ServeReplica:xpuray:{deployment}"
        [process] = [each for each in sandbox.processes() if each.cmdline()[:1] == [title]]
        process.kill()
        server.wait_for(lambda: server.post("/tokenize", {"model": "b", "prompt": "Hi"}).status_code == 200)

    answers = {name: ask(server, name) for name in "ba"}
    old_rank = rank_of(server, "a")
    kill("xpuray")
    assert not is_alive(old_rank) and replicas(server)["a"]["state"] == "unloaded"
    kill("xpuray.2")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: ask(server, name), "abab")) == [answers[name] for name in "abab"]
    assert sorted(each["state"] for each in replicas(server).values()) == ["ready", "unloaded"]
