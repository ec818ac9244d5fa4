import io
import json
import os
import pty
import select
import signal
import socket
import subprocess

import pytest
from rich.console import Console

from tests.support.server import BIN, wait_until
from tests.support.staged_status import KEY, incident, linked, pipeline, replica, several_models, unreachable, worker
from xpuray.cli import main
from xpuray.cli.status.client import Client
from xpuray.cli.status.watch import Frame, next_frame

CONTROLS = "[red]\x1b]0;title\x07\x9b2J\r\u202e"
SPELT_OUT = r"[red]\x1b]0;title\x07\x9b2J\r\u202e"


@pytest.fixture
def client(staged_url, staged):
    return Client(staged_url, KEY)


def drawn(frame, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=200, force_terminal=False).print(frame)
    file.seek(0)
    return file.read()


def test_a_frame_has_the_plots_each_replica_and_the_newest_incident_first(client, staged):
    staged.replicas = [replica(loading={"phase": "weights", "done": 3, "total": 4}), unreachable(1)]
    staged.incidents = [incident(), incident(kind="exit")]
    frame = next_frame(next_frame(Frame(client.url), client), client)
    frame.status["incidents"][1]["replica"] = 1  # a lone server calls every incident its own
    text = " ".join(drawn(frame).split())
    assert "To first token 250 ms" in text and "Between tokens 20.0 ms" in text
    assert "replica 0: ready, 0 restarts, 3 running, 2 waiting, cache 25% of 16,000 tokens" in text
    assert "weights, 75%" in text and "1 4101 bench-1 xpu:1 Arc Pro B60 triton, reference xccl" in text
    assert "replica 1: unreachable" in text
    assert text.index("replica 1 Incident: exit") < text.index("replica 0 Incident: hang")


def test_several_models_are_told_apart_and_only_an_unloaded_one_is_excused(client, staged, staged_url):
    staged.models = several_models()
    text = " ".join(drawn(next_frame(Frame(client.url), client)).split())
    assert "embedder: ready, 0 restarts, 3 running, 2 waiting, gives 384 numbers for an input of up to 512" in text
    assert "resting: unloaded" in text and "chat: ready" in text and "embedder Incident: hang" in text
    words = ["status", "--url", staged_url, "--api-key", KEY]
    assert main(words) == 0
    staged.models[1]["replicas"][0]["state"] = "failed"
    assert main(words) == 1


def test_a_frame_has_the_link_its_estimated_share_and_the_overlap(client, staged):
    staged.replicas = [linked(min_tokens=1024), linked(off_reason="it is switched off")]
    text = drawn(next_frame(Frame(client.url), client))
    assert "Link: 42 µs, 10.30 GB/s, collectives take an estimated 29% of decode" in text
    assert "Overlap: from 1,024 tokens" in text and "Overlap: off, because it is switched off" in text
    assert "Hand-off between stages: 1,200 µs, 2.00 GB/s" in text


def test_the_last_status_stays_through_an_outage_and_the_watch_goes_on(client, staged):
    frame = next_frame(Frame(client.url), client)
    staged.is_down = True
    frame = next_frame(frame, client)
    assert "Trying again" in drawn(frame) and "bench-1" in drawn(frame)
    staged.is_down, staged.replicas = False, [replica(restarts=4)]
    text = drawn(next_frame(frame, client))
    assert "Trying again" not in text and "4 restarts" in text


def test_a_server_that_is_not_there_yet_is_waited_for_only_when_watching(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = Client(f"127.0.0.1:{closed.getsockname()[1]}", None)
        assert "refused. Trying again." in drawn(next_frame(Frame(client.url), client))
        assert main(["status", "--url", client.url]) == 1 and "--incident-log" in capsys.readouterr().err


def test_control_characters_are_spelt_out_in_both_forms(client, staged, capsys):
    ranks = [each | {"stack": CONTROLS} for each in incident()["ranks"]]
    staged.incidents = [incident(evidence=CONTROLS, kernel_log=[CONTROLS], ranks=ranks)]
    staged.replicas = [replica(cause=CONTROLS, fallbacks=[CONTROLS], workers=[worker(0, node=CONTROLS)])]
    staged.model = f"{CONTROLS}\né"
    frame = next_frame(Frame(client.url), client)
    assert main(["status", "--url", client.url, "--api-key", KEY]) == 0
    for text in (capsys.readouterr().out, drawn(frame), drawn(frame, "ascii")):
        assert text.replace("\n", "").isprintable() and text.count(SPELT_OUT) >= 6 and rf"{SPELT_OUT}\n" in text


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--watch"], "needs its API key"),
        (["--watch", "--api-key", "wrong"], "refused that API key"),
        (["--watch", "--json"], "does not go with --json"),
        (["--watch", "--interval", "0"], "Give from 0.1"),
        (["--watch", "--interval", "nan"], "Give from 0.1"),
        (["--interval", "2"], "Add --watch"),
        (["--watch", "--url", "127.0.0.1:port"], "not a server's address"),
        (["--watch", "--url", "file:///nowhere"], "not a server's address"),
    ],
)
def test_what_waiting_cannot_mend_is_refused_at_once(client, flags, complaint, capsys, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    assert main(["status", *([] if "--url" in flags else ["--url", client.url]), *flags]) == 1
    assert complaint in capsys.readouterr().err


def test_a_file_of_incidents_names_replicas_only_if_there_were_several(tmp_path, capsys):
    def headings(*incidents):
        (tmp_path / "log").write_text("".join(json.dumps(each) + "\n" for each in incidents))
        assert main(["status", "--incident-log", str(tmp_path / "log")]) == 0
        return [line.split()[1:3] for line in capsys.readouterr().out.splitlines() if "Incident:" in line]

    unnamed = {name: value for name, value in incident().items() if name != "replica"}
    assert headings(unnamed, incident()) == [["Incident:", "hang,"]] * 2
    assert headings(unnamed, incident(), incident(replica=2))[1:] == [["replica", "0"], ["replica", "2"]]


def test_a_file_of_incidents_cannot_be_watched(capsys):
    assert main(["status", "--watch", "--incident-log"]) == 1
    assert "does not go with --incident-log" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("open_pair", "ending"), [(pty.openpty, signal.SIGINT), (pty.openpty, signal.SIGTERM), (os.pipe, signal.SIGINT)]
)
def test_the_command_follows_the_server_and_gives_a_terminal_back(client, staged, open_pair, ending):
    reader, writer = open_pair()
    output = bytearray()

    def shows(part):
        while select.select([reader], [], [], 0)[0]:
            output.extend(os.read(reader, 65536))
        return part in output

    command = [BIN / "xpuray", "status", "--watch", "--interval", "0.1", "--url", client.url]
    process = subprocess.Popen(command, stdout=writer, env={"VLLM_API_KEY": KEY, "TERM": "xterm"})
    try:
        wait_until(lambda: shows(b"250 ms"), 60, output.decode)
        staged.replicas = [replica(state="recovering")]
        wait_until(lambda: shows(b"recovering"), 60, output.decode)
        process.send_signal(ending)
        wait_until(lambda: shows(b"") and process.poll() is not None, 60, output.decode)
        assert process.returncode == 128 + ending
        assert shows(b"\x1b[?1049l") == shows(b"\x1b[?25h") == shows(b"\x1b") == (open_pair is pty.openpty)
    finally:
        process.kill()
        process.wait(60)
        os.close(reader)
        os.close(writer)


def test_a_long_prompt_shows_its_progress_beside_hits_memory_and_errors(client, staged):
    workers = [worker(0, memory={"used_bytes": 43 << 29, "total_bytes": 24 << 30})]
    staged.replicas = [replica(workers=workers, prefills=[{"done": 20_000, "total": 80_000}], prefix_hit_rate=0.93)]
    frame = next_frame(Frame(client.url), client)
    error = {"time": "T", "id": "a", "method": "POST", "route": "/tokenize", "status": 429, "duration_s": 1}
    frame.status["replicas"][0] |= {"errors": [error], "uptime_s": 3725}
    for part in ("20,000 of 80,000 tokens, 25%", "hits 93%, up 1:02:05", "21.5 of 24.0 GiB", "POST /tokenize 429"):
        assert part in drawn(frame)


def test_each_rank_of_a_pipeline_shows_its_stage_and_layers(client, staged):
    staged.replicas = [pipeline()]
    text = " ".join(drawn(next_frame(Frame(client.url), client)).split())
    assert "rank stage pid" in text and "1 1: layer 35 4101 bench-1 xpu:3" in text and "2 0: layers 0-34 4102" in text
