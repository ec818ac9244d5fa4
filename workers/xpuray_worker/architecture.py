"""What a model computes, read from its config.json. Whatever would come out wrong is refused here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from xpuray_worker.config import ConfigError

Count = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Fields = TypeVar("Fields")

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class LinearScaling:
    factor: Positive


@dataclass(frozen=True)
class Llama3Scaling:
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


@dataclass(frozen=True)
class YarnScaling:
    factor: Positive
    original_max_position_embeddings: Count
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    @property
    def amplitude(self) -> float:
        """What cosines and sines are multiplied by, to keep attention as sharp over the longer context."""
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1.0))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    max_context: int
    checkpoint_dtype: str | None
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    windows: tuple[int | None, ...]  # each layer's sliding window
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool


@dataclass(frozen=True, kw_only=True)
class _Family:
    """`defaults` fill in what a config leaves out. `fixed` holds whatever a config says, as in transformers."""

    model_type: str
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    qkv_bias: bool = False
    qk_norm: bool = False


_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
}

FAMILIES = {
    "LlamaForCausalLM": _Family(
        model_type="llama",
        defaults={"intermediate_size": 11008, "max_position_embeddings": 2048},
        fixed={"use_sliding_window": False, "layer_types": None},
    ),
    "MistralForCausalLM": _Family(
        model_type="mistral",
        defaults={"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8},
        fixed={"use_sliding_window": True, "max_window_layers": 0, "attention_bias": False, "mlp_bias": False},
    ),
    "Qwen2ForCausalLM": _Family(
        model_type="qwen2",
        defaults=_QWEN_DEFAULTS,
        fixed={"attention_bias": False, "mlp_bias": False},
        qkv_bias=True,
    ),
    "Qwen3ForCausalLM": _Family(
        model_type="qwen3",
        defaults={**_QWEN_DEFAULTS, "head_dim": 128},
        fixed={"mlp_bias": False},
        qk_norm=True,
    ),
}


class _Config(msgspec.Struct, kw_only=True):
    """The fields that matter, with the defaults that the families share."""

    intermediate_size: Count
    max_position_embeddings: Count
    original_max_position_embeddings: Count | None = None
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    is_causal: bool = True
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    use_sliding_window: bool | None = None
    sliding_window: int | None = 4096
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Takes a config as it was published or as transformers 5 saves it."""
    name = _family_name(config)
    family = FAMILIES[name]
    fields = _checked({**family.defaults, **config, **family.fixed}, _Config, "config.json")
    _refuse_unsupported(fields)
    num_heads = fields.num_attention_heads
    num_kv_heads = fields.num_key_value_heads or num_heads
    head_size = fields.head_dim or fields.hidden_size // num_heads
    if num_heads % num_kv_heads:
        raise ConfigError(
            f"config.json has {num_heads} query heads, which {num_kv_heads} key-value heads cannot share equally. "
            "Correct num_attention_heads or num_key_value_heads."
        )
    if head_size == 0 or head_size % 2:
        raise ConfigError(f"config.json gives heads of size {head_size}, and RoPE needs pairs. Correct head_dim.")
    rope_theta, rope_scaling = _rope(fields)
    return Architecture(
        name=name,
        num_layers=fields.num_hidden_layers,
        hidden_size=fields.hidden_size,
        intermediate_size=fields.intermediate_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        vocab_size=fields.vocab_size,
        max_context=_max_context(fields.max_position_embeddings, rope_scaling),
        checkpoint_dtype=fields.dtype or fields.torch_dtype,
        norm_eps=fields.rms_norm_eps,
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        windows=_windows(fields),
        qkv_bias=family.qkv_bias or bool(fields.attention_bias),
        output_bias=bool(fields.attention_bias),
        mlp_bias=bool(fields.mlp_bias),
        qk_norm=family.qk_norm,
        tied_embeddings=fields.tie_word_embeddings,
    )


def _checked(values: object, kind: type[Fields], place: str) -> Fields:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The model's {place} cannot be used: {error}. Correct it or serve another model.") from None


def _family_name(config: Mapping[str, Any]) -> str:
    names = _checked(config.get("architectures") or [], list[str], "list of architectures")
    for name, family in FAMILIES.items():
        if name in names or (not names and config.get("model_type") == family.model_type):
            return name
    found = ", ".join(names) or config.get("model_type") or "(none is named in config.json)"
    raise ConfigError(f"The architecture {found} is not supported. Serve a model of one of: {', '.join(FAMILIES)}.")


def _refuse_unsupported(fields: _Config) -> None:
    if fields.quantization_config:
        method = fields.quantization_config.get("quant_method", "an unnamed method")
        raise ConfigError(
            f"This checkpoint is quantized ({method}), which is not supported. "
            "Serve the model's float16 or bfloat16 checkpoint."
        )
    if fields.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"The activation {fields.hidden_act!r} is not supported. Serve a model that uses silu.")
    if not fields.is_causal:
        raise ConfigError("This model attends in both directions (is_causal is false). Serve a causal model.")


def _rope(fields: _Config) -> tuple[float, RopeScaling | None]:
    stated = fields.rope_scaling or fields.rope_parameters or {}
    rope = {key: value for key, value in stated.items() if value is not None}
    if any(isinstance(value, dict) for value in rope.values()):
        raise ConfigError("RoPE parameters for each type of layer are not supported. Serve a model with one set.")
    if rope.get("partial_rotary_factor", fields.partial_rotary_factor) not in (None, 1):
        raise ConfigError("partial_rotary_factor is not supported. Serve a model that rotates whole heads.")
    # A rope_scaling added by hand to a config that transformers 5 saved leaves the base in rope_parameters.
    theta = rope.get("rope_theta") or (fields.rope_parameters or {}).get("rope_theta") or fields.rope_theta
    theta = _checked(theta, float, "rope_theta")
    if theta <= 1:
        raise ConfigError(f"config.json has a rope_theta of {theta}, and it must be above 1. Correct it.")
    if fields.original_max_position_embeddings:
        rope["original_max_position_embeddings"] = fields.original_max_position_embeddings
    rope.setdefault("original_max_position_embeddings", fields.max_position_embeddings)
    match rope.get("rope_type", rope.get("type")):
        case None if "factor" in rope:
            raise ConfigError("config.json scales RoPE by a factor but does not say how. Add a rope_type.")
        case None | "default":
            return theta, None
        case "linear":
            return theta, _checked(rope, LinearScaling, "linear RoPE scaling")
        case "llama3":
            return theta, _checked(rope, Llama3Scaling, "llama3 RoPE scaling")
        case "yarn":
            return theta, _checked(rope, YarnScaling, "YaRN RoPE scaling")
        case other:
            raise ConfigError(
                f"The RoPE type {other!r} is not supported. Serve a model with one of: {', '.join(ROPE_TYPES)}."
            )


def _max_context(max_positions: int, scaling: RopeScaling | None) -> int:
    """Configs with llama3 scaling state the stretched length, and those with linear scaling the trained one."""
    if isinstance(scaling, LinearScaling):
        return int(max_positions * scaling.factor)
    if isinstance(scaling, YarnScaling):
        return int(scaling.original_max_position_embeddings * scaling.factor)
    return max_positions


def _windows(fields: _Config) -> tuple[int | None, ...]:
    window = fields.sliding_window if fields.use_sliding_window else None
    if window is not None and window < 1:
        raise ConfigError(f"config.json has a sliding_window of {window}. Make it positive, or null for none.")
    if fields.layer_types is None:
        return tuple(window if layer >= fields.max_window_layers else None for layer in range(fields.num_hidden_layers))
    if len(fields.layer_types) != fields.num_hidden_layers:
        raise ConfigError(
            f"config.json has {len(fields.layer_types)} layer_types for {fields.num_hidden_layers} layers. "
            "Give one for each layer."
        )
    if window is None and "sliding_attention" in fields.layer_types:
        raise ConfigError(
            "config.json has sliding_attention layers but no window. Set sliding_window and use_sliding_window."
        )
    return tuple(window if kind == "sliding_attention" else None for kind in fields.layer_types)
