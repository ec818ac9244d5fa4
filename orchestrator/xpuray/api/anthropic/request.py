"""From Anthropic's request to the internal one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from xpuray.api.anthropic.body import ContentBlock, CountBody, DocumentSource, MessagesBody, given
from xpuray.api.anthropic.reply import MessageReply
from xpuray.api.anthropic.tools import TOOL_CHANGES, shown_tools
from xpuray.api.bodies import Context
from xpuray.api.generation import Generation
from xpuray.api.structure import read_format
from xpuray.api.turns import join_turns, unpack_reasoning
from xpuray.api.unsupported import unsupported, unsupported_type
from xpuray.errors import RequestError, image_error
from xpuray.text.conversation import Conversation, Role, ToolCall, Turn
from xpuray.text.image_marks import add_image, join_parts

_NEEDS_STATE = ("container", "mcp_servers", "compaction", "thread", "resumption")
# Claude Code's first system block. It varies, and would leave no prefix to reuse.
_BILLING_BLOCK = "x-anthropic-billing-header:"


def translate(body: MessagesBody, context: Context) -> Generation:
    output_format = body.output_config.format or body.output_format
    _, structure = read_format(body, "output_config", "json", output_format.schema if output_format else None)
    params = replace(body.sampling, max_tokens=body.max_tokens, stop=body.stop_sequences, structured_outputs=structure)
    params.thinking_token_budget = body.thinking.budget_tokens if body.thinking else None
    with _in_anthropics_words():
        [answer] = context.admit(_conversation(body), params, cap=True)
    return Generation([answer.choice], MessageReply(body, context, answer), body.stream)


def count_tokens(body: CountBody, context: Context) -> dict[str, Any]:
    with _in_anthropics_words():
        return {"input_tokens": len(context.prompt(_conversation(body)))}


@contextmanager
def _in_anthropics_words() -> Iterator[None]:
    """The protocol has no error codes, so agents look for these words to know that they must compact."""
    try:
        yield
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
        raise RequestError(f"prompt is too long: {error}", error.param, code=error.code) from None


def _conversation(body: CountBody) -> Conversation:
    _refuse_unsupported(body)
    images: list[Any] = []
    turns = join_turns(_pieces(body, images))
    if turns and turns[-1] == Turn("assistant"):
        turns = turns[:-1]
    if all(turn.role == "system" for turn in turns):
        raise RequestError("messages has nothing to answer. Give at least one message of the user's.", "messages")
    if turns[-1].tool_calls:
        raise RequestError("The last message has a tool_use. Add a user's message with its tool_result.", "messages")
    choice = body.tool_choice
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    return Conversation(
        turns=turns,
        images=tuple(images),
        tools=shown_tools(body),
        tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
        named_tool=given(choice.name, "A tool_choice of type 'tool'", "name") if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=body.thinking.type != "disabled" if body.thinking else None,
        reasoning_effort=next((config.effort for config in reversed(configs) if config and config.effort), None),
        template_variables=body.chat_template_kwargs,
        continue_final_message=turns[-1].role == "assistant",
    )


def _refuse_unsupported(body: CountBody) -> None:
    for name in _NEEDS_STATE:
        if (value := getattr(body, name)) and value != {"type": "disabled"}:
            raise unsupported(name)
    for edit in body.context_management.edits or ():
        if not (edit.type.startswith("clear_thinking") and edit.keep in ("all", {"type": "all"})):
            raise unsupported_type(
                "An edit", edit.type, "the server does not change a conversation", "context_management"
            )


def _pieces(body: CountBody, images: list[Any]) -> Iterator[Turn]:
    for block in _blocks(body.system):
        text = _text(block, images)
        yield Turn("system", text.partition("\n")[2] if text.startswith(_BILLING_BLOCK) else text)
    last_of_user = max((index for index, message in enumerate(body.messages) if message.role == "user"), default=0)
    for index, message in enumerate(body.messages):
        if message.clear_at == "next_user_message" and index < last_of_user:
            continue
        for block in _blocks(message.content or ""):
            if block.type not in TOOL_CHANGES:
                yield _piece(message.role, block, images)


def _blocks(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content


def _piece(role: Role, block: ContentBlock, images: list[Any]) -> Turn:
    what = f"A {block.type} block"
    match block.type, role:
        case "thinking", "assistant":
            return Turn(role, reasoning=block.thinking or unpack_reasoning(block.signature))
        case "redacted_thinking", "assistant":  # only the provider that wrote it can read it
            return Turn(role)
        case "tool_use", "assistant":
            if not isinstance(block.input, dict):
                raise RequestError(f"{what} needs an object as its input.", "messages")
            arguments = json.dumps(block.input, ensure_ascii=False)
            call = ToolCall(given(block.id, what, "id"), given(block.name, what, "name"), arguments)
            return Turn(role, tool_calls=(call,))
        case "tool_result", "user":
            if isinstance(block.content, dict):
                raise RequestError(f"{what} needs a string or a list of blocks as its content.", "messages")
            if block.status == "running":
                raise unsupported("A tool_result's status 'running'", "messages")
            has_failed = block.is_error or block.status == "failed"
            text = join_parts(_text(each, images) for each in _blocks(block.content or ""))
            call_id = given(block.tool_use_id, what, "tool_use_id")
            return Turn("tool", f"Error: {text}" if has_failed else text, tool_call_id=call_id)
        case (("thinking" | "redacted_thinking" | "tool_use" | "tool_result"), _):
            raise RequestError(f"{what} cannot be in a message with the role '{role}'.", "messages")
    return Turn(role, _text(block, images))


def _text(block: ContentBlock, images: list[Any]) -> str:
    match block:
        case ContentBlock(type="text"):
            return given(block.text, "A text block", "text")
        case ContentBlock(type="image", source=DocumentSource(type="base64", data=str(data))):
            return add_image(images, f"data:;base64,{data}")
        case ContentBlock(type="image", source=DocumentSource(type="url", url=str(url))):
            return add_image(images, url)
        case ContentBlock(type="image"):
            raise image_error("A block of type 'image' needs a source with base64 data or a url. No files are stored.")
        case ContentBlock(type="tool_reference"):
            return f"The tool {given(block.tool_name, 'A tool_reference block', 'tool_name')} is available."
        case ContentBlock(type="document", source=DocumentSource(type="text" | "content") as source):
            if isinstance(block.citations, dict) and block.citations.get("enabled"):
                raise unsupported("citations", "messages")
            blocks = _blocks(given(source.content if source.data is None else source.data, "A source", "data"))
            parts = (_text(each, images) for each in blocks)
            return join_parts(text for text in (block.title, block.context, *parts) if text)
    raise unsupported_type(
        "A block", block.type, "the server takes only plain text and images, and runs no tools", "messages"
    )
