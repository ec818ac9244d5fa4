"""Qwen3.5's tower. Patches come token by token, and a last MLP merges those of each."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import gelu, interpolate, layer_norm, linear

from xpuray_worker.layers.vision.patches import angles_of, attend, read_pixels, rotate
from xpuray_worker.models.vision import QWEN_PREFIX, Tower


class QwenEncoder:
    def __init__(self, tower: Tower, weights: Mapping[str, Tensor]) -> None:
        self._tower = tower
        self._weights = {name.removeprefix(f"{QWEN_PREFIX}."): weight for name, weight in weights.items()}

    def encode(
        self, tensors: Mapping[str, Tensor], grid: tuple[int, int], on_layer: Callable[[], None] = lambda: None
    ) -> Tensor:
        tower, learnt = self._tower, self._weights["pos_embed.weight"]
        height, width = grid[0] * tower.merge, grid[1] * tower.merge
        order = torch.arange(height * width, device=learnt.device).view(grid[0], tower.merge, grid[1], tower.merge)
        order = order.transpose(1, 2).flatten()  # each patch's place in the image, row by row
        square = learnt.T.float().reshape(1, -1, tower.num_positions, tower.num_positions)
        positions = interpolate(square, (height, width), mode="bilinear", align_corners=True).flatten(2)[0].T[order]
        pixels = read_pixels(tensors, (len(order), 3, tower.patch_elements // 3), 1, learnt.device)
        x = self._linear("patch_embed.proj", pixels.to(learnt.dtype)) + positions.to(learnt.dtype)
        angles = angles_of(tower, torch.stack((order // width, order % width), dim=1)).flatten(1)[:, None]
        cos, sin = angles.cos(), angles.sin()
        for block in (f"blocks.{index}" for index in range(tower.num_layers)):
            qkv = self._linear(f"{block}.attn.qkv", self._norm(f"{block}.norm1", x))
            query, key, value = qkv.view(len(x), 3, tower.num_heads, -1).unbind(1)
            attended = attend(rotate(query, cos, sin), rotate(key, cos, sin), value, tower.head_size**-0.5)
            x += self._linear(f"{block}.attn.proj", attended)
            inner = self._linear(f"{block}.mlp.linear_fc1", self._norm(f"{block}.norm2", x))
            x += self._linear(f"{block}.mlp.linear_fc2", gelu(inner, approximate="tanh"))
            on_layer()
        merged = self._norm("merger.norm", x).view(grid[0] * grid[1], -1)
        return self._linear("merger.linear_fc2", gelu(self._linear("merger.linear_fc1", merged)))

    def _linear(self, module: str, x: Tensor) -> Tensor:
        return linear(x, self._weights[f"{module}.weight"], self._weights[f"{module}.bias"])

    def _norm(self, module: str, x: Tensor) -> Tensor:
        weight, bias = self._weights[f"{module}.weight"], self._weights[f"{module}.bias"]
        return layer_norm(x, weight.shape, weight, bias, self._tower.norm_eps)
