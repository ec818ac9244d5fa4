"""Collects the parts that a parser finds, and decides which whitespace belongs to the content."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from xpuray.text.parts import Arguments, CallStart, Content, Part, Reasoning


class Transcript:
    def __init__(self) -> None:
        self.reasoning_end: int | None = None  # an offset in the reply, set by a format that reads reasoning itself
        self._found: list[tuple[type[Part], str]] = []
        self._spaces: list[str] = []
        self._has_content = False
        self._after_call = False

    def add(self, kind: type[Content | Reasoning | Arguments], text: str) -> None:
        if text:
            self._found.append((kind, text))

    def prose(self, text: str) -> None:
        """Content that calls may interrupt. Whitespace that only sets a call apart is not content."""
        if words := text.rstrip():
            spaced = "".join(self._spaces) + words
            self.add(Content, spaced.lstrip() if self._after_call and not self._has_content else spaced)
            self._spaces.clear()
            self._has_content, self._after_call = True, False
        self._spaces.append(text[len(words) :])

    def call(self, name: str) -> None:
        self._found.append((CallStart, name))
        self._after_call = True

    def arguments(self, text: str) -> None:
        self.add(Arguments, text)

    def calls(self, parts: Iterable[Part]) -> None:
        """Calls that were read into another transcript."""
        for part in parts:
            if isinstance(part, CallStart):
                self.call(part.name)
            else:
                self.arguments(part.text)

    def close(self) -> None:
        if not self._after_call:
            self.add(Content, "".join(self._spaces))
        self._spaces.clear()

    def take(self) -> list[Part]:
        found, self._found = self._found, []
        parts: list[Part] = []
        for kind, group in groupby(found, itemgetter(0)):
            texts = [text for _, text in group]
            parts += map(kind, texts if kind is CallStart else ["".join(texts)])
        return parts
