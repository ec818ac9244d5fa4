"""Requests with every feature, and what one rank answers without drafts, eagerly, one step at a time."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support.byte_tokenizer import END, make_tokenizer
from tests.support.ranks import start_ranks
from tests.support.scripted_drafts import Script
from tests.support.tiny_drafters import make_drafter
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray.text.conversation import Tool
from xpuray.text.tools.lark import Lark
from xpuray.text.tools.qwen_xml import QwenXml
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.protocol.messages import Budget, Constraint, Sampling

CONTEXT, DRAFTS = 96, 3
ANY_LENGTH = range(DRAFTS + 1)
MARKERS = ("<tool_call>", "</tool_call>")
TOKENIZER = make_tokenizer(markers=MARKERS)
END_ID = TOKENIZER.token_to_id(END)
THINK_END = tuple(TOKENIZER.encode("</think>").ids)
VARIANTS = {"dense": "qwen3", "hybrid": "qwen3.5-published"}
TRAINED = ("dflash", "dflash2", "eagle3")


def tool_call_grammar():
    properties = {"city": {"enum": ["Oslo", "Rome"]}, "nights": {"type": "integer", "minimum": 1, "maximum": 30}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    lark = Lark(lambda text: TOKENIZER.token_to_id(text) if text in MARKERS else None)
    return lark.source(QwenXml().grammar(lark, [Tool("go", "", schema, True)], parallel=False, after_text=False))


def thinking(budget):
    return replace(RANDOM, max_tokens=20, constraint=Constraint(budget=Budget(budget, "", "</think>", THINK_END)))


GREEDY = Sampling(max_tokens=24, logprobs=2)
RANDOM = replace(GREEDY, temperature=1.5, seed=5)
GUIDED = replace(RANDOM, stop_token_ids=(END_ID,))
FEW_TOKENS = tuple((token, 8.0) for token in (3, 260, 514))  # one in each of three ranks' shards
CASES = {  # the length of the prompt, and the sampling
    "greedy": (1, GREEDY),
    "seeded": (13, RANDOM),
    "filtered": (40, replace(RANDOM, top_p=0.9, top_k=50, min_p=0.02, prompt_logprobs=1)),
    "biased": (6, replace(RANDOM, temperature=0.7, logit_bias=FEW_TOKENS)),
    "penalised": (7, replace(GREEDY, logit_bias=FEW_TOKENS, frequency_penalty=0.9, presence_penalty=0.4)),
    "repetition": (8, replace(RANDOM, temperature=0.5, logit_bias=FEW_TOKENS, repetition_penalty=1.6)),
    "stop": (9, replace(RANDOM, stop_token_ids=tuple(range(100, 160)))),
    "min_tokens": (10, replace(GREEDY, logit_bias=((7, 100.0),), stop_token_ids=(7,), min_tokens=10)),
    "whole context": (CONTEXT - 19, replace(RANDOM, max_tokens=19)),
    "regex": (11, replace(GUIDED, constraint=Constraint(grammar="start: /([a-c][0-2]){9}/"))),
    "tool call": (2, replace(GUIDED, max_tokens=CONTEXT - 2, constraint=Constraint(grammar=tool_call_grammar()))),
    "bad words": (12, replace(GREEDY, logit_bias=FEW_TOKENS, constraint=Constraint(bad_words=((3, 3), (260, 514, 3))))),
    "budget": (14, thinking(6)),
}
PROMPTS = [random_prompt(length, seed) for seed, (length, _) in enumerate(CASES.values())]
SAMPLINGS = [sampling for _, sampling in CASES.values()]


@dataclass
class Subject:
    config: EngineConfig
    expected: list  # of the cases, and then of their next turns

    def drafting(self, method, count=DRAFTS, **changes):
        """The draft model is the model itself."""
        own = {"draft_model": {"model": self.config.model}, "ngram": {"prompt_lookup_min": 1}}.get(method, {})
        if method in TRAINED:
            folder = Path(self.config.model).with_name(method)
            folder.mkdir(exist_ok=True)
            own, method = {"model": str(make_drafter(folder, method))}, "auto"
        speculation = SpeculativeConfig(method=method, num_speculative_tokens=count, **own)
        return self.config.replace(speculative_config=speculation, async_scheduling=True, **changes)

    def script(self, lengths=ANY_LENGTH):
        return Script([each.request.prompt + each.token_ids for each in self.expected], lengths)


def converse(group):
    first = group.generate(PROMPTS, SAMPLINGS)
    turns = [each.request.prompt + each.token_ids + [5, 6] for each in first[-2:]]
    return first + group.generate(turns, replace(RANDOM, max_tokens=10))


def make_subject(folder, variant, **overrides):
    make_tokenizer(make_checkpoint(folder, variant, **overrides), MARKERS)
    config = EngineConfig(
        model=str(folder),
        dtype="float32",
        kernels="reference",
        block_size=8,
        max_model_len=CONTEXT,
        max_num_seqs=4,
        max_num_batched_tokens=32,
        num_gpu_blocks_override=100,
        async_scheduling=False,
        speculative_config=SpeculativeConfig(method="none"),
    )
    with start_ranks(config) as group:
        return Subject(config, converse(group))


def assert_same(completions, expected):
    for found, wanted in zip(completions, expected, strict=True):
        assert found.token_ids == wanted.token_ids, found.request
        pairs = zip(found.prompt_logprobs + found.logprobs, wanted.prompt_logprobs + wanted.logprobs, strict=True)
        for own, other in pairs:
            assert [own.chosen, *own.top_values] == pytest.approx([other.chosen, *other.top_values], abs=1e-3)


def assert_every_length_was_accepted(group):
    drafts = group.load.drafts
    reached = [drafts.num_drafts, *drafts.accepted_by_position, 0]
    assert not group.ready.fallbacks and all(map(int.__gt__, reached, reached[1:])), (group.ready.fallbacks, drafts)
