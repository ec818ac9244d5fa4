"""The cases of an encoder."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from xpuray_kernels.autotune.trial.cases.inputs import EPS, Case, Cases
from xpuray_kernels.ops.encoder import Spans


def encoder(cases: Cases) -> Iterator[Case]:
    """The calls of one layer, each on inputs of its own, so that no error adds to another."""
    shapes, backend = cases.shapes, cases.kernels.encoder
    hidden, kind = shapes.hidden_size, shapes.attention_kinds[0]
    sizes = [(3 * hidden, hidden), (shapes.mlp_width, hidden), (hidden, shapes.mlp_width)]
    weights = [cases.random(*size) / 32 for size in sizes]
    weights[1] = weights[1].bfloat16().half().to(cases.dtype)  # some checkpoints hold 16 bits, and some 32
    qkv, up, down = (backend.pack_projection(weight, cases.random(len(weight))) for weight in weights)
    norm = cases.random(hidden), cases.random(hidden), EPS

    def layer(spans: Spans, x: Tensor, wide: Tensor, heads: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        query, key, value = heads
        return (
            backend.project(x, qkv),
            backend.attend_both_ways(query, key, value, spans, kind.head_size**-0.5),
            backend.project(x, up, shapes.encoder),
            backend.add_layer_norm(backend.project(wide, down), x, *norm),
            backend.add_layer_norm(x + 1, None, *norm),
        )

    for name, lengths in {"query": [12], "prompt": [1, 7, 7, 33, cases.prompt, cases.context]}.items():
        rows, spans = sum(lengths), Spans.of(lengths, cases.device)
        inputs = cases.random(rows, hidden), cases.random(rows, shapes.mlp_width), cases.qkv(kind, rows)
        yield Case(name, partial(layer, spans, *inputs))
