"""A pipeline gives what one rank gives, and so what transformers gives."""

from functools import cache, partial

import pytest
import torch
from msgspec.structs import replace

from tests.support.adapters import make_adapter
from tests.support.conversations import (
    CONTEXT,
    PROMPTS,
    SAMPLINGS,
    Subject,
    assert_every_length_was_accepted,
    assert_same,
    converse,
    make_subject,
)
from tests.support.crowding import crowd
from tests.support.graph_ranks import with_graphs
from tests.support.oracle import Oracle
from tests.support.ranks import needs_oneccl, start_ranks
from tests.support.tiny_models import VARIANTS, make_checkpoint, random_prompt
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_worker.config import EngineConfig
from xpuray_worker.engine import loop
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.scheduling.scheduler import Scheduler

slow = pytest.mark.slow
KINDS = {
    "dense": ("qwen3", {"num_hidden_layers": 4}),
    "windows": ("qwen2", {"num_hidden_layers": 4}),
    "experts": ("qwen3-moe", {"num_hidden_layers": 4}),
    "hybrid": ("qwen3.5-moe-published", {}),
    "gemma4": ("gemma4-moe", {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "gemma3": ("gemma3", {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}),
    "gpt-oss": ("gpt-oss", {"num_hidden_layers": 4}),
    "qwen3-next": ("qwen3-next", {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}),
    "three layers": ("qwen3.5-published", {}),
}
LAYOUTS = [(2, 1), (3, 1), (4, 1), (2, 2)]


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    return cache(lambda kind: make_subject(tmp_path_factory.mktemp("model"), KINDS[kind][0], **KINDS[kind][1]))


def start(config, stages, tp=1, prepare=None):
    return start_ranks(config.replace(pipeline_parallel_size=stages, async_scheduling=True), stages * tp, prepare)


def crowding(install):
    install()
    Scheduler.__init__.__kwdefaults__["lookahead_tokens"] = 0
    crowd(setattr, after_tokens=8)


@pytest.mark.parametrize(
    ("kind", "stages", "tp", "has_graphs"),
    [
        ("hybrid", 2, 1, True),
        *(pytest.param("hybrid", *layout, True, marks=slow) for layout in LAYOUTS[1:]),
        *(pytest.param(*case, True, marks=slow) for case in (("gemma4", 2, 2), ("gemma3", 3, 1), ("gpt-oss", 2, 1))),
        *(pytest.param("qwen3-next", *layout, True, marks=slow) for layout in ((3, 1), (2, 2))),
        *(
            pytest.param(kind, stages, tp, False, marks=[slow, *[needs_oneccl] * (tp > 1)])
            for kind in ("dense", "windows", "experts", "hybrid")
            for stages, tp in LAYOUTS
        ),
    ],
)
def test_every_feature_gives_the_same_with_drafts_chunks_and_preemption(subject_of, kind, stages, tp, has_graphs):
    subject = subject_of(kind)
    method, library = "mtp" if kind == "hybrid" else "draft_model", "gloo" if has_graphs or tp == 1 else "oneccl"
    config = subject.drafting(method, num_gpu_blocks_override=CONTEXT // 8, collective=library)
    prepare = partial(crowding, subject.script().install)
    with start(config, stages, tp, partial(with_graphs, prepare) if has_graphs else prepare) as group:
        assert bool(group.ready.capacity.graph_buckets) == bool(group.ready.capacity.token_buckets) == has_graphs
        completions = converse(group)
    assert_same(completions, subject.expected)
    assert Oracle(config.model).worst_error(completions) < 1e-3
    assert_every_length_was_accepted(group)
    assert group.load.num_preemptions > 0
    assert sum(stage.num_layers for stage in group.ready.stages) == 4 and len(group.ready.stages) == stages


@slow
@pytest.mark.parametrize("has_graphs", [False, True])
def test_uneven_stages_with_room_for_all_reuse_prefixes_and_settle_drafts_out_of_step(subject_of, has_graphs):
    subject = subject_of("hybrid")
    install = subject.script().install
    config = subject.drafting("mtp", layer_partition=(3, 1))
    with start(
        config,
        2,
        prepare=partial(with_graphs, partial(split_decodes, install))
        if has_graphs
        else partial(split_decodes, install),
    ) as group:
        completions = converse(group)
    assert [stage.num_layers for stage in group.ready.stages] == [3, 1]
    assert_same(completions, subject.expected)
    assert_every_length_was_accepted(group)
    assert all(each.num_cached_tokens > 0 for each in completions[-2:])


def split_decodes(install):
    """Without costs, the scheduler keeps a batch of decodes in each stage."""
    install()
    loop.decode_costs = lambda _: None


@slow
@pytest.mark.parametrize("method", ["eagle3", "dflash", "ngram"])
def test_a_drafter_that_reads_earlier_stages_drafts_as_on_one_rank(subject_of, method):
    subject = subject_of("three layers")
    config, sampling = subject.drafting(method), replace(SAMPLINGS[1], temperature=50.0, max_tokens=60)
    with start_ranks(config.replace(async_scheduling=False)) as alone:
        expected = alone.generate([PROMPTS[1]], sampling)
    with start(config, 3) as group:
        assert_same(group.generate([PROMPTS[1]], sampling), expected)
        assert group.load.drafts == alone.load.drafts and not group.ready.fallbacks
        assert_same(converse(group), subject.expected)
    assert method == "ngram" or alone.load.drafts.accepted_by_position[0] > 0


@slow
@pytest.mark.parametrize(("kind", "tp", "has_graphs"), [("dense", 1, True), ("dense", 2, False), ("hybrid", 1, False)])
def test_adapters_beside_the_base_model_give_the_same(subject_of, tmp_path, kind, tp, has_graphs):
    subject, lora = subject_of(kind), {"enable_lora": True, "max_loras": 1, "max_lora_rank": 8}
    targets = [{}, {}]
    if kind == "dense":  # the second has nothing for the first stage
        targets = [{"target_modules": ["q_proj", "down_proj", "lm_head"]}, {"target_modules": ["embed_tokens"]}]
    modules = {
        name: make_adapter(tmp_path / name, subject.config.model, 2 + seed, **targets[seed])
        for seed, name in enumerate("ab")
    }
    settings = parse_settings({"model": subject.config.model, **lora, "max_cpu_loras": 2, "lora_modules": modules})

    def generate(group):
        registry = AdapterRegistry(settings, group.spool)
        digests = [registry.find("b").adapter.digest, None, registry.find("a").adapter.digest] * 2
        return group.generate(
            PROMPTS[:6], [replace(each, adapter=own) for each, own in zip(SAMPLINGS, digests, strict=False)]
        )

    with start_ranks(subject.config.replace(**lora)) as group:
        expected = generate(group)
    assert expected[0].logprobs[0].chosen != pytest.approx(subject.expected[0].logprobs[0].chosen, abs=1e-3)
    install = Subject(subject.config, expected).script().install
    config = subject.drafting("mtp" if kind == "hybrid" else "draft_model", collective="gloo", **lora)
    with start(config, 2, tp, partial(with_graphs, install) if has_graphs else install) as group:
        assert_same(generate(group), expected)


@slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_matches_transformers_with_a_layer_in_each_stage(tmp_path, variant):
    config = EngineConfig(
        model=str(make_checkpoint(tmp_path, variant)), max_model_len=128, max_num_batched_tokens=32, block_size=8
    )
    with start(config, 3) as group:
        completions = group.generate(
            [random_prompt(90), random_prompt(5, 1)], Sampling(max_tokens=6, logprobs=2, prompt_logprobs=1)
        )
    assert Oracle(config.model).worst_error(completions) < 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("kind", "stages", "tp"), [("hybrid", 2, 1), ("hybrid", 4, 1), ("hybrid", 2, 2), ("dense", 3, 1), ("experts", 2, 1)]
)
def test_ranks_that_share_a_card_match_transformers_and_have_graphs_without_tp(subject_of, kind, stages, tp):
    subject = subject_of(kind)
    on_the_card = {"device": torch.accelerator.current_accelerator().type, "ranks_per_device": stages * tp}
    method = "mtp" if kind == "hybrid" else "draft_model"
    config = subject.drafting(method, kernels="triton", block_size=16, **on_the_card)
    with start(config, stages, tp, partial(split_decodes, nothing)) as group:
        completions = converse(group)
    assert bool(group.ready.capacity.graph_buckets) == bool(group.ready.capacity.token_buckets) == (tp == 1)
    assert group.load.drafts.num_drafts > 0, group.ready.fallbacks
    assert Oracle(config.model).worst_error(completions) < 1e-3
    assert_same(completions, subject.expected)


def nothing():
    pass
