"""The shapes at which `xpuray selftest` tries the kernels: a model's, or built-in ones that cover every operation."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from xpuray_kernels.autotune.trial.records import ExpertShapes, Shapes
from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.interface import OPTIONAL_OPERATIONS
from xpuray_kernels.ops.quantized import Format
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device, choose_dtype
from xpuray_worker.engine.encoder.checks import encoder_shapes
from xpuray_worker.engine.kernel_shapes import kernel_shapes, with_options
from xpuray_worker.engine.selftest.records import ModelPart
from xpuray_worker.loading.checkpoint import read_config, tensor_files
from xpuray_worker.loading.pooling import read_decoder
from xpuray_worker.models.encoder import is_encoder, read_encoder
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.scheduling.sizing import choose_limits

_LORA_RANK = 16
# One of two ranks of Qwen3.5-27B, with the experts of Qwen3.5-35B-A3B.
_CARD = Shapes(
    dtype="",
    hidden_size=5120,
    num_heads=12,
    num_kv_heads=2,
    head_size=256,
    mlp_width=8704,
    vocab_size=248320,
    is_sharded=True,
    block_size=64,
    experts=ExpertShapes(count=256, per_token=8, width=256),
    delta=DeltaShape(key_heads=8, value_heads=24, key_size=128, value_size=128, conv_width=4),
)
_CPU = Shapes(
    dtype="",
    hidden_size=256,
    num_heads=4,
    num_kv_heads=2,
    head_size=64,
    mlp_width=512,
    vocab_size=4096,
    block_size=32,
    experts=ExpertShapes(count=8, per_token=2, width=128),
    delta=DeltaShape(key_heads=2, value_heads=4, key_size=32, value_size=32, conv_width=4),
)
_ENCODER: dict[str, Any] = {  # all-MiniLM-L6-v2
    "hidden_size": 384, "num_heads": 12, "num_kv_heads": 12, "head_size": 32, "mlp_width": 1536, "encoder": "gelu",
}  # fmt: skip


def shapes_to_try(config: EngineConfig, device: Device, part: ModelPart | None) -> list[Shapes]:
    graphs = device.has_graphs and device.kind != "cpu"
    if part and is_encoder(checkpoint := read_config(Path(part.folder), config.hf_overrides)):
        encoder = read_encoder(checkpoint)
        return [encoder_shapes(encoder, choose_dtype(config.dtype, encoder.checkpoint_dtype, device))]
    if part:
        architecture = read_decoder(Path(part.folder), config)
        dtype = choose_dtype(config.dtype, architecture.checkpoint_dtype, device, architecture.overflows_float16)
        own, block_size = (
            architecture.shard(part.rank, part.world_size),
            choose_limits(config, architecture).block_size,
        )
        shapes = kernel_shapes(architecture, own, dtype, block_size, graphs)
        scheme = read_scheme(architecture.quantization_config, config.quantization)
        has_fp8_cache, folder = config.kv_cache_dtype == "fp8", _with_weights(Path(part.folder))
        return [
            with_options(
                shapes, scheme, _LORA_RANK, has_fp8_cache=has_fp8_cache, folder=folder, architecture=architecture
            )
        ]

    dtype_name = str(choose_dtype(config.dtype, None, device)).removeprefix("torch.")
    hybrid = replace(_CPU if device.kind == "cpu" else _CARD, dtype=dtype_name, graphs=graphs)
    plain = replace(hybrid, delta=None)
    return [
        replace(hybrid, weight_format=Format("int4", 128), lora_rank=_LORA_RANK),
        replace(plain, weight_format=Format("fp8", 128), has_fp8_cache=True),
        # A card's kernels have other tiles for the heads of Llama and Qwen3.
        plain if device.kind == "cpu" else replace(plain, num_heads=16, num_kv_heads=4, head_size=128),
        replace(plain, **_ENCODER),
    ]


def _with_weights(folder: Path) -> Path | None:
    """Weights that are already there give the dtype of their scales."""
    try:
        tensor_files(folder)
    except ConfigError:
        return None
    return folder


def forms(shapes: Shapes) -> dict[str, str]:
    """For each operation of these shapes, the words that tell it from the same operation of others."""
    weights = shapes.weight_format.kind if shapes.weight_format else "not quantized"
    attention = f"head {shapes.head_size}" + (", FP8 cache" if shapes.has_fp8_cache else "")
    words = {"attention": attention, "quantized": weights, "experts": weights}
    return {operation: words.get(operation, "") for operation in shapes.operations}


def left_out(all_shapes: list[Shapes], *, has_model: bool) -> Iterator[tuple[str, str, str]]:
    """The operation, the form and the reason, for what these shapes do not cover."""
    if all(shapes.encoder for shapes in all_shapes):
        return
    if not has_model:
        yield "quantized", "other formats", "name a MODEL that has int8, zero points or act-order"
    for operation in OPTIONAL_OPERATIONS:
        if operation != "encoder" and not any(operation in shapes.operations for shapes in all_shapes):
            yield operation, "", "this model does not use it"
    if not any(shapes.has_fp8_cache for shapes in all_shapes):
        yield "attention", "FP8 cache", "pass --kv-cache-dtype fp8"
    if not any(shapes.graphs for shapes in all_shapes):
        yield "graphs", "", "torch has none for this device"
