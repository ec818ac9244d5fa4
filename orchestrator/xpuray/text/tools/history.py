"""Words a conversation's turns and tools for a chat template."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import msgspec

from xpuray.text.conversation import Role, Tool, ToolCall, Turn
from xpuray.text.preambles import PREAMBLE, Preamble
from xpuray.text.tools.call_format import CallFormat
from xpuray.text.tools.mistral import short_id

Message = dict[str, Any]

_INSTRUCTING = ("system", "developer")
_MOST_DEPTH = 100
_MOST_NAME_CHARACTERS = 256  # no tool has more, and a template may repeat a call's name in each of its results
_ARGUMENTS: msgspec.json.Decoder[dict[str, Any] | None] = msgspec.json.Decoder(dict[str, Any] | None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """What a template needs so that it refuses and loses nothing. The defaults leave a conversation as it is."""

    takes_system: bool = True
    takes_developer: bool = True
    refused_pairs: frozenset[tuple[Role, Role]] = frozenset()  # the second role may not follow the first
    reasoning_in_blocks: bool = False  # it reads reasoning from a block of the content, not from a field
    arguments_as_text: bool = False  # it refuses or garbles an object
    short_ids: bool = False
    single_calls: bool = False
    # Two ways to keep the text of a turn with calls, which templates drop, put behind the results, or refuse.
    calls_in_text: bool = False
    preamble: Callable[[str], Preamble] | None = None


_NO_INSTRUCTIONS_AFTER_RESULTS = Layout(refused_pairs=frozenset({("tool", "system")}))


def arranged(turns: Sequence[Turn], layout: Layout, calls: CallFormat) -> list[Turn]:
    """A turn is only ever joined to its neighbour, so that a longer conversation keeps the cached prefix."""
    turns = calls.with_taken_turns(_with_taken_roles(_with_results_after_calls(turns), layout))
    if layout.calls_in_text:
        turns = with_calls_in_text(turns, calls)
    return list(with_single_calls(turns) if layout.single_calls else turns)


def tool_definition(tool: Tool) -> dict[str, Any]:
    parameters = dict(tool.parameters or {"type": "object", "properties": {}})
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def messages(turns: Sequence[Turn], layout: Layout) -> list[Message]:
    """Leaves out what a turn lacks: templates test for keys, and print a None as the word."""
    spell_id = short_id if layout.short_ids else str
    spell_arguments = partial(json.dumps, ensure_ascii=False) if layout.arguments_as_text else dict
    names: dict[str | None, str] = {}
    result = []
    for turn in turns:
        message: Message = {"role": turn.role, "content": turn.content}
        if layout.preamble and turn.tool_calls:
            message["content"] = ""
            if turn.content.strip():
                message[PREAMBLE] = layout.preamble(turn.content)
        if turn.reasoning and layout.reasoning_in_blocks:
            message["content"] = [
                {"type": "thinking", "thinking": turn.reasoning},
                {"type": "text", "text": message["content"]},
            ]
        elif turn.reasoning is not None:
            message["reasoning_content"] = message["reasoning"] = turn.reasoning
        if turn.tool_calls:
            names |= {call.id: call.name[:_MOST_NAME_CHARACTERS] for call in turn.tool_calls}
            message["tool_calls"] = [
                {
                    "id": spell_id(call.id),
                    "type": "function",
                    "function": {
                        "name": call.name[:_MOST_NAME_CHARACTERS],
                        "arguments": spell_arguments(_arguments_of(call)),
                    },
                }
                for call in turn.tool_calls
            ]
        if turn.role == "tool":
            message["tool_call_id"] = spell_id(turn.tool_call_id or "")
        if name := turn.name or names.get(turn.tool_call_id):
            message["name"] = name
        result.append(message)
    return result


def in_plain_turns(turns: Sequence[Turn], tools: Sequence[Tool], calls: CallFormat) -> list[Turn]:
    """For a template that knows no tools: the tools, calls and results as the text of ordinary turns."""
    groups: list[list[Turn]] = []
    for turn in _with_taken_roles(_with_results_after_calls(turns), _NO_INSTRUCTIONS_AFTER_RESULTS):
        if groups and groups[-1][-1].role == "tool" and turn.role in ("tool", "user"):
            groups[-1].append(turn)  # many templates insist that user and assistant take turns
        else:
            groups.append([turn])
    plain = []
    for group in groups:
        text = "\n".join(_as_text(turn, calls) for turn in group)
        plain.append(Turn("user", text) if group[0].role == "tool" else replace(group[0], content=text, tool_calls=()))
    if not tools:
        return plain
    if plain and plain[0].role in _INSTRUCTING:
        return [replace(plain[0], content=f"{plain[0].content}\n\n{_describe(tools, calls)}"), *plain[1:]]
    return [Turn("system", _describe(tools, calls)), *plain]


def with_single_calls(turns: Sequence[Turn]) -> Iterator[Turn]:
    """For a template that takes one call a turn: each call in a turn of its own, followed by its result."""
    position = 0
    while position < len(turns):
        turn = turns[position]
        position += 1
        if len(turn.tool_calls) < 2:
            yield turn
            continue
        results: dict[str | None, list[Turn]] = {}
        while position < len(turns) and turns[position].role == "tool":
            results.setdefault(turns[position].tool_call_id, []).append(turns[position])
            position += 1
        for index, call in enumerate(turn.tool_calls):
            yield replace(Turn("assistant") if index else turn, tool_calls=(call,))
            yield from results.pop(call.id, [])
        for unmatched in results.values():
            yield from unmatched


def with_calls_in_text(turns: Sequence[Turn], calls: CallFormat) -> list[Turn]:
    """Rewrites each turn that has both text and calls."""

    def joined(turn: Turn) -> Turn:
        if not turn.content.strip():
            return replace(turn, content="")
        text = calls.write([(call.name, _arguments_of(call)) for call in turn.tool_calls])
        marker = "" if text.startswith(calls.markers[0]) else calls.markers[0]  # after text, a call needs one
        return replace(turn, content=f"{turn.content}\n{marker}{text}", tool_calls=())

    return [joined(turn) if turn.tool_calls and turn.content else turn for turn in turns]


def _with_results_after_calls(turns: Sequence[Turn]) -> list[Turn]:
    """Instructions that came between calls and their results go behind the results."""
    result: list[Turn] = []
    for is_between, group in groupby(turns, lambda turn: turn.role == "tool" or turn.role in _INSTRUCTING):
        run = list(group)
        follows_calls = is_between and result and result[-1].tool_calls
        result += sorted(run, key=lambda turn: turn.role != "tool") if follows_calls else run
    return result


def _with_taken_roles(turns: Sequence[Turn], layout: Layout) -> list[Turn]:
    """An instruction after a tool's result must not become a user's turn.

    Templates take that for a new query, and drop the reasoning of the loop so far.
    """
    groups: list[tuple[Role, list[Turn]]] = []
    num_opening = sum(1 for _ in takewhile(lambda turn: turn.role in _INSTRUCTING, turns))
    for index, turn in enumerate(turns):
        before = _kind(groups[-1][0]) if groups else None
        role: Role = "system" if turn.role == "developer" and not layout.takes_developer else turn.role
        is_refused = (before, _kind(role)) in layout.refused_pairs
        if role in _INSTRUCTING and not layout.takes_system:
            role, is_refused = "user", before in ("user", "tool")
        elif role in _INSTRUCTING and is_refused and before in ("user", "assistant"):
            role, is_refused = "user", (before, "user") in layout.refused_pairs
        elif role == "user" and index == num_opening > 0 and not layout.takes_system:
            is_refused = True  # the query joins the instructions that open it
        if is_refused or (before == "tool" and _is_reminder(turn)):
            groups[-1][1].append(turn)
        else:
            groups.append((role, [turn]))
    return [_joined(role, group) for role, group in groups]


def _kind(role: Role) -> Role:
    return "system" if role == "developer" else role


def _is_reminder(turn: Turn) -> bool:
    """Agents also send their instructions as the user's, in these tags. Text outside them is a query."""
    if turn.role != "user":
        return False
    *reminders, rest = turn.content.split("</system-reminder>")
    are_tagged = all(each.lstrip().startswith("<system-reminder>") for each in reminders)
    return bool(reminders) and are_tagged and not rest.strip()


def _joined(role: Role, group: list[Turn]) -> Turn:
    if len(group) == 1 and group[0].role == role:
        return group[0]
    return replace(
        group[0],
        role=role,
        content="\n\n".join(turn.content for turn in group if turn.content),
        reasoning="\n\n".join(turn.reasoning for turn in group if turn.reasoning) or None,
        tool_calls=tuple(call for turn in group for call in turn.tool_calls),
    )


def _as_text(turn: Turn, calls: CallFormat) -> str:
    if turn.role == "tool":
        return f"<tool_response>\n{turn.content}\n</tool_response>"
    if not turn.tool_calls:
        return turn.content
    written = calls.write([(call.name, _arguments_of(call)) for call in turn.tool_calls])
    return f"{turn.content}\n{written}" if turn.content else written


def _describe(tools: Sequence[Tool], calls: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool_definition(tool)["function"], ensure_ascii=False) for tool in tools)
    example = calls.write([("tool_name", {"parameter_name": "value"})])
    return f"You can call these tools:\n{listed}\n\nTo call a tool, answer in this form:\n{example}"


def _arguments_of(call: ToolCall) -> dict[str, Any]:
    """Arguments that are no JSON object stay as text. A model wrote them, and refusing would end the conversation."""
    try:
        arguments = _ARGUMENTS.decode(call.arguments.strip() or "{}") or {}
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {"unparsed": call.arguments}
    is_short = len(call.arguments) < 2 * _MOST_DEPTH  # a level takes two characters
    return arguments if is_short or _is_shallow(arguments) else {"unparsed": call.arguments}


def _is_shallow(value: object) -> bool:
    """Writing a value out again recurses, and from deeper in the stack than reading it did."""
    level = [value]
    for _ in range(_MOST_DEPTH):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [child for children in nested for child in children]):
            return True
    return False
