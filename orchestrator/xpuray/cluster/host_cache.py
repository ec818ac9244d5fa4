"""One placement's cache in host memory. Each host's node monitor holds its ranks' segments from group to group."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from xpuray.cluster.node_monitor import NodeMonitorClient
from xpuray.cluster.placement import Placement
from xpuray.config.settings import Settings
from xpuray.hardware.host import Host
from xpuray.hardware.host_cache import is_host_cache_wanted, size_host_cache
from xpuray.hardware.host_segments import NOT_MADE, find_room, hold_segments, new_owner, release_segments
from xpuray_worker.protocol.messages import HostSegment

DEADLINE_S = 20.0
MAX_FAILED_GROUPS = 2  # in a row
GIVEN_UP = (
    f"The cache in host memory is off, because its copies ended {MAX_FAILED_GROUPS} groups of ranks in a row. "
    "`xpuray status` has the errors. Restart the server to try it again."
)


class HostCache:
    """An entry needs every rank's part, so a group that moves starts with a new one."""

    def __init__(self, settings: Settings, placement: Placement, monitors: Mapping[Host, NodeMonitorClient]) -> None:
        self._settings = settings
        self._device = placement.device
        self._monitors = monitors
        self._sharing = placement.sharing
        self._owner = new_owner()
        self._world_size = len(placement.ranks)
        self._ranks = {
            host: [rank for rank, each in enumerate(placement.ranks) if each.host == host] for host in monitors
        }
        self._size: tuple[int, list[str]] | None = None  # for each rank, and the fallbacks
        self._num_failed_groups = 0
        self.has_failed = False  # a copy, in the last group
        self.fallbacks: list[str] = []

    async def segments(self) -> dict[int, HostSegment]:
        """For one group: by rank, or none. They are those of the group before, unless a node monitor was replaced."""
        if not is_host_cache_wanted(self._settings, self._device):
            return {}
        self._num_failed_groups = self._num_failed_groups + 1 if self.has_failed else 0
        self.has_failed = False
        if self._num_failed_groups >= MAX_FAILED_GROUPS:
            self._size = 0, [GIVEN_UP]
            await asyncio.gather(
                *(each.ask(DEADLINE_S, release_segments, self._owner) for each in self._monitors.values())
            )
        try:
            num_bytes, self.fallbacks = self._size = self._size or await self._choose_size()
            return await self._hold(num_bytes) if num_bytes else {}
        except OSError as error:
            self.fallbacks = [NOT_MADE.format(error)]
            return {}

    def close(self) -> None:
        """Those on other hosts go with their node monitors."""
        release_segments(self._owner)

    async def _choose_size(self) -> tuple[int, list[str]]:
        answers = await asyncio.gather(
            *(
                monitor.ask(DEADLINE_S, find_room, len(self._ranks[host]), self._count_all_ranks(host))
                for host, monitor in self._monitors.items()
            )
        )
        if len(rooms := [room for room in answers if room]) < len(answers):
            raise TimeoutError("a host did not tell its free memory")
        if sharing := self._sharing:
            rooms = [
                replace(
                    room,
                    part=sharing.host_cache_parts[host.address],
                    num_other_ranks=sharing.num_other_ranks[host.address],
                )
                for host, room in zip(self._monitors, rooms, strict=True)
            ]
        return size_host_cache(self._settings, self._device, self._world_size, rooms)

    def _count_all_ranks(self, host: Host) -> int:
        """The most that all replicas together can have on that host."""
        num_own = len(self._ranks[host])
        num_ranks = num_own + (self._settings.data_parallel_size - 1) * self._world_size
        if self._device == "cpu":
            return num_ranks
        return max(num_own, min(num_ranks, len(host.cards_of(self._device)) * self._settings.ranks_per_device))

    async def _hold(self, num_bytes: int) -> dict[int, HostSegment]:
        answers = await asyncio.gather(
            *(
                monitor.ask(DEADLINE_S, hold_segments, self._owner, self._ranks[host], num_bytes)
                for host, monitor in self._monitors.items()
            )
        )
        segments = {rank: segment for answer in answers for rank, segment in (answer or {}).items()}
        if len(segments) < self._world_size:
            raise TimeoutError("a node monitor failed, or gave no answer")
        return segments
