"""Describes one rank's part of a model to the trial that chooses its kernels."""

import math
from collections import Counter
from pathlib import Path

import torch
from msgspec.structs import replace

from xpuray_kernels.autotune.trial.records import AttentionShapes, ExpertShapes, Shapes
from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.quantized import Format
from xpuray_worker.loading.weights.files import TensorFiles, scale_dtype
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import MLP, Attention, BiasedMixture, DeltaNet, Mixture, MixtureBesideMLP
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.tensors import Slice


def kernel_shapes(
    architecture: Architecture, own: Shard, dtype: torch.dtype, block_size: int, graphs: bool, has_images: bool = True
) -> Shapes:
    """Of every kind of attention, and of the first block of each other kind."""
    attentions, nets = architecture.blocks_of(Attention), architecture.blocks_of(DeltaNet)
    mixtures = architecture.blocks_of(Mixture)
    heads, kv_heads = attentions[0].heads(own)
    mlp = next(iter(architecture.blocks_of(MLP)), None) or mixtures[0].shared or mixtures[0]
    return Shapes(
        dtype=str(dtype).removeprefix("torch."),
        hidden_size=architecture.hidden_size,
        num_heads=len(heads),
        num_kv_heads=len(kv_heads),
        head_size=attentions[0].head_size,
        mlp_width=len(mlp.columns(own)),
        vocab_size=architecture.vocab_size,
        block_size=block_size,
        attentions=tuple(dict.fromkeys(_attention_shapes(each, own, has_images) for each in attentions)),
        has_sandwich_norms=any(layer.output_norms for layer in architecture.layers.values()),
        activation=mlp.activation if isinstance(mlp, MLP) else "silu",
        logit_cap=architecture.logit_cap,
        graphs=graphs,
        is_sharded=own.world_size > 1,
        experts=_expert_shapes(mixtures[0], own) if mixtures else None,
        delta=DeltaShape(*nets[0].cache(own)) if nets else None,
    )


def _attention_shapes(block: Attention, own: Shard, has_images: bool) -> AttentionShapes:
    extras = block.has_sinks, block.soft_cap, block.sees_whole_images and has_images
    return AttentionShapes(len(block.heads(own)[0]), *block.cache(own), *extras)


def _expert_shapes(block: Mixture, own: Shard) -> ExpertShapes:
    extras = block.activation, isinstance(block, BiasedMixture), isinstance(block, MixtureBesideMLP)
    return ExpertShapes(block.count, block.per_token, len(block.columns(own)), *extras)


def with_drafter(shapes: Shapes, drafter: DrafterArchitecture | None) -> Shapes:
    if not (drafter and drafter.reach):
        return shapes
    return replace(shapes, block_windows=tuple(dict.fromkeys(each.window for each in drafter.own.blocks_of(Attention))))


def with_options(
    shapes: Shapes,
    scheme: Scheme | None,
    lora_rank: int,
    *,
    has_fp8_cache: bool,
    folder: Path | None = None,
    architecture: Architecture | None = None,
) -> Shapes:
    """Without a `folder` the weights are random. With an `architecture`, its experts may have a format of their own."""
    shapes = replace(shapes, lora_rank=lora_rank, has_fp8_cache=has_fp8_cache)
    if scheme is None:
        return shapes
    scales = scale_dtype(scheme, getattr(torch, shapes.dtype), TensorFiles(folder) if folder else None)

    def format_of(own: Scheme | None) -> Format | None:
        name = str(scales).removeprefix("torch.") if own and own.kind in ("int4", "int8") else None
        return Format(own.kind, own.group_size, own.has_zeros, own.has_columns, name) if own else None

    dense, sparse = _dense_and_sparse(scheme, architecture) if architecture else (scheme, scheme)
    experts = shapes.experts and replace(shapes.experts, weight_format=None if sparse == dense else format_of(sparse))
    others = dict.fromkeys(format_of(own) for _, own in scheme.targets if dense and own.kind != dense.kind)
    return replace(shapes, weight_format=format_of(dense), other_formats=tuple(filter(None, others)), experts=experts)


def _dense_and_sparse(scheme: Scheme, architecture: Architecture) -> tuple[Scheme | None, Scheme]:
    """The schemes of most quantized dense weights, and of most experts. Only 4-bit floats tell theirs for certain."""
    if not {scheme.kind, *scheme.kinds} & {"mxfp4", "nvfp4"}:
        return scheme, scheme
    tensors = architecture.tensors()
    dense = [part for each in tensors for matmul in each.matmuls for part in matmul.slices]
    sparse = [stack.matrices[1][0].of_expert(stack.name, 0) for each in tensors for stack in each.stacks]

    def commonest(slices: list[Slice]) -> Scheme | None:
        sizes = Counter[Scheme]()
        for part in slices:
            if own := scheme.of(part.module):
                sizes[own] += math.prod(part.shape)
        return max(sizes, key=sizes.__getitem__, default=None)

    of_dense, of_experts = commonest(dense), commonest(sparse)
    return (of_dense, of_experts) if of_experts else (of_dense or scheme,) * 2
