"""Says in the log when another layout of a group's cards would be much faster. `hardware.planning` judges that."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from xpuray.config.settings import Settings
from xpuray.hardware.planning.hardware import Product, known_product
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.protocol.messages import Ready

Ranks = Sequence[tuple[RankPlacement, Ready]]

logger = logging.getLogger(__name__)


def log_better_layout(settings: Settings, ranks: Ranks) -> None:
    """For a group that serves already. It blocks for up to a second, and raises nothing."""
    try:
        if ranks and (advice := _advice(settings, ranks)):
            logger.warning("%s", advice)
    except Exception as error:
        logger.info("Other layouts of the cards were not compared: %s", error)


def _advice(settings: Settings, ranks: Ranks) -> str | None:
    _, ready = ranks[0]
    if ready.capacity.pools:  # the advice is about decoding
        return None
    if ready.link is None or settings.ranks_per_device > 1 or not (hosts := _arc_cards(ranks)):
        return None
    # Imported late, because the hub's library reads HF_* on import.
    from xpuray.hardware.planning.advice import advise
    from xpuray_worker.loading.checkpoint import locate, read_config
    from xpuray_worker.loading.drafters import search_drafter
    from xpuray_worker.models import read_architecture

    folder = locate(settings.model, settings.revision, weights=False, download_dir=settings.download_dir)
    architecture, config = read_architecture(read_config(folder, settings.hf_overrides)), settings.engine_config("xpu")
    speculation, found = ready.capacity.speculation, None
    if speculation and speculation.drafter:
        found = search_drafter(config.replace(load_format="dummy"), architecture, folder, 1).found
    return advise(config, architecture, found.architecture if found else None, hosts, ready)


def _arc_cards(ranks: Ranks) -> list[list[Product]]:
    """Those of each host, with the memory that their ranks found. Empty unless all are known."""
    hosts: dict[str, dict[str, Product]] = {each.host.node_id: {} for each, _ in ranks}
    cards = [(each.card, each.host, own) for each, own in ranks if each.card]
    for card, host, own in sorted(cards, key=lambda each: each[0]):
        name = next((gpu.name for gpu in host.gpus if gpu.pci_address == card.pci_address), "")
        if (product := known_product(name)) is None:
            return []
        hosts[host.node_id][str(card)] = replace(product, memory_bytes=own.memory[1]) if own.memory else product
    return [list(own.values()) for own in hosts.values() if own]
