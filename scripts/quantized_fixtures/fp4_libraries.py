"""The libraries that write 4-bit floating weights, as `libraries` describes the others."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from scripts.quantized_fixtures.libraries import COMPRESSED, Library, Matrices, modules_with, read_config, read_tensors
from scripts.quantized_fixtures.sources import calibration, model_class


def _dequantize_compressed(folder: Path) -> Matrices:
    """The steps of its `decompress`, which would round to bfloat16."""
    from compressed_tensors import BaseCompressor, QuantizationConfig
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    matrices = {}
    for name, parts in modules_with("weight_packed", folder).items():
        height, pairs = parts["weight_packed"].shape
        values = unpack_fp4_from_uint8(parts["weight_packed"], height, 2 * pairs, dtype=torch.float32)
        scales = compressor._decompress_scale(parts["weight_scale"], torch.float32)
        matrices[name] = dequantize(values, scales, args=scheme.weights, global_scale=parts.get("weight_global_scale"))
    return matrices


def _write_modelopt(source: Path, folder: Path, preset: str, in_fp8: tuple[str, ...] = (), head: bool = False) -> None:
    """With scales for an FP8 cache. `in_fp8` are patterns of modules."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, preset))
    rules = config["quant_cfg"]
    fp4 = next(rule["cfg"] for rule in rules if rule.get("quantizer_name") == "*weight_quantizer")
    fp8 = {"num_bits": (4, 3), "axis": None}
    rules += [
        {"quantizer_name": f"{each}.{what}_quantizer", "cfg": fp8} for each in in_fp8 for what in ("weight", "input")
    ]
    rules += [{"quantizer_name": "*lm_head.weight_quantizer", "cfg": fp4}] * head + mtq.FP8_KV_CFG["quant_cfg"]
    model = model_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source, dtype="auto")
    mtq.quantize(model, config, lambda model: model(torch.tensor(calibration()), use_cache=False))
    export_hf_checkpoint(model, export_dir=folder)


def _dequantize_modelopt(folder: Path) -> Matrices:
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    matrices = {}
    for name, parts in modules_with("weight_scale", folder).items():
        stored, scales = parts["weight"], parts["weight_scale"]
        if "weight_scale_2" in parts:
            tensor = NVFP4QTensor(torch.Size((len(stored), 2 * stored.shape[1])), torch.float32, stored)
            matrices[name] = tensor.dequantize(scale=scales, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})
        else:
            matrices[name] = FP8QTensor(stored.shape, torch.float32, stored).dequantize(scale=scales)
    return matrices


def _write_gpt_oss(source: Path, folder: Path) -> None:
    """transformers wants a GPU before it quantizes, so ModelOpt packs each stack, and transformers reads it back."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    tensors = read_tensors(source)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack = tensors.pop(name).mT.contiguous()
        packed, scales = MXFP4QTensor.quantize(stack, block_size=32)
        tensors[f"{name}_blocks"] = packed._quantized_data.reshape(*stack.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales.reshape(*stack.shape[:2], -1)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = transformers.Mxfp4Config(modules_to_not_convert=spared).to_dict()
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(read_config(source) | {"quantization_config": quantization}, indent=2)
    )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _dequantize_gpt_oss(folder: Path) -> Matrices:
    """As its 16-bit checkpoints store them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = read_tensors(folder)
    stacks = [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]
    return {
        name: convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"], dtype=torch.float32)
        for name in stacks
    }


COMPRESSED_FP4 = Library(COMPRESSED.packages, COMPRESSED.written_by, COMPRESSED.write, _dequantize_compressed)
MODELOPT = Library(("nvidia-modelopt",), "quantize and export_hf_checkpoint", _write_modelopt, _dequantize_modelopt)
GPT_OSS = Library(("nvidia-modelopt",), "MXFP4QTensor and Mxfp4Config", _write_gpt_oss, _dequantize_gpt_oss)
