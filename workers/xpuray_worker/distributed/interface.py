"""What the model and the runner need of a collective library."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from xpuray_worker.protocol.progress import ProgressPage

StartedSum = Callable[[], Tensor]  # gives the sum, which work that is launched afterwards may read
# On the progress page its start and its wait are a call each. Between them a rank computes, and is in no collective.
CALLS_OF_A_STARTED_SUM = 2


class CollectiveError(RuntimeError):
    """A collective failed, most often because another rank is gone."""


class Collective(ABC):
    """Tensors are contiguous, and every rank makes the same calls in the same order."""

    name: str
    rank: int
    world_size: int
    graph_obstacle: str | None  # why no graph should record its calls
    progress: ProgressPage  # on which the calls are counted

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks. It may overwrite `tensor`."""

    def start_all_reduce(self, tensor: Tensor) -> StartedSum:
        """The caller leaves `tensor` alone, and awaits its sums once each, in order, before any other kind of call.

        It is never recorded in a graph. Where the library's calls block, the sum is done when this returns.
        """
        total = self.all_reduce(tensor)

        def wait() -> Tensor:
            self.progress.enter_collective()
            self.progress.leave_collective()
            return total

        return wait

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked: [world_size, *tensor.shape]."""

    @abstractmethod
    def close(self) -> None: ...


class Alone(Collective):
    """A group of one."""

    name = "none"
    rank = 0
    world_size = 1
    graph_obstacle = None

    def __init__(self, progress: ProgressPage | None = None) -> None:
        self.progress = progress or ProgressPage()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0)

    def close(self) -> None:
        """There is nothing to release."""
