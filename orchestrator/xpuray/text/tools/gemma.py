"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,count:1}<tool_call|>`. Keys are bare, and nothing is escaped."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from xpuray.text.conversation import Tool, Turn
from xpuray.text.cursor import Cursor, Markers, Reading, Sink
from xpuray.text.tools.call_format import BARE_NAME, Call, CallFormat
from xpuray.text.tools.gemma_grammar import QUOTE, arguments_rule, write_key
from xpuray.text.tools.json_calls import copy_value
from xpuray.text.tools.lark import Lark, literal, repeated
from xpuray.text.tools.plain_schemas import with_plain_schema
from xpuray.text.transcript import Transcript

OPEN, CLOSE, _CALL = "<|tool_call>", "<tool_call|>", "call:"
THOUGHT, THOUGHT_END = "<|channel>thought", "<channel|>"
TURN_END = "<turn|>"

_OPENING, _QUOTES = Markers(OPEN), Markers(QUOTE)
_BETWEEN = re.compile(r"[\s,]*")
_SPARE_BRACES = re.compile(r"[\s}]*")
_KEY = re.compile(r"[^:}<]*")
_BARE = re.compile(r'[^,{}\[\]<"]*')
_REST = re.compile(r"[^,}\]<]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # early templates print None
_CLOSING = {"{": "}", "[": "]"}


class Gemma(CallFormat):
    markers = (OPEN, CLOSE, QUOTE)
    body = (_CALL, CLOSE)
    end_tokens = (TURN_END, "<|tool_response>")  # after its calls, the model opens their result

    def read(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool], *, forced: bool) -> Reading[None]:
        while (yield from cursor.copy_until(_OPENING, out.prose)):
            cursor.mark()
            cursor.take(len(OPEN))
            yield from cursor.run()
            yield from cursor.skip(_CALL)
            name = (yield from cursor.run(BARE_NAME)).strip()
            opening = (yield from cursor.sees("{", CLOSE)) if name else ""
            if not opening or (opening == CLOSE and name not in tools):
                out.prose(cursor.since_mark())
                continue
            out.call(name)
            yield from cursor.skip("{")
            yield from _copy_arguments(cursor, out.arguments)
            spare = yield from cursor.run(_SPARE_BRACES)
            if not (yield from cursor.skip(CLOSE)):
                out.prose(spare)
            yield from cursor.skip(THOUGHT_END)

    def after_marker(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        function = lark.either(f"{literal(_CALL + tool.name)} {arguments_rule(lark, tool)}" for tool in tools)
        return repeated(lark.rule(f"{function} {lark.token(CLOSE)}"), lark.token(OPEN), parallel=parallel)

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{OPEN}{_CALL}{name}{_written(values)}{CLOSE}" for name, values in calls)

    def for_template(self, tool: Tool, hidden: Container[str]) -> Tool:
        return with_plain_schema(tool, hidden, shows_nested=True)

    def with_taken_turns(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """After the first turn, the template would print the developer's role, which the model has never seen."""
        return [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]


def _written(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{write_key(key)}:{_written(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def _copy_arguments(cursor: Cursor, sink: Sink) -> Reading[None]:
    """From after the first brace, as JSON. Any part may also be JSON already. Only the call's end closes brackets."""
    sink("{")
    unclosed, separator = ["}"], ""
    while unclosed:
        yield from cursor.run(_BETWEEN)
        if (yield from cursor.sees(CLOSE, OPEN)):
            sink("".join(reversed(unclosed)))
            return
        if (yield from cursor.skip("}", "]")):
            sink(unclosed.pop())
            separator = ", "
            continue
        if not (yield from cursor.peek()):
            return
        sink(separator)
        begun = (yield from _copy_key(cursor, sink)) if unclosed[-1] == "}" else ""
        if begun is None:
            return
        separator = ", "
        if not begun and (opening := (yield from cursor.skip(*_CLOSING))):
            sink(opening)
            unclosed.append(_CLOSING[opening])
            separator = ""
        elif not begun and (yield from cursor.sees(QUOTE, '"')):
            yield from _copy_string(cursor, sink, ",", "}", "]")
        elif not (yield from _copy_bare(cursor, sink, begun)):
            return


def _copy_key(cursor: Cursor, sink: Sink) -> Reading[str | None]:
    """Returns what it has read of a bare value, or None if this was no key. A key may itself hold colons."""
    if (yield from cursor.sees(QUOTE, '"')):
        yield from _copy_string(cursor, sink, ":")
        yield from cursor.run()
        if not (yield from cursor.skip(":")):
            return None
        sink(": ")
        yield from cursor.run()
        return ""
    key = yield from cursor.run(_KEY)
    if not (yield from cursor.skip(":")):
        sink(_quoted(key))  # which leaves the arguments invalid, so that no client runs the call without this part
        return None
    begun = yield from cursor.run(_BARE)
    more, colon, last = begun.rpartition(":")
    if colon and (not last or _scalar(last)):
        key, begun = f"{key}:{more}", last
    sink(f"{_quoted(key.rstrip())}: ")
    return begun.lstrip()


def _copy_string(cursor: Cursor, sink: Sink, *followers: str) -> Reading[None]:
    """A file that the model is writing may hold the quote. It closes the string only before one of `followers`."""
    if not (yield from cursor.skip(QUOTE)):
        yield from copy_value(cursor, sink)
        return
    sink('"')
    while (yield from cursor.copy_until(_QUOTES, lambda text: sink(_quoted(text)[1:-1]))):
        text = cursor.take(len(QUOTE)) + (yield from cursor.run())
        if (yield from cursor.sees(*followers, CLOSE)) or not (yield from cursor.peek()):
            sink('"')
            return
        sink(_quoted(text)[1:-1])


def _copy_bare(cursor: Cursor, sink: Sink, begun: str) -> Reading[bool]:
    """False if it may have been cut off. A word that is no number or constant is a string without its quotes."""
    text = begun + (yield from cursor.run(_REST))
    while (yield from cursor.peek()) == "<" and not (yield from cursor.sees(CLOSE, OPEN)):
        text += cursor.take() + (yield from cursor.run(_REST))
    if not (yield from cursor.peek()):
        return False
    sink(_scalar(text) or _quoted(text.strip()))
    return True


def _scalar(text: str) -> str | None:
    word = text.strip()
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word.lower())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
