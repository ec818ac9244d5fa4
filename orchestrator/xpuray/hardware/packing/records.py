"""What there is, what each model needs, and where each goes. Pure."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """A card, or the part of a host's memory that is for the models on its CPU."""

    host: str
    card: str | None  # as in xpu:0
    memory_bytes: int
    product: str = "CPU"

    @property
    def is_cpu(self) -> bool:
        return self.card is None


@dataclass(frozen=True)
class Needs:
    """Bytes are a rank's share, with its runtime. It treats that share as it would a card of that size."""

    name: str
    least_bytes: int
    wanted_bytes: int = 0  # if it needs more for its drafter, its vision tower or its whole batch
    most_bytes: int | None = None  # beyond which it has no use for memory
    card_share: float | None = None  # if the operator has chosen how much of a card it gets
    stage_size: int = 1
    num_stages: int = 1
    num_replicas: int = 1
    on_cpu: bool = False
    on_demand: bool = False
    has_host_cache: bool = False

    @property
    def world_size(self) -> int:
        return self.stage_size * self.num_stages

    def bytes_on(self, place: Place, *, is_generous: bool = False) -> int:
        if self.card_share is not None:
            return max(self.least_bytes, int(self.card_share * place.memory_bytes))
        return max(self.least_bytes, self.wanted_bytes * is_generous)


@dataclass(frozen=True)
class Share:
    place: Place
    num_bytes: int


@dataclass(frozen=True)
class Assignment:
    needs: Needs
    replicas: tuple[tuple[Share, ...], ...]  # each by rank

    @property
    def shares(self) -> Iterator[Share]:
        return (share for replica in self.replicas for share in replica)

    @property
    def bytes_by_place(self) -> Counter[Place]:
        held: Counter[Place] = Counter()
        for share in self.shares:
            held[share.place] += share.num_bytes
        return held


@dataclass(frozen=True)
class Packing:
    places: tuple[Place, ...]
    assignments: Mapping[str, Assignment]  # by the model's first name, in the order of the list

    @property
    def on_cpu(self) -> set[str]:
        return {name for name, each in self.assignments.items() if each.needs.on_cpu}

    def fits(self, names: Collection[str]) -> bool:
        """Whether these on-demand models may be loaded at once, beside all that are always loaded."""
        held: Counter[Place] = Counter()
        for name, each in self.assignments.items():
            if name in names or not each.needs.on_demand:
                held += each.bytes_by_place
        return all(num_bytes <= place.memory_bytes for place, num_bytes in held.items())

    def displaces(self, name: str) -> list[str]:
        """The models that can never be loaded beside this one."""
        return [other for other in self.assignments if not self.fits({name, other})]

    def takes_turns(self, name: str) -> bool:
        """Also where any two would fit, and not all."""
        own = self.assignments[name]
        return own.needs.on_demand and any(
            sum(self.held_on(place).values()) > place.memory_bytes for place in own.bytes_by_place
        )

    def held_on(self, place: Place) -> dict[str, int]:
        """By model, whether it is loaded or not."""
        return {name: held for name, each in self.assignments.items() if (held := each.bytes_by_place[place])}

    def has_whole_cards(self, name: str, replica: int) -> bool:
        """It then sizes its cache as a server's only model does."""
        own = self.assignments[name]
        places = [share.place for share in own.replicas[replica]]
        is_limited = own.needs.on_cpu or own.needs.card_share is not None
        return not is_limited and all(len(self.held_on(place)) == 1 for place in places)

    def count_ranks(self, host: str) -> int:
        return sum(share.place.host == host for each in self.assignments.values() for share in each.shares)

    def part_of_host_cache(self, name: str, host: str) -> float:
        """The models that keep a cache in a host's memory divide it as they do its cards."""
        weights = {
            other: sum(share.num_bytes for share in each.shares if share.place.host == host)
            for other, each in self.assignments.items()
            if each.needs.has_host_cache
        }
        return weights.get(name, 0) / max(1, sum(weights.values()))
