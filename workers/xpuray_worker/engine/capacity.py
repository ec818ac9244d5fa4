"""Measures the devices of a group, for its dtype, its limits and the room for its cache."""

from collections.abc import Iterator

import torch

from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device, choose_dtype
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.host_memory import host_memory_bytes
from xpuray_worker.layers.model import Model
from xpuray_worker.models import Architecture
from xpuray_worker.models.split import Split
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling import sizing
from xpuray_worker.scheduling.cache_size import RankMemory, cache_layouts
from xpuray_worker.scheduling.speculation.fitting import Room


def dtype_on(device: Device, config: EngineConfig, architecture: Architecture, collective: Collective) -> torch.dtype:
    """The ranks add up each other's bits, so one card without bfloat16 puts all of them on float16, or on float32."""
    own = choose_dtype(config.dtype, architecture.checkpoint_dtype, device, architecture.overflows_float16)
    other = torch.float32 if architecture.overflows_float16 else torch.float16
    return other if any(gather_numbers(own == other, device, collective)) else own


def limits_on(
    device: Device,
    config: EngineConfig,
    architecture: Architecture,
    group: Collective,
    dtype: torch.dtype,
    split: Split,
) -> tuple[sizing.Limits, list[str]]:
    """The limits that every rank's device allows, and a sentence if those are less than was asked for."""
    asked = sizing.choose_limits(config, architecture, min(gather_numbers(device.memory_bytes, device, group)))
    allocations = gather_numbers(device.max_allocation_bytes or 0, device, group)  # 0 is no limit
    if (max_bytes := min(filter(None, allocations), default=None)) is None:
        return asked, []
    limits = sizing.fit_allocations(asked, architecture, split, dtype.itemsize, max_bytes)
    if (limits.max_num_batched_tokens, limits.max_num_seqs) == (asked.max_num_batched_tokens, asked.max_num_seqs):
        return limits, []
    return limits, [
        f"A step is limited to {limits.max_num_batched_tokens:,} tokens and {limits.max_num_seqs:,} sequences, "
        "as the card cannot allocate 4 GiB in one piece."
    ]


def measure_room(
    config: EngineConfig,
    architecture: Architecture,
    limits: sizing.Limits,
    model: Model,
    device: Device,
    group: Collective,
    split: Split,
    *,
    has_tower: bool = False,
) -> Room:
    """Call it with the model's weights loaded."""
    # This also waits for the ranks that share the card, whose weights must be in the measurement.
    card_bytes = min(gather_numbers(device.memory_bytes, device, group))
    is_settled = config.kv_cache_memory_bytes and config.speculative_config.method == "none" and not has_tower
    memory = None if is_settled else device.free_and_total_bytes()
    free, total = (gather_numbers(own, device, group) for own in memory or (0, host_memory_bytes()))
    layouts = cache_layouts(config, [architecture], limits, model.dtype.itemsize, split, max(total))
    ranks = [
        RankMemory(part, layouts[rank], total[rank], free[rank] if memory else None) for rank, part in enumerate(split)
    ]
    return Room(config, architecture, limits, model.dtype.itemsize, ranks, card_bytes)


def shortfalls(capacity: Capacity, limits: sizing.Limits) -> Iterator[str]:
    """A sentence for each limit that memory has lowered."""
    if capacity.max_model_len < limits.max_model_len:
        yield (
            f"The context is {capacity.max_model_len:,} tokens, not the model's {limits.max_model_len:,}, "
            "as the cache holds no more."
        )
    if capacity.max_num_seqs < limits.max_num_seqs:
        yield (
            f"{capacity.max_num_seqs} sequences can run at once, not {limits.max_num_seqs}, as memory holds "
            f"{capacity.num_state_slots} states of linear attention. Add cards, or use narrower weights."
        )
