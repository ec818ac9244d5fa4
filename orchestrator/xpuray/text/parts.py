"""What a model's reply is made of. Parsers give these as the text arrives, and each protocol words them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON of the call that started last."""

    text: str


Part = Content | Reasoning | CallStart | Arguments

# The tags around reasoning.
THINK = ("<think>", "</think>")
MISTRAL_THINK = ("[THINK]", "[/THINK]")


@dataclass(frozen=True, slots=True)
class Thinking:
    """How a reply marks its reasoning."""

    start: str
    end: str
    is_open: bool  # the prompt has already written `start`
    before_end: str = ""  # what the model writes before `end`
    # Where a reply is a series of messages: what opens the next one, and what then makes it the answer.
    next_message: str = ""
    answer_header: str = ""


def merge(parts: Iterable[Part]) -> list[Part]:
    """Joins neighbours of one kind and drops empty ones, which leaves no trace of how the text was split."""
    merged: list[Part] = []
    for part in parts:
        if isinstance(part, CallStart):
            merged.append(part)
        elif merged and not isinstance(last := merged[-1], CallStart) and type(last) is type(part):
            merged[-1] = replace(last, text=last.text + part.text)
        elif part.text:
            merged.append(part)
    return merged
