"""Sources of weights. A layer asks for the slices that its rank holds, and gets them on the device."""

import math
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from xpuray_worker.checkpoint import tensor_files
from xpuray_worker.config import ConfigError

FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
DUMMY_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Slice:
    """Some rows, or some columns, of the tensor that has this name and this whole shape. None takes all."""

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None

    @property
    def spans(self) -> tuple[range, ...]:
        wanted = (self.rows, self.columns)
        return tuple(range(size) if span is None else span for size, span in zip(self.shape, wanted, strict=False))


class Weights(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def load(self, *slices: Slice, zero_rows: int = 0) -> Tensor:
        """A new tensor of the slices, one below the other, and then `zero_rows` of padding."""
        heights = [len(part.spans[0]) for part in slices]
        width = [len(span) for span in slices[0].spans[1:]]
        stacked = torch.empty(sum(heights) + zero_rows, *width, device=self.device, dtype=self.dtype)
        *targets, padding = stacked.split([*heights, zero_rows])
        for part, target in zip(slices, targets, strict=True):
            self._fill(target, part)
        padding.zero_()
        return stacked

    @abstractmethod
    def stores(self, name: str) -> bool:
        """Whether a file holds this tensor."""

    @abstractmethod
    def _fill(self, target: Tensor, part: Slice) -> None: ...


class CheckpointWeights(Weights):
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._folder = folder
        self._files = tensor_files(folder)

    def stores(self, name: str) -> bool:
        return name in self._files

    def _fill(self, target: Tensor, part: Slice) -> None:
        if part.name not in self._files:
            raise ConfigError(
                f"The checkpoint in {self._folder} has no tensor {part.name}. "
                "Fetch it again, or check that config.json belongs to these weights."
            )
        path = self._files[part.name]
        # The file is mapped anew for each tensor, so that no more than one stays in this process's memory.
        with safe_open(path, framework="pt") as tensors:
            stored = tensors.get_slice(part.name)
            if stored.get_dtype() not in FLOAT_TYPES:
                raise ConfigError(
                    f"{part.name} in {path} is stored as {stored.get_dtype()}, and quantized weights are not "
                    "supported. Serve the model's float16 or bfloat16 checkpoint."
                )
            if tuple(stored.get_shape()) != part.shape:
                raise ConfigError(
                    f"{part.name} in {path} has the shape {stored.get_shape()}, but config.json implies "
                    f"{list(part.shape)}. Use the config.json that belongs to these weights."
                )
            target.copy_(stored[tuple(slice(span.start, span.stop) for span in part.spans)])


class DummyWeights(Weights):
    """Random weights that depend on a tensor's name and the kind of device, and not on how it is sliced."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._generator = torch.Generator(device)

    def stores(self, name: str) -> bool:
        return False

    def _fill(self, target: Tensor, part: Slice) -> None:
        rows, *others = part.spans
        columns = [slice(span.start, span.stop) for span in others]
        low, high = _dummy_bounds(part)
        # Blocks of rows have their own seeds, so a rank makes little that it drops, and never a huge tensor.
        for first in range(rows.start - rows.start % DUMMY_BLOCK_ROWS, rows.stop, DUMMY_BLOCK_ROWS):
            self._generator.manual_seed(zlib.crc32(f"{part.name}:{first}".encode()))
            height = min(DUMMY_BLOCK_ROWS, part.shape[0] - first)
            block = torch.empty(height, *part.shape[1:], device=self.device, dtype=torch.float32)
            block.uniform_(low, high, generator=self._generator)
            start, stop = max(first, rows.start), min(first + height, rows.stop)
            target[start - rows.start : stop - rows.start] = block[(slice(start - first, stop - first), *columns)]


def _dummy_bounds(part: Slice) -> tuple[float, float]:
    """Matrices keep the variance of their input, so activations and logits stay near 1 at any size."""
    if part.name.endswith(".bias"):
        return -0.02, 0.02
    if len(part.shape) == 1:
        return 0.9, 1.1
    # Random attention averages over tokens. At full strength a deep model would predict one token everywhere.
    gain = 0.25 if part.name.endswith("o_proj.weight") else 1.0
    bound = gain * math.sqrt(3 / part.shape[1])
    return -bound, bound
