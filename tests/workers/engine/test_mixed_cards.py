"""Shards for cards of different sizes give what one rank gives, and so what transformers and PEFT give."""

from functools import cache, partial

import pytest
from msgspec.structs import replace

from tests.support.adapters import PROJECTIONS, AdapterOracle, make_adapter
from tests.support.conversations import assert_every_length_was_accepted, assert_same, converse, make_subject
from tests.support.graph_ranks import with_graphs
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.splits import on_cards
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Sampling

SCORED = Sampling(max_tokens=5, logprobs=2, prompt_logprobs=2)
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 6}
NETS = {"linear_num_key_heads": 6}
KINDS = {
    "dense": ("qwen3", HEADS),
    "few heads": ("qwen3", {}),
    "experts": ("qwen2-moe", HEADS),
    "hybrid": ("qwen3.5-moe-published", HEADS | NETS),
}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    return cache(lambda kind: make_subject(tmp_path_factory.mktemp("model"), KINDS[kind][0], **KINDS[kind][1]))


def test_ranks_choose_uneven_shards_by_their_cards_and_match_transformers(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3.5", **HEADS, **NETS)
    config = EngineConfig(model=str(folder), dtype="float32", collective="gloo", max_model_len=64, max_num_seqs=2)
    with start_ranks(config, 2, partial(on_cards, (16, 32), has_choice=True)) as group:
        assert Oracle(folder).worst_error(group.generate([random_prompt(40)], SCORED)) < 1e-3


@slow
@pytest.mark.parametrize(
    ("kind", "method", "cards", "stages"),
    [
        ("dense", "draft_model", (16, 48), 1),
        ("few heads", "draft_model", (16, 48, 24), 1),
        ("few heads", "eagle3", (48, 16), 1),
        ("few heads", "dflash2", (16, 48), 1),
        ("experts", "draft_model", (32, 12, 24), 1),
        ("hybrid", "mtp", (16, 48, 24), 1),
        ("hybrid", "mtp", (16, 48, 32, 16), 2),
    ],
)
def test_every_feature_gives_the_same_with_drafts(subject_of, kind, method, cards, stages):
    subject = subject_of(kind)
    config = subject.drafting(method, collective="gloo", pipeline_parallel_size=stages)
    prepare = partial(on_cards, cards, subject.script().install)
    with start_ranks(config, len(cards), partial(with_graphs, prepare) if kind == "hybrid" else prepare) as group:
        completions = converse(group)
    assert_same(completions, subject.expected)
    assert Oracle(config.model).worst_error(completions) < 1e-3
    assert_every_length_was_accepted(group)


@slow
def test_a_model_that_drafts_for_itself_on_uneven_shards_is_always_right(subject_of):
    config = subject_of("dense").drafting("draft_model", collective="gloo")
    with start_ranks(config, 2, partial(on_cards, (48, 16))) as group:
        group.generate([random_prompt(20)], Sampling(max_tokens=40))
    assert group.load.drafts.accepted_by_position[-1] >= group.load.drafts.num_drafts - 1 > 5


@slow
def test_an_adapter_on_every_projection_and_the_vocabulary_matches_peft(tmp_path):
    base = make_checkpoint(tmp_path / "base", "qwen3.5", **HEADS, **NETS)
    targets = [*PROJECTIONS, "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "embed_tokens", "lm_head"]
    adapter = make_adapter(tmp_path / "adapter", base, target_modules=targets)
    lora = {"enable_lora": True, "lora_modules": {"a": adapter}, "collective": "gloo"}
    settings = parse_settings({"model": str(base), "dtype": "float32", "max_num_seqs": 2, **lora})
    with start_ranks(settings.engine_config("cpu"), 3, partial(on_cards, (16, 48, 24))) as group:
        adapter_in_use = AdapterRegistry(settings, group.spool).find("a").adapter
        plain, adapted = group.generate(
            [random_prompt(50)] * 2, [SCORED, replace(SCORED, adapter=adapter_in_use.digest)]
        )
    assert Oracle(base).worst_error([plain]) < 1e-3 and Oracle(base).worst_error([adapted]) > 0.05
    assert AdapterOracle(base, adapter).worst_error([adapted]) < 1e-3
