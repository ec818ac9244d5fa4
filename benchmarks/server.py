"""Runs `xpuray serve` for as long as a benchmark needs it."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import httpx

HOST = "127.0.0.1"
START_DEADLINE_S = 900
STOP_DEADLINE_S = 120


@contextmanager
def serving(
    arguments: Sequence[object], port: int, environ: Mapping[str, str] = os.environ
) -> Iterator[tuple[str, int]]:
    """Gives the server's URL and pid once it is healthy. It takes no API key, and its output goes to stderr.

    Speculation is off, as the benchmarks' prompts are random or repeat themselves.
    """
    _require_free(port)
    url = f"http://{HOST}:{port}"
    command = [sys.executable, "-m", "xpuray", "serve", *map(str, arguments), "--port", str(port)]
    command += ["--speculative-config.method", "none"]
    keyless = {name: value for name, value in environ.items() if name != "VLLM_API_KEY"}
    process = subprocess.Popen(command, stdout=sys.stderr, env=keyless)
    try:
        deadline = time.monotonic() + START_DEADLINE_S
        while not _is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit("The server did not start. Its output is above.")
            time.sleep(0.2)
        yield url, process.pid
    finally:
        process.terminate()
        process.wait(STOP_DEADLINE_S)


def _require_free(port: int) -> None:
    """Another server there would pass the health check, and take the benchmark's load."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise SystemExit(f"Port {port} cannot be used ({os.strerror(error.errno)}). Give another --port.") from None


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
