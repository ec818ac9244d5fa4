"""How much of a host's memory each rank gets for its cache. Pure."""

from dataclasses import dataclass

from xpuray_worker.config import DeviceKind, EngineSettings
from xpuray_worker.host_memory import HostMemory

GIB = 2**30
DEFAULT_SHARE = 0.25
MAX_SHARE = 0.75
KEPT_SHARE = 0.05  # of the total: Ray's memory monitor kills workers once less is free
GPU_RANK_BYTES = 2 * GIB  # for a rank's process and its spare, which have not started yet


@dataclass(frozen=True)
class Promised:
    """The caches that a host has already. They take memory only as they are written."""

    num_bytes: int = 0
    written_bytes: int = 0


@dataclass(frozen=True)
class Room:
    """What one host has for one replica."""

    memory: HostMemory
    num_own_ranks: int
    num_ranks: int  # that all of the server's replicas may have here
    promised: Promised = Promised()
    part: float = 1.0  # that this model has of the caches here, on a server with several
    num_other_ranks: int = 0  # of those other models


def is_host_cache_wanted(settings: EngineSettings, device: DeviceKind) -> bool:
    size = settings.kv_offloading_size
    return settings.enable_prefix_caching and (device != "cpu" if size is None else size > 0)


def size_host_cache(
    settings: EngineSettings, device: DeviceKind, world_size: int, rooms: list[Room]
) -> tuple[int, list[str]]:
    """The bytes for each rank of a replica, and the fallbacks. `rooms` has one entry for each of its hosts."""
    if not is_host_cache_wanted(settings, device) or not all(room.part for room in rooms):
        return 0, []
    most = min(_most_bytes(room, device) for room in rooms)
    if (size := settings.kv_offloading_size) is None:
        defaults = (int(DEFAULT_SHARE * room.part * _spare_bytes(room, device)) // room.num_ranks for room in rooms)
        num_bytes = min(most, *defaults)
        return num_bytes, [] if num_bytes else ["There is no cache in host memory, because too little of it is free."]
    if (wanted := int(size * GIB) // world_size) <= most:
        return wanted, []
    return most, [
        f"The cache in host memory has {most * world_size / GIB:.2f} GiB, and not the {size:g} GiB of "
        "--kv-offloading-size, because no more can be spared. Free host memory, or lower that flag."
    ]


def _spare_bytes(room: Room, device: DeviceKind) -> int:
    """Were there no cache on this host."""
    num_starting = (device != "cpu") * room.num_ranks + room.num_other_ranks
    kept = int(KEPT_SHARE * room.memory.total_bytes) + num_starting * GPU_RANK_BYTES
    return max(0, room.memory.free_bytes + room.promised.written_bytes - kept)


def _most_bytes(room: Room, device: DeviceKind) -> int:
    """Replicas that start at once do not see each other's caches, so none may take more than its part."""
    for_all = int(MAX_SHARE * _spare_bytes(room, device))
    own_part = int(room.part * for_all) // room.num_ranks
    return max(0, min(own_part, (for_all - room.promised.num_bytes) // room.num_own_ranks))
