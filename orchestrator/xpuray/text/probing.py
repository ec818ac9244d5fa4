"""Learns what a chat template does by rendering small conversations, and seeing what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from xpuray.errors import RequestError
from xpuray.text.conversation import Effort, Role, Tool, ToolCall, Turn
from xpuray.text.formats import BY_REASONING_PARSER, FORMATS, HARMONY, Format, ReasoningTags
from xpuray.text.tools import history
from xpuray.text.tools.call_format import CallFormat
from xpuray.text.tools.history import Layout, Message

# Takes messages, tools and variables, and opens the assistant's turn. Raises `RequestError` if the template refuses.
Render = Callable[[list[Message], list[dict[str, Any]] | None, Mapping[str, Any]], str]

EFFORTS: tuple[str, ...] = get_args(Effort)

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Where."}}, "required": ["path"]}
_TOOLS = (Tool("look", "Looks.", _SCHEMA), Tool("probe_offered", "Is never called.", _SCHEMA))
_CALL = ToolCall("a1b2c3d4e", "look", '{"path": "here"}')  # the call of the table's samples
_OTHER_CALL = ToolCall("f5g6h7i8j", "look", '{"path": "probe-argument"}')
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_THOUGHT = "probe-thought"

_SYSTEM, _ASK, _ANSWER = Turn("system", "probe-rules"), Turn("user", "probe-ask"), Turn("assistant", "probe-answer")
_ASK_AGAIN, _LATE = Turn("user", "probe-more"), Turn("system", "probe-late")
_STEP = (Turn("assistant", tool_calls=(_CALL,)), Turn("tool", "probe-result", tool_call_id=_CALL.id))
_OTHER_STEP = (Turn("assistant", tool_calls=(_OTHER_CALL,)), Turn("tool", "probe-other", tool_call_id=_OTHER_CALL.id))
_THINKING_STEP = (replace(_STEP[0], reasoning=_THOUGHT), _STEP[1])

# For each pair of roles that some template refuses or loses, a conversation in which the second follows the first.
_PAIRS: dict[tuple[Role, Role], tuple[Turn, ...]] = {
    ("system", "system"): (_SYSTEM, _LATE, _ASK),
    ("user", "system"): (_SYSTEM, _ASK, _LATE, _ANSWER, _ASK_AGAIN),
    ("assistant", "system"): (_SYSTEM, _ASK, _ANSWER, _LATE, _ASK_AGAIN),
    # Twice, as a template that counts turns may take the first for the assistant's answer.
    ("tool", "system"): (_SYSTEM, _ASK, *_STEP, _LATE, *_OTHER_STEP, Turn("system", "probe-twice")),
    ("user", "user"): (_ASK, _ASK_AGAIN),
    ("tool", "user"): (_ASK, *_STEP, _ASK_AGAIN),
    ("assistant", "assistant"): (_ASK, _ANSWER, Turn("assistant", "probe-second"), _ASK_AGAIN),
}


class Probe:
    """Renders with tools or without, since a checkpoint may have a template for each."""

    def __init__(self, render: Render, *, with_tools: bool) -> None:
        self._render = render
        self._tools = [history.tool_definition(tool) for tool in _TOOLS] if with_tools else None
        as_text = Layout(arguments_as_text=True)
        self._base = as_text if not self._format(Layout()) and self._format(as_text) else Layout()

    def shows_tools(self) -> bool:
        return _TOOLS[1].name in self._text([_ASK])

    def hidden_parameters(self) -> frozenset[str]:
        """The names of parameters that the template takes for a schema's keywords, and so leaves out."""
        properties = {name: {"type": "string", "description": f"probe-{name}"} for name in _KEYWORDS}
        tool = Tool("look", "Looks.", {"type": "object", "properties": properties})
        try:
            text = self._render(history.messages([_ASK], self._base), [history.tool_definition(tool)], {})
        except RequestError:
            return frozenset()
        return frozenset(name for name in _KEYWORDS if f"probe-{name}" not in text)

    def shows_calls(self) -> bool:
        return self._keeps([_ASK, *_OTHER_STEP]) and "probe-argument" in self._text([_ASK, *_OTHER_STEP])

    def format(self) -> tuple[Format, str] | None:
        """The row whose sample the template writes, and that sample."""
        return self._format(self._base)

    def _format(self, layout: Layout) -> tuple[Format, str] | None:
        text = "".join(self._text([_ASK, *_STEP], layout).split())
        matches = ((row, sample) for row in FORMATS for sample in row.samples if "".join(sample.split()) in text)
        return next(matches, None)

    def reasoning_tags(self) -> ReasoningTags | None:
        """The tags that the template writes, or that it cuts out of an earlier answer."""
        answered = [_ASK, replace(_ANSWER, reasoning=_THOUGHT)]
        written = [self._text([_ASK], enable_thinking=switch, thinking=switch) for switch in (True, False)]
        written += [self._text(turns) for turns in (answered, [_ASK, *_THINKING_STEP])]
        written.append(self._text(answered, Layout(reasoning_in_blocks=True)))
        for tags in BY_REASONING_PARSER.values():
            tagged = replace(_ANSWER, content=f"{tags.start}{_THOUGHT}{tags.end}{_ANSWER.content}")
            later = self._text([_ASK, tagged, _ASK_AGAIN])
            is_cut = _ANSWER.content in later and _THOUGHT not in later
            telling = (tags.start,) if tags is HARMONY.reasoning else (tags.start, tags.end)  # Phi writes that end too
            if is_cut or any(tag in text for tag in telling for text in written):
                return tags
        return None

    def efforts(self) -> tuple[str, ...]:
        """Those that the template does not refuse."""
        return tuple(each for each in EFFORTS if self._text([_ASK], reasoning_effort=each, enable_thinking=True))

    def layout(self, calls: CallFormat, tags: ReasoningTags | None, *, with_calls: bool, prefilled: bool) -> Layout:
        """For conversations that have earlier calls or none, and that end in the assistant's turn or do not."""
        if not self._keeps([_ASK]):  # it needs something that only a request has, so nothing can be learnt
            return Layout(takes_developer=False)
        body = [_ASK, *(_STEP if with_calls else ()), *([_ANSWER] if prefilled else ())]
        layout = replace(
            self._base,
            takes_system=self._keeps([_SYSTEM, *body], in_order=False),
            takes_developer=self._knows_developer(),
            refused_pairs=frozenset(pair for pair, turns in _PAIRS.items() if not self._keeps(turns)),
            reasoning_in_blocks=tags is not None and self._needs_blocks(tags),
        )
        if not with_calls:
            return layout
        long_id = f"call_{_CALL.id * 3}"
        with_long_id = [Turn("assistant", tool_calls=(replace(_CALL, id=long_id),)), Turn("tool", tool_call_id=long_id)]
        parallel = [_ASK, Turn("assistant", tool_calls=(_CALL, _OTHER_CALL)), _STEP[1], _OTHER_STEP[1]]
        return replace(
            self._keeping_text(layout, calls),
            short_ids=not self._text([_ASK, *with_long_id]),
            single_calls="probe-argument" not in self._text(parallel),
        )

    def loses_text_beside_calls(self, layout: Layout) -> bool:
        return not (layout.calls_in_text or layout.preamble) and not self._keeps(self._talking_loop())

    def _keeping_text(self, layout: Layout, calls: CallFormat) -> Layout:
        """With a way to keep the text beside calls, if the template needs one and one works."""
        talking = self._talking_loop()
        thinking = [replace(turn, reasoning=_THOUGHT) if turn.tool_calls else turn for turn in talking]
        if self._keeps(talking):
            if self._keeps(thinking):
                return layout
        elif self._keeps(history.with_calls_in_text(talking, calls)):
            return replace(layout, calls_in_text=True)
        apart = replace(self._base, preamble=calls.preamble)
        is_before_call = "".join(calls.preamble(talking[1].content)) in self._text(thinking, apart)
        return replace(layout, preamble=calls.preamble) if is_before_call and self._keeps(thinking, apart) else layout

    @staticmethod
    def _talking_loop() -> list[Turn]:
        first, second = replace(_STEP[0], content="probe-first"), replace(_OTHER_STEP[0], content="probe-second")
        return [_ASK, first, _STEP[1], second, _OTHER_STEP[1]]

    def _knows_developer(self) -> bool:
        """A template that prints any role that it is given does not know this one."""
        ask = history.messages([_ASK], Layout())
        known, unknown = (
            self._rendered([{"role": role, "content": _SYSTEM.content}, *ask]) for role in ("developer", "probe-role")
        )
        return _SYSTEM.content in known and known.lower() != unknown.lower().replace("probe-role", "developer")

    def _needs_blocks(self, tags: ReasoningTags) -> bool:
        turns = [_ASK, replace(_ANSWER, reasoning=_THOUGHT)]
        in_blocks = "".join(self._text(turns, Layout(reasoning_in_blocks=True)).split())
        return _THOUGHT not in self._text(turns) and tags.start + _THOUGHT in in_blocks

    def _keeps(self, turns: Sequence[Turn], layout: Layout | None = None, *, in_order: bool = True) -> bool:
        """Whether the text of every turn is in the prompt."""
        text = self._text(turns, layout)
        places = [text.find(turn.content) for turn in turns if turn.content]
        return -1 not in places and (not in_order or places == sorted(places))

    def _text(self, turns: Sequence[Turn], layout: Layout | None = None, **variables: Any) -> str:
        return self._rendered(history.messages(turns, layout or self._base), **variables)

    def _rendered(self, messages: list[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(messages, self._tools, variables)
        except RequestError:
            return ""


def nearest_effort(asked: str, taken: Sequence[str]) -> str:
    """Of two that are equally near, the higher. An effort that asks for reasoning never becomes "none"."""
    candidates = [each for each in taken if each != "none" or asked == "none"]
    if asked not in EFFORTS or not candidates:
        return asked
    return min(reversed(candidates), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(asked)))
