"""The cases of each kind of attention, over shuffled pages."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.cases.inputs import Case, Cases
from xpuray_kernels.autotune.trial.records import AttentionShapes
from xpuray_kernels.ops.interface import CacheShape

_DRAFT_WIDTH, _BLOCK_WIDTH = 5, 16  # tokens of a decode that checks drafts, and of one that drafts a block at once
_TIGHT_CAP = 2.0


def attention(cases: Cases) -> Iterator[Case]:
    context, prompt = cases.context, cases.prompt
    steps = {  # new tokens and context of each sequence
        "one": [(1, context)],
        "batch": [(1, 1 + index * context // 32) for index in range(16)],
        "prompt": [(1, 70), (prompt, context), (5, 5)],
    }
    crossing = (context - 2) // 64 * 64 + 2  # so that the new tokens lie in two pages
    drafts, block = ([(width, crossing), (width, width)] for width in (_DRAFT_WIDTH, _BLOCK_WIDTH))
    for kind in cases.shapes.attention_kinds:
        for name, step in steps.items():
            yield _attention_case(cases, name, step, kind)
        yield _attention_case(cases, "drafts", drafts, kind, _DRAFT_WIDTH)
        if kind.has_visible_ends:
            yield _attention_case(cases, "image", steps["prompt"], kind)
    for window in cases.shapes.block_windows:
        kind = AttentionShapes(cases.shapes.num_heads, cases.shapes.num_kv_heads, cases.shapes.head_size, window)
        yield _attention_case(cases, "block", block, kind, _BLOCK_WIDTH, is_causal=False)


def _attention_case(
    cases: Cases, name: str, step: list[tuple[int, int]], kind: AttentionShapes, decode_width: int = 1,
    is_causal: bool = True,
) -> Case:  # fmt: skip
    backend, shapes, device = cases.kernels.attention, cases.shapes, cases.device
    size, width = shapes.block_size, -(-cases.context // shapes.block_size)
    shuffled = torch.randperm(len(step) * width, generator=torch.Generator().manual_seed(0))
    tables = (1 + shuffled).view(len(step), width).to(device)
    cache_dtype = torch.float8_e4m3fn if shapes.has_fp8_cache else cases.dtype
    shape = CacheShape(kind.num_kv_heads, kind.head_size, cache_dtype)
    cache = backend.allocate_cache(shape, 1 + tables.numel(), size, device)

    def places(spans: list[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        positions = torch.cat([torch.arange(*span) for span in spans]).to(device)
        rows = torch.cat([torch.full([end - start], row) for row, (start, end) in enumerate(spans)]).to(device)
        return positions, tables[rows, positions // size] * size + positions % size

    _, earlier = places([(0, length - count) for count, length in step])
    _, earlier_keys, earlier_values = cases.qkv(kind, len(earlier))
    backend.write_cache(earlier_keys, earlier_values, cache, earlier)
    batch = cases.batch(step, *places([(length - count, length) for count, length in step]), tables.int())
    if decode_width > 1:
        batch = replace(batch, num_decodes=len(step), decode_width=decode_width, is_causal=is_causal)
    if name == "image":  # the middle half of the longest prompt
        start, end = cases.context - 3 * cases.prompt // 4, cases.context - cases.prompt // 4
        is_inside = (batch.positions >= start) & (batch.positions < end)
        is_inside[: batch.num_decodes] = False
        batch = replace(batch, visible_ends=torch.where(is_inside, end, batch.positions + 1))
    query, key, value = cases.qkv(kind, len(batch.positions))
    # A key's last bit can move it a whole step in FP8. Turned exactly, it is stored the same by every right
    # backend, so the tolerance need be no wider than without FP8.
    cos_sin = cases.rotations(kind.head_size, are_exact=shapes.has_fp8_cache)
    if shapes.has_fp8_cache and name == "prompt":
        value[-1, 0, 0] = 1024  # it must saturate
    window = kind.window and min(kind.window, cases.context // 2)
    # Sinks weigh about as much as all the keys, and the cap is near the scores, so that to ignore either shows.
    sinks = cases.random(kind.num_heads).round_().add_(5) if kind.has_sinks else None
    soft_cap = kind.soft_cap and min(kind.soft_cap, _TIGHT_CAP)

    def write_and_attend() -> tuple[Tensor, ...]:
        backend.rope_and_write_cache(query, key, value, cos_sin, cache, batch)
        return (backend.attend(query, cache, batch, kind.head_size**-0.5, window, sinks, soft_cap),)

    return Case(name, write_and_attend, is_timed=is_causal and name != "image")
