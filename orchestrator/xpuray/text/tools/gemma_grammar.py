"""Holds Gemma 4's arguments to a tool's schema, with keys in the alphabetical order that its template teaches.

A value whose schema has a keyword that only llguidance's JSON compiler can enforce is written as JSON.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from xpuray.text.conversation import Tool
from xpuray.text.tools.lark import Lark, arguments_schema, cannot_enforce, literal, moved
from xpuray.text.tools.xml_values import ANNOTATIONS, Schema, follow, listed_values

QUOTE = '<|"|>'

_BARE_KEY = r'[^\s\x00-\x1F,:{}\]<"]([^\x00-\x1F:{}<]*[^\s\x00-\x1F:{}<])?'
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MOST_ITEMS = 256  # a repetition is written out
_NEEDS_JSON = frozenset(
    {
        *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "pattern", "contentEncoding", "contentMediaType"),
        *("prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "contains"),
        *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    }
)
_ROOT = "#/$defs/parameters"
_ANYTHING: Schema = {}


def write_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else f"{QUOTE}{key}{QUOTE}"


def arguments_rule(lark: Lark, tool: Tool) -> str:
    root = tool.parameters or {}
    schema = arguments_schema(Tool(tool.name, parameters=follow(root, root) or tool.parameters))
    try:
        return lark.rule(_Values(lark, root).body(schema))
    except RecursionError:
        raise cannot_enforce(tool, "its schema is too deep") from None


class _Values:
    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root

    def rule(self, given: object) -> str:
        if given is False:
            return self._lark.json({"allOf": [False]})
        schema = follow(given, self._root) or _ANYTHING
        if schema is given:  # only a reference can lead back, and equal rules are shared
            return self._lark.rule(self.body(schema))
        return self._lark.recursive(schema, lambda: self.body(schema))

    def body(self, schema: Schema) -> str:
        if schema.keys() - ANNOTATIONS == {"anyOf"} and isinstance(schema["anyOf"], list):
            branches = [self.rule(each) for each in schema["anyOf"] if each is not False]
            return " | ".join(branches) or self._json(schema)
        named = schema.get("type", list(_TYPES))
        types = named if isinstance(named, list) else [named]
        if not _is_plain(schema, types):
            return self._json(schema)
        if (listed := listed_values(schema)) is None:
            return " | ".join(self._of_type(schema, kind) for kind in types)
        are_words = all(each is None or (isinstance(each, str) and QUOTE not in each) for each in listed)
        words = [each for each in listed if ("null" if each is None else "string") in types]
        if not (are_words and words and schema.keys().isdisjoint(_COUNTS)) or schema.keys() >= {"enum", "const"}:
            return self._json(schema)
        return " | ".join('"null"' if each is None else self._string(literal(each) if each else "") for each in words)

    def _of_type(self, schema: Schema, kind: str) -> str:
        match kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                length = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
                text = f"/(?s:.{{{length}}})/ & {self._lark.text_without(QUOTE)}"
                return self._string(self._lark.terminal(text))
        return self._json({key: schema[key] for key in _OF_NUMBERS if key in schema} | {"type": kind})

    def _string(self, text: str) -> str:
        """A quote that is spelt out shares the text's terminal, or the lexer would take it for more text."""
        quote = self._lark.token(QUOTE)
        return self._lark.terminal(f"{quote} {text} {quote}") if quote == literal(QUOTE) else f"{quote} {text} {quote}"

    def _array(self, schema: Schema) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self.rule(schema.get("items", True))
        count = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        items = item if most == 1 else f'{item} ("," {item}){{{count}}}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        """Names are the model's to choose only where the schema lists none."""
        required, extra = schema.get("required", []), schema.get("additionalProperties", "properties" not in schema)
        values = dict.fromkeys(required, schema.get("additionalProperties", True)) | schema.get("properties", {})
        if not values and extra is not False:
            pair = self._lark.rule(f"/{_BARE_KEY}:/ {self.rule(extra)}")
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        pairs = []
        for key in sorted(values, key=str.lower):
            if values[key] is not False or key in required:
                name = literal(f"{key if write_key(key) == key else json.dumps(key)}:")
                pairs.append((f"{name} {self.rule(values[key])}", key in required))
        if not pairs:
            return '"{" "}"'
        return f'"{{" ({self._some_of(pairs)}){"" if required else "?"} "}}"'

    def _some_of(self, pairs: list[tuple[str, bool]]) -> str:
        """One or more in their order, with all that are required. By halves, as llguidance recurses along a chain."""
        if len(pairs) == 1:
            return pairs[0][0]
        halves = pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]
        first, second = (self._lark.rule(self._some_of(half)) for half in halves)
        needs_first, needs_second = (any(is_required for _, is_required in half) for half in halves)
        both = f'{first} ("," {second}){"" if needs_second else "?"}'
        return both if needs_first else f"{both} | {second}"

    def _json(self, schema: Schema) -> str:
        if (inner := moved(schema, _ROOT)) != schema:
            schema = {"$defs": {"parameters": moved(self._root, _ROOT)}, "allOf": [inner]}
        return self._lark.json(schema)


def _is_plain(schema: Schema, types: list[Any]) -> bool:
    """A schema that is malformed is not, so that llguidance names its fault."""
    counts = {name: schema[name] for name in _COUNTS if name in schema}
    required, properties = schema.get("required", []), schema.get("properties", {})
    return (
        _NEEDS_JSON.isdisjoint(schema)
        and bool(types)
        and all(kind in (*_TYPES, "integer") for kind in types)
        and not ("format" in schema and "string" in types)
        and all(type(count) is int and count >= 0 for count in counts.values())
        and all(counts.get(f"min{of}", 0) <= counts[f"max{of}"] for of in ("Length", "Items") if f"max{of}" in counts)
        and max(counts.get("minItems", 0), counts.get("maxItems", 0)) <= _MOST_ITEMS
        and isinstance(schema.get("items", {}), Mapping)
        and isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(name, str) for name in required)
    )
