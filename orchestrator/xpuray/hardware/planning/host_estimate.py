"""The cache in host memory that a plan's command would get. Pure."""

from msgspec import Struct

from xpuray.hardware.host_cache import Room, is_host_cache_wanted, size_host_cache
from xpuray.hardware.planning.survey import Plan
from xpuray_worker.config import EngineSettings
from xpuray_worker.host_memory import HostMemory


class HostEstimate(Struct, frozen=True):
    """Of one replica."""

    num_bytes: int
    tokens: int
    is_default: bool  # and so follows from the memory that is free now
    fallbacks: list[str]


def estimate_host_cache(plan: Plan, settings: EngineSettings, memory: HostMemory) -> HostEstimate | None:
    """With all replicas on the host that has this `memory`. None if there is to be no such cache."""
    chosen, device = plan.chosen, plan.hardware.product.kind or "xpu"
    if not (chosen and chosen.capacity and is_host_cache_wanted(settings, device)):
        return None
    size = chosen.world_size
    rank_bytes, fallbacks = size_host_cache(settings, device, size, [Room(memory, size, size * plan.num_replicas)])
    tokens = chosen.capacity.tokens_in(rank_bytes // chosen.slab_bytes)
    return HostEstimate(size * rank_bytes, tokens, settings.kv_offloading_size is None, fallbacks)
