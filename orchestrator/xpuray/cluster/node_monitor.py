"""Looks at the ranks of one host from outside their processes.

It keeps nothing but their cache in host memory, so a new one can take over.
"""

import asyncio
import contextlib
import functools
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from xpuray.cluster import scratch
from xpuray.cluster.process import STOPPED, ProcessId, end_process
from xpuray.hardware.doctor import findings_after_crash
from xpuray.hardware.host import Host
from xpuray.supervision.observations import Diagnostics, ProcessState, RankStatus
from xpuray_worker.config import DeviceKind
from xpuray_worker.protocol.progress import STACK_SIGNAL, read_progress, stack_path

ANSWER_DEADLINE_S = 5.0
STACK_WAIT_S = 0.15
RAY_KILL_WAIT_S = 2.0  # Ray takes a death that it did not cause for a crash, and says so at length

# Limits on what is taken from the kernel's log.
RECENT_S = 120.0
MAX_LINES = 20
MAX_RECORDS = 200_000

P = ParamSpec("P")
T = TypeVar("T")
Processes = Mapping[int, ProcessId | None]  # by rank; None until it is known

_RECORD = re.compile(r"\d+,\d+,(?P<microseconds>\d+),[^;]*;(?P<text>.*)")
_RESET = re.compile(r"\b(xe|i915)\b.*(reset|\bhang\b|wedged|timed ?out)", re.IGNORECASE)

logger = logging.getLogger(__name__)


class NodeMonitor:
    """An actor on each host but the replica's, which calls the functions below directly."""

    def call(self, function: Callable[[], T]) -> T:
        return function()


class NodeMonitorClient:
    def __init__(self, host: Host, *, is_local: bool) -> None:
        self._actor: Any = None
        if not is_local:
            strategy = NodeAffinitySchedulingStrategy(host.node_id, soft=False)
            options = {"num_cpus": 0, "max_restarts": -1, "max_concurrency": 4, "scheduling_strategy": strategy}
            self._actor = ray.remote(NodeMonitor).options(**options).remote()
        self._overdue: dict[object, asyncio.Future[Any]] = {}

    async def answers(self) -> bool:
        return bool(await self.ask(ANSWER_DEADLINE_S, _ping))

    async def ask(self, deadline_s: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """What the function returns on that host, or None if the host gives no answer in time."""
        is_poll = function in (read_ranks, _ping)
        if self._actor is None and is_poll:
            return function(*args, **kwargs)
        if function in self._overdue and not self._overdue[function].done():
            return None  # or they would pile up behind a cut link
        answer = asyncio.ensure_future(self._call(functools.partial(function, *args, **kwargs)))
        await asyncio.wait([answer], timeout=deadline_s)
        if answer.done():
            return answer.result()
        if is_poll:
            self._overdue[function] = answer
        return None

    def close(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)

    async def _call(self, function: Callable[[], T]) -> T | None:
        if self._actor is None:
            return await asyncio.to_thread(function)
        try:
            answer: T = await self._actor.call.remote(function)
        except ray.exceptions.RayError:
            return None
        return answer


def read_ranks(folder: str, processes: Processes) -> dict[int, RankStatus]:
    return {rank: RankStatus(_state(process), read_progress(folder, rank)) for rank, process in processes.items()}


def collect_diagnostics(folder: str, processes: Processes) -> dict[int, Diagnostics]:
    paths = {rank: stack_path(folder, rank) for rank in processes}
    for rank, process in processes.items():
        if process and paths[rank].exists() and _state(process) == "running":
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, STACK_SIGNAL)
    time.sleep(STACK_WAIT_S)
    # Nothing from before this group, or the reset that ended the last would be held against one of its cards.
    since_s = max(scratch.born_s(folder), time.monotonic() - RECENT_S)
    kernel_log = find_trouble(_records(), since_s, [process.pid for process in processes.values() if process])
    return {
        rank: Diagnostics(path.read_text(errors="replace") if path.exists() else "", kernel_log)
        for rank, path in paths.items()
    }


def ask_doctor(device: DeviceKind) -> list[str] | None:
    try:
        return findings_after_crash(device)
    except Exception:  # a recovery must not depend on the doctor
        logger.exception("The doctor failed.")
        return None


def end_ranks(folder: str, processes: Processes, deadline_s: float) -> list[int]:
    """Returns those that are still there after the deadline. If there are none, their folder goes too."""
    known = {rank: process for rank, process in processes.items() if process}
    patience_end = time.monotonic() + RAY_KILL_WAIT_S
    for process in known.values():
        end_process(process, patience_end - time.monotonic(), 0)
    end = time.monotonic() + deadline_s
    lingering = [rank for rank, process in known.items() if not end_process(process, 0, end - time.monotonic())]
    if not lingering:
        shutil.rmtree(folder, ignore_errors=True)
    return lingering


def _ping() -> bool:
    return True


def _state(identity: ProcessId | None) -> ProcessState:
    if identity is None:
        return "running"
    try:
        process = psutil.Process(identity.pid)
        status = process.status() if ProcessId.of(process) == identity else psutil.STATUS_DEAD
    except psutil.NoSuchProcess:
        return "gone"
    if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
        return "gone"
    return "stopped" if status in STOPPED else "running"


def find_trouble(records: Iterable[str], since_s: float, pids: Sequence[int]) -> tuple[str, ...]:
    """Resets of Intel cards and kills of ranks. `records` are as in /dev/kmsg, whose times count from boot."""
    kills = tuple(f"Killed process {pid} " for pid in pids)
    matches = filter(None, map(_RECORD.match, records))
    recent = [match["text"] for match in matches if int(match["microseconds"]) >= since_s * 1e6]
    return tuple([text for text in recent if _RESET.search(text) or any(kill in text for kill in kills)][-MAX_LINES:])


def _records() -> Iterator[str]:
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:  # most systems keep it from ordinary users
        return
    try:
        for _ in range(MAX_RECORDS):
            try:
                record = os.read(log, 8192)
            except BrokenPipeError:  # that record was overwritten meanwhile
                continue
            except OSError:
                return
            if not record:
                return
            yield record.decode(errors="replace")
    finally:
        os.close(log)
