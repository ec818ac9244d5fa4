"""The messages and tools of OpenAI's chat protocol, and what they become in a conversation."""

import reprlib
from typing import Any, Literal, cast, get_args

import msgspec
from msgspec import Struct
from PIL.Image import Image

from xpuray.api.custom_tools import CustomCall, CustomTool, as_function, custom_arguments
from xpuray.api.unsupported import unsupported_type
from xpuray.errors import RequestError, image_error
from xpuray.text.conversation import Role, Tool, ToolCall, Turn
from xpuray.text.image_marks import add_image, join_parts

_ROLES = get_args(Role)
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
IMAGE_PARTS = ("image_url", "input_image", "image_pil")
TEXT_AND_IMAGES = "the server takes only text, and images by URL or in base64"


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    image_pil: Any = None  # for `LLM`


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class MessageCall(Struct):
    function: CalledFunction | None = None
    custom: CustomCall | None = None
    id: str | None = None
    type: Literal["function", "custom"] | None = None


class Message(Struct):
    role: str
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    partial: bool | None = None  # Qwen's way to have the last message continued
    prefix: bool | None = None  # DeepSeek's and Mistral's
    function_call: Any = None
    audio: Any = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class OfferedTool(Struct):
    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = None


def read_tools(tools: list[OfferedTool]) -> tuple[Tool, ...]:
    return tuple(map(_tool, tools))


def read_turns(messages: list[Message], images: list[Any]) -> tuple[Turn, ...]:
    """Adds their images to `images`."""
    return tuple(_turn(message, images) for message in messages)


def read_image(part: ContentPart, images: list[Any]) -> str:
    if part.type == "image_pil":
        if not isinstance(part.image_pil, Image):
            raise image_error("A part of type 'image_pil' needs a PIL image, in LLM.chat. Otherwise use image_url.")
        return add_image(images, part.image_pil)
    if part.image_url is None:
        raise image_error(f"A part of type {part.type!r} needs an image_url. The server stores no files.")
    return add_image(images, part.image_url if isinstance(part.image_url, str) else part.image_url.url)


def _tool(tool: OfferedTool) -> Tool:
    if tool.type == "custom":
        if tool.custom is None:
            raise RequestError('A custom tool needs "custom": {"name": ...}.', "tools")
        return as_function(tool.custom)
    if tool.type != "function":
        message = f"A tool of type {reprlib.repr(tool.type)} is not supported. Offer it as a function."
        raise RequestError(message, "tools", code="unsupported_parameter")
    if (function := tool.function) is None:
        raise RequestError('A tool needs "function": {"name": ..., "parameters": {...}}.', "tools")
    return Tool(function.name, function.description or "", function.parameters, bool(function.strict))


def _turn(message: Message, images: list[Any]) -> Turn:
    if message.function_call or message.role == "function":
        text = "function_call and the role 'function' are not supported. Use tool_calls and the role 'tool'."
        raise RequestError(text, "messages", code="unsupported_parameter")
    if message.audio:
        raise unsupported_type("Content", "audio", TEXT_AND_IMAGES, "messages")
    if message.role not in _ROLES:
        raise RequestError(f"The role {reprlib.repr(message.role)} is not among {', '.join(_ROLES)}.", "messages")
    if message.tool_calls and message.role != "assistant":
        raise RequestError(f"A {message.role} message has tool_calls. Put them in the assistant's.", "messages")
    if isinstance(content := message.content, list):
        content = join_parts(_text_of(part, images) for part in content)
    return Turn(
        cast(Role, message.role),
        content or message.refusal or "",
        reasoning=message.reasoning or message.reasoning_content or None,
        tool_calls=tuple(map(_call, message.tool_calls or ())),
        tool_call_id=message.tool_call_id,
        name=message.name or None,
    )


def _call(call: MessageCall) -> ToolCall:
    if call.custom is not None:
        return ToolCall(call.id or "", call.custom.name, custom_arguments(call.custom.input))
    if call.function is None:
        raise RequestError('A tool call needs "function": {"name": ..., "arguments": ...}.', "messages")
    arguments = call.function.arguments or "{}"
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return ToolCall(call.id or "", call.function.name, text)


def _text_of(part: ContentPart, images: list[Any]) -> str:
    if part.type in IMAGE_PARTS:
        return read_image(part, images)
    if part.type not in _TEXT_FIELDS:
        raise unsupported_type("Content", part.type, TEXT_AND_IMAGES, "messages")
    text: str | None = getattr(part, _TEXT_FIELDS[part.type])
    if text is None:
        raise RequestError(f"A content part of type {part.type!r} needs a {_TEXT_FIELDS[part.type]}.", "messages")
    return text
