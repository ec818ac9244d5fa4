"""What this host offers to a list of models, and their plan on it. It opens no card."""

from collections.abc import Mapping, Sequence

from xpuray.config.models import Model
from xpuray.hardware.cards import Card, find_cards, require_cards, resolve_device
from xpuray.hardware.packing.describing import describe
from xpuray.hardware.packing.needs import Description, device_of
from xpuray.hardware.packing.planning import Offer, ServerPlan, naming, plan_server
from xpuray.hardware.planning.finding import UnknownCardError, products_of
from xpuray_worker.config import ConfigError
from xpuray_worker.host_memory import host_memory_bytes

THIS_HOST = "localhost"


def describe_all(models: Sequence[Model]) -> list[Description]:
    descriptions = []
    for model in models:
        with naming(model.name):
            descriptions.append(describe(model))
    return descriptions


def offer_of(host: str, cards: Sequence[Card], environ: Mapping[str, str]) -> Offer:
    """Call it on that host."""
    try:
        products = products_of(cards, environ)
    except UnknownCardError as error:
        raise ConfigError(
            f"{error.cause}, so it cannot be divided among models. Leave that card out of the device mask, "
            "or serve one model."
        ) from None
    return Offer(host, dict(zip(map(str, cards), products, strict=True)), host_memory_bytes())


def pack_here(models: Sequence[Model], environ: Mapping[str, str]) -> ServerPlan:
    device = resolve_device(device_of(models), environ)
    cards = find_cards(device, environ)
    require_cards(device, 1, len(cards), environ)
    return plan_server(describe_all(models), [offer_of(THIS_HOST, cards, environ)], device)
