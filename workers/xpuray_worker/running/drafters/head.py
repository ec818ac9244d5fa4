"""A narrow copy of a head. Each draft reads all of a head, which is most of what it costs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from xpuray_kernels.ops.interface import OPERATIONS, Kernels, UnsupportedError
from xpuray_kernels.ops.quantized import QuantizedWeight
from xpuray_worker.layers.model import Model
from xpuray_worker.layers.parts import Parts
from xpuray_worker.loading.weights import Weights
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.tensors import EMBEDDING, HEAD, Slice

Head = Callable[[Tensor], Tensor]


def draft_head(target: Model, scheme: Scheme | None) -> Head:
    """Like `Model.logits`, which it is without a `scheme`, or where no kernel would gain from one."""
    if (narrow := _narrow(target, target.parts.weights, target.head_rows, scheme)) is None:
        return target.logits
    cap, activation = target.parts.architecture.logit_cap, target.parts.kernels.activation
    return narrow if cap is None else lambda hidden: activation.soft_cap(narrow(hidden), cap)


def assistant_head(target: Model, parts: Parts, scheme: Scheme | None) -> Head:
    """From the drafter's own checkpoint, for this rank's shard of the target's vocabulary."""
    own = parts.architecture
    name = EMBEDDING if own.tied_embeddings and not parts.weights.stores(f"{HEAD}.weight") else HEAD
    rows = Slice(f"{name}.weight", (own.vocab_size, own.hidden_size), target.head_rows.rows)
    if narrow := _narrow(target, parts.weights, rows, scheme):
        return narrow
    packed = parts.kernels.linear.pack_weight(parts.weights.load(rows), None)
    return lambda hidden: parts.kernels.linear.linear(hidden, packed)


def _narrow(target: Model, weights: Weights, rows: Slice, scheme: Scheme | None) -> Head | None:
    if scheme is None:
        return None
    backend = kernels_for(scheme, target).quantized
    try:
        if backend.name == "reference" and weights.device.type != "cpu":
            raise UnsupportedError("none of the chosen kernels is fast with 4 bits")
        matrix = weights.load_rounded(rows, scheme)
        assert isinstance(matrix, QuantizedWeight)
        packed = backend.pack_quantized(matrix, None)
    except UnsupportedError as error:
        whose = "model's own" if rows is target.head_rows else "drafter's 16-bit"
        target.parts.fallbacks.append(
            f"Drafts go through the {whose} head, which is slower, as {error}. Try --kernels triton."
        )
        return None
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
