"""What one host has for ranks to run on, and how much of it other groups have taken. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xpuray.hardware.cards import HIERARCHY_VARIABLE, ORDER_VARIABLE, Card, apply_mask
from xpuray.hardware.sysfs import IntelGpu
from xpuray_worker.config import DeviceKind

NUMBERING_VARIABLES = (HIERARCHY_VARIABLE, ORDER_VARIABLE)


@dataclass(frozen=True)
class Claim:
    """What one group has on one node."""

    node_id: str
    cards: tuple[str, ...] = ()
    num_cpu_ranks: int = 0
    partition: int = 0
    server_id: str = ""  # of a server with several models, whose groups may claim the same card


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
    gpus: tuple[IntelGpu, ...] = ()
    numbering: tuple[tuple[str, str], ...] = ()  # the node's own values of NUMBERING_VARIABLES
    faults: tuple[str, ...] = ()  # what would stop a rank on one of its Intel cards, each with its fix
    claims: tuple[Claim, ...] = ()  # of other groups
    fingerprint: tuple[str, ...] = ()  # of its kernel, drivers and packages
    slowdowns: tuple[str, ...] = ()  # what keeps its Intel cards from the fast path, each with its fix
    warnings: tuple[str, ...] = ()  # the doctor's other findings about them

    @property
    def num_cpu_ranks(self) -> int:
        return sum(claim.num_cpu_ranks for claim in self.claims)

    def cards_of(self, kind: DeviceKind) -> list[Card]:
        return [card for card in self.cards if card.kind == kind][: self.num_slots or None]

    def allowed_cards(self, kind: DeviceKind, operator: Mapping[str, str]) -> list[Card]:
        return apply_mask(self.cards_of(kind), operator)

    def unclaimed_cards(self, kind: DeviceKind, operator: Mapping[str, str]) -> list[Card]:
        claimed = {card for claim in self.claims for card in claim.cards}
        return [card for card in self.allowed_cards(kind, operator) if str(card) not in claimed]

    def count_free_cards(self, kind: DeviceKind, operator: Mapping[str, str]) -> int:
        unclaimed = len(self.unclaimed_cards(kind, operator))
        return min(unclaimed, self.num_free_slots) if self.num_slots else unclaimed

    def beside(self, claims: Sequence[Claim], reported_free_slots: int) -> "Host":
        """Ray's report lags behind its reservations, and the claims do not."""
        here = tuple(claim for claim in claims if claim.node_id == self.node_id)
        unclaimed_slots = max(0, self.num_slots - len({card for claim in here for card in claim.cards}))
        return replace(self, claims=here, num_free_slots=min(reported_free_slots, unclaimed_slots))
