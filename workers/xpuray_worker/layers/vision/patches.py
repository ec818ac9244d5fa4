"""What towers do with an image's patches: read their pixels, rotate by row and column, and attend."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from xpuray_worker.models.vision import QUERIES_AT_ONCE, Tower

_HEAD_UNIT = 32  # oneDNN's attention has failed on heads of 72, so they are padded with zeros


def are_pixels_of(tower: Tower, tensors: Mapping[str, Tensor], num_tokens: int) -> bool:
    """Whether `read_pixels` can take them for an image of this size."""
    pixels, scales = tensors.get("pixel_values"), [tensors.get(name) for name in ("image_mean", "image_std")]
    if pixels is None or pixels.dim() < 2 or pixels.shape[-1] != tower.patch_elements:
        return False
    has_scales = scales[0] is None or all(each is not None and each.numel() in (1, 3) for each in scales)
    return has_scales and pixels.shape[:-1].numel() >= num_tokens * tower.merge**2


def read_pixels(
    tensors: Mapping[str, Tensor], shape: tuple[int, ...], channel_axis: int, device: torch.device
) -> Tensor:
    """The first `shape[0]` patches in float32, normalized as the image processor would have done."""
    stored = tensors["pixel_values"]
    pixels = stored.flatten(0, -2)[: shape[0]].to(device).view(shape) / 255
    if "image_mean" in tensors:
        mean, std = (tensors[name].to(pixels).view(-1) for name in ("image_mean", "image_std"))
        pixels = ((pixels.movedim(channel_axis, -1) - mean) / std).movedim(-1, channel_axis)
    return pixels.flatten(1)


def angles_of(tower: Tower, places: Tensor) -> Tensor:
    """From [patches, 2] to [patches, 2, head_size / 4]: each of the two axes turns half of a head."""
    half = tower.head_size // 2
    frequencies = 1.0 / tower.rope_theta ** (torch.arange(0, half, 2, device=places.device) / half)
    angles: Tensor = places[..., None] * frequencies
    return angles


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Pairs each element of the first half of the last dimension with that of the second."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each is [patches, heads, head_size], and every patch sees all. The result is [patches, heads * head_size]."""
    size = query.shape[-1]
    query, key, value = (pad(each, (0, -size % _HEAD_UNIT)).transpose(0, 1)[None] for each in (query, key, value))
    parts = [
        scaled_dot_product_attention(some, key, value, scale=scale) for some in torch.split(query, QUERIES_AT_ONCE, 2)
    ]
    return torch.cat(parts, dim=2)[0, ..., :size].transpose(0, 1).flatten(1)
