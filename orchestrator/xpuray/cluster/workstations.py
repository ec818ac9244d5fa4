"""The provider that cluster.yaml names: Ray's own for fixed hosts, with what a shipped file cannot know filled in.

That is who logs in, and where xpuray is installed. `ray down` runs a bare `ray stop`, so with Ray's provider the
environment would have to be put on the PATH of the user's every shell.
The head also waits here for the workers, since `ray up` would report success before it has tried any.
"""

import getpass
import ipaddress
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from ray.autoscaler import tags
from ray.autoscaler._private.command_runner import SSHCommandRunner
from ray.autoscaler._private.local.config import LOCAL_CLUSTER_NODE_TYPE
from ray.autoscaler._private.local.node_provider import LocalNodeProvider

from xpuray.cluster.node_reaper import LOOPBACK_ADDRESS
from xpuray_worker.config import ConfigError

INSTALL_FOLDER = "~/.xpuray"
# Not the whole checkout: Ray reads every byte below a mount, whatever it is told to exclude, and .venv is gigabytes.
SOURCES = ("orchestrator", "workers", "kernels", "scripts", "pyproject.toml", "README.md", "LICENSE")
PROVIDER_KEYS = ("type", "module", "head_ip", "worker_ips", "environment", "python")

_DEFAULTS: dict[str, Any] = {
    "cluster_synced_files": [],
    "file_mounts": {},
    "idle_timeout_minutes": 5,
    "initialization_commands": [],
    "rsync_exclude": ["__pycache__"],
}
REACH_DEADLINE_S = 90.0
SET_UP_DEADLINE_S = 3600.0  # torch is gigabytes
POLL_S = 0.25
NUM_LINES_SHOWN = 100  # the doctor's whole report, and Ray's traceback after it

_UNTRIED = tags.STATUS_UNINITIALIZED


class Workstations(LocalNodeProvider):
    @staticmethod
    def fillout_available_node_types_resources(cluster_config: dict[str, Any]) -> dict[str, Any]:
        """Ray calls this before it checks the file against its schema, and ignores any error."""
        workers = cluster_config["provider"].get("worker_ips")
        count = min(len(workers) if isinstance(workers, list) else 0, cluster_config["max_workers"])
        node_type: dict[str, Any] = {"node_config": {}, "resources": {}, "min_workers": count, "max_workers": count}
        return (
            _DEFAULTS
            | cluster_config
            | {"available_node_types": {LOCAL_CLUSTER_NODE_TYPE: node_type}, "head_node_type": LOCAL_CLUSTER_NODE_TYPE}
        )

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        provider = cluster_config["provider"]
        if problem := provider_problem(provider, cluster_config["max_workers"]) or _key_problem(cluster_config["auth"]):
            raise click.ClickException(problem)
        if existing_environment(provider):
            return cluster_config
        if missing := [name for name in SOURCES if not Path(name).exists()]:
            raise click.ClickException(
                f"There is no {missing[0]} here to copy to the hosts. Run this from xpuray's checkout, "
                "or name an `environment` that they have already."
            )
        install = f"{INSTALL_FOLDER}/scripts/set-up-host {shlex.quote(provider.get('python', 'python3'))}"
        return cluster_config | {
            "file_mounts": {f"{INSTALL_FOLDER}/{name}": name for name in SOURCES} | cluster_config["file_mounts"],
            "head_setup_commands": [install, *cluster_config["head_setup_commands"]],
            "worker_setup_commands": [install, *cluster_config["worker_setup_commands"]],
        }

    def get_command_runner(
        self,
        log_prefix: str,
        node_id: str,
        auth_config: dict[str, Any],
        cluster_name: str,
        process_runner: Any,
        use_internal_ip: bool,
        docker_config: dict[str, Any] | None = None,
    ) -> SSHCommandRunner:
        # Not in `bootstrap_config`, whose result Ray keeps in /tmp for every user and checkout with the same file.
        auth = {"ssh_user": getpass.getuser(), **auth_config}
        arguments = (log_prefix, node_id, self, auth, cluster_name, process_runner, use_internal_ip)
        return _Runner(*arguments)  # type: ignore[no-untyped-call]


class _Runner(SSHCommandRunner):
    def run(self, cmd: str | None = None, *arguments: Any, **options: Any) -> str:
        environment = existing_environment(self.provider.provider_config) or f"{INSTALL_FOLDER}/.venv"
        return super().run(cmd and within(environment, cmd), *arguments, **options)


@dataclass(frozen=True)
class WorkerStatus:
    """The autoscaler's status of one worker, at the last look and now."""

    before: str
    now: str

    def problem(self, waited_s: float) -> str | None:
        # The autoscaler soon lists a worker that has failed as a new one, and never tries it again.
        is_listed_anew = self.now == _UNTRIED and self.before != _UNTRIED
        if self.now == tags.STATUS_UPDATE_FAILED or is_listed_anew:
            return "failed to set up. Mend what its output above says, or take it out of `worker_ips`"
        if self.now in (_UNTRIED, tags.STATUS_WAITING_FOR_SSH) and waited_s > REACH_DEADLINE_S:
            return (
                f"did not let the head in over SSH in {REACH_DEADLINE_S:.0f} s. "
                "Check its address, its sshd and its authorized_keys, or take it out of `worker_ips`"
            )
        if self.now != tags.STATUS_UP_TO_DATE and waited_s > SET_UP_DEADLINE_S:
            return f"is still {self.now} after {SET_UP_DEADLINE_S / 60:.0f} minutes. Check its way to the package index"
        return None


def forget_workers(config: Mapping[str, Any]) -> None:
    """Or the autoscaler would take those of an earlier `ray up` for running, and never set them up."""
    provider = _provider(config)
    for address in config["provider"]["worker_ips"]:
        provider.terminate_node(address)


def await_workers(config: Mapping[str, Any], output: Path) -> None:
    """`output` is the file to which the autoscaler sends what the workers' commands print."""
    provider = _provider(config)
    statuses = dict.fromkeys(config["provider"]["worker_ips"], _UNTRIED)
    start = time.monotonic()
    while set(statuses.values()) - {tags.STATUS_UP_TO_DATE}:
        time.sleep(POLL_S)
        for address, before in statuses.items():
            is_listed = provider.is_running(address)
            now = statuses[address] = provider.node_tags(address)[tags.TAG_RAY_NODE_STATUS] if is_listed else _UNTRIED
            if problem := WorkerStatus(before, now).problem(time.monotonic() - start):
                print(*output.read_text(errors="replace").splitlines()[-NUM_LINES_SHOWN:], sep="\n", flush=True)
                raise ConfigError(f"The worker {address} {problem}. The cluster has been stopped.")
            if now != before:
                print(f"Worker {address}: {'joined' if now == tags.STATUS_UP_TO_DATE else now}", flush=True)


def _provider(config: Mapping[str, Any]) -> Any:
    return Workstations(config["provider"], config["cluster_name"])  # type: ignore[no-untyped-call]


def existing_environment(provider: Mapping[str, Any]) -> str | None:
    """None if set-up is to make one on each host."""
    named: str | None = provider.get("environment")
    is_this_host = provider["head_ip"] == LOOPBACK_ADDRESS and "python" not in provider
    return named or (sys.prefix if is_this_host else None)


def within(environment: str, command: str) -> str:
    folder = f'"$HOME"/{shlex.quote(environment[2:])}' if environment.startswith("~/") else shlex.quote(environment)
    return f'export PATH={folder}/bin:"$PATH"; {command}'


def provider_problem(provider: Mapping[str, Any], max_workers: int) -> str | None:
    if unknown := sorted(set(provider) - set(PROVIDER_KEYS)):
        return f"`provider` has no key {unknown[0]}. Its keys are {', '.join(PROVIDER_KEYS)}."
    head, workers = provider.get("head_ip"), provider.get("worker_ips")
    if not isinstance(workers, list):
        return "`worker_ips` must be a list, as in [192.168.1.11, 192.168.1.12], or [] for one workstation."
    hosts = [head, *workers]
    for host in hosts:
        try:
            address = ipaddress.IPv4Address(str(host))
        except ValueError:
            return f"{host} is not an IPv4 address. Give `head_ip` and `worker_ips` as in 192.168.1.10."
        if address.is_unspecified or (address.is_loopback and hosts != [LOOPBACK_ADDRESS]):
            return (
                f"Other hosts cannot reach {host}. Give each host's address on the network that joins them, "
                f"or {LOOPBACK_ADDRESS} alone for one workstation."
            )
        if hosts.count(host) > 1:
            return f"{host} is named twice. Name each host once: the head's cards are used too."
    if len(workers) > max_workers:
        return f"`worker_ips` names {len(workers)} hosts, and `max_workers` is {max_workers}. Raise it."
    if "environment" in provider and "python" in provider:
        return "`python` is for making an environment, and `environment` names one that exists. Remove one of them."
    if not str(provider.get("environment", "/")).startswith(("/", "~/")):
        return "`environment` must be a path that starts with / or ~/."
    if not isinstance(provider.get("python", ""), str):
        return "`python` must name an interpreter, as in python3.12."
    return None


def _key_problem(auth: Mapping[str, Any]) -> str | None:
    key = auth.get("ssh_private_key")
    if key is None or Path(key).expanduser().is_file():
        return None
    return (
        f"There is no SSH key at {key}. Make one with `ssh-keygen -t ed25519 -N '' -f {key}`, "
        f"and let it in to each host with `ssh-copy-id -i {key} HOST`."
    )
