"""What the supervisor needs of the place where ranks run: Ray in production, and a fake one in the simulation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from xpuray.supervision.observations import Diagnostics, RankPlacement, RankStatus
from xpuray_worker.config import DeviceKind
from xpuray_worker.protocol.messages import FromRank, ToLeader

OnMessage = Callable[[int, FromRank], None]
OnLoss = Callable[[int, str], None]


@dataclass(frozen=True)
class Fallback:
    """How a group differs from what the operator asked for."""

    title: str
    sees_group: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    uses_gloo: bool = False

    @property
    def pin(self) -> str:
        """What an operator does to start with this fallback."""
        flags = "--collective gloo" if self.uses_gloo else "--device-visibility group" if self.sees_group else ""
        variables = " ".join(f"{name}={value}" for name, value in self.variables.items())
        return " and ".join(filter(None, [flags and f"pass {flags}", variables and f"set {variables}"]))


class Group(Protocol):
    """One life of the ranks. Every method returns within a deadline of its own, whatever state they are in."""

    host_cache_bytes: int  # of all ranks; known after `launch`

    async def launch(self, *, drops_unconfirmed: bool) -> None:
        """Sets the ranks going, and does not wait for them.

        With `drops_unconfirmed`, they drop what was saved to host memory since the last good canary.
        """

    def send(self, *messages: ToLeader) -> None:
        """To rank 0. What is sent to a lost rank is dropped."""

    def pid(self, rank: int) -> int | None: ...

    async def read(self) -> list[RankStatus]: ...

    async def collect_diagnostics(self) -> list[Diagnostics]: ...

    async def ask_doctor(self, rank: int) -> list[str] | None:
        """What is wrong with that rank's host, or None if there is no answer. It works after `stop` too."""

    async def stop(self, gentle_s: float) -> list[int]:
        """Kills the ranks that have not left within `gentle_s`, and returns those not seen to end.

        It may be called again, to wait for those once more.
        """


class Executor(Protocol):
    fallback_folder: Path  # where fallbacks are remembered

    @property
    def placements(self) -> Sequence[RankPlacement]:
        """One for each rank; none before `open`."""

    @property
    def fallbacks(self) -> Sequence[str]: ...

    @property
    def device(self) -> DeviceKind:
        """Known after `open`."""

    @property
    def operator(self) -> Mapping[str, str]:
        """The operator's variables, which the ranks inherit."""

    async def open(self) -> None:
        """Reserves the devices, or raises a `ConfigError`."""

    def new_group(self, on_message: OnMessage, on_loss: OnLoss) -> Group:
        """`on_message` gets all that a rank says, and `on_loss` its end, once. Both fall silent when `stop` begins."""

    async def lost_ranks(self) -> dict[int, str]:
        """Those whose host cannot be used now, each with a sentence that says why."""

    def shun(self, rank: int, reason: str) -> None:
        """That rank's host counts as lost for a while."""

    async def move(self) -> str | None:
        """Places the ranks anew, away from the hosts that are lost, or returns what stands in the way.

        The last group must have been stopped. What it left on those hosts is ended when they are back.
        """

    def use_fallback(self, fallback: Fallback | None) -> None:
        """For all later groups, in place of any earlier fallback. It is not called after `prepare_next`."""

    def allow_graphs(self, is_allowed: bool) -> None:
        """For all later groups. It never overrides --enforce-eager."""

    def allow_overlap(self, is_allowed: bool) -> None:
        """Likewise. It never overrides --no-overlap-collectives."""

    def fingerprint(self) -> Sequence[object]:
        """The cards, the software and the operator's variables: what a remembered fallback depends on."""

    def prepare_next(self) -> None:
        """Does now whatever will let the next group start sooner."""

    def close(self) -> None: ...

    async def end_orphans(self) -> bool:
        """After `close`, one more try at the ranks of the last group that were not seen to end. True if all have."""
