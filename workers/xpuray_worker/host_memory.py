"""The host's memory: how much this process may use, and the segments of it that outlive a rank."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from xpuray_worker.protocol.messages import HostSegment

# By cgroup version: the controller, its mount, the files of its limits and usage, and the prefix of its statistics.
_CGROUPS = (
    ("", "sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""),
    ("memory", "sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)


@dataclass(frozen=True)
class HostMemory:
    total_bytes: int
    free_bytes: int  # with the file cache, which the kernel gives up


def read_host_memory(root: Path = Path("/")) -> HostMemory:
    """Within the limits of this process's cgroup and of those above it."""
    machine = psutil.virtual_memory()
    bounds = [HostMemory(machine.total, machine.available), *_cgroup_bounds(root)]
    return HostMemory(min(each.total_bytes for each in bounds), min(each.free_bytes for each in bounds))


def host_memory_bytes() -> int:
    return read_host_memory().total_bytes


def open_segment(segment: HostSegment) -> int:
    """A descriptor to read, write and map, which the caller closes. Raises an `OSError` if the holder is gone."""
    handle = os.open(segment.path, os.O_PATH)  # another process may have the holder's pid by now
    try:
        if segment.name not in os.readlink(f"/proc/self/fd/{handle}"):
            raise FileNotFoundError(f"{segment.path} is no longer the cache in host memory")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDWR)
    finally:
        os.close(handle)


def _cgroup_bounds(root: Path) -> Iterator[HostMemory]:
    entries = [line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines()]
    for controller, mount, limit_names, usage_name, prefix in _CGROUPS:
        own = Path(next((path for _, names, path in entries if controller in names.split(",")), "/").lstrip("/"))
        for folder in (root / mount / each for each in (own, *own.parents)):
            if limits := [int(text) for name in limit_names if (text := _read(folder / name)).isdecimal()]:
                stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                file_bytes = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                used_bytes = max(0, int(_read(folder / usage_name) or 0) - file_bytes)
                yield HostMemory(min(limits), max(0, min(limits) - used_bytes))


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
