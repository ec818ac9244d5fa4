"""The part of `xpuray selftest` that opens a device. It runs as a process, and prints one JSON value a line."""

import os
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from xpuray_kernels.autotune.trial.process import try_backend
from xpuray_kernels.autotune.trial.records import Shapes
from xpuray_kernels.backends.registry import BACKENDS, installed, obstacle
from xpuray_worker.config import CollectiveChoice, ConfigError, EngineConfig
from xpuray_worker.device import Device, open_device
from xpuray_worker.distributed.check import check_collective, check_recording
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.link import in_a_graph, measure_link
from xpuray_worker.distributed.rendezvous import join_store
from xpuray_worker.distributed.selection import LIBRARIES, choose_collective, open_collective
from xpuray_worker.engine.selftest.records import RECORDING, ModelPart, result
from xpuray_worker.engine.selftest.shapes import forms, left_out, shapes_to_try
from xpuray_worker.protocol.messages import Wiring
from xpuray_worker.protocol.progress import ProgressPage

_DECODE_ROWS, _DECODE_SUMS = 256, 129  # the largest decode step of a model with 64 layers


def survey(config: EngineConfig, device: Device, part: ModelPart | None) -> Iterator[Any]:
    """The device and which libraries could be tried on it, and then results as they come."""
    libraries: dict[str, str | None] = {}
    for name in (*LIBRARIES[device.kind], "gloo"):
        try:
            choose_collective(msgspec.convert(name, CollectiveChoice), device.kind, config.ranks_per_device)
            libraries[name] = None
        except ConfigError as error:
            libraries[name] = str(error)
    all_shapes = shapes_to_try(config, device, part)
    facts = {"name": device.name, "dtype": all_shapes[0].dtype, "graphs": device.has_graphs, "shapes": all_shapes}
    yield facts | {"libraries": libraries}

    for operation, form, reason in left_out(all_shapes, has_model=part is not None):
        yield result(operation, "", reason, form=form, is_absent=True)
    for name in BACKENDS:
        if name in installed(device.torch_device):
            yield from try_kernels(name, device, all_shapes)
        else:
            reason = obstacle(name, device.torch_device) or "it is for another device"
            yield result("kernels", name, reason, is_absent=True)


def try_kernels(name: str, device: Device, all_shapes: list[Shapes]) -> Iterator[dict[str, Any]]:
    """An operation that several shapes share is reported again only if it fails for the first time."""
    reported: dict[tuple[str, str], bool] = {}  # by operation and form: whether it has failed
    for shapes in all_shapes:
        findings = try_backend(name, str(device.torch_device), shapes, lambda: None)
        if findings.problem:
            yield result("kernels", name, findings.problem)
            return
        for operation, outcome in findings.outcomes.items():
            form = forms(shapes)[operation]
            has_failed = bool(outcome.problem or outcome.graph_problem) and not outcome.is_refusal
            if (operation, form) in reported and (reported[operation, form] or not has_failed):
                continue
            reported[operation, form] = has_failed
            figures = {"error": outcome.error, "times_us": outcome.times_us}
            yield result(operation, name, outcome.problem, form=form, is_absent=outcome.is_refusal) | figures
            if outcome.graph_problem:
                yield result("graphs", name, f"{operation}: {outcome.graph_problem}", form=form)


def reduce(config: EngineConfig, device: Device, collective: Collective, part: ModelPart | None) -> Iterator[Any]:
    """One rank of a group that checks a library's values, times its sums, and then replays them from a graph."""
    shapes = shapes_to_try(config, device, part)[0]
    rows, hidden, dtype = 512 if device.kind == "cpu" else 2048, shapes.hidden_size, getattr(torch, shapes.dtype)
    check_collective(collective, device, (rows, hidden), dtype)
    link = measure_link(collective, collective, device, (rows, hidden), dtype)
    yield result("all-reduce", config.collective, None) | {"link": link}

    if reason := collective.graph_obstacle if device.has_graphs else "torch has no graphs for this device":
        yield result(RECORDING, config.collective, reason, is_absent=True)
        return
    problem = check_recording(collective, device, (rows, hidden), dtype, max_rows=_DECODE_ROWS, num_sums=_DECODE_SUMS)
    figures = {} if problem else {"link": in_a_graph(link, collective, collective, device, hidden, dtype)}
    yield result(RECORDING, config.collective, problem) | figures


def _answers(config: EngineConfig, wiring: Wiring, part: ModelPart | None) -> Iterator[Any]:
    device = open_device(config.device, wiring.device_index)
    if wiring.world_size == 1:
        yield from survey(config, device, part)
        return
    store = join_store(f"file:{wiring.folder}/store", wiring.world_size)
    collective = open_collective(config.collective, store, wiring, ProgressPage())
    yield from reduce(config, device, collective, part)
    collective.close()


def main(argument: str) -> None:
    settings, wiring, part = msgspec.json.decode(argument, type=tuple[dict[str, Any], Wiring, ModelPart | None])
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # libraries print as they load
    for answer in _answers(EngineConfig(**settings), wiring, part):
        answers.write(msgspec.json.encode(answer) + b"\n")


if __name__ == "__main__":
    main(sys.argv[1])
