"""Gemma 3: a norm before and after each block, five windows to each full layer, and a RoPE for each of the two."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import structs

from xpuray_worker.config import ConfigError
from xpuray_worker.models.blocks import Attention, Layer
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import Config, Count, Positive, checked
from xpuray_worker.models.reading import layer_types, read_attention, read_mlp, with_windows

NORMS = ("input_layernorm", "pre_feedforward_layernorm")
OUTPUT_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


class _Fields(msgspec.Struct, kw_only=True):
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    rope_local_base_freq: Positive = 10000.0
    attn_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | None = None


class _Logits(msgspec.Struct):
    final_logit_softcapping: Positive | None = None


def read_ropes(config: Config) -> dict[str, dict[str, Any]]:
    """The stated parameters for each type of layer. A rope_scaling applies to the full layers."""
    stated = checked(config.rope_parameters or {}, dict[str, dict[str, Any] | None], "rope_parameters")
    full = (stated.get("full_attention") or {}) | (config.rope_scaling or {})
    return {"sliding_attention": stated.get("sliding_attention") or {}, "full_attention": full}


def read_attention_of(config: Config, kind: str, rope: Mapping[str, Any]) -> Attention:
    own = structs.replace(config, rope_scaling=None, rope_parameters=dict(rope), layer_types=[kind])
    return replace(with_windows(own, read_attention(own, bias=config.attention_bias))[0], qk_norm=True)


def _layers(config: Config) -> Iterator[Layer]:
    stated, ropes = config.more(_Fields), read_ropes(config)
    if stated.use_bidirectional_attention:
        raise ConfigError("This model attends in both directions (use_bidirectional_attention). Serve a causal model.")
    ropes["sliding_attention"].setdefault("rope_theta", stated.rope_local_base_freq)
    mlp, scale = replace(read_mlp(config), activation="gelu_tanh"), stated.query_pre_attn_scalar**-0.5
    for kind in layer_types(config, stated.sliding_window_pattern):
        attention = read_attention_of(config, kind, ropes[kind])
        yield Layer(replace(attention, scale=scale, soft_cap=stated.attn_logit_softcapping), mlp, NORMS, OUTPUT_NORMS)


def read_extras(config: Config) -> dict[str, Any]:
    return {"embedding_scale": config.hidden_size**0.5, "logit_cap": config.more(_Logits).final_logit_softcapping}


GEMMA3 = Family(
    "Gemma3ForCausalLM",
    "gemma3_text",
    _layers,
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    fixed={"use_sliding_window": True},
    synonyms={"hidden_activation": "hidden_act"},
    multimodal=("Gemma3ForConditionalGeneration", "gemma3"),
    norm_offset=1.0,
    activations=("gelu_pytorch_tanh",),
    extras=lambda config: read_extras(config) | {"overflows_float16": True},
)
FAMILIES = [GEMMA3]
