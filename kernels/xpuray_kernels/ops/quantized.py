"""The one form in which quantized weights reach a backend, whatever wrote the checkpoint."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor

from xpuray_kernels.ops.backend import Backend

Kind = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]

GROUP_UNIT = 32
FP4_GROUP_SIZES: dict[Kind, int] = {"mxfp4": 32, "nvfp4": 16}
FOUR_BIT_KINDS: tuple[Kind, ...] = ("int4", "mxfp4", "nvfp4")


@dataclass(frozen=True)
class Format:
    """What a kernel is compiled for."""

    kind: Kind
    group_size: int | None  # None is one group for a whole row
    has_zeros: bool = False
    has_columns: bool = False
    scale_dtype: str | None = None  # of integer weights; None is the model's dtype


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of [outputs, inputs], or a stack of them with one for each expert. All tensors are contiguous.

    An element is (value - zero) * scale. Each row is cut into equal groups, whose size is a multiple of GROUP_UNIT.
    Without `zeros`, the zero is 8 for int4 and 128 for int8. An fp8 value is an E4M3 number, and has no zero.

    The values of mxfp4 and nvfp4 are E2M1 numbers, with no zero, in groups of FP4_GROUP_SIZES. A scale is one byte:
    E8M0 for mxfp4, and E4M3 for nvfp4, whose elements are also multiplied by `row_scales`. A row is still a multiple
    of GROUP_UNIT long.

    With `columns`, stored column j multiplies input columns[j]. That makes act-order's groups consecutive, and lets a
    group that a shard has cut be filled up with elements that are 0.
    """

    kind: Kind
    values: Tensor  # uint8 [..., outputs, stored columns]; 4 bits are two in a byte, the even column in the low half
    scales: Tensor  # [..., outputs, groups]: float32 for fp8, uint8 for fp4, otherwise any float type
    zeros: Tensor | None = None  # uint8, like `scales`; for int4 at most 16
    columns: Tensor | None = None  # int32 [..., stored columns]
    row_scales: Tensor | None = None  # float32 [..., outputs], for nvfp4 alone: each module's global scale

    @property
    def num_columns(self) -> int:
        return self.values.shape[-1] * (2 if self.kind in FOUR_BIT_KINDS else 1)

    @property
    def group_size(self) -> int:
        return self.num_columns // self.scales.shape[-1]

    def select(self, index: int | slice | Tensor) -> "QuantizedWeight":
        """Some rows of a matrix, or some experts of a stack, without `columns`."""
        zeros, row_scales = (None if each is None else each[index] for each in (self.zeros, self.row_scales))
        return QuantizedWeight(self.kind, self.values[index], self.scales[index], zeros, None, row_scales)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """[..., outputs, stored columns]"""
        values = self.values
        if self.kind in FOUR_BIT_KINDS:
            values = torch.stack((values & 15, values >> 4), dim=-1).flatten(-2)
        if self.kind in FP4_GROUP_SIZES:
            scales = decode_scales(self.kind, self.scales, self.row_scales)
            decoded = torch.unflatten(decode_e2m1(values), -1, (-1, self.group_size))
            return decoded.mul_(scales[..., None]).flatten(-2).to(dtype)
        numbers = (values.view(torch.float8_e4m3fn) if self.kind == "fp8" else values).float()
        groups: Tensor = numbers.unflatten(-1, (-1, self.group_size))
        if self.kind != "fp8":
            groups -= (8 if self.kind == "int4" else 128) if self.zeros is None else self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(-2).to(dtype)


Matrix = Tensor | QuantizedWeight


def decode_e2m1(codes: Tensor) -> Tensor:
    """The float32 of one code in each byte. With its bits moved, a code is the E4M3 of a 64th of its value."""
    return ((codes & 7) << 2 | (codes & 8) << 4).view(torch.float8_e4m3fn).float().mul_(64)


def decode_scales(kind: Kind, scales: Tensor, row_scales: Tensor | None) -> Tensor:
    """The float32 that multiplies each group of fp4 values. E8M0's least number, 2**-127, is taken for 0."""
    if kind == "mxfp4":
        return (scales.int() << 23).view(torch.float32)
    assert row_scales is not None
    return scales.view(torch.float8_e4m3fn).float().mul_(row_scales[..., None])


class QuantizedLinear(Backend, Protocol):
    operation: ClassVar[str] = "quantized"

    def pack_quantized(self, weight: QuantizedWeight, bias: Tensor | None) -> Any:
        """Whatever `quantized_linear` wants. It takes no more memory than `weight`, which it may overwrite."""
        return weight, bias

    def quantized_linear(self, x: Tensor, packed: Any) -> Tensor:
        """A contiguous [tokens, outputs] in the dtype of `x`, which is not quantized."""
