"""All that a backend may refuse. A test that meets one of these limits is skipped, and any other refusal fails it.

A limit is judged from the arguments of the refused call, never from the backend's own words. docs/hardware.md lists the
main limits for operators.
"""

import torch

from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_kernels.ops.quantized import QuantizedWeight

HALVES = (torch.float16, torch.bfloat16)


class DocumentedLimitError(UnsupportedError):
    pass


def in_float32(x, *_):
    return x.dtype == torch.float32


def fp8_cache(shape, *_):
    return shape.is_fp8


def lacks_blocks(weight, size):
    """Whether FP8 in groups has scales that differ within a block of size x size."""
    if weight.kind != "fp8" or weight.scales.shape[-1] == 1:
        return False
    blocks = weight.scales.split(size, dim=-2)
    is_ragged = weight.group_size != size or blocks[-1].shape[-2] < size
    return is_ragged or any((block.amin(-2) != block.amax(-2)).any() for block in blocks)


def any_stack(is_beyond):
    return lambda mixture: any(map(is_beyond, (mixture.gate_up, mixture.down)))


def any_quantized(is_beyond):
    return any_stack(lambda stack: isinstance(stack, QuantizedWeight) and is_beyond(stack))


def sizes(stack):
    return stack.shape if torch.is_tensor(stack) else (*stack.values.shape[:2], stack.num_columns)


def has_zeros(weight):
    return weight.kind == "int4" and weight.zeros is not None


def has_other_scales(x, logits, packed):
    return any(
        each.values.dtype == torch.int8 and each.scales.dtype != x.dtype for each in (packed.gate_up, packed.down)
    )


def has_sinks(query, cache, batch, scale, window, sinks=None, soft_cap=None):
    return sinks is not None


CAPS_AND_IMAGES = {
    "a soft cap": lambda query, cache, batch, scale, window, sinks=None, soft_cap=None: soft_cap is not None,
    "images that attend both ways": lambda query, cache, batch, *_: batch.visible_ends is not None,
}
PLAIN_ATTENTION = {"sinks": has_sinks, **CAPS_AND_IMAGES}
ADAPTERS = {
    "lora_shrink": {"float32": in_float32},
    "lora_expand": {"float32": lambda low, weights, *_: weights.a.dtype == torch.float32},
}
# backend: method: limit: whether a call's arguments are beyond it
LIMITS = {
    "packed": {
        "allocate_cache": {"not float32": lambda shape, *_: shape.dtype != torch.float32},
        "attend": PLAIN_ATTENTION,
    },
    "ipex on cpu": {
        **ADAPTERS,
        "allocate_cache": {"an FP8 cache": fp8_cache},
        "attend": {
            "a window of one token": lambda query, cache, batch, scale, window, *_: window == 1,
            **PLAIN_ATTENTION,
        },
    },
    "ipex on xpu": {
        **ADAPTERS,
        "allocate_cache": {
            "float32": in_float32,
            "an FP8 cache": fp8_cache,
            "head size": lambda shape, *_: shape.head_size not in (64, 128, 192, 256),
            "block size": lambda shape, pages, size, device: size not in (16, 32, 64, 128),
        },
        "attend": PLAIN_ATTENTION,
    },
    "vllm-xpu": {
        **ADAPTERS,
        "allocate_cache": {
            "float32": in_float32,
            "head size": lambda shape, *_: shape.head_size * shape.dtype.itemsize % 16 or shape.head_size > 512,
            "block size": lambda shape, pages, size, device: size not in (16, 32) and size % 64,
        },
        "attend": {
            "float32": in_float32,
            **CAPS_AND_IMAGES,
            # The stand-in has every shape. The wheel has these for certain.
            "a shape that the wheel may lack": lambda query, cache, batch, scale, window, *_: (
                query.is_xpu and (cache.block_size != 64 or query.shape[2] not in (64, 128, 256) or window is not None)
            ),
        },
        "pack_quantized": {
            "int8": lambda weight, bias: weight.kind == "int8",
            "fp4, which it multiplies only by fp4 inputs": lambda weight, bias: "fp4" in weight.kind,
            "zero points for outputs not in eights": lambda weight, bias: has_zeros(weight) and len(weight.zeros) % 8,
            "a zero point of 16": lambda weight, bias: has_zeros(weight) and (weight.zeros == 16).any(),
            "FP8 groups that form no blocks": lambda weight, bias: lacks_blocks(weight, weight.group_size),
        },
        "quantized_linear": {"float32": in_float32},
        "pack_experts": {
            "float32": any_stack(lambda stack: torch.is_tensor(stack) and stack.dtype == torch.float32),
            "experts for each token": lambda mixture: mixture.per_token not in (1, 2, 4, 6, 7, 8, 10, 16),
            "over 1,024 experts": any_stack(lambda stack: sizes(stack)[0] > 1024),
            "sizes not in eights": any_stack(lambda stack: sizes(stack)[1] % 8 or sizes(stack)[2] % 8),
            "int8 or NVFP4": any_quantized(lambda stack: stack.kind in ("int8", "nvfp4")),
            "act-order or a cut group": any_quantized(lambda stack: stack.columns is not None),
            "zero points": any_quantized(lambda stack: has_zeros(stack) and (stack.zeros != 8).any()),
            "int4 group size": any_quantized(lambda w: w.kind == "int4" and w.group_size not in (32, 64, 128, 256)),
            "int4 scales in float32": any_quantized(lambda w: w.kind == "int4" and w.scales.dtype not in HALVES),
            "FP8 groups that form no blocks of 128": any_quantized(lambda stack: lacks_blocks(stack, 128)),
        },
        "mix_experts": {"float32": in_float32, "int4 scales in another dtype than the model's": has_other_scales},
        "delta_net": {
            "not bfloat16": lambda projected, *_: projected.dtype != torch.bfloat16,
            "key size": lambda projected, weights, *_: weights.shape.key_size not in (64, 128, 256),
            "value size": lambda projected, weights, *_: weights.shape.value_size % 64,
            "value heads not in fours": lambda projected, weights, *_: weights.shape.value_heads % 4,
            "convolution width": lambda projected, weights, *_: not 2 <= weights.shape.conv_width <= 5,
        },
    },
}


def mark_limits(backend, device):
    """Makes the backend raise `DocumentedLimitError` for the refusals in the table."""
    name = f"ipex on {device.type}" if backend.name == "ipex" else backend.name
    for method, limits in LIMITS.get(name, {}).items():
        setattr(backend, method, _marking(getattr(backend, method), name, limits))
    return backend


def _marking(call, name, limits):
    def marked(*arguments):
        try:
            return call(*arguments)
        except UnsupportedError as error:
            if met := [limit for limit, is_beyond in limits.items() if is_beyond(*arguments)]:
                raise DocumentedLimitError(f"a limit of {name} ({', '.join(met)}): {error}") from error
            raise

    return marked
