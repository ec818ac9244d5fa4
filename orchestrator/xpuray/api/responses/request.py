"""From a request for a response to the internal one."""

import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from xpuray.api.bodies import Context, renaming
from xpuray.api.chat_messages import IMAGE_PARTS, TEXT_AND_IMAGES, ContentPart, read_image
from xpuray.api.custom_tools import custom_arguments
from xpuray.api.generation import Generation
from xpuray.api.responses.body import InputItem, ResponsesBody, TextFormat
from xpuray.api.responses.reply import ResponseReply
from xpuray.api.responses.tools import Offer, flat_name, read_offers
from xpuray.api.structure import read_format
from xpuray.api.turns import join_turns, unpack_reasoning
from xpuray.api.unsupported import unsupported, unsupported_type
from xpuray.errors import RequestError
from xpuray.text.conversation import Conversation, Tool, ToolCall, Turn
from xpuray.text.image_marks import join_parts

_NEEDS_STATE = ("background", "previous_response_id", "conversation", "prompt")
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_CONTEXTS = {"all_turns": {"preserve_thinking": True}, "current_turn": {"preserve_thinking": False}}


def translate(body: ResponsesBody, context: Context) -> Generation:
    _refuse_unsupported(body)
    if not body.input:
        raise RequestError("input is empty. Give a string, or at least one item.", "input")
    if (limit := body.max_output_tokens) is not None and limit < 1:
        raise RequestError(f"max_output_tokens must be at least 1, not {reprlib.repr(limit)}.", "max_output_tokens")
    body.store, body.truncation = False, "disabled"
    items = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    added = [tool for item in items if item.type == "additional_tools" for tool in item.tools or ()]
    offers = read_offers([*body.tools, *added])
    tools, tool_choice, named_tool = _choose_tools(body, offers)
    images: list[Any] = []
    conversation = Conversation(
        turns=join_turns(_pieces(body, items, images)),
        images=tuple(images),
        tools=tools,
        tool_choice=tool_choice,
        named_tool=named_tool,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        template_variables=_CONTEXTS.get(body.reasoning.context or "auto", {}) | body.chat_template_kwargs,
    )
    structure_field, structure = read_format(body, "text", *_constraint(body.text.format))
    params = replace(body.sampling, max_tokens=limit, structured_outputs=structure)
    with renaming(structured_outputs=structure_field, messages="input", prompt="input"):
        [answer] = context.admit(conversation, params, cap=True)
    return Generation([answer.choice], ResponseReply(body, context, answer, offers), body.stream)


def _refuse_unsupported(body: ResponsesBody) -> None:
    for name in _NEEDS_STATE:
        if getattr(body, name):
            message = f"{name} is not supported: this server stores nothing. Send the whole conversation as input."
            raise RequestError(message, name, code="unsupported_parameter")
    for name in ("context_management", "moderation", "structured_outputs", "top_logprobs"):
        if getattr(body, name):
            raise unsupported(name)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("message.output_text.logprobs", "include")
    for name, is_asking in (
        ("reasoning.mode", body.reasoning.mode not in (None, "standard")),
        ("reasoning.experimental", body.reasoning.experimental),
        ("prompt_cache_options.prewarm", body.prompt_cache_options.get("prewarm")),
        ("background_options.continuation_id", body.background_options.get("continuation_id")),
    ):
        if is_asking:
            raise unsupported(name, name.partition(".")[0])


def _choose_tools(
    body: ResponsesBody, offers: dict[str, Offer]
) -> tuple[tuple[Tool, ...], Literal["none", "auto", "required"], str | None]:
    choice = body.tool_choice
    tools = tuple(offer.tool for offer in offers.values())
    if isinstance(choice, str):
        return tools, choice, None
    flat_names = {offer.name: flat for flat, offer in offers.items()} | {flat: flat for flat in offers}

    def find(name: str | None) -> str:
        if name is None or name not in flat_names:
            raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not among the tools.", "tool_choice")
        return flat_names[name]

    if choice.type in ("function", "custom"):
        return tools, "required", find(choice.name)
    if choice.type != "allowed_tools":
        raise unsupported_type("A tool_choice", choice.type, "the server runs no tools", "tool_choice")
    allowed = {find(tool.name) for tool in choice.tools or ()}
    return tuple(tool for tool in tools if tool.name in allowed), choice.mode or "auto", None


def _constraint(form: TextFormat | None) -> tuple[str, object]:
    if form is None or form.type == "text":
        return "json", None
    if form.type == "json_object":
        return "json_object", True
    if form.schema is None:
        raise RequestError("A text.format of type 'json_schema' needs a schema.", "text")
    return "json", form.schema


def _pieces(body: ResponsesBody, items: list[InputItem], images: list[Any]) -> Iterator[Turn]:
    yield Turn("system", body.instructions or "")
    reasons_from = 0
    if body.reasoning.context == "current_turn":
        reasons_from = max((index for index, item in enumerate(items) if item.role == "user"), default=0)
    for index, item in enumerate(items):
        if item.type != "additional_tools" and (item.type != "reasoning" or index >= reasons_from):
            yield _piece(item, images)


def _piece(item: InputItem, images: list[Any]) -> Turn:
    match item.type:
        case "message" | None:
            if item.role is None:
                raise RequestError("A message in input needs a role. An id alone names nothing here.", "input")
            return Turn(item.role, _text(item.content, images))
        case "reasoning":
            text = (
                _text(item.content, images) or unpack_reasoning(item.encrypted_content) or _text(item.summary, images)
            )
            return Turn("assistant", reasoning=text)
        case "function_call" | "custom_tool_call":
            is_custom = item.type == "custom_tool_call"
            arguments = custom_arguments(_string(item, "input")) if is_custom else _string(item, "arguments")
            call = ToolCall(_string(item, "call_id"), flat_name(item.namespace, _string(item, "name")), arguments)
            return Turn("assistant", tool_calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            return Turn("tool", _text(item.output, images), tool_call_id=_string(item, "call_id"))
    raise unsupported_type("An item", item.type, "the server stores nothing and runs no tools", "input")


def _string(item: InputItem, name: str) -> str:
    value = getattr(item, name)
    if not isinstance(value, str):
        raise RequestError(f"A {item.type} item needs a string as its {name}.", "input")
    return value


def _text(content: str | list[ContentPart] | dict[str, Any] | None, images: list[Any]) -> str:
    if isinstance(content, dict):
        raise RequestError("A call's output must be a string, or a list of parts.", "input")
    return join_parts(_text_of_part(part, images) for part in content) if isinstance(content, list) else content or ""


def _text_of_part(part: ContentPart, images: list[Any]) -> str:
    if part.type in IMAGE_PARTS:
        return read_image(part, images)
    if part.type == "refusal":
        return part.refusal or ""
    if part.type not in _TEXT_PARTS:
        raise unsupported_type("Content", part.type, TEXT_AND_IMAGES, "input")
    if part.text is None:
        raise RequestError(f"A part of type '{part.type}' needs a text.", "input")
    return part.text
