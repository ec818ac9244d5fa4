"""The trial's process. It takes a `Request`, and writes `Loaded` and then an `Outcome` for each operation."""

import ctypes
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator

import msgspec
import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.cases import CASES, Cases
from xpuray_kernels.autotune.trial.records import Loaded, Outcome, Request, Shapes
from xpuray_kernels.autotune.trial.timing import time_us
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.ops.interface import Attention, Backend, UnsupportedError
from xpuray_kernels.out_of_memory import is_out_of_memory

_PR_SET_PDEATHSIG = 1
_TOLERANCES = {"float32": 1e-4, "float16": 8e-3, "bfloat16": 4e-2}
# These have other kernels for prompts, which need no graph. To fail under one must not count against them.
_EAGER_PROMPTS = ("attention", "delta")
_NEVER_RECORDED = ("sample", "encoder")


def run_trial(request: Request) -> Iterator[Loaded | Outcome]:
    device = torch.device(request.device)
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    try:
        backend = load_backend(request.backend, device)
    except Exception as error:  # a library that does not match torch fails to load in many ways
        yield Outcome("", problem=_describe(error))
        return
    operations = tuple(each for each in backend.operations if each in request.shapes.operations)
    yield Loaded(operations, _is_capturable(backend))
    for operation in operations:
        if operation not in request.skipped:
            try:
                yield _judge(backend, operation, request.shapes, device)
            except UnsupportedError as error:
                yield Outcome(operation, problem=_describe(error), is_refusal=True)
            except Exception as error:
                yield Outcome(operation, problem=_describe(error), is_transient=is_out_of_memory(error))


@torch.inference_mode()
def _judge(backend: Backend, operation: str, shapes: Shapes, device: torch.device) -> Outcome:
    cases = CASES[operation](Cases(backend, shapes, device, getattr(torch, shapes.dtype)))
    standards = CASES[operation](Cases(ReferenceBackend(device), shapes, device, torch.float32))
    records = shapes.graphs and operation not in _NEVER_RECORDED
    records = records and (operation != "attention" or _is_capturable(backend))
    worst = 0.0
    times_us, eager_times_us = defaultdict[str, float](float), defaultdict[str, float](float)  # summed over kinds
    for case, standard in zip(cases, standards, strict=True):
        worst = max(worst, *map(_distance, case.call(), standard.call()))
        if worst > _TOLERANCES[shapes.dtype]:
            return Outcome(operation, min(worst, 1e9), problem=f"its results are off by {worst:.2g} ({case.name})")
        if case.is_timed:
            as_graph = records and not (case.name == "prompt" and operation in _EAGER_PROMPTS)
            if as_graph and case.name != "prompt":
                eager_times_us[case.name] += round(time_us(case.call, device, as_graph=False), 2)
            try:
                times_us[case.name] += round(time_us(case.call, device, as_graph=as_graph), 2)
            except Exception as error:
                if as_graph:  # a failed recording may leave the device unusable, so a new process goes on without
                    sys.exit(_describe(error))
                raise
    return Outcome(operation, worst, dict(times_us), eager_times_us=dict(eager_times_us))


def _is_capturable(backend: Backend) -> bool:
    return not isinstance(backend, Attention) or backend.capturable


def _distance(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    if not expected.is_floating_point():
        return float((actual != expected).any())
    gaps = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(gaps.nan_to_num(float("inf"), float("inf")).max())


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:500].rstrip(".")


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # libraries print as they load
    for answer in run_trial(msgspec.json.decode(sys.argv[1], type=Request)):
        answers.write(msgspec.json.encode(answer) + b"\n")
