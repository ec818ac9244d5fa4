"""Gemma 4's tower. Patches come row by row, and a token is the mean of a square of them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, rms_norm

from xpuray_worker.layers.vision.patches import angles_of, attend, read_pixels, rotate
from xpuray_worker.models.vision import GEMMA_PREFIX, GEMMA_PROJECTION, Tower


class GemmaEncoder:
    def __init__(self, tower: Tower, weights: Mapping[str, Tensor]) -> None:
        self._tower = tower
        self._weights = {name.removeprefix(f"{GEMMA_PREFIX}."): weight for name, weight in weights.items()}

    def encode(
        self, tensors: Mapping[str, Tensor], grid: tuple[int, int], on_layer: Callable[[], None] = lambda: None
    ) -> Tensor:
        tower, learnt = self._tower, self._weights["patch_embedder.position_embedding_table"]
        width = grid[1] * tower.merge
        order = torch.arange(grid[0] * tower.merge * width, device=learnt.device)
        columns, rows = order % width, order // width
        pixels = read_pixels(tensors, (len(order), tower.patch_elements // 3, 3), 2, learnt.device)
        x = linear((2 * pixels - 1).to(learnt.dtype), self._weights["patch_embedder.input_proj.weight"])
        x += learnt[0, columns] + learnt[1, rows]
        angles = angles_of(tower, torch.stack((columns, rows), dim=1))[:, None]
        cos, sin = angles.cos(), angles.sin()
        for layer in (f"encoder.layers.{index}" for index in range(tower.num_layers)):
            attended = self._attend(f"{layer}.self_attn", self._norm(x, f"{layer}.input_layernorm"), cos, sin)
            x += self._norm(attended, f"{layer}.post_attention_layernorm")
            normed = self._norm(x, f"{layer}.pre_feedforward_layernorm")
            gate, up = (self._linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
            update = self._linear(f"{layer}.mlp.down_proj", gelu(gate, approximate="tanh") * up)
            x += self._norm(update, f"{layer}.post_feedforward_layernorm")
            on_layer()
        squares = x.float().view(grid[0], tower.merge, grid[1], tower.merge, -1)
        pooled = squares.mean((1, 3)).flatten(0, 1) * tower.hidden_size**0.5  # beyond the range of float16
        if tower.standardizes:
            pooled = (pooled - self._weights["std_bias"]) * self._weights["std_scale"]
        return linear(self._norm(pooled).to(x.dtype), self._weights[f"{GEMMA_PROJECTION}.weight"])

    def _attend(self, block: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        shape = len(x), self._tower.num_heads, -1
        query, key, value = (self._linear(f"{block}.{name}_proj", x).view(shape) for name in "qkv")
        query, key = (
            rotate(self._norm(each, f"{block}.{name}_norm").view(*shape[:2], 2, -1), cos, sin).view(shape)
            for name, each in (("q", query), ("k", key))
        )
        return self._linear(f"{block}.o_proj", attend(query, key, self._norm(value), 1.0))

    def _linear(self, module: str, x: Tensor) -> Tensor:
        return linear(x, self._weights[f"{module}.linear.weight"])

    def _norm(self, x: Tensor, module: str | None = None) -> Tensor:
        weight = self._weights[f"{module}.weight"].float() if module else None
        return rms_norm(x.float(), x.shape[-1:], weight, self._tower.norm_eps).to(x.dtype)
