"""A narrow copy of the target's head. Each draft reads all of a head, which is most of what it costs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from xpuray_kernels.ops.interface import OPERATIONS, Kernels, UnsupportedError
from xpuray_kernels.ops.quantized import QuantizedWeight
from xpuray_worker.layers.model import Model
from xpuray_worker.models.quantization import Scheme


def draft_head(target: Model, scheme: Scheme | None) -> Callable[[Tensor], Tensor]:
    """Like `Model.logits`, which it is without a `scheme`, or where no kernel would gain from one."""
    if scheme is None:
        return target.logits
    backend, weights = kernels_for(scheme, target).quantized, target.parts.weights
    try:
        if backend.name == "reference" and weights.device.type != "cpu":
            raise UnsupportedError("none of the chosen kernels is fast with 4 bits")
        matrix = weights.load_rounded(target.head_rows, scheme)
        assert isinstance(matrix, QuantizedWeight)
        packed = backend.pack_quantized(matrix, None)
    except UnsupportedError as error:
        target.parts.fallbacks.append(
            f"Drafts go through the model's own head, which is slower, as {error}. Try --kernels triton."
        )
        return target.logits
    return lambda hidden: backend.quantized_linear(hidden, packed)


def kernels_for(scheme: Scheme | None, target: Model) -> Kernels:
    """The target's were tried on its own format alone. Triton's take any, if it has proved to work on this device."""
    kernels, chosen_for = target.parts.kernels, target.parts.scheme
    if scheme is None or (chosen_for and chosen_for.kind == scheme.kind):
        return kernels
    in_use: list[Any] = [getattr(kernels, operation) for operation in OPERATIONS]
    for backend in sorted(in_use, key=lambda each: each.name):
        if backend.name.startswith("triton"):
            has_experts = "experts" in backend.operations
            return replace(kernels, quantized=backend, experts=backend if has_experts else kernels.experts)
    return kernels
