"""EAGLE-3: one layer that reads three of the target's, with a head of its own for the commonest tokens."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.blocks import Layer
from xpuray_worker.models.drafters import formats
from xpuray_worker.models.drafters.architecture import DrafterArchitecture
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import Config, Count, checked
from xpuray_worker.models.reading import read_attention, read_mlp, with_windows
from xpuray_worker.models.tensors import Tensors, vector

_NEUTRAL = {
    "embed_requires_grad": False,  # its embedding would no longer be the target's
    "logit_scale": 1,
    "num_hidden_layers": 1,
    "parallel_drafting": False,
    "use_aux_hidden_state": True,
}


class _Fields(msgspec.Struct, kw_only=True):
    draft_vocab_size: Count | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


@dataclass(frozen=True, kw_only=True)
class Eagle3Architecture(DrafterArchitecture):
    feature_norms: tuple[str, ...]  # each for an equal part of the target's features
    norm_before_residual: bool
    norm_output: bool  # whether the next pass takes the hidden state after the final norm


def read_eagle3(config: formats.Stated, target: Architecture) -> Eagle3Architecture:
    section = checked(config.get("eagle_config") or {}, dict[str, Any], formats.PLACE)
    flat, hidden = section | formats.flattened(config), target.hidden_size
    formats.refuse_options(flat, _NEUTRAL)
    stated, count = checked(flat, _Fields, formats.PLACE), target.num_layers
    names_outputs = "eagle_aux_hidden_state_layer_ids" not in config  # in eagle_config, as SGLang reads them
    taps = tuple(layer + names_outputs for layer in stated.eagle_aux_hidden_state_layer_ids or ())
    taps = taps or (2, count // 2, count - 3)
    is_qwen3 = flat.get("model_type") == "qwen3" and formats.is_speculators(config)
    layers = partial(_layers, qk_norm=is_qwen3 or formats.kind_of(config) == "Eagle3Qwen3ForCausalLM")
    family = Family("Eagle3DraftModel", "EAGLE-3", layers, {"num_hidden_layers": 1})
    own, width = formats.read_layers(family, flat, target, taps), len(taps) * hidden
    if stated.norm_before_fc and stated.fc_norm:
        raise formats.unsupported("both norm_before_fc and fc_norm")
    norms = {f"fc_norm.{index}": hidden for index in range(len(taps)) if stated.fc_norm}
    norms |= {"input_norm": width} if stated.norm_before_fc else {}
    sizes = norms | {"layers.0.hidden_norm": hidden, "norm": hidden}
    head = formats.own_head(stated.draft_vocab_size or target.vocab_size, target)
    return Eagle3Architecture(
        method="eagle3",
        own=own,
        extra=Tensors(
            [formats.projection("fc", hidden, width), head], {name: vector(name, sizes[name]) for name in sizes}
        ),
        taps=taps,
        feature_norms=tuple(norms),
        norm_before_residual=stated.norm_before_residual,
        norm_output=stated.norm_output,
    )


def _layers(config: Config, qk_norm: bool) -> list[Layer]:
    attention = read_attention(config, bias=config.attention_bias, partial_rope=True)
    attention = replace(attention, qk_norm=qk_norm, input_size=2 * config.hidden_size)
    mlp = replace(read_mlp(config), has_bias=bool(config.mlp_bias))
    return [Layer(each, mlp) for each in with_windows(config, attention, windowed=())]
