"""What rank 0 tells every rank to copy between its device and host memory, and what came of it."""

from typing import NamedTuple, Protocol

from msgspec import Struct

STATE = -1  # in place of a cache group
CHUNK_BYTES = 32 << 20  # that are copied at a time
STAGING_BYTES = 2 * CHUNK_BYTES  # which that takes on the device, beside the cache


class Item(NamedTuple):
    """A page of one cache group, or a state. The host's are numbered as `PagePool` numbers the device's."""

    group: int
    device: int
    host: int
    key: bytes


class Entry(NamedTuple):
    group: int
    host: int
    key: bytes


class Copy(Struct, frozen=True, tag=True):
    """Ordered after the steps launched so far. Ids rise from 1.

    Copies take effect as if in their order, but a restore may end before earlier copies that touch none of its memory.
    """

    id: int
    is_save: bool
    items: list[Item]


class Drop(Struct, frozen=True, tag=True):
    """These entries no longer count, for a later group either. It takes its turn among the copies."""

    items: list[Entry]


class Confirm(Struct, frozen=True, tag=True):
    """The copies up to this one were asked for before a canary that was good. They have all ended."""

    copy_id: int


class Copied(Struct, frozen=True, tag=True):
    id: int
    failed: list[int] = []  # places in `Copy.items`


class HostStore(Protocol):
    """One rank's part of the cache in host memory."""

    @property
    def entries(self) -> list[Entry]:
        """Those that were whole on every rank at start-up, oldest first."""

    @property
    def bytes_per_s(self) -> float:
        """As measured at start-up."""

    @property
    def slab_bytes(self) -> int: ...

    def submit(self, order: Copy | Drop) -> None:
        """Never blocks."""

    def poll(self) -> list[Copied]: ...

    def wait(self) -> list[Copied]:
        """Polls once every order has ended, and raises if one does not."""

    def confirm(self, copy_id: int) -> None:
        """Vouches for what the copies up to this one wrote, and for the entries from start-up. Never blocks."""

    def close(self) -> None: ...
