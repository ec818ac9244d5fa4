"""Replies that are hard to parse, through the official clients of all three protocols, whole and streamed."""

import json
from collections import deque
from contextlib import contextmanager

import numpy as np
import openai
import pytest
import tokenizers

from tests.support.anthropic_client import connect
from tests.support.channel_templates import with_special_tokens
from tests.support.local_server import serve
from tests.support.scripted import TEMPLATE, ScriptedService
from xpuray.config.settings import Settings
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Output
from xpuray_worker.running.structured_output.guide import Guide
from xpuray_worker.running.structured_output.vocabulary import Vocabulary

MISTRAL_TEMPLATE = """\
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for message in messages %}
{%- if message.role != "assistant" %}[INST]{{ message.content }}[/INST]
{%- else %}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for block in message.content or [] %}
{%- if block.type == "thinking" %}[THINK]{{ block.thinking }}[/THINK]{% else %}{{ block.text }}{% endif %}
{%- endfor %}{% endif %}
{%- for call in message.tool_calls or [] %}[TOOL_CALLS]{{ call.function.name }}[ARGS]
{{- call.function.arguments | tojson }}{% endfor %}</s>
{%- endif %}{% endfor %}"""
SPECIAL = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<tool_call>"]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "limit": {"type": "integer"}}}
ASK = [{"role": "user", "content": "Read it."}]
PATH = "src/app/main.py"
READ = [("read", {"path": PATH})]
JSON_CALL = json.dumps({"name": "read", "arguments": {"path": PATH}})
XML_CALL = f"<tool_call>\n<function=read>\n<parameter=path>\n{PATH}\n</parameter>\n</function>\n</tool_call>"
# The server's settings, the tags of reasoning, and a call.
FAMILIES = {
    "xml": ({"chat_template": TEMPLATE, "tool_call_parser": "qwen3_xml"}, "<think>", "</think>", XML_CALL),
    "hermes": ({"chat_template": TEMPLATE}, "<think>", "</think>", f"<tool_call>\n{JSON_CALL}\n</tool_call>"),
    "mistral": (
        {"chat_template": MISTRAL_TEMPLATE},
        "[THINK]",
        "[/THINK]",
        f'[TOOL_CALLS]read[ARGS]{{"path": "{PATH}"}}',
    ),
}


class GuidedService(ScriptedService):
    """Writes the tokens that the engine's guide forces, and goes on with its script after them."""

    def __init__(self, folder):
        super().__init__(folder)
        self._vocabulary = Vocabulary(EngineConfig(model=str(folder)), self.capacity.vocab_size)

    def _script(self, sampling):
        wanted, outputs = super()._script(sampling), deque()
        guide = sampling.constraint and Guide(sampling, self._vocabulary)
        while guide and wanted and (mask := guide.follow(outputs[-1].token_ids if outputs else [])) is not None:
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            is_forced = len(allowed) == 1 and allowed != wanted[0].token_ids
            outputs.append(Output(0, allowed) if is_forced else wanted.popleft())
        return outputs + wanted


def by_chat(clients, stream, budget):
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    given = {"model": "small", "messages": ASK, "tools": tools, "extra_body": {"thinking_token_budget": budget}}
    if stream:
        with clients[0].chat.completions.stream(**given) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = clients[0].chat.completions.create(**given).choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    return getattr(message, "reasoning", ""), message.content or "", calls


def by_messages(clients, stream, budget):
    given = {"model": "small", "messages": ASK, "max_tokens": 2048, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    if budget:
        given["thinking"] = {"type": "enabled", "budget_tokens": budget}
    if stream:
        with clients[1].messages.stream(**given) as events:
            blocks = events.get_final_message().content
    else:
        blocks = clients[1].messages.create(**given).content
    return (
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(block.name, block.input) for block in blocks if block.type == "tool_use"],
    )


def by_responses(clients, stream, budget):
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}]
    given = {"model": "small", "input": ASK, "tools": tools}
    if stream:
        with clients[0].responses.stream(**given) as events:
            response = events.get_final_response()
    else:
        response = clients[0].responses.create(**given)
    return (
        "".join(part.text for item in response.output if item.type == "reasoning" for part in item.content),
        response.output_text,
        [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"],
    )


@pytest.fixture(scope="module")
def folder(small_model, tmp_path_factory):
    """The small model with markers that are special tokens, which a reply skips unless a parser needs them."""
    return with_special_tokens(small_model, tmp_path_factory.mktemp("marked"), SPECIAL)


@contextmanager
def serve_guided(folder, settings):
    service = GuidedService(folder)
    with (
        serve(Settings(model=folder, served_model_name=("small",), device="cpu", **settings), service) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=60) as client,
        connect(url) as anthropic_client,
    ):

        def check(reply, expected, budget=None):
            service.reply = reply
            for ask in (by_chat, by_messages) if budget else (by_chat, by_messages, by_responses):
                for stream in (False, True):
                    assert ask((client, anthropic_client), stream, budget) == expected, (reply, ask, stream)

        yield check


@pytest.mark.parametrize("family", FAMILIES)
def test_every_protocol_gives_what_the_model_meant(folder, family):
    settings, start, end, call = FAMILIES[family]
    with serve_guided(folder, settings) as check:
        check(f"{start}a{end}b", ("a", "b", []))
        check(f"{start}a\n{call}\n{end}", ("a", "", READ))
        check(f"{start}{call}\nNo.{end}b", (f"{call}\nNo.", "b", []))
        check(f"```json\n{JSON_CALL}\n```", ("", "", READ))
        if family == "xml":
            check(call.replace("</function>", "<parameter=limit></parameter>\n</function>"), ("", "", READ))
        tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        budget = len(tokenizer.encode(f"a\n{call[: call.index('/main')]}").ids)
        check(f"{start}a\n{call}", ("a", "", READ), budget=budget)
