"""Cards that exist only as sysfs entries, or as the output of a made-up nvidia-smi."""

import os

INTEGRATED = "0000:00:02.0"
FOUR_CARDS = ["0000:03:00.0", "0000:18:00.0", "0000:54:00.0", "0000:9a:00.0"]


def add_render_node(root, address, *, vendor="0x8086", driver="xe", has_device_file=True):
    drm = root / "sys/class/drm"
    node = drm / f"renderD{128 + len(list(drm.glob('renderD*')))}"
    device = root / "sys/devices/pci0000:00" / address
    for folder in (node, device, root / "sys/bus/pci/drivers" / driver, root / "dev/dri"):
        folder.mkdir(parents=True, exist_ok=True)
    (node / "device").symlink_to(device)
    (device / "driver").symlink_to(root / "sys/bus/pci/drivers" / driver)
    (device / "vendor").write_text(vendor + "\n")
    if has_device_file:
        (root / "dev/dri" / node.name).touch()


def fake_host(root, *, intel=(), num_nvidia=0):
    """The variables under which a process finds these cards, and no real one."""
    for address in intel:
        add_render_node(root, address)
    rows = "".join(
        f"echo '{index}, 00000000:{index + 1:02}:00.0, GPU-{index}{index}ab'\n" for index in range(num_nvidia)
    )
    program = root / "bin/nvidia-smi"
    program.parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\n" + (rows or "echo 'No devices were found'; exit 6\n"))
    program.chmod(0o755)
    return {"XPURAY_SYSROOT": str(root), "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
