"""What the model and the runner need of a collective library."""

from abc import ABC, abstractmethod

from torch import Tensor

from xpuray_worker.protocol.progress import ProgressPage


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
