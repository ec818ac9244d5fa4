"""Reads `--speculative-config`, and the flags that stand for its keys, as any release of vLLM took them.

A drafter changes speed and not answers. So what vLLM accepts and xpuray lacks is left out with a notice.
"""

import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from pydantic import ValidationError

from xpuray.config.setting_errors import explain_value, nearest
from xpuray.config.spellings import as_count, as_object, field_name, flag
from xpuray_worker.config import MAX_DRAFTS, ConfigError, SpeculativeConfig
from xpuray_worker.models.quantization import spell_out_method

SETTING = "speculative_config"
KEY_FLAGS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "speculative_model_quantization": "quantization",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}
OTHER_METHODS = (
    *("eagle", "medusa", "mlp_speculator", "dspark", "dfly"),
    *("single_forward", "double_forward", "extract_hidden_states", "custom_class"),
)
_REASONS = {
    "The drafter follows the model's settings.": """
        draft_tensor_parallel_size tensor_parallel_size draft_decode_context_parallel_size draft_enable_eplb
        kv_cache_dtype max_model_len enforce_eager attention_backend moe_backend draft_load_config code_revision""",
    "Without num_speculative_tokens, the length of drafts follows their measured gain.": """
        num_speculative_tokens_per_batch_size disable_by_batch_size enable_adaptive_verification
        suffix_decoding_max_spec_factor suffix_decoding_min_token_prob""",
    "A draft token is accepted only if it is the one that the model picks.": """
        rejection_sample_method acceptance_method draft_sample_method draft_temperature_scale
        synthetic_acceptance_length synthetic_acceptance_rate synthetic_acceptance_rates
        fly_window_size fly_entropy_threshold fly_entropy_top_k posterior_threshold posterior_alpha""",
    "Each method drafts in one way.": """
        parallel_drafting use_local_argmax_reduction disable_padded_drafter_batch speculative_token_tree
        index_share_for_mtp_iteration prefill_skip_draft_verification prefill_context_kv_only dspark_draft_topk
        xpress_topc speculator_options suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens
        disable_mqa_scorer disable_logprobs disable_log_stats enable_chunked_prefill""",
}
IGNORED_KEYS = {key: reason for reason, keys in _REASONS.items() for key in keys.split()}

_FLAG = flag(SETTING)
_METHODS = get_args(SpeculativeConfig.model_fields["method"].annotation)
_COUNTS = [key for key, field in SpeculativeConfig.model_fields.items() if field.annotation == int | None]
_TEXT_MATCHES = {"ngram": "ngram", "[ngram]": "ngram", "ngram_gpu": "ngram", "suffix": "suffix"}
_NULLS = (None, "", "None")
_SWITCH_OFF = f"To switch speculation off, give {_FLAG}.method none."


class Reading(NamedTuple):
    config: SpeculativeConfig
    notices: list[str]
    fallbacks: list[str]  # where less runs than was asked for


def read_speculation(named: Mapping[str, Any]) -> Reading:
    """`named` has the setting and the `KEY_FLAGS`, as far as they were given. Raises a `ConfigError`."""
    keys = _gather(named)
    notices = [f"{_FLAG}.{key} has no effect. {IGNORED_KEYS[key]}" for key in keys if key in IGNORED_KEYS]
    keys = {key: value for key, value in keys.items() if key not in IGNORED_KEYS}
    method = keys["method"] = _method(keys)
    if method == "none":
        return Reading(SpeculativeConfig(method="none"), [], [])
    if method not in _METHODS or "subfolder" in keys:
        lack = "A drafter in a subfolder" if method in _METHODS else f"The speculative method {reprlib.repr(method)}"
        fallback = (
            f"{lack} is not supported, so the method auto runs without that drafter. "
            f"Leave {_FLAG} out, or give it the model of an mtp, dflash or draft_model drafter."
        )
        return Reading(SpeculativeConfig(), notices, [fallback])
    notices += _drop_unused(keys)
    fallbacks = []
    if isinstance(count := keys.get("num_speculative_tokens"), int) and count > MAX_DRAFTS:
        keys["num_speculative_tokens"] = MAX_DRAFTS
        fallbacks.append(f"num_speculative_tokens is lowered from {count:,} to {MAX_DRAFTS}, the most for one step.")
    return Reading(_checked(keys), notices, fallbacks)


def _gather(named: Mapping[str, Any]) -> dict[str, Any]:
    given = named.get(SETTING)
    if isinstance(given, SpeculativeConfig):
        given = given.model_dump()
    whole = _read(SETTING, as_object, None if given in _NULLS else given)
    if not isinstance(whole, Mapping | None):
        raise ConfigError(explain_value(SETTING, None, given, ['it should be a JSON object, as in {"method": "mtp"}']))
    sources = [(f"{_FLAG}.{field_name(key)}", field_name(key), value) for key, value in (whole or {}).items()]
    sources += [(flag(name), key, named[name]) for name, key in KEY_FLAGS.items() if name in named]
    keys: dict[str, Any] = {}
    first_sources: dict[str, str] = {}
    for source, key, value in sources:
        if key not in (*SpeculativeConfig.model_fields, *IGNORED_KEYS, "subfolder"):
            meant = nearest(key, list(SpeculativeConfig.model_fields), list(IGNORED_KEYS))
            raise ConfigError(f"{_FLAG} has no key {reprlib.repr(key)}. Did you mean {meant}?")
        if value in _NULLS and (key, value) != ("method", "None"):
            continue
        if key in _COUNTS:
            value = _read(f"{SETTING}.{key}", as_count, value)
        first = first_sources.setdefault(key, source)
        if key in keys and keys[key] != value:
            raise ConfigError(f"{first} and {source} set the same thing, and they differ. Give one of them.")
        keys[key] = value
    return keys


def _read(name: str, read: Callable[[object], object], value: object) -> object:
    try:
        return read(value)
    except ValueError as error:
        raise ConfigError(f"{_explain(name, value, str(error))} {_SWITCH_OFF}") from None


def _method(keys: Mapping[str, Any]) -> str:
    """Under today's name. Older releases named a text match as the model."""
    method = str(keys.get("method", "auto")).strip().lower()
    method = "mtp" if method.endswith("_mtp") else _TEXT_MATCHES.get(method, method)
    if method not in (*_METHODS, *OTHER_METHODS) and "." not in method:  # which names a class of the user's own
        meant = nearest(method, _METHODS, OTHER_METHODS)
        raise ConfigError(
            f"{_FLAG} has no method {reprlib.repr(keys['method'])}. Did you mean {meant}? "
            f"The methods are {', '.join(_METHODS)}."
        )
    match = _TEXT_MATCHES.get(str(keys.get("model")))
    if match and method not in ("auto", "none", match):
        raise ConfigError(f"{_FLAG} has the method {method}, but its model asks for {match}. Leave the model out.")
    return match if match and method == "auto" else method


def _drop_unused(keys: dict[str, Any]) -> Iterator[str]:
    """Gives a notice for each value that it takes out."""
    if keys["method"] in _TEXT_MATCHES and str(keys.pop("model", "ngram")) not in _TEXT_MATCHES:
        yield f"{_FLAG}.model has no effect. The method {keys['method']} drafts from the text alone."
    if keys.get("draft_lm_head_quantization") in ("fp8", "nvfp4"):
        del keys["draft_lm_head_quantization"]
        yield f"{_FLAG}.draft_lm_head_quantization has no effect. Only int4 and none are honoured."
    if "quantization" in keys:
        try:
            keys["quantization"] = spell_out_method(str(keys.pop("quantization")))
        except ValueError:
            yield f"{_FLAG}.quantization has no effect, as that one is not supported. The drafter runs as it is stored."


def _checked(keys: dict[str, Any]) -> SpeculativeConfig:
    if "model" in keys and os.path.isdir(folder := os.path.expanduser(str(keys["model"]))):
        keys["model"] = os.path.abspath(folder)  # Ray's processes may have another working directory
    try:
        config = SpeculativeConfig(**keys)
    except ValidationError as error:
        detail = error.errors()[0]
        key = str(detail["loc"][0])
        hint = f" {_SWITCH_OFF}" if key == "num_speculative_tokens" else ""
        raise ConfigError(_explain(f"{SETTING}.{key}", keys[key], detail["msg"]) + hint) from None
    if config.method in ("draft_model", "dflash", "eagle3") and config.model is None:
        raise ConfigError(f"The speculative method {config.method} needs a checkpoint. Add {_FLAG}.model NAME.")
    if config.prompt_lookup_max and (config.prompt_lookup_min or 1) > config.prompt_lookup_max:
        raise ConfigError(f"{_FLAG} has a prompt_lookup_min over its prompt_lookup_max. Swap them, or leave one out.")
    return config


def _explain(name: str, value: object, reason: str) -> str:
    """A key keeps its underscores."""
    return explain_value(SETTING, None, value, [reason]).replace(_FLAG, _FLAG + name.removeprefix(SETTING), 1)
