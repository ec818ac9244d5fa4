"""Joins the Ray cluster that is running, or starts a private one that contacts nothing outside this host."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from xpuray.cluster.reaper import reaped_processes
from xpuray.hardware.cards import DeviceChoice, find_cards, resolve_device
from xpuray_worker.config import ConfigError

REACH_DEADLINE_S = 3.0
OBJECT_STORE_BYTES = 256 << 20  # it carries large request bodies and nothing else
MAX_RAY_TMPDIR_BYTES = 39  # what Ray's own names leave of the 107 bytes of a Unix socket's path

PROXY_HOOK_VARIABLE, PROXY_HOOK = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", "xpuray.edge.middlewares"
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too; or Ray aims a socket at a public DNS server
_QUIET = {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
_TRIMMED = {
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve's controller warns of its own calls
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_LOG_MONITOR_MAX_OPEN_FILES": "8",  # it keeps the logs of dead ranks open until it meets this limit
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_DEPLOYMENT_ACTOR_HEALTH_CHECK_PERIOD_S": "3",  # of the coordinator
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    # On busy cores Serve would otherwise replace a proxy that is merely slow.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",  # a dead one is replaced at the third check
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}
_PRIORITY = {"RAY_worker_niceness": "0"}  # at Ray's 15, a build on the same host would starve the ranks and the API
NODE_DEFAULTS = _QUIET | _TRIMMED | _PRIORITY | {PROXY_HOOK_VARIABLE: PROXY_HOOK}


def find_cluster(environ: Mapping[str, str] = os.environ) -> str | None:
    """The address in RAY_ADDRESS, or else that of the last `ray start` on this host if it still answers."""
    named = environ.get("RAY_ADDRESS", "")
    if named == "local":
        return None
    address = named
    if named in ("", "auto"):
        record = Path(environ.get("RAY_TMPDIR") or environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster")
        with contextlib.suppress(OSError):
            address = record.read_text().strip()
    host, _, port = address.rpartition(":")
    if port.isdecimal() and "/" not in host:
        with contextlib.suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), REACH_DEADLINE_S):
            return address
    if named:
        raise ConfigError(
            f"No Ray cluster answers at RAY_ADDRESS={named}. Give the head's HOST:PORT, or `local` for a private one."
        )
    return None


@contextlib.contextmanager
def ray_runtime(device: DeviceChoice = "auto") -> Iterator[str | None]:
    """Yields the address of the cluster that it joined, or None for a private one, which ends with the block.

    Enter it before Ray is imported, which is when Ray reads some of its switches, and on a thread that outlasts
    the block: the kernel kills a private cluster when that thread ends.
    A connection that the caller has already made is used as it is.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"].get_runtime_context().gcs_address
    elif address := find_cluster():
        with _joined(address):
            yield address
    else:
        with _private(device):
            yield None


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    loopback = LOOPBACK if address.startswith(("127.", "[::ffff:127.")) else {}
    with _variables(defaults=_QUIET | loopback, forced=NO_REPORTS):
        import ray

        try:
            ray.init(address=address, logging_level=logging.WARNING)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise ConfigError(
                f"Could not join the Ray cluster at {address}: {error}\nSet RAY_ADDRESS=local for a private one."
            ) from None
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _private(device: DeviceChoice) -> Iterator[None]:
    kind = resolve_device(device)
    num_cards = len(find_cards(kind))
    # Given no token, Ray would write one to ~/.ray, where the user's own clusters would pick it up.
    token = {} if "RAY_AUTH_TOKEN_PATH" in os.environ else {"RAY_AUTH_TOKEN": _token()}
    # Ray takes any GPU for NVIDIA's, and refuses to count more of them than that mask allows.
    unmasked = {"CUDA_VISIBLE_DEVICES": None} if kind == "xpu" else {}
    with (
        _variables(defaults=NODE_DEFAULTS | token, forced={**NO_REPORTS, **LOOPBACK, **unmasked}),
        reaped_processes() as mark,
    ):
        _check_room_for_sockets(os.environ.get("RAY_TMPDIR", mark["TMPDIR"]))
        import ray

        from xpuray.cluster.ray_internals import init_private_cluster

        try:
            with _variables(defaults={}, forced=mark):  # only now, or the caller's own children would bear it
                init_private_cluster(
                    num_gpus=num_cards, object_store_memory=OBJECT_STORE_BYTES, logging_level=logging.WARNING
                )
            yield
        finally:
            with contextlib.suppress(OSError):  # it writes files, and the disk may be full
                ray.shutdown()


def _check_room_for_sockets(folder: str) -> None:
    if len(os.fsencode(folder)) > MAX_RAY_TMPDIR_BYTES:
        raise ConfigError(
            f"The path {folder} is too long to hold Ray's sockets. "
            f"Set RAY_TMPDIR to a folder of your own whose path has at most {MAX_RAY_TMPDIR_BYTES} bytes."
        )


@functools.cache
def _token() -> str:
    """One for the life of the process, because Ray remembers the first that it reads."""
    return secrets.token_hex(32)


@contextlib.contextmanager
def _variables(defaults: Mapping[str, str], forced: Mapping[str, str | None]) -> Iterator[None]:
    changes = {**{name: value for name, value in defaults.items() if name not in os.environ}, **forced}
    before = {name: os.environ.get(name) for name in changes}
    _assign(changes)
    try:
        yield
    finally:
        _assign(before)


def _assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
