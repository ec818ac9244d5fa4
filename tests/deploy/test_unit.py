"""The systemd unit. No test starts a service: the last one runs the unit's command itself, watched by Prometheus."""

import contextlib
import json
import math
import os
import shlex
import signal

import httpx
import pytest
import yaml

from tests.support.deploy_files import DEPLOY, dashboard_queries, filled_in, metric_remarks, program, run, unit
from tests.support.server import BIN, Sandbox, free_port, wait_until
from tests.support.tiny_models import make_checkpoint
from xpuray.cli import parse_arguments
from xpuray.config.flags import settings_from


def verify(folder, text):
    (folder / "xpuray.service").write_text(text.replace("/opt/xpuray/bin", str(BIN)))
    result = run("systemd-analyze", "verify", "--man=no", folder / "xpuray.service")
    # It also remarks on the machine's own units, and exits with 0 after a line that it ignores.
    return result.returncode, [line for line in result.stdout.splitlines() if "xpuray" in line]


def command(config):
    [line] = unit()["ExecStart"]
    return shlex.split(line.replace("/opt/xpuray/bin", str(BIN)).replace("/etc/xpuray/serve.yaml", str(config)))


def test_systemd_has_no_remark_on_the_unit_and_would_have_one_on_a_typo(tmp_path):
    text = (DEPLOY / "xpuray.service").read_text()
    assert verify(tmp_path, text) == (0, [])
    assert "KilMode" in "".join(verify(tmp_path, text.replace("KillMode", "KilMode"))[1])


def test_the_unit_takes_the_shipped_settings_and_leaves_requests_time_to_drain():
    settings = settings_from(parse_arguments(command(DEPLOY / "serve.yaml")[1:]))
    assert unit()["KillMode"] == ["mixed"] and int(unit()["TimeoutStopSec"][0]) >= settings.shutdown_timeout + 60
    [job] = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"{settings.host}:{settings.port}"]}]


def start_as_the_unit_does(sandbox):
    """With the unit's folders moved into the sandbox, and a tiny model."""
    make_checkpoint(sandbox.folder / "model")
    port, config = free_port(), sandbox.folder / "serve.yaml"
    ours = {"model": str(sandbox.folder / "model"), "skip-tokenizer-init": True, "device": "cpu", "port": port}
    ours["kv-offloading-size"] = 0.1  # which a card has by default
    config.write_text(yaml.safe_dump(yaml.safe_load((DEPLOY / "serve.yaml").read_text()) | ours))
    home = sandbox.folder / "var/lib/xpuray"
    home.mkdir(parents=True)
    (sandbox.home / "ray_bootstrap_config.yaml").rename(home / "ray_bootstrap_config.yaml")
    words = " ".join(unit()["Environment"]).replace("=/var/", f"={sandbox.folder}/var/").split()
    return sandbox.launch(*command(config), port=port, cwd=home, **dict(word.split("=") for word in words))


def start_prometheus(sandbox, server):
    """Returns a function that asks it a query."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    (sandbox.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address=127.0.0.1:{port}"
    prometheus = sandbox.launch(program("prometheus"), *flags, port=port)

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return prometheus.get("/-/ready").is_success

    prometheus.wait_for(is_ready)
    return lambda query: prometheus.get(f"/api/v1/query?{httpx.QueryParams(query=query)}").json()["data"]["result"]


@pytest.mark.slow
def test_the_units_command_fills_the_dashboard_raises_an_alert_at_a_fault_and_stops_cleanly():
    program("prometheus")
    with Sandbox() as sandbox:
        server = start_as_the_unit_does(sandbox).wait_healthy()
        ask = start_prometheus(sandbox, server)
        wait_until(lambda: ask("xpuray:replica_up == 1"), 60, lambda: ask("up"))
        server.complete([1, 2, 3], max_tokens=16, ignore_eos=True)
        assert ask('ALERTS{alertstate="firing"}') == []

        os.kill(server.replica()["workers"][0]["pid"], signal.SIGKILL)
        server.wait_for(lambda: server.replica()["restarts"] == 1 and server.get("/health").is_success)
        server.complete([1, 2, 3], max_tokens=16, ignore_eos=True)
        [alert] = wait_until(lambda: ask('ALERTS{alertstate="firing"}'), 60, lambda: ask("ALERTS"))
        assert {"alertname": "XpurayIncident", "kind": "exit", "engine": "0"}.items() <= alert["metric"].items()

        def empty_queries():
            """Some panels need drafts, and those of loads and swaps need models that take turns."""
            server.complete([1] * 64, max_tokens=16, logit_bias={1: 100})
            answers = {query: ask(filled_in(query)) for query, _ in dashboard_queries() if "xpuray:model_" not in query}
            return [query for query, rows in answers.items() if all(math.isnan(float(row["value"][1])) for row in rows)]

        wait_until(lambda: not empty_queries(), 30, empty_queries)
        assert metric_remarks(server.get("/metrics").text) == []

        server.process.terminate()
        assert server.wait_exit(int(unit()["TimeoutStopSec"][0])) == 0
        [line] = (sandbox.folder / "var/lib/xpuray/incidents.jsonl").read_text().splitlines()
        assert json.loads(line)["kind"] == "exit"
