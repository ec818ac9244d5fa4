"""Asks the nodes of a Ray cluster what they have, and runs small jobs on them."""

import asyncio
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from xpuray.cluster.cards import MASK_VARIABLES, DeviceChoice, find_cards
from xpuray.cluster.layout import NUMBERING_VARIABLES, Host
from xpuray.cluster.sysfs import read_gpus
from xpuray.doctor import fatal_findings
from xpuray_worker.config import ConfigError

Result = TypeVar("Result")

TASK_DEADLINE_S = 120.0


def own_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


async def run_on(node_id: str, function: Callable[..., Result], *arguments: Any) -> Result:
    strategy: Any = NodeAffinitySchedulingStrategy(node_id, soft=False)  # Ray's signature leaves this type out
    task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=strategy)(function).remote(*arguments)
    try:
        result: Result = await asyncio.wait_for(task, TASK_DEADLINE_S)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, ConfigError) else error from None
    except TimeoutError:
        raise TimeoutError(f"The Ray node {node_id[:8]} gave no answer in {TASK_DEADLINE_S:.0f} s.") from None
    return result


async def survey_hosts(choice: DeviceChoice) -> list[Host]:
    """The living nodes, this one first."""
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != own_node_id())
    free = available_resources_per_node()
    return await asyncio.gather(*(_survey(node, free.get(node["NodeID"], {}), choice) for node in nodes))


async def _survey(node: dict[str, Any], free: dict[str, float], choice: DeviceChoice) -> Host:
    if choice == "cpu" and node["NodeID"] == own_node_id():
        host = _look_around(choice)
    else:  # in a task even here, since Ray's slots follow the node's mask, which need not be ours
        host = await run_on(node["NodeID"], _look_around, choice)
    return replace(
        host,
        node_id=node["NodeID"],
        address=node["NodeManagerAddress"],
        cpu_quota=int(node["Resources"].get("CPU", 0)),
        num_slots=int(node["Resources"].get("GPU", 0)),
        num_free_slots=int(free.get("GPU", 0)),
    )


def _look_around(choice: DeviceChoice) -> Host:
    """Leaves blank what only Ray knows."""
    cards = tuple(card for kind in MASK_VARIABLES if choice in ("auto", kind) for card in find_cards(kind))
    host = Host("", "", sys.executable, _physical_cores(), 0, cards)
    if not host.cards_of("xpu"):
        return host
    numbering = tuple((name, os.environ[name]) for name in NUMBERING_VARIABLES if name in os.environ)
    return replace(host, gpus=tuple(read_gpus(os.environ)), numbering=numbering, faults=tuple(fatal_findings()))


def _physical_cores() -> tuple[tuple[int, ...], ...]:
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return tuple(tuple(core) for core in cores.values())
