"""The cases of the norms, the activations and RoPE."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.cases.inputs import EPS, Case, Cases, one_result
from xpuray_kernels.autotune.trial.records import AttentionShapes


def norm(cases: Cases) -> Iterator[Case]:
    backend, size = cases.kernels.norm, cases.shapes.hidden_size
    weight = cases.random(size)

    def add_and_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        return backend.add_rms_norm(x, residual, weight, EPS), residual

    for name, rows in cases.row_counts.items():
        yield Case(name, partial(add_and_norm, cases.random(rows, size), cases.random(rows, size)))
    yield Case("plain", one_result(backend.rms_norm, cases.random(3, size), weight, EPS), False)
    for kind in _distinct_heads(cases):
        (query, key, _), weights = cases.qkv(kind, 3), (cases.random(kind.head_size), cases.random(kind.head_size))
        yield Case("heads", partial(backend.norm_query_and_key, query, key, *weights, EPS), False)
    if cases.shapes.has_sandwich_norms:
        yield from _sandwich_cases(cases)


def activation(cases: Cases) -> Iterator[Case]:
    shapes, backend = cases.shapes, cases.kernels.activation
    activate = backend.gated_gelu if shapes.activation == "gelu_tanh" else backend.gated_silu
    for name, rows in cases.row_counts.items():
        yield Case(name, one_result(activate, cases.random(rows, 2 * shapes.mlp_width)))
    if cap := shapes.logit_cap:
        yield Case("soft cap", one_result(backend.soft_cap, cap * cases.random(3, shapes.vocab_size), cap), False)


def rope(cases: Cases) -> Iterator[Case]:
    def rotate(query: Tensor, key: Tensor, positions: Tensor, cos_sin: Tensor) -> tuple[Tensor, ...]:
        size = cos_sin.shape[1]
        cases.kernels.rope.rope(query[..., :size], key[..., :size], positions, cos_sin)
        return query, key

    for kind in _distinct_heads(cases):
        # The hybrid models turn a quarter of each head, which some backends can do only on a copy.
        cos_sin = cases.rotations(max(2, kind.head_size // 8 * 2) if cases.shapes.delta else kind.head_size)
        for name, rows in cases.row_counts.items():
            query, key, _ = cases.qkv(kind, rows)
            yield Case(name, partial(rotate, query, key, torch.arange(7, 7 + rows, device=cases.device), cos_sin))


def _sandwich_cases(cases: Cases) -> Iterator[Case]:
    backend, size = cases.kernels.norm, cases.shapes.hidden_size
    x_weight, weight, half = cases.random(size), cases.random(size), cases.random(1).fill_(0.5)

    def norm_twice(x: Tensor, residual: Tensor, scale: Tensor | None) -> tuple[Tensor, ...]:
        return backend.sandwich_norm(x, x_weight, residual, weight, EPS, scale), residual

    for name, rows in cases.row_counts.items():
        for scale in (None, half):
            yield Case(name, partial(norm_twice, cases.random(rows, size), cases.random(rows, size), scale))
    for kind in _distinct_heads(cases):
        query, key, value = cases.qkv(kind, 3)
        weights = cases.random(kind.head_size), cases.random(kind.head_size), cases.random(kind.head_size)
        yield Case("heads", partial(backend.norm_query_key_and_value, query, key, value, *weights, EPS), False)


def _distinct_heads(cases: Cases) -> Iterable[AttentionShapes]:
    kinds = cases.shapes.attention_kinds
    return dict.fromkeys(AttentionShapes(each.num_heads, each.num_kv_heads, each.head_size) for each in kinds)
