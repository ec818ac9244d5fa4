"""Turns the text of a reply into reasoning, content and tool calls as it arrives."""

from collections.abc import Container, Mapping, Sequence
from functools import partial

from xpuray.text.conversation import Tool
from xpuray.text.cursor import Cursor, Reading
from xpuray.text.parts import Content, Part, Thinking
from xpuray.text.reasoning import ReasoningReader
from xpuray.text.tools.call_format import CallFormat
from xpuray.text.tools.fenced import read_fenced_calls
from xpuray.text.transcript import Transcript


class ReplyParser:
    """Gives the same parts for any split of the text, takes none back, and never raises.

    What only looks like a call comes back as content. A call that is cut off keeps its unfinished arguments, which
    are not closed for it: a client must not run half a command.
    """

    def __init__(
        self,
        calls: CallFormat,
        tools: Sequence[Tool],
        thinking: Thinking | None,
        *,
        forced: bool,
        only_strict: bool = False,
    ) -> None:
        self._cursor = Cursor()
        self._out = Transcript()
        by_name = {tool.name: tool for tool in tools}
        # A grammar starts only at the closing tag, so under one an earlier call would be held to no schema.
        # Nor would a fenced one.
        free = {tool.name for tool in tools if only_strict and not tool.strict} if forced else None
        self._reasoning: ReasoningReader | None = None
        if thinking and not calls.reads_reasoning:
            self._reasoning = ReasoningReader(self._cursor, self._out, thinking, calls, by_name, free)
        elif thinking and thinking.is_open:
            self._cursor.unread(thinking.start)
        self._reading = _read(self._cursor, self._out, calls, by_name, self._reasoning, free)

    @property
    def reasoning_end(self) -> int | None:
        """The offset in the text at which the reasoning ended, if it has."""
        return self._reasoning.end if self._reasoning else self._out.reasoning_end

    def feed(self, text: str) -> list[Part]:
        self._cursor.extend(text)
        next(self._reading, None)
        return self._out.take()

    def finish(self, *, is_cut_short: bool = False) -> list[Part]:
        if self._reasoning:
            self._reasoning.is_cut_short = is_cut_short
        self._cursor.end()
        return self.feed("")


def _read(
    cursor: Cursor,
    out: Transcript,
    calls: CallFormat,
    tools: Mapping[str, Tool],
    reasoning: ReasoningReader | None,
    free: Container[str] | None,
) -> Reading[None]:
    """`free` are the tools that the grammar holds to no schema, or None if there is no grammar."""
    say = out.prose if tools else partial(out.add, Content)
    if reasoning:
        say((yield from reasoning.read()))
    if calls.reads_reasoning:
        yield from calls.read(cursor, out, tools, forced=free is not None)
    elif tools:
        if fenced := (tools if free is None else free):
            yield from read_fenced_calls(cursor, out, fenced)
        yield from calls.read(cursor, out, tools, forced=free is not None)
    yield from cursor.copy_rest(say)
    out.close()
