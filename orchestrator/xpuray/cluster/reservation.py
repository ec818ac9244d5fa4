"""Packs a server's models on the cluster, and keeps their cards from other work for as long as the server runs.

The front holds the cards, and no rank runs in what it holds. The packing is kept in Ray's head. So the front or a
model's replica can be replaced, and the others notice nothing.
"""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from xpuray.cluster.hosts import HostInventory, living_nodes, run_on
from xpuray.cluster.layout import require_usable
from xpuray.cluster.lease import Record, forget_others, read_record, write_record
from xpuray.cluster.placement import (
    REPORT_LAG_S,
    as_they_stand,
    card_in,
    read_claims,
    reserve_bundles,
    turn_to_place,
    write_claims,
)
from xpuray.config.models import Model
from xpuray.hardware.cards import Card, choose_device
from xpuray.hardware.host import Claim, Host
from xpuray.hardware.packing.drawing import draw
from xpuray.hardware.packing.needs import Description, device_of
from xpuray.hardware.packing.planning import Offer, plan_server
from xpuray.hardware.packing.records import Packing
from xpuray.hardware.packing.this_host import describe_all, offer_of
from xpuray_worker.config import ConfigError, DeviceKind

ROUND_S = 10.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Hold:
    host: Host
    card: Card | None  # None if Ray was told of more cards than the host has
    group: PlacementGroup


class Reservation:
    _record: Record

    def __init__(self, server_id: str, models: Sequence[Model], operator: Mapping[str, str]) -> None:
        self._server_id, self._models, self._operator = server_id, models, operator
        self._inventory = HostInventory(device_of(models))
        self._anchor: PlacementGroup | None = None  # tells other servers that the record is in use
        self._holds: list[_Hold] = []
        self._missing: set[tuple[str, str]] = set()  # of which the log has told
        self._rounds: asyncio.Task[None] | None = None

    @property
    def packing(self) -> Packing:
        return self._record.packing

    @property
    def drawing(self) -> str:
        return self._record.drawing

    async def open(self) -> None:
        earlier = read_record(self._server_id)
        descriptions = [] if isinstance(earlier, Record) else await asyncio.to_thread(describe_all, self._models)
        hosts = await self._inventory.hosts()
        async with turn_to_place():
            self._anchor = await reserve_bundles([(hosts[0], False)])
            write_claims(self._anchor, [Claim(hosts[0].node_id, server_id=self._server_id)])
            forget_others({claim.server_id for claims in read_claims().values() for claim in claims})
            if isinstance(earlier, Record):
                self._record = earlier
            else:
                self._record = await self._pack(descriptions, hosts)
                await self._keep_wanted()
            write_record(self._server_id, self._record)
        await self._renew()
        self._rounds = asyncio.create_task(self._make_rounds())

    def release(self) -> None:
        if self._rounds:
            self._rounds.cancel()
        for group in filter(None, [*(hold.group for hold in self._holds), self._anchor]):
            remove_placement_group(group)
        self._holds, self._anchor = [], None

    async def _pack(self, descriptions: Sequence[Description], hosts: Sequence[Host]) -> Record:
        operator = self._operator
        device = choose_device(
            device_of(self._models), lambda kind: any(host.allowed_cards(kind, operator) for host in hosts)
        )
        by_address = {host.address: host for host in reversed(hosts)}
        hosts = [host for host in hosts if by_address[host.address] is host]
        await self._hold_free_cards(hosts, device)
        offers = await asyncio.gather(*(self._offer(host, device) for host in hosts))
        try:
            plan = await asyncio.to_thread(plan_server, descriptions, offers, device)
        except ConfigError as error:
            found = sum(len(host.allowed_cards(device, operator)) for host in hosts)
            busy = found - sum(len(offer.cards) for offer in offers)
            taken = f" Other work in the Ray cluster holds {busy} of its {found} cards." if busy else ""
            raise ConfigError(f"{error}{taken}") from None
        record = Record(plan.packing, device, tuple(hosts), draw(plan))
        for address in {address for address, _ in _wanted(record)}:
            require_usable(by_address[address], device, operator)
        return record

    async def _offer(self, host: Host, device: DeviceKind) -> Offer:
        held = [hold.card for hold in self._holds if hold.host.node_id == host.node_id]
        cards = [card for card in host.allowed_cards(device, self._operator) if card in held]
        offer = await run_on(host.node_id, lambda: offer_of(host.address, cards, os.environ))
        return replace(offer, has_cpus=host.cpu_quota > 0)

    async def _hold_free_cards(self, hosts: Sequence[Host], device: DeviceKind) -> None:
        """Ray cannot be asked for a particular card, so all are taken, and then some are given back."""
        for host in as_they_stand(hosts, server_id=self._server_id) if device != "cpu" else ():
            held = [hold.card for hold in self._holds if hold.host.node_id == host.node_id]
            unclaimed = [card for card in host.unclaimed_cards(device, self._operator) if card not in held]
            for index in range(host.num_free_slots if host.num_slots else len(unclaimed)):
                group = await reserve_bundles([(host, host.num_slots > 0)])
                self._holds.append(_Hold(host, None, group))
                card = await card_in(group, 0, host, device) if host.num_slots else unclaimed[index]
                self._holds[-1] = _Hold(host, card if card in unclaimed else None, group)

    async def _keep_wanted(self) -> None:
        wanted, living = _wanted(self._record), {node["NodeID"] for node in living_nodes()}
        kept = [each for each in self._holds if (each.host.address, str(each.card)) in wanted]
        kept = [each for each in kept if each.host.node_id in living]
        dropped, self._holds = [each for each in self._holds if each not in kept], kept
        for hold in kept:
            write_claims(hold.group, [Claim(hold.host.node_id, (str(hold.card),), server_id=self._server_id)])
        for hold in dropped:
            remove_placement_group(hold.group)
        if dropped:  # or the next in turn would take them for busy
            await asyncio.sleep(REPORT_LAG_S)

    async def _renew(self) -> None:
        """Takes the cards that are not held: after the front was replaced, or when a lost host is back."""
        living = {node["NodeID"]: node["NodeManagerAddress"] for node in living_nodes()}
        held = {(each.host.address, str(each.card)) for each in self._holds if each.host.node_id in living}
        if addresses := {address for address, _ in _wanted(self._record) - held} & set(living.values()):
            hosts = [host for host in await self._inventory.hosts() if host.address in addresses]
            async with turn_to_place():
                try:
                    await self._hold_free_cards(hosts, self._record.device)
                finally:
                    await self._keep_wanted()
            held = {(each.host.address, str(each.card)) for each in self._holds}
            missing = {each for each in _wanted(self._record) - held if each[0] in addresses}
            for address, card in sorted(missing - self._missing):
                logger.warning(
                    "Other work in Ray has taken %s on %s, which models use. See `ray status`.", card, address
                )
            self._missing = missing

    async def _make_rounds(self) -> None:
        while _wanted(self._record):
            await asyncio.sleep(ROUND_S)
            try:
                await self._renew()
            except (ConfigError, TimeoutError, ray.exceptions.RayError) as error:
                logger.warning("Some of the models' cards could not be reserved in Ray again: %s", error)


async def reserve(server_id: str, models: Sequence[Model], operator: Mapping[str, str]) -> Reservation:
    """Raises a `ConfigError` if the models do not fit, and so does each model's replica that waits for its cards."""
    reservation = Reservation(server_id, models, operator)
    try:
        await reservation.open()
    except BaseException as error:
        reservation.release()
        if isinstance(error, ConfigError) and not isinstance(read_record(server_id), Record):
            write_record(server_id, str(error))
        raise
    return reservation


def _wanted(record: Record) -> set[tuple[str, str]]:
    """Each card by its host's address and its name."""
    shares = (share for each in record.packing.assignments.values() for share in each.shares)
    return {(share.place.host, share.place.card) for share in shares if share.place.card}
