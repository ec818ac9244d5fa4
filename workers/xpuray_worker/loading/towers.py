"""Reads a vision tower's weights, which the language model's reader leaves alone."""

import re
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import tower_files
from xpuray_worker.models.vision import UNIFIED_PREFIX, Tower

_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def load_tower_weights(
    tower: Tower, folder: Path | None, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """By the names of `Tower.tensors`. Without a `folder` they are random, and the same on every rank."""
    shapes = tower.tensors()
    if folder is None:
        generator = torch.Generator(device).manual_seed(0)
        noise = ((name, torch.randn(shape, generator=generator, device=device)) for name, shape in shapes.items())
        return {name: (each * each.shape[-1] ** -0.5).to(dtype) for name, each in noise}
    weights = {}
    for path in tower_files(folder):
        try:
            with safe_open(path, framework="pt") as file:
                for stored in file.keys():  # noqa: SIM118  # it is no mapping
                    if shape := shapes.get(name := _published_name(stored)):
                        weights[name] = _checked(file.get_tensor(stored), stored, shape).to(device, dtype, copy=True)
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"{path} cannot be read ({error}). Fetch the checkpoint again.") from None
    if missing := [name for name in shapes if name not in weights]:
        raise ConfigError(f"The checkpoint has no tensor {missing[0]}. Some quantizers drop the tower, or pack it.")
    return weights


def _published_name(stored: str) -> str:
    """Gemma 4 12B may be saved under the names of transformers' modules."""
    name = re.sub(r"^(model\.)?(language_model\.)*", "", stored).replace(".multimodal_embedder.", ".")
    return re.sub(r"^embed_vision(?=\.(patch|pos)_)", UNIFIED_PREFIX, name)


def _checked(weight: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    """A convolution over whole patches becomes a matrix."""
    if weight.dtype not in _PLAIN_TYPES:
        raise ConfigError(f"{name} is quantized, and only towers in 16 or 32 bits are supported.")
    is_convolution = weight.dim() == 5 and weight.shape[:2] == (shape[0], 3) and weight.numel() == prod(shape)
    if weight.shape != shape and not is_convolution:
        raise ConfigError(f"{name} has the shape {list(weight.shape)}, but config.json implies {list(shape)}.")
    return weight.view(shape)
