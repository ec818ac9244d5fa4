"""Whatever llguidance lets through must parse into calls that jsonschema accepts."""

import json
import random

import jsonschema
import llguidance
import pytest
from tokenizers import Tokenizer

from tests.support.templates import ALTERNATING, renderer
from xpuray.errors import RequestError
from xpuray.requests.grammars import reply_grammar
from xpuray.text.conversation import Tool
from xpuray.text.dialect import find_dialect
from xpuray.text.parts import Arguments, CallStart, Content, merge
from xpuray.text.tools.lark import json_rule

DIALECTS = {
    "hermes": find_dialect(None, "hermes", None),
    "xml": find_dialect(None, "qwen3_xml", None),
    "llama": find_dialect(None, "llama3_json", None),
    "mistral-list": find_dialect(None, "mistral", None),
    "mistral-named": find_dialect(renderer(ALTERNATING), None, "none"),
    "gemma": find_dialect(None, "gemma4", None),
}
HARMONY = find_dialect(None, "openai", None)
MARKERS = sorted({marker for dialect in (*DIALECTS.values(), HARMONY) for marker in dialect.markers})
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
EDIT = {
    "type": "object",
    "$defs": {"point": POINT, "mode": {"enum": ["5", "null", "a b"]}},
    "properties": {
        "text": {"type": "string"},
        "short": {"type": "string", "minLength": 2, "maxLength": 4},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "mode": {"$ref": "#/$defs/mode"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"], "minimum": 10},
        "count": {"type": "integer", "minimum": 1, "maximum": 30},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
    },
    "required": ["text", "count"],
    "additionalProperties": False,
}
SCHEMAS = {"edit": EDIT, "edit all": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}, "stop": None}
SCHEMAS |= {"any": {"type": "object"}, "counts": {"additionalProperties": {"type": "integer"}}}
TOOLS = [Tool(name, parameters=schema) for name, schema in SCHEMAS.items()]
CALLS = [("edit", {"text": 'if a < b:\n    "雪"\n', "mode": "5", "count": 3, "points": [{"x": -1}]}), ("stop", {})]


class Vocabulary:
    """Bytes, and pieces of markup for a walk to stumble on. A marker is a special token, or else ordinary text."""

    def __init__(self, markers_are_special):
        markup = ["\n</parameter>\n", "\n</parameter>\n", "</parameter>", "\n<parameter=", '"}', '",', "null", *MARKERS]
        self.tokens = [*(bytes([byte]) for byte in range(256)), *map(str.encode, markup), b"<end>"]
        self.eos_token_id, self.bos_token_id = len(self.tokens) - 1, None
        self.special = {each: self.tokens.index(each.encode()) for each in MARKERS if markers_are_special}
        self.special_token_ids = [self.eos_token_id, *self.special.values()]
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


def start(tokenizer, grammar):
    matcher = llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def walk(vocabulary, matcher, chance):
    weights = [
        30 if len(token) > 1 or token in b'"}],' else 1 if token[0] < 128 else 0.05 for token in vocabulary.tokens
    ]
    written = b""
    for _ in range(5000):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()[: len(weights)]) if bias]
        (token,) = chance.choices(allowed, [weights[token] for token in allowed])
        assert matcher.consume_token(token), matcher.get_error()
        if token == vocabulary.eos_token_id:
            return written.decode()
        written += vocabulary.tokens[token]
    raise AssertionError(f"The walk found no end: {written}")


@pytest.mark.parametrize("dialect", [*DIALECTS.values(), HARMONY], ids=[*DIALECTS, "harmony"])
@pytest.mark.parametrize("markers_are_special", [True, False])
@pytest.mark.parametrize(("parallel", "after_text"), [(False, False), (True, False), (True, True)])
def test_any_path_through_the_masks_gives_valid_calls(dialect, markers_are_special, parallel, after_text):
    vocabulary, chance = Vocabulary(markers_are_special), random.Random(0)
    grammar = dialect.calls_grammar(TOOLS, parallel=parallel, special=vocabulary.special.get, after_text=after_text)
    matcher, counts = start(vocabulary.compiled, grammar), set()
    for _ in range(12):
        text = walk(vocabulary, matcher.deep_copy(), chance)
        parser = dialect.parser(TOOLS, None, forced=True)
        parts = merge(parser.feed(text) + parser.finish())
        if after_text and parts and isinstance(parts[0], Content):
            parts.pop(0)
        assert [type(part) for part in parts] == [CallStart, Arguments] * (len(parts) // 2), text
        for name, arguments in zip(parts[::2], parts[1::2], strict=True):
            jsonschema.Draft202012Validator(SCHEMAS[name.name] or {"const": {}}).validate(json.loads(arguments.text))
        counts.add(len(parts) // 2)
    assert min(counts) >= (0 if after_text else 1)
    assert max(counts) >= 1 if parallel else counts == {1}


@pytest.fixture(scope="module", params=["special", "added", "spelt"])
def real(request, small_model):
    """Qwen's markers are added tokens, and Mistral's and Llama's are special ones."""
    tokenizer = Tokenizer.from_file(f"{small_model}/tokenizer.json")
    if request.param != "spelt":
        (tokenizer.add_special_tokens if request.param == "special" else tokenizer.add_tokens)(MARKERS)
    return tokenizer, llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("<|im_end|>"))


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_calls_as_the_model_writes_and_tokenizes_them_are_allowed(real, dialect):
    tokenizer, compiled = real

    def allows(text, parallel=True, after_text=False):
        grammar = dialect.calls_grammar(TOOLS, parallel=parallel, special=tokenizer.token_to_id, after_text=after_text)
        matcher, ids = start(compiled, grammar), tokenizer.encode(text).ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    written, invalid = dialect.calls.write(CALLS), dialect.calls.write([("edit", {"text": "", "count": 31})])
    preface = "Let me see.\n" + ("<|python_tag|>" if dialect.tool_parser == "llama3_json" else "")
    assert allows(written)
    assert allows(written, after_text=True)
    assert allows(preface + written, after_text=True)
    assert allows("No call.", after_text=True)
    assert not allows(written, parallel=False)
    assert allows(written.replace('"x": -1', '"x":\n  -1'))
    assert not allows(written.replace("-1", "\n " * 100 + "-1"))
    assert allows(dialect.calls.write([("any", {"a": "b", "c": [1]}), ("counts", {"a": 1})]))
    assert not allows(dialect.calls.write([("counts", {"a": "b"})]))
    assert not allows(invalid)
    assert not allows(preface + invalid, after_text=True)
    assert not allows("No call.")


def test_harmony_allows_each_header_that_the_model_writes(real):
    tokenizer, compiled = real
    thinking = HARMONY.thinking("<|start|>assistant")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    preamble, final = thought.replace("analysis", "commentary"), "<|channel|>final<|message|>"

    def allows(text, after_text=False, **more):
        calls = HARMONY.calls_grammar(TOOLS, parallel=True, special=tokenizer.token_to_id, after_text=after_text)
        matcher = llguidance.LLMatcher(
            compiled, reply_grammar({"tools": calls, **more}, thinking, tokenizer.token_to_id)
        )
        ids = tokenizer.encode(text).ids
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    for header in (
        "<|channel|>commentary to=functions.%s <|constrain|>json",
        "<|channel|>commentary to=functions.%s json",
        "<|channel|>commentary to=functions.%s",
        " to=functions.%s<|channel|>commentary json",
    ):
        call = header % "edit" + '<|message|>{"text": "", "count": 3}'
        assert allows(call) and allows(thought + call) and allows(header % "edit all" + '<|message|>{"on": true}')
        assert allows(thought + preamble + call, after_text=True)
        assert allows(thought + call, answer='start: "yes"')
        assert not allows(thought + call.replace("3", "31"), after_text=True)
    assert allows(f"{thought}{final}No call.", after_text=True) and not allows(f"{thought}{final}No call.")
    assert allows(f"{thought}{final}yes", answer='start: "yes"') and allows(f"{final}yes", answer='start: "yes"')
    assert not allows(f"{thought}{final}no", answer='start: "yes"') and not allows("yes", answer='start: "yes"')


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TREE, "{kids:[{kids:[{}]},{}]}", "{kids:[{kids:[1]}]}"),
        ({"properties": {f"p{index:03}": {} for index in range(300)}}, "{p007:1,p299:2}", "{p299:1,p007:2}"),
        ({"type": "object"}, "{a b:[1.5,null,{c:'d'}],e:''}", "{a:b}"),
        ({"properties": {"b": {}, "a": {}, "C": {}}, "required": ["b"]}, "{a:1,b:2,C:3}", "{a:1,C:3}"),
        ({"properties": {"a": {"anyOf": [POINT, {"enum": ["", "x"]}]}}}, "{a:''}", "{a:'y'}"),
        ({"properties": {"a": {"type": "array", "minItems": 2, "maxItems": 3}}}, "{a:[1,'']}", "{a:[1]}"),
        ({"properties": {"a": {"type": "string", "format": "date"}}}, '{a:"2025-01-31"}', "{a:'soon'}"),
        ({"properties": {"a:b": {"const": 1}}}, '{"a:b":1}', '{"a:b":2}'),
        ({"anyOf": [POINT, {"required": ["y"]}]}, '{"x": 1}', "{}"),
    ],
)
def test_gemmas_arguments_follow_the_schema_in_its_own_notation_or_else_in_json(real, schema, good, bad):
    tokenizer, compiled = real
    dialect, tools = DIALECTS["gemma"], [Tool("f", parameters=schema)]
    grammar = dialect.calls_grammar(tools, parallel=False, special=tokenizer.token_to_id)
    texts = [f"<|tool_call>call:f{each}<tool_call|>".replace("'", '<|"|>') for each in (good, bad)]
    for text, is_allowed in zip(texts, (True, False), strict=True):
        ids = tokenizer.encode(text).ids
        assert (start(compiled, grammar).try_consume_tokens(ids) == len(ids)) is is_allowed, text
    parser = dialect.parser(tools, None, forced=True)
    jsonschema.validate(json.loads(merge(parser.feed(texts[0]) + parser.finish())[1].text), schema)


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_calls_and_an_answer_in_json_are_alternatives_that_do_not_bar_each_other(dialect):
    compiled = Vocabulary(False).compiled
    person = {"properties": {"name": {"type": "string"}}, "additionalProperties": False}
    calls = dialect.calls_grammar(TOOLS, parallel=True, special={}.get)
    grammar = reply_grammar({"calls": calls, "answer": f"start: {json_rule(person)}"}, None, {}.get)
    for text in (dialect.calls.write(CALLS), '{"name": "Ada"}'):
        matcher = llguidance.LLMatcher(compiled, grammar)
        assert matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("dialect", "tool", "cause"),
    [
        ("hermes", Tool("f", parameters={"type": "array"}), 'not of type "object"'),
        ("xml", Tool("f", parameters={"anyOf": [POINT, EDIT]}), "anyOf on top"),
        ("xml", Tool("f", parameters={"properties": ["a"]}), "not an object of schemas"),
        ("xml", Tool("f", parameters={"required": "a"}), "not a list of names"),
        ("xml", Tool("f", parameters={"properties": {"a>": {}}}), "its parameter 'a>'"),
        ("xml", Tool("f", parameters={"properties": {"a": {"type": "string", "maxLength": "9"}}}), "two counts"),
        ("xml", Tool("f", parameters={"properties": {"a": {"const": "</parameter>"}}}), "no value"),
    ],
)
def test_a_tool_that_the_format_cannot_enforce_is_refused(dialect, tool, cause):
    with pytest.raises(RequestError, match=cause):
        DIALECTS[dialect].calls_grammar([tool], parallel=False, special={}.get)


def test_definitions_that_every_xml_parameter_repeats_cannot_swell_the_grammar_without_bound():
    properties = {f"p{index}": {"$ref": "#/$defs/point"} for index in range(2000)}
    tool = Tool("f", parameters={"$defs": {"point": POINT}, "properties": properties})
    with pytest.raises(RequestError, match="too large"):
        DIALECTS["xml"].calls_grammar([tool], parallel=False, special={}.get)
