"""Gemma 4's assistant, against transformers and against the same engine without drafts."""

from functools import partial

import pytest
import torch

from benchmarks.shapes import SHAPES
from tests.support.conversations import assert_every_length_was_accepted, assert_same, converse, make_subject
from tests.support.drafter_logits import record_passes
from tests.support.graph_ranks import with_graphs
from tests.support.ranks import start_ranks
from tests.support.tiny_models import GEMMA4, SHAPE, make_checkpoint, random_prompt, randomize, tiny_config
from tests.workers.engine.test_host_cache import copy_eagerly, in_this_process, wait_for_saves
from xpuray_worker.config import ConfigError, EngineConfig, SpeculativeConfig
from xpuray_worker.models import read_architecture
from xpuray_worker.models.drafters.assistant import read_assistant
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.running.drafters.assistant import Assistant

slow = pytest.mark.slow
WINDOW, DRAFTS = GEMMA4["sliding_window"], 3
LIMITS = {"dtype": "float32", "block_size": 8, "max_model_len": 96, "max_num_seqs": 2, "max_num_batched_tokens": 24}


def make_assistant(folder, variant="gemma4"):
    from transformers import Gemma4AssistantConfig, Gemma4AssistantForCausalLM

    own = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 12, "enable_moe_block": False}
    text = tiny_config(variant, **own, vocab_size_per_layer_input=0, final_logit_softcapping=None)
    model = Gemma4AssistantForCausalLM(
        Gemma4AssistantConfig(text_config=text, backbone_hidden_size=SHAPE["hidden_size"])
    )
    randomize(model, torch.Generator().manual_seed(1))
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight.data *= 2  # so that few keys take most of the attention
    model.save_pretrained(folder)
    return folder


def drafting(config, assistant, **asked):
    asked = SpeculativeConfig(**{"method": "mtp", "model": str(assistant), "num_speculative_tokens": DRAFTS} | asked)
    return config.replace(speculative_config=asked, async_scheduling=True, collective="gloo")


class Oracle:
    """As transformers' assisted generation calls the two models."""

    def __init__(self, target, assistant):
        from transformers import AutoModelForCausalLM

        load = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32, attn_implementation="eager")
        self._target, self._assistant = load(target).model, load(assistant)

    @torch.inference_mode()
    def logits(self, known, drafts):
        output = self._target(torch.tensor([known[:-1]]), use_cache=False, return_shared_kv_states=True)
        shared = {kind: output.shared_kv_states[kind] for kind in ("full_attention", "sliding_attention")}
        shared["sliding_attention"] = tuple(each[:, :, -WINDOW:] for each in shared["sliding_attention"])
        hidden, position, rows = output.last_hidden_state[:, -1:], torch.tensor([[len(known) - 1]]), []
        for token in [known[-1], *drafts[:-1]]:
            joined = torch.cat((self._target.embed_tokens(torch.tensor([[token]])), hidden), dim=-1)
            drafted = self._assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            hidden = drafted.last_hidden_state
            rows.append(drafted.logits[0, 0])
        return torch.stack(rows)


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    return make_assistant(tmp_path_factory.mktemp("assistant"))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return EngineConfig(model=str(make_checkpoint(tmp_path_factory.mktemp("target"), "gemma4")), **LIMITS)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return make_subject(tmp_path_factory.mktemp("subject"), "gemma4")


@pytest.mark.parametrize("variant", ["gemma4", pytest.param("gemma4-moe", marks=slow)])
def test_its_logits_match_transformers_past_the_window_and_after_a_prefix_hit(tmp_path, monkeypatch, variant):
    target, assistant = make_checkpoint(tmp_path / "target", variant), make_assistant(tmp_path / "assistant", variant)
    config = drafting(EngineConfig(model=str(target), **LIMITS), assistant).replace(async_scheduling=False)
    turns = [[random_prompt(50), random_prompt(9, 1)], [random_prompt(50) + random_prompt(7, 2)]]
    sampling = Sampling(max_tokens=14, temperature=1.0, seed=2)
    passes, accepted = record_passes(monkeypatch, Assistant, config, turns, sampling)
    oracle = Oracle(target, assistant)
    assert len(passes) > 10 and all(accepted)
    for known, drafts, logits in passes:
        torch.testing.assert_close(logits, oracle.logits(known, drafts), atol=1e-3, rtol=0)


@slow
@pytest.mark.parametrize(("tp", "stages", "has_graphs"), [(2, 1, False), (3, 1, True), (1, 2, True)])
def test_any_pattern_of_acceptance_gives_the_text_without_it(subject, assistant, tp, stages, has_graphs):
    config = drafting(subject.config, assistant)
    if stages > 1:
        config = config.replace(pipeline_parallel_size=stages, layer_partition=(1, 2))
    install = subject.script().install
    with start_ranks(config, tp * stages, partial(with_graphs, install) if has_graphs else install) as group:
        assert bool(group.ready.capacity.graph_buckets) == has_graphs
        assert_same(converse(group), subject.expected)
    assert_every_length_was_accepted(group)


@slow
@pytest.mark.parametrize(("tp", "stages"), [(2, 1), (3, 1), (2, 2)])
def test_several_ranks_under_graphs_draft_what_one_does(config, assistant, tp, stages):
    """Even a random assistant is often right at a high temperature, as it draws with the target's noise."""

    def run(config, world_size, prepare=None):
        with start_ranks(config.replace(async_scheduling=False), world_size, prepare) as group:
            [completion] = group.generate([random_prompt(30)], Sampling(max_tokens=60, temperature=2.0, seed=1))
        assert not group.ready.fallbacks
        return completion.token_ids, list(group.load.drafts.accepted_by_position)

    alone = drafting(config, assistant)
    split = alone.replace(pipeline_parallel_size=stages, layer_partition=(1, 2)) if stages > 1 else alone
    tokens, accepted = run(alone, 1)
    assert run(split, tp * stages, with_graphs) == (tokens, accepted) and accepted[0] > 5


@slow
def test_a_last_stage_without_the_layers_that_it_reads_goes_on_aloud_without_it(subject, assistant):
    config = drafting(subject.config, assistant).replace(pipeline_parallel_size=2, layer_partition=(2, 1))
    with start_ranks(config, 2) as group:
        assert_same(converse(group), subject.expected)
    [fallback] = group.ready.fallbacks
    assert "last 2 layers" in fallback and group.ready.capacity.speculation.drafter is None


@slow
def test_its_head_in_4_bits_still_drafts(config, assistant):
    with start_ranks(drafting(config, assistant, method="auto", draft_lm_head_quantization="int4")) as group:
        group.generate([random_prompt(30)], Sampling(max_tokens=60, temperature=2.0, seed=1))
    assert not group.ready.fallbacks and group.load.drafts.accepted_by_position[0] > 5


@slow
def test_a_history_from_host_memory_gives_the_same_drafts(config, assistant, monkeypatch):
    copy_eagerly(monkeypatch.setattr)
    runs = []
    with in_this_process(drafting(config, assistant).replace(async_scheduling=False)) as (engine, group):
        for _ in range(2):
            before = sum(engine.load.drafts.accepted_by_position)
            [completion] = group.generate([random_prompt(60)], Sampling(max_tokens=30, temperature=2.0, seed=1))
            wait_for_saves(group)
            runs.append((completion.token_ids, sum(engine.load.drafts.accepted_by_position) - before))
            num_restored = engine.load.host.num_restored_tokens
            engine.reset()
    assert runs[0] == runs[1] and runs[0][1] > 3 and num_restored > WINDOW


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_under_triton_and_real_graphs_it_gives_the_cpus_plain_tokens(config, assistant):
    prompts, sampling = [random_prompt(30), random_prompt(5, 1)], Sampling(max_tokens=50, temperature=2.0, seed=1)
    with start_ranks(config) as group:
        expected = [each.token_ids for each in group.generate(prompts, sampling)]
    on_card = {"device": torch.accelerator.current_accelerator().type, "kernels": "triton", "block_size": 16}
    with start_ranks(drafting(config, assistant).replace(num_gpu_blocks_override=64, **on_card)) as group:
        assert group.ready.capacity.graph_buckets and group.ready.capacity.speculation.drafter, group.ready.fallbacks
        assert [each.token_ids for each in group.generate(prompts, sampling)] == expected
    assert group.load.drafts.accepted_by_position[0] > 5


STATED = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "backbone_hidden_size": 5376,
    "text_config": SHAPES["gemma-4-31b"]
    | {"hidden_size": 1024, "num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
}


def test_its_layers_read_the_last_layer_of_their_kind():
    assert read_assistant(STATED, read_architecture(SHAPES["gemma-4-31b"])).reads == (58, 58, 58, 59)


@pytest.mark.parametrize(
    ("shape", "changes", "named"),
    [
        ("qwen3.5-27b", {}, "assistant for Gemma 4"),
        ("gemma-4-26b-a4b", {}, "backbone_hidden_size is 5376"),
        ("gemma-4-26b-a4b", {"backbone_hidden_size": 2816}, "KV heads is 16"),
        ("gemma-4-31b", {"use_ordered_embeddings": True}, "use_ordered_embeddings"),
        ("gemma-4-31b", {"text_config": None}, "text_config"),
    ],
)
def test_an_assistant_for_another_model_is_refused_by_name(shape, changes, named):
    with pytest.raises(ConfigError, match=named):
        read_assistant(STATED | changes, read_architecture(SHAPES[shape]))
