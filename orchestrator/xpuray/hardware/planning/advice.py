"""Whether a running group's cards would be much faster in another layout, on the link that it measured. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from xpuray.hardware.planning.estimate import Estimate, Speeds, Workload, estimate
from xpuray.hardware.planning.hardware import Product
from xpuray.hardware.planning.layouts import by_rank, can_split
from xpuray.hardware.planning.links import HANDOFF, Interconnect
from xpuray.hardware.planning.ranking import NEARLY, prompt_tokens
from xpuray_worker.config import AUTO_LENGTH, EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.protocol.messages import Ready

# Both are beyond the formula's error. The second is for prefill alone, where decoding is about as fast.
MUCH_FASTER, MUCH_FASTER_PREFILL, ABOUT_AS_FAST = 1.4, 2.0, 0.9
_WITHOUT_GRAPHS = {"ipex", "reference"}


class _Option(NamedTuple):
    estimate: Estimate
    speeds: Speeds


def advise(
    config: EngineConfig,
    architecture: Architecture,
    drafter: DrafterArchitecture | None,
    hosts: Sequence[Sequence[Product]],
    ready: Ready,
) -> str | None:
    """`hosts` has the group's cards on each, in the order of their numbers. `ready` is rank 0's."""
    if ready.link is None:
        return None
    world_size, capacity = sum(map(len, hosts)), ready.capacity
    running_size = world_size // config.pipeline_parallel_size
    handoff = ready.handoff or (HANDOFF if len(hosts) == 1 else min(HANDOFF, ready.link, key=lambda at: at.bytes_per_s))
    interconnect = Interconnect(ready.link, running_size, can_record=bool(capacity.graph_buckets), handoff=handoff)
    workload = Workload(interconnect, prompt_tokens(capacity.max_model_len))
    is_auto = config.max_model_len == AUTO_LENGTH
    config = config.replace(
        max_model_len=AUTO_LENGTH if is_auto else capacity.max_model_len,
        enforce_eager=config.enforce_eager or not _WITHOUT_GRAPHS.isdisjoint(ready.kernels.values()),
    )

    def option(size: int, config: EngineConfig) -> _Option | None:
        cards = [card for own in hosts for card in by_rank(own, max(1, len(own) // size))]
        row = estimate(
            config.replace(pipeline_parallel_size=world_size // size), architecture, cards, 1, drafter, workload
        )
        return _Option(row, row.speeds) if row.speeds else None

    # It has started, even if a prediction says that its context only nearly fits.
    running = option(running_size, config) or option(running_size, config.replace(max_model_len=AUTO_LENGTH))
    sizes = [size for size in range(1, world_size + 1) if all(len(own) % size == 0 for own in hosts)]
    others = [
        each
        for size in sizes
        if size != running_size and can_split(architecture, size, world_size // size)
        if (each := option(size, config.replace(layer_partition=None)))
        if (each.estimate.longest_context >= NEARLY * capacity.max_model_len if is_auto else each.estimate.has_margin)
    ]
    best = min(others, key=lambda each: each.speeds.request_s, default=None)
    if not (running and best and _is_much_faster(best.speeds, running.speeds)):
        return None
    (row, speeds), before = best, running.speeds
    latency_us, gb_s = f"{1e6 * ready.link.latency_s:.0f}", f"{ready.link.bytes_per_s / 1e9:.3g}"
    flags = f"--tensor-parallel-size {row.tensor_parallel_size} --pipeline-parallel-size {row.pipeline_parallel_size}"
    unset = ", without VLLM_PP_LAYER_PARTITION," if config.layer_partition else ""
    context = f" Its context would be about {row.longest_context:,} tokens." if is_auto else ""
    return (
        f"On this link ({latency_us} us, {gb_s} GB/s), {flags}{unset} would serve a long request an estimated "
        f"{before.request_s / speeds.request_s:.1f} times as fast: prefill "
        f"{speeds.prefill_tokens_s / before.prefill_tokens_s:.1f}x, decoding {_decode(speeds) / _decode(before):.1f}x."
        f"{context} `xpuray plan` compares all layouts."
    )


def _is_much_faster(other: Speeds, running: Speeds) -> bool:
    prefills = other.prefill_tokens_s >= MUCH_FASTER_PREFILL * running.prefill_tokens_s
    decodes = _decode(other) >= ABOUT_AS_FAST * _decode(running)
    return running.request_s >= MUCH_FASTER * other.request_s or (
        prefills and decodes and other.request_s < running.request_s
    )


def _decode(speeds: Speeds) -> float:
    return max(speeds.decode_tokens_s, speeds.drafted_tokens_s or 0)
