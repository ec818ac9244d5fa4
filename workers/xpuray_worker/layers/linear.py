"""Projections split over ranks. A column-parallel one feeds a row-parallel one with no exchange between them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from xpuray_kernels.ops.interface import Kernels
from xpuray_kernels.ops.lora import Routing
from xpuray_kernels.ops.quantized import Matrix
from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.tensors import HEAD, Matmul, Tensors

MAX_JOINED_SHARE = 1 / 32  # of a weight's rows: the most that the adapters' A may add below it
_ROW_UNIT = 64  # the two together are padded to whole tiles of the matmul


class Linear:
    """A weight, and the adapters of the modules that it stands for. See `AdapterBank.allocate`.

    The weight is in several pieces where a checkpoint stores its modules in different forms. Where it is one plain
    matrix, and A of all slots is small beside it, A is stored below it. The one matmul then shrinks for every slot,
    which costs less than a launch of its own.
    """

    def __init__(
        self,
        parts: Parts,
        pieces: list[Matrix],
        bias: Tensor | None,
        inputs: range,
        outputs: Mapping[str, Sequence[range]],
    ) -> None:
        heights = [len(piece if isinstance(piece, Tensor) else piece.values) for piece in pieces]
        bank, weight, height = parts.adapters, pieces[0], sum(heights)
        self.num_inputs = len(inputs)
        self._lora = parts.kernels.lora
        self._collective = parts.collective
        self._height = height
        self._joined = home = None
        may_join = HEAD not in outputs and len(pieces) == 1
        extra = bank.num_slots * len(outputs) * bank.lora_rank if bank and may_join else 0  # rows of A
        if self._lora.joins_lora and isinstance(weight, Tensor) and 0 < extra <= height * MAX_JOINED_SHARE:
            extra += -(height + extra) % _ROW_UNIT
            whole, offsets = pad(weight, (0, 0, 0, extra)), None if bias is None else pad(bias, (0, extra))
            self._joined, pieces, home = _pack(parts.kernels, whole, offsets), [whole[:height]], whole[height:]
        biases = [None] * len(pieces) if bias is None else bias.split(heights)
        self._pieces = [_pack(parts.kernels, *pair) for pair in zip(pieces, biases, strict=True)]
        padding = 0, height - sum(len(span) for spans in outputs.values() for span in spans)
        self._adapters = bank.allocate(inputs, outputs, padding, home) if bank else None

    @classmethod
    def load(cls, parts: Parts, matmul: Matmul) -> Self:
        pieces = parts.weights.load_matrix(*matmul.slices)
        bias = parts.weights.load(*(each.bias for each in matmul.slices)) if matmul.has_bias else None
        return cls(parts, pieces, bias, matmul.slices[0].spans[1], matmul.outputs)

    def forward(self, x: Tensor, routing: Routing | None) -> Tensor:
        """The result may be a view, with gaps between its rows."""
        if routing is None or self._adapters is None:
            return self._multiply(x)
        if self._joined is not None:
            multiply, packed = self._joined
            products = multiply(x, packed)
            self._lora.lora_expand_joined(products, self._adapters, routing)
            return products[:, : self._height]
        low = self._lora.lora_shrink(x, self._adapters, routing)
        output = self._multiply(x)
        self._lora.lora_expand(low, self._adapters, routing, output)
        return output

    def _multiply(self, x: Tensor) -> Tensor:
        products = [multiply(x, packed) for multiply, packed in self._pieces]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)


class RowParallelLinear(Linear):
    """Projects this rank's span of the inputs back to the hidden state, and sums over ranks."""

    def forward(self, x: Tensor, routing: Routing | None) -> Tensor:
        share = self.share(x, routing)
        return share if self._collective.world_size == 1 else self._collective.all_reduce(share.contiguous())

    def share(self, x: Tensor, routing: Routing | None) -> Tensor:
        """This rank's term of the sum."""
        return super().forward(x, routing)


def load_linears(parts: Parts, tensors: Tensors) -> tuple[Linear, RowParallelLinear]:
    """A block's projections of the hidden state, side by side in one matmul, and the one that leads back to it."""
    inward, outward = tensors.matmuls
    return Linear.load(parts, inward), RowParallelLinear.load(parts, outward)


def _pack(kernels: Kernels, weight: Matrix, bias: Tensor | None) -> tuple[Callable[[Tensor, Any], Tensor], Any]:
    if isinstance(weight, Tensor):
        return kernels.linear.linear, kernels.linear.pack_weight(weight, bias)
    return kernels.quantized.quantized_linear, kernels.quantized.pack_quantized(weight, bias)
