"""This host's cards as hardware to plan for. It opens none of them."""

import shutil
import subprocess
from collections.abc import Mapping, Sequence

from xpuray.hardware.cards import NVIDIA_SMI_DEADLINE_S, Card, DeviceChoice, find_cards, resolve_device
from xpuray.hardware.planning.hardware import Hardware, Product, known_product, nvidia_product
from xpuray.hardware.sysfs import read_gpus
from xpuray_worker.config import ConfigError
from xpuray_worker.host_memory import host_memory_bytes


class UnknownCardError(ConfigError):
    def __init__(self, cause: str, cards: Sequence[Card]) -> None:
        super().__init__(f"{cause}. Give --cards {len(cards)} --device-memory SIZE.")
        self.cause = cause


def found_hardware(choice: DeviceChoice, environ: Mapping[str, str]) -> Hardware:
    """What `xpuray serve --device CHOICE` would run on."""
    kind = resolve_device(choice, environ)
    if kind == "cpu":
        notes = ("No card was found, so this is for the CPU. To plan for cards, name them: --cards 4xB60.",)
        return Hardware((Product("CPU", "cpu", host_memory_bytes()),), notes=notes if choice == "auto" else ())
    if not (cards := find_cards(kind, environ)):
        raise ConfigError(f"No {kind} card was found. See `xpuray doctor`, or name the cards: --cards 4xB60.")
    return Hardware(
        tuple(products_of(cards, environ)), mask_entries=tuple(card.uuid or card.mask_entry for card in cards)
    )


def products_of(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Product]:
    """For some of this host's cards, of one kind."""
    if not cards:
        return []
    return _intel_products(cards, environ) if cards[0].kind == "xpu" else _nvidia_products(cards, environ)


def _intel_products(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Product]:
    names = {gpu.pci_address: gpu.name for gpu in read_gpus(environ)}
    products = []
    for card in cards:
        if (product := known_product(names[card.pci_address])) is None:
            raise UnknownCardError(f"There are no figures for this host's {names[card.pci_address]}", cards)
        products.append(product)
    return products


def _nvidia_products(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Product]:
    program = shutil.which("nvidia-smi", path=environ.get("PATH")) or "nvidia-smi"
    command = [program, "--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_DEADLINE_S).stdout
    except subprocess.TimeoutExpired:
        raise UnknownCardError(f"nvidia-smi gave no answer in {NVIDIA_SMI_DEADLINE_S:.0f} s", cards) from None
    products = {}
    for row in (line.split(", ") for line in listing.splitlines()):
        if len(row) == 3 and row[2].isdecimal():
            known = known_product(row[1])
            rates = (known.bandwidth_bytes_s, known.flops_s) if known else ()
            products[row[0]] = nvidia_product(row[1], int(row[2]), *rates)
    if any(card.uuid not in products for card in cards):
        raise UnknownCardError("nvidia-smi does not give the memory of this host's cards", cards)
    return [products[card.uuid] for card in cards]
