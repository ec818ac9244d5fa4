"""`/tokenize` and `/detokenize`, in vLLM's shape."""

from typing import Any

from msgspec import field

from xpuray.api.bodies import Body, Context
from xpuray.api.chat_messages import Message, OfferedTool, read_tools, read_turns
from xpuray.errors import RequestError
from xpuray.requests.checking import check_token_ids
from xpuray.text.conversation import Conversation

MAX_DETOKENIZED = 2**18


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[OfferedTool] = field(default_factory=list)
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


def tokenize(body: TokenizeBody, context: Context) -> dict[str, Any]:
    input_processor, capacity = context.chat.input_processor, context.capacity
    tokenizer = input_processor.require_tokenizer("prompt")
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    if body.prompt is None:
        ids = context.prompt(_conversation(body))
    elif body.tools:
        raise RequestError("tools go with messages, not with a prompt.", "tools")
    else:
        ids = context.encode(body.prompt, None, add_special_tokens=body.add_special_tokens is not False)
    return {
        "count": len(ids),
        "max_model_len": capacity.max_model_len,
        "tokens": ids.tolist(),
        "token_strs": list(map(tokenizer.backend.id_to_token, ids)) if body.return_token_strs else None,
    }


def detokenize(body: DetokenizeBody, context: Context) -> dict[str, Any]:
    tokenizer = context.chat.input_processor.require_tokenizer("tokens")
    if len(body.tokens) > (most := max(MAX_DETOKENIZED, context.capacity.max_model_len)):
        raise RequestError(f"tokens may have at most {most:,} ids. Send them in parts.", "tokens")
    return {"prompt": tokenizer.decode(check_token_ids("tokens", body.tokens, context.capacity.vocab_size))}


def _conversation(body: TokenizeBody) -> Conversation:
    images: list[Any] = []
    return Conversation(
        turns=read_turns(body.messages or [], images),
        images=tuple(images),
        tools=read_tools(body.tools),
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=bool(body.add_special_tokens),
    )
