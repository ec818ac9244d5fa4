"""What the configs of DFlash and EAGLE-3 share. Each comes in its authors' format, and in that of `speculators`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xpuray_worker.config import ConfigError
from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import checked
from xpuray_worker.models.tensors import HEAD, Matmul, Slice

Stated = Mapping[str, Any]
PLACE = "drafter's config.json"
ADVICE = "In --speculative-config, name a drafter that was trained for this model."

_METHODS = {
    **dict.fromkeys(("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM"), "mtp"),
    **dict.fromkeys(("dflash", "dflash2", "DFlashDraftModel", "DFlash2DraftModel"), "dflash"),
    **dict.fromkeys(("eagle3", "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM"), "eagle3"),
}


def kind_of(config: Stated) -> str:
    names = checked(config.get("architectures") or [""], list[str], PLACE)
    return str(config.get("speculators_model_type") or names[0])


def method_of(config: Stated) -> str:
    kind = kind_of(config)
    if kind == "LlamaForCausalLM" and "draft_vocab_size" in config:  # as EAGLE-3's authors publish it
        return "eagle3"
    if kind not in _METHODS and (is_speculators(config) or "dflash_config" in config):
        raise unsupported(f"the architecture {kind}")
    return _METHODS.get(kind, "draft_model")


def is_speculators(config: Stated) -> bool:
    return "speculators_model_type" in config


def flattened(config: Stated) -> dict[str, Any]:
    """With the fields of every section side by side."""
    flat = dict(config)
    for section in ("transformer_layer_config", "dflash_config"):
        flat |= checked(config.get(section) or {}, dict[str, Any], PLACE)
    return flat | {"dtype": config.get("dtype") or config.get("torch_dtype") or flat.get("dtype")}


def refuse_options(fields: Stated, neutral: Stated) -> None:
    """`neutral` holds options that we lack, each with the value that switches it off."""
    for name, value in neutral.items():
        if fields.get(name) not in (None, value):
            raise unsupported(f"{name} = {fields[name]!r}")


def unsupported(what: str) -> ConfigError:
    return ConfigError(f"The drafter has {what}, which is not supported. Name another model in --speculative-config.")


def read_own(family: Family, fields: Stated) -> Architecture:
    try:
        return family.read({**fields, "is_causal": True, "use_sliding_window": True})
    except ConfigError as error:
        raise ConfigError(f"The drafter that --speculative-config names cannot be read. {error}") from None


def require_sizes(sizes: Mapping[str, tuple[int | None, int]]) -> None:
    """Each as the drafter states it, and as the model needs it."""
    for name, (stated, actual) in sizes.items():
        if stated not in (None, actual):
            raise ConfigError(f"The drafter's {name} is {stated}, and the model needs {actual}. {ADVICE}")


def read_layers(family: Family, fields: Stated, target: Architecture, taps: Sequence[int]) -> Architecture:
    """Refuses a drafter that was trained for a model of another shape."""
    own = read_own(family, fields)
    sizes = {
        "hidden_size": (own.hidden_size, target.hidden_size),
        "target_hidden_size": (fields.get("target_hidden_size"), target.hidden_size),
        "vocab_size": (own.vocab_size, target.vocab_size),
        "num_target_layers": (fields.get("num_target_layers"), target.num_layers),
    }
    require_sizes(sizes)
    if not all(0 <= tap <= target.num_layers for tap in taps):
        raise ConfigError(f"The drafter reads layers that a model of {target.num_layers} layers lacks. {ADVICE}")
    return replace(own, layers={name.removeprefix("model."): layer for name, layer in own.layers.items()})


def projection(module: str, outputs: int, inputs: int) -> Matmul:
    return Matmul([Slice(f"{module}.weight", (outputs, inputs))])


def own_head(num_tokens: int, target: Architecture) -> Matmul:
    if num_tokens > target.vocab_size:
        raise unsupported(f"a draft_vocab_size of {num_tokens:,}, above the model's {target.vocab_size:,} tokens")
    return projection(HEAD, num_tokens, target.hidden_size)
