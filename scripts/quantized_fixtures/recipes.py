"""Every fixture: which library quantizes which source, and how."""

from dataclasses import dataclass
from typing import Any

import torch

from scripts.quantized_fixtures.fp4_libraries import COMPRESSED_FP4, GPT_OSS, MODELOPT
from scripts.quantized_fixtures.libraries import AUTO_ROUND, AWQ, COMPRESSED, FINE_GRAINED, GPTQ, Library


@dataclass(frozen=True)
class Recipe:
    library: Library
    source: str
    options: dict[str, Any]
    environment: str = "current"
    dtype: torch.dtype = torch.bfloat16


def _gptq(source: str, **options: Any) -> Recipe:
    return Recipe(GPTQ, source, {"bits": 4, "sym": True, "desc_act": False} | options, dtype=torch.float16)


def _awq(source: str, **options: Any) -> Recipe:
    return Recipe(AWQ, source, {"w_bit": 4, "zero_point": True, "version": "GEMM"} | options, "older", torch.float16)


def _auto_round(source: str, packing: str, **options: Any) -> Recipe:
    return Recipe(AUTO_ROUND, source, {"packing": packing, "scheme": "W4A16"} | options, dtype=torch.float16)


def _compressed(source: str, scheme: str, environment: str = "current", **options: Any) -> Recipe:
    return Recipe(COMPRESSED, source, {"scheme": scheme} | options, environment)


def _fine_grained(source: str, block: int, *spared: str) -> Recipe:
    options = {"weight_block_size": (block, block), "modules_to_not_convert": ["lm_head", *spared]}
    return Recipe(FINE_GRAINED, source, options)


_MIXED = {
    "model.layers.0.self_attn.k_proj": {"bits": 8},
    "model.layers.0.self_attn.v_proj": {"bits": 16},
    "model.layers.0.mlp.up_proj": {"group_size": 32},
}
# Tuning fails on a hybrid model, and AutoRound cannot load a packed matrix as short as in_proj_a.
_UNTUNED = {"iters": 0, "disable_opt_rtn": True, "ignore_layers": "in_proj_a,in_proj_b"}
_FP8_MIXERS = {"in_fp8": ("*self_attn.?_proj", "*.in_proj_qkv", "*.in_proj_z", "*.out_proj"), "head": True}

RECIPES = {
    "gptq-symmetric": _gptq("qwen2", group_size=128),
    "gptq-asymmetric": _gptq("llama-untied", group_size=32, sym=False),
    "gptq-act-order": _gptq("llama", group_size=32, sym=False, desc_act=True),
    "gptq-v2": _gptq("qwen3", group_size=64, sym=False, format="gptq_v2"),
    "gptq-8-bit": _gptq("llama", bits=8, group_size=-1, sym=False),
    "gptq-act-order-moe": _gptq("qwen3-moe", group_size=32, desc_act=True),
    "gptq-qwen3.5": _gptq("qwen3.5-text", group_size=32),
    "awq": _awq("llama-biases", q_group_size=128),
    "awq-moe": _awq("qwen3-moe", q_group_size=64, modules_to_not_convert=["mlp.gate"]),
    "auto-round-gptq-packing": _auto_round("qwen3", "auto_round:auto_gptq", group_size=128),
    "auto-round-awq-packing": _auto_round("llama", "auto_round:auto_awq", group_size=32, sym=False),
    "auto-round-mixed": _auto_round("qwen2", "auto_round", group_size=64, layer_config=_MIXED),
    "auto-round-qwen3.5-moe": _auto_round("qwen3.5-moe-text", "auto_round", group_size=32, **_UNTUNED),
    "compressed-w4a16": _compressed("llama", "W4A16", gptq=True, group_size=64, actorder="weight"),
    "compressed-w4a16-asymmetric": _compressed("qwen2", "W4A16_ASYM", group_size=128),
    "compressed-w4a16-act-order": _compressed("llama", "W4A16", "older", gptq=True, group_size=32, actorder="group"),
    "compressed-w4a16-moe": _compressed("qwen3-moe", "W4A16", "older", group_size=128),
    "compressed-w4a16-qwen3.5": _compressed("qwen3.5", "W4A16_ASYM", group_size=32),
    "compressed-w8a16": _compressed("qwen3", "W8A16"),
    "compressed-w8a16-channel": _compressed("llama", "W8A16", strategy="channel", group_size=None),
    "compressed-fp8-tensor": _compressed("qwen2", "FP8"),
    "compressed-fp8-channel": _compressed("llama", "FP8_DYNAMIC"),
    "compressed-fp8-block": _compressed("llama", "FP8_BLOCK"),
    "fp8-block": _fine_grained("qwen3-wide-keys", 128),
    "fp8-block-moe": _fine_grained("qwen3-moe", 64, "model.layers.0.mlp.gate"),
    "compressed-nvfp4-moe": Recipe(COMPRESSED_FP4, "qwen3-moe", {"scheme": "NVFP4", "cache": True}),
    "compressed-mxfp4": Recipe(COMPRESSED_FP4, "qwen2", {"scheme": "MXFP4A16"}),
    "modelopt-nvfp4-moe": Recipe(MODELOPT, "qwen3-moe", {"preset": "NVFP4_DEFAULT_CFG"}, "modelopt"),
    "modelopt-nvfp4-qwen3.5": Recipe(
        MODELOPT, "qwen3.5-untied", {"preset": "W4A16_NVFP4_CFG", **_FP8_MIXERS}, "modelopt"
    ),
    "mxfp4-gpt-oss": Recipe(GPT_OSS, "gpt-oss", {}, "modelopt"),
}
