"""An agent's tool loop, with a reminder after each result, through each chat template on each protocol.

XPURAY_TEST_TEMPLATES may name a folder of more templates (`*.jinja`), which run at every effort.
"""

import json
import os
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace

from tests.support.scripted import serve_scripted
from tests.support.templates import TEMPLATES, renderer
from xpuray.errors import RequestError

FOLDER = os.environ.get("XPURAY_TEST_TEMPLATES")
GIVEN = {file.stem: file.read_text() for file in sorted(Path(FOLDER).glob("*.jinja"))} if FOLDER else {}
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "A file."}}}
TOOLS = [{"name": name, "description": f"about-{name}", "parameters": SCHEMA} for name in ("read", "unused")]
OPENING = ["first-rules", "second-rules", "the-task", "about-read", "about-unused"]


def paths(step):
    return [f"file-{step}{letter}." for letter in ("ab" if step % 3 == 2 else "a")]


def said(step):
    return f"said-{step}." if step % 2 else ""


def reminder(step):
    """Its role and its text."""
    if step % 4 == 3:
        return "user", f"<system-reminder>reminder-{step}.</system-reminder>"
    return "developer" if step % 4 == 1 else "system", f"reminder-{step}."


def chat(num_steps, effort):
    messages = [
        {"role": role, "content": text} for role, text in zip(("system", "system", "user"), OPENING, strict=False)
    ]
    for step in range(num_steps):
        functions = {path: {"name": "read", "arguments": json.dumps({"path": path})} for path in paths(step)}
        calls = [{"id": f"call_{path}", "type": "function", "function": each} for path, each in functions.items()]
        thought = f"thought-{step}."
        messages.append({"role": "assistant", "content": said(step), "reasoning_content": thought, "tool_calls": calls})
        messages += [
            {"role": "tool", "tool_call_id": f"call_{path}", "content": f"in-{path[5:]}"} for path in paths(step)
        ]
        messages.append(dict(zip(("role", "content"), reminder(step), strict=True)))
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    return "chat/completions", {"messages": messages, "tools": tools, "reasoning_effort": effort, "max_tokens": 1}


def anthropic(num_steps, effort):
    messages = [{"role": "user", "content": OPENING[2]}]
    for step in range(num_steps):
        blocks = [{"type": "thinking", "thinking": f"thought-{step}.", "signature": ""}]
        blocks += [{"type": "text", "text": said(step)}] if said(step) else []
        blocks += [
            {"type": "tool_use", "id": f"call_{path}", "name": "read", "input": {"path": path}} for path in paths(step)
        ]
        results = [
            {"type": "tool_result", "tool_use_id": f"call_{path}", "content": f"in-{path[5:]}"} for path in paths(step)
        ]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        role, text = reminder(step)
        if role == "user":
            results.append({"type": "text", "text": text})
        else:
            messages.append({"role": "system", "content": text})
    body = {
        "system": [{"type": "text", "text": text} for text in OPENING[:2]],
        "messages": messages,
        "tools": [{"name": tool["name"], "description": tool["description"], "input_schema": SCHEMA} for tool in TOOLS],
        "max_tokens": 1,
    }
    if effort == "none":
        return "messages", body | {"thinking": {"type": "disabled"}}
    return "messages", body | {"output_config": {"effort": "low" if effort == "minimal" else effort}}


def responses(num_steps, effort):
    items = [{"role": "developer", "content": OPENING[1]}, {"role": "user", "content": OPENING[2]}]
    for step in range(num_steps):
        thought = [{"type": "reasoning_text", "text": f"thought-{step}."}]
        items.append({"type": "reasoning", "summary": [], "content": thought})
        items += [{"role": "assistant", "content": said(step)}] if said(step) else []
        for path in paths(step):
            arguments = json.dumps({"path": path})
            items.append({"type": "function_call", "call_id": f"call_{path}", "name": "read", "arguments": arguments})
        items += [
            {"type": "function_call_output", "call_id": f"call_{path}", "output": f"in-{path[5:]}"}
            for path in paths(step)
        ]
        items.append(dict(zip(("role", "content"), reminder(step), strict=True)))
    tools = [{"type": "function", **tool} for tool in TOOLS]
    body = {"instructions": OPENING[0], "input": items, "tools": tools, "reasoning": {"effort": effort}}
    return "responses", body | {"max_output_tokens": 16}


def can_show_reasoning(template):
    """In a loop without reminders, given to transformers in either of the forms that templates read."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "read", "arguments": {"path": "a"}}}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "b"}
    for form in ({"content": "", "reasoning_content": "Hmm"}, {"content": [{"type": "thinking", "thinking": "Hmm"}]}):
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call], **form}, result]
        try:
            text = renderer(template)(messages, [{"type": "function", "function": TOOLS[0]}], {})
        except RequestError:
            continue
        if "Hmm" in text and "'Hmm'" not in text:
            return True
    return False


@pytest.fixture(scope="module", params=[*TEMPLATES, *GIVEN])
def server(request, small_model):
    template = (TEMPLATES | GIVEN)[request.param]
    with (
        serve_scripted(small_model, chat_template=template) as (script, url),
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        script.capacity = replace(script.capacity, max_model_len=32_768)
        yield request.param, template, script, http


@pytest.mark.parametrize("protocol", [chat, anthropic, responses])
def test_a_tool_loop_loses_nothing_and_each_prompt_extends_the_last(server, protocol):
    name, template, script, http = server
    keeps_reasoning = can_show_reasoning(template)
    status = http.get("/status").text
    keeps_text, takes_tools = "no place for text" not in status, "described in its system turn" not in status
    for effort in EFFORTS if name in GIVEN or name == "three-efforts" else ["high"]:
        expected, history, query_len = list(OPENING), "", 0
        for step in range(11):
            route, body = protocol(step, effort)
            reply = http.post(f"/v1/{route}", json={"model": "small", **body})
            assert reply.status_code == 200, (effort, step, reply.text)
            prompt = script.prompt
            assert [text for text in expected if text not in prompt] == [], (effort, step)
            assert prompt.startswith(history), (effort, step)
            [(ids, sampling)] = script.opened
            assert sampling.query_len == (query_len if step and takes_tools else 0), (effort, step)
            query_len = query_len or len(ids)
            last = f"reminder-{step - 1}." if step else "the-task"
            history = prompt[: prompt.index(last) + len(last)]
            expected += [*paths(step), *(f"in-{path[5:]}" for path in paths(step)), f"reminder-{step}."]
            expected += [f"thought-{step}."] * keeps_reasoning + [said(step)] * keeps_text


URL = "data:image/png;base64,AAAA"
CHAT_IMAGE = [{"type": "image_url", "image_url": {"url": URL}}]
BLOCK = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]
LINKED_BLOCK = [{"type": "image", "source": {"type": "url", "url": URL}}]
PART = [{"type": "input_image", "image_url": URL, "detail": "auto"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("protocol", "entry"),
    [
        (chat, {"role": "user", "content": CHAT_IMAGE}),
        (chat, {"role": "tool", "tool_call_id": "c", "content": CHAT_IMAGE}),
        (anthropic, {"role": "user", "content": BLOCK}),
        (anthropic, {"role": "user", "content": LINKED_BLOCK}),
        (anthropic, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": BLOCK}]}),
        (responses, {"role": "user", "content": PART}),
        (responses, {"type": "function_call_output", "call_id": "c", "output": PART}),
        (responses, {"type": "custom_tool_call_output", "call_id": "c", "output": PART}),
    ],
)
def test_an_image_is_refused_in_the_words_on_which_agents_drop_it(scripted_url, protocol, entry, stream):
    route, body = protocol(2, "high")
    body["input" if protocol is responses else "messages"].insert(-1, entry)
    reply = httpx.post(f"{scripted_url}/v1/{route}", json={"model": "small", "stream": stream, **body}, trust_env=False)
    assert reply.status_code == 400 and reply.json()["error"]["message"].startswith("Could not process image")
