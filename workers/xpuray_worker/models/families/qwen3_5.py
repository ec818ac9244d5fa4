"""Qwen3.5, dense or with experts: delta nets between layers of gated attention, and norms centred on zero."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import msgspec

from xpuray_worker.config import ConfigError
from xpuray_worker.models.blocks import Attention, DeltaNet, Layer
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import Config, Count
from xpuray_worker.models.reading import read_attention, read_mixtures, read_mlp


class DeltaNetConfig(msgspec.Struct, kw_only=True):
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(gt=1)] = 4
    full_attention_interval: Count = 4
    attn_output_gate: bool = True
    output_gate_type: str | None = None


def read_mixers(config: Config, *, is_fused: bool = False) -> Iterator[Attention | DeltaNet]:
    stated = config.more(DeltaNetConfig)
    key_heads, value_heads = stated.linear_num_key_heads, stated.linear_num_value_heads
    if not stated.attn_output_gate:
        raise ConfigError("Qwen3.5 without attn_output_gate is not supported. Serve a model that has the gate.")
    if (gate := stated.output_gate_type) not in (None, "silu", "swish"):
        raise ConfigError(f"The output_gate_type {gate!r} is not supported. Serve a model that uses silu.")
    if value_heads % key_heads:
        raise ConfigError(
            f"config.json has {value_heads} delta-net value heads, which {key_heads} key heads cannot share equally. "
            "Correct linear_num_value_heads or linear_num_key_heads."
        )
    are_full = [kind == "full_attention" for kind in config.layer_types or ()]
    are_full = are_full or [(index + 1) % stated.full_attention_interval == 0 for index in config.indices]
    if not any(are_full):
        raise ConfigError(
            "A model with no full_attention layer is not supported. Correct layer_types or full_attention_interval."
        )
    sizes = stated.linear_key_head_dim, stated.linear_value_head_dim, stated.linear_conv_kernel_dim
    net = DeltaNet(config.hidden_size, key_heads, value_heads, *sizes, is_fused)
    full = replace(read_attention(config, bias=config.attention_bias, partial_rope=True), qk_norm=True, is_gated=True)
    return (full if is_full else net for is_full in are_full)


_DENSE = Family(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    lambda config: (Layer(mixer, read_mlp(config)) for mixer in read_mixers(config)),
    defaults={
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    },
    multimodal=("Qwen3_5ForConditionalGeneration", "qwen3_5"),
    layer_types=("full_attention", "linear_attention"),
    norm_offset=1.0,
)
_SPARSE = _DENSE._replace(
    name="Qwen3_5MoeForCausalLM",
    model_type="qwen3_5_moe_text",
    layers=lambda config: map(Layer, read_mixers(config), read_mixtures(config)),
    defaults={
        **_DENSE.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    # It has no dense MLP, whatever the size.
    fixed={"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": True, "intermediate_size": 1},
    multimodal=("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
)
FAMILIES = [_DENSE, _SPARSE]
