"""A mixture of experts by the router and the grouped matmul of vllm-xpu-kernels: 16-bit, FP8, int4 or MXFP4.

Its `XpuFusedMoe` makes the same calls, but copies int4 weights and takes no FP8 scale for each output.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xpuray_kernels.ops.experts import SWIGLU_ALPHA, ActivationName, Experts
from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_kernels.ops.quantized import Matrix, QuantizedWeight

_HALVES = (torch.float16, torch.bfloat16)
_CHOICES = (1, 2, 4, 6, 7, 8, 10, 16)
_MAX_EXPERTS = 1024
_SIZE_UNIT = 8
_INT4_GROUPS = (32, 64, 128, 256)
_FP8_BLOCK = 128
_TRANSPOSED_AT_ONCE_BYTES = 32 << 20


@dataclass(frozen=True)
class _Stack:
    values: Tensor  # [experts, inputs, outputs], or in 4 bits [experts, outputs, inputs / 2]
    outputs: int
    dtype: torch.dtype | None  # that the input must have, since the kernel reads weights or scales as that type
    scales: Tensor | None = None
    output_scales: Tensor | None = None  # [experts, outputs]: the factor that remains after an expert's one scale
    biases: Tensor | None = None


@dataclass(frozen=True)
class Packed:
    gate_up: _Stack
    down: _Stack
    per_token: int
    normalizes: bool
    expert_scales: Tensor | None
    activation: ActivationName
    limit: float


def pack(mixture: Experts) -> Packed:
    """Rearranges the weights in place, but only once it is sure that it takes both stacks."""
    if mixture.per_token not in _CHOICES:
        raise _refusal(f"{mixture.per_token} experts for each token")
    for stack in (mixture.gate_up, mixture.down):
        _require_supported(stack)
    return Packed(
        replace(_pack(mixture.gate_up), biases=mixture.gate_up_bias),
        replace(_pack(mixture.down), biases=mixture.down_bias),
        mixture.per_token, mixture.normalizes, mixture.expert_scales, mixture.activation, mixture.limit,
    )  # fmt: skip


def mix(x: Tensor, router_logits: Tensor, experts: Packed) -> Tensor:
    if x.dtype not in _HALVES:
        raise _refusal(f"a --dtype of {x.dtype}")
    for stack in (experts.gate_up, experts.down):
        if stack.dtype not in (None, x.dtype):
            raise _refusal(f"int4 scales in {stack.dtype} under a --dtype of {x.dtype}, which would round them")
    count, choices = router_logits.shape[1], (len(x), experts.per_token)
    shares = x.new_empty(choices, dtype=torch.float32)
    chosen, sources, places = (x.new_empty(choices, dtype=torch.int32) for _ in range(3))
    torch.ops._moe_C.topk_softmax(shares, chosen, sources, router_logits.contiguous(), experts.normalizes, None, None)
    if experts.expert_scales is not None:
        shares *= experts.expert_scales[chosen]

    rows, counts = x.new_empty(chosen.numel(), x.shape[1]), x.new_zeros(count, dtype=torch.int32)
    torch.ops._moe_C.remap_hidden_states(x.contiguous(), None, rows, None, None, counts, places, chosen, count, count)
    owners = None  # the expert of each row
    if experts.gate_up.output_scales is not None or experts.down.output_scales is not None:
        owners = chosen.new_empty(len(rows)).scatter_(0, places.flatten().long(), chosen.flatten())

    rows = _multiply(rows, experts.gate_up, counts, owners)
    gated = _activate(rows, experts)
    output = x.new_empty(x.shape)
    torch.ops._moe_C.moe_gather(output, _multiply(gated, experts.down, counts, owners), shares, places, count)
    return output


def _activate(gate_up: Tensor, experts: Packed) -> Tensor:
    gated = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    if experts.activation == "clamped_swiglu":
        alternating = torch.stack(gate_up.chunk(2, dim=1), dim=2).flatten(1)
        torch.ops._C.swigluoai_and_mul(gated, alternating, SWIGLU_ALPHA, experts.limit)
    elif experts.activation == "gelu_tanh":
        torch.ops._C.gelu_tanh_and_mul(gated, gate_up)
    else:
        torch.ops._C.silu_and_mul(gated, gate_up)
    return gated


def _multiply(rows: Tensor, stack: _Stack, counts: Tensor, owners: Tensor | None) -> Tensor:
    output = rows.new_empty(len(rows), stack.outputs)
    biases = None if stack.biases is None or stack.output_scales is not None else stack.biases.to(rows.dtype)
    torch.ops._xpu_C.cutlass_grouped_gemm_interface(
        rows, None, stack.values, stack.scales, biases, output, counts, stack.outputs, rows.shape[1], len(counts)
    )
    if stack.output_scales is not None and owners is not None:
        output.mul_(stack.output_scales.index_select(0, owners))
        if stack.biases is not None:
            output.add_(stack.biases.index_select(0, owners))
    return output


def _require_supported(stack: Matrix) -> None:
    count, outputs, inputs = stack.shape if isinstance(stack, Tensor) else (*stack.values.shape[:2], stack.num_columns)
    if count > _MAX_EXPERTS:
        raise _refusal(f"{count} experts, which is more than {_MAX_EXPERTS}")
    if outputs % _SIZE_UNIT or inputs % _SIZE_UNIT:
        raise _refusal(f"experts of {outputs} x {inputs}, as both must be multiples of {_SIZE_UNIT}")
    if isinstance(stack, Tensor):
        if stack.dtype not in _HALVES:
            raise _refusal(f"a --dtype of {stack.dtype}")
    elif stack.kind in ("int8", "nvfp4"):
        raise _refusal(f"{stack.kind} experts")
    elif stack.columns is not None:
        raise _refusal("experts with act-order, or with a group that a shard has cut")
    elif stack.kind == "int4":
        if stack.zeros is not None and (stack.zeros != 8).any():
            raise _refusal("int4 experts with zero points")
        if stack.group_size not in _INT4_GROUPS:
            raise _refusal(f"int4 experts in groups of {stack.group_size}")
        if stack.scales.dtype not in _HALVES:
            raise _refusal(f"int4 scales in {stack.scales.dtype}, which it would round")
    elif stack.kind == "fp8" and stack.scales.shape[2] > 1 and not _has_blocks(stack):
        raise _refusal(f"fp8 experts in groups whose scales do not form whole blocks of {_FP8_BLOCK} x {_FP8_BLOCK}")


def _has_blocks(stack: QuantizedWeight) -> bool:
    if stack.group_size != _FP8_BLOCK or stack.scales.shape[1] % _FP8_BLOCK:
        return False
    blocks = stack.scales.unflatten(1, (-1, _FP8_BLOCK))
    return bool((blocks == blocks[:, :, :1]).all())


def _pack(stack: Matrix) -> _Stack:
    if isinstance(stack, Tensor):
        return _Stack(_transposed(stack), stack.shape[1], stack.dtype)
    outputs, scales = stack.values.shape[1], stack.scales
    if stack.kind == "int4":
        # To flip a nibble's top bit is to subtract 8.
        return _Stack(stack.values.bitwise_xor_(0x88).view(torch.int8), outputs, scales.dtype, scales)
    if stack.kind == "mxfp4":
        return _Stack(stack.values.view(torch.float4_e2m1fn_x2), outputs, None, scales)
    has_blocks = _has_blocks(stack)
    values = _transposed(stack.values).view(torch.float8_e4m3fn)
    if has_blocks:
        return _Stack(values, outputs, None, scales[:, ::_FP8_BLOCK].mT.contiguous())
    # With the largest scale in the kernel, its 16-bit results are about as large as the true ones.
    largest = scales.abs().amax((1, 2)).clamp_(min=torch.finfo(torch.float32).tiny)
    remaining = scales[:, :, 0].div_(largest[:, None])
    return _Stack(values, outputs, None, largest, None if (remaining == 1).all() else remaining)


def _transposed(stack: Tensor) -> Tensor:
    """[experts, inputs, outputs], in the same memory."""
    count, outputs, inputs = stack.shape
    stack = stack.contiguous()
    for piece in stack.split(max(1, _TRANSPOSED_AT_ONCE_BYTES // stack[0].nbytes)):
        piece.view(-1, inputs, outputs).copy_(piece.clone().mT)
    return stack.view(count, inputs, outputs)


def _refusal(case: str) -> UnsupportedError:
    return UnsupportedError(f"vllm-xpu-kernels has no grouped matmul for {case}; --kernels triton has one")
