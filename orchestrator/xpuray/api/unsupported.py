"""Fields that ask for a different answer and are not honoured. To pass over one would give a wrong answer with a 200.

A hint, such as `verbosity` or `store`, is never refused and so is not listed.
"""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from xpuray.errors import RequestError
from xpuray.requests.sampling_params import DEFAULTS, FIELD_TYPES, NEUTRAL

_DEFAULT_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
# What completions and chat completions refuse, unless their body has the field. Each name comes with the values that
# ask for nothing, which clients send as a matter of course.
_HARMLESS_IN_COMPLETIONS: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "structural_tag": (),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "suffix": ("",),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "truncate_prompt_tokens": (),
    "truncation_side": ("left",),
    "spaces_between_special_tokens": (False,),
    "prompt_embeds": (),
    "chat_template": (),
    "documents": ([],),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "kv_transfer_params": ({},),
    "vllm_xargs": ({},),
    # Qwen's, and other services' ways to ask for reasoning
    **dict.fromkeys(("enable_search", "enable_code_interpreter", "enable_thinking", "preserve_thinking"), (False,)),
    **dict.fromkeys(("translation_options", "max_input_tokens", "reasoning", "thinking"), ()),
    **dict.fromkeys(("thinking_budget", "thinking_budget_tokens", "reasoning_budget_tokens"), (-1,)),
    # llama.cpp's
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "repeat_penalty", "n_cmpl"), (1,)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier", "n_probs", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs", "return_tokens"), (False,)),
    **dict.fromkeys(("lora", "response_fields"), ([],)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "samplers": ([], _DEFAULT_SAMPLERS, ";".join(_DEFAULT_SAMPLERS)),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
}
# Messages and responses take these or may pass them over, and clients send them to count tokens too.
_NEVER_REFUSED = {"max_tokens", "temperature", "top_p", "top_k", "seed", "priority", "cache_salt"}
_NEVER_REFUSED |= {"skip_special_tokens", "detokenize"}
# The same for messages and responses, to which a client may send a chat completion's fields.
_HARMLESS_ELSEWHERE: dict[str, tuple[object, ...]] = {
    **{name: (NEUTRAL.get(name, getattr(DEFAULTS, name)),) for name in FIELD_TYPES.keys() - _NEVER_REFUSED},
    **_HARMLESS_IN_COMPLETIONS,
    **dict.fromkeys(("structured_outputs", "max_completion_tokens"), ()),
    **dict.fromkeys(("stop", "stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("continue_final_message", "logprobs"), (False,)),
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
}
_IMAGE_TYPES = ("image", "image_url", "input_image", "image_file", "image_pil", "image_embeds", "computer_screenshot")
_LEAVE_OUT = "Leave it out of the request."
_WAYS_OUT = {
    "functions": "Send them as tools.",
    "function_call": "Use tool_choice.",
    "chat_template": "The server's operator can pass --chat-template.",
    "repeat_last_n": "The penalties have no window. Set it to -1, or leave it out.",
    "n_probs": "Use logprobs.",
    **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), "Use truncate_prompt_tokens."),
    "return_tokens": "Use return_token_ids.",
    "lora": "Give the adapter's name as the model.",
    **dict.fromkeys(
        ("tools", "tool_choice", "reasoning_effort", "thinking_token_budget", "include_reasoning"),
        "It works in /v1/chat/completions.",
    ),
}


def refuse_unsupported(fields: Mapping[str, Any], honoured: Collection[str], *, is_completion_protocol: bool) -> None:
    """`honoured` are the fields of this route's body."""
    harmless = _HARMLESS_IN_COMPLETIONS if is_completion_protocol else _HARMLESS_ELSEWHERE
    for name, value in fields.items():
        is_asking = name.startswith("guided_") or (name in harmless and value not in harmless[name])
        if is_asking and name not in honoured:
            raise unsupported(name[:64])


def unsupported(what: str, param: str | None = None) -> RequestError:
    message = f"{what} is not supported here. {_WAYS_OUT.get(what, _LEAVE_OUT)}"
    return RequestError(message, param or what, code="unsupported_parameter")


def unsupported_type(what: str, kind: str, reason: str, param: str) -> RequestError:
    message = f"{what} of type {reprlib.repr(kind)} is not supported: {reason}. {_LEAVE_OUT}"
    if kind in _IMAGE_TYPES:  # on these words Claude Code drops the image from its history, and goes on
        message = f"Could not process image. {message}"
    return RequestError(message, param, code="unsupported_parameter")


def refuse_indirect(allowed_callers: list[str] | None) -> None:
    """For a tool that only the provider's own code execution may call."""
    if allowed_callers and "direct" not in allowed_callers:
        raise unsupported('allowed_callers without "direct"', "tools")
