"""Builds the llguidance grammar that holds a reply to tool calls."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from xpuray.errors import RequestError, check_text
from xpuray.text.conversation import Tool

MAX_SCHEMA_BYTES = 256 << 10  # also of a regex, a grammar, or all choices
PARAM = "structured_outputs"
# One line break with its indent. With no bound, a model that wants to write something else pads until max_tokens.
WHITESPACE = r"\x20{1,2}|\x0A[\x20\x09]{0,40}"
# A format that gives each parameter a rule repeats shared definitions, so a grammar can outgrow its request.
_MOST_CHARACTERS = 8 << 20
_TAG = re.compile(r"(<[^<>]+>)")


class Lark:
    def __init__(self, special: Callable[[str], int | None]) -> None:
        self._special = special
        self._names: dict[str, str] = {}
        self._recursive: dict[int, tuple[object, str]] = {}  # each holds its key, so that no other gets the id
        self._aliases: list[str] = []
        self._size = 0

    def token(self, text: str) -> str:
        """A marker: its one token if the vocabulary has it, since the model has never seen it spelt out."""
        token = self._special(text)
        return literal(text) if token is None else f"<[{token}]>"

    def tokens(self, text: str) -> str:
        """Markers with words between them."""
        return " ".join(map(self.token, split_at_tags(text)))

    def rule(self, body: str) -> str:
        return self._define("call", body)

    def recursive(self, key: object, body: Callable[[], str]) -> str:
        """One rule for each `key`, which its own body may ask for."""
        if id(key) not in self._recursive:
            name = f"value_{len(self._recursive)}"
            self._recursive[id(key)] = key, name
            self._aliases.append(f"{name}: {self.rule(body())}\n")
        return self._recursive[id(key)][1]

    def terminal(self, body: str) -> str:
        return self._define("CALL", body)

    def either(self, bodies: Iterable[str]) -> str:
        return self.rule(" | ".join(bodies))

    def json(self, schema: Mapping[str, Any]) -> str:
        try:
            body = json_rule(schema)
        except RequestError as error:
            raise RequestError(f"A tool's schema cannot be used. {error}", "tools") from None
        return self.rule(body)

    def text_then(self, marker: str, rest: str, text: str = "/(?s:.*)/") -> str:
        """Free text, in which `marker` must be followed by `rest`."""
        free = self.terminal(f"{text} & ~(/(?s:.*)/ {literal(marker)} /(?s:.*)/)")
        if self._special(marker) is not None:
            return f"{free} ({self.token(marker)} {rest})?"
        return f"{free} | {self.terminal(f'{free} {literal(marker)}')} {rest}"

    def text_without(self, *markers: str) -> str:
        """For a terminal."""
        return f"/(?s:.*)/ & ~(/(?s:.*)/ ({' | '.join(map(literal, markers))}) /(?s:.*)/)"

    def text_until(self, marker: str, *barred: str) -> str:
        """Free text, and then `marker`."""
        free = self.terminal(self.text_without(marker, *barred))
        if self._special(marker) is None:
            return self.terminal(f"{free} {literal(marker)}")
        return f"{free} {self.token(marker)}"

    def source(self, start: str) -> str:
        rules = (f"{name}: {body}\n" for body, name in self._names.items())
        return "".join((f"start: {start}\n", *rules, *self._aliases))

    def _define(self, prefix: str, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self._names)}"
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise RequestError("The tools' schemas are too large to enforce. Send fewer, or name one tool.", "tools")
        return self._names[body]


def json_rule(schema: Mapping[str, Any] | bool, spacing: Mapping[str, Any] | None = None) -> str:
    """The right side of a Lark rule that matches the JSON which the schema allows."""
    if schema is False:
        raise RequestError("The schema is false, which no JSON satisfies.", PARAM)
    # The schema's own x-guidance is replaced: it could lift the bound on whitespace, or have keywords ignored.
    options = {"x-guidance": spacing or {"whitespace_pattern": WHITESPACE}}
    try:
        text = json.dumps({**({} if schema is True else schema), **options}, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not JSON: {error}.", PARAM) from None
    return f"%json {checked_text('The schema', text)}"


def checked_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{what} must be a string.", PARAM)
    check_text(PARAM, text)
    if (size := len(text.encode())) > MAX_SCHEMA_BYTES:
        raise RequestError(f"{what} has {size:,} bytes, and may have at most {MAX_SCHEMA_BYTES:,}. Shorten it.", PARAM)
    return text


def split_at_tags(text: str) -> list[str]:
    return [piece for piece in _TAG.split(text) if piece]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def repeated(call: str, separator: str, *, parallel: bool) -> str:
    return f"{call} ({separator} {call})*" if parallel else call


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """A tool without parameters takes no arguments, and arguments are an object even if the schema does not say so."""
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    kind = tool.parameters.get("type", "object")
    if kind != "object" and not (isinstance(kind, list) and "object" in kind):
        raise cannot_enforce(tool, 'its parameters are not of type "object"')
    return {**tool.parameters, "type": "object"}


def moved(schema: Any, pointer: str) -> Any:
    """A schema that is put inside another at `pointer`, with its references following it there."""
    if isinstance(schema, list):
        return [moved(each, pointer) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = {
        key: value if key in ("const", "enum") else _moved_value(key, value, pointer) for key, value in schema.items()
    }
    if isinstance(reference := schema.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        result["$ref"] = pointer + reference[1:]
    if isinstance(schema.get("$id"), str):
        del result["$id"]  # it would make the inner schema the base of its references again
    return result


def _moved_value(key: str, value: Any, pointer: str) -> Any:
    if key in ("properties", "$defs", "definitions") and isinstance(value, Mapping):  # these keys are not keywords
        return {name: moved(each, pointer) for name, each in value.items()}
    return moved(value, pointer)


def cannot_enforce(tool: Tool, reason: str) -> RequestError:
    return RequestError(
        f"A call to {tool.name[:80]!r} cannot be enforced: {reason}. "
        'Change the tool, or use tool_choice "auto" without strict.',
        "tools",
    )
