"""gpt-oss: attention with sinks, a short window on every other layer, and clamped experts with biases."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec
from msgspec import structs

from xpuray_worker.config import ConfigError
from xpuray_worker.models.blocks import BiasedMixture, Layer
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import Config, Count, Positive
from xpuray_worker.models.reading import check_experts, layer_types, read_attention, with_windows

_ALPHA = 1.702
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class _Fields(msgspec.Struct, kw_only=True):
    num_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: float = _ALPHA


def _layers(config: Config) -> Iterator[Layer]:
    count, per_token, limit, alpha = structs.astuple(config.more(_Fields))
    if alpha != _ALPHA:
        raise ConfigError(f"A swiglu_alpha of {alpha} is not supported. Serve a model that has {_ALPHA}.")
    check_experts(per_token, count)
    config = structs.replace(config, layer_types=layer_types(config, 2))
    if not (config.rope_scaling or config.rope_parameters):
        config.rope_parameters = _YARN
    attention = replace(read_attention(config, bias=config.attention_bias), has_sinks=True)
    sizes = config.hidden_size, count, per_token, config.intermediate_size
    mixture = BiasedMixture(*sizes, normalizes=True, shared=None, activation="clamped_swiglu", limit=limit)
    return (Layer(each, mixture) for each in with_windows(config, attention))


_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
}
_FIXED = {"use_sliding_window": True, "hidden_act": "silu"}
FAMILIES = [Family("GptOssForCausalLM", "gpt_oss", _layers, _DEFAULTS, _FIXED, {"num_local_experts": "num_experts"})]
