"""What a step's time depends on. Pure."""

from typing import NamedTuple

from xpuray_worker.architecture import Architecture
from xpuray_worker.config import DeviceKind
from xpuray_worker.scheduling.plan import StepPlan

# Well under any machine that is worth serving from: FLOP/s, bytes/s.
_SLOWEST_CPU = 4e9, 1e9
_SLOWEST_CARD = 3e11, 1e10


class Work(NamedTuple):
    steps: int = 0
    decodes: int = 0
    prefill_tokens: int = 0
    attention_pairs: int = 0  # in prefill
    context_tokens: int = 0  # read from the cache
    scored_tokens: int = 0  # whose prompt logprobs are wanted


def work_of(plan: StepPlan) -> Work:
    chunks = list(zip(plan.starts[plan.num_decodes :], plan.counts[plan.num_decodes :], strict=True))
    prefill_tokens = sum(count for _, count in chunks)
    return Work(
        steps=1,
        decodes=plan.num_decodes,
        prefill_tokens=prefill_tokens,
        attention_pairs=sum(count * (start + (count + 1) // 2) for start, count in chunks),
        context_tokens=sum(plan.starts) + plan.num_decodes + prefill_tokens,
        scored_tokens=sum(plan.counts[index] for index in plan.scoring),
    )


def slowest_costs_s(architecture: Architecture, device: DeviceKind) -> tuple[float, ...]:
    """Seconds for one unit of each kind of `Work`, to go by until steps of that kind have been timed."""
    flops, bandwidth = _SLOWEST_CPU if device == "cpu" else _SLOWEST_CARD
    layers, hidden = architecture.num_layers, architecture.hidden_size
    queries, keys = (heads * architecture.head_size for heads in (architecture.num_heads, architecture.num_kv_heads))
    body = layers * hidden * (2 * queries + 2 * keys + 3 * architecture.intermediate_size)
    head = hidden * architecture.vocab_size
    return (
        0.2 + 2 * (body + head) / bandwidth,
        2 * (body + head) / flops,
        2 * body / flops,
        4 * layers * queries / flops,
        4 * layers * keys / bandwidth,
        2 * head / flops,
    )
