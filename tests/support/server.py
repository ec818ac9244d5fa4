"""Runs commands that start Ray, kept apart from the outside world and from any other Ray on this machine."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
from huggingface_hub import constants

from tests.support.scrape import Scrape
from xpuray.cluster.runtime import PROXY_HOOK, PROXY_HOOK_VARIABLE

BIN = Path(sys.executable).parent
CHECKOUT = Path(__file__).parents[2]
START_DEADLINE_S = 400
EXIT_DEADLINE_S = 120

_DROPPED = ("RAY_", "ZE_", "CUDA_VISIBLE_DEVICES", "ONEAPI_", "OMP_", "PYTHONDONTWRITEBYTECODE", "PYTEST_", "XDG_STATE")
_given_ports = set()

# Making a client loads certificates, which is too slow for polling. Each request still has a connection of its own.
HTTP = httpx.Client(trust_env=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


def free_port():
    """From below the ports that the kernel and above those that Ray hands out, in this test process's own share."""
    share = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 8
    for _ in range(100):
        port = 20_000 + 1500 * share + secrets.randbelow(1500)
        if port not in _given_ports:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _given_ports.add(port)
                return port
    raise AssertionError("no port is free")


def wait_until(condition, deadline_s, explain):
    deadline = time.monotonic() + deadline_s
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Sandbox:
    """An environment with a HOME and a Ray folder of its own, and a mark by which its processes are known."""

    def __init__(self, **variables):
        self.folder = Path(tempfile.mkdtemp(prefix="xr"))  # short, since Ray's Unix sockets go below it
        self.home = self.folder / "home"
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata addresses
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)} | {
            "HOME": str(self.home),
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",  # or the tests that run beside a server would starve its ranks
            "OMP_WAIT_POLICY": "PASSIVE",  # or a rank's threads would spin while those tests have the other core
            "XPURAY_TEST_SANDBOX": str(self.folder),
            **variables,
        }
        self._children = []
        self._known = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for child in self._children:
            child.wait(EXIT_DEADLINE_S)
        shutil.rmtree(self.folder, ignore_errors=True)

    def processes(self):
        """The living processes that were started from here, whoever their parent is now."""
        # Ray's agents write their titles over their environment, so they are known by descent, and remembered.
        for process in sorted(psutil.process_iter(["environ", "ppid"]), key=lambda process: process.pid):
            is_marked = (process.info["environ"] or {}).get("XPURAY_TEST_SANDBOX") == str(self.folder)
            parent = self._known.get(process.info["ppid"])
            if is_marked or (parent and is_alive(parent)):
                self._known[process.pid] = process
        return list(filter(is_alive, self._known.values()))

    def launch(self, *command, port=None, cwd=None, **variables):
        log = self.folder / f"output-{len(self._children)}"
        with log.open("w") as output:
            process = subprocess.Popen(
                [str(word) for word in command],
                env=self.environ | variables,
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._children.append(process)
        return Command(process, log, port)

    def serve(self, model, *flags, program=BIN / "xpuray", port=None, **options):
        port = port or free_port()
        return self.launch(program, "serve", model, "--device", "cpu", "--port", port, *flags, port=port, **options)

    def start_cluster(self, *flags):
        """A `ray start` head, which later commands in this sandbox find by themselves."""
        self.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        head = self.launch(
            *(BIN / "ray", "start", "--head", "--block", "--include-dashboard=false", "--disable-usage-stats"),
            *(f"--port={free_port()}", f"--ray-client-server-port={free_port()}", "--dashboard-agent-listen-port=0"),
            *("--min-worker-port=0", "--max-worker-port=0"),  # two clusters at once would race for the usual range
            *("--object-store-memory=200000000", *flags),
            RAY_enable_worker_prestart="0",
            RAY_prestart_worker_first_driver="0",
            **{PROXY_HOOK_VARIABLE: PROXY_HOOK},
        )
        head.wait_for((self.folder / "ray/ray_current_cluster").exists)
        return head


class Command:
    def __init__(self, process, log, port):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.health_codes = []
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, START_DEADLINE_S, lambda: self.output)
        assert self.process.poll() is None, self.output

    def wait_healthy(self):
        def is_healthy():
            with contextlib.suppress(httpx.TransportError):
                self.health_codes.append(self.get("/health").status_code)
            return 200 in self.health_codes

        self.wait_for(is_healthy)
        return self

    def wait_exit(self, deadline_s=EXIT_DEADLINE_S):
        wait_until(lambda: self.process.poll() is not None, deadline_s, lambda: self.output)
        return self.process.returncode

    def get(self, path):
        return HTTP.get(self.url + path, timeout=60)

    def post(self, path, body, **options):
        return HTTP.post(self.url + path, json=body, timeout=120, **options)

    def replica(self):
        return self.get("/status").json()["replicas"][0]

    def scrape(self):
        return Scrape(self.get("/metrics").raise_for_status().text)

    def complete(self, prompt, **fields):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, **fields}
        return self.post("/v1/completions", body).raise_for_status().json()
