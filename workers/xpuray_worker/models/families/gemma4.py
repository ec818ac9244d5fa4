"""Gemma 4: Gemma 3's layers with larger heads in the full ones, a norm on V, and perhaps experts beside the MLP."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import msgspec
from msgspec import structs

from xpuray_worker.config import ConfigError
from xpuray_worker.models.blocks import MLP, Attention, Layer, MixtureBesideMLP
from xpuray_worker.models.families.gemma3 import GEMMA3, NORMS, OUTPUT_NORMS, read_attention_of, read_extras, read_ropes
from xpuray_worker.models.fields import Config, Count, NotNegative
from xpuray_worker.models.reading import check_experts, layer_types, read_mlp


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _Fields(msgspec.Struct, kw_only=True):
    global_head_dim: Count | None = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None  # how transformers saves the two above
    attention_k_eq_v: bool = False
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    hidden_size_per_layer_input: NotNegative | None = 256
    num_kv_shared_layers: NotNegative | None = None
    enable_moe_block: bool = False


class _Experts(msgspec.Struct):
    num_experts: Count
    top_k_experts: Count
    moe_intermediate_size: Count


def read_attentions(config: Config) -> Iterator[Attention]:
    stated, ropes = config.more(_Fields), read_ropes(config)
    if stated.use_bidirectional_attention == "all":
        raise ConfigError("This model attends in both directions (use_bidirectional_attention). Serve a causal model.")
    full = _Heads(stated.global_head_dim, stated.num_global_key_value_heads if stated.attention_k_eq_v else None)
    by_layer = {index.lstrip("0") or "0": heads for index, heads in (stated.per_layer_config or {}).items()}
    for index, kind in enumerate([*layer_types(config, 6)[:-1], "full_attention"]):  # as transformers forces it
        is_full = kind == "full_attention"
        heads = by_layer.get(str(index), full if is_full and stated.per_layer_config is None else _Heads())
        own = structs.replace(config, **{name: size for name, size in structs.asdict(heads).items() if size})
        attention = read_attention_of(own, kind, ropes[kind])
        yield replace(
            attention,
            v_norm=True,
            scale=1.0,
            sees_whole_images=stated.use_bidirectional_attention == "vision" and not is_full,
            modules=attention.modules[:2] if is_full and stated.attention_k_eq_v else attention.modules,
        )


def read_layers(config: Config) -> list[Layer]:
    mlp: MLP | MixtureBesideMLP
    mlp, norms = replace(read_mlp(config), activation="gelu_tanh"), NORMS
    if config.more(_Fields).enable_moe_block:
        count, per_token, width = structs.astuple(config.more(_Experts))
        check_experts(per_token, count, "top_k_experts")
        shared = replace(mlp, is_expert=True)
        mlp = MixtureBesideMLP(config.hidden_size, count, per_token, width, True, shared, activation="gelu_tanh")
        norms = NORMS[0], ""  # the block has three of its own, which differ only in their weights
    return [Layer(attention, mlp, norms, OUTPUT_NORMS, has_scalar=True) for attention in read_attentions(config)]


def _layers(config: Config) -> list[Layer]:
    stated = config.more(_Fields)
    features = {
        "an embedding for each layer (hidden_size_per_layer_input)": stated.hidden_size_per_layer_input,
        "layers that share keys and values (num_kv_shared_layers)": stated.num_kv_shared_layers,
    }
    if found := " and ".join(name for name, size in features.items() if size):
        raise ConfigError(
            f"Gemma 4 with {found}, as in E2B and E4B, is not supported. Serve the 12B, the 26B-A4B or the 31B."
        )
    return read_layers(config)


_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
GEMMA4 = GEMMA3._replace(
    name="Gemma4ForCausalLM",
    model_type="gemma4_text",
    layers=_layers,
    defaults={
        **GEMMA3.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_parameters": _ROPES,
    },
    multimodal=("Gemma4ForConditionalGeneration", "gemma4"),
    # Some quantizers write float16. It runs in that, but with little room, so a card that has bfloat16 takes it.
    fixed={**GEMMA3.fixed, "dtype": "bfloat16"},
    norm_offset=0.0,
    extras=read_extras,
)
_UNIFIED = GEMMA4._replace(
    name="Gemma4UnifiedForCausalLM",
    model_type="gemma4_unified_text",
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    },
    fixed={**GEMMA4.fixed, "hidden_size_per_layer_input": 0, "enable_moe_block": False},
    multimodal=("Gemma4UnifiedForConditionalGeneration", "gemma4_unified"),
)
FAMILIES = [GEMMA4, _UNIFIED]
