"""Finds this host's cards, numbered as their driver numbers them, without opening any."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from xpuray.hardware.sysfs import IntelGpu, read_gpus
from xpuray_worker.config import ConfigError, DeviceKind

DeviceChoice = Literal["auto"] | DeviceKind

MASK_VARIABLES: dict[DeviceKind, str] = {"xpu": "ZE_AFFINITY_MASK", "cuda": "CUDA_VISIBLE_DEVICES"}
HIERARCHY_VARIABLE = "ZE_FLAT_DEVICE_HIERARCHY"
HIERARCHIES = ("FLAT", "COMPOSITE", "COMBINED")
ORDER_VARIABLE = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
NVIDIA_SMI_DEADLINE_S = 30.0

_VENDORS = {"xpu": "Intel", "cuda": "NVIDIA"}


@dataclass(frozen=True, order=True)
class Card:
    """What one rank runs on: a card, or one tile of a card that has several."""

    index: int
    kind: DeviceKind
    pci_address: str
    uuid: str = ""
    is_integrated: bool = False
    tile: int | None = None  # where `index` counts whole cards and this card has several tiles
    hierarchy: str = ""  # under which it was numbered; empty on a host without tiles, where all agree
    flat_index: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.mask_entry}"

    @property
    def mask_entry(self) -> str:
        return str(self.index) if self.tile is None else f"{self.index}.{self.tile}"

    def mask_variables(self, visible: Sequence["Card"]) -> dict[str, str]:
        """What shows a process on this card the `visible` ones, each as a device of its own."""
        hierarchy, entries = self.hierarchy, [card.mask_entry for card in visible]
        if len({card.index for card in visible}) < len(visible):  # COMPOSITE would join these tiles into one device
            hierarchy, entries = "FLAT", [str(card.flat_index) for card in visible]
        return {MASK_VARIABLES[self.kind]: ",".join(entries)} | ({HIERARCHY_VARIABLE: hierarchy} if hierarchy else {})


def find_cards(kind: DeviceKind, environ: Mapping[str, str] = os.environ) -> list[Card]:
    """The cards of one kind that the mask in `environ` allows."""
    if kind == "cpu":
        return []
    return (
        choose_intel_cards(read_gpus(environ), environ)
        if kind == "xpu"
        else apply_mask(_nvidia_cards(environ), environ)
    )


def resolve_device(choice: DeviceChoice, environ: Mapping[str, str] = os.environ) -> DeviceKind:
    return choose_device(choice, lambda kind: bool(find_cards(kind, environ)))


def choose_device(choice: DeviceChoice, has_cards: Callable[[DeviceKind], bool]) -> DeviceKind:
    return next(filter(has_cards, MASK_VARIABLES), "cpu") if choice == "auto" else choice


def apply_mask(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """Reads the mask for these cards, which are of one kind, as their driver would."""
    if not cards or (mask := environ.get(MASK_VARIABLES[cards[0].kind])) is None:
        return list(cards)
    entries = mask_entries(mask)
    return _intel_subset(cards, entries) if cards[0].kind == "xpu" else _nvidia_subset(cards, entries)


def mask_entries(mask: str) -> list[str]:
    return [entry.strip() for entry in mask.split(",") if entry.strip()]


def count_cards_needed(num_ranks: int, ranks_per_device: int) -> int:
    return -(-num_ranks // ranks_per_device)


def group_by_model(models: Sequence[Hashable], stage_size: int) -> list[list[int]]:
    """The places in `models` of each stage's cards, the first stage first.

    A stage waits for its slowest card, so as many stages as can have cards of one model. The rest keeps its order.
    """
    stages, spare = [], []
    for model in dict.fromkeys(models):
        alike = [place for place, each in enumerate(models) if each == model]
        num_whole = len(alike) - len(alike) % stage_size
        stages += [alike[first : first + stage_size] for first in range(0, num_whole, stage_size)]
        spare += alike[num_whole:]
    spare.sort()
    return sorted(stages + [spare[first : first + stage_size] for first in range(0, len(spare), stage_size)])


def require_cards(
    kind: DeviceKind,
    needed: int,
    found: int,
    environ: Mapping[str, str],
    busy: int = 0,
    size_flags: str = "--tensor-parallel-size",
) -> None:
    """Raises a `ConfigError` unless enough of the cards that were `found` are not `busy`."""
    if kind == "cpu" or needed <= found - busy:
        return
    variable = MASK_VARIABLES[kind]
    under = f" under {variable}={environ[variable]}" if variable in environ else ""
    taken = f", and other work in the Ray cluster holds {busy}" if busy else ""
    check = "Run `xpuray doctor` to see why" if kind == "xpu" else "Check the driver and its device files"
    way_out = f"Lower {size_flags}" if found > busy else check
    raise ConfigError(
        f"{needed} {_VENDORS[kind]} {'card is' if needed == 1 else 'cards are'} needed, "
        f"but {found} {'was' if found == 1 else 'were'} found{under}{taken}. {way_out}, or use --device cpu."
    )


def choose_intel_cards(gpus: Sequence[IntelGpu], environ: Mapping[str, str]) -> list[Card]:
    """Those that the mask allows. The integrated GPU is among them only if the mask names it."""
    is_named = bool(mask_entries(environ.get(MASK_VARIABLES["xpu"], "")))
    return [card for card in apply_mask(number_tiles(gpus, environ), environ) if is_named or not card.is_integrated]


def number_tiles(gpus: Sequence[IntelGpu], environ: Mapping[str, str]) -> list[Card]:
    """All that Level Zero would find, under the numbers that its mask takes."""
    ordered = sorted((gpu for gpu in gpus if gpu.is_usable), key=lambda gpu: gpu.pci_address)
    if environ.get(ORDER_VARIABLE, "0") in ("", "0"):
        ordered.sort(key=lambda gpu: gpu.is_integrated)
    hierarchy = ""
    if any(gpu.num_tiles > 1 for gpu in ordered):
        # The driver's default is that of whichever GPU it opens first, so ranks are told which one we took.
        hierarchy = named if (named := environ.get(HIERARCHY_VARIABLE, "")) in HIERARCHIES else "FLAT"
    cards: list[Card] = []
    for number, gpu in enumerate(ordered):
        for tile in range(gpu.num_tiles):
            by_card = hierarchy == "COMPOSITE"
            card = Card(
                index=number if by_card else len(cards),
                kind="xpu",
                pci_address=gpu.pci_address,
                is_integrated=gpu.is_integrated,
                tile=tile if by_card and gpu.num_tiles > 1 else None,
                hierarchy=hierarchy,
                flat_index=len(cards),
            )
            cards.append(card)
    return cards


def _intel_subset(cards: Sequence[Card], entries: list[str]) -> list[Card]:
    refusal = f"ZE_AFFINITY_MASK={','.join(entries)} cannot be used"
    hierarchy = cards[0].hierarchy
    chosen = set() if entries else set(cards)  # an empty mask hides nothing
    for entry in entries:
        if not (parts := re.fullmatch(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?", entry)):
            raise ConfigError(f"{refusal}. Name cards by number, as in 0,1, or their tiles, as in 0.0,0.1.")
        named = [card for card in cards if card.index == int(parts[1])]
        if parts[2] is not None:
            if hierarchy in ("FLAT", "COMBINED"):
                raise ConfigError(
                    f"{refusal}: the {hierarchy} hierarchy numbers tiles, and ignores {entry}. "
                    f"Name tiles by number, as in 0,1, or set {HIERARCHY_VARIABLE}=COMPOSITE."
                )
            if int(parts[2]) and any(card.tile is None for card in named):
                raise ConfigError(f"{refusal}: card {parts[1]} has one tile. Name whole cards, as in 0,1.")
            named = [card for card in named if (card.tile or 0) == int(parts[2])]
        chosen.update(named)
    return [card for card in cards if card in chosen]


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
