"""What the supervisor needs of the place where ranks run: Ray in production, and a fake one in the simulation."""

from collections.abc import Callable, Sequence
from typing import Protocol

from xpuray.supervision.observations import Post, Reading, Traces
from xpuray_worker.protocol import Abort, FromRank, Submit

OnMessage = Callable[[int, FromRank], None]
OnLoss = Callable[[int, str], None]


class Group(Protocol):
    """One life of the ranks. Every method returns within a deadline of its own, whatever state they are in."""

    async def launch(self) -> None:
        """Sets the ranks going, and does not wait for them."""

    def send(self, *messages: Submit | Abort) -> None:
        """To rank 0. What is sent to a lost rank is dropped."""

    def pid(self, rank: int) -> int | None: ...

    async def read(self) -> list[Reading]: ...

    async def collect_traces(self) -> list[Traces]: ...

    async def stop(self, gentle_s: float) -> list[int]:
        """Kills the ranks that have not left within `gentle_s`, and returns those not seen to end.

        It may be called again, to wait for those once more.
        """


class Site(Protocol):
    @property
    def posts(self) -> Sequence[Post]:
        """One for each rank; none before `open`."""

    @property
    def fallbacks(self) -> Sequence[str]: ...

    async def open(self) -> None:
        """Reserves the devices, or raises a `ConfigError`."""

    def new_group(self, on_message: OnMessage, on_loss: OnLoss) -> Group:
        """`on_message` gets all that a rank says, and `on_loss` its end, once. Both fall silent when `stop` begins."""

    def prepare_next(self) -> None:
        """Does now whatever will let the next group start sooner."""

    def close(self) -> None: ...
