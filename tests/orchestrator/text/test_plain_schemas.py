import json

import pytest

from xpuray.text.conversation import Tool
from xpuray.text.tools.plain_schemas import with_plain_schema

POINT = {"type": "object", "properties": {"x": {"type": "integer", "description": "Across."}}, "required": ["x"]}


def shown(schema, *, shows_nested=True, **more):
    tool = Tool("f", "Does.", {"type": "object", "properties": {"a": schema}, **more})
    return with_plain_schema(tool, (), shows_nested=shows_nested)


@pytest.mark.parametrize(
    "schema", [{"type": "string", "description": "A.", "enum": ["b"]}, {"type": "array", "items": {"type": "number"}}]
)
@pytest.mark.parametrize("shows_nested", [True, False])
def test_a_schema_that_the_template_can_show_stays_as_it_is(schema, shows_nested):
    expected = Tool("f", "Does.", {"type": "object", "properties": {"a": schema}})
    assert shown(schema, shows_nested=shows_nested, additionalProperties=False) == expected


def test_an_optional_reference_is_written_out():
    tool = shown({"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]}, **{"$defs": {"point": POINT}})
    assert (tool.description, tool.parameters["properties"]["a"]) == ("Does.", {**POINT, "nullable": True})


def test_what_the_template_would_lose_joins_the_description():
    parameter = shown({"type": "integer", "description": "A.", "minimum": 1}).parameters["properties"]["a"]
    assert parameter == {"type": "integer", "description": 'A. {"minimum": 1}'}
    assert "Across." in shown(POINT, shows_nested=False).parameters["properties"]["a"]["description"]


def test_definitions_that_use_each_other_do_not_swell_the_prompt_without_bound():
    twice = {f"d{level}": {"anyOf": [{"$ref": f"#/$defs/d{level + 1}"}] * 2} for level in range(40)}
    tool = shown({"$ref": "#/$defs/d0"}, **{"$defs": twice | {"d40": POINT}})
    assert len(json.dumps(tool.parameters)) < 50_000 and "Across." in tool.description


def test_a_long_definition_is_not_written_out_for_each_of_many_uses():
    uses = {"anyOf": [{"$ref": "#/$defs/long"}] * 200}
    tool = shown(uses, **{"$defs": {"long": {"description": "word " * 4000}}})
    assert len(repr(tool)) < 100_000 and "word word" in tool.description


@pytest.mark.parametrize("odd", [None, 1, "a", [], [{}], {"type": {}}, {"$ref": []}, {"properties": [], "enum": 1}])
def test_a_malformed_schema_is_still_shown(odd):
    assert list(shown(odd).parameters["properties"]) == ["a"]
