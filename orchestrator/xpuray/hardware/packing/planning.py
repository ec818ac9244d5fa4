"""From the entries of a list of models, and what the hosts offer, to a packing and what each model gets by it. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from xpuray.hardware.packing.needs import Description, Forecast, Sizing
from xpuray.hardware.packing.records import Assignment, Packing, Place
from xpuray.hardware.packing.search import NoRoomError, pack
from xpuray.hardware.planning.hardware import Product
from xpuray_worker.config import ConfigError, DeviceKind

CPU_MEMORY_SHARE = 0.75  # the rest is for Ray, the API's processes, spare ranks and the system


@dataclass(frozen=True)
class Offer:
    """What one host has for this server."""

    host: str
    cards: Mapping[str, Product]  # by their names, as in xpu:0
    memory_bytes: int
    has_cpus: bool = True


@dataclass(frozen=True)
class ServerPlan:
    packing: Packing
    forecasts: Mapping[str, Forecast]  # by model, of its first replica


def plan_server(descriptions: Sequence[Description], offers: Sequence[Offer], device: DeviceKind) -> ServerPlan:
    """`device` is the kind of the cards, or the CPU if there are none. Raises a `NoRoomError` if they do not fit."""
    limit = descriptions[0].model.settings.cpu_memory_limit
    places = [Place(each.host, name, own.memory_bytes, own.name) for each in offers for name, own in each.cards.items()]
    for offer in [each for each in offers if each.has_cpus] or offers[:1]:
        usable = min(limit, offer.memory_bytes) if limit else int(CPU_MEMORY_SHARE * offer.memory_bytes)
        places.append(Place(offer.host, None, usable))
    cards = [card for offer in offers for card in offer.cards.values()]
    sizings, needs = {}, []
    for description in descriptions:
        model = description.model
        with naming(model.name):
            sizing = (
                Sizing(description, "cpu", []) if model.settings.device == "cpu" else Sizing(description, device, cards)
            )
            needs.append(sizing.needs(min(offer.memory_bytes for offer in offers)))
        sizings[model.name] = sizing
    packing, forecasts = pack(places, needs), {}
    for name, assignment in packing.assignments.items():
        _check_card_share(assignment)
        is_whole = packing.has_whole_cards(name, 0)
        shares = [each.place.memory_bytes if is_whole else each.num_bytes for each in assignment.replicas[0]]
        with naming(name):
            forecasts[name] = sizings[name].forecast(*shares)
    return ServerPlan(packing, forecasts)


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _check_card_share(assignment: Assignment) -> None:
    needs = assignment.needs
    smallest = min(share.place.memory_bytes for share in assignment.shares)
    if needs.card_share is not None and (given := needs.card_share * smallest) < needs.least_bytes:
        raise NoRoomError(
            f"{needs.name} needs {needs.least_bytes / 2**30:.1f} GiB of a card, and its gpu_memory_utilization gives "
            f"it {given / 2**30:.1f}. Raise that or leave it out, or lower max_model_len."
        )
