"""How `xpuray serve` ends, on a private cluster and on one that it joined. SIGTERM is also in test_serve.py."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.server import EXIT_DEADLINE_S, START_DEADLINE_S, Sandbox, free_port, is_alive, wait_until

pytestmark = pytest.mark.own_server

REAP_DEADLINE_S = 30  # left to themselves, Ray's agents go after a minute
OURS = ("ray::Serve", "ray::Proxy", "ray::Rank", "xpuray.serve.lifecycle")


def send(server, number):
    """A terminal sends Ctrl-C to the whole process group."""
    (os.killpg if number == signal.SIGINT else os.kill)(server.process.pid, number)
    assert server.wait_exit() == (-number if number == signal.SIGKILL else 0), server.output


def titles(sandbox):
    mine = set(sandbox.processes())
    return [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]) if process in mine]


def segments_of(pid):
    """The caches in host memory that it has open."""
    with suppress(OSError):
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if "memfd:xpuray-kv" in (target := os.readlink(path)):
                    yield target


def ours(sandbox):
    return [title for title in titles(sandbox) if any(mark in title for mark in OURS)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_no_process_or_memory_of_a_private_cluster(tiny_model, number):
    with Sandbox() as sandbox:
        server = sandbox.serve(*tiny_model, "-tp", 2, "--kv-offloading-size", 0.01).wait_healthy()
        segments = {name for process in sandbox.processes() for name in segments_of(process.pid)}
        assert len(segments) == 2
        server.wait_for(lambda: sum("ray::Rank" in title for title in titles(sandbox)) == 4)  # two are spares
        os.kill(server.replica()["workers"][1]["pid"], signal.SIGSTOP)  # so that it cannot leave by itself
        send(server, number)
        wait_until(lambda: not sandbox.processes(), REAP_DEADLINE_S, lambda: titles(sandbox))
        assert not segments & {name for pid in psutil.pids() for name in segments_of(pid)}


@pytest.mark.slow
def test_after_a_sigkill_another_server_starts_on_the_same_port_and_answers_alike(tiny_model):
    with Sandbox() as sandbox:
        port = free_port()
        server = sandbox.serve(*tiny_model, port=port).wait_healthy()
        answer = server.complete([1, 2, 3], ignore_eos=True, return_token_ids=True)["choices"]
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert server.replica()["workers"][0]["pid"] in [child.pid for child in children]
        send(server, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, children)), REAP_DEADLINE_S, lambda: titles(sandbox))
        server = sandbox.serve(*tiny_model, port=port).wait_healthy()
        assert server.complete([1, 2, 3], ignore_eos=True, return_token_ids=True)["choices"] == answer


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["Starting Ray", "Starting Serve", "Starting the ranks"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_during_start_up_leaves_no_process(tiny_model, phase, number):
    with Sandbox() as sandbox:
        server = sandbox.serve(*tiny_model, "-tp", 2)
        server.wait_for(lambda: phase in server.output and any("raylet" in title for title in titles(sandbox)))
        server.process.send_signal(number)
        server.wait_exit()
        wait_until(lambda: not sandbox.processes(), REAP_DEADLINE_S, lambda: titles(sandbox))


@pytest.fixture(scope="module")
def cluster():
    with Sandbox() as sandbox:
        sandbox.start_cluster()
        yield sandbox


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, *(pytest.param(number, marks=pytest.mark.slow) for number in (signal.SIGINT, signal.SIGTERM))],
    ids=lambda number: number.name,
)
def test_a_signal_takes_our_processes_out_of_a_joined_cluster_and_leaves_it_running(cluster, tiny_model, number):
    folder, *flags = tiny_model
    server = cluster.serve(folder.name, *flags, cwd=folder.parent, CCL_LOG_LEVEL="warn").wait_healthy()
    assert server.complete([1, 2, 3], model=folder.name, ignore_eos=True)["usage"]["completion_tokens"] == 4
    rank = psutil.Process(server.replica()["workers"][0]["pid"])
    raylet = rank.parent()
    assert rank.environ()["CCL_LOG_LEVEL"] == "warn"
    server.wait_for(lambda: len(ours(cluster)) == 6)
    send(server, number)
    wait_until(lambda: not ours(cluster), EXIT_DEADLINE_S, lambda: ours(cluster))
    assert raylet.is_running()


def test_a_setting_that_a_rank_refuses_ends_the_command_with_the_plain_message(cluster, tiny_model):
    server = cluster.serve(*tiny_model, "--num-gpu-blocks-override", 2, "--max-model-len", 128)
    assert server.wait_exit(START_DEADLINE_S) == 1
    assert server.output.count("--max-model-len") == 1, server.output
    assert "Traceback" not in server.output
    wait_until(lambda: not ours(cluster), EXIT_DEADLINE_S, lambda: ours(cluster))


@pytest.mark.slow
def test_the_ranks_and_the_api_keep_the_priority_of_the_command(tiny_model):
    with Sandbox() as sandbox:
        del sandbox.environ["RAY_worker_niceness"]
        server = sandbox.serve(*tiny_model).wait_healthy()
        workers = [each for each in sandbox.processes() if each.name().startswith(OURS)]
        assert len(workers) >= 3 and {each.nice() for each in workers} == {psutil.Process(server.process.pid).nice()}
