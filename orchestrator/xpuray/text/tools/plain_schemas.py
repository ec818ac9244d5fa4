"""Rewords a tool's schema for templates that write it in a notation of their own, and know only a few keywords.

They print a union or a reference as "any", leave out the other keywords, and fail on some defaults. So references are
written out, an optional value becomes `nullable`, and whatever else they would lose joins the description as JSON.
"""

import json
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from xpuray.text.conversation import Tool
from xpuray.text.tools.xml_values import Schema, target_of

# How much is written out for one tool, as definitions that use each other multiply.
_MOST_REFERENCES = 256
_MOST_CHARACTERS = 1 << 16
_DEFINITIONS = ("$defs", "definitions")
_SILENT = frozenset({"$schema", "$id", "$comment", "title"})
_SCALARS = ("string", "number", "integer", "boolean")
_OF_ONE = ("items", "additionalProperties")
_OF_MANY = ("anyOf", "oneOf", "allOf", "prefixItems")


def with_plain_schema(tool: Tool, hidden: Container[str], *, shows_nested: bool) -> Tool:
    """`shows_nested` says that the template writes the descriptions and choices inside a parameter too."""
    if not tool.parameters:
        return tool
    try:
        inliner = _Inliner(tool.parameters)
        rest = inliner.inlined({key: value for key, value in tool.parameters.items() if key not in _DEFINITIONS}, ())
        if inliner.has_left_some:
            rest |= {key: tool.parameters[key] for key in _DEFINITIONS if key in tool.parameters}
        rest.pop("type", None)
        parameters = {"type": "object", "properties": {}, **_take_members(rest, hidden, shows_nested)}
        return replace(tool, description=_described(tool.description, rest), parameters=parameters)
    except RecursionError:
        return tool


class _Inliner:
    def __init__(self, root: Schema) -> None:
        self.has_left_some = False
        self._root = root
        self._num_followed = self._num_characters = 0

    def inlined(self, schema: Any, within: tuple[object, ...]) -> Any:
        """A copy without references, but for those that lead back to one that it is `within`."""
        if not isinstance(schema, Mapping):
            return schema
        result = {key: self._part(key, value, within) for key, value in schema.items() if key not in _SILENT}
        if "$ref" in result:
            reference, target = result["$ref"], target_of(result["$ref"], self._root)
            if reference in ("#", *within) or not isinstance(target, Mapping) or not self._make_room(target):
                self.has_left_some = True
            else:
                del result["$ref"]
                result = self.inlined(target, (*within, reference)) | result
        return _without_null(result)

    def _make_room(self, target: Schema) -> bool:
        self._num_followed += 1
        if self._num_characters <= _MOST_CHARACTERS:
            self._num_characters += len(repr(target))
        return self._num_followed <= _MOST_REFERENCES and self._num_characters <= _MOST_CHARACTERS

    def _part(self, key: str, value: Any, within: tuple[object, ...]) -> Any:
        if key == "properties" and isinstance(value, Mapping):
            return {name: self.inlined(each, within) for name, each in value.items()}
        if key in _OF_MANY and isinstance(value, list):
            return [self.inlined(each, within) for each in value]
        return self.inlined(value, within) if key in _OF_ONE else value


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    """A union of one thing, with or without null, becomes that thing."""
    for key, null in (("type", "null"), *((key, {"type": "null"}) for key in ("anyOf", "oneOf", "allOf"))):
        if isinstance(listed := schema.get(key), list) and len(others := [x for x in listed if x != null]) == 1:
            only = {"type": others[0]} if key == "type" else others[0]
            rest = {name: value for name, value in schema.items() if name != key}
            if isinstance(only, dict) and (only.keys() & rest.keys()) <= {"description"}:
                schema = only | rest | ({"nullable": True} if len(listed) > 1 else {})
    return schema


def _plain(schema: object, hidden: Container[str], shows_nested: bool) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    description = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    kind = rest.pop("type") if rest.get("type") in (*_SCALARS, "array", "object") else None
    words = rest.get("enum")
    are_words = isinstance(words, list) and all(isinstance(each, str) for each in words)
    kind = kind or ("string" if are_words else None)
    plain: dict[str, Any] = {"type": kind} if kind else {}
    if kind == "string" and are_words:
        plain["enum"] = rest.pop("enum")
    if "nullable" in rest and (shows_nested or (kind in ("string", "array") and not are_words)):
        plain["nullable"] = rest.pop("nullable")
    # Where the template shows only the types inside a parameter, the description keeps the whole of it as well.
    inner = rest if shows_nested else dict(rest)
    if kind == "array" and isinstance(inner.get("items"), Mapping):
        plain["items"] = _plain(inner.pop("items"), hidden, shows_nested)
        if any(plain["items"] == {"type": each} for each in _SCALARS):
            rest.pop("items", None)
    if kind == "object":
        plain |= {"properties": {}, **_take_members(inner, hidden, shows_nested)}
    return plain | ({"description": text} if (text := _described(description, rest)) else {})


def _take_members(schema: dict[str, Any], hidden: Container[str], shows_nested: bool) -> dict[str, Any]:
    """Takes an object's properties out of `schema`, but for the `hidden` ones."""
    members: dict[str, Any] = {}
    if isinstance(schema.get("properties"), Mapping):
        properties = schema.pop("properties")
        members["properties"] = {name: _plain(each, hidden, shows_nested) for name, each in properties.items()}
        if skipped := {name: each for name, each in properties.items() if name in hidden}:
            schema["properties"] = skipped
    if isinstance(schema.get("required"), list):
        members["required"] = schema.pop("required")
    if schema.get("additionalProperties") is False:  # as a model assumes
        del schema["additionalProperties"]
    return members


def _described(description: str, rest: Schema) -> str:
    return f"{description} {json.dumps(rest, ensure_ascii=False)}".lstrip() if rest else description
