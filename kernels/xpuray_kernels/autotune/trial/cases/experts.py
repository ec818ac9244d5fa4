"""The cases of a mixture of experts, cut down to a bounded size."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from xpuray_kernels.autotune.trial.cases.inputs import Case, Cases, one_result
from xpuray_kernels.autotune.trial.quantized import random_weight
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.quantized import Matrix

# The reference holds its copy in float32, and a whole layer of that would take gigabytes.
_MOST_ELEMENTS = 1 << 26
_WIDTH_UNIT = 128


def experts(cases: Cases) -> Iterator[Case]:
    shapes, backend, hidden = cases.shapes.experts, cases.kernels.experts, cases.shapes.hidden_size
    assert shapes is not None
    count = min(shapes.count, max(shapes.per_token + 1, _MOST_ELEMENTS // (3 * hidden * shapes.width)))
    width = min(shapes.width, max(1, _MOST_ELEMENTS // (3 * hidden * count * _WIDTH_UNIT)) * _WIDTH_UNIT)
    gate_up, down = _stack(cases, count, 2 * width, hidden), _stack(cases, count, hidden, width)
    # Biases and the limit are so large, and so low, that to leave either out is far beyond the tolerance.
    mixture = Experts(gate_up, down, shapes.per_token, True, shapes.activation, limit=hidden**0.5 / 32)
    if shapes.has_biases:
        first, second = cases.random(count, 2 * width) * hidden**0.5, cases.random(count, hidden) * width**0.5
        mixture = replace(mixture, gate_up_bias=first / 128, down_bias=second / 128)
    if shapes.has_scales:
        mixture = replace(mixture, expert_scales=torch.linspace(0.5, 2, count, device=cases.device))
    packed = backend.pack_experts(mixture)
    for name, rows in cases.row_counts.items():
        yield Case(name, one_result(backend.mix_experts, cases.random(rows, hidden), cases.random(rows, count), packed))


def _stack(cases: Cases, *size: int) -> Matrix:
    assert cases.shapes.experts is not None
    if weight_format := cases.shapes.experts.weight_format or cases.shapes.weight_format:
        return random_weight(cases.generator, cases.shapes.dtype, weight_format, *size)
    return cases.random(*size).div_(32)
