"""Folds a checkpoint's scales for the FP8 cache into weights, so that they cost a step nothing.

The cache is to hold keys / key scale and values / value scale. Whatever makes them last, a norm or a projection, takes
the division. The attention's scale and the output's projection undo it. Each scale is rounded up to a power of two,
which changes no weight's digits, and takes none from a floating-point cache.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from xpuray_worker.layers.parts import Parts
from xpuray_worker.models.blocks import Attention
from xpuray_worker.models.tensors import Tensors


class CacheScales(NamedTuple):
    key: float = 1.0
    value: float = 1.0


def fold_cache_scales(parts: Parts, block: Attention, tensors: Tensors) -> tuple[Tensors, CacheScales]:
    """The caller divides the weights of its key and value norms, and multiplies its attention's scale by the key's."""
    if parts.cache_dtype != torch.float8_e4m3fn or len(block.modules) == 1:  # with queries alone, it writes none
        return tensors, CacheScales()
    qkv, output = tensors.matmuls
    name = output.slices[0].module.rpartition(".")[0]
    scales = CacheScales(
        _scale(parts, name, "k", qkv.slices[1].module), _scale(parts, name, "v", qkv.slices[-1].module)
    )
    factors = 1.0, 1.0 if block.qk_norm else 1 / scales.key, 1.0 if block.v_norm else 1 / scales.value
    assert len(qkv.slices) == len(factors) or (block.qk_norm and block.v_norm)
    inward = [replace(part, output_factor=factor) for part, factor in zip(qkv.slices, factors, strict=False)]
    outward = [replace(part, input_factor=scales.value) for part in output.slices]
    if parts.adapters:
        parts.adapters.scale_like(*inward, *outward)
    return tensors._replace(matmuls=[qkv._replace(slices=inward), output._replace(slices=outward)]), scales


def _scale(parts: Parts, attention: str, letter: str, projection: str) -> float:
    """By the names of ModelOpt, of compressed-tensors, and of their early versions."""
    names = f"{projection}.{letter}_scale", f"{attention}.{letter}_scale", f"{projection}.output_scale"
    stored = parts.weights.largest_of(*names, f"{attention}.kv_scale")
    if stored is None:
        return 1.0
    if not 0 < stored < math.inf:
        notice = (
            "Some of the checkpoint's KV scales are not positive numbers, so the FP8 cache uses 1 for those. "
            "If answers are poor, leave out --kv-cache-dtype fp8."
        )
        if notice not in parts.fallbacks:
            parts.fallbacks.append(notice)
        return 1.0
    return max(2.0 ** math.ceil(math.log2(stored)), parts.weights.least_factor)
