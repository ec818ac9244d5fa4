"""What each format of tool calls provides."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any

from xpuray.text.conversation import Tool, Turn
from xpuray.text.cursor import Cursor, Reading
from xpuray.text.parts import MISTRAL_THINK, THINK
from xpuray.text.preambles import Preamble
from xpuray.text.tools.lark import Lark
from xpuray.text.transcript import Transcript

Call = tuple[str, Mapping[str, Any]]  # a name and its arguments

BARE_NAME = re.compile(r'[^\x00-\x1f<>\[\]{}"]*')  # a tool's name, where a format does not quote it


def skip_stray_tag(cursor: Cursor, out: Transcript) -> Reading[None]:
    """After a call, a model may close reasoning that is not open."""
    space = yield from cursor.run()
    if not (yield from cursor.skip(THINK[1], MISTRAL_THINK[1])):
        out.prose(space)


class CallFormat(ABC):
    markers: tuple[str, ...]  # the first one opens a call
    body: tuple[str, str] | None = None  # the tags around a call's name and arguments, if they are not JSON
    end_tokens: tuple[str, ...] = ()  # they end a reply, even if the checkpoint does not list them
    reads_reasoning = False  # `read` takes the whole reply, with or without tools

    @abstractmethod
    def read(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool], *, forced: bool) -> Reading[None]:
        """Reads content and calls to the end of the reply. `forced` says that the text follows `grammar`."""

    @abstractmethod
    def after_marker(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        """Adds rules to `lark`, and returns what follows the marker that opens the first call."""

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool, after_text: bool) -> str:
        """The body of the start rule."""
        calls = self.after_marker(lark, tools, parallel=parallel)
        return lark.text_then(self.markers[0], calls) if after_text else f"{lark.token(self.markers[0])} {calls}"

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The calls as the model would write them."""

    def for_template(self, tool: Tool, hidden: Container[str]) -> Tool:
        """The tool in a form of which the family's templates show everything. They skip `hidden` parameters."""
        return tool

    def with_taken_turns(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """The turns without any text or role that the family does not take."""
        return turns

    def preamble(self, text: str) -> Preamble:
        """Text before a call, as the model would write it."""
        return Preamble(text, self.markers[0])

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"
