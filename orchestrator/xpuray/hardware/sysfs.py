"""Reads what the kernel says of this host's Intel GPUs. It opens no device and loads no driver."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

SYSROOT_VARIABLE = "XPURAY_SYSROOT"
KERNEL_DRIVERS = ("xe", "i915")

_INTEGRATED_ADDRESS = "0000:00:02.0"
_DISCRETE_FAMILIES = {
    "DG1": range(0x4905, 0x490A),
    "Alchemist": (*range(0x4F80, 0x4F89), *range(0x5690, 0x56C3)),
    "Max": (0x0B69, 0x0B6E, *range(0x0BD0, 0x0BDC)),
    "Battlemage": range(0xE202, 0xE224),
}
_A770 = 0x56A0
_PRODUCTS = {
    _A770: "Arc A770",
    0x56A1: "Arc A750",
    0x56C0: "Flex 170",
    0x0BD5: "Max 1550",
    0x0BD6: "Max 1550",
    0x0BDA: "Max 1100",
    0xE20B: "Arc B580",
    0xE20C: "Arc B570",
    0xE211: "Arc Pro B60",
    0xE212: "Arc Pro B50",
    0xE222: "Arc Pro B65",
    0xE223: "Arc Pro B70",
}


@dataclass(frozen=True)
class IntelGpu:
    pci_address: str
    device_id: int
    driver: str  # empty if none is bound
    render_node: str  # as in renderD128, or empty
    has_device_file: bool
    may_open: bool
    has_path_link: bool  # in /dev/dri/by-path
    is_enumerated: bool  # Level Zero looks only in by-path, unless that folder is empty or absent
    num_tiles: int
    bar_bytes: int  # how much of its memory the processor can address; 0 if that is not known
    max_bar_bytes: int  # the same with Resizable BAR on

    @property
    def family(self) -> str:
        return next((family for family, ids in _DISCRETE_FAMILIES.items() if self.device_id in ids), "")

    @property
    def is_integrated(self) -> bool:
        # A virtual machine may put a discrete card at this address too.
        return self.pci_address == _INTEGRATED_ADDRESS and not self.family

    @property
    def name(self) -> str:
        if self.device_id == _A770 and self.max_bar_bytes == 8 << 30:  # both sizes have one id
            return "Arc A770 8GB"
        kind = "integrated" if self.is_integrated else self.family or "Intel"
        return _PRODUCTS.get(self.device_id, f"{kind} GPU {self.device_id:04x}")

    @property
    def is_usable(self) -> bool:
        return self.driver in KERNEL_DRIVERS and self.may_open and self.is_enumerated


def sysroot(environ: Mapping[str, str]) -> Path:
    return Path(environ.get(SYSROOT_VARIABLE) or "/")


def read_gpus(environ: Mapping[str, str]) -> list[IntelGpu]:
    """Every Intel GPU, usable or not, by PCI address."""
    root = sysroot(environ)
    nodes = {(node / "device").resolve(): node.name for node in (root / "sys/class/drm").glob("renderD*")}
    displays = {each.resolve() for each in (root / "sys/bus/pci/devices").glob("*") if _hex(each / "class") >> 16 == 3}
    links = {link.name for link in (root / "dev/dri/by-path").glob("*")}
    devices = [device for device in displays | nodes.keys() if _hex(device / "vendor") == 0x8086]
    gpus = [_read_gpu(root, device, nodes.get(device, ""), links) for device in devices]
    return sorted(gpus, key=lambda gpu: gpu.pci_address)


def _read_gpu(root: Path, device: Path, node: str, links: set[str]) -> IntelGpu:
    file = root / "dev/dri" / node
    has_link = f"pci-{device.name}-render" in links
    return IntelGpu(
        pci_address=device.name,
        device_id=_hex(device / "device"),
        driver=(device / "driver").resolve().name if (device / "driver").is_symlink() else "",
        render_node=node,
        has_device_file=bool(node) and os.path.exists(file),
        may_open=bool(node) and os.access(file, os.R_OK | os.W_OK),
        has_path_link=has_link,
        is_enumerated=has_link or not links,
        num_tiles=_count_tiles(device),
        bar_bytes=_memory_bar_bytes(device),
        max_bar_bytes=_max_memory_bar_bytes(device),
    )


def _count_tiles(device: Path) -> int:
    # xe lists tiles. i915 lists only GTs, which are tiles on a Max, while elsewhere the second is a media engine.
    is_max = _hex(device / "device") in _DISCRETE_FAMILIES["Max"]
    tiles = list(device.glob("tile[0-9]")) or (list(device.glob("drm/card*/gt/gt[0-9]")) if is_max else [])
    return len(tiles) or 1


def _memory_bar_bytes(device: Path) -> int:
    try:
        start, end, _ = (int(word, 16) for word in (device / "resource").read_text().splitlines()[2].split())
    except (OSError, ValueError, IndexError):
        return 0
    return end - start + 1 if end else 0


def _max_memory_bar_bytes(device: Path) -> int:
    sizes = _hex(device / "resource2_resize")  # since Linux 6.1; bit n is set if the card offers 2**n MiB
    return 1 << (sizes.bit_length() + 19) if sizes else _memory_bar_bytes(device)


def _hex(path: Path) -> int:
    try:
        return int(path.read_text(), 16)
    except (OSError, ValueError):
        return 0
