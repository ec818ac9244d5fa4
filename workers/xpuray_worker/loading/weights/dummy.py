"""Random weights that depend on a tensor's name and the kind of device, and not on how it is sliced."""

import math
import zlib

import torch
from torch import Tensor

from xpuray_worker.loading.packing import Piece
from xpuray_worker.loading.weights.files import scale_dtype
from xpuray_worker.loading.weights.interface import Weights
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.tensors import Slice

DUMMY_BLOCK_ROWS = 8192
# Random attention averages over tokens. At full strength a deep model would predict one token everywhere.
_ATTENTION_GAIN = 0.25


class DummyWeights(Weights):
    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        scheme: Scheme | None = None,
        norm_offset: float = 0.0,
        *,
        scales_keys: bool = False,
        norms_outputs: bool = False,
    ) -> None:
        """`scales_keys` is for attention without a scale of its own, and `norms_outputs` for a norm after it."""
        super().__init__(device, dtype, scale_dtype=scale_dtype(scheme, dtype, None), rounding=scheme, searches=False)
        self._norm_offset = norm_offset
        self._scales_keys = scales_keys
        self._norms_outputs = norms_outputs
        self._generator = torch.Generator(device)

    def stores(self, name: str) -> bool:
        return False

    def _fill(self, target: Tensor, part: Slice) -> None:
        rows, *others = part.spans
        columns = [slice(span.start, span.stop) for span in others]
        # Blocks of rows have their own seeds, so a rank makes little that it drops, and never a huge tensor.
        for first in range(rows.start - rows.start % DUMMY_BLOCK_ROWS, rows.stop, DUMMY_BLOCK_ROWS):
            height = min(DUMMY_BLOCK_ROWS, part.shape[0] - first)
            block = self._random(f"{part.name}:{first}", (height, *part.shape[1:]), self._bounds(part))
            start, stop = max(first, rows.start), min(first + height, rows.stop)
            target[start - rows.start : stop - rows.start] = block[(slice(start - first, stop - first), *columns)]

    def _fill_experts(self, target: Tensor, name: str, experts: range, part: Slice) -> None:
        rows, columns = (slice(span.start, span.stop) for span in part.spans)
        block = self._random(f"{name}.{part.name}:{experts.start}", (len(experts), *part.shape), self._bounds(part))
        target.copy_(block[:, rows, columns])

    def _stored_pieces(self, part: Slice) -> list[Piece]:
        return []

    def _random(self, key: str, shape: tuple[int, ...], bounds: tuple[float, float]) -> Tensor:
        self._generator.manual_seed(zlib.crc32(key.encode()))
        return torch.empty(shape, device=self.device, dtype=torch.float32).uniform_(*bounds, generator=self._generator)

    def _bounds(self, part: Slice) -> tuple[float, float]:
        """Matrices keep the variance of their input, so activations and logits stay near 1 at any size."""
        if part.name.endswith(".bias"):
            return -0.02, 0.02
        # With these two, a delta net's heads remember from one token to about a thousand.
        if part.name.endswith(".A_log"):
            return 0.0, math.log(16)
        if part.name.endswith(".dt_bias"):
            return math.log(0.001), math.log(0.1)
        if len(part.shape) == 1:
            offset = 0.0 if part.name.endswith("linear_attn.norm.weight") else self._norm_offset
            size = _ATTENTION_GAIN if self._norms_outputs and ".post_attention_layernorm." in part.name else 1.0
            if self._scales_keys and part.name.endswith("k_norm.weight"):
                size = part.shape[0] ** -0.5
            return 0.9 * size - offset, 1.1 * size - offset
        gain = _ATTENTION_GAIN if part.name.endswith(("o_proj.weight", "out_proj.weight")) else 1.0
        bound = gain * math.sqrt(3 / math.prod(part.shape[1:]))
        return -bound, bound
