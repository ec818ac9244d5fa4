"""Configs of real models, to be run with random weights."""

import json
import random
import string
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

# Random weights soon repeat themselves, which drafts would turn into a speed that no real model has.
RANDOM_WEIGHTS = {"load_format": "dummy", "skip_tokenizer_init": True, "speculative_config": {"method": "none"}}
_LONGEST_STEM = 6


def _shape(family: str, layers: int, hidden: int, mlp: int, heads: int, kv: int, vocab: int, context: int) -> Any:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        "transformers_version": "5.17.0",
    }


def _qwen3_5(family: str, model_type: str, **sizes: int) -> Any:
    """The text-only form."""
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": model_type,
        "head_dim": 256,
        "full_attention_interval": 4,
        "mtp_num_hidden_layers": 1,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "dtype": "bfloat16",
        "transformers_version": "5.17.0",
        **sizes,
    }


def _gemma4(layers: int, hidden: int, mlp: int, heads: int, kv: int, global_kv: int) -> Any:
    """The text-only form."""
    return {
        **_shape("Gemma4", layers, hidden, mlp, heads, kv, 262144, 262144),
        "model_type": "gemma4_text",
        "head_dim": 256,
        "global_head_dim": 512,
        "num_global_key_value_heads": global_kv,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _shape("Llama", 32, 4096, 14336, 32, 8, 128256, 32768),
    "llama-2-7b": _shape("Llama", 32, 4096, 11008, 32, 32, 32000, 4096),
    "qwen2.5-32b": _shape("Qwen2", 64, 5120, 27648, 40, 8, 152064, 32768),
    "qwen3-30b-a3b": {
        **_shape("Qwen3Moe", 48, 2048, 6144, 32, 4, 151936, 40960),
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "rope_theta": 1e6,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3.5-27b": _qwen3_5(
        "Qwen3_5",
        "qwen3_5_text",
        num_hidden_layers=64,
        hidden_size=5120,
        intermediate_size=17408,
        num_attention_heads=24,
        num_key_value_heads=4,
        linear_num_value_heads=48,
    ),
    "qwen3.5-35b-a3b": _qwen3_5(
        "Qwen3_5Moe",
        "qwen3_5_moe_text",
        num_hidden_layers=40,
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=2,
        linear_num_value_heads=32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gemma-4-31b": _gemma4(60, 5376, 21504, 32, 16, 4),
    "gemma-4-26b-a4b": {
        **_gemma4(30, 2816, 2112, 16, 8, 2),
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gpt-oss-20b": {
        **_shape("GptOss", 24, 2880, 2880, 64, 8, 201088, 131072),
        "model_type": "gpt_oss",
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        },
    },
    "toy": _shape("Llama", 2, 64, 128, 4, 2, 512, 32768),
}


def write_shape(name: str, folder: Path) -> str:
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return str(folder)


def write_tokenizer(name: str, folder: Path) -> None:
    """A byte-level one with a token for every id of the shape, the last three being Qwen's markers.

    Each word is a shorter one with a few more letters, as in a trained vocabulary: a mask's cost follows that tree.
    """
    added = [AddedToken("<|im_end|>", special=True), AddedToken("<tool_call>"), AddedToken("</tool_call>")]
    words, rng = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet())), random.Random(0)
    stems = ["\u0120", *string.ascii_letters]
    while len(words) < SHAPES[name]["vocab_size"] - len(added):
        word = rng.choice(stems) + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 4)))
        words[word] = None
        if len(word) <= _LONGEST_STEM:
            stems.append(word)
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens(added)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
