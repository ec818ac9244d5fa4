"""The oneDNN matmuls of vllm-xpu-kernels, for int4 and fp8 weights. They read the values as they are, transposed.

oneDNN is told the dtype of the scales, so they are passed as they are, whatever the dtype of the input.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_kernels.ops.quantized import QuantizedWeight

_NIBBLES_IN_A_WORD = 8

ScaleDtypes = dict[tuple[torch.dtype, tuple[int, ...]], torch.dtype]  # by the input's dtype and the layout


@dataclass(frozen=True)
class Packed:
    multiply: Callable[[Tensor], Tensor]
    columns: Tensor | None
    layout: tuple[int, ...]  # the weight's sizes and its group size
    scale_dtype: torch.dtype


def pack(weight: QuantizedWeight, bias: Tensor | None) -> Packed:
    if weight.kind not in ("int4", "fp8"):
        raise _refusal(f"{weight.kind} weights")
    rest = weight.columns, (*weight.values.shape, weight.num_columns, weight.group_size), weight.scales.dtype
    if weight.kind == "fp8":
        numbers, scales = weight.values.view(torch.float8_e4m3fn).T, _fp8_scales(weight)
        return Packed(lambda x: torch.ops._xpu_C.fp8_gemm_w8a16(x, numbers, scales, bias), *rest)
    words, group_size = weight.values.view(torch.int32).T, weight.group_size
    scales, zeros = weight.scales.T.contiguous(), _int4_zeros(weight)
    return Packed(lambda x: torch.ops._xpu_C.int4_gemm_w4a16(x, words, bias, scales, zeros, group_size, None), *rest)


def linear(x: Tensor, weight: Packed, scale_dtypes: ScaleDtypes) -> Tensor:
    if x.dtype not in (torch.float16, torch.bfloat16):
        raise UnsupportedError(f"its quantized matmuls take a --dtype of float16 or bfloat16, not {x.dtype}")
    # The library keeps a kernel for each layout, and would read later scales as the type of the first.
    if scale_dtypes.setdefault((x.dtype, weight.layout), weight.scale_dtype) != weight.scale_dtype:
        raise _refusal("two weights of one size whose scales differ in dtype")
    if weight.columns is not None:
        x = x.index_select(1, weight.columns)
    # The result's stride is worked out from that of x, so even a lone row must have no gap after it.
    return weight.multiply(x.reshape(-1).view(x.shape))


def _int4_zeros(weight: QuantizedWeight) -> Tensor:
    """One for all, or nibbles as [groups, outputs / 8]."""
    if weight.zeros is None:
        return torch.full((1,), 8, dtype=torch.int8, device=weight.values.device)
    if len(weight.zeros) % _NIBBLES_IN_A_WORD:
        raise _refusal(f"int4 with zero points and {len(weight.zeros)} outputs, which is no multiple of 8")
    if weight.zeros.max() > 15:
        raise _refusal("int4 with a zero point of 16")
    zeros = weight.zeros.T
    return (zeros[:, ::2] | zeros[:, 1::2] << 4).flatten().view(torch.int32).view(len(zeros), -1)


def _fp8_scales(weight: QuantizedWeight) -> Tensor:
    """One for each output, or for each square block as [groups, outputs / group size]."""
    scales, size = weight.scales, weight.group_size
    if scales.shape[1] == 1:
        return scales.flatten()
    if len(scales) % size or not torch.equal(scales[::size].repeat_interleave(size, 0), scales):
        raise _refusal(f"fp8 in groups whose scales do not form whole blocks of {size} x {size}")
    return scales[::size].T.contiguous()


def _refusal(case: str) -> UnsupportedError:
    return UnsupportedError(f"vllm-xpu-kernels has no matmul for {case}; --kernels triton has one")
