"""A turn tokenizes only what is new, and its ids are still those of a fresh render."""

import json
import random
import re
import shutil
from dataclasses import replace
from functools import partial

import httpx
import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from tests.support.scripted import serve_scripted
from tests.support.templates import TEMPLATES
from tests.support.tokenizer_kinds import KINDS, make_kind
from xpuray import SamplingParams
from xpuray.config.settings import Settings
from xpuray.errors import RequestError
from xpuray.requests.chatting import Chat
from xpuray.requests.checking import check_prompt
from xpuray.requests.input_processor import InputProcessor
from xpuray.text.conversation import Conversation, Tool, ToolCall, Turn
from xpuray.text.preambles import render_with_preambles
from xpuray.text.token_cache import TokenCache
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.protocol.tokens import pack

CAPACITY = Capacity(
    max_model_len=2**20, max_num_seqs=1, max_num_batched_tokens=1, block_size=16, num_pages=1, vocab_size=2**16
)
TOOLS = (Tool("look", "Looks.", {"type": "object", "properties": {"path": {"type": "string"}}}),)
WORDS = ["abc ", "a", " ", "\n", "\n\n", "e\u0301", "雪", "<", "|>", "a longer run of words "]


def open_chat(folder, small_model, backend, template):
    oracle = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    oracle.save_pretrained(folder)
    shutil.copy(f"{small_model}/config.json", folder)
    settings = Settings(model=str(folder))
    return Chat(settings, InputProcessor(settings)), oracle


def go_on(turns, rng, markers):
    """One more turn of an agent, which may also edit, strip or drop earlier ones. Its text may spell markers."""

    def text():
        return "a" + "".join(rng.choices([*WORDS, *WORDS, rng.choice(markers)], k=rng.randint(0, 40)))

    if rng.random() < 0.6:
        ids = [f"call{rng.getrandbits(32)}" for _ in range(rng.randint(1, 2))]
        calls = tuple(ToolCall(each, "look", json.dumps({"path": text()})) for each in ids)
        turns += [Turn("assistant", rng.choice(["", text()]), text(), calls)]
        turns += [Turn("tool", text(), tool_call_id=each) for each in ids]
    else:
        turns += [Turn("assistant", text(), text()), Turn("user", text())]
    place = rng.randrange(len(turns))
    match rng.randrange(8):
        case 0:
            turns[place] = replace(turns[place], content=text())
        case 1:
            turns[:place] = [replace(turn, reasoning=None) for turn in turns[:place]]
        case 2 if turns[place].role == "user":
            del turns[1:place]


def check_conversations(folder, small_model, monkeypatch, kind, template, num_seeds):
    markers = ["</s>", *dict.fromkeys(re.findall(r"</?[|\uff5c\u2581\w]+>|\[/?[A-Z_]+\]", template))]
    added = [AddedToken(marker, normalized=False, special=marker[1] in "|[") for marker in markers]
    backend = make_kind(kind, added)
    chat, oracle = open_chat(folder, small_model, backend, template)
    tokenizer, fresh = chat.input_processor.tokenizer, []
    render_chat = tokenizer.render_chat

    def also_afresh(messages, variables, **options):
        text = render_chat(messages, variables, **options)
        render = partial(oracle.apply_chat_template, tokenize=False, **options, **variables)
        fresh.append(render_with_preambles(render, messages))
        return text

    monkeypatch.setattr(tokenizer, "render_chat", also_afresh)
    for seed in range(num_seeds):
        rng, turns = random.Random(seed), [Turn("system", "Be brief."), Turn("user", "Look.")]
        for _ in range(12):
            go_on(turns, rng, markers)
            conversation = Conversation(
                turns=tuple(turns), tools=TOOLS, tool_choice="none", add_special_tokens=rng.random() < 0.2
            )
            [answer] = chat.admit(conversation, SamplingParams(), CAPACITY)
            expected = backend.encode(fresh[-1], add_special_tokens=conversation.add_special_tokens).ids
            assert list(answer.choice.prompt) == expected, (seed, fresh[-1])


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("kind", ["qwen", *(pytest.param(kind, marks=pytest.mark.slow) for kind in [*KINDS][1:])])
def test_every_turns_ids_are_those_of_a_fresh_render(tmp_path, small_model, monkeypatch, kind, name):
    check_conversations(tmp_path, small_model, monkeypatch, kind, TEMPLATES[name], 2)


def test_a_tokenizer_that_cannot_be_cut_is_a_fallback(tmp_path, small_model):
    backend = make_kind("qwen", [AddedToken("<s></s>", normalized=False)])
    chat, _ = open_chat(tmp_path, small_model, backend, TEMPLATES["no-system"])
    assert any("tokenizes the whole conversation" in fallback for fallback in chat.fallbacks)


@pytest.mark.parametrize("wrong", [-1, 100])
def test_packed_ids_are_checked_too(wrong):
    with pytest.raises(RequestError, match=f"the token id {wrong}"):
        check_prompt(memoryview(pack([1, wrong]).tobytes()).cast("i"), 100)


@pytest.fixture
def tokenized(monkeypatch):
    """The number of characters, for each request."""
    counts, tokenize = [], TokenCache._tokenize

    def counting(self, texts, add_special_tokens):
        counts.append(sum(map(len, texts)))
        return tokenize(self, texts, add_special_tokens)

    monkeypatch.setattr(TokenCache, "_tokenize", counting)
    return counts


def test_keys_and_salts_keep_their_text_apart_and_a_count_leaves_none_behind(small_model, tokenized):
    messages = [{"role": "user", "content": "A secret. " * 20}]
    with serve_scripted(small_model, api_key=["one", "two"]) as (_, url), httpx.Client(base_url=url) as client:

        def is_known(path, key, **fields):
            body = {"messages": messages, "max_tokens": 1, **fields}
            client.post(path, json=body, headers={"x-api-key": key}).raise_for_status()
            return tokenized[-1] == 0

        assert not is_known("/v1/messages/count_tokens", "one")
        assert not is_known("/tokenize", "one")
        for key, salt in [("one", None), ("two", None), ("one", "a"), ("one", "b"), ("two", "a")]:
            assert not is_known("/v1/chat/completions", key, cache_salt=salt)
            assert is_known("/v1/messages", key, cache_salt=salt)
            assert not is_known("/v1/completions", key, cache_salt=salt, prompt="A text.", messages=None)
            assert is_known("/v1/completions", key, cache_salt=salt, prompt="A text.", messages=None)
        assert is_known("/v1/messages/count_tokens", "one")


def test_without_prefix_caching_no_text_is_remembered(small_model, tokenized):
    input_processor = InputProcessor(Settings(model=small_model, enable_prefix_caching=False))
    for _ in range(2):
        input_processor.encode("A secret.", CAPACITY, SamplingParams())
    assert tokenized == [9, 9]
