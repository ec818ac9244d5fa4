"""Makes and holds the ranks' caches in host memory, in the process that calls it.

A segment is a memfd. It has no name in any file system, only its user's processes can open it, and the kernel frees it
when the last process that has it open or mapped ends, however that happens. It cannot shrink. A rank grows its own
by what the other ranks of its host leave unwritten.
"""

import contextlib
import fcntl
import os
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path

from xpuray.hardware.host_cache import Promised, Room, is_host_cache_wanted, size_host_cache
from xpuray_worker.config import EngineConfig
from xpuray_worker.host_memory import read_host_memory
from xpuray_worker.protocol.messages import HostSegment

PREFIX = "xpuray-kv-"
NOT_MADE = "There is no cache in host memory, because it could not be made: {}."

_POOL = secrets.randbits(62)
_held: dict[tuple[str, int], tuple[int, HostSegment]] = {}  # by owner and rank: the descriptor, and how to open it
_lock = threading.Lock()


def new_owner() -> str:
    return secrets.token_hex(8)


def hold_segments(owner: str, ranks: list[int], num_bytes: int) -> dict[int, HostSegment]:
    """The same ones as before where there are any, and otherwise empty ones."""
    with _lock:
        for rank in ranks:
            if (owner, rank) not in _held:
                _held[owner, rank] = _make(num_bytes)
        return {rank: _held[owner, rank][1] for rank in ranks}


def release_segments(owner: str) -> None:
    with _lock:
        for key in [key for key in _held if key[0] == owner]:
            os.close(_held.pop(key)[0])


def find_room(num_own_ranks: int, num_ranks: int) -> Room:
    found = dict(_segments_on_host())
    num_bytes = sum(status.st_size for status in found.values())
    written_bytes = sum(min(status.st_blocks * 512, status.st_size) for status in found.values())
    return Room(read_host_memory(), num_own_ranks, num_ranks, Promised(num_bytes, written_bytes))


@contextlib.contextmanager
def own_segment(config: EngineConfig) -> Iterator[tuple[HostSegment | None, list[str]]]:
    """For an engine in this process: its segment if it gets one, and the fallbacks."""
    owner = new_owner()
    rooms = [find_room(1, 1)] if is_host_cache_wanted(config, config.device) else []
    num_bytes, fallbacks = size_host_cache(config, config.device, 1, rooms)
    try:
        segment = hold_segments(owner, [0], num_bytes)[0] if num_bytes else None
    except OSError as error:
        segment, fallbacks = None, [NOT_MADE.format(error)]
    try:
        yield segment, fallbacks
    finally:
        release_segments(owner)


def _make(num_bytes: int) -> tuple[int, HostSegment]:
    name = PREFIX + secrets.token_hex(8)
    descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, num_bytes)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor, HostSegment(
        path=f"/proc/{os.getpid()}/fd/{descriptor}", name=name, num_bytes=num_bytes, pool=_POOL
    )


def _segments_on_host() -> Iterator[tuple[str, os.stat_result]]:
    """By name, those of every process that this user may look into."""
    for folder in Path("/proc").glob("[0-9]*/fd"):
        with contextlib.suppress(OSError):
            for path in list(folder.iterdir()):
                with contextlib.suppress(OSError):
                    if (target := os.readlink(path)).startswith(f"/memfd:{PREFIX}"):
                        yield target.removeprefix("/memfd:").removesuffix(" (deleted)"), path.stat()
