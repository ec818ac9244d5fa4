"""The tiny random models that the libraries quantize, and the random tokens that calibrate them."""

import copy
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCAB_SIZE = 64

# Two ranks get 64 inputs each of o_proj and of an expert's down_proj, and so cut a group of 128.
_DENSE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_HYBRID = _DENSE | {
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_HYBRID_EXPERTS = {key: value for key, value in _HYBRID.items() if key != "intermediate_size"} | _EXPERTS
_HYBRID_EXPERTS |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_GPT_OSS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 128, "sliding_window": 8}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 128}
_VISION |= {"patch_size": 2, "num_position_embeddings": 4}

SOURCES: dict[str, dict[str, Any]] = {
    "llama": _DENSE | {"model_type": "llama"},
    "llama-untied": _DENSE | {"model_type": "llama", "tie_word_embeddings": False},
    "llama-biases": _DENSE | {"model_type": "llama", "attention_bias": True},
    "qwen2": _DENSE | {"model_type": "qwen2"},
    "qwen3": _DENSE | {"model_type": "qwen3"},
    # transformers leaves a matrix alone unless whole blocks tile it.
    "qwen3-wide-keys": _DENSE | {"model_type": "qwen3", "num_key_value_heads": 4},
    "qwen3-moe": _DENSE | _EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3.5-text": _HYBRID | {"model_type": "qwen3_5_text"},
    "qwen3.5-moe-text": _HYBRID_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3.5": {"model_type": "qwen3_5", "text_config": _HYBRID, "vision_config": _VISION, "tie_word_embeddings": True},
    "qwen3.5-untied": {
        "model_type": "qwen3_5",
        "text_config": _HYBRID | {"tie_word_embeddings": False},
        "vision_config": _VISION,
    },
    "gpt-oss": _DENSE | _GPT_OSS | {"model_type": "gpt_oss"},
}


def model_class(config: Any) -> Any:
    has_vision = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def write_source(name: str, dtype: torch.dtype, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(SOURCES[name]))
    model = model_class(config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if key.endswith("norm.weight"):
            weight.data.add_(0.3 * noise)
        elif weight.ndim == 1:
            weight.data.copy_(0.3 * noise)
        else:
            # Columns of unlike sizes give each group a scale and a zero of its own, and act-order something to sort.
            sizes = (0.4 * torch.randn(weight.shape[-1], generator=generator)).exp()
            weight.data.copy_(noise * sizes / weight.shape[-1] ** 0.5)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB_SIZE)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inputs = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w0", model_input_names=inputs
    )


def random_tokens(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1, VOCAB_SIZE), k=length)


def calibration() -> list[list[int]]:
    return [random_tokens(64, seed) for seed in range(1, 17)]
