"""The cases of a layer's matmuls, plain and quantized."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from xpuray_kernels.autotune.trial.cases.inputs import Case, Cases
from xpuray_kernels.autotune.trial.quantized import random_weight

_MOST_OUTPUTS = 8192  # enough to fill a card, and the reference needs seconds for a whole large layer
_FEW_TOKENS = 4  # a few agents' decodes, which have tiles of their own
_WIDEST_TILE = 256  # a matrix that is cut down keeps its ragged edge


def linear(cases: Cases) -> Iterator[Case]:
    shapes, backend = cases.shapes, cases.kernels.linear
    qkv = (shapes.num_heads + 2 * shapes.num_kv_heads) * shapes.head_size
    sizes = [(qkv, shapes.hidden_size), (2 * shapes.mlp_width, shapes.hidden_size)]
    sizes += [(shapes.hidden_size, shapes.num_heads * shapes.head_size), (shapes.hidden_size, shapes.mlp_width)]
    # Checkpoints hold 16-bit weights, which is what a backend may count on when it packs them.
    weights = [(cases.random(*size) / 32).bfloat16().half().to(cases.dtype) for size in sizes]
    biases = [cases.random(qkv), None, None, None]
    packed = [backend.pack_weight(weight, bias) for weight, bias in zip(weights, biases, strict=True)]

    def multiply(inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(backend.linear(x, weight) for x, weight in zip(inputs, packed, strict=True))

    for name, rows in cases.row_counts.items():
        yield Case(name, partial(multiply, [cases.random(rows, inputs) for _, inputs in sizes]))


def quantized(cases: Cases) -> Iterator[Case]:
    shapes, backend = cases.shapes, cases.kernels.quantized
    assert shapes.weight_format is not None
    hidden, queries = shapes.hidden_size, shapes.num_heads * shapes.head_size
    sizes = [(queries + 2 * shapes.num_kv_heads * shapes.head_size, hidden), (hidden, queries)]
    if shapes.mlp_width:
        sizes += [(2 * shapes.mlp_width, hidden), (hidden, shapes.mlp_width)]
    formats, packed = [shapes.weight_format] * len(sizes) + [*shapes.other_formats], []
    sizes += [(hidden, hidden)] * len(shapes.other_formats)
    for index, (outputs, inputs) in enumerate(sizes):
        rows = min(outputs, _MOST_OUTPUTS + outputs % _WIDEST_TILE)
        weight = random_weight(cases.generator, cases.shapes.dtype, formats[index], rows, inputs)
        packed.append(backend.pack_quantized(weight, None if index else cases.random(rows)))

    def multiply(inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(backend.quantized_linear(x, weight) for x, weight in zip(inputs, packed, strict=True))

    for name, rows in (cases.row_counts | {"few": _FEW_TOKENS}).items():
        yield Case(name, partial(multiply, [cases.random(rows, inputs) for _, inputs in sizes]))
