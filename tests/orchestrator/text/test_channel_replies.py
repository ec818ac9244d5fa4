"""The replies of Gemma 4 and of gpt-oss."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.templates import GEMMA, renderer
from xpuray.text.conversation import Tool
from xpuray.text.dialect import find_dialect
from xpuray.text.parts import Arguments, CallStart, Content, Reasoning, merge
from xpuray.text.tools.json_calls import is_whole

TOOLS = [Tool("f"), Tool("f all")]
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL, PREAMBLE = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final", "commentary"))
F = [CallStart("f"), Arguments('{"s": "a"}')]
HARMONY = [
    (f"{THOUGHT}Hm.{NEXT}{FINAL}Yes.\n", [Reasoning("Hm."), Content("Yes.\n")]),
    (f"{THOUGHT}A{NEXT}{THOUGHT}B{NEXT}{PREAMBLE}C{NEXT}{FINAL}D<|return|>", [Reasoning("A\n\nB"), Content("C\n\nD")]),
    (f'{THOUGHT}{NEXT}<|channel|>final <|constrain|>json<|message|>{{"a": 1}}', [Content('{"a": 1}')]),
    ('<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "a"}', F),
    (
        f'{PREAMBLE}So.{NEXT} to=functions.f<|channel|>commentary json<|message|>{{"s": "a"}}<|call|>',
        [Content("So."), *F],
    ),
    (' to=functions.f<|channel|>analysis<|message|> {"s": "a"}}', F),
    ("<|channel|>commentary to=functions.f all json<|message|>{}", [CallStart("f all"), Arguments("{}")]),
    ("<|channel|>analysis to=python code<|message|>1 < 2", [CallStart("python"), Arguments("1 < 2")]),
    ("<|channel|>commentary to=assistant<|message|>Hello", [Content("Hello")]),
    (f"{FINAL}It ends in <|end|> or {FINAL}.", [Content(f"It ends in <|end|> or {FINAL}.")]),
    (f"{THOUGHT}A{NEXT}<|channel|>final Hello", [Reasoning("A"), Content("Hello")]),
    (" no header", [Content(" no header")]),
]


def gemma(arguments):
    return f"<|tool_call>call:f{arguments}<tool_call|>".replace("'", '<|"|>')


def f(arguments):
    return [CallStart("f"), Arguments(json.dumps(arguments))]


CALL = gemma("{s:'a'}")
GEMMAS = [
    ("<|channel>thought\nHm.\n<channel|>Yes.", [Reasoning("Hm."), Content("Yes.")]),
    (f"<|channel>thought\n<channel|>So.{CALL}{CALL}", [Content("So."), *F, *F]),
    (f"<|channel>thought\nHm.{CALL}", [Reasoning("Hm."), *F]),
    (f"<|channel>thought\n{CALL} No.<channel|>Yes.", [Reasoning(f"{CALL} No."), Content("Yes.")]),
    (gemma("{ 's' : 'a' }}"), F),
    (gemma('{"s": "a"}'), F),
    (gemma("{s: a"), F),
    (gemma(""), f({})),
    (
        gemma("{a:None,b:True,c:007,d:x<y,e:http://z}"),
        f({"a": None, "b": True, "c": "007", "d": "x<y", "e": "http://z"}),
    ),
    (gemma("{xml:lang:'en',a:b:[1,{c:2"), f({"xml:lang": "en", "a:b": [1, {"c": 2}]})),
    (gemma("{s:'a ' b <tool_call|>'}"), f({"s": 'a <|"|> b <tool_call|>'})),
    ("A call opens with <|tool_call> here.", [Content("A call opens with <|tool_call> here.")]),
]
CASES = [("openai", *each) for each in HARMONY] + [("gemma4", *each) for each in GEMMAS]
FRAGMENTS = [*find_dialect(None, "openai", None).markers, *find_dialect(None, "gemma4", "gemma4").markers]
FRAGMENTS = [*sorted(FRAGMENTS), "call:", " to=", "analysis", *'{}[]<>:",\\ \n5f雪']


def parse(name, *chunks, tools=TOOLS, prompt=""):
    dialect = find_dialect(None, name, "gemma4" if name == "gemma4" else None)
    parser = dialect.parser(tools, dialect.thinking(prompt))
    return merge([*(part for chunk in chunks for part in parser.feed(chunk)), *parser.finish()])


@pytest.mark.parametrize(("name", "text", "parts"), CASES)
def test_a_reply_gives_its_parts_whole_and_letter_by_letter(name, text, parts):
    assert parse(name, text) == parse(name, *text) == parts


@given(case=st.sampled_from(CASES), data=st.data())
def test_any_split_of_a_damaged_reply_gives_the_parts_of_the_whole(case, data):
    name, text, _ = case
    for _ in range(data.draw(st.integers(0, 3))):
        start = data.draw(st.integers(0, len(text)))
        inserted = "".join(data.draw(st.lists(st.sampled_from(FRAGMENTS), max_size=6)))
        text = text[:start] + inserted + text[start + data.draw(st.sampled_from([0, 1, 7, 1000])) :]
    cuts, whole = sorted(data.draw(st.lists(st.integers(0, len(text))))), parse(name, text)
    assert parse(name, *text) == parse(name, *(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))) == whole
    assert all(before is CallStart for before, kind in pairwise([None, *map(type, whole)]) if kind is Arguments)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc-_.$雪", min_size=1), inner),
    max_leaves=8,
)


@given(arguments=st.dictionaries(st.text("ab", min_size=1), VALUES))
def test_gemmas_arguments_come_back_from_a_template_as_they_went_in(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    text = renderer(GEMMA)([{"role": "assistant", "content": "", "tool_calls": [call]}], None, {})
    _, found = parse("gemma4", text[text.index("<|tool_call>") :])
    assert json.loads(found.text) == arguments


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", gemma("{n:125,s:'a}',t:[{u:true}]}").removesuffix("<tool_call|>")),
        ("openai", '<|channel|>commentary to=functions.f<|message|>{"n": 125, "s": "a}"}'),
    ],
)
def test_a_call_that_is_cut_off_never_has_whole_arguments(name, text):
    for end in range(len(text) + 1):
        arguments = "".join(part.text for part in parse(name, text[:end]) if isinstance(part, Arguments))
        assert is_whole(arguments) == (end == len(text))


def test_a_header_that_is_cut_off_is_no_content():
    pieces = ["<|start|>", "assistant", " to", "=", "functions.f", "<|channel|>", "comment", "ary", " json"]
    for end in range(len(pieces) + 1):
        assert parse("openai", f"{THOUGHT}A<|end|>", *pieces[:end]) == [Reasoning("A")]


def test_harmony_goes_on_in_the_message_that_the_prompt_has_begun():
    opening = "<|start|>assistant"
    assert parse("openai", f" so{NEXT}{FINAL}B", prompt=opening + THOUGHT) == [Reasoning(" so"), Content("B")]
    assert parse("openai", " so", prompt=opening + FINAL) == [Content(" so")]


def test_without_tools_a_harmony_call_is_content():
    assert parse("openai", "<|channel|>commentary to=functions.f<|message|>{}", tools=[]) == [Content("{}")]
