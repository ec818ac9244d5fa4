"""The `Executor` on a Ray cluster: a placement, a node monitor on each of its hosts, their cache, and spare actors."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Mapping, Sequence

import ray

from xpuray.cluster.actor import RankActor, kill_actor
from xpuray.cluster.environment import HUB_PREFIXES, environments_for, operator_variables
from xpuray.cluster.group import WorkerGroup
from xpuray.cluster.host_cache import HostCache
from xpuray.cluster.hosts import HostInventory
from xpuray.cluster.lease import Lease, place_leased
from xpuray.cluster.node_monitor import NodeMonitorClient
from xpuray.cluster.orphans import OrphanCollector, Orphans, clear_all
from xpuray.cluster.placement import Placement, place, place_again
from xpuray.config.settings import Settings
from xpuray.hardware.host import Host
from xpuray.supervision import incident_log
from xpuray.supervision.blame import is_copy_error
from xpuray.supervision.executor import Fallback, Group, OnLoss, OnMessage
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.config import ConfigError, DeviceKind, RestartConfig
from xpuray_worker.protocol.messages import Capacity, Failed, FromRank, Ready

SHUN_S = 60.0  # then the host is tried again, since someone may have copied the model to it

logger = logging.getLogger(__name__)


class RayExecutor:
    _placement: Placement

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        replica: int = 0,
        earlier: Capacity | None = None,
        lease: Lease | None = None,
    ) -> None:
        """`earlier` is the capacity of the replica that this one replaces. One of several models has a `lease`."""
        self._lease = lease
        self._settings = settings
        self._replica = replica
        self.fallback_folder = incident_log.default_path().with_name("fallbacks")
        self.operator = operator_variables(environ)
        self._inventory = HostInventory(settings.device)
        self._monitors: dict[Host, NodeMonitorClient] = {}
        self._host_cache: HostCache | None = None
        self._spares: dict[int, RankActor] = {}
        self._collector = OrphanCollector()
        self._shunned: dict[str, tuple[float, str]] = {}  # by node id: until when, and why
        self._fallback: Fallback | None = None
        self._allows_graphs = self._allows_overlap = True
        self._earlier = earlier
        self._group: WorkerGroup | None = None
        self.placements: Sequence[RankPlacement] = ()
        self._notes: Sequence[str] = ()

    @property
    def fallbacks(self) -> Sequence[str]:
        return [*self._notes, *(line for each in (self._group, self._host_cache) if each for line in each.fallbacks)]

    @property
    def device(self) -> DeviceKind:
        return self._placement.device

    async def open(self) -> None:
        if self._lease:
            self._settle(await place_leased(self._settings, self.operator, self._lease, self._replica, self._inventory))
        else:
            self._settle(await place(self._settings, self.operator, self._inventory))

    async def lost_ranks(self) -> dict[int, str]:
        node_ids = [each.host.node_id for each in self.placements]
        reasons = await self._unusable_nodes()
        lost = {rank: reasons[node_id] for rank, node_id in enumerate(node_ids) if node_id in reasons}
        if not lost and self._placement.is_released:  # by a move that then failed
            return dict.fromkeys(range(len(node_ids)), "The group has given up its devices.")
        return lost

    def shun(self, rank: int, reason: str) -> None:
        self._shunned[self.placements[rank].host.node_id] = time.monotonic() + SHUN_S, reason

    async def move(self) -> str | None:
        assert self._group is not None
        old, orphans = self._placement, self._group.orphans()
        avoided = await self._unusable_nodes()
        try:
            hosts = [
                host
                for host in await self._inventory.hosts(avoided)
                if host.node_id not in avoided and await self._is_fit(host, [*self._collector.orphans, *orphans])
            ]
            placement = await self._place_again(old, hosts)
        except (ConfigError, TimeoutError, ray.exceptions.RayError) as error:
            return str(error)
        self._collector.adopt(orphans)
        self._dismiss_actors()
        self._settle(placement)
        before, after = (", ".join(dict.fromkeys(host.address for host in each.hosts)) for each in (old, placement))
        logger.warning("Replica %d had its ranks on %s, and now has them on %s.", self._replica, before, after)
        if before != after:
            self._notes = [*self._notes, f"A host was lost, so the group has moved from {before} to {after}."]
        return None

    def new_group(self, on_message: OnMessage, on_loss: OnLoss) -> Group:
        placement, host_cache = self._placement, self._host_cache
        assert host_cache is not None
        spares, self._spares = self._spares, {}
        config = self._settings.engine_config(placement.device)
        config = config.replace(
            collective="gloo" if self._fallback and self._fallback.uses_gloo else self._settings.collective,
            enforce_eager=config.enforce_eager or not self._allows_graphs,
            overlap_collectives=config.overlap_collectives and self._allows_overlap,
        )
        if self._earlier:
            config = RestartConfig(**dict(config), earlier=self._earlier)

        def take_note(rank: int, message: FromRank) -> None:
            # Requests are admitted for the first group's context, and the next group must be able to resume them.
            if isinstance(message, Ready) and self._earlier is None:
                self._earlier = message.capacity
            if isinstance(message, Failed) and is_copy_error(message):
                host_cache.has_failed = True
            on_message(rank, message)

        self._group = WorkerGroup(placement, config, self._monitors, host_cache, spares, take_note, on_loss)
        return self._group

    def use_fallback(self, fallback: Fallback | None) -> None:
        self._fallback = fallback
        fallback = fallback or Fallback("what the operator asked for")
        sees_group = fallback.sees_group or self._settings.device_visibility == "group"
        variables = {**fallback.variables, **self.operator}
        environments = environments_for(
            self.placements, variables, sees_group=sees_group, shares_cpus=bool(self._lease)
        )
        self._placement = dataclasses.replace(self._placement, environments=environments)

    def allow_graphs(self, is_allowed: bool) -> None:
        self._allows_graphs = is_allowed

    def allow_overlap(self, is_allowed: bool) -> None:
        self._allows_overlap = is_allowed

    def fingerprint(self) -> Sequence[object]:
        placements = [(each.node, each.host.fingerprint, each.host.gpus, each.card) for each in self.placements]
        variables = sorted(item for item in self.operator.items() if not item[0].startswith(HUB_PREFIXES))
        return [placements, variables, self._settings.device_visibility]

    def prepare_next(self) -> None:
        """Starting a process and importing torch is most of a restart. A spare has done both, and opens no device."""
        assert self._group is not None
        for rank in range(len(self.placements)):
            self._spares[rank] = actor = self._group.create_actor(rank)
            actor.prepare.remote(self._placement.environments[rank])

    def close(self) -> None:
        self._collector.close()
        self._dismiss_actors()
        if self.placements:
            self._placement.release()

    async def end_orphans(self) -> bool:
        assert self._group is not None
        return await clear_all(self._group.orphans())

    async def _place_again(self, old: Placement, hosts: Sequence[Host]) -> Placement:
        if self._lease is None:
            return await place_again(self._settings, self.operator, old, hosts)
        placement = await place_leased(
            self._settings, self.operator, self._lease, self._replica, self._inventory, hosts
        )
        old.release()
        return placement

    def _settle(self, placement: Placement) -> None:
        self._placement, self._notes = placement, placement.fallbacks
        self.placements = placement.ranks
        self._monitors = {
            host: NodeMonitorClient(host, is_local=host == placement.local_host) for host in placement.hosts
        }
        self._host_cache = HostCache(self._settings, placement, self._monitors)
        if self._fallback:
            self.use_fallback(self._fallback)

    def _dismiss_actors(self) -> None:
        for actor in self._spares.values():
            kill_actor(actor)
        self._spares = {}
        for monitor in self._monitors.values():
            monitor.close()
        if self._host_cache:
            self._host_cache.close()

    async def _unusable_nodes(self) -> dict[str, str]:
        """Why, by node id."""
        answers = await asyncio.gather(*(monitor.answers() for monitor in self._monitors.values()))
        silent = [host for host, answer in zip(self._monitors, answers, strict=True) if not answer]
        shunned = {node_id: why for node_id, (until_s, why) in self._shunned.items() if until_s > time.monotonic()}
        return shunned | {host.node_id: f"The host {host.address} does not answer." for host in silent}

    async def _is_fit(self, host: Host, orphans: Sequence[Orphans]) -> bool:
        """Ends any old ranks of ours that are there, since a host is not fit while they may hold its cards."""
        if self.device == "xpu" and host.faults:
            return False
        return all([await each.clear(host.node_id) for each in orphans if each.address == host.address])
