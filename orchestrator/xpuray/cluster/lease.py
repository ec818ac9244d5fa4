"""How one of a server's several models finds the cards that were reserved for it, and places its group on them."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from xpuray.cluster.hosts import HostInventory, living_nodes, own_node_id
from xpuray.cluster.placement import Placement, Sharing, complete, reserve_bundles, turn_to_place
from xpuray.cluster.ray_internals import kv_delete, kv_put, kv_read
from xpuray.config.settings import Settings
from xpuray.hardware.host import Host
from xpuray.hardware.packing.records import Packing, Share
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.config import ConfigError, DeviceKind

PACKING_DEADLINE_S = 900.0  # it may wait for its turn, and for every model's config from the hub
POLL_S = 0.25

_NAMESPACE = "xpuray-packings"


@dataclass(frozen=True)
class Lease:
    server_id: str
    model: str


@dataclass(frozen=True)
class Record:
    """What a server's front has decided."""

    packing: Packing
    device: DeviceKind  # of the models that are not on the CPU
    hosts: tuple[Host, ...]
    drawing: str


def read_record(server_id: str) -> Record | str | None:
    """A text says why the models do not fit."""
    data = kv_read(_NAMESPACE).get(server_id)
    record: Record | str | None = msgspec.json.decode(data, type=Record | str) if data else None
    return record


def write_record(server_id: str, record: Record | str) -> None:
    kv_put(_NAMESPACE, server_id, msgspec.json.encode(record))


def forget_others(running: Collection[str]) -> None:
    """A record outlasts its front, which may only be being replaced. So the next server to start removes it."""
    for server_id in kv_read(_NAMESPACE).keys() - set(running):
        kv_delete(_NAMESPACE, server_id)


async def place_leased(
    settings: Settings,
    operator: Mapping[str, str],
    lease: Lease,
    replica: int,
    inventory: HostInventory,
    hosts: Sequence[Host] | None = None,
) -> Placement:
    """Always on the same cards. Raises a `ConfigError` while one of their hosts is not among `hosts`, or is gone."""
    record = await _wait_for_record(lease.server_id)
    packing, assignment = record.packing, record.packing.assignments[lease.model]
    shares, device = assignment.replicas[replica], "cpu" if assignment.needs.on_cpu else record.device
    addresses = {share.place.host for share in shares}
    if hosts is None:  # to look at a host again would run the doctor on cards that are in use
        living = {node["NodeID"] for node in living_nodes()}
        is_as_packed = all(host.node_id in living for host in record.hosts if host.address in addresses)
        hosts = record.hosts if is_as_packed else await inventory.hosts()
    by_address = {host.address: host for host in reversed(hosts)}
    partitions = [own[0].place for own in assignment.replicas]
    ranks = [
        replace(_rank_on(share, by_address, device), num_partitions=max(1, partitions.count(share.place)))
        for share in shares
    ]
    sharing = Sharing(
        lease.server_id,
        lease.model,
        memory_bytes=() if packing.has_whole_cards(lease.model, replica) else tuple(each.num_bytes for each in shares),
        host_cache_parts={address: packing.part_of_host_cache(lease.model, address) for address in addresses},
        num_other_ranks={
            address: packing.count_ranks(address) - sum(each.place.host == address for each in assignment.shares)
            for address in addresses
        },
    )
    local_host = next((host for host in hosts if host.node_id == own_node_id()), record.hosts[0])
    async with turn_to_place():
        group = await reserve_bundles([(each.host, False) for each in ranks])
        return complete(settings, operator, device, local_host, ranks, group, sharing)


def _rank_on(share: Share, hosts: Mapping[str, Host], device: DeviceKind) -> RankPlacement:
    place = share.place
    if (host := hosts.get(place.host)) is None:
        raise ConfigError(
            f"The model's place is on {place.host}, which cannot be used. Bring that host back, or start the server "
            "again to place all models anew."
        )
    card = next((card for card in host.cards_of(device) if str(card) == place.card), None)
    if card is None and not place.is_cpu:
        raise ConfigError(f"The model's card {place.card} is no longer on {place.host}. Start the server again.")
    return RankPlacement(host, card)


async def _wait_for_record(server_id: str) -> Record:
    try:
        async with asyncio.timeout(PACKING_DEADLINE_S):
            while (record := read_record(server_id)) is None:
                await asyncio.sleep(POLL_S)
    except TimeoutError:
        raise ConfigError(
            f"The server's front has not placed the models in {PACKING_DEADLINE_S:.0f} s. See `serve status`."
        ) from None
    if isinstance(record, str):
        raise ConfigError(record)
    return record
