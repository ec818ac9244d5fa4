"""The cases of a layer's adapters."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.cases.inputs import Case, Cases
from xpuray_kernels.ops.lora import BASE_SLOT, LoraWeights, Routing, decode_routing, encode_routing, find_segments


def lora(cases: Cases) -> Iterator[Case]:
    shapes, rank, backend = cases.shapes, cases.shapes.lora_rank, cases.kernels.lora
    queries, keys = shapes.num_heads * shapes.head_size, shapes.num_kv_heads * shapes.head_size
    hidden, mlp = shapes.hidden_size, shapes.mlp_width
    stacks = []
    for inputs, *widths in ((hidden, queries, keys, keys), (queries, hidden), (hidden, mlp, mlp), (mlp, hidden)):
        stacks.append(stack := LoraWeights.zeros(4, rank, inputs, widths, cases.dtype, cases.device))
        for factor in (stack.a, *stack.b):
            factor[BASE_SLOT + 1 :] = cases.random(*factor[BASE_SLOT + 1 :].shape) / 16

    def update(tensors: list[tuple[Tensor, Tensor]], routing: Routing) -> tuple[Tensor, ...]:
        for (x, output), stack in zip(tensors, stacks, strict=True):
            backend.lora_expand(backend.lora_shrink(x, stack, routing), stack, routing, output)
        return tuple(output for _, output in tensors)

    steps = {  # the slot and the new tokens of each sequence
        "one": ([3], [1]),
        "batch": (sorted([0, 1, 2, 3] * 4), [1] * 16),
        "prompt": ([1, 3, 0, 2], [1, cases.prompt, 5, 7]),
    }
    for name, (slots, counts) in steps.items():
        segments, rows = find_segments(slots, counts), sum(counts)
        encoded = torch.from_numpy(encode_routing(segments)).to(cases.device)
        is_replayed = shapes.graphs and name != "prompt"
        routing = decode_routing(encoded, rows, None if is_replayed else segments, counts.count(1))
        sizes = [(stack.a.shape[2], sum(b.shape[1] for b in stack.b)) for stack in stacks]
        tensors = [(cases.random(rows, inputs), cases.random(rows, outputs)) for inputs, outputs in sizes]
        yield Case(name, partial(update, tensors, routing))

    (x, _), stack, output = tensors[0], stacks[0], cases.random(rows, queries + 2 * keys)

    def update_joined() -> tuple[Tensor, ...]:
        if not backend.joins_lora:
            backend.lora_expand(backend.lora_shrink(x, stack, routing), stack, routing, output)
            return (output,)
        products = torch.cat((output, x @ stack.a[BASE_SLOT + 1 :].flatten(0, 1).T), dim=1)
        backend.lora_expand_joined(products, stack, routing)
        return (products[:, : output.shape[1]],)

    yield Case("joined", update_joined, False)
