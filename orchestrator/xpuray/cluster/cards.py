"""Finds this host's cards, numbered as their driver numbers them, without opening any."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xpuray_worker.config import ConfigError, DeviceKind

DeviceChoice = Literal["auto"] | DeviceKind

MASK_VARIABLES: dict[DeviceKind, str] = {"xpu": "ZE_AFFINITY_MASK", "cuda": "CUDA_VISIBLE_DEVICES"}
SYSROOT_VARIABLE = "XPURAY_SYSROOT"
NVIDIA_SMI_DEADLINE_S = 30.0

_VENDORS = {"xpu": "Intel", "cuda": "NVIDIA"}


@dataclass(frozen=True, order=True)
class Card:
    index: int
    kind: DeviceKind
    pci_address: str
    uuid: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"


def find_cards(kind: DeviceKind, environ: Mapping[str, str] = os.environ) -> list[Card]:
    """The cards of one kind that the mask in `environ` allows."""
    if kind == "cpu":
        return []
    cards = _intel_cards(environ) if kind == "xpu" else _nvidia_cards(environ)
    return apply_mask(cards, environ)


def resolve_device(choice: DeviceChoice, environ: Mapping[str, str] = os.environ) -> DeviceKind:
    return choose_device(choice, lambda kind: bool(find_cards(kind, environ)))


def choose_device(choice: DeviceChoice, has_cards: Callable[[DeviceKind], bool]) -> DeviceKind:
    return next(filter(has_cards, MASK_VARIABLES), "cpu") if choice == "auto" else choice


def apply_mask(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """Reads the mask for these cards, which are of one kind, as their driver would."""
    if not cards or (mask := environ.get(MASK_VARIABLES[cards[0].kind])) is None:
        return list(cards)
    entries = [entry.strip() for entry in mask.split(",") if entry.strip()]
    return _intel_subset(cards, entries) if cards[0].kind == "xpu" else _nvidia_subset(cards, entries)


def count_cards_needed(num_ranks: int, ranks_per_device: int) -> int:
    return -(-num_ranks // ranks_per_device)


def require_cards(kind: DeviceKind, needed: int, found: int, environ: Mapping[str, str], busy: int = 0) -> None:
    """Raises a `ConfigError` unless enough of the cards that were `found` are not `busy`."""
    if kind == "cpu" or needed <= found - busy:
        return
    variable = MASK_VARIABLES[kind]
    under = f" under {variable}={environ[variable]}" if variable in environ else ""
    taken = f", and other work in the Ray cluster holds {busy}" if busy else ""
    way_out = "Lower --tensor-parallel-size" if found > busy else "Check the driver and its device files"
    raise ConfigError(
        f"{needed} {_VENDORS[kind]} {'card is' if needed == 1 else 'cards are'} needed, "
        f"but {found} {'was' if found == 1 else 'were'} found{under}{taken}. {way_out}, or use --device cpu."
    )


def _intel_cards(environ: Mapping[str, str]) -> list[Card]:
    root = Path(environ.get(SYSROOT_VARIABLE, "/"))
    addresses = {
        (node / "device").resolve().name
        for node in (root / "sys/class/drm").glob("renderD*")
        if _is_intel_gpu(node / "device") and os.access(root / "dev/dri" / node.name, os.R_OK | os.W_OK)
    }
    ordered = sorted(addresses)
    if environ.get("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "0") == "0":
        ordered.sort(key=_is_integrated)
    return [Card(index, "xpu", address) for index, address in enumerate(ordered) if not _is_integrated(address)]


def _is_intel_gpu(device: Path) -> bool:
    try:
        vendor = (device / "vendor").read_text().strip()
    except OSError:
        return False
    return vendor == "0x8086" and (device / "driver").resolve().name in ("xe", "i915")


def _is_integrated(pci_address: str) -> bool:
    return pci_address == "0000:00:02.0"


def _intel_subset(cards: Sequence[Card], entries: list[str]) -> list[Card]:
    if not all(entry.isdecimal() for entry in entries):
        raise ConfigError(f"ZE_AFFINITY_MASK={','.join(entries)} cannot be used. Name whole cards, as in 0,1.")
    allowed = {int(entry) for entry in entries}
    return [card for card in cards if card.index in allowed or not allowed]  # an empty mask hides nothing


def _nvidia_cards(environ: Mapping[str, str]) -> list[Card]:
    # Containers often lack /proc/driver/nvidia/gpus, or list cards there that they cannot use.
    program = shutil.which("nvidia-smi", path=environ.get("PATH"))
    if program is None:
        return []
    command = [program, "--query-gpu=index,pci.bus_id,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=NVIDIA_SMI_DEADLINE_S).stdout
    except subprocess.TimeoutExpired:
        raise ConfigError(
            f"nvidia-smi gave no answer in {NVIDIA_SMI_DEADLINE_S:.0f} s. Check the driver, or use --device cpu."
        ) from None
    rows = [line.split(", ") for line in listing.splitlines()]
    return [Card(int(row[0]), "cuda", row[1], row[2]) for row in rows if len(row) == 3 and row[0].isdecimal()]


def _nvidia_subset(cards: Sequence[Card], entries: list[str]) -> list[Card]:
    chosen: list[Card] = []
    for entry in entries:
        if entry.startswith("MIG-"):
            raise ConfigError(f"CUDA_VISIBLE_DEVICES names the MIG slice {entry}. Name whole cards, as in 0,1.")
        named = [card for card in cards if entry == str(card.index) or card.uuid.startswith(entry)]
        chosen += [card for card in named[:1] if card not in chosen]
        if not named and not entry.isdecimal():  # as in CUDA, "-1" or any other bad entry ends the list
            break
    return chosen
