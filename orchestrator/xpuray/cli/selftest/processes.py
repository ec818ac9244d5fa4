"""Runs every backend and collective on this host's devices, in processes started as ranks are. It needs no Ray."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from xpuray.cluster.environment import RankEnvironment, environments_for, rank_environment
from xpuray.config.settings import Settings
from xpuray.hardware.cards import count_cards_needed, find_cards, require_cards, resolve_device
from xpuray.hardware.host import Host
from xpuray.serve.preflight import check_model
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.config import EngineConfig
from xpuray_worker.engine.selftest.records import RECORDING, ModelPart, result
from xpuray_worker.loading.checkpoint import locate
from xpuray_worker.protocol.messages import Wiring

# The longest wait for the next result. One backend's results come together, and each operation may compile.
KERNELS_DEADLINE_S = 2400.0
COLLECTIVE_DEADLINE_S = 120.0
_EXIT_DEADLINE_S = 10.0
_POLL_S = 0.1


class _BrokeDownError(Exception):
    """A process crashed or hung."""


class Selftest:
    """Each result is a row: `part`, `form`, `name`, `device`, `state` (passed, failed or absent), and its figures."""

    def __init__(self, settings: Settings, *, has_model: bool) -> None:
        kind, size, sharing = resolve_device(settings.device), settings.tensor_parallel_size, settings.ranks_per_device
        cards = find_cards(kind)
        require_cards(kind, count_cards_needed(size, sharing), len(cards), os.environ)
        cpus = sorted(os.sched_getaffinity(0))
        host = Host("", "127.0.0.1", sys.executable, tuple((cpu,) for cpu in cpus), len(cpus), tuple(cards))
        self._placements = [RankPlacement(host, cards[rank // sharing] if cards else None) for rank in range(size)]
        self._config = settings.engine_config(kind)
        folder = _checked_folder(settings) if has_model else None
        self._parts = [ModelPart(str(folder), rank, size) if folder else None for rank in range(size)]
        self._libraries: dict[str, str | None] = {}
        self.devices: dict[str, Any] = {}

    def rows(self) -> Iterator[dict[str, Any]]:
        for placement in dict.fromkeys(self._placements):
            yield from ({"device": placement.device} | row for row in self._kernels(placement))
        if len(self._placements) == 1:
            yield {"device": ""} | result("all-reduce", "", "pass -tp 2 or more", is_absent=True)
        elif not self._libraries:
            yield {"device": ""} | result("all-reduce", "", "no device could be opened", is_absent=True)
        else:
            for name, absence in self._libraries.items():
                yield from self._collective(name, absence)

    def _kernels(self, placement: RankPlacement) -> Iterator[dict[str, Any]]:
        environment, part = rank_environment([placement], 0, os.environ), self._parts[self._placements.index(placement)]
        try:
            with contextlib.closing(_answers(self._config, [environment], [part], KERNELS_DEADLINE_S)) as answers:
                self.devices[placement.device] = facts = next(answers)
                self._libraries = facts.pop("libraries")
                yield from answers
        except _BrokeDownError as error:
            yield result("device", "", str(error))
            yield result("kernels", "", "those that come after the device's failure", is_absent=True)

    def _collective(self, name: str, absence: str | None) -> Iterator[dict[str, Any]]:
        placements = self._placements
        if absence:
            yield {"device": ""} | result("all-reduce", name, absence, is_absent=True)
            return
        config = self._config.replace(collective=name)
        for visibility in ("isolated",) if name == "gloo" or not placements[0].card else ("isolated", "group"):
            environments = environments_for(placements, os.environ, sees_group=visibility == "group")
            where = {"device": f"{len(placements)} ranks" + (f", {visibility}" if placements[0].card else "")}
            waiting = ["all-reduce", RECORDING, "closing"]
            try:
                for row in _answers(config, environments, self._parts, COLLECTIVE_DEADLINE_S):
                    waiting.remove(row["part"])
                    yield where | row
            except _BrokeDownError as error:
                yield where | result(waiting[0], name, str(error))
                if RECORDING in waiting[1:]:
                    yield where | result(RECORDING, name, "it failed without a graph", is_absent=True)


def _checked_folder(settings: Settings) -> Path:
    """Refuses a model that the server would refuse, before any process starts. It fetches no weights."""
    check_model(settings, fetch_weights=False, needs_tokenizer=False)
    return locate(settings.model, settings.revision, weights=False, download_dir=settings.download_dir)


def _answers(
    config: EngineConfig, environments: Sequence[RankEnvironment], parts: Sequence[ModelPart | None], deadline_s: float
) -> Generator[Any, None, None]:
    """Starts a process for each environment, and gives rank 0's answers as they come."""
    with tempfile.TemporaryDirectory(prefix="xpuray-") as folder, contextlib.ExitStack() as stack:
        processes = []
        for rank, (environment, part) in enumerate(zip(environments, parts, strict=True)):
            wiring = Wiring(
                rank=rank,
                world_size=len(environments),
                supervisor_address="",
                secret=b"",
                folder=folder,
                device_index=environment.device_index,
            )
            inherited = {name: value for name, value in os.environ.items() if name not in environment.removed}
            argument = msgspec.json.encode((config.model_dump(), wiring, part)).decode()
            process = subprocess.Popen(
                [sys.executable, "-m", "xpuray_worker.engine.selftest", argument],
                env=inherited | environment.variables,
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(Path(folder, f"answers-{rank}").open("w")),
                stderr=stack.enter_context(Path(folder, f"log-{rank}").open("w")),
            )
            stack.callback(_end, process)
            processes.append(process)
        yield from _follow(processes, Path(folder), deadline_s)


def _follow(processes: list[subprocess.Popen[bytes]], folder: Path, deadline_s: float) -> Iterator[Any]:
    end, heard = time.monotonic() + deadline_s, 0
    while time.monotonic() < end:
        statuses = [process.poll() for process in processes]
        for line in (folder / "answers-0").read_bytes().split(b"\n")[heard:-1]:
            yield json.loads(line)
            end, heard = time.monotonic() + deadline_s, heard + 1
        for rank, status in enumerate(statuses):
            if status:
                last_words = (folder / f"log-{rank}").read_text(errors="replace").strip().splitlines()[-1:]
                how = signal.strsignal(-status) if status < 0 else f"status {status}"
                raise _BrokeDownError(": ".join([f"rank {rank} ended with {how}", *last_words]))
        if None not in statuses:
            return
        time.sleep(_POLL_S)
    raise _BrokeDownError(f"it hung for {deadline_s:.0f} s")


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_DEADLINE_S)
