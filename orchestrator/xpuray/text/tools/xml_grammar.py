"""Holds Qwen3's XML arguments to a tool's schema, one parameter at a time and in the schema's order."""

from collections.abc import Mapping

from xpuray.text.conversation import Tool
from xpuray.text.tools.lark import Lark, arguments_schema, cannot_enforce, literal, moved
from xpuray.text.tools.xml_values import Schema, follow, listed_values, shape_of

_CLOSE = "\n</parameter>\n"
_TAGS = ("</parameter>", "<parameter=", "</function>")
_NO_TAGS = r"~/(?s:.*)(<\/parameter>|<parameter=|<\/function>)(?s:.*)/"
_ANY_PARAMETER = r"/<parameter=[^<>\s\x00-\x1F]+>\n/"
# These tie parameters to each other, which a list of separate rules cannot express.
_ACROSS_PARAMETERS = (
    *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "patternProperties", "propertyNames"),
)
_ROOT = "#/$defs/parameters"


def function_rule(lark: Lark, tool: Tool) -> str:
    schema = _checked_schema(tool)
    properties = schema.get("properties", {})
    needed = dict.fromkeys(schema.get("required", []), schema.get("additionalProperties", True))
    undescribed = {name: value for name, value in needed.items() if name not in properties}
    steps = [literal(f"<function={tool.name}>\n")]
    moved_root = moved(tool.parameters or {}, _ROOT)
    for name, value in {**properties, **undescribed}.items():
        if value is False and name not in needed:
            continue
        if value is False or not name or name != name.strip() or not set(name).isdisjoint("<>\n"):
            raise cannot_enforce(tool, f"this model cannot write its parameter {name[:80]!r}")
        body = _bare_value(lark, tool, value) or _json_value(lark, value, moved_root)
        opening = literal(f"<parameter={name}>\n")
        steps.append(lark.rule(f"{opening} {body}") + ("" if name in needed else "?"))
    extra = schema.get("additionalProperties", "properties" not in schema)
    if extra is not False and not properties and not needed:  # the names are the model's to choose
        value = extra if isinstance(extra, Mapping) and extra else {"type": "string"}
        body = _bare_value(lark, tool, value) or _json_value(lark, value, moved_root)
        steps.append(f"({_ANY_PARAMETER} {body})*")
    return " ".join([*steps, literal("</function>\n")])


def _checked_schema(tool: Tool) -> Schema:
    """The schema of the arguments, if it can be held to one parameter at a time."""
    root = tool.parameters or {}
    schema = arguments_schema(Tool(tool.name, parameters=follow(root, root)))
    if keyword := next((key for key in _ACROSS_PARAMETERS if key in schema), None):
        raise cannot_enforce(tool, f"this model writes parameters one by one, and their schema has {keyword} on top")
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, Mapping) or not all(isinstance(each, Mapping | bool) for each in properties.values()):
        raise cannot_enforce(tool, "its properties are not an object of schemas")
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise cannot_enforce(tool, "its required is not a list of names")
    return schema


def _bare_value(lark: Lark, tool: Tool, value: object) -> str | None:
    """One terminal with the closing tag, because the lexer would otherwise take the tag for more of the text."""
    shape = shape_of(value, tool.parameters or {})
    if shape.bare is None:
        return None
    least, most = shape.bare.get("minLength", 0), shape.bare.get("maxLength")
    if not _is_count(least) or not (most is None or (_is_count(most) and most >= least)):
        raise cannot_enforce(tool, "a string's minLength and maxLength are not two counts in order")
    if (listed := listed_values(shape.bare)) is None:
        choices = [f"(/(?s:.{{{least},{'' if most is None else most}}})/ & {_NO_TAGS})"]
    else:
        texts = [text for text in listed if isinstance(text, str) and not any(tag in text for tag in _TAGS)]
        choices = [literal(text) for text in texts if least <= len(text) and (most is None or len(text) <= most)]
    if "null" in shape.types:
        choices.append('"null"')
    if not choices:
        raise cannot_enforce(tool, "a parameter has no value that this model can write")
    return lark.terminal(f"({' | '.join(choices)}) {literal(_CLOSE)}")


def _json_value(lark: Lark, value: object, moved_root: Schema) -> str:
    schema: Schema = value if isinstance(value, Mapping) else {}
    if (inner := moved(schema, _ROOT)) != schema:
        schema = {"$defs": {"parameters": moved_root}, "allOf": [inner]}
    return f"{lark.json(schema)} {literal(_CLOSE)}"


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0
