"""What can be known of a rank from outside its process."""

from dataclasses import dataclass
from typing import Literal

from xpuray.hardware.cards import Card
from xpuray.hardware.host import Host
from xpuray_worker.protocol.progress import Progress

ProcessState = Literal["running", "stopped", "gone", "unreachable"]


@dataclass(frozen=True)
class RankPlacement:
    """Where a rank runs, until the group moves."""

    host: Host
    card: Card | None = None
    partition: int = 0  # which part of the host's cores its group has; one past the last is not pinned
    num_partitions: int = 1
    is_distant: bool = False  # from the replica
    stage: int = 0

    @property
    def node(self) -> str:
        return self.host.address

    @property
    def device(self) -> str:
        return str(self.card or "cpu")

    @property
    def pci_address(self) -> str | None:
        return self.card.pci_address if self.card else None


@dataclass(frozen=True)
class RankStatus:
    """Cheap, and taken several times a second."""

    state: ProcessState
    progress: Progress | None = None


@dataclass(frozen=True)
class Diagnostics:
    """Collected once, after a fault."""

    stack: str = ""
    kernel_log: tuple[str, ...] = ()  # recent resets and kills on the rank's host
