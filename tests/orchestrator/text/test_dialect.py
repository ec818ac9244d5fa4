import re

import pytest

from tests.support import scripted, templates
from tests.support.templates import renderer
from xpuray.text.conversation import Tool, ToolCall, Turn
from xpuray.text.dialect import find_dialect
from xpuray.text.formats import FORMATS
from xpuray.text.parts import Arguments, CallStart, merge
from xpuray.text.prompting import Prompter
from xpuray_worker.config import ConfigError

PLAIN = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
WITH_TOOLS = scripted.TEMPLATE
TOOLS = [Tool("lamp", "Switch the lamp", {"type": "object", "properties": {"on": {"type": "boolean"}}}), Tool("wait")]
TURNS = [
    Turn("user", "Lamp on."),
    Turn("assistant", "", "Hm.", (ToolCall("call_1", "lamp", '{"on": true}'), ToolCall("call_2", "wait", ""))),
    Turn("tool", "waited", tool_call_id="call_2"),
    Turn("tool", "done", tool_call_id="call_1"),
    Turn("user", "Thanks."),
]


def prompter(template, parser=None):
    return Prompter(renderer(template), find_dialect(renderer(template), parser, None))


def for_template(template, turns=TURNS, tools=TOOLS, parser=None):
    return prompter(template, parser).for_template(turns, tools)


def said(template, turns, tools=()):
    return [(message["role"], message["content"]) for message in for_template(template, turns, tools)[0]]


@pytest.mark.parametrize(
    ("template", "parsers"),
    [
        (None, ("hermes", "none")),
        (WITH_TOOLS, ("hermes", "qwen3")),
        (templates.FORGETFUL, ("qwen3_xml", "qwen3")),
        (templates.SINGLE_CALLS, ("llama3_json", "none")),
        (templates.ALTERNATING, ("mistral", "mistral")),
        (templates.LAST_SYSTEM_ONLY, ("hermes", "qwen3")),
        (templates.GEMMA, ("gemma4", "gemma4")),
        (templates.HARMONY, ("openai", "openai_gptoss")),
        (PLAIN.replace("<|im_end|>", "<|end|>"), ("hermes", "none")),
        (templates.SINGLE_CALLS + "{# [TOOL_CALLS] <function= <parameter= <think> #}", ("llama3_json", "none")),
    ],
    ids=range(10),
)
def test_parsers_are_detected_from_what_the_template_renders_unless_named(template, parsers):
    render = template and renderer(template)
    found, named = find_dialect(render, None, None), find_dialect(render, "mistral", "none")
    assert (found.tool_parser, found.reasoning_parser) == parsers
    assert (named.markers, named.thinking("<think>")) == ({"[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"}, None)


def test_harmony_is_named_by_either_flag_and_goes_with_no_other_parser():
    for named in (("openai", None), (None, "openai_gptoss")):
        dialect = find_dialect(None, *named)
        assert (dialect.tool_parser, dialect.reasoning_parser) == ("openai", "openai_gptoss")
    for named in (("hermes", None), (None, "none"), ("openai", "qwen3")):
        with pytest.raises(ConfigError, match="only together"):
            find_dialect(renderer(templates.HARMONY), *named)


@pytest.mark.parametrize(
    ("parser", "prompt", "is_open"),
    [
        ("gemma4", "<|turn>model\n", False),
        ("gemma4", "<|turn>model\n<|channel>thought\n<channel|>", False),
        ("gemma4", "<|turn>model\n<|channel>thought\nA<channel|><tool_response|><|channel>thought\n", True),
        ("gemma4", "<|turn>model\n<|tool_response><|channel>thought\n<tool_response|>", False),
        ("openai_gptoss", "<|channel|>analysis<|message|>A<|end|><|start|>assistant", False),
        ("openai_gptoss", "<|start|>assistant<|channel|>analysis<|message|>So", True),
        ("openai_gptoss", "<|start|>assistant<|channel|>final<|message|>So", None),
    ],
)
def test_a_prompt_with_channels_says_whether_reasoning_is_open(parser, prompt, is_open):
    thinking = find_dialect(None, None, parser).thinking(prompt)
    assert (thinking and thinking.is_open) is is_open


@pytest.mark.parametrize(("row", "sample"), [(row, sample) for row in FORMATS for sample in row.samples])
def test_each_rows_parser_reads_its_samples(row, sample):
    parser = find_dialect(None, row.parsers[0], None).parser([Tool("look")], None)
    assert merge(parser.feed(sample) + parser.finish()) == [CallStart("look"), Arguments('{"path": "here"}')]


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<|im_start|>assistant\n", False),
        ("<|im_start|>assistant\n<think>\n", True),
        ("<|im_start|>assistant\n<think>\nTo begin with", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", None),
        ("<|im_start|>assistant\n<think>Hm.</think>The answer", None),
        ("<|im_start|>user\nWhat is <think><|im_end|>\n<|im_start|>assistant\n", False),
        ("<|im_start|>assistant\n<think>Cut<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n", False),
        ("User: hello\nAssistant: <think>\n", True),
    ],
)
def test_the_end_of_the_prompt_says_whether_reasoning_is_open(prompt, is_open):
    thinking = find_dialect(None, None, "qwen3").thinking(prompt)
    assert (thinking and thinking.is_open) is is_open


@pytest.mark.parametrize(
    ("template", "parser", "words"),
    [
        (WITH_TOOLS, None, None),
        ("{% if tools %}You have tools.{% endif %}" + PLAIN, None, "does not render tools"),
        (templates.UNKNOWN_CALLS, None, "no known format"),
        (templates.UNKNOWN_CALLS, "hermes", None),
        ("{{ tools | tojson }}" + PLAIN, "hermes", "does not render tool calls"),
    ],
    ids=range(5),
)
def test_tools_that_the_template_cannot_carry_are_a_fallback(template, parser, words):
    assert [words in each for each in prompter(template, parser).fallbacks] == [True] * bool(words)
    assert (for_template(template, parser=parser)[1] is None) == bool(words)


@pytest.mark.parametrize(
    ("asked", "given"),
    [("none", "low"), ("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(asked, given):
    variables = {"reasoning_effort": asked}
    assert prompter(templates.THREE_EFFORTS).with_taken_effort(variables) == {"reasoning_effort": given}
    assert prompter(WITH_TOOLS).with_taken_effort(variables) == variables


def test_a_template_that_garbles_an_object_gets_arguments_as_text():
    escaping = (
        "{% set text = call.function.arguments %}"
        "{{ '\"arguments\": ' + (text if text is string else text | tojson | safe) }}"
    )
    template = WITH_TOOLS.replace('"arguments": {{ call.function.arguments | tojson }}', escaping)
    assert '"arguments": {"on": true}' in renderer(template)(*for_template(template), {})


def test_a_template_gets_arguments_as_objects_and_no_none():
    messages, tools = for_template(WITH_TOOLS)
    assert [call["function"]["arguments"] for call in messages[1]["tool_calls"]] == [{"on": True}, {}]
    assert messages[1]["reasoning_content"] == "Hm."
    assert messages[2] == {"role": "tool", "content": "waited", "tool_call_id": "call_2", "name": "wait"}
    assert tools[0]["function"] == {"name": "lamp", "description": "Switch the lamp", "parameters": TOOLS[0].parameters}
    assert "None" not in repr((messages, tools))
    assert for_template(WITH_TOOLS, TURNS[:1], []) == ([{"role": "user", "content": "Lamp on."}], None)


@pytest.mark.parametrize("text", ['{"on": tr', "[1]", '{"a":' * 200 + "1" + "}" * 200], ids=["cut", "list", "deep"])
def test_an_earlier_call_with_broken_arguments_does_not_end_the_conversation(text):
    messages, _ = for_template(WITH_TOOLS, [Turn("assistant", tool_calls=(ToolCall("1", "lamp", text),))])
    assert messages[0]["tool_calls"][0]["function"]["arguments"] == {"unparsed": text}


def test_a_huge_name_of_an_earlier_call_is_not_multiplied_by_its_results():
    call = Turn("assistant", tool_calls=(ToolCall("1", "n" * 100_000, "{}"),))
    assert len(repr(for_template(WITH_TOOLS, [call, *[Turn("tool", tool_call_id="1")] * 100]))) < 100_000


def test_mistrals_template_gets_ids_of_nine_alphanumerics_that_still_pair_calls_with_results():
    template = templates.ALTERNATING
    messages, _ = for_template(template)
    first, second = (call["id"] for call in messages[1]["tool_calls"])
    assert first != second
    assert [message["tool_call_id"] for message in messages[2:4]] == [second, first]
    fresh = find_dialect(renderer(template), None, None).calls.new_call_id()
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in (first, second, fresh))
    assert for_template(template, [Turn("tool", tool_call_id=fresh)])[0][0]["tool_call_id"] == fresh


def test_a_template_that_takes_one_call_a_turn_gets_each_call_with_its_result():
    messages, _ = for_template(templates.SINGLE_CALLS)
    said = [message["content"] or [call["id"] for call in message["tool_calls"]] for message in messages]
    assert said == ["Lamp on.", ["call_1"], "done", ["call_2"], "waited", "Thanks."]


def test_a_template_that_takes_one_system_turn_gets_one():
    turns = [Turn("system", "A"), Turn("developer", "B"), Turn("user", "C"), Turn("developer", "D")]
    assert said(templates.FORGETFUL, turns) == [("system", "A\n\nB"), ("user", "C"), ("user", "D")]
    assert said(PLAIN, turns) == [("system", "A"), ("system", "B"), ("user", "C"), ("system", "D")]
    assert said(templates.NO_SYSTEM, turns) == [("user", "A\n\nB\n\nC\n\nD")]


def test_only_a_template_that_knows_the_developers_role_gets_it():
    template = "{% if messages[0].role == 'developer' %}Obey.{% endif %}" + PLAIN
    assert said(template, [Turn("developer", "A"), Turn("user", "B")]) == [("developer", "A"), ("user", "B")]


@pytest.mark.parametrize(
    ("turn", "is_query"),
    [
        (Turn("system", "Hurry."), False),
        (Turn("user", "<system-reminder>A</system-reminder>\n<system-reminder>B</system-reminder>\n"), False),
        (Turn("user", "<system-reminder>A</system-reminder>Stop.<system-reminder>B</system-reminder>"), True),
        (Turn("user", "Stop."), True),
    ],
)
def test_a_reminder_joins_the_result_before_it_and_a_query_does_not(turn, is_query):
    expected = [("tool", "done"), ("user", turn.content)] if is_query else [("tool", f"done\n\n{turn.content}")]
    assert said(templates.FORGETFUL, [*TURNS[:4], turn], TOOLS)[3:] == expected


def test_an_instruction_between_calls_and_results_goes_behind_the_results():
    turns = [*TURNS[:2], Turn("system", "Hurry."), *TURNS[2:4]]
    assert said(templates.FORGETFUL, turns, TOOLS)[2:] == [("tool", "waited"), ("tool", "done\n\nHurry.")]


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "llama3_json", "mistral", "gemma4"])
def test_a_template_without_tools_gets_them_as_text_in_the_parsers_format(name):
    messages, tools = for_template(PLAIN, [Turn("system", "Be brief."), *TURNS], parser=name)
    assert (tools, [message["role"] for message in messages]) == (None, ["system", "user", "assistant", "user"])
    system, _, calls, results = (message["content"] for message in messages)
    assert re.match(r"Be brief\..*Switch the lamp.*boolean.*wait", system, re.DOTALL)
    assert re.search(r"waited.*done.*Thanks\.$", results, re.DOTALL)
    parser = find_dialect(None, name, None).parser(TOOLS, None)
    parts = merge(parser.feed(calls) + parser.finish())
    assert parts == [CallStart("lamp"), Arguments('{"on": true}'), CallStart("wait"), Arguments("{}")]
