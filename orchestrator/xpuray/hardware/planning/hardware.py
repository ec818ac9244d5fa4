"""The cards that a plan is for. Pure."""

import re
from dataclasses import dataclass, replace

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

    def steps_s(self, rank_bytes: list[int]) -> float | None:
        """How often a group could read these bytes in a second. CPU ranks share one memory."""
        pace_bytes = sum(rank_bytes) if self.kind == "cpu" else max(rank_bytes)
        return self.bandwidth_bytes_s / pace_bytes if self.bandwidth_bytes_s else None


@dataclass(frozen=True)
class Hardware:
    product: Product
    count: int | None  # of cards or tiles; None asks how many are needed
    notes: tuple[str, ...] = ()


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
