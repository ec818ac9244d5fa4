import anthropic
import pytest

from tests.support.anthropic_client import (
    CALL,
    HELLO,
    LAMP,
    SCHEMA,
    accumulated,
    both_ways,
    connect,
    user,
    whole,
)


@pytest.fixture(scope="module")
def scripted(scripted_url):
    with connect(scripted_url) as client:
        yield client


@both_ways
def test_an_answer_sent_back_gives_the_prompt_of_the_same_chat(scripted, scripted_client, script, ask):
    script.reply = f"<think>It is dark.</think>At once.{CALL % 'on'}"
    first = ask(scripted, tools=[LAMP], thinking={"type": "adaptive", "display": "omitted"})
    thinking, _, call = first.content
    assert thinking.thinking == ""
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "lit"}]}
    history = [*HELLO, {"role": "assistant", "content": first.content}, *user(result, {"type": "text", "text": "Ta"})]
    second = ask(scripted, tools=[LAMP], system="Be brief.", messages=history)
    prompt = script.prompt
    counted = scripted.messages.count_tokens(model="small", tools=[LAMP], system="Be brief.", messages=history)
    assert counted.input_tokens == second.usage.input_tokens

    made = {"id": call.id, "type": "function", "function": {"name": "set_lamp", "arguments": '{"state": "on"}'}}
    function = {"name": "set_lamp", "description": "Switch the lamp", "parameters": SCHEMA}
    scripted_client.chat.completions.create(
        model="small",
        tools=[{"type": "function", "function": function}],
        messages=[
            {"role": "system", "content": "Be brief."},
            *HELLO,
            {"role": "assistant", "content": "At once.", "reasoning": "It is dark.", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": call.id, "content": "lit"},
            {"role": "user", "content": "Ta"},
        ],
    )
    assert prompt == script.prompt
    assert "It is dark." in prompt


def test_a_coding_agents_request_is_served_and_keeps_its_prefix(scripted, script):
    script.reply = "Done."
    prompts = []
    for stamp in ("1a", "2b"):
        message = scripted.beta.messages.create(
            model="small",
            max_tokens=32_000,
            betas=["context-management-2025-06-27"],
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"},
                {"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}},
            ],
            messages=[*HELLO, {"role": "system", "content": "Mind the tests."}],
            tools=[LAMP | {"cache_control": {"type": "ephemeral"}, "input_examples": [{"state": "off"}]}],
            metadata={"user_id": "someone"},
            thinking={"type": "enabled", "budget_tokens": 31_999},
            output_config={"effort": "max"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )
        assert (message.content[0].text, message.stop_reason) == ("Done.", "end_turn")
        prompts.append(script.prompt)
    assert prompts[0] == prompts[1]
    turns = ("system\nYou write code.", "user\nName a bird.", "system\nMind the tests.")
    assert "<|im_end|>\n<|im_start|>".join(turns) in script.prompt
    assert "Example:" in script.prompt


def test_failed_results_documents_and_foreign_thinking_reach_the_prompt_as_text(scripted, script):
    blocks = [
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "thinking", "thinking": "", "signature": "sealed"},
        {"type": "tool_use", "id": "a", "name": "set_lamp", "input": {"state": "雪"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no bulb", "is_error": True}
    source = {"type": "text", "media_type": "text/plain", "data": "Turn it."}
    document = {"type": "document", "title": "Manual", "source": source}
    whole(scripted, tools=[LAMP], messages=[*HELLO, {"role": "assistant", "content": blocks}, *user(result, document)])
    assert all(text in script.prompt for text in ("雪", "Error: no bulb", "Manual\nTurn it."))
    assert "sealed" not in script.prompt


def test_a_conversation_loads_adds_and_removes_tools(scripted, script):
    def shown(*messages):
        whole(scripted, tools=[LAMP, LAMP | {"name": "set_fan", "defer_loading": True}], messages=[*HELLO, *messages])
        return [name for name in ("set_lamp", "set_fan", "set_tap") if f'"{name}"' in script.prompt]

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    search = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]}
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "set_fan"}]}
    assert shown() == ["set_lamp"]
    assert shown(search, *user(found)) == ["set_lamp", "set_fan"]
    assert shown(
        change("tool_addition", type="tool_reference", name="set_fan"),
        change("tool_addition", type="tool_definition", definition=LAMP | {"name": "set_tap"}),
        change("tool_removal", type="tool_reference", name="set_lamp"),
    ) == ["set_fan", "set_tap"]


def test_a_system_message_can_last_for_one_turn(scripted, script):
    history = [*HELLO, {"role": "system", "content": "In French.", "clear_at": "next_user_message"}]
    whole(scripted, messages=history)
    assert "In French." in script.prompt
    whole(scripted, messages=[*history, {"role": "assistant", "content": "Merle."}, *HELLO])
    assert "In French." not in script.prompt


def test_a_forced_call_is_held_to_a_grammar(scripted, script):
    whole(scripted, tools=[LAMP])
    [(_, free)] = script.opened
    whole(scripted, tools=[LAMP], tool_choice={"type": "any"})
    [(_, forced)] = script.opened
    assert ("set_lamp" in repr(free), "set_lamp" in repr(forced)) == (False, True)


def test_a_last_message_of_the_assistants_is_continued(scripted, script):
    whole(scripted, messages=[*HELLO, {"role": "assistant", "content": "A small"}])
    assert script.prompt.endswith("assistant\nA small")
    whole(scripted, messages=[*HELLO, {"role": "assistant", "content": ""}])
    assert script.prompt.endswith("bird.<|im_end|>\n<|im_start|>assistant\n")


def test_disabled_thinking_reaches_the_template(scripted, script):
    whole(scripted, thinking={"type": "disabled"})
    assert script.prompt.endswith("</think>\n\n")


def test_a_prompt_past_the_context_is_counted_and_refused_in_the_words_that_agents_know(scripted):
    messages = [{"role": "user", "content": "a " * 5000}]
    assert scripted.messages.count_tokens(model="small", messages=messages).input_tokens > 5000
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long.*4096"):
        accumulated(scripted, messages=messages)


def test_an_unknown_model_is_not_found(scripted):
    with pytest.raises(anthropic.NotFoundError) as caught:
        whole(scripted, model="other")
    assert caught.value.body["error"]["type"] == "not_found_error"


def said_by_assistant(**block):
    return {"messages": [*HELLO, {"role": "assistant", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "role"),
        ({"messages": user({"type": "image", "source": {"type": "base64", "data": ""}})}, "text only"),
        ({"messages": user({"type": "document", "source": {"type": "base64", "data": ""}})}, "'document'"),
        ({"messages": user({"type": "text"})}, "field text"),
        ({"messages": user({"type": "tool_result"})}, "tool_use_id"),
        ({"messages": user({"type": "tool_use", "id": "a", "name": "b", "input": {}})}, "role 'user'"),
        (said_by_assistant(type="tool_use", id="a", name="b", input={}), "tool_result"),
        (said_by_assistant(type="tool_use", id="a", name="b", input="{}"), "object"),
        (said_by_assistant(type="thinking", signature="xpuray:é"), "damaged"),
        (said_by_assistant(type="web_search_tool_result", content={"type": "error"}), "web_search_tool_result"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [LAMP, LAMP]}, "Two tools"),
        ({"tools": [{"name": "set_lamp"}]}, "input_schema"),
        ({"tools": [LAMP], "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "budget"),
        ({"container": "box"}, "container"),
        ({"mcp_servers": [{"name": "files"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(scripted, script, fields, named):
    with pytest.raises(anthropic.BadRequestError) as caught:
        whole(scripted, extra_body=fields)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert named in caught.value.body["error"]["message"]
