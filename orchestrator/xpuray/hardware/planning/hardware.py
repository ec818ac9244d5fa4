"""The cards that a plan is for. Pure."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xpuray.hardware.cards import MASK_VARIABLES
from xpuray_kernels.alchemist import MAX_ALLOCATION_BYTES
from xpuray_worker.config import ConfigError, DeviceKind

MAX_CARDS = 1024

# torch is shown 15,473 MiB of an A770, 23,256 of a B60 and 31,023 of a B70. Some drivers show more.
_INTEL_SHOWN_SHARE = 0.945
_NVIDIA_RESERVED_BYTES = 512 << 20  # which nvidia-smi counts, and torch does not

# The shares of its maker's figures that an H200 reached: 4.27 of 4.8 TB/s in a copy, and of 989 TFLOP/s, 685 in a large
# matmul and about 540 in attention. Other cards are taken to reach the same.
_BANDWIDTH_SHARE, _MATMUL_SHARE, _ATTENTION_SHARE = 0.89, 0.69, 0.55
_FLOPS_PER_BYTE = 250  # for a card of which only the bandwidth is known. The B70 has 300, and the H200 206.


@dataclass(frozen=True)
class Rates:
    """What a card reaches in practice."""

    bytes_s: float  # from its memory
    matmul_flops_s: float
    attention_flops_s: float
    int4_share: float = 1.0  # of `bytes_s`, for 4-bit weights, which must be unpacked
    kernel_s: float = 2.5e-6  # that a kernel in a graph takes beyond its work. Fitted to decoding on an H200.
    launch_s: float = 48e-6  # of the host, for a kernel outside a graph. Fitted to an owner's eager decoding on a B70.


@dataclass(frozen=True)
class Product:
    """The figures are those of one tile, which is what a rank runs on."""

    name: str
    kind: DeviceKind | None  # None where only the memory was given
    memory_bytes: int
    bandwidth_bytes_s: float | None = None
    num_tiles: int = 1
    is_alchemist: bool = False
    flops_s: float | None = None  # dense, in 16 bits

    @property
    def rates(self) -> Rates | None:
        """NVIDIA's `int4_share` is fitted to an H200. Owners find a B70's 4-bit matmuls bound by memory alone."""
        if not (bandwidth := self.bandwidth_bytes_s):
            return None
        flops_s, int4_share = self.flops_s or _FLOPS_PER_BYTE * bandwidth, 0.8 if self.kind == "cuda" else 1.0
        return Rates(_BANDWIDTH_SHARE * bandwidth, _MATMUL_SHARE * flops_s, _ATTENTION_SHARE * flops_s, int4_share)

    @property
    def max_allocation_bytes(self) -> int | None:
        return MAX_ALLOCATION_BYTES if self.is_alchemist else None


@dataclass(frozen=True)
class Hardware:
    cards: tuple[Product, ...]  # or tiles, in the order of their numbers
    is_counted: bool = True  # otherwise there is one, and the question is how many are needed
    notes: tuple[str, ...] = ()
    mask_entries: tuple[str, ...] = ()  # where they were found; named cards count from 0

    @property
    def count(self) -> int | None:
        return len(self.cards) if self.is_counted else None

    @property
    def product(self) -> Product:
        """The smallest."""
        return min(self.cards, key=lambda each: each.memory_bytes)

    @property
    def is_mixed(self) -> bool:
        return len(set(self.cards)) > 1

    def best(self, count: int) -> list[int]:
        """The places of so many cards, in order: the largest, and of those the fastest."""
        if not self.is_mixed:
            return list(range(count))
        worth = [(-each.memory_bytes, -(each.bandwidth_bytes_s or 0), at) for at, each in enumerate(self.cards)]
        return sorted(place for *_, place in sorted(worth)[:count])

    def at(self, places: Sequence[int]) -> tuple[Product, ...]:
        return tuple(self.cards[place if self.is_counted else 0] for place in places)

    def mask(self, count: int) -> dict[str, str]:
        """The variable that keeps a server to the best cards, where it matters which it takes."""
        if not self.is_mixed or count == self.count:
            return {}
        entries = (self.mask_entries[place] if self.mask_entries else str(place) for place in self.best(count))
        return {MASK_VARIABLES[self.product.kind or "xpu"]: ",".join(entries)}


def count_names(cards: Sequence[Product]) -> str:
    """As --cards takes them."""
    short = {product.name: name for name, product in PRODUCTS.items()}
    counts = Counter(short.get(card.name, card.name) for card in cards)
    return ",".join(f"{count}x{name}" for name, count in counts.items())


def _intel(name: str, memory_gib: int, bandwidth_gb_s: int, int8_tops: int) -> Product:
    """Intel publishes the rate for 8 bits, and that for 16 is half of it."""
    memory_bytes = int(_INTEL_SHOWN_SHARE * (memory_gib << 30))
    return Product(name, "xpu", memory_bytes, bandwidth_gb_s * 1e9, flops_s=int8_tops * 1e12 / 2)


def nvidia_product(
    name: str, listed_mib: int, bandwidth_bytes_s: float | None = None, flops_s: float | None = None
) -> Product:
    """`listed_mib` is nvidia-smi's total."""
    return Product(name, "cuda", (listed_mib << 20) - _NVIDIA_RESERVED_BYTES, bandwidth_bytes_s, flops_s=flops_s)


# The makers' peak figures. The Max cards' rates are from their Xe cores: 8,192 operations in 8 bits a clock, each.
PRODUCTS = {
    "A770": replace(_intel("Arc A770", 16, 560, 262), is_alchemist=True),
    "A770-8GB": replace(_intel("Arc A770 8GB", 8, 512, 262), is_alchemist=True),
    "B580": _intel("Arc B580", 12, 456, 233),
    "B50": _intel("Arc Pro B50", 16, 224, 170),
    "B60": _intel("Arc Pro B60", 24, 456, 197),
    "B70": _intel("Arc Pro B70", 32, 608, 367),
    "Max1100": _intel("Max 1100", 48, 1229, 711),
    "Max1550": replace(_intel("Max 1550", 64, 1638, 839), num_tiles=2),
    "H100": nvidia_product("NVIDIA H100 80GB HBM3", 81_559, 3350e9, 989e12),
    "H200": nvidia_product("NVIDIA H200", 143_771, 4800e9, 989e12),
}


def known_product(name: str) -> Product | None:
    """By its short or its whole name, in any case and spacing."""
    spellings = {_squeezed(each): product for short, product in PRODUCTS.items() for each in (short, product.name)}
    return spellings.get(_squeezed(name))


def named_hardware(cards: str | None, memory_bytes: int | None) -> Hardware:
    """From --cards, as in 4xB60, 1xB70,2xB60, B60 or 4, and --device-memory. One of them is given."""
    if cards is None:
        assert memory_bytes is not None
        return Hardware((Product("card", None, memory_bytes),), is_counted=False)
    named = [_counted(entry, memory_bytes) for entry in cards.split(",")]
    _check_count(sum(count for count, _ in named))
    if len({product.kind for _, product in named}) > 1:
        raise ConfigError(f"The cards of --cards {cards} cannot work together. Name cards of one maker: 1xB70,2xB60.")
    return Hardware(tuple(product for count, product in named for _ in range(count * product.num_tiles)))


def _counted(entry: str, memory_bytes: int | None) -> tuple[int, Product]:
    counted = re.fullmatch(r"(\d{1,9})\s*(?:[x*]\s*(.+))?", entry.strip(), re.IGNORECASE | re.ASCII)
    count, name = (int(counted[1]), counted[2]) if counted else (1, entry)
    _check_count(count)
    if name is None:
        if memory_bytes is None:
            raise ConfigError(f"--cards {count} does not say which. Write {count}xB60, or add --device-memory 24GB.")
        return count, Product("card", None, memory_bytes)
    if (product := known_product(name)) is None:
        raise ConfigError(
            f"There are no figures for the card {name!r}. Name one of {', '.join(PRODUCTS)}, as in 4xB60, "
            f"or give --cards {count} --device-memory SIZE."
        )
    return count, replace(product, memory_bytes=memory_bytes or product.memory_bytes)


def _check_count(count: int) -> None:
    if not 1 <= count <= MAX_CARDS:
        raise ConfigError(f"--cards counts {count:,} cards. Give 1 to {MAX_CARDS:,}, as in 4xB60.")


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
