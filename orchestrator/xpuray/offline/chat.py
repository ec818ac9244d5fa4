"""The arguments of `LLM.chat`, read as the server reads a chat request."""

import asyncio
import copy
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from xpuray.api.chat_messages import Message, OfferedTool, read_tools, read_turns
from xpuray.config.settings import Settings
from xpuray.errors import RequestError
from xpuray.images.image import Image
from xpuray.images.loader import RequestImages
from xpuray.requests.chatting import Chat
from xpuray.requests.input_processor import InputProcessor
from xpuray.text.conversation import Conversation

Value = TypeVar("Value")

logger = logging.getLogger(__name__)


def open_chat(settings: Settings, input_processor: InputProcessor, template: str | None) -> Chat:
    """With another template, it still takes its seeds from `input_processor`."""
    if template is not None:
        settings = settings.model_copy(update={"chat_template": _convert("chat_template", template, str)})
        input_processor = copy.copy(input_processor)
        input_processor.tokenizer = InputProcessor(settings).tokenizer
    if input_processor.require_tokenizer("messages").template is None:
        raise RequestError("This model has no chat template. Give chat_template, or use generate.", "messages")
    chat = Chat(settings, input_processor)
    for fallback in chat.fallbacks:
        logger.warning("%s", fallback)
    return chat


def read_conversations(
    messages: object, tools: object, variables: object, *, add_generation_prompt: bool, continue_final_message: bool
) -> list[Conversation]:
    """`messages` is one conversation or a list of them."""
    if not isinstance(messages, list | tuple):
        raise RequestError('messages must be a list such as [{"role": "user", "content": "Hello"}].', "messages")
    batch = [messages] if messages and isinstance(messages[0], Mapping) else messages
    offered = read_tools(_convert("tools", tools or [], list[OfferedTool]))
    template_variables = _convert("chat_template_kwargs", variables or {}, dict[str, Any])

    def read(given: object) -> Conversation:
        parsed = _convert("messages", given, list[Message])
        is_partial = any(last.partial or last.prefix for last in parsed[-1:])
        images: list[Any] = []
        return Conversation(
            turns=read_turns(parsed, images),
            images=tuple(images),
            tools=offered,
            template_variables=template_variables,
            add_generation_prompt=add_generation_prompt and not is_partial,
            continue_final_message=continue_final_message or is_partial,
        )

    return list(map(read, batch))


def load_images(found: RequestImages) -> list[Image]:
    """On a thread, since this one may run an event loop already, as in a notebook."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, found.load()).result()
    return found.images


def _convert(name: str, value: object, kind: type[Value]) -> Value:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"{name} cannot be read: {str(error).replace('`$', f'`{name}')}.", name) from None
