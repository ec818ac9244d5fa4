"""The parts of `/status` and `/metrics` that describe a group's ranks, its cache and its adapters."""

from collections.abc import Sequence
from typing import Any

import msgspec

from xpuray.config.settings import Settings
from xpuray.lora.spool import Spool
from xpuray.metrics.snapshot import Adapters, Cache, Prefill
from xpuray.supervision.group_monitor import GroupMonitor
from xpuray.supervision.observations import RankPlacement
from xpuray.supervision.streams import Streams
from xpuray_worker.protocol.messages import Capacity, Load, Loading


def describe_loading(monitor: GroupMonitor | None) -> Loading:
    """Start-up as one figure: the phase of the rank that spoke last, summed over the ranks in that phase."""
    if monitor is None or not monitor.loading:
        return Loading("ranks")
    phase = next(reversed(monitor.loading.values())).phase
    alike = [report for report in monitor.loading.values() if report.phase == phase]
    return Loading(phase, sum(report.done for report in alike), sum(report.total for report in alike))


def describe_group(
    placements: Sequence[RankPlacement], monitor: GroupMonitor | None, num_open: int, prefills: list[Prefill]
) -> dict[str, Any]:
    readies = monitor.ready.values() if monitor else ()
    load = monitor.load if monitor else Load()
    num_running = max(load.num_running, len(prefills))  # the engine tells of a prompt only after its first step
    return {
        "workers": [_describe_worker(monitor, *each) for each in enumerate(placements)] if monitor else [],
        "stages": msgspec.to_builtins(next((list(ready.stages) for ready in readies if ready.stages), [])),
        "load": describe_load(load, num_open) | {"num_running": num_running},
        "prefills": msgspec.to_builtins(prefills),
        "checks": list(dict.fromkeys(each for ready in readies for each in ready.checks)),
        **(monitor.link_use.describe(monitor.ready.get(0)) if monitor else {}),
    }


def describe_load(load: Load, num_open: int) -> dict[str, int]:
    """Without the drafts and the cache in host memory, which the meter counts over all groups."""
    names = [name for name in load.__struct_fields__ if name not in ("drafts", "host")]
    return {name: getattr(load, name) for name in names} | {"num_open": num_open}


def describe_host_cache(monitor: GroupMonitor | None, capacity: Capacity | None) -> tuple[int, float]:
    """Its bytes, and the share of them that is used."""
    if not (monitor and capacity and capacity.num_host_slabs) or monitor.load.host.off_reason:
        return 0, 0.0
    return monitor.group.host_cache_bytes, monitor.load.host.num_used_slabs / capacity.num_host_slabs


def _describe_worker(monitor: GroupMonitor, rank: int, placement: RankPlacement) -> dict[str, Any]:
    ready = monitor.ready.get(rank)
    return {
        "rank": rank,
        "stage": placement.stage,
        "pid": monitor.group.pid(rank),
        "node": placement.node,
        "device": placement.device,
        "device_name": ready and ready.device,
        "dtype": ready and ready.dtype,
        "quantization": ready and ready.quantization,
        "kernels": ready and ready.kernels,
        "collective": ready and ready.collective,
        "memory": ready and ready.memory and {"used_bytes": ready.memory[0], "total_bytes": ready.memory[1]},
    }


def describe_capacity(capacity: Capacity | None) -> dict[str, Any] | None:
    return msgspec.to_builtins(capacity) | {"cache_tokens": capacity.cache_tokens} if capacity else None


def describe_cache(settings: Settings, capacity: Capacity | None) -> Cache | None:
    if capacity is None or not capacity.num_pages:  # an encoder has none
        return None
    return Cache(
        block_size=capacity.block_size,
        num_gpu_blocks=capacity.num_pages,
        cache_dtype=settings.kv_cache_dtype,
        enable_prefix_caching=settings.enable_prefix_caching,
        gpu_memory_utilization=settings.gpu_memory_utilization,
    )


def describe_adapters(settings: Settings, streams: Streams, spool: Spool) -> Adapters | None:
    if not settings.enable_lora:
        return None
    running: set[str] = set()
    waiting: set[str] = set()
    for entry in streams:
        if entry.sampling.adapter:
            is_running = entry.sequence_id is not None and entry.started_s is not None
            (running if is_running else waiting).update(spool.names(entry.sampling.adapter))
    return Adapters(num_slots=settings.max_loras, running=sorted(running), waiting=sorted(waiting))
