"""Cards that exist only as sysfs entries and a stand-in loader, or as the output of a made-up nvidia-smi."""

import os
import struct
import subprocess
import sysconfig
from dataclasses import dataclass

INTEGRATED = "0000:00:02.0"
FOUR_CARDS = ["0000:03:00.0", "0000:18:00.0", "0000:54:00.0", "0000:9a:00.0"]
GIB = 1 << 30


@dataclass(frozen=True)
class Model:
    """Ids are those of compute-runtime's devices_base.inl. Folders are where its Sysman looks under each driver."""

    device_id: int
    driver: str
    bar_bytes: int
    folders: tuple[str, ...]
    pci_class: str = "0x030000"
    bar_sizes: str = ""  # as in resource2_resize


B60 = Model(0xE211, "xe", 32 * GIB, ("tile0/gt0", "tile0/gt1"))
A770 = Model(0x56A0, "i915", 16 * GIB, ("drm/{card}/gt/gt0",))
METEOR_LAKE = Model(0x7D55, "i915", 256 << 20, ("drm/{card}/gt/gt0", "drm/{card}/gt/gt1"))  # gt1 is for media
MAX_1550 = Model(0x0BD5, "i915", 128 * GIB, ("drm/{card}/gt/gt0", "drm/{card}/gt/gt1"), "0x038000")
MAX_1550_UNDER_XE = Model(0x0BD5, "xe", 128 * GIB, ("tile0/gt0", "tile1/gt1"), "0x038000")

_LOADER = """
#include <stdint.h>
#include <string.h>
#include <unistd.h>
typedef struct { uint32_t domain, bus, device, function; } address_t;
typedef struct { int stype; void *next; address_t address; int32_t generation, width; int64_t bandwidth; } pci_t;
static address_t devices[] = { ADDRESSES {0} };
static const uint32_t num_devices = sizeof devices / sizeof *devices - 1;
int zeInit(uint32_t flags) { ON_INIT; return 0; }
int zeDeviceGetVectorWidthPropertiesExt(void) { return 0; }
int zeDriverGet(uint32_t *count, void **out) { *count = 1; if (out) *out = devices; return 0; }
int zeDeviceGet(void *driver, uint32_t *count, void **out) {
    *count = num_devices;
    for (uint32_t i = 0; out && i < num_devices; i++) out[i] = (address_t *)driver + i;
    return 0;
}
int zeDevicePciGetPropertiesExt(address_t *device, pci_t *out) {
    if (out->stype != 0x10008) return 0x78000004;
    out->address = *device;
    return 0;
}
"""


def add_render_node(root, address, model=B60, *, vendor="0x8086", driver=None, has_device_file=True, has_link=True):
    """With a `driver` of "", only the PCI device is there."""
    driver = model.driver if driver is None else driver
    drm = root / "sys/class/drm"
    number = len(list(drm.glob("renderD*")))
    device = root / "sys/devices/pci0000:00" / address
    for folder in (drm, device, root / "sys/bus/pci/devices", root / "dev/dri", root / "dev/shm"):
        folder.mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / address).symlink_to(device)
    bars = [(0x80000000, 0x80FFFFFF, 0x140204), (0, 0, 0), (1 << 40, (1 << 40) + model.bar_bytes - 1, 0x14220C)]
    resource = "\n".join(" ".join(f"{word:#018x}" for word in bar) for bar in bars)
    files = {"vendor": vendor, "device": f"{model.device_id:#06x}", "class": model.pci_class, "resource": resource}
    if model.bar_sizes:
        files["resource2_resize"] = model.bar_sizes
    for name, text in files.items():
        (device / name).write_text(text + "\n")
    if not driver:
        return
    node = device / "drm" / f"renderD{128 + number}"
    own_folders = [device / folder.format(card=f"card{number}") for folder in model.folders]
    for folder in (node, root / "sys/bus/pci/drivers" / driver, *own_folders):
        folder.mkdir(parents=True, exist_ok=True)
    (drm / node.name).symlink_to(node)
    (node / "device").symlink_to(f"../../../{address}")
    (device / "driver").symlink_to(root / "sys/bus/pci/drivers" / driver)
    if has_device_file:
        (root / "dev/dri" / node.name).touch()
    if has_link:
        (root / "dev/dri/by-path").mkdir(exist_ok=True)
        (root / "dev/dri/by-path" / f"pci-{address}-render").symlink_to(f"../{node.name}")


def build_loader(folder, addresses=(), *, on_init=""):
    """A Level Zero loader that finds these devices, and whose zeInit first runs the C in `on_init`."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = "".join("{0x" + address.replace(".", ":").replace(":", ", 0x") + "}," for address in addresses)
    source = _LOADER.replace("ADDRESSES", rows).replace("ON_INIT", on_init)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libze_loader.so.1"]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    return folder


def add_package(folder, name, version, *, requires=(), entry_points=""):
    """Metadata alone, which hides that of the installed package from a process with `folder` on its path."""
    record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    (record / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines, ""]))
    (record / "entry_points.txt").write_text(entry_points)


def fake_host(root, *, intel=(), num_nvidia=0, on_init=""):
    """The variables under which a process finds these cards, and no real one.

    `intel` holds addresses, or maps them to models.
    """
    if not isinstance(intel, dict):
        intel = {address: METEOR_LAKE if address == INTEGRATED else B60 for address in intel}
    for address, model in intel.items():
        add_render_node(root, address, model)
    rows = "".join(
        f"echo '{index}, 00000000:{index + 1:02}:00.0, GPU-{index}{index}ab'\n" for index in range(num_nvidia)
    )
    program = root / "bin/nvidia-smi"
    program.parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\n" + (rows or "echo 'No devices were found'; exit 6\n"))
    program.chmod(0o755)
    variables = {"XPURAY_SYSROOT": str(root)} | _first_in("PATH", program.parent)
    if intel:
        add_package(root / "packages", "torch", "2.13.0+xpu")
        variables |= _first_in("LD_LIBRARY_PATH", build_loader(root / "lib", sorted(intel), on_init=on_init))
        variables |= _first_in("PYTHONPATH", root / "packages")
    return variables


def _first_in(variable, folder):
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def add_toolchain(root):
    """Empty files where Debian's packages put what Triton needs, by package. Put `root / "bin"` on the PATH."""
    files = {
        "g++": ["bin/g++"],
        "intel-ocloc": ["bin/ocloc"],
        f"python{sysconfig.get_python_version()}-dev": [f"{sysconfig.get_path('include')[1:]}/Python.h"],
        "libze-dev": ["usr/include/level_zero/ze_api.h", "usr/lib/x86_64-linux-gnu/libze_loader.so"],
        "opencl-c-headers": ["usr/include/CL/cl.h"],
    }
    for name in (name for names in files.values() for name in names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch(0o755)
    return {package: [root / name for name in names] for package, names in files.items()}


def guc_firmware(major, minor, patch):
    """The kernel's `uc_css_header`: eleven words, a user name, a build number, the version and fifteen more words."""
    return struct.pack("<11I8s12sI15I", *range(11), b"builder", b"1", major << 16 | minor << 8 | patch, *range(15))
