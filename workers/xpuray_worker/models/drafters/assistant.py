"""Gemma 4's assistant: a few narrow layers whose queries read the target's own keys and values."""

from dataclasses import replace
from typing import Any

import msgspec

from xpuray_worker.config import ConfigError
from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.blocks import Attention
from xpuray_worker.models.drafters import formats
from xpuray_worker.models.drafters.architecture import FINAL_HIDDEN, DrafterArchitecture
from xpuray_worker.models.families.gemma4 import FAMILIES, read_layers
from xpuray_worker.models.fields import Count, checked
from xpuray_worker.models.tensors import FINAL_NORM, Tensors, vector

INWARD, OUTWARD = "pre_projection", "post_projection"


class _Fields(msgspec.Struct, kw_only=True):
    text_config: dict[str, Any]
    backbone_hidden_size: Count = 1536
    tie_word_embeddings: bool = True


def read_assistant(config: formats.Stated, target: Architecture) -> DrafterArchitecture:
    stated = checked(config, _Fields, formats.PLACE)
    family = next((each for each in FAMILIES if each.name == target.name), None)
    if family is None:
        raise ConfigError(f"It is an assistant for Gemma 4, and the model is a {target.name}. {formats.ADVICE}")
    if config.get("use_ordered_embeddings"):
        raise formats.unsupported("use_ordered_embeddings, as those for E2B and E4B do")
    fields = stated.text_config | {name: config.get(name) for name in ("dtype", "quantization_config")}
    own = formats.read_own(family._replace(layers=read_layers), fields)
    sizes = {
        "backbone_hidden_size": (stated.backbone_hidden_size, target.hidden_size),
        "vocab_size": (own.vocab_size, target.vocab_size),
    }
    formats.require_sizes(sizes)

    mixers = [layer.mixer for layer in target.layers.values() if isinstance(layer.mixer, Attention)]
    last_of_kind = {mixer.window is None: index for index, mixer in enumerate(mixers)}
    layers, reads, norms = {}, [], {"norm": vector(FINAL_NORM, own.hidden_size)}
    for name, layer in own.layers.items():
        assert isinstance(layer.mixer, Attention)
        if (index := last_of_kind.get(layer.mixer.window is None)) is None:
            raise ConfigError(f"The drafter reads a kind of layer that the model lacks. {formats.ADVICE}")
        layers[name] = layer._replace(mixer=_queries(layer.mixer, mixers[index]))
        norms[name] = vector(f"{name}.{layer.mixer.name}.q_norm", layer.mixer.head_size)
        reads.append(index)
    inward = formats.projection(INWARD, own.hidden_size, 2 * target.hidden_size)
    return DrafterArchitecture(
        method="mtp",
        own=replace(own, layers=layers, tied_embeddings=stated.tie_word_embeddings),
        extra=Tensors([inward, formats.projection(OUTWARD, target.hidden_size, own.hidden_size)], norms),
        taps=(FINAL_HIDDEN,),
        reads=tuple(reads),
    )


def _queries(own: Attention, read: Attention) -> Attention:
    """The keys decide the rotation and the window. Equal KV heads put each query on the rank that has its keys."""
    formats.require_sizes(
        {"head size": (own.head_size, read.head_size), "number of KV heads": (own.num_kv_heads, read.num_kv_heads)}
    )
    return Attention(
        hidden_size=own.hidden_size,
        num_heads=own.num_heads,
        num_kv_heads=read.num_kv_heads,
        head_size=read.head_size,
        rope=read.rope,
        window=read.window,
        qkv_bias=own.qkv_bias,
        output_bias=own.output_bias,
        modules=own.modules[:1],
    )
