"""What a step's time depends on. Pure."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from xpuray_worker.models import Architecture
from xpuray_worker.models.tensors import EMBEDDING
from xpuray_worker.protocol.messages import Work
from xpuray_worker.scheduling.budget import LayerCosts
from xpuray_worker.scheduling.plan import StepPlan


def work_of(plan: StepPlan) -> Work:
    chunks = list(zip(plan.starts[plan.num_decodes :], plan.counts[plan.num_decodes :], strict=True))
    prefill_tokens = sum(count for _, count in chunks)
    encoded = [part.span.length for part in plan.images if part.is_new]
    return Work(
        steps=1,
        decodes=plan.num_decodes,
        prefill_tokens=prefill_tokens,
        attention_pairs=sum(count * (start + (count + 1) // 2) for start, count in chunks),
        context_tokens=sum(plan.starts) + plan.num_decodes + prefill_tokens,
        scored_tokens=sum(plan.counts[index] for index in plan.scoring),
        drafts=plan.num_decodes * (plan.width - 1),
        draft_passes=plan.draft_passes,
        image_tokens=sum(encoded),
        image_pairs=sum(length**2 for length in encoded),
    )


class WeightCount(NamedTuple):
    """Of the matrices, without the embedding, of which a token reads one row."""

    stored: int
    active: int  # for one token


def count_weights(architecture: Architecture) -> WeightCount:
    tensors = architecture.tensors()
    dense = sum(math.prod(sizes) for name, sizes in architecture.lora_targets().items() if name != EMBEDDING)
    stacks = [(stack, 3 * stack.hidden_size * stack.width) for each in tensors for stack in each.stacks]
    dense += sum(stack.num_experts * stack.hidden_size for stack, _ in stacks)  # the routers
    stored = sum(stack.num_experts * expert for stack, expert in stacks)
    return WeightCount(dense + stored, dense + sum(stack.per_token * expert for stack, expert in stacks))


def layer_costs(costs_s: Sequence[float], shares: Sequence[float]) -> LayerCosts:
    """Of a prompt between two marks. Without costs, it is free."""
    between_marks = dict(zip(Work._fields, map(operator.mul, costs_s, shares), strict=False))
    return LayerCosts(between_marks.get("prefill_tokens", 0.0), between_marks.get("attention_pairs", 0.0))


def mark_shares(architecture: Architecture, tower_layers: int = 1) -> tuple[float, ...]:
    """For each kind of `Work`, the most of it that lies between two signs of progress.

    Only prompts leave marks inside a step: one for each layer, and one for every few scored tokens. So does a vision
    tower, for each of its layers.
    """
    layers, attending = architecture.num_layers, architecture.operations["attention"]
    return 1.0, 1.0, 1 / layers, 1 / max(1, attending), 1.0, 1 / layers, 1.0, 1.0, *[1 / tower_layers] * 2
