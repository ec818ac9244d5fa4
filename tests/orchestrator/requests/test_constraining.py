"""What the input processor makes of a request's constraints, with no engine."""

import socket

import pytest

from tests.support.byte_tokenizer import END, make_tokenizer
from xpuray import SamplingParams, StructuredOutputsParams
from xpuray.errors import RequestError
from xpuray.requests import grammar_check
from xpuray.requests.constraining import Constrainer, ReplyForm
from xpuray.requests.grammars import MAX_CALLS_BYTES
from xpuray.requests.sampling_params import check_params
from xpuray.text.parts import Thinking
from xpuray.text.tokenizer import Tokenizer
from xpuray.text.tools.lark import MAX_SCHEMA_BYTES

SIZE = 300
YES = StructuredOutputsParams(choice=["yes"])
CALLS = 'start: <tool> "f"'


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import PreTrainedTokenizerFast

    backend = make_tokenizer(markers=("<tool>", "<think>", "</think>"))
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END))


@pytest.fixture(scope="module")
def constrain(tokenizer):
    constrainer = Constrainer(tokenizer)

    def constrain(form=None, **params):
        return constrainer.constraint(check_params(SamplingParams(**params)), form or ReplyForm(), SIZE)

    return constrain


def chain(length):
    return {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)} | {length: {}}}


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json": {"properties": {"a": {"type": "wholenumber"}}}}, "Invalid type: wholenumber"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "minimum .3. is greater"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "used: oneOf .* Use anyOf"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "JSON object"),
        ({"json": False}, "no JSON satisfies"),
        ({"json": {"const": "\ud800"}}, "lone surrogate"),
        ({"json": {"description": "x" * MAX_SCHEMA_BYTES}}, "at most 262,144"),
        ({"json": chain(6000)}, "too deep"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choice": []}, "one or more"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"grammar": 'a ::= "a"\n' * 501}, "at most 500 rules"),
        ({"grammar": "start: <|unknown|>"}, "unknown"),
        ({"grammar": "start: <[999999]>"}, "999999"),
        ({"grammar": "start: start"}, "cannot be used"),
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice"),
    ],
)
def test_a_form_that_cannot_be_enforced_is_refused_with_its_fault(constrain, form, message):
    with pytest.raises(RequestError, match=message) as refusal:
        constrain(structured_outputs=StructuredOutputsParams(**form))
    assert (refusal.value.status, refusal.value.param) == (400, "structured_outputs")
    assert len(str(refusal.value)) < 1000


@pytest.mark.slow
def test_a_schema_that_compiles_for_too_long_is_refused(constrain, monkeypatch):
    monkeypatch.setattr(grammar_check, "CPU_S", 1)
    schema = {"type": "object", "properties": {str(n): {} for n in range(20_000)}}
    with pytest.raises(RequestError, match="Simplify"):
        constrain(structured_outputs=StructuredOutputsParams(json=schema))


def test_nothing_that_a_schema_names_is_read(constrain, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for address in (f"http://127.0.0.1:{listener.getsockname()[1]}/a", (tmp_path / "schema.json").as_uri()):
            with pytest.raises(RequestError, match="cannot be used"):
                constrain(structured_outputs=StructuredOutputsParams(json={"$ref": address}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_grammar_that_ends_its_child_does_not_harm_the_next_in_line(tokenizer, monkeypatch):
    monkeypatch.setattr(grammar_check, "AT_ONCE", 1)
    constrainer = Constrainer(tokenizer)
    with grammar_check.deferred_checks() as checks:
        for schema in ({"const": 1}, chain(5000), {"const": 2}):
            params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
            constrainer.constraint(params, ReplyForm(), SIZE)
    assert [check.result()[:14] for check in checks] == ["", "it is too deep", ""]


def test_one_callers_grammar_is_new_to_another(tokenizer):
    constrainer, counts = Constrainer(tokenizer), []
    for caller in (b"one", b"one", b"another"):
        with grammar_check.checks_for(caller), grammar_check.deferred_checks() as checks:
            constrainer.constraint(SamplingParams(structured_outputs=YES), ReplyForm(), SIZE)
        counts.append(len([check.result() for check in checks]))
    assert counts == [1, 0, 1]


def test_a_grammar_is_tried_once(constrain, monkeypatch):
    first = constrain(structured_outputs=YES)
    monkeypatch.setattr(grammar_check.subprocess, "Popen", None)
    assert constrain(structured_outputs=YES) == first


@pytest.mark.parametrize(
    ("are_optional", "answer", "accepted"),
    [(False, None, ["<tool>f"]), (False, YES, ["<tool>f"]), (True, YES, ["<tool>f", "yes"])],
)
def test_calls_replace_the_answer_or_are_its_alternative(constrain, tokenizer, are_optional, answer, accepted):
    from llguidance import LLMatcher, LLTokenizer

    form = ReplyForm(Thinking("<think>", "</think>", is_open=True), CALLS, are_optional)
    grammar, vocabulary = constrain(form, structured_outputs=answer).grammar, LLTokenizer(tokenizer.backend.to_str())

    def accepts(text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        matcher.consume_tokens(tokenizer.encode(f"Hm.</think>\n\n{text}", add_special_tokens=False))
        return matcher.is_accepting()

    assert list(filter(accepts, ["<tool>f", "yes", "no"])) == accepted


def test_what_constrains_nothing_costs_no_mask(constrain):
    assert constrain(ReplyForm(calls=CALLS, calls_are_optional=True), bad_words=[], thinking_token_budget=5) is None


@pytest.mark.parametrize("calls", ['start: %json {"type": "x"}', "#" * (MAX_CALLS_BYTES + 1)], ids=["wrong", "huge"])
def test_a_fault_in_a_tool_is_laid_to_the_tools(constrain, calls):
    with pytest.raises(RequestError) as refusal:
        constrain(ReplyForm(calls=calls, calls_are_optional=True), structured_outputs=YES)
    assert refusal.value.param == "tools"


@pytest.mark.parametrize(
    "params",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": [SIZE]},
        {"bad_words": "word"},
        {"bad_words": [" "]},
        {"bad_words": ["a"] * 257},
        {"thinking_token_budget": -2},
        {"ignore_eos": True, "structured_outputs": YES},
        {"structured_outputs": {"regex": "a"}},
    ],
)
def test_a_bad_value_is_refused_by_name(constrain, params):
    with pytest.raises(RequestError) as refusal:
        constrain(**params)
    assert refusal.value.param == next(iter(params))


def test_a_grammar_needs_a_tokenizer():
    with pytest.raises(RequestError, match="skip_tokenizer_init"):
        Constrainer(None).constraint(SamplingParams(structured_outputs=YES), ReplyForm(), SIZE)
