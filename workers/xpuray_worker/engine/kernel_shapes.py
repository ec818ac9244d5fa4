"""Describes one rank's part of a model to the trial that chooses its kernels."""

from pathlib import Path

import torch
from msgspec.structs import replace

from xpuray_kernels.autotune.trial.records import AttentionShapes, ExpertShapes, Shapes
from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.quantized import Format
from xpuray_worker.loading.weights.files import TensorFiles, scale_dtype
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import MLP, Attention, DeltaNet, Mixture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.quantization import Scheme
from xpuray_worker.models.sharding import Shard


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
        graphs=graphs,
        is_sharded=own.world_size > 1,
        experts=next((ExpertShapes(each.count, each.per_token, len(each.columns(own))) for each in mixtures), None),
        delta=DeltaShape(*nets[0].cache(own)) if nets else None,
    )


def _attention_shapes(block: Attention, own: Shard, has_images: bool) -> AttentionShapes:
    extras = block.has_sinks, block.soft_cap, block.sees_whole_images and has_images
    return AttentionShapes(len(block.heads(own)[0]), *block.cache(own), *extras)


def with_drafter(shapes: Shapes, drafter: DrafterArchitecture | None) -> Shapes:
    if not (drafter and drafter.reach):
        return shapes
    return replace(shapes, block_windows=tuple(dict.fromkeys(each.window for each in drafter.own.blocks_of(Attention))))


def with_options(
    shapes: Shapes, scheme: Scheme | None, lora_rank: int, *, has_fp8_cache: bool, folder: Path | None = None
) -> Shapes:
    """Without a `folder` the weights are random."""
    weight_format = None
    if scheme:
        scales = scale_dtype(scheme, getattr(torch, shapes.dtype), TensorFiles(folder) if folder else None)
        name = None if scheme.kind == "fp8" else str(scales).removeprefix("torch.")
        weight_format = Format(scheme.kind, scheme.group_size, scheme.has_zeros, scheme.has_columns, name)
    return replace(shapes, lora_rank=lora_rank, weight_format=weight_format, has_fp8_cache=has_fp8_cache)
