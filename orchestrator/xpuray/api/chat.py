"""`/v1/chat/completions`."""

from typing import Any, Literal

from msgspec import Struct, field

from xpuray.api import reply_size
from xpuray.api.bodies import Context, GenerationBody, renaming
from xpuray.api.chat_messages import Message, OfferedTool, read_tools, read_turns
from xpuray.api.custom_tools import custom_input
from xpuray.api.generation import Generation
from xpuray.api.openai_reply import OpenAIReply
from xpuray.api.structure import read_structure
from xpuray.api.unsupported import unsupported
from xpuray.errors import RequestError
from xpuray.requests.chatting import Answer
from xpuray.requests.output_processor import Delta
from xpuray.text.conversation import Conversation, Effort
from xpuray.text.parts import Arguments, CallStart, Content, Part, Reasoning


class FunctionName(Struct):
    name: str


class NamedChoice(Struct, tag="function"):
    function: FunctionName


class CustomChoice(Struct, tag="custom"):
    custom: FunctionName


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice | CustomChoice]


class AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatBody(GenerationBody, kw_only=True):
    sampling_fields = GenerationBody.sampling_fields | {"thinking_token_budget"}

    messages: list[Message]
    tools: list[OfferedTool] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | CustomChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    echo: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # the template writes them
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


def translate(body: ChatBody, context: Context) -> Generation:
    if body.echo:
        raise unsupported("echo in a chat", "echo")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    params = body.sampling_params()
    params.logprobs = body.top_logprobs if body.logprobs else None
    structure_field, params.structured_outputs = read_structure(body)
    with renaming(structured_outputs=structure_field, logprobs="top_logprobs"):
        answers = context.admit(_conversation(body), params)
    choices = [answer.choice for answer in answers]
    reply_size.bound_reply(choices, _token_bytes(body), may_shorten=params.max_tokens is None)
    return Generation(choices, _ChatReply(body, context, answers), body.stream)


def _token_bytes(body: ChatBody) -> reply_size.TokenBytes:
    """The prompt's logprobs are sent once, but each choice gets its own from the engine."""
    of_output = reply_size.score_bytes(body.top_logprobs if body.logprobs else None, reply_size.LONG_SCORE_BYTES)
    return reply_size.TokenBytes(
        prompt=reply_size.score_bytes(body.sampling.prompt_logprobs, reply_size.LONG_SCORE_BYTES),
        output=reply_size.TEXT_BYTES + reply_size.ID_BYTES * body.return_token_ids + of_output,
    )


def _conversation(body: ChatBody) -> Conversation:
    tools, choice, named = read_tools(body.tools), body.tool_choice, None
    if isinstance(choice, NamedChoice | CustomChoice):
        named, choice = _name(choice), "required"
    elif isinstance(choice, AllowedChoice):
        allowed = set(map(_name, choice.allowed_tools.tools))
        if not allowed <= {tool.name for tool in tools}:
            raise RequestError("tool_choice allows a function that is not among the tools.", "tool_choice")
        tools, choice = tuple(tool for tool in tools if tool.name in allowed), choice.allowed_tools.mode
    images: list[Any] = []
    return Conversation(
        turns=read_turns(body.messages, images),
        images=tuple(images),
        tools=tools,
        tool_choice=choice,
        named_tool=named,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning_effort,
        include_reasoning=body.include_reasoning,
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message
        or any(last.partial or last.prefix for last in body.messages[-1:]),
        add_special_tokens=body.add_special_tokens,
    )


def _name(choice: NamedChoice | CustomChoice) -> str:
    return choice.function.name if isinstance(choice, NamedChoice) else choice.custom.name


class _MessageWriter:
    """Words one choice's parts. A custom tool's input is inside JSON, so it is held until the call is whole."""

    def __init__(self, call_ids: list[str], custom_names: frozenset[str], *, is_streamed: bool) -> None:
        self._call_ids, self._custom_names, self._is_streamed = call_ids, custom_names, is_streamed
        self._place = -1  # of the last call that began
        self._is_custom = False
        self._held: list[str] = []

    def write(self, parts: list[Part], *, is_last: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for part in parts:
            match part:
                case Content(text):
                    message["content"] = message.get("content", "") + text
                case Reasoning(text):  # vLLM renamed the field, and clients read one or the other
                    message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + text
                case CallStart(name):
                    self._release(calls)
                    self._place, self._is_custom = self._place + 1, name in self._custom_names
                    kind, key = ("custom", "input") if self._is_custom else ("function", "arguments")
                    calls[self._place] = {
                        "id": self._call_ids[self._place],
                        "type": kind,
                        kind: {"name": name, key: ""},
                    }
                case Arguments(text) if self._is_custom:
                    self._held.append(text)
                case Arguments(text):
                    calls.setdefault(self._place, {"function": {"arguments": ""}})["function"]["arguments"] += text
        if is_last:
            self._release(calls)
        if calls:
            message["tool_calls"] = [{"index": at} | call if self._is_streamed else call for at, call in calls.items()]
        return message

    def _release(self, calls: dict[int, dict[str, Any]]) -> None:
        if self._held:
            calls.setdefault(self._place, {"custom": {}})["custom"]["input"] = custom_input("".join(self._held))
            self._held.clear()


class _ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: Context, answers: list[Answer]) -> None:
        super().__init__(body, context, [answer.choice for answer in answers])
        self._is_streamed, self._with_logprobs = body.stream, body.logprobs
        self._answers = answers
        names = frozenset(tool.custom.name for tool in body.tools if tool.type == "custom" and tool.custom)
        self._writers = [_MessageWriter(answer.call_ids, names, is_streamed=body.stream) for answer in answers]

    def _take(self, index: int) -> tuple[Delta, dict[str, Any] | None]:
        answer = self._answers[index]
        choice, (delta, parts) = answer.choice, answer.take()
        message = self._writers[index].write(parts, is_last=choice.finish_reason is not None)
        if not (message or delta.is_first or choice.finish_reason or self._reports_each_token or self._with_logprobs):
            return delta, None  # some clients take an empty content for the end of the reasoning
        if delta.is_first:
            message = {"role": "assistant", "content": None if "tool_calls" in message else ""} | message
        logprobs = None
        if self._with_logprobs:
            logprobs = self._logprobs.for_chat(choice.token_ids[delta.start :], choice.logprobs[delta.start :])
        return delta, {
            "index": index,
            "delta" if self._is_streamed else "message": message or {"content": ""},
            "logprobs": logprobs,
            "finish_reason": answer.finish_reason,
        }

    def _about_prompt(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._with_prompt_ids:
            fields["prompt_token_ids"] = list(self._choices[0].prompt)
        if self._num_prompt_top is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(self._choices[0], self._num_prompt_top)
        return fields

    def _usage(self) -> dict[str, Any]:
        num_reasoning_tokens = sum(answer.num_reasoning_tokens for answer in self._answers)
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": num_reasoning_tokens}}
