"""The types of Qwen3's XML arguments. Strings are written bare, so only the schema tells `5` from `"5"`."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn
from urllib.parse import unquote

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ALL_TYPES = frozenset({*_TYPES.values(), "null"})
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_MOST_PYTHON_CHARACTERS = 1 << 16
_MOST_HOPS = 16  # ends a cycle of references
# What a grammar cannot check on a bare string. A string with one of these is written as JSON.
_NEEDS_JSON = frozenset(
    {"pattern", "format", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "contentEncoding", "contentMediaType"}
)
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
)


@dataclass(frozen=True, slots=True)
class Shape:
    types: frozenset[str]
    bare: Schema | None  # the value's schema, if it is a simple string, which is written without quotes
    words: tuple[str, ...] | None  # the strings that the schema lists, if it takes no others
    takes_fractions: bool

    @property
    def is_text(self) -> bool:
        """Whatever the model writes is the value, so it can be passed on as it comes."""
        return self.bare is not None and "null" not in self.types and self.words is None

    def is_blank(self, text: str) -> bool:
        """Whether the model wrote nothing, where nothing is not a value."""
        return not text.strip() and not self._takes_string(text)

    def to_json(self, text: str) -> str:
        """The first reading of the text that the schema allows, or else the text as a string."""
        spelt = text.strip()
        for word in (text, spelt):
            if word in (self.words or ()):
                return json.dumps(word, ensure_ascii=False)
        if "null" in self.types and self.is_blank(text):
            return "null"
        if self._takes_string(text):
            typed = self._typed(_PYTHON_WORDS.get(spelt, spelt))
        else:
            typed = self._typed(_WORDS.get(spelt.lower(), spelt)) or self._typed(_unquoted(spelt))
        return typed or json.dumps(text, ensure_ascii=False)

    def _takes_string(self, text: str) -> bool:
        return "string" in self.types and (self.words is None or text in self.words)

    def _typed(self, spelt: str) -> str | None:
        try:
            value = json.loads(spelt, parse_constant=_refuse)
        except (ValueError, RecursionError):
            spelt, python_kind = _from_python(spelt) if self.types & {"array", "object"} else ("", None)
            return spelt if python_kind in self.types else None
        kind = _type_of(value)
        if kind not in self.types or (kind == "string" and self.bare is not None):
            return None
        if isinstance(value, float) and not self.takes_fractions:
            if "string" in self.types:
                return None
            return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(spelt)) else spelt
        return spelt


def shape_of(schema: object, root: Schema) -> Shape:
    allowed = _types_of(schema, root)
    others = [branch for branch in _branches(schema, root) if _own_types(branch) != {"null"}]
    is_bare = allowed - {"null"} == {"string"} and len(others) == 1 and _NEEDS_JSON.isdisjoint(others[0])
    lists = [listed_values(branch) for branch in others if "string" in _types_of(branch, root)]
    words = tuple(word for listed in lists for word in listed or () if isinstance(word, str))
    named = {name for part in _parts(schema, root) for name in _type_names(part)}
    takes_fractions = "number" in named or "integer" not in named
    return Shape(allowed, others[0] if is_bare else None, None if None in lists else words, takes_fractions)


def is_required(root: Schema, name: str) -> bool:
    return isinstance(required := follow(root, root).get("required"), list) and name in required


def property_of(root: Schema, name: str) -> object:
    """The schema of one argument, also where `root` is a union of objects."""
    found = [
        properties[name]
        for part in _parts(root, root)
        if isinstance(properties := part.get("properties"), Mapping) and name in properties
    ]
    if not found:
        return follow(root, root).get("additionalProperties")
    return found[0] if len(found) == 1 else {"anyOf": found}


def follow(schema: object, root: Schema) -> Schema:
    """Sees through what only points at another schema."""
    for _ in range(_MOST_HOPS):
        if not isinstance(schema, Mapping):
            return {}
        keys = schema.keys() - ANNOTATIONS
        if keys == {"$ref"} and (target := target_of(schema["$ref"], root)) is not None:
            schema = target
        elif keys == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
            schema = schema["allOf"][0]
        else:
            break
    return schema if isinstance(schema, Mapping) else {}


def _branches(schema: object, root: Schema) -> Iterator[Schema]:
    """The alternatives of a schema that is nothing but a list of them, or else the schema."""
    waiting, seen = [schema], {}
    while waiting:
        branch = follow(waiting.pop(), root)
        if id(branch) in seen:
            continue
        seen[id(branch)] = branch
        if branch.keys() - ANNOTATIONS == {"anyOf"} and isinstance(branch["anyOf"], list):
            waiting += branch["anyOf"]
        else:
            yield branch


def _parts(schema: object, root: Schema) -> Iterator[Schema]:
    """The schema and all that it is combined from, each once."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), Mapping):
            yield {}
        elif id(part) not in seen:
            seen.add(id(part))
            yield part
            if "$ref" in part:
                waiting.append(target_of(part["$ref"], root))
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += part[key] if isinstance(part.get(key), list) else []


def _types_of(schema: object, root: Schema) -> frozenset[str]:
    if own := _own_types(follow(schema, root)):
        return own
    combined: set[str] = set()
    for part in _parts(schema, root):
        is_leaf = {"$ref", "anyOf", "oneOf", "allOf"}.isdisjoint(part)
        combined |= _own_types(part) or (_ALL_TYPES if is_leaf else frozenset())
    return frozenset(combined) or _ALL_TYPES


def _type_names(schema: Schema) -> list[str]:
    named = schema.get("type")
    return [name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str)]


def _own_types(schema: Schema) -> frozenset[str]:
    types = _ALL_TYPES.intersection("number" if name == "integer" else name for name in _type_names(schema))
    if (values := listed_values(schema)) is None:
        return types
    return (types or _ALL_TYPES).intersection(map(_type_of, values))


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return values if isinstance(values := schema.get("enum"), list) else None


def target_of(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: object = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _from_python(text: str) -> tuple[str, str | None]:
    """Qwen3-Coder's template prints a list as Python does, so the model writes some that way. Gives JSON and type."""
    if not text.startswith(("[", "{")) or len(text) > _MOST_PYTHON_CHARACTERS:
        return "", None
    try:
        value = ast.literal_eval(text)
        return json.dumps(value, allow_nan=False), _type_of(value) if isinstance(value, list | dict) else None
    except Exception:  # it may raise nearly anything on text that is not a literal
        return "", None


def _unquoted(text: str) -> str:
    """What a JSON string holds, as a model may put a number or a list in quotes."""
    try:
        return str(json.loads(text)).strip() if text.startswith('"') else ""
    except ValueError:
        return ""


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
