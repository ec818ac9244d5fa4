"""Tiny random checkpoints, written by transformers.

Their weights are far larger than a fresh model's, and norms and biases are random too, so that a wrong rotation,
bias, window or norm moves the logprobs by much more than rounding does. They have no tokenizer.
"""

import copy
import json
import random

import torch

# No size divides evenly among 3 or 4 ranks in units of 128, so shards are uneven.
VOCAB_SIZE = 515
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

VARIANTS = {
    "llama": {"model_type": "llama"},
    "llama-biases-tied": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-llama3": {
        "model_type": "llama",
        "rope_parameters": {**LLAMA3, "original_max_position_embeddings": 128, "rope_theta": 500.0},
    },
    "llama-linear": {
        "model_type": "llama",
        "num_key_value_heads": 6,
        "rope_parameters": {"rope_type": "linear", "factor": 4.0},
    },
    "llama-yarn": {"model_type": "llama", "rope_parameters": YARN},
    "mistral": {"model_type": "mistral", "sliding_window": 21, "head_dim": 32, "num_key_value_heads": 3},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    "qwen2-yarn": {
        "model_type": "qwen2",
        "num_key_value_heads": 1,
        "rope_parameters": {**YARN, "beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.3},
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True, "rope_theta": 1e6},
    "qwen3-layer-types": {
        "model_type": "qwen3",
        "head_dim": 16,
        "attention_bias": True,
        "use_sliding_window": True,
        "sliding_window": 21,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
}


def tiny_config(variant, **overrides):
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy({**SHAPE, **VARIANTS[variant], **overrides}))


def make_checkpoint(folder, variant="llama", *, max_shard_size="1GB", dtype=torch.float32, **overrides):
    """Writes a variant into `folder` and returns the folder. `overrides` are config fields."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(tiny_config(variant, **overrides))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("norm.weight"):
            weight.data.copy_(1 + 0.3 * noise)
        elif name.endswith(".bias"):
            weight.data.copy_(0.3 * noise)
        else:
            weight.data.copy_(1.3 * noise / weight.shape[1] ** 0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompt(length, seed=0, vocab_size=VOCAB_SIZE):
    return random.Random(seed).choices(range(vocab_size), k=length)
