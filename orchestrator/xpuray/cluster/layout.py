"""Decides how many ranks each host takes, beside the groups that are there already, and which card each has. Pure.

A pipeline's stage stays on one host, since its ranks meet in every layer, and stages meet only once in a step.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from xpuray.config.settings import Settings
from xpuray.hardware.cards import Card, count_cards_needed, group_by_model, number_tiles, require_cards
from xpuray.hardware.host import NUMBERING_VARIABLES, Claim, Host
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.config import ConfigError, DeviceKind


def claims_of(placements: Sequence[RankPlacement]) -> list[Claim]:
    claims = []
    for host, neighbours in itertools.groupby(placements, lambda placement: placement.host):
        here = list(neighbours)
        cards = tuple(dict.fromkeys(str(placement.card) for placement in here if placement.card))
        claims.append(Claim(host.node_id, cards, 0 if cards else len(here), here[0].partition))
    return claims


def place_on_cpus(hosts: Sequence[Host], settings: Settings, *, may_crowd: bool = True) -> list[RankPlacement]:
    """For one replica. A host's cores are cut into a partition for each group that it can expect."""
    planned = [replace(host, claims=()) for host in hosts]
    for _ in range(settings.data_parallel_size):
        claims = [Claim(host.node_id, (), share) for host, share in _spread_on_cpus(planned, settings)]
        planned = [host.beside([*host.claims, *claims], 0) for host in planned]
    num_partitions = {host.node_id: max(1, len(host.claims)) for host in planned}
    placements = []
    for host, share in _spread_on_cpus(hosts, settings, may_crowd=may_crowd):
        taken = {claim.partition for claim in host.claims if claim.num_cpu_ranks}
        partition = next(partition for partition in itertools.count() if partition not in taken)
        placements += [RankPlacement(host, None, partition, num_partitions[host.node_id])] * share
    return placements


def spread_ranks(
    hosts: Sequence[Host], kind: DeviceKind, settings: Settings, operator: Mapping[str, str]
) -> list[tuple[Host, int]]:
    """The fewest hosts whose cards hold the group, with the ranks on each. Among equals, the earlier host wins."""
    if kind == "xpu":
        for host in hosts:
            _require_same_numbering(host, operator)
    free = {host: host.count_free_cards(kind, operator) for host in hosts}
    found = sum(len(host.allowed_cards(kind, operator)) for host in hosts)
    needed = count_cards_needed(settings.world_size, settings.ranks_per_device)
    require_cards(kind, needed, found, operator, found - sum(free.values()), settings.size_flags)
    room = {host: _in_whole_stages(free[host] * settings.ranks_per_device, settings) for host in hosts}
    if sum(room.values()) < settings.world_size:
        counts = ", ".join(f"{count} on {host.address}" for host, count in free.items() if count)
        raise ConfigError(
            f"The {settings.tensor_parallel_size} ranks of a stage must be on one host, and the free cards ({counts}) "
            f"hold {sum(room.values()) // settings.tensor_parallel_size} of the {settings.pipeline_parallel_size} "
            f"stages. Use {_flags_that_fit(list(free.values()), settings)}."
        )
    shares = _fill(room, hosts, settings)
    for host, _ in shares:
        require_usable(host, kind, operator)
    return shares


def require_usable(host: Host, kind: DeviceKind, operator: Mapping[str, str]) -> None:
    if kind == "xpu":
        _require_same_numbering(host, operator)
        if host.faults:
            raise ConfigError("\n".join([f"The Intel cards on {host.address} cannot be used.", *host.faults]))


def cards_by_rank(host: Host, cards: Sequence[Card], num_ranks: int, settings: Settings) -> list[Card]:
    """For the ranks on one host. The first of `cards` runs its earliest stage, whose ranks come last."""
    taken = [cards[place // settings.ranks_per_device] for place in range(num_ranks)]
    if settings.pipeline_parallel_size == 1:
        return taken
    models = {gpu.pci_address: gpu.name for gpu in host.gpus}
    stages = group_by_model([models.get(card.pci_address) for card in taken], settings.tensor_parallel_size)
    return [taken[place] for stage in reversed(stages) for place in stage]


def _in_whole_stages(num_ranks: int, settings: Settings) -> int:
    return num_ranks - num_ranks % settings.tensor_parallel_size if settings.pipeline_parallel_size > 1 else num_ranks


def _flags_that_fit(free: Sequence[int], settings: Settings) -> str:
    """For the shortest pipeline of as many ranks that hosts with these free cards hold."""
    total, rooms = settings.world_size, [count * settings.ranks_per_device for count in free]
    size = max(
        size
        for size in range(1, settings.tensor_parallel_size)
        if total % size == 0 and sum(room // size for room in rooms) >= total // size
    )
    return f"--tensor-parallel-size {size} --pipeline-parallel-size {total // size}"


def _fill(room: Mapping[Host, int], hosts: Sequence[Host], settings: Settings) -> list[tuple[Host, int]]:
    """The fewest hosts, in the order of their ranks. Among equals, the earlier one in `room` is taken."""
    shares: dict[Host, int] = {}
    while num_left := settings.world_size - sum(shares.values()):
        takes = {host: min(count, num_left) for host, count in room.items() if host not in shares}
        host = max(takes, key=takes.__getitem__)
        shares[host] = takes[host]
    # The first of `hosts` is the replica's, which rank 0 talks to in every step.
    order = hosts if settings.pipeline_parallel_size > 1 else shares
    return [(host, shares[host]) for host in order if host in shares]


def _spread_on_cpus(hosts: Sequence[Host], settings: Settings, *, may_crowd: bool = True) -> list[tuple[Host, int]]:
    """One group's ranks outnumber a host's CPUs only where all the hosts together have too few."""
    num_ranks = settings.world_size
    free = {host: host.cpu_quota if may_crowd else max(0, host.cpu_quota - host.num_cpu_ranks) for host in hosts}
    by_load = sorted(hosts, key=lambda host: host.num_cpu_ranks / host.cpu_quota if host.cpu_quota else math.inf)
    room = {host: _in_whole_stages(free[host], settings) for host in by_load}
    if sum(room.values()) < num_ranks:
        if not may_crowd:
            where = "" if room == free else " on hosts that hold a whole stage"
            raise ConfigError(f"The group needs {num_ranks} of Ray's CPUs, with {sum(room.values())} free{where}.")
        return [(by_load[0], num_ranks)]
    return _fill(room, hosts, settings)


def _require_same_numbering(host: Host, operator: Mapping[str, str]) -> None:
    """The node numbered its cards under its own variables, and the ranks will read those numbers under ours."""
    own = dict(host.numbering)
    for name in NUMBERING_VARIABLES:
        if name in operator and number_tiles(host.gpus, own | {name: operator[name]}) != number_tiles(host.gpus, own):
            raise ConfigError(
                f"{name}={operator[name]} renumbers the cards on {host.address}, whose Ray node was started "
                "under another value. Give `ray start` the same one, or unset it here."
            )
