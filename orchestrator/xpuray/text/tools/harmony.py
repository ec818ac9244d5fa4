"""gpt-oss's Harmony: a reply is a series of messages, and each one's header says whether it reasons, answers or calls.

`<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{...}`
"""

import json
import re
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial

from xpuray.text.conversation import Tool, Turn
from xpuray.text.cursor import Cursor, Markers, Reading, Sink
from xpuray.text.parts import Reasoning
from xpuray.text.preambles import Preamble
from xpuray.text.tools.call_format import Call, CallFormat
from xpuray.text.tools.json_calls import copy_value
from xpuray.text.tools.lark import Lark, arguments_schema, literal
from xpuray.text.tools.plain_schemas import with_plain_schema
from xpuray.text.transcript import Transcript

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CALL, RETURN, _CONSTRAIN = "<|call|>", "<|return|>", "<|constrain|>"
ASSISTANT = f"{START}assistant"
ANALYSIS, FINAL, _PREAMBLE = (f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "final", "commentary"))

_ENDS = (END, CALL, RETURN)
_BODY_ENDS, _HEADER_ENDS = Markers(*_ENDS), Markers(MESSAGE, *_ENDS)
_RECIPIENT = re.compile(r"\bto=(?!(?:assistant|user|all)\b)(?:functions\.)?([^\s<][^<]*)")
_HEADER_WORDS = re.compile(r"(?:\s*(?:<\|(?:start|channel|constrain)\|>\w*|to=[^<]*|to?\Z|json\Z|<[|a-z]*\Z))*\s*")
_SPARE_BRACES = re.compile(r"[\s}]*")
_REFUSED = re.compile(r"<\|channel\|>(?=(?:analysis|final)<\|message\|>)")


class Harmony(CallFormat):
    """The model stops at the end of a call, so a reply has at most one."""

    markers = (CALL, RETURN, START, CHANNEL, _CONSTRAIN, MESSAGE, END)
    end_tokens = (CALL, RETURN)
    reads_reasoning = True

    def read(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool], *, forced: bool) -> Reading[None]:
        thoughts, texts = _Paragraphs(partial(out.add, Reasoning)), _Paragraphs(out.prose)
        space = yield from cursor.run()
        if not (yield from cursor.sees(START, CHANNEL, "to=")):  # the prompt has begun the answer
            texts.add(space)
            yield from _copy_body(cursor, texts.add)
        while (yield from cursor.peek()):
            thoughts.end()
            texts.end()
            pieces: list[str] = []
            marker = cursor.take(len((yield from cursor.copy_until(_HEADER_ENDS, pieces.append))))
            header = "".join(pieces)
            if marker != MESSAGE:  # it was cut off, or the model wrote its text straight after the channel's name
                texts.add(_HEADER_WORDS.sub("", header, count=1))
            elif tools and (name := _recipient(header, tools)):
                out.call(name)
                yield from _copy_arguments(cursor, out)
            elif f"{CHANNEL}analysis" in header:
                out.reasoning_end = None
                out.reasoning_end = yield from _copy_body(cursor, thoughts.add)
            else:
                yield from _copy_body(cursor, texts.add)

    def after_marker(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """No marker opens a call. Its recipient may stand after the channel, or before it."""
        channel, calls = lark.token(CHANNEL), []
        rest = f'({lark.token(_CONSTRAIN)} "json")? {lark.token(MESSAGE)}'
        for tool in tools:
            to = f" to=functions.{tool.name}"
            # The space is in the name's terminal, as the lexer would otherwise take it for part of a longer name.
            after, bare = (
                lark.terminal(f'{literal(each)} (" " | " json")?') for each in (f"commentary{to}", "commentary")
            )
            header = f"({channel} {after} | {literal(to)} {channel} {bare})"
            calls.append(f"{header} {rest} {lark.json(arguments_schema(tool))}")
        return lark.either(calls)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool, after_text: bool) -> str:
        call = self.after_marker(lark, tools, parallel=parallel)
        if not after_text:
            return call
        preamble = f"{lark.tokens(_PREAMBLE)} {lark.text_until(END, CALL, RETURN)} {lark.tokens(ASSISTANT)}"
        return f"({preamble})? ({call} | {lark.tokens(FINAL)} {lark.terminal(lark.text_without(*_ENDS))})"

    def write(self, calls: Sequence[Call]) -> str:
        return f"{CALL}{ASSISTANT}".join(
            f"{CHANNEL}commentary to=functions.{name} {_CONSTRAIN}json{MESSAGE}{json.dumps(values, ensure_ascii=False)}"
            for name, values in calls
        )

    def for_template(self, tool: Tool, hidden: Container[str]) -> Tool:
        return with_plain_schema(tool, hidden, shows_nested=False)

    def with_taken_turns(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """The template refuses an assistant's text that quotes a header, so a space goes into the header."""
        spaced = partial(_REFUSED.sub, f"{CHANNEL} ")
        return [
            replace(turn, content=spaced(turn.content), reasoning=turn.reasoning and spaced(turn.reasoning))
            if turn.role == "assistant" and (CHANNEL in turn.content or CHANNEL in (turn.reasoning or ""))
            else turn
            for turn in turns
        ]

    def preamble(self, text: str) -> Preamble:
        """It is for the user to read, so it stays when the analysis is dropped."""
        return Preamble(f"{ASSISTANT}{_PREAMBLE}{text}{END}", ASSISTANT)


class _Paragraphs:
    """Puts an empty line between the texts of two messages."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_text = self._has_ended = False

    def add(self, text: str) -> None:
        if text:
            self._sink(f"\n\n{text}" if self._has_ended else text)
            self._has_text, self._has_ended = True, False

    def end(self) -> None:
        self._has_ended = self._has_text


def _recipient(header: str, tools: Collection[str]) -> str | None:
    """A name may have spaces, and the type of the content may follow it."""
    if not (found := _RECIPIENT.search(header)):
        return None
    known = (name for name in tools if f"{found[1]} ".startswith(f"{name} "))
    return max(known, key=len, default=found[1].split()[0])


def _copy_body(cursor: Cursor, sink: Sink) -> Reading[int | None]:
    """Returns the offset after the message's end. A marker ends it only if no text follows: a model may quote one."""
    while marker := (yield from cursor.copy_until(_BODY_ENDS, sink)):
        cursor.take(len(marker))
        end, space = cursor.offset, (yield from cursor.run())
        if (yield from cursor.sees(START, CHANNEL, *_ENDS)) or not (yield from cursor.peek()):
            return end
        sink(marker + space)
    return None


def _copy_arguments(cursor: Cursor, out: Transcript) -> Reading[None]:
    yield from cursor.run()
    is_object = (yield from cursor.peek()) == "{"
    if is_object:
        yield from copy_value(cursor, out.arguments)
        yield from cursor.run(_SPARE_BRACES)
    yield from _copy_body(cursor, out.prose if is_object else out.arguments)
