"""Chooses one rank's kernels: the fastest that pass their trials, and then agree with the reference on real layers."""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from xpuray_kernels.autotune.comparing import KernelError
from xpuray_kernels.autotune.selection import MAY_BE_REFUSED, REFERENCE, BackendUnavailableError, Selection
from xpuray_kernels.autotune.trial.records import Shapes
from xpuray_kernels.ops.interface import Kernels, UnsupportedError
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Alone, Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.engine.kernel_agreement import agree
from xpuray_worker.engine.layer_check import LayerCheck
from xpuray_worker.engine.self_check import SelfCheckError
from xpuray_worker.layers.parts import Parts
from xpuray_worker.loading.weights import open_weights
from xpuray_worker.models import Architecture
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.sharding import Shard
from xpuray_worker.protocol.messages import Loading
from xpuray_worker.scheduling.sizing import Limits

# Of one operation's result for a token, relative to its length. Each is a few times what rounding gives.
TOLERANCES = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2.5e-2}
GROSS_ERROR = 0.3
_TAKE_ANY_WEIGHT = (REFERENCE, "triton", "triton-descriptors")


class Chosen(NamedTuple):
    kernels: Kernels
    fallbacks: list[str]
    graph_problem: str | None  # why no graph should record these kernels
    proofs: list[str]


class _Miss(NamedTuple):
    error: float
    backend: str
    problem: str


def choose_kernels(
    config: EngineConfig,
    device: Device,
    collective: Collective,
    shapes: Shapes,
    architecture: Architecture,
    own: Shard,
    folder: Path | None,
    scheme: Scheme | None,
    limits: Limits,
    report: Callable[[Loading], None],
    refusal: str | None = None,
) -> Chosen:
    """All ranks of `collective` call it. `refusal` is why this rank's earlier kernels would not take some weight."""
    on_progress = partial(report, Loading("kernels"))
    on_progress()
    shapes = replace(shapes, graphs=shapes.graphs and device.kind != "cpu")  # a trial cannot record on the CPU
    try:
        selection = Selection(config.kernels, device.torch_device, shapes, on_progress, _calls(architecture, shapes))
    except BackendUnavailableError as error:
        raise ConfigError(str(error)) from error
    for operation in ("quantized", "experts") if refusal else ():
        for name in [each for each in selection.costs.get(operation, ()) if each not in _TAKE_ANY_WEIGHT]:
            selection.reject(operation, name)
            selection.fallbacks.append(f"The {name} backend is left out for {operation}: {refusal}.")
    dtype = getattr(torch, shapes.dtype)

    @cache
    def layer_check() -> LayerCheck:
        report(Loading("self-check"))
        weights = open_weights(architecture, folder, device.torch_device, dtype, scheme)
        cache_dtype = torch.float8_e4m3fn if shapes.has_fp8_cache else dtype
        parts = Parts(architecture, own, weights, selection.load(selection.names), Alone(), cache_dtype)
        has_visible_ends = any(each.has_visible_ends for each in shapes.attentions)
        return LayerCheck(parts, limits, lambda: report(Loading("self-check")), has_visible_ends)

    try:
        return _settle(selection, layer_check, shapes.dtype, config.kernels, device, collective)
    except UnsupportedError as error:  # no rank may start again alone
        raise ConfigError(f"The chosen kernels cannot be loaded, as {error}. Pass --kernels triton.") from error


def _settle(
    selection: Selection,
    check: Callable[[], LayerCheck],
    dtype: str,
    choice: str,
    device: Device,
    collective: Collective,
) -> Chosen:
    """Replaces each kernel that misses the tolerance with the next. Where all miss it, the closest is kept.

    The ranks go through the rounds together, until none has found a new miss.
    """
    misses: dict[tuple[str, str], _Miss] = {}  # by operation and backend
    names: dict[str, str] = {}
    proofs: list[str] = []
    while True:
        own, known = _own_choice(selection, misses), {key: miss.error for key, miss in misses.items()}
        checked, names = names, own | agree(selection, known, device, collective)
        _refuse_gross_misses(names, misses)
        if names != checked:
            kernels, proofs = selection.load(names), []
            if dtype != "float32" or set(names.values()) != {REFERENCE}:  # or they would be compared with themselves
                errors, problems, may_be_left = _measure(check(), kernels, TOLERANCES[dtype])
                for operation, problem in problems.items():
                    misses[operation, names[operation]] = miss = _Miss(errors[operation], names[operation], problem)
                    if miss.error > GROSS_ERROR and miss.backend == choice and not may_be_left:
                        raise _refusal(operation, miss)
                    selection.reject(operation, miss.backend)
                proofs.append(
                    f"On one layer of each kind, with up to {check().context:,} tokens of context, the kernels agree "
                    f"with the reference in float32, within {max(errors.values()):.1e}."
                )
        if not any(gather_numbers(len(misses) > len(known), device, collective)):
            break

    _refuse_gross_misses(names, misses)
    fallbacks = [
        f"On this model's layers, {miss.backend}'s {operation} {miss.problem}. "
        + ("No other is closer, so it stays." if miss.backend == names[operation] else f"{names[operation]}'s is used.")
        for (operation, _), miss in misses.items()
    ]
    fallbacks += [
        f"The reference does {operation}, which is slower than {own[operation]}'s on this rank, as all ranks must use "
        "the same kernel for it."
        for operation, name in names.items()
        if name == REFERENCE != own[operation] and device.kind != "cpu"
    ]
    return Chosen(kernels, [*selection.fallbacks, *fallbacks], selection.graph_problem(names), proofs)


def _own_choice(selection: Selection, misses: dict[tuple[str, str], _Miss]) -> dict[str, str]:
    def closest(operation: str) -> str:
        return min(miss for (each, _), miss in misses.items() if each == operation).backend

    return {op: closest(op) if (op, name) in misses else name for op, name in selection.names.items()}


def _refuse_gross_misses(names: dict[str, str], misses: dict[tuple[str, str], _Miss]) -> None:
    for operation, name in names.items():
        if (miss := misses.get((operation, name))) and miss.error > GROSS_ERROR:
            raise _refusal(operation, miss)


def _measure(check: LayerCheck, kernels: Kernels, tolerance: float) -> tuple[dict[str, float], dict[str, str], bool]:
    """Each operation's error, what is wrong with those that miss, and whether that is a refusal that is allowed."""
    try:
        errors = check.errors(kernels)
    except KernelError as failure:
        cause = failure.__cause__
        is_refusal, operation = isinstance(cause, UnsupportedError), failure.operation
        text = " ".join((str(cause) if is_refusal else f"{type(cause).__name__}: {cause}").split())[:300]
        return {operation: math.inf}, {operation: f"failed ({text})"}, is_refusal and operation in MAY_BE_REFUSED
    problems = {
        operation: f"is off by {error:.2%}, where {tolerance:.1%} is allowed"
        if math.isfinite(error)
        else "is not finite"
        for operation, error in errors.items()
        if error > tolerance
    }
    return errors, problems, False


def _refusal(operation: str, miss: _Miss) -> SelfCheckError:
    return SelfCheckError(
        f"On this model's layers, {miss.backend}'s {operation} {miss.problem}. "
        "Use --kernels auto, and in float16 try --dtype bfloat16. If that does not help, run `xpuray selftest`."
    )


def _calls(architecture: Architecture, shapes: Shapes) -> dict[str, int]:
    """How often a decode step runs each operation's trial case, which for matmuls holds those of a whole layer."""
    layers = architecture.num_layers
    own = {
        operation: architecture.operations[operation]
        for operation in ("activation", "rope", "attention", "experts", "delta")
    }
    return {
        **own,
        "norm": 2 * layers,
        "linear": 0 if shapes.weight_format else layers,
        "quantized": layers,
        "lora": layers,
    }
