"""One image of a request, once its size in tokens is known."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Image:
    """It keeps its file and not its tensors, which are many times larger, and which a prefix hit never needs."""

    digest: bytes
    grid: tuple[int, int]  # its rows and columns of tokens
    num_pixels: int  # before it is scaled
    num_bytes: int  # that it keeps
    tensors: Callable[[], bytes] = field(repr=False)  # as safetensors; it may block for a decode

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]
