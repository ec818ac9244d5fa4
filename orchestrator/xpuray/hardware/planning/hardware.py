"""The cards that a plan is for. Pure."""

import re
from dataclasses import dataclass, replace

from xpuray_kernels.alchemist import MAX_ALLOCATION_BYTES
from xpuray_worker.config import ConfigError, DeviceKind

MAX_CARDS = 1024

# torch is shown 15,473 MiB of an A770, 23,256 of a B60 and 31,023 of a B70. Some drivers show more.
_INTEL_SHOWN_SHARE = 0.945
_NVIDIA_RESERVED_BYTES = 512 << 20  # which nvidia-smi counts, and torch does not


@dataclass(frozen=True)
class Product:
    """The figures are those of one tile, which is what a rank runs on."""

    name: str
    kind: DeviceKind | None  # None where only the memory was given
    memory_bytes: int
    bandwidth_bytes_s: float | None = None
    num_tiles: int = 1
    is_alchemist: bool = False

    @property
    def max_allocation_bytes(self) -> int | None:
        return MAX_ALLOCATION_BYTES if self.is_alchemist else None

    def steps_s(self, rank_bytes: list[int]) -> float | None:
        """How often a group could read these bytes in a second. CPU ranks share one memory."""
        pace_bytes = sum(rank_bytes) if self.kind == "cpu" else max(rank_bytes)
        return self.bandwidth_bytes_s / pace_bytes if self.bandwidth_bytes_s else None


@dataclass(frozen=True)
class Hardware:
    product: Product
    count: int | None  # of cards or tiles; None asks how many are needed
    notes: tuple[str, ...] = ()


def _intel(name: str, memory_gib: int, bandwidth_gb_s: int) -> Product:
    return Product(name, "xpu", int(_INTEL_SHOWN_SHARE * (memory_gib << 30)), bandwidth_gb_s * 1e9)


def nvidia_product(name: str, listed_mib: int, bandwidth_bytes_s: float | None = None) -> Product:
    """`listed_mib` is nvidia-smi's total."""
    return Product(name, "cuda", (listed_mib << 20) - _NVIDIA_RESERVED_BYTES, bandwidth_bytes_s)


PRODUCTS = {
    "A770": replace(_intel("Arc A770", 16, 560), is_alchemist=True),
    "B580": _intel("Arc B580", 12, 456),
    "B50": _intel("Arc Pro B50", 16, 224),
    "B60": _intel("Arc Pro B60", 24, 456),
    "B70": _intel("Arc Pro B70", 32, 608),
    "Max1100": _intel("Max 1100", 48, 1229),
    "Max1550": replace(_intel("Max 1550", 64, 1638), num_tiles=2),
    "H100": nvidia_product("NVIDIA H100 80GB HBM3", 81_559, 3350e9),
    "H200": nvidia_product("NVIDIA H200", 143_771, 4800e9),
}


def known_product(name: str) -> Product | None:
    """By its short or its whole name, in any case and spacing."""
    spellings = {_squeezed(each): product for short, product in PRODUCTS.items() for each in (short, product.name)}
    return spellings.get(_squeezed(name))


def named_hardware(cards: str | None, memory_bytes: int | None) -> Hardware:
    """From --cards, as in 4xB60, B60 or 4, and --device-memory. One of them is given."""
    counted = re.fullmatch(r"(\d{1,9})\s*(?:[x*]\s*(.+))?", (cards or "").strip(), re.IGNORECASE | re.ASCII)
    count, name = (int(counted[1]), counted[2]) if counted else (None if cards is None else 1, cards)
    if count is not None and not 1 <= count <= MAX_CARDS:
        raise ConfigError(f"--cards counts {count:,} cards. Give 1 to {MAX_CARDS:,}, as in 4xB60.")
    if name is None:
        if memory_bytes is None:
            raise ConfigError(f"--cards {count} does not say which. Write {count}xB60, or add --device-memory 24GB.")
        return Hardware(Product("card", None, memory_bytes), count)
    if (product := known_product(name)) is None:
        raise ConfigError(
            f"There are no figures for the card {name!r}. Name one of {', '.join(PRODUCTS)}, as in 4xB60, "
            f"or give --cards {count} --device-memory SIZE."
        )
    assert count is not None
    return Hardware(replace(product, memory_bytes=memory_bytes or product.memory_bytes), count * product.num_tiles)


def weakest_of(products: list[Product]) -> Hardware:
    """A group has as many pages as its tightest rank, and the pace of its slowest."""
    bandwidths = [each.bandwidth_bytes_s or 0 for each in products]
    product = replace(
        min(products, key=lambda each: each.memory_bytes),
        bandwidth_bytes_s=min(bandwidths) or None,
        is_alchemist=any(each.is_alchemist for each in products),
    )
    names = sorted({each.name for each in products})
    notes = (f"The cards differ ({', '.join(names)}), so each counts as the smallest and the slowest.",)
    return Hardware(product, len(products), notes if len(names) > 1 else ())


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
