"""Random quantized weights, in any format that a checkpoint may have."""

import torch
from torch import Tensor

from xpuray_kernels.ops.quantized import FOUR_BIT_KINDS, FP4_GROUP_SIZES, GROUP_UNIT, Format, QuantizedWeight

# The root mean square of uniformly random values, for nvfp4 with their group's scale.
_SPREADS = {"int4": 4.6, "int8": 74.0, "fp8": 100.0, "mxfp4": 2.9, "nvfp4": 2.9 * 64}


def random_weight(generator: torch.Generator, model_dtype: str, format: Format, *size: int) -> QuantizedWeight:
    """Of [..., outputs, inputs], with elements of about 1/32. Inputs that do not fill their last group get columns."""
    *stack, outputs, inputs = size
    kind, device = format.kind, generator.device
    unit = GROUP_UNIT if kind in FP4_GROUP_SIZES else format.group_size or GROUP_UNIT
    stored = -(-inputs // unit) * unit
    groups = (*stack, outputs, stored // FP4_GROUP_SIZES.get(kind, format.group_size or stored))

    def integers(low: int, high: int, *size: int) -> Tensor:
        return torch.randint(low, high, size, generator=generator, device=device, dtype=torch.uint8)

    values = integers(0, 256, *stack, outputs, stored // 2 if kind in FOUR_BIT_KINDS else stored)
    if kind == "fp8":
        values.masked_fill_(values & 127 == 127, 0)  # NaN
    scales = (0.5 + torch.rand(groups, generator=generator, device=device)) / (32 * _SPREADS[kind])
    row_scales = None
    if kind == "mxfp4":
        scales = integers(119, 122, *groups)
    elif kind == "nvfp4":
        scales, row_scales = integers(96, 112, *groups), scales[..., 0].contiguous()
    elif kind != "fp8":
        scales = scales.to(getattr(torch, format.scale_dtype or model_dtype))
    elif block := format.group_size:  # checkpoints scale square blocks
        scales = scales[..., torch.arange(outputs, device=device) // block * block, :].contiguous()
    zeros = None
    if format.has_zeros and kind in ("int4", "int8"):
        zeros = integers(5, 12, *groups) if kind == "int4" else integers(96, 160, *groups)
    columns = None
    if format.has_columns or stored != inputs:
        order = torch.rand((*stack, inputs), generator=generator, device=device).argsort(stable=True)
        columns = torch.nn.functional.pad(order, (0, stored - inputs)).int()
        _blank(values, zeros, kind, stored - inputs)
    return QuantizedWeight(kind, values, scales, zeros, columns, row_scales)


def _blank(values: Tensor, zeros: Tensor | None, kind: str, count: int) -> None:
    """Makes the last `count` elements of each row 0."""
    if not count:
        return
    zero = {"int4": 8, "int8": 128}.get(kind, 0) if zeros is None else zeros[..., -1:]
    if kind not in FOUR_BIT_KINDS:
        values[..., -count:] = zero
        return
    whole = values.shape[-1] - count // 2
    values[..., whole:] = zero * 17
    if count % 2:
        values[..., whole - 1 : whole] = values[..., whole - 1 : whole] & 15 | zero * 16
