"""Options of OpenAI's and vLLM's that are not honoured. To pass over one would give a wrong answer with a 200."""

from collections.abc import Mapping
from typing import Any

from xpuray.request_error import RequestError

# Each with the values that ask for nothing, which clients send as a matter of course.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "structural_tag": (),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "suffix": ("",),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": (),
    "truncate_prompt_tokens": (),
    "spaces_between_special_tokens": (False,),
    "prompt_embeds": (),
    "cache_salt": (),
    "priority": (0,),
    "request_id": (),
    "chat_template": (),
    "documents": ([],),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "include_reasoning": (True,),
    "verbosity": ("medium",),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "web_search_options": (),
    "store": (False,),
    "mm_processor_kwargs": ({},),
    "kv_transfer_params": ({},),
    "vllm_xargs": ({},),
}


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name.startswith("guided_") or (name in _HARMLESS_VALUES and value not in _HARMLESS_VALUES[name]):
            raise unsupported(name)


def unsupported(what: str, param: str | None = None) -> RequestError:
    message = f"{what} is not supported by this server. Leave it out of the request."
    return RequestError(message, param or what, code="unsupported_parameter")
