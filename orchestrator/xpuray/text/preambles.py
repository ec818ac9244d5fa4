"""Puts the text that a model wrote before its calls back there, for templates that would drop it or move it."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

PREAMBLE = "xpuray_preamble"  # a message's key, for a `Preamble`


class Preamble(NamedTuple):
    text: str  # with any markup that the format puts around it
    call_start: str  # the first thing that the template writes for a call


def render_with_preambles(render: Callable[[Sequence[dict[str, Any]]], str], messages: Sequence[dict[str, Any]]) -> str:
    """A mark in the name of a message's first call shows where the template has written that call."""
    preambles = {index: message[PREAMBLE] for index, message in enumerate(messages) if PREAMBLE in message}
    if not preambles:
        return render(messages)
    secret = secrets.token_hex(16)
    marked = list(messages)
    for index in preambles:
        marked[index] = _with_mark(messages[index], f"{secret}{index}{secret}")
    pieces = render(marked).split(secret)
    texts = pieces[::2]
    for place, number in enumerate(pieces[1::2]):
        if preamble := preambles.pop(int(number), None):  # the name may come again, in the call's result
            head, start, tail = texts[place].rpartition(preamble.call_start)
            texts[place] = head + preamble.text + start + tail
    return "".join(texts)


def _with_mark(message: dict[str, Any], mark: str) -> dict[str, Any]:
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": mark + first["function"]["name"]}
    rest = {key: value for key, value in message.items() if key != PREAMBLE}
    return rest | {"tool_calls": [first | {"function": function}, *others]}
