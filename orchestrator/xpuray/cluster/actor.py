"""The Ray actor that one rank runs in."""

import contextlib
import importlib
import os
import shlex
from typing import Any, cast

import psutil
import ray

from xpuray.cluster.environment import RankEnvironment
from xpuray.cluster.placement import Placement
from xpuray.cluster.process import ProcessId
from xpuray.cluster.scratch import ensure_temporary_folder
from xpuray.escaping import harmless
from xpuray.hardware.cards import MASK_VARIABLES
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Wiring


class Rank:
    """Its methods are synchronous, so Ray calls them on the main thread, where signals are handled."""

    def __init__(self, title: str) -> None:
        self._title = title

    def __repr__(self) -> str:
        """Ray puts this before each line that the process writes."""
        return self._title

    @ray.method
    def identify(self) -> ProcessId:
        return ProcessId.of(psutil.Process())

    @ray.method
    def prepare(self, environment: RankEnvironment) -> None:
        """Does the imports, and opens no device."""
        _prepare(environment)

    @ray.method
    def run(self, environment: RankEnvironment, config: EngineConfig, wiring: Wiring) -> None:
        _prepare(environment)
        from xpuray_worker.engine.rank import run_rank

        run_rank(config, wiring)


RankActor = type[Rank]  # its handle, as Ray types it: each `ray.method` has a `remote`


def create_actor(placement: Placement, rank: int, *, is_disk_full: bool) -> RankActor:
    """A runtime environment of its own makes Ray start a new process, in place of reusing an idle one."""
    environment = placement.environments[rank]
    removals = [word for name in environment.removed for word in ("-u", name)]  # `env_vars` can only set
    python = shlex.join(["env", *removals, placement.ranks[rank].host.python])
    variables = environment.variables
    if is_disk_full:  # Ray ends a process whose logs it cannot write. A rank's errors and stacks come another way.
        variables = variables | {"RAY_LOG_TO_STDERR": "1"}
        python += " >/dev/null 2>&1"  # Ray hands this to a shell
    options = {
        "num_cpus": 0,
        "scheduling_strategy": placement.strategy(rank),
        "runtime_env": {"env_vars": variables, "py_executable": python},
    }
    title = f"{harmless(placement.sharing.model)}: Rank" if placement.sharing else "Rank"
    return cast(RankActor, ray.remote(Rank).options(**options).remote(title))


def kill_actor(actor: RankActor) -> None:
    ray.kill(cast(Any, actor))


def _prepare(environment: RankEnvironment) -> None:
    born_with = psutil.Process().environ()  # from /proc, which later changes to os.environ do not reach
    expected = {name: value for name, value in environment.variables.items() if name in MASK_VARIABLES.values()}
    expected["RANK"] = environment.variables["RANK"]
    for name, value in (expected | dict.fromkeys(environment.removed)).items():
        if born_with.get(name) != value:
            raise RuntimeError(f"Ray started this rank with {name}={born_with.get(name)!r}, in place of {value!r}.")
    ensure_temporary_folder()
    if environment.cpus:
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, environment.cpus)
    importlib.import_module("xpuray_worker.engine.rank")  # loads torch, and with it the device's driver
