"""Runs every backend and collective on this host's devices, in processes born as ranks are. It needs no Ray."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from xpuray.cluster.cards import count_cards_needed, find_cards, require_cards, resolve_device
from xpuray.cluster.environment import RankEnvironment, rank_environment
from xpuray.cluster.layout import Host, Seat
from xpuray.settings import Settings
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol import Wiring

KERNELS_DEADLINE_S = 1800.0
COLLECTIVE_DEADLINE_S = 120.0
_EXIT_DEADLINE_S = 10.0
_POLL_S = 0.1


@dataclass(frozen=True)
class Run:
    answers: list[Any]  # rank 0's
    problem: str | None


class Selftest:
    """Each result is a row: `part`, `name`, `device`, `state` (passed, failed or absent), and its figures."""

    def __init__(self, settings: Settings) -> None:
        kind, size, sharing = resolve_device(settings.device), settings.tensor_parallel_size, settings.ranks_per_device
        cards = find_cards(kind)
        require_cards(kind, count_cards_needed(size, sharing), len(cards), os.environ)
        cpus = sorted(os.sched_getaffinity(0))
        host = Host("", "127.0.0.1", sys.executable, tuple((cpu,) for cpu in cpus), len(cpus), tuple(cards))
        self._seats = [Seat(host, cards[rank // sharing] if cards else None) for rank in range(size)]
        self._config = settings.engine_config(kind)
        self._libraries: dict[str, str | None] = {}
        self.devices: dict[str, Any] = {}

    def rows(self) -> Iterator[dict[str, Any]]:
        for seat in dict.fromkeys(self._seats):
            yield from self._kernels(seat)
        if len(self._seats) > 1:
            for name, absence in self._libraries.items():
                yield from self._collective(name, absence)

    def _kernels(self, seat: Seat) -> Iterator[dict[str, Any]]:
        device = str(seat.card or "cpu")
        run = _run(self._config, [rank_environment([seat], 0, os.environ)], KERNELS_DEADLINE_S)
        if run.answers:
            self._libraries = run.answers[0].pop("libraries")
            self.devices[device] = run.answers[0]
        for answer in run.answers[1:]:
            name, findings = answer["backend"], answer.get("findings")
            if findings is None:
                yield _row("kernels", name, device, answer["absent"], absent=True)
            elif findings["problem"]:
                yield _row("kernels", name, device, findings["problem"])
            for operation, outcome in findings["outcomes"].items() if findings else ():
                figures = {"error": outcome["error"], "times_us": outcome["times_us"]}
                yield _row(operation, name, device, outcome["problem"]) | figures
                if outcome["graph_problem"]:
                    yield _row("graphs", name, device, f"{operation}: {outcome['graph_problem']}")
        if run.problem:
            yield _row("device", "", device, run.problem)

    def _collective(self, name: str, absence: str | None) -> Iterator[dict[str, Any]]:
        seats = self._seats
        if absence:
            yield _row("all-reduce", name, "", absence, absent=True)
            return
        config = msgspec.structs.replace(self._config, collective=name)
        for visibility in ("isolated",) if name == "gloo" or not seats[0].card else ("isolated", "group"):
            environments = [
                rank_environment(seats, rank, os.environ, sees_group=visibility == "group")
                for rank in range(len(seats))
            ]
            run = _run(config, environments, COLLECTIVE_DEADLINE_S)
            where = f"{len(seats)} ranks" + (f", {visibility}" if seats[0].card else "")
            yield _row("all-reduce", name, where, run.problem) | {"times_us": run.answers[0] if run.answers else {}}


def _row(part: str, name: str, device: str, problem: str | None, *, absent: bool = False) -> dict[str, Any]:
    state = "absent" if absent else "failed" if problem else "passed"
    return {"part": part, "name": name, "device": device, "state": state, "problem": problem, "times_us": {}}


def _run(config: EngineConfig, environments: Sequence[RankEnvironment], deadline_s: float) -> Run:
    with tempfile.TemporaryDirectory(prefix="xpuray-") as folder, contextlib.ExitStack() as stack:
        processes = []
        for rank, environment in enumerate(environments):
            place = {"rank": rank, "world_size": len(environments), "device_index": environment.device_index}
            wiring = Wiring(front_address="", secret=b"", folder=folder, host=None, progress_folder=None, **place)
            inherited = {name: value for name, value in os.environ.items() if name not in environment.removed}
            process = subprocess.Popen(
                [sys.executable, "-m", "xpuray_worker.selftest", msgspec.json.encode((config, wiring)).decode()],
                env=inherited | environment.variables,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(Path(folder, f"answers-{rank}").open("w")),
                stderr=stack.enter_context(Path(folder, f"log-{rank}").open("w")),
            )
            stack.callback(_end, process)
            processes.append(process)
        problem = _wait(processes, Path(folder), deadline_s)
        return Run([json.loads(line) for line in Path(folder, "answers-0").read_text().splitlines()], problem)


def _wait(processes: list[subprocess.Popen[bytes]], folder: Path, deadline_s: float) -> str | None:
    end = time.monotonic() + deadline_s
    while time.monotonic() < end:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                last_words = (folder / f"log-{rank}").read_text(errors="replace").strip().splitlines()[-1:]
                how = signal.strsignal(-status) if status < 0 else f"status {status}"
                return ": ".join([f"rank {rank} ended with {how}", *last_words])
        if None not in statuses:
            return None
        time.sleep(_POLL_S)
    return f"it hung for {deadline_s:.0f} s"


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_DEADLINE_S)
