"""DFlash, which drafts a block of tokens in one pass, and DFlash2, which adds convolutions and a selector."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from xpuray_worker.config import MAX_DRAFTS, ConfigError
from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.blocks import Layer
from xpuray_worker.models.drafters import formats
from xpuray_worker.models.drafters.architecture import DrafterArchitecture
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import Config, Count, NotNegative, checked
from xpuray_worker.models.reading import read_attention, read_mlp, with_windows
from xpuray_worker.models.tensors import Plain, Slice, Tensors, vector

CONVOLUTIONS = ("attention_conv", "mlp_conv")
CODEBOOKS = ("predecessor_codebook", "successor_codebook")
SELECTOR_PROJECTION = "candidate_selector.hidden_projection"

_NEUTRAL = {
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "final_logit_softcapping": 0,
    "input_embedding_scale": 1,
    "is_neox_style": True,
    "logit_scale": 1,
    "output_multiplier": 1,
    "projector_type": None,
    "target_streams_per_layer": 1,
    "use_aux_hidden_state": True,
}


class _Fields(msgspec.Struct, kw_only=True):
    block_size: Annotated[int, msgspec.Meta(ge=2, le=64)]
    mask_token_id: NotNegative
    num_hidden_layers: Count
    draft_vocab_size: Count | None = None
    sample_from_anchor: bool = False
    target_layer_ids: list[int] | None = None  # layers whose outputs it reads
    aux_hidden_state_layer_ids: list[int] | None = None  # layers whose inputs it reads
    layer_types: list[str] | None = None
    use_swa: bool = False
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool | None = None


class SecondVersion(msgspec.Struct, frozen=True):
    conv_kernel_size: Count
    conv_group_size: Count
    selector_rank: Count
    selector_top_k: Count


@dataclass(frozen=True, kw_only=True)
class DFlashArchitecture(DrafterArchitecture):
    """A block has `reach` tokens: the last known one, and then masks."""

    mask_token_id: int
    first_draft: int  # the place in a block whose output gives it
    are_causal: tuple[bool, ...]  # for each layer, within a block
    second_version: SecondVersion | None


def read_dflash(config: formats.Stated, target: Architecture) -> DFlashArchitecture:
    flat, hidden = formats.flattened(config), target.hidden_size
    formats.refuse_options(flat, _NEUTRAL)
    stated = checked(flat, _Fields, formats.PLACE)
    if stated.mask_token_id >= target.vocab_size:
        raise formats.unsupported(f"the mask_token_id {stated.mask_token_id}, outside the model's vocabulary")
    is_second = formats.kind_of(config) in ("dflash2", "DFlash2DraftModel")
    kinds, taps = _layer_types(stated), _taps(stated, target)
    window = flat.get("swa_window_size") or flat.get("sliding_window")
    own = formats.read_layers(_FAMILY, flat | {"layer_types": kinds, "sliding_window": window}, target, taps)
    second = checked(flat, SecondVersion, formats.PLACE) if is_second else None
    matmuls = [formats.projection("fc", hidden, len(taps) * hidden)]
    plain = {name: vector(name, hidden) for name in ("hidden_norm", "norm")}
    if stated.draft_vocab_size not in (None, target.vocab_size):
        if second:
            raise formats.unsupported("both a selector and a smaller vocabulary")
        matmuls.append(formats.own_head(stated.draft_vocab_size or 0, target))
    for tensors in _second_version_tensors(second, own) if second else ():
        matmuls += tensors.matmuls
        plain |= tensors.plain
    first_draft = 0 if stated.sample_from_anchor else 1
    most = min(stated.block_size - first_draft, MAX_DRAFTS)
    return DFlashArchitecture(
        method="dflash",
        own=own,
        extra=Tensors(matmuls, plain),
        taps=taps,
        max_drafts=most,
        max_fixed_drafts=most,
        reach=stated.block_size,
        mask_token_id=stated.mask_token_id,
        first_draft=first_draft,
        are_causal=tuple(_is_causal(stated, kind, is_second and formats.is_speculators(config)) for kind in kinds),
        second_version=second,
    )


def _layers(config: Config) -> Iterator[Layer]:
    attention = replace(read_attention(config, bias=config.attention_bias), qk_norm=True)
    return (Layer(each, read_mlp(config)) for each in with_windows(config, attention))


_FAMILY = Family("DFlashDraftModel", "DFlash", _layers, {})


def _layer_types(stated: _Fields) -> list[str]:
    if stated.use_swa and "sliding_attention" not in (stated.layer_types or ()):
        return ["sliding_attention"] * stated.num_hidden_layers
    return stated.layer_types or ["full_attention"] * stated.num_hidden_layers


def _is_causal(stated: _Fields, kind: str, sees_ahead_by_default: bool) -> bool:
    """Unless the config says, only the layers that `layer_types` gives a window are."""
    for answer in (stated.is_causal, stated.causal):
        if answer is not None:
            return answer
    sees_ahead = sees_ahead_by_default if stated.sliding_window_non_causal is None else stated.sliding_window_non_causal
    return kind == "sliding_attention" and kind in (stated.layer_types or ()) and not sees_ahead


def _taps(stated: _Fields, target: Architecture) -> tuple[int, ...]:
    if stated.aux_hidden_state_layer_ids:
        return tuple(stated.aux_hidden_state_layer_ids)
    if stated.target_layer_ids:
        return tuple(1 + layer for layer in stated.target_layer_ids)
    raise ConfigError(
        f"The drafter does not say which of the model's {target.num_layers} layers it reads. "
        "Add the target_layer_ids that it was trained with to dflash_config in its config.json."
    )


def _second_version_tensors(second: SecondVersion, own: Architecture) -> Iterator[Tensors]:
    hidden, size, rank = own.hidden_size, second.conv_kernel_size, second.selector_rank
    if hidden % second.conv_group_size:
        raise formats.unsupported(f"a conv_group_size of {second.conv_group_size} for {hidden} channels")
    for name in (f"{layer}.{convolution}" for layer in own.layers for convolution in CONVOLUTIONS):
        changes = formats.projection(f"{name}.kernel_projection", 2 * size * hidden // second.conv_group_size, hidden)
        yield Tensors([changes], {name: Plain([Slice(f"{name}.base_kernel", (2, size, hidden))])})
    codebooks = {name: Plain([Slice(f"candidate_selector.{name}", (own.vocab_size, rank))]) for name in CODEBOOKS}
    yield Tensors([formats.projection(SELECTOR_PROJECTION, rank, hidden)], codebooks)
