"""For each library: how it writes a checkpoint, and how it reads the saved one back as float32 matrices.

No bit is packed or unpacked here. Scales are widened before the library multiplies by them, so its products are exact.
Imports are local, since no environment has all the libraries.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from scripts.quantized_fixtures.sources import calibration, model_class, tokenizer

Matrices = dict[str, Tensor]  # [outputs, inputs], by the module's name in the checkpoint


@dataclass(frozen=True)
class Library:
    packages: tuple[str, ...]
    written_by: str
    write: Callable[..., None]
    dequantize: Callable[[Path], Matrices]


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return {
        name: tensor for path in sorted(folder.glob("model*.safetensors")) for name, tensor in load_file(path).items()
    }


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def modules_with(part: str, folder: Path) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in read_tensors(folder).items():
        module, _, name = key.rpartition(".")
        modules.setdefault(module, {})[name] = tensor
    return {module: parts for module, parts in modules.items() if part in parts}


def _write_gptq(source: Path, folder: Path, **options: Any) -> None:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **options)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in calibration()]
    model.quantize(rows, backend=BACKEND.TORCH)
    model.save(str(folder))


def _dequantize_gptq(folder: Path) -> Matrices:
    from gptqmodel import BACKEND, GPTQModel

    model = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model
    matrices = {}
    for name in modules_with("qweight", folder):
        module = model.get_submodule(name)
        module.scales = module.scales.float()
        matrices[name] = module.dequantize_weight().T
    return matrices


def _write_awq(source: Path, folder: Path, **options: Any) -> None:
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    model.quantize(tokenizer(), quant_config=options, calib_data=calibration(), max_calib_seq_len=64)
    model.save_quantized(str(folder))


def _dequantize_awq(folder: Path) -> Matrices:
    from awq.utils.packing_utils import dequantize_gemm

    config = read_config(folder)["quantization_config"]
    return {
        name: dequantize_gemm(each["qweight"], each["qzeros"], each["scales"].float(), 4, config["group_size"]).T
        for name, each in modules_with("qweight", folder).items()
    }


def _write_auto_round(source: Path, folder: Path, packing: str, **options: Any) -> None:
    from auto_round import AutoRound

    rows = [torch.tensor([row]) for row in calibration()]
    tuning = {"iters": 2, "dataset": rows, "nsamples": len(rows), "seqlen": 64, "enable_torch_compile": False}
    rounder = AutoRound(str(source), device_map="cpu", **tuning | options)
    rounder.quantize_and_save(str(folder / "all"), format=packing)
    (config,) = folder.rglob("config.json")
    shutil.copytree(config.parent, folder, dirs_exist_ok=True)


def _dequantize_auto_round(folder: Path) -> Matrices:
    """A GPTQ-packed layer shows its matrix by multiplying an identity. An AWQ-packed one would round it to float16."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    choice = transformers.AutoRoundConfig(backend="torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, quantization_config=choice)
    matrices = {}
    for name in modules_with("qweight", folder):
        module = model.get_submodule(name)
        module.scales, module.bias = module.scales.float(), None
        if read_config(folder)["quantization_config"]["packing_format"].endswith("awq"):
            matrices[name] = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, module.group_size).T
        else:
            matrices[name] = module(torch.eye(module.infeatures)).T
    return matrices


def _write_compressed(
    source: Path, folder: Path, scheme: str, gptq: bool = False, cache: bool = False, **weights: Any
) -> None:
    """`weights` changes the preset that `scheme` names. `cache` adds scales for an FP8 cache."""
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    group.weights = QuantizationArgs(**group.weights.model_dump() | weights)
    ignore = ["lm_head", "re:.*mlp.gate$", "re:.*visual.*", "re:.*in_proj_[ab]$"]
    keys_and_values = QuantizationArgs(num_bits=8, type="float", strategy="tensor") if cache else None
    recipe = (GPTQModifier if gptq else QuantizationModifier)(
        config_groups={"group_0": group}, ignore=ignore, kv_cache_scheme=keys_and_values
    )
    rows = Dataset.from_list([{"input_ids": row, "attention_mask": [1] * len(row)} for row in calibration()])
    data = {"dataset": rows, "num_calibration_samples": len(rows)} if gptq or scheme in ("FP8", "NVFP4") else {}
    model = model_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source, dtype="auto")
    oneshot(model=model, processor=tokenizer(), recipe=recipe, **data)
    model.save_pretrained(folder, save_compressed=True)


def _dequantize_compressed(folder: Path) -> Matrices:
    from compressed_tensors import BaseCompressor, QuantizationConfig

    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    (scheme,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    matrices = {}
    for name, parts in modules_with("weight_scale", folder).items():
        parts["weight_scale"] = parts["weight_scale"].float()
        if hasattr(compressor, "decompress_weight"):
            matrices[name] = compressor().decompress_weight(parts, scheme.weights)
        else:
            matrices[name] = compressor.decompress(parts, scheme)["weight"]
    return matrices


def _write_fine_grained(source: Path, folder: Path, **options: Any) -> None:
    """`from_pretrained` wants a GPU before it quantizes, so its conversion is called on each tensor."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = transformers.FineGrainedFP8Config(**options)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config.quantization_config))
    tensors = read_tensors(source)
    tensors |= quantize.convert({name: each for name, each in tensors.items() if name.endswith("_proj.weight")})
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _dequantize_fine_grained(folder: Path) -> Matrices:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return {
        name: Fp8Dequantize(None)._dequantize_one(parts["weight"], parts["weight_scale_inv"], torch.float32)
        for name, parts in modules_with("weight_scale_inv", folder).items()
    }


GPTQ = Library(("gptqmodel",), "quantize and save", _write_gptq, _dequantize_gptq)
AWQ = Library(("autoawq",), "quantize and save_quantized", _write_awq, _dequantize_awq)
AUTO_ROUND = Library(("auto-round",), "quantize_and_save", _write_auto_round, _dequantize_auto_round)
COMPRESSED = Library(
    ("llmcompressor", "compressed-tensors"), "oneshot and save_pretrained", _write_compressed, _dequantize_compressed
)
FINE_GRAINED = Library((), "Fp8Quantize and FineGrainedFP8Config", _write_fine_grained, _dequantize_fine_grained)
