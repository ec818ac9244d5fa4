"""What Gemma 4 12B has in place of a tower. A patch is a whole token, and sees no other before the language model."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, rms_norm

from xpuray_worker.layers.vision.patches import read_pixels
from xpuray_worker.models.vision import GEMMA_PROJECTION, UNIFIED_PREFIX, Tower


class UnifiedEncoder:
    """It computes in float32, which costs little here and cannot overflow as float16 can."""

    def __init__(self, tower: Tower, weights: Mapping[str, Tensor]) -> None:
        self._tower = tower
        self._weights = {name.removeprefix(f"{UNIFIED_PREFIX}."): weight for name, weight in weights.items()}

    def encode(
        self, tensors: Mapping[str, Tensor], grid: tuple[int, int], on_layer: Callable[[], None] = lambda: None
    ) -> Tensor:
        tower, learnt = self._tower, self._weights["pos_embedding"]  # [positions, 2, hidden]
        order = torch.arange(grid[0] * grid[1], device=learnt.device)
        pixels = read_pixels(tensors, (len(order), tower.patch_elements // 3, 3), 2, learnt.device)
        x = self._norm(linear(self._norm(pixels, "patch_ln1"), *self._pair("patch_dense")), "patch_ln2")
        x = self._norm(x + learnt[order % grid[1], 0] + learnt[order // grid[1], 1], "pos_norm")
        on_layer()
        x = rms_norm(x, x.shape[-1:], eps=tower.norm_eps)
        return linear(x.to(learnt.dtype), self._weights[f"{GEMMA_PROJECTION}.weight"])

    def _norm(self, x: Tensor, module: str) -> Tensor:
        return layer_norm(x, x.shape[-1:], *self._pair(module))

    def _pair(self, module: str) -> tuple[Tensor, Tensor]:
        return self._weights[f"{module}.weight"].float(), self._weights[f"{module}.bias"].float()
