"""The limits that depend on the model. The engine trusts its input, so every request passes through here first."""

import hashlib
import operator
import reprlib
from collections.abc import Iterable

import numpy as np

from xpuray.errors import RequestError, check_text
from xpuray.requests.model_defaults import ModelDefaults
from xpuray.requests.sampling_params import FIELD_TYPES, SamplingParams
from xpuray_worker.protocol.messages import Capacity, Sampling
from xpuray_worker.protocol.tokens import pack

GREEDY_BELOW = 1e-4  # a lower temperature is greedy in all but name, and dividing by it may overflow
_COPIED = FIELD_TYPES.keys() & Sampling.__struct_fields__


def check_most(name: str, number: int, most: int, least: int = 0) -> int:
    if number > most:
        raise RequestError(f"{name} must be from {least:,} to {most:,}, not {reprlib.repr(number)}.", name)
    return number


def check_count(name: str, count: int, most: int) -> None:
    if count > most:
        raise RequestError(f"{name} has {count:,} entries, and may have at most {most:,}.", name)


def check_token_ids(name: str, values: Iterable[int], vocab_size: int) -> list[int]:
    try:
        ids = list(map(operator.index, values))
    except TypeError:
        raise RequestError(f"{name} must hold token ids, which are integers.", name) from None
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        wrong = reprlib.repr(min(ids) if min(ids) < 0 else max(ids))
        raise RequestError(f"{name} holds the token id {wrong}, but ids run from 0 to {vocab_size - 1}.", name)
    return ids


def check_prompt(prompt: Iterable[int], vocab_size: int) -> memoryview:
    """Packs it. What the tokenizer has packed is not walked in Python."""
    if (
        isinstance(prompt, memoryview)
        and (prompt.format, prompt.contiguous, type(prompt.obj)) == ("i", True, bytes)
        and np.asarray(prompt).view(np.uint32).max(initial=0) < vocab_size  # a negative id reads as a huge one
    ):
        return prompt
    return pack(check_token_ids("prompt", prompt, vocab_size))


def truncate(prompt: memoryview, params: SamplingParams, capacity: Capacity) -> memoryview:
    """The end of the prompt that `truncate_prompt_tokens` keeps."""
    if params.truncate_prompt_tokens is None:
        return prompt
    kept = check_most("truncate_prompt_tokens", params.truncate_prompt_tokens, capacity.max_model_len, -1)
    if kept == 0:
        message = "truncate_prompt_tokens must be at least 1, or -1 to keep as much as fits."
        raise RequestError(message, "truncate_prompt_tokens")
    if kept == -1:
        kept = max(1, capacity.max_model_len - (params.max_tokens or 1))
    return memoryview(prompt[-kept:].tobytes()).cast("i")  # a view would keep the whole


def check_max_tokens(asked: int | None, num_prompt_tokens: int, defaults: ModelDefaults, capacity: Capacity) -> int:
    """How many tokens may follow the prompt. Zero only scores it."""
    if num_prompt_tokens == 0:
        raise RequestError("The prompt is empty. Give at least one token.", "prompt")
    room = capacity.max_model_len - num_prompt_tokens
    sizes = f"maximum context length is {capacity.max_model_len} tokens, and the prompt has {num_prompt_tokens}"
    if room < 1:
        message = f"This model's {sizes}. Shorten it, leaving room for at least one more token."
        raise RequestError(message, "prompt", code="context_length_exceeded")
    if asked is None:
        return min(room, defaults.max_tokens or room)
    asked = min(asked, defaults.max_tokens_cap or asked)
    if asked > room:
        message = f"This model's {sizes}. Lower max_tokens from {reprlib.repr(asked)} to {room}, or shorten the prompt."
        raise RequestError(message, "max_tokens", code="context_length_exceeded")
    return asked


def check_sampling(params: SamplingParams, max_tokens: int, defaults: ModelDefaults, vocab_size: int) -> Sampling:
    """The engine's fields are copied by name. The seed is not final, as it differs from choice to choice."""
    fields = defaults.sampling | {name: value for name in _COPIED if (value := getattr(params, name)) is not None}
    # The likeliest token alone fills so small a top_p, which float32 might round to zero.
    if fields["temperature"] < GREEDY_BELOW or fields["top_p"] <= 1 / vocab_size:
        fields.update(temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    for name in ("logprobs", "prompt_logprobs"):
        if name in fields:
            fields[name] = min(check_most(name, fields[name], defaults.max_logprobs), vocab_size)
    if salt := params.cache_salt:
        check_text("cache_salt", salt)
        fields["cache_salt"] = hashlib.blake2b(salt.encode(), digest_size=16).digest()
    biases = params.logit_bias or {}
    fields.update(
        max_tokens=max(max_tokens, 1),
        top_k=fields["top_k"] if 0 < fields["top_k"] < vocab_size else 0,
        logit_bias=tuple(zip(check_token_ids("logit_bias", biases, vocab_size), biases.values(), strict=True)),
        min_tokens=check_most("min_tokens", params.min_tokens, max_tokens),
        stop_token_ids=_check_stop_token_ids(params, defaults, vocab_size),
    )
    return Sampling(**fields)


def _check_stop_token_ids(params: SamplingParams, defaults: ModelDefaults, vocab_size: int) -> tuple[int, ...]:
    ids = set(check_token_ids("stop_token_ids", params.stop_token_ids or (), vocab_size))
    if not params.ignore_eos:
        ids.update(token for token in defaults.end_token_ids if token < vocab_size)
    if params.min_tokens and len(ids) == vocab_size:
        raise RequestError("Every token is a stop token, so min_tokens cannot be met.", "stop_token_ids")
    return tuple(sorted(ids))
