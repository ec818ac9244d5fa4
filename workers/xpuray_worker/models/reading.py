"""The blocks that several families share, from the usual fields of a config."""

from collections.abc import Container
from dataclasses import replace

from xpuray_worker.config import ConfigError
from xpuray_worker.models.blocks import MLP, Attention, Mixture
from xpuray_worker.models.fields import Config, MixtureConfig
from xpuray_worker.models.rope import read_rope


def read_attention(config: Config, *, bias: bool | None = False, partial_rope: bool = False) -> Attention:
    num_heads = config.num_attention_heads
    num_kv_heads = config.num_key_value_heads or num_heads
    head_size = config.head_dim or config.hidden_size // num_heads
    if num_heads % num_kv_heads:
        raise ConfigError(
            f"config.json has {num_heads} query heads, which {num_kv_heads} key-value heads cannot share equally. "
            "Correct num_attention_heads or num_key_value_heads."
        )
    return Attention(
        hidden_size=config.hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        rope=read_rope(config, head_size, may_be_partial=partial_rope),
        qkv_bias=bool(bias),
        output_bias=bool(bias),
    )


def with_windows(config: Config, attention: Attention, windowed: Container[int] | None = None) -> list[Attention]:
    """For each layer. Without layer_types, the `windowed` layers have the window; None is all of them."""
    window = config.sliding_window if config.use_sliding_window else None
    if window is not None and window < 1:
        raise ConfigError(f"config.json has a sliding_window of {window}. Make it positive, or null for none.")
    if config.layer_types is not None:
        windowed = [index for index, kind in enumerate(config.layer_types) if kind == "sliding_attention"]
        if windowed and window is None:
            raise ConfigError(
                "config.json has sliding_attention layers but no window. Set sliding_window and use_sliding_window."
            )
    sliding = replace(attention, window=window)
    return [sliding if windowed is None or index in windowed else attention for index in config.indices]


def layer_types(config: Config, period: int) -> list[str]:
    """Those that are stated, or else windows, with a full layer at the end of each period."""
    usual = ["sliding_attention" if (index + 1) % period else "full_attention" for index in config.indices]
    return list(config.layer_types or usual)


def read_mlp(config: Config) -> MLP:
    return MLP(config.hidden_size, config.intermediate_size)


def check_experts(per_token: int, count: int, field: str = "num_experts_per_tok") -> None:
    if per_token > count:
        raise ConfigError(
            f"config.json gives each token {per_token} experts out of {count}. "
            f"Correct {field} or the number of experts."
        )


def read_mixtures(config: Config) -> list[MLP | Mixture]:
    """For each layer. Some may have a dense MLP."""
    stated, hidden = config.more(MixtureConfig), config.hidden_size
    step, dense = stated.decoder_sparse_step, stated.mlp_only_layers or ()
    are_sparse = [(index + 1) % step == 0 and index not in dense for index in config.indices]
    count, per_token, shared = stated.num_experts, stated.num_experts_per_tok, stated.shared_expert_intermediate_size
    if any(are_sparse):
        check_experts(per_token, count)
    expert = MLP(hidden, shared, is_expert=True) if shared else None
    mixture = Mixture(hidden, count, per_token, stated.moe_intermediate_size, stated.norm_topk_prob, expert)
    return [mixture if is_sparse else read_mlp(config) for is_sparse in are_sparse]
