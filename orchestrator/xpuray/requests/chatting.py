"""Turns a conversation into sequences, and their text back into reasoning, content and tool calls."""

import json
import logging
import re
import reprlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import msgspec

from xpuray.config.settings import Settings
from xpuray.errors import RequestError, image_error
from xpuray.images.image import Image
from xpuray.lora.spool import Adapter
from xpuray.requests.checking import check_count
from xpuray.requests.constraining import ReplyForm
from xpuray.requests.image_prompts import Rendered, after_truncation, expand, render_with_images
from xpuray.requests.input_processor import InputProcessor
from xpuray.requests.output_processor import Delta, OutputProcessor
from xpuray.requests.queries import Queries, last_query
from xpuray.requests.sampling_params import SamplingParams
from xpuray.text.conversation import Conversation, Tool
from xpuray.text.dialect import find_dialect
from xpuray.text.image_marks import marked
from xpuray.text.parts import Arguments, CallStart, Part, Reasoning, merge
from xpuray.text.prompting import Prompter
from xpuray.text.reply import ReplyParser
from xpuray.text.tools.call_format import CallFormat
from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Capacity, ImageSpan

MAX_TURNS = 16_384
MAX_TOOLS = 1024

# Wider than OpenAI's rule, as MCP servers and agent frameworks break that. These characters would end a name
# early in one of the formats that models write.
_TOOL_NAME = re.compile(r'(?! )[^\x00-\x1f"\\<>\[\]{}]{1,256}(?<! )')

logger = logging.getLogger(__name__)


class Answer:
    """One choice of a chat."""

    def __init__(
        self, choice: OutputProcessor, conversation: Conversation, calls: CallFormat, parser: ReplyParser
    ) -> None:
        self.choice = choice
        self.call_ids: list[str] = []
        self._includes_reasoning = conversation.include_reasoning  # the conversation itself is too large to keep
        self._allows_parallel_calls = conversation.parallel_tool_calls
        self._calls = calls
        self._parser = parser
        self._is_flushed = False
        self._drops_call = False
        self._last_arguments: list[str] = []
        self._has_reasoned = False

    def take(self) -> tuple[Delta, list[Part]]:
        """What has come since the last take. Text that may begin a marker waits for the next."""
        delta = self.choice.take()
        if self._is_flushed:
            return delta, []
        parts = self._parser.feed(delta.text)
        if self.choice.finish_reason:
            is_cut_short = self.choice.finish_reason == "length" or self.choice.stop_reason is not None
            parts, self._is_flushed = [*parts, *self._parser.finish(is_cut_short=is_cut_short)], True
        return delta, merge(filter(self._note, merge(parts)))

    @property
    def num_reasoning_tokens(self) -> int:
        """Of those taken, up to and with the marker that ends the reasoning."""
        if not self._has_reasoned:
            return 0
        end = self._parser.reasoning_end
        return len(self.choice.token_ids) if end is None else bisect_left(self.choice.text_offsets, end)

    @property
    def was_stopped_in_a_call(self) -> bool:
        """Whether a stop string or stop token of the caller's left the last call's arguments unfinished."""
        if not self.call_ids or self.choice.stop_reason is None:
            return False
        try:
            json.loads("".join(self._last_arguments))
        except (ValueError, RecursionError):
            return True
        return False

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None:
        """A call that was cut short must not look like one to run."""
        if self.choice.finish_reason is None:
            return None
        if self.choice.finish_reason == "length":
            return "length"
        return "tool_calls" if self.call_ids and not self.was_stopped_in_a_call else "stop"

    def _note(self, part: Part) -> bool:
        """Keeps track of reasoning and calls, and returns whether the caller asked for this part."""
        match part:
            case Reasoning():
                self._has_reasoned = True
                return self._includes_reasoning
            case CallStart():
                self._drops_call = bool(self.call_ids) and not self._allows_parallel_calls
                if not self._drops_call:
                    self.call_ids.append(self._calls.new_call_id())
                    self._last_arguments.clear()
                return not self._drops_call
            case Arguments(text):
                if not self._drops_call:
                    self._last_arguments.append(text)
                return not self._drops_call
        return True


class Chat:
    """Safe to use from several threads."""

    def __init__(self, settings: Settings, input_processor: InputProcessor) -> None:
        self.input_processor = input_processor
        self.template_notes: list[str] = []
        self._queries = Queries()
        self._default_variables = settings.default_chat_template_kwargs
        tokenizer = input_processor.tokenizer
        if tokenizer and (reserved := tokenizer.reserved_among(self._default_variables)):
            raise ConfigError(f"--default-chat-template-kwargs cannot set {reserved}. Leave it out.")
        render = self._render_probe if tokenizer and tokenizer.template else None
        self._dialect = find_dialect(render, settings.tool_call_parser, settings.reasoning_parser)
        ends = map(tokenizer.special_id, self._dialect.calls.end_tokens) if tokenizer else ()
        self._end_ids = frozenset(token for token in ends if token is not None)
        self._prompter = Prompter(render, self._dialect) if render else None
        if self._prompter:
            names = self._dialect.tool_parser, self._dialect.reasoning_parser
            logger.info("The tool-call parser is %s, and the reasoning parser is %s.", *names)
            self.template_notes += self._prompter.fallbacks
            if not input_processor.reuses_ids:
                self.template_notes.append(
                    "The chat template has no special token at which a text can be cut, so every turn tokenizes "
                    "the whole conversation."
                )
        self.fallbacks = [*input_processor.image_loader.fallbacks, *self.template_notes]

    def prompt(
        self, conversation: Conversation, capacity: Capacity, caller: bytes = b"", images: Sequence[Image] = ()
    ) -> memoryview:
        """May be longer than the context. `images` are the conversation's, loaded."""
        return self._encode(conversation, self._render(conversation, images), capacity, None, caller)[0]

    def admit(
        self,
        conversation: Conversation,
        params: SamplingParams,
        capacity: Capacity,
        adapter: Adapter | None = None,
        *,
        cap_max_tokens: bool = False,
        caller: bytes = b"",
        images: Sequence[Image] = (),
    ) -> list[Answer]:
        """The `n` answers of one conversation. Raises `RequestError`.

        With `cap_max_tokens`, a limit beyond the end of the context is lowered to it and not refused.
        """
        if images and adapter and adapter.changes_tower:
            raise image_error("This adapter changes the vision tower, which takes none. Merge it into the model.")
        tools = _callable_tools(conversation)
        rendered = self._render(conversation, images)
        thinking = self._dialect.thinking(rendered.text)
        if thinking and _wants_thinking(conversation) is False:  # and the template has no switch for it
            params = replace(params, thinking_token_budget=0)
        if conversation.named_tool is not None:
            conversation = replace(conversation, parallel_tool_calls=False)
        has_format = params.structured_outputs is not None
        calls = self._calls_grammar(conversation, tools, has_format=has_format)
        prompt, spans = self._encode(conversation, rendered, capacity, params, caller)
        if cap_max_tokens and params.max_tokens is not None:
            params = replace(params, max_tokens=min(params.max_tokens, max(capacity.max_model_len - len(prompt), 1)))
        are_optional = has_format and conversation.tool_choice == "auto"
        form = ReplyForm(thinking, calls, are_optional, self._dialect.calls if tools else None, self._end_ids)
        choices = self.input_processor.admit(
            prompt, params, capacity, adapter, form=form, markers=self._dialect.markers_for(tools, thinking)
        )
        spans = after_truncation(spans, len(prompt) - len(choices[0].prompt))
        query_len = self._queries.note(rendered.query, len(choices[0].prompt))
        for choice in choices:
            choice.sampling = msgspec.structs.replace(choice.sampling, images=spans, query_len=query_len)
            choice.images = images
        only_strict = conversation.tool_choice == "auto" and not has_format
        new_parser = partial(self._dialect.parser, tools, thinking, forced=calls is not None, only_strict=only_strict)
        return [Answer(choice, conversation, self._dialect.calls, new_parser()) for choice in choices]

    def _calls_grammar(self, conversation: Conversation, tools: Sequence[Tool], *, has_format: bool) -> str | None:
        """None if the model may write calls as it likes."""
        after_text = conversation.tool_choice == "auto" and not has_format
        if not tools or (after_text and not any(tool.strict for tool in tools)):
            return None
        if after_text:  # a schema that nobody asked to enforce must not be a reason to refuse
            tools = [tool if tool.strict else replace(tool, parameters={"type": "object"}) for tool in tools]
        return self._dialect.calls_grammar(
            tools,
            parallel=conversation.parallel_tool_calls,
            special=self.input_processor.require_tokenizer("messages").special_id,
            after_text=after_text,
        )

    def _encode(
        self,
        conversation: Conversation,
        rendered: Rendered,
        capacity: Capacity,
        params: SamplingParams | None,
        caller: bytes,
    ) -> tuple[memoryview, tuple[ImageSpan, ...]]:
        prompt = self.input_processor.encode(
            rendered.text, capacity, params, add_special_tokens=conversation.add_special_tokens, caller=caller
        )
        if not rendered.placeholders:
            return prompt, ()
        return expand(prompt, rendered.placeholders, self.input_processor.image_loader.processor)

    def _render(self, conversation: Conversation, images: Sequence[Image]) -> Rendered:
        tokenizer = self.input_processor.require_tokenizer("messages")
        _check(conversation)
        tokenizer.require_template()
        assert self._prompter is not None
        messages, tools = self._prompter.for_template(conversation.turns, conversation.tools)
        opens_turn, continues = conversation.add_generation_prompt, conversation.continue_final_message
        render = partial(
            tokenizer.render_chat,
            variables=self._prompter.with_taken_effort(self._variables(conversation)),
            add_generation_prompt=not continues if opens_turn is None else opens_turn,
            continue_final_message=continues,
            tools=tools,
        )
        if not conversation.images:
            return Rendered(render(messages), query=last_query(messages))
        processor = self.input_processor.image_loader.processor
        return render_with_images(messages, images, render, tokenizer, processor)._replace(query=last_query(messages))

    def _render_probe(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None, variables: Mapping[str, Any]
    ) -> str:
        """With the operator's variables, which may choose a format. An effort is left out, as it may be refused."""
        defaults = {name: value for name, value in self._default_variables.items() if name != "reasoning_effort"}
        return self.input_processor.require_tokenizer("messages").render_chat(
            messages, {**defaults, **variables}, add_generation_prompt=True, continue_final_message=False, tools=tools
        )

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        variables = dict(self._default_variables)
        if conversation.reasoning_effort is not None:
            variables["reasoning_effort"] = conversation.reasoning_effort
        if (wanted := _wants_thinking(conversation)) is not None:
            variables |= {"enable_thinking": wanted, "thinking": wanted}  # Qwen's name, and DeepSeek's
        return variables | dict(conversation.template_variables)


def _wants_thinking(conversation: Conversation) -> bool | None:
    if isinstance(switch := conversation.template_variables.get("enable_thinking"), bool):
        return switch
    if conversation.thinking is not None or conversation.reasoning_effort is None:
        return conversation.thinking
    return conversation.reasoning_effort != "none"


def _check(conversation: Conversation) -> None:
    if not conversation.turns:
        raise RequestError("messages is empty. Give at least one.", "messages")
    check_count("messages", len(conversation.turns), MAX_TURNS)
    check_count("tools", len(conversation.tools), MAX_TOOLS)
    shown = (turn.content for turn in conversation.turns if turn.role in ("user", "tool"))
    if conversation.images and len(marked(shown)) < len(conversation.images):
        raise image_error("Only a user's message or a tool's result may hold one. Move it there.")
    if conversation.add_generation_prompt and conversation.continue_final_message:
        message = "Set only one of add_generation_prompt and continue_final_message."
        raise RequestError(message, "continue_final_message")
    for name, count in Counter(tool.name for tool in conversation.tools).items():
        if not _TOOL_NAME.fullmatch(name):
            raise RequestError(
                f"A tool is named {reprlib.repr(name)}. Use 1 to 256 characters, with no quote, backslash, bracket "
                "or control character, and no space at either end.",
                "tools",
            )
        if count > 1:
            raise RequestError(f"{count} tools are named {name!r}. Give each a name of its own.", "tools")


def _callable_tools(conversation: Conversation) -> Sequence[Tool]:
    """All tools stay in the prompt, whichever may be called, so that the prefix cache keeps working."""
    tools, name = conversation.tools, conversation.named_tool
    if conversation.tool_choice == "required" and not tools:
        raise RequestError("tool_choice asks for a call, and there are no tools. Give at least one.", "tool_choice")
    if name is not None and not (tools := tuple(tool for tool in tools if tool.name == name)):
        raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not among the tools.", "tool_choice")
    return () if conversation.tool_choice == "none" else tools
