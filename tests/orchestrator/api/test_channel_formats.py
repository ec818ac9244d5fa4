"""Gemma 4 and gpt-oss through the server. XPURAY_TEST_TEMPLATES may name a folder of more of their templates."""

import json

import httpx
import pytest
import tokenizers
from msgspec.structs import replace

from tests.orchestrator.api.test_agent_loops import GIVEN
from tests.orchestrator.api.test_parsed_replies import PATH, READ, GuidedService, serve_guided
from tests.support.channel_templates import (
    EARLY_GEMMA,
    GEMMA,
    GEMMA_TOKENS,
    HARMONY,
    HARMONY_TOKENS,
    with_special_tokens,
)
from tests.support.local_server import serve
from xpuray.config.settings import Settings
from xpuray_worker.running.structured_output.guide import Guide

TEMPLATES = {"gemma": GEMMA, "early-gemma": EARLY_GEMMA, "harmony": HARMONY}
TEMPLATES |= {name: text for name, text in GIVEN.items() if "<|tool_call>" in text or "<|channel|>" in text}
NEXT = "<|end|><|start|>assistant"
ASK = {"role": "user", "content": "Go."}
PLACE = {"type": "object", "properties": {"row": {"type": "integer", "description": "about-row", "minimum": 7001}}}
SCHEMA = {
    "type": "object",
    "$defs": {"place": PLACE, "tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 7002}},
    "properties": {
        "path": {"type": "string"},
        "at": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}], "default": None},
        "items": {"type": "array", "items": {"anyOf": [{"const": "choice-a"}, {"$ref": "#/$defs/tree"}]}},
        "level": {"enum": [7003, 7004], "default": 7003},
        "type": {"type": ["string", "null"], "enum": ["choice-b", None], "default": None},
        "anything": True,
    },
    "required": ["path"],
}
IN_SCHEMA = ["about-row", "7001", "7002", "7003", "7004", "choice-a", "choice-b", "anything"]
TOOLS = [{"type": "function", "function": each} for each in ({"name": "read", "parameters": SCHEMA}, {"name": "wait"})]


class Gemma:
    ends = ("<turn|>", "<|tool_response>")
    most_calls = 2

    @classmethod
    def value(cls, x):
        if isinstance(x, dict):
            return "{" + ",".join(f"{key}:{cls.value(x[key])}" for key in sorted(x)) + "}"
        if isinstance(x, list):
            return f"[{','.join(map(cls.value, x))}]"
        return f'<|"|>{x}<|"|>' if isinstance(x, str) else json.dumps(x)

    @classmethod
    def reply(cls, thought, text, *calls):
        written = "".join(f"<|tool_call>call:read{cls.value(each)}<tool_call|>" for each in calls)
        return f"<|channel>thought\n{thought}\n<channel|>{text}{written}"


class Harmony:
    ends = ("<|call|>", "<|return|>")
    most_calls = 1

    @staticmethod
    def reply(thought, text, *calls):
        messages = [f"analysis<|message|>{thought}"]
        messages += [f"{'commentary' if calls else 'final'}<|message|>{text}"] * bool(text)
        messages += [f"commentary to=functions.read <|constrain|>json<|message|>{json.dumps(each)}" for each in calls]
        return NEXT.join(f"<|channel|>{each}" for each in messages)


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    return with_special_tokens(small_model, tmp_path_factory.mktemp("channels"), GEMMA_TOKENS + HARMONY_TOKENS)


class Served:
    def __init__(self, folder, template, service, http):
        self.family = Harmony if "<|channel|>" in template else Gemma
        self.template, self.service, self.http = template, service, http
        self.tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")

    def ask(self, reply, messages=(ASK,), **fields):
        self.service.reply = reply
        answer = self.http.post("/v1/chat/completions", json={"model": "small", "messages": messages, **fields})
        assert answer.status_code == 200, answer.text
        return answer.json()

    def allows(self, reply):
        """Whether the engine would let the last request have this reply, and end there."""
        guide, last = Guide(self.service.opened[0][1], self.service._vocabulary), []
        for token in self.tokenizer.encode(reply + self.family.ends[0]).ids:
            if not guide.follow(last)[token >> 3] >> (token & 7) & 1:
                return False
            last = [token]
        return True


@pytest.fixture(scope="module", params=TEMPLATES)
def served(request, folder):
    service, template = GuidedService(folder), TEMPLATES[request.param]
    service.capacity = replace(service.capacity, max_model_len=32_768)
    settings = Settings(model=folder, served_model_name=("small",), device="cpu", chat_template=template)
    with serve(settings, service) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        yield Served(folder, template, service, http)


@pytest.mark.parametrize(("template", "family"), [(GEMMA, Gemma), (HARMONY, Harmony)], ids=["gemma", "harmony"])
def test_every_protocol_gives_what_the_model_meant(folder, template, family):
    with serve_guided(folder, {"chat_template": template}) as check:
        check(family.reply("a", "b"), ("a", "b", []))
        check(family.reply("a", "b", {"path": PATH}), ("a", "b", READ))


def test_ten_turns_of_the_models_own_replies_come_back_with_nothing_lost(served):
    messages, expected, thoughts, history = [ASK], list(IN_SCHEMA), [], ""
    for step in range(11):
        odd = {
            "path": f'file-{step}. "雪"\n\\{{a:[1]}}',
            "at": {"row": 8000 + step},
            "items": [[], [[]]],
            "anything": 1.5,
        }
        calls = [odd, {"path": f"other-{step}."}][: served.family.most_calls if step % 3 else 1]
        thought, said = f"thought-{step}.", f"said-{step}." * (step % 2)
        reply = served.family.reply(thought, said, *calls)
        choice = served.ask(reply, messages, tools=TOOLS, reasoning_effort="high")["choices"][0]
        message, prompt = choice["message"], served.service.prompt
        assert (choice["finish_reason"], message["reasoning"], message["content"] or "") == (
            "tool_calls",
            thought,
            said,
        )
        assert [json.loads(call["function"]["arguments"]) for call in message["tool_calls"]] == calls
        assert [text for text in expected + thoughts if text not in prompt] == [], step
        assert prompt.startswith(history) and not prompt.rstrip().endswith(("<turn|>", "<turn|>\n<|channel>thought"))
        assert list(served.service.opened[0][0]) == served.tokenizer.encode(prompt).ids  # the cached ids are the fresh
        history = prompt[: prompt.index(f"in-{step - 1}.")] if step else ""
        markup = f"in-{step}. {served.family.reply('quoted', 'quoted')}"
        messages += [
            message,
            *({"role": "tool", "tool_call_id": each["id"], "content": markup} for each in message["tool_calls"]),
        ]
        expected += [f"file-{step}.", str(8000 + step), calls[-1]["path"][:8], said, f"in-{step}."]
        thoughts += [thought] * ("reasoning" in served.template)
    served.ask("", [*messages, {"role": "assistant", "content": "Done."}, ASK], tools=TOOLS)
    assert [text for text in expected if text not in served.service.prompt] == []


@pytest.mark.parametrize("later", [[], [{"role": "assistant", "content": "Done."}, ASK]], ids=["open", "ended"])
@pytest.mark.parametrize("thought", ["Hm.", None])
def test_text_beside_a_call_adds_only_itself_and_stands_where_the_model_wrote_it(served, thought, later):
    if served.family is Gemma and "tool_call_id" not in served.template:
        pytest.skip("the first templates keep the text, behind the call")

    def prompt(text):
        call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        turn = {"role": "assistant", "reasoning": thought, "content": text, "tool_calls": [call]}
        served.ask("", [ASK, turn, {"role": "tool", "tool_call_id": "1", "content": "C"}, *later], tools=TOOLS)
        return served.service.prompt

    text = 'I will look at "雪".'
    start, written = "<|tool_call>call:read", text
    if served.family is Harmony:
        start, written = (
            "<|start|>assistant to=functions.read",
            f"<|start|>assistant<|channel|>commentary<|message|>{text}<|end|>",
        )
    assert start in (silent := prompt("")) and prompt(text) == silent.replace(start, written + start)


def test_a_reply_without_tools_has_no_markers_and_ends_at_the_formats_tokens(served):
    answer = served.ask(served.family.reply("a b c", "d"))
    choice = answer["choices"][0]
    assert (choice["message"]["reasoning"], choice["message"]["content"], choice["finish_reason"]) == (
        "a b c",
        "d",
        "stop",
    )
    assert (
        3 < answer["usage"]["completion_tokens_details"]["reasoning_tokens"] < answer["usage"]["completion_tokens"] - 1
    )
    assert set(map(served.tokenizer.token_to_id, served.family.ends)) <= set(served.service.opened[0][1].stop_token_ids)


def test_an_answer_that_quotes_a_header_does_not_end_the_conversation(served):
    served.ask("", [ASK, {"role": "assistant", "content": "Write <|channel|>final<|message|> first."}, ASK])
    assert "final<|message|> first." in served.service.prompt


def test_a_developers_late_turn_is_kept_under_a_role_that_the_model_knows(served):
    served.ask("", [ASK, {"role": "developer", "content": "Hurry."}])
    assert "Hurry." in served.service.prompt and "<|turn>developer" not in served.service.prompt


def test_a_name_that_the_format_cannot_write_is_refused(served):
    tools = [{"type": "function", "function": {"name": "a{b"}}]
    body = {"model": "small", "messages": [ASK], "tools": tools, "tool_choice": "required"}
    answer = served.http.post("/v1/chat/completions", json=body)
    assert answer.status_code == 400 and "no quote, backslash, bracket" in answer.text


def test_grammars_hold_what_follows_the_reasoning(served):
    reply, good, bad = served.family.reply, {"at": {"row": 7001}, "path": "a"}, {"at": {"row": 1}, "path": "a"}
    schema = {**SCHEMA, "properties": {key: SCHEMA["properties"][key] for key in good}}
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}, TOOLS[1]]
    strict = [{"type": "function", "function": {"name": "read", "parameters": schema, "strict": True}}, TOOLS[1]]
    place = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    call, answer, prose = reply("Hm.", "", good), reply("Hm.", '{"row": 7001}'), reply("Hm.", "No.")
    for fields, allowed, refused in (
        ({"tools": tools, "tool_choice": "required"}, [call], [prose]),
        ({"tools": tools, "tool_choice": {"type": "function", "function": {"name": "wait"}}}, [], [call, prose]),
        ({"tools": strict}, [call, reply("Hm.", "So.", good), prose], []),
        ({"response_format": place}, [answer], [call, prose]),
        ({"response_format": place, "tools": tools}, [call, answer], [prose]),
    ):
        served.ask("", max_tokens=1, reasoning_effort="low", **fields)
        assert all(map(served.allows, allowed)), fields
        assert not any(map(served.allows, [*refused, reply("Hm.", "", bad)])), fields


@pytest.mark.parametrize("fields", [{}, {"structured_outputs": {"regex": "[a-z ]+"}}])
def test_a_spent_budget_moves_the_model_on_to_its_answer(served, fields):
    opening = served.family.reply("|.", "").partition("|.")[0]
    budget = 2 + opening.endswith("\n")
    answer = served.ask(f"{opening}one two three", thinking_token_budget=budget, reasoning_effort="low", **fields)
    message = answer["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("one two", " three")


@pytest.mark.parametrize(
    ("fields", "effort", "thinks"),
    [
        ({}, "medium", False),
        ({"reasoning_effort": "minimal"}, "low", True),
        ({"reasoning_effort": "max"}, "high", True),
        ({"reasoning_effort": "none"}, "low", False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "low", False),
    ],
)
def test_an_effort_becomes_one_that_the_model_knows_or_its_switch(served, fields, effort, thinks):
    served.ask("", **fields)
    prompt, constraint = served.service.prompt, served.service.opened[0][1].constraint
    assert f"Reasoning: {effort}\n" in prompt if served.family is Harmony else ("<|think|>" in prompt) is thinks
    assert (constraint and constraint.budget.max_tokens) == (0 if fields and not thinks else None)
