"""Decides how many ranks each host takes. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xpuray.cluster.cards import Card, apply_mask, count_cards_needed, require_cards
from xpuray_worker.config import DeviceKind


@dataclass(frozen=True)
class Host:
    """One Ray node."""

    node_id: str
    address: str
    python: str
    cores: tuple[tuple[int, ...], ...]  # the hardware threads of each physical core
    cpu_quota: int  # less than the number of cores in a container with a limit
    cards: tuple[Card, ...] = ()  # Ray's GPU slot i stands for the i-th card of a kind
    num_slots: int = 0  # 0 where Ray was not told of the cards, and so cannot reserve them
    num_free_slots: int = 0

    def cards_of(self, kind: DeviceKind) -> list[Card]:
        return [card for card in self.cards if card.kind == kind][: self.num_slots or None]

    def allowed_cards(self, kind: DeviceKind, operator: Mapping[str, str]) -> list[Card]:
        return apply_mask(self.cards_of(kind), operator)

    def count_free_cards(self, kind: DeviceKind, operator: Mapping[str, str]) -> int:
        allowed = len(self.allowed_cards(kind, operator))
        return min(allowed, self.num_free_slots) if self.num_slots else allowed


@dataclass(frozen=True)
class Seat:
    """Where one rank runs."""

    host: Host
    card: Card | None = None


def spread_ranks(
    hosts: Sequence[Host], kind: DeviceKind, num_ranks: int, ranks_per_device: int, operator: Mapping[str, str]
) -> list[tuple[Host, int]]:
    """The fewest hosts that hold the group, with the ranks on each. Among equals, the earlier host wins."""
    if kind == "cpu":
        return [(next((host for host in hosts if host.cpu_quota), hosts[0]), num_ranks)]
    free = {host: host.count_free_cards(kind, operator) for host in hosts}
    found = sum(len(host.allowed_cards(kind, operator)) for host in hosts)
    needed = count_cards_needed(num_ranks, ranks_per_device)
    require_cards(kind, needed, found, operator, busy=found - sum(free.values()))
    shares = []
    for host in sorted(hosts, key=lambda host: -min(free[host], needed)):
        if share := min(num_ranks, free[host] * ranks_per_device):
            shares.append((host, share))
            num_ranks -= share
    return shares
