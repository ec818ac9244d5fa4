import contextlib
import json
import signal
import threading

import httpx
import pytest
import torch

from tests.conftest import SMALL_MODEL
from tests.support.fake_cards import FOUR_CARDS, fake_host
from tests.support.namespaces import SYSTEM_PATH, Network
from tests.support.operating import get, resources, serve_run, signal_and_wait, undocumented_listeners
from tests.support.server import BIN, CHECKOUT, START_DEADLINE_S, is_alive, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

HEAD, WORKER = "192.0.2.1", "192.0.2.2"
PROMPTS = ["The capital of France is", "def fibonacci(n):"]
NUM_TOKENS = 64
ADDRESSES = {"head_ip: 127.0.0.1": f"head_ip: {HEAD}", "worker_ips: []": f"worker_ips: [{WORKER}]"}
INSTALLED = {"# environment: /opt/xpuray": f"environment: {BIN.parent}"}


def edited(name, folder, replacements):
    text = (CHECKOUT / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    path = folder / name.rpartition("/")[2]
    path.write_text(text)
    return path


def add_host(network, name, address, **cards):
    variables = fake_host(network.shared / name, **cards)
    return network.add(name, address, **variables | {"PATH": f"{network.shared / name}/bin:{SYSTEM_PATH}"})


def stand_in_for_pip(host):
    """There is no index to reach, so this pip only notes its arguments, and the programs are those under test."""
    folder = host.home / ".xpuray/.venv/bin"
    folder.mkdir(parents=True)
    bodies = {name: f'exec {BIN / name} "$@"' for name in ("python", "python3", "ray", "xpuray")}
    for name, body in (bodies | {"pip": 'echo "$@" >> ~/pip-calls'}).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)


@pytest.fixture(scope="module")
def expected(small_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(small_model)
    model = AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    texts = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, min_new_tokens=NUM_TOKENS, max_new_tokens=NUM_TOKENS)
        texts.append(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
    return texts


def stream(server, prompt, has_begun):
    body = {"model": SMALL_MODEL, "prompt": prompt, "temperature": 0, "stream": True}
    body |= {"min_tokens": NUM_TOKENS, "max_tokens": NUM_TOKENS}
    events = []
    with httpx.stream("POST", server.url + "/v1/completions", json=body, timeout=120, trust_env=False) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: "):
                events.append(line.removeprefix("data: "))
                has_begun.set()
    assert events.pop() == "[DONE]"
    assert "error" not in json.loads(events[-1]), events[-1]
    return "".join(json.loads(event)["choices"][0]["text"] for event in events)


def open_streams(head, server):
    signs = [threading.Event() for _ in PROMPTS]
    streams = [head.submit(stream, server, prompt, sign) for prompt, sign in zip(PROMPTS, signs, strict=True)]
    assert all(sign.wait(START_DEADLINE_S) for sign in signs), server.output
    return streams


def test_a_group_across_two_workstations_outlives_cuts_of_their_link_and_ends_with_ray_down(expected):
    with Network() as network:
        head = add_host(network, "head", HEAD, num_nvidia=1)
        worker = add_host(network, "worker", WORKER, intel=FOUR_CARDS[:3])
        for host in network.hosts:
            stand_in_for_pip(host)
        # With one CPU each, neither host can hold both ranks.
        cluster = edited("cluster.yaml", network.shared, ADDRESSES | {"node ray start": "node ray start --num-cpus=1"})
        settings = '"tensor_parallel_size": 2, "device": "cpu", "dtype": "float32", "max_model_len": 256'
        app = edited("deploy/app.py", network.shared, {'"tensor_parallel_size": 1': settings})

        assert f"Worker {WORKER}: joined" in head.run("ray", "up", "--yes", cluster)
        assert {address: node["GPU"] for address, node in resources(head).items()} == {HEAD: 1, WORKER: 3}
        assert (worker.home / ".xpuray/orchestrator/xpuray/app.py").exists()
        assert ["whl/xpu" in (host.home / "pip-calls").read_text() for host in (head, worker)] == [False, True]

        server = serve_run(head, app)

        def status():
            return get(head, server, "/status").json()

        def is_running(host, title):
            return any(process.cmdline()[0].startswith(title) for process in host.processes() if process.cmdline())

        assert sorted(rank["node"] for rank in status()["replicas"][0]["workers"]) == [HEAD, WORKER]
        assert "spans 2 hosts" in json.dumps(status())
        assert [is_running(host, "ray::ServeReplica") for host in (head, worker)] == [True, False]
        assert [each.result(START_DEADLINE_S) for each in open_streams(head, server)] == expected
        assert undocumented_listeners(head, is_head=True) + undocumented_listeners(worker, is_head=False) == []
        assert head.count_unroutable() == worker.count_unroutable() == 0

        def cut_until(condition):
            before = status()
            streams = open_streams(head, server)
            network.cut()
            wait_until(lambda: len(status()["incidents"]) > len(before["incidents"]), 180, lambda: server.output)
            wait_until(condition, 180, lambda: server.output)
            assert get(head, server, "/health").status_code == 503
            assert not any(each.done() for each in streams)
            network.heal()
            wait_until(lambda: all(each.done() for each in streams), START_DEADLINE_S, lambda: server.output)
            assert [each.result() for each in streams] == expected
            assert status()["replicas"][0]["restarts"] > before["replicas"][0]["restarts"]
            assert sorted(rank["node"] for rank in status()["replicas"][0]["workers"]) == [HEAD, WORKER]

        cut_until(lambda: True)
        cut_until(lambda: WORKER not in resources(head))

        for process in worker.processes():
            with contextlib.suppress(IndexError):
                if process.cmdline()[0].startswith("ray::Rank"):
                    process.send_signal(signal.SIGSTOP)  # so that it cannot leave by itself
        signal_and_wait(server, signal.SIGKILL)
        head.run("ray", "down", "--yes", cluster)
        worker.wait_idle(20)  # Ray alone takes about 50 s
        head.wait_idle(30)


def test_a_pipeline_across_two_workstations_has_the_operators_layers_and_outlives_a_cut_of_their_link(expected):
    with Network() as network:
        head, worker = add_host(network, "head", HEAD), add_host(network, "worker", WORKER)
        two_cpus = {"node ray start": "node ray start --num-cpus=2"}
        cluster = edited("cluster.yaml", network.shared, ADDRESSES | INSTALLED | two_cpus)
        changes = {
            '"pipeline_parallel_size": 1': '"pipeline_parallel_size": 3, "device": "cpu", "max_model_len": 256',
            '"args": {': '"runtime_env": {"env_vars": {"VLLM_PP_LAYER_PARTITION": "14,9,7"}}, "args": {',
        }
        head.run("ray", "up", "--yes", cluster)
        server = serve_run(head, edited("deploy/app.py", network.shared, changes))

        def status():
            return get(head, server, "/status").json()

        def assert_is_split_as_asked():
            replica = status()["replicas"][0]
            assert [(rank["stage"], rank["node"]) for rank in replica["workers"]] == [(2, HEAD), (1, HEAD), (0, WORKER)]
            assert [stage["num_layers"] for stage in replica["stages"]] == [14, 9, 7]

        assert_is_split_as_asked()
        assert [each.result(START_DEADLINE_S) for each in open_streams(head, server)] == expected
        assert undocumented_listeners(head, is_head=True) + undocumented_listeners(worker, is_head=False) == []
        assert head.count_unroutable() == worker.count_unroutable() == 0

        streams = open_streams(head, server)
        network.cut()
        wait_until(lambda: status()["incidents"], 180, lambda: server.output)
        assert not any(each.done() for each in streams)
        network.heal()
        wait_until(lambda: all(each.done() for each in streams), START_DEADLINE_S, lambda: server.output)
        assert [each.result() for each in streams] == expected
        assert status()["incidents"][0]["rank"] == 2
        assert_is_split_as_asked()

        signal_and_wait(server, signal.SIGKILL)
        head.run("ray", "down", "--yes", cluster)
        for host in network.hosts:
            host.wait_idle(30)


def test_a_second_ray_up_replaces_every_node_and_looks_at_the_cards_again():
    with Network() as network:
        head = add_host(network, "head", HEAD)
        worker = add_host(network, "worker", WORKER, intel=FOUR_CARDS)
        cluster = edited("cluster.yaml", network.shared, ADDRESSES | INSTALLED)
        head.run("ray", "up", "--yes", cluster)
        earlier = [each for host in network.hosts for each in host.processes() if each.name() == "raylet"]
        with (worker.home / ".bashrc").open("a") as profile:
            profile.write("export ZE_AFFINITY_MASK=1,2\n")
        head.run("ray", "up", "--yes", cluster)
        assert [is_alive(each) for each in earlier] == [False, False]
        assert {address: node.get("GPU", 0) for address, node in resources(head).items()} == {HEAD: 0, WORKER: 2}
        head.run("ray", "down", "--yes", cluster)
        for host in network.hosts:
            host.wait_idle(30)


def test_a_worker_that_fails_the_doctor_fails_ray_up_and_nothing_is_left_running():
    with Network() as network:
        head = add_host(network, "head", HEAD)
        worker = add_host(network, "worker", WORKER, intel=FOUR_CARDS[:1], on_init="__builtin_trap()")
        cluster = edited("cluster.yaml", network.shared, ADDRESSES | INSTALLED)
        output = head.run("ray", "up", "--yes", cluster, status=1)
        assert f"The worker {WORKER} failed to set up" in output
        assert "fatal" in output
        assert not (worker.home / ".xpuray").exists()
        for host in network.hosts:
            host.wait_idle(30)
