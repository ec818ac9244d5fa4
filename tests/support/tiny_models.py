"""Tiny random checkpoints, written by transformers.

Their weights are far larger than a fresh model's, and norms and biases are random too, so that a wrong rotation,
bias, window or norm moves the logprobs by much more than rounding does. They have no tokenizer.
"""

import copy
import json
import random
import shutil
from pathlib import Path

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
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 104}
HYBRID = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2]},
}
QWEN3_5 = {**HYBRID, "model_type": "qwen3_5_text"}
QWEN3_5_MOE = {**HYBRID, **EXPERTS, "model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 136}
_HYBRID_TYPES = ("qwen3_5", "qwen3_next")
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
GEMMA = {
    "head_dim": 32,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "pad_token_id": None,
}
GEMMA4 = {
    **GEMMA,
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 6.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}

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
    "phi3": {
        "model_type": "phi3",
        "pad_token_id": None,
        "sliding_window": 21,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 512,  # so that transformers takes the short factors at every length
        "rope_parameters": {
            "rope_type": "longrope",
            "factor": 4.0,
            "short_factor": [1.0, 1.2, 1.5, 1.7, 2.0, 2.5],
            "long_factor": [1.5, 2.0, 4.0, 6.0, 9.0, 12.0],
        },
    },
    "qwen2-moe": {**EXPERTS, "model_type": "qwen2_moe", "shared_expert_intermediate_size": 136, "mlp_only_layers": [1]},
    "qwen3-moe": {**EXPERTS, "model_type": "qwen3_moe", "head_dim": 32, "norm_topk_prob": True},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3.5": QWEN3_5,
    "qwen3.5-moe": QWEN3_5_MOE,
    "qwen3-next": {
        **QWEN3_5_MOE,
        "model_type": "qwen3_next",
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    },
    "qwen3.5-published": {
        **QWEN3_5,
        "tie_word_embeddings": True,
        "linear_num_key_heads": 3,
        "rope_parameters": HYBRID["rope_parameters"] | YARN,
    },
    "qwen3.5-moe-published": {
        **QWEN3_5_MOE,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "gemma3": {
        **GEMMA,
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": GEMMA4,
    "gemma4-moe": {
        **GEMMA4,
        "num_key_value_heads": 3,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 104,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "head_dim": 32,
        "intermediate_size": 160,
        "sliding_window": 21,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "rope_parameters": {**YARN, "truncate": False},
    },
}

# What the published configs have and these variants lack: their spellings, which transformers 5 rewrites when it saves,
# a window after a full layer, and several KV heads in a full one. No value is a default. None leaves a field out.
_GEMMA4_AS_PUBLISHED = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "pad_token_id": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 2e4},
    },
}
AS_PUBLISHED = {
    "gemma3": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "sliding_window_pattern": 3,
        "rope_theta": 2e4,
        "rope_local_base_freq": 300.0,
        "pad_token_id": 0,
    },
    "gemma4": _GEMMA4_AS_PUBLISHED | {"num_key_value_heads": 6, "num_global_key_value_heads": 3},
    "gemma4-moe": _GEMMA4_AS_PUBLISHED | {"num_global_key_value_heads": 2},
    "gpt-oss": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": None,
        "rope_theta": 700,
        "rope_scaling": {**YARN, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
        "experts_per_token": 3,
        "initial_context_length": 128,
    },
    "qwen3-next": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "full_attention_interval": 3,
        "rope_parameters": None,
        "rope_theta": 700,
        "partial_rotary_factor": 0.5,
        "linear_conv_kernel_dim": 3,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "use_sliding_window": False,
    },
}


def tiny_config(variant, **overrides):
    """Of the language model alone."""
    from transformers import AutoConfig

    fields = copy.deepcopy({**SHAPE, **VARIANTS[variant], **overrides})
    if fields["model_type"] == "qwen3_5_moe_text":
        del fields["intermediate_size"]
    return AutoConfig.for_model(**fields)


def make_checkpoint(folder, variant="llama", *, max_shard_size="1GB", dtype=torch.float32, **overrides):
    """Writes a variant into `folder` and returns the folder. `overrides` are config fields."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(tiny_config(variant, **overrides))
    generator = torch.Generator().manual_seed(0)
    randomize(model, generator)
    _widen_router_margins(model, generator)
    if variant.endswith("-published"):
        _save_as_published(model.to(dtype), folder, max_shard_size)
    else:
        model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def make_checkpoint_as_published(folder, variant):
    """Its config.json has the fields of `AS_PUBLISHED` just as they stand there."""
    path = make_checkpoint(folder, variant, **AS_PUBLISHED[variant]) / "config.json"
    fields = SHAPE | VARIANTS[variant] | AS_PUBLISHED[variant]
    stated = {name: value for name, value in fields.items() if value is not None or name.endswith("token_id")}
    path.write_text(json.dumps(stated | {"architectures": json.loads(path.read_text())["architectures"]}))
    return folder


def make_worded_checkpoint(folder, small_model, **overrides):
    """A tiny Llama with the small model's tokenizer and chat template. It writes nonsense, at little cost."""
    config = json.loads(Path(small_model, "config.json").read_text())
    make_checkpoint(folder, vocab_size=config["vocab_size"], eos_token_id=config["eos_token_id"], **overrides)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(small_model, name), folder)
    return folder


def randomize(model, generator):
    is_hybrid = model.config.model_type.startswith(_HYBRID_TYPES)
    is_gemma = model.config.model_type.startswith("gemma")
    is_centred = is_hybrid or model.config.model_type.startswith("gemma3")
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", "router.scale", "per_expert_scale")):
            centre = 0 if is_centred and "linear_attn" not in name else 1
            # Gemma 4 has the scale of its scores in these weights.
            gain = len(weight) ** -0.5 if is_gemma and centre and name.endswith("k_norm.weight") else 1
            weight.data.copy_(gain * (centre + 0.3 * noise))
        elif name.endswith("layer_scalar"):
            weight.data.copy_(0.7 + 0.2 * noise.tanh())
        elif name.endswith("sinks"):
            weight.data.copy_(2 + noise)
        elif name.endswith("bias"):
            weight.data.copy_(0.3 * noise)
        elif name.endswith("A_log"):
            # From heads that remember hundreds of tokens to heads that remember three.
            weight.data.copy_(torch.linspace(-7, -1, len(weight))[noise.argsort()])
        else:
            weight.data.copy_(1.3 * noise / weight.shape[-1] ** 0.5)


def _widen_router_margins(model, generator):
    """Random routers have near ties, at which rounding picks another expert.

    So the embedding gives each token evenly spaced scores, in channels that the layers hardly write to, and each
    router reads mostly those, in an order of its own.
    """
    sparse = [(layer, router) for layer in model.model.layers if (router := _router_of(layer)) is not None]
    if not sparse:
        return
    count, embedding = len(sparse[0][1].weight), model.model.embed_tokens.weight.data
    assert count <= embedding.shape[1] // 2, "the scores need channels of their own"
    places = torch.rand(len(embedding), count, generator=generator).argsort()
    embedding[:, :count] = torch.linspace(-0.3, 0.3, count)[places]
    is_transposed = model.config.model_type == "gpt_oss"
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.bias", "down_proj_bias")) or (name.endswith("down_proj") and is_transposed):
            weight.data[..., :count] *= 1e-3
        elif name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            weight.data[..., :count, :] *= 1e-3
    for layer, router in sparse:
        if hasattr(layer, "router"):
            layer.router.scale.data[:count] = 1
        else:
            is_hybrid = model.config.model_type.startswith(_HYBRID_TYPES)
            layer.post_attention_layernorm.weight.data[:count] = 0 if is_hybrid else 1
        router.weight.data.mul_(0.01)[torch.arange(count), torch.randperm(count, generator=generator)] = 8.0


def _router_of(layer):
    if hasattr(layer, "router"):
        return layer.router.proj
    return getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None)


def _save_as_published(text_model, folder, max_shard_size):
    """Beside a vision tower and a head for multi-token prediction, with each layer's experts in two tensors."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text = text_model.config
    config = AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict() | {"attn_output_gate": True, "mtp_num_hidden_layers": 1},
        vision_config=VISION | {"out_hidden_size": text.hidden_size, "num_position_embeddings": 4},
        tie_word_embeddings=text.tie_word_embeddings,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config).to(text_model.dtype)
    model.model.language_model, model.lm_head = text_model.model, text_model.lm_head
    layer = text_model.model.layers[text.layer_types.index("full_attention")]
    head = {f"layers.0.{name}": tensor.flip(0) for name, tensor in layer.state_dict().items()}
    noise = torch.randn(text.hidden_size + 3, 2 * text.hidden_size, generator=torch.Generator().manual_seed(1))
    head["fc.weight"] = (noise[3:] / text.hidden_size**0.5).to(text_model.dtype)
    for row, norm in enumerate(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")):
        head[f"{norm}.weight"] = (0.3 * noise[row, : text.hidden_size]).to(text_model.dtype)
    tensors = model.state_dict() | {f"mtp.{name}": tensor for name, tensor in head.items()}
    model.save_pretrained(folder, state_dict=tensors, max_shard_size=max_shard_size, save_original_format=False)

    path = folder / "config.json"
    saved = json.loads(path.read_text())
    saved["text_config"]["dtype"] = saved.pop("dtype")
    path.write_text(json.dumps(saved))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompt(length, seed=0, vocab_size=VOCAB_SIZE):
    return random.Random(seed).choices(range(vocab_size), k=length)
