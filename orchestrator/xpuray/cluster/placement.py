"""Reserves a device for each rank. A placement outlives the groups that run in it.

The groups of one Ray cluster are placed in turn, each knowing what the others have claimed.
Both the turn and a claim last as long as a placement group, so a replica that is killed gives them up.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import msgspec
import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from xpuray.cluster.environment import SELECTOR_VARIABLE, RankEnvironment, environments_for, without_expandable_segments
from xpuray.cluster.hosts import TASK_DEADLINE_S, HostInventory
from xpuray.cluster.layout import cards_by_rank, claims_of, place_on_cpus, spread_ranks
from xpuray.cluster.ray_internals import HEAD_RESOURCE, count_free_slots, kv_delete, kv_put, kv_read, own_slot
from xpuray.config.settings import Settings
from xpuray.hardware.cards import Card, choose_device, count_cards_needed, require_cards
from xpuray.hardware.host import Claim, Host
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.config import ConfigError, DeviceKind, EngineConfig
from xpuray_worker.models.split import stage_of

RESERVE_DEADLINE_S = 60.0
REPORT_LAG_S = 1.5  # until Ray counts a card that was given back as free
TURN_DEADLINE_S = 300.0

_NAMESPACE = "xpuray-claims"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sharing:
    """What a group has of its cards and hosts, on a server with several models."""

    server_id: str
    model: str
    memory_bytes: tuple[int, ...]  # by rank; empty if its cards are its own
    host_cache_parts: Mapping[str, float]  # by address, for all of the model's replicas
    num_other_ranks: Mapping[str, int]  # of the other models, by address


@dataclass(frozen=True)
class Placement:
    device: DeviceKind
    local_host: Host  # where this process runs
    ranks: tuple[RankPlacement, ...]
    environments: tuple[RankEnvironment, ...]
    fallbacks: tuple[str, ...]
    group: PlacementGroup
    sharing: Sharing | None = None

    @property
    def hosts(self) -> list[Host]:
        return list(dict.fromkeys(each.host for each in self.ranks))

    @property
    def is_released(self) -> bool:
        return bool(placement_group_table(self.group)["state"] == "REMOVED")

    def strategy(self, rank: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.group, rank)

    def config_of(self, rank: int, config: EngineConfig) -> EngineConfig:
        shares = self.sharing.memory_bytes if self.sharing else ()
        return config.replace(memory_share_bytes=shares[rank]) if shares else config

    def release(self) -> None:
        remove_placement_group(self.group)


async def place(settings: Settings, operator: Mapping[str, str], inventory: HostInventory | None = None) -> Placement:
    """Raises a `ConfigError` if the cluster has too few cards. `operator` holds the operator's variables."""
    inventory = inventory or HostInventory(settings.device)
    hosts = await inventory.hosts()
    device = choose_device(settings.device, lambda kind: any(host.allowed_cards(kind, operator) for host in hosts))
    async with turn_to_place():
        placement = await _place_on(settings, operator, device, hosts[0], as_they_stand(hosts), may_crowd=True)
    left_out = [f"The Ray node on {address} did not answer, and was left out." for address in inventory.silent]
    return replace(placement, fallbacks=(*placement.fallbacks, *left_out))


async def place_again(
    settings: Settings, operator: Mapping[str, str], old: Placement, hosts: Sequence[Host]
) -> Placement:
    """On some of `hosts`. If they have no room it raises a `ConfigError`, and `old` keeps what it has."""
    if not hosts:
        raise ConfigError("No host can take the group.")
    # A host that has rejoined is as good as before. Otherwise ranks on the CPU move only to CPUs that are free.
    may_crowd = {host.address for host in old.hosts} <= {host.address for host in hosts}
    async with turn_to_place():
        candidates = as_they_stand(hosts, without=old)
        if old.device == "cpu":
            place_on_cpus(candidates, settings, may_crowd=may_crowd)
        else:
            free = sum(host.count_free_cards(old.device, operator) for host in candidates)
            if free < (needed := count_cards_needed(len(old.ranks), settings.ranks_per_device)):
                raise ConfigError(f"The group needs {needed} of the cluster's cards, with {free} free.")
            spread_ranks(candidates, old.device, settings, operator)
        old.release()
        await asyncio.sleep(REPORT_LAG_S)
        return await _place_on(
            settings, operator, old.device, old.local_host, as_they_stand(hosts), may_crowd=may_crowd
        )


@asynccontextmanager
async def turn_to_place() -> AsyncIterator[None]:
    turn = await _created(
        placement_group([{HEAD_RESOURCE: 0.6}]),  # two never fit
        TURN_DEADLINE_S,
        f"Other work has held the Ray resource {HEAD_RESOURCE} for {TURN_DEADLINE_S:.0f} s, and "
        "0.6 of it is needed to place the ranks.",
    )
    try:
        yield
    finally:
        remove_placement_group(turn)


def read_claims() -> dict[str, list[Claim]]:
    """By the id of their placement group. Call it in a turn."""
    claims = {}
    groups = placement_group_table()
    for key, record in kv_read(_NAMESPACE).items():
        if groups.get(key, {}).get("state", "REMOVED") == "REMOVED":
            kv_delete(_NAMESPACE, key)
        else:
            claims[key] = msgspec.json.decode(record, type=list[Claim])
    return claims


def write_claims(group: PlacementGroup, claims: Sequence[Claim]) -> None:
    kv_put(_NAMESPACE, group.id.hex(), msgspec.json.encode(claims))


def as_they_stand(hosts: Sequence[Host], without: Placement | None = None, server_id: str | None = None) -> list[Host]:
    """Were that placement given up, and had that server's models claimed nothing."""
    claims, free = read_claims(), count_free_slots()
    for claim in claims.pop(without.group.id.hex(), []) if without else []:
        free[claim.node_id] += len(claim.cards)
    others = [claim for of_group in claims.values() for claim in of_group if claim.server_id != server_id]
    return [host.beside(others, free[host.node_id]) for host in hosts]


async def _place_on(
    settings: Settings,
    operator: Mapping[str, str],
    device: DeviceKind,
    local_host: Host,
    hosts: Sequence[Host],
    *,
    may_crowd: bool,
) -> Placement:
    if device == "cpu":
        placements = place_on_cpus(hosts, settings, may_crowd=may_crowd)
        group = await reserve_bundles([(each.host, False) for each in placements])
    else:
        placements, group = await _take_cards(settings, operator, device, hosts)
    return complete(settings, operator, device, local_host, placements, group)


def complete(
    settings: Settings,
    operator: Mapping[str, str],
    device: DeviceKind,
    local_host: Host,
    placements: Sequence[RankPlacement],
    group: PlacementGroup,
    sharing: Sharing | None = None,
) -> Placement:
    """For ranks that have their devices. It claims those, so call it in a turn."""
    placements = [
        replace(
            each,
            is_distant=each.host.node_id != local_host.node_id,
            stage=stage_of(rank, settings.world_size, settings.pipeline_parallel_size),
        )
        for rank, each in enumerate(placements)
    ]
    server_id = sharing.server_id if sharing else ""
    if taken := _taken_by_others(placements, server_id):
        remove_placement_group(group)
        raise ConfigError(
            f"Another xpuray server in this Ray cluster uses {taken.card} on {taken.host.address}. "
            "Stop that server, or start this one again to place it on other cards."
        )
    write_claims(group, [replace(claim, server_id=server_id) for claim in claims_of(placements)])
    used = {each.host.node_id: each.host for each in placements}
    environments = environments_for(
        placements, operator, sees_group=settings.device_visibility == "group", shares_cpus=bool(sharing)
    )
    for host in used.values() if device == "xpu" else ():
        for warning in host.warnings:
            logger.warning("On %s: %s", host.address, warning)
    fallbacks = _fallbacks(settings, list(used.values()), device, operator)
    if device == "xpu" and settings.tensor_parallel_size > 1:
        fallbacks += tuple(
            f"expandable_segments is switched off in {name}, because it crashes oneCCL. Remove it from that variable."
            for name in without_expandable_segments(operator)
        )
    return Placement(
        device, used.get(local_host.node_id, local_host), tuple(placements), environments, fallbacks, group, sharing
    )


def _taken_by_others(placements: Sequence[RankPlacement], server_id: str) -> RankPlacement | None:
    """Ray does not hold the cards of several models while their front is replaced, or just after a host is back."""
    claims = (claim for of_group in read_claims().values() for claim in of_group if claim.server_id != server_id)
    taken = {(claim.node_id, card) for claim in claims for card in claim.cards}
    return next((each for each in placements if (each.host.node_id, str(each.card)) in taken), None)


async def _take_cards(
    settings: Settings, operator: Mapping[str, str], device: DeviceKind, hosts: Sequence[Host]
) -> tuple[list[RankPlacement], PlacementGroup]:
    sharing = settings.ranks_per_device
    shares = spread_ranks(hosts, device, settings, operator)
    # Of the ranks that share a card, the first one's bundle holds all of it.
    bundles = [
        (host, host.num_slots > 0 and local_rank % sharing == 0)
        for host, num_ranks in shares
        for local_rank in range(num_ranks)
    ]
    async with _masked_cards_held_back(settings, shares, device, operator) as held:
        group = await reserve_bundles(bundles)
    try:
        placements: list[RankPlacement] = []
        for host, num_ranks in shares:
            holders = range(len(placements), len(placements) + num_ranks, sharing)
            cards = host.unclaimed_cards(device, operator)
            if host.num_slots and len(holders) < len(host.allowed_cards(device, operator)):
                reserved = [await card_in(group, bundle, host, device) for bundle in holders]
                places = {card: place for place, card in enumerate(cards)}
                cards = sorted(filter(None, reserved), key=lambda card: places.get(card, len(places)))
            placements += [RankPlacement(host, card) for card in cards_by_rank(host, cards, num_ranks, settings)]
        if held:  # or the next in turn would take them for busy
            await asyncio.sleep(REPORT_LAG_S)
    except BaseException:
        remove_placement_group(group)
        raise
    return placements, group


async def reserve_bundles(bundles: Sequence[tuple[Host, bool]]) -> PlacementGroup:
    """Each bundle is given as its host and whether it holds a card. None holds CPUs: ranks may outnumber them."""
    group: PlacementGroup = placement_group(
        [{f"node:{host.address}": 0.001} | ({"GPU": 1} if holds_card else {}) for host, holds_card in bundles],
        bundle_label_selector=[{"ray.io/node-id": host.node_id} for host, _ in bundles],
    )
    return await _created(group, RESERVE_DEADLINE_S, f"Ray could not reserve the cards in {RESERVE_DEADLINE_S:.0f} s.")


async def _created(group: PlacementGroup, deadline_s: float, complaint: str) -> PlacementGroup:
    try:
        if not await asyncio.to_thread(group.wait, deadline_s):
            raise ConfigError(f"{complaint} See `ray status`.")
    except BaseException:
        remove_placement_group(group)
        raise
    return group


@asynccontextmanager
async def _masked_cards_held_back(
    settings: Settings, shares: Sequence[tuple[Host, int]], device: DeviceKind, operator: Mapping[str, str]
) -> AsyncIterator[Sequence[PlacementGroup]]:
    """Ray cannot be asked for a particular card, so the ones outside the operator's mask are taken meanwhile."""
    held: list[PlacementGroup] = []
    try:
        for host, num_ranks in shares:
            allowed = host.allowed_cards(device, operator)
            if len(allowed) >= host.num_slots:
                continue
            wanted = []
            for _ in range(host.num_free_slots):
                hold = await reserve_bundles([(host, True)])
                held.append(hold)
                if await card_in(hold, 0, host, device) in allowed:
                    wanted.append(hold)
            needed = count_cards_needed(num_ranks, settings.ranks_per_device)
            require_cards(device, needed, len(allowed), operator, len(allowed) - len(wanted), settings.size_flags)
            for hold in wanted:
                held.remove(hold)
                remove_placement_group(hold)
        yield held
    finally:
        for hold in held:
            remove_placement_group(hold)


async def card_in(group: PlacementGroup, bundle: int, host: Host, device: DeviceKind) -> Card | None:
    """None if Ray was told of more cards than the host has, and gave out one of those."""
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    task = ray.remote(num_cpus=0, num_gpus=1, max_calls=0, scheduling_strategy=strategy)(own_slot).remote()
    slot: int = await asyncio.wait_for(task, TASK_DEADLINE_S)
    cards = host.cards_of(device)
    return cards[slot] if slot < len(cards) else None


def _fallbacks(
    settings: Settings, hosts: Sequence[Host], device: DeviceKind, operator: Mapping[str, str]
) -> tuple[str, ...]:
    fallbacks = [
        f"Ray does not know of the cards on {host.address}, so they are used without being reserved. "
        "Start that node with --num-gpus."
        for host in hosts
        if device != "cpu" and not host.num_slots
    ]
    if len(hosts) > 1 and settings.pipeline_parallel_size == 1:
        scarce, addresses = "CPUs" if device == "cpu" else "cards", ", ".join(host.address for host in hosts)
        fallbacks.append(
            f"No host has enough free {scarce}, so the group spans {len(hosts)} hosts: {addresses}. "
            "With --pipeline-parallel-size in place of some --tensor-parallel-size, much less crosses the network."
        )
    if device == "xpu":
        fallbacks += [f"On {host.address}: {slowdown}" for host in hosts for slowdown in host.slowdowns]
    if device == "xpu" and SELECTOR_VARIABLE in operator:
        fallbacks.append(f"{SELECTOR_VARIABLE} is kept from the ranks. Choose cards with ZE_AFFINITY_MASK.")
    return tuple(fallbacks)
