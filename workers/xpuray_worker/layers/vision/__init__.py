"""Vision towers. Each is whole on its rank, and runs eagerly on torch's own kernels."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from xpuray_worker.layers.vision.gemma4 import GemmaEncoder
from xpuray_worker.layers.vision.gemma4_unified import UnifiedEncoder
from xpuray_worker.layers.vision.qwen3_5 import QwenEncoder
from xpuray_worker.loading.towers import load_tower_weights
from xpuray_worker.models.vision import Tower


class Encoder(Protocol):
    def encode(
        self, tensors: Mapping[str, Tensor], grid: tuple[int, int], on_layer: Callable[[], None] = lambda: None
    ) -> Tensor:
        """[tokens, hidden] for an image of so many rows and columns of tokens. They replace the scaled embeddings.

        `tensors` are on the host: the image processor's `pixel_values` from 0 to 255, and its `image_mean` and
        `image_std` if it normalizes.
        """


_ENCODERS: Mapping[str, Callable[[Tower, Mapping[str, Tensor]], Encoder]] = {
    "qwen3_5": QwenEncoder,
    "gemma4": GemmaEncoder,
    "gemma4_unified": UnifiedEncoder,
}


def load_tower(tower: Tower, folder: Path | None, device: torch.device, dtype: torch.dtype) -> Encoder:
    """Without a `folder` the weights are random. It raises a `ConfigError` if the checkpoint lacks them."""
    return _ENCODERS[tower.kind](tower, load_tower_weights(tower, folder, device, dtype))
