"""The fields of config.json that matter, and their types."""

from typing import Annotated, Any, TypeVar

import msgspec

from xpuray_worker.config import ConfigError

Count = Annotated[int, msgspec.Meta(gt=0)]
NotNegative = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
Fields = TypeVar("Fields")


class Config(msgspec.Struct, kw_only=True):
    """With the defaults that the families share."""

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
    qkv_bias: bool = False
    mlp_bias: bool | None = None
    is_causal: bool = True
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    use_sliding_window: bool | None = None
    sliding_window: int | None = 4096
    max_window_layers: int = 0
    layer_types: list[str] | None = None
    mtp_num_hidden_layers: NotNegative | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None
    values: dict[str, Any]  # every field, as it was stated

    @property
    def indices(self) -> range:
        return range(self.num_hidden_layers)

    def more(self, kind: type[Fields]) -> Fields:
        """Fields that only some families have."""
        return checked(self.values, kind, "config.json")


class MixtureConfig(msgspec.Struct, kw_only=True):
    num_experts: NotNegative
    num_experts_per_tok: Count
    moe_intermediate_size: Count
    shared_expert_intermediate_size: NotNegative = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


def checked(values: object, kind: type[Fields], place: str) -> Fields:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The model's {place} cannot be used: {error}. Correct it or serve another model.") from None
