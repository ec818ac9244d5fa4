"""Gemma and gpt-oss against transformers. The sweeps of parity, pipelines, overlap and host memory have them too."""

import shutil
from functools import partial

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.adapters import AdapterOracle, make_adapter
from tests.support.conversations import assert_same, converse, make_subject
from tests.support.graph_ranks import with_graphs
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import edit_config, make_checkpoint, random_prompt, randomize, tiny_config
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.scheduling.speculation.draft_costs import DraftCosts

slow = pytest.mark.slow
LIMITS = {"dtype": "float32", "max_model_len": 80, "max_num_batched_tokens": 24, "max_num_seqs": 2, "block_size": 8}
SCORED = Sampling(max_tokens=4, logprobs=3, prompt_logprobs=3)
PROMPT = random_prompt(70, vocab_size=500)  # over three windows


def error_of(folder, oracle, **settings):
    with start_ranks(EngineConfig(model=str(folder), **LIMITS | settings)) as ranks:
        return oracle.worst_error(ranks.generate([PROMPT], SCORED))


@pytest.mark.parametrize("variant", ["gemma3", pytest.param("gemma4", marks=slow), "gemma4-moe", "gpt-oss"])
def test_logprobs_match_transformers_and_with_an_adapter_peft(tmp_path, variant):
    base = make_checkpoint(tmp_path / "base", variant)
    adapter = make_adapter(tmp_path / "a", base)
    settings = parse_settings({"model": str(base), "enable_lora": True, "lora_modules": {"a": adapter}, **LIMITS})
    with start_ranks(settings.engine_config("cpu")) as ranks:
        served = AdapterRegistry(settings, ranks.spool).find("a")
        for digest, oracle in ((None, Oracle(base)), (served.adapter.digest, AdapterOracle(base, adapter))):
            assert oracle.worst_error(ranks.generate([PROMPT], replace(SCORED, adapter=digest))) < 1e-3


def test_gemma_3_is_refused_in_float16(tmp_path):
    tiny_config("gemma3").save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="too large for float16"):
        error_of(tmp_path, None, dtype="float16", load_format="dummy")


@slow
@pytest.mark.parametrize("variant", ["gemma3", "gemma4-moe", "gpt-oss"])
def test_triton_passes_its_trials_and_matches_transformers(tmp_path, variant):
    folder = make_checkpoint(tmp_path, variant)
    with start_ranks(EngineConfig(model=str(folder), kernels="triton", **LIMITS)) as ranks:
        assert not ranks.ready.fallbacks and ranks.ready.kernels["attention"] == "triton"
        assert Oracle(folder).worst_error(ranks.generate([PROMPT[:30]], SCORED)) < 1e-3


@slow
@pytest.mark.parametrize(
    ("variant", "model_type", "vision"),
    [
        ("gemma3", "gemma3", {"image_size": 8, "patch_size": 4, "num_attention_heads": 2}),
        ("gemma4-moe", "gemma4", {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}),
        ("gemma4", "gemma4_unified", None),
    ],
)
def test_the_text_of_a_multimodal_checkpoint_matches_transformers(tmp_path, variant, model_type, vision):
    text = tiny_config(variant, model_type=f"{model_type}_text", pad_token_id=0)
    tower = vision and vision | {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=tower, mm_tokens_per_image=4)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomize(model, torch.Generator().manual_seed(0))
    model.save_pretrained(tmp_path)
    assert error_of(tmp_path, Oracle(model)) < 1e-3


@slow
def test_experts_are_found_under_the_name_that_some_quantizers_give_them(tmp_path):
    oracle = Oracle(make_checkpoint(tmp_path / "a", "gemma4-moe"))
    path = shutil.copytree(tmp_path / "a", tmp_path / "b") / "model.safetensors"
    save_file({name.replace(".experts.", ".moe."): each.clone() for name, each in load_file(path).items()}, path)
    assert error_of(path.parent, oracle) < 1e-3


@slow
def test_a_cap_on_attention_scores_is_applied(tmp_path):
    """transformers reads the field, and caps the scores only if a call asks for it."""
    folder = make_checkpoint(tmp_path, "gemma3", attn_logit_softcapping=2.0)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model.forward = partial(model.forward, softcap=2.0)
    assert error_of(folder, Oracle(model)) < 1e-3 < error_of(folder, Oracle(folder))


@slow
@pytest.mark.parametrize(
    ("variant", "mistake"),
    [
        ("gemma3", {"query_pre_attn_scalar": 32}),
        ("gemma3", {"rope_parameters": None}),
        ("gemma4", {"sliding_window": 22}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4", {"rope_parameters": {"sliding_attention": {"rope_theta": 1e4}}}),
        ("gpt-oss", {"swiglu_limit": 7.0}),
        ("gpt-oss", {"attention_bias": False}),
    ],
)
def test_the_tiny_checkpoints_would_show_a_small_mistake(tmp_path, variant, mistake):
    oracle = Oracle(make_checkpoint(tmp_path, variant))
    edit_config(tmp_path, **mistake)
    assert error_of(tmp_path, oracle) > 0.02


def drafting_at_any_cost():
    DraftCosts.learn = lambda *_, **__: None


@slow
@pytest.mark.parametrize(
    ("variant", "method"),
    [("gemma3", "ngram"), ("gemma4-moe", "ngram"), ("gemma4", "draft_model"), ("gpt-oss", "ngram")],
)
def test_drafts_change_nothing(tmp_path, variant, method):
    subject = make_subject(tmp_path, variant)
    with start_ranks(
        subject.drafting(method, collective="gloo"), 2, partial(with_graphs, drafting_at_any_cost)
    ) as group:
        completions = converse(group)
    assert_same(completions, subject.expected)
    assert Oracle(tmp_path).worst_error(completions) < 1e-3
    assert not group.ready.fallbacks and sum(group.load.drafts.accepted_by_position) >= 5


@slow
@pytest.mark.parametrize("variant", ["gemma3", "gemma4", "gemma4-moe", "gpt-oss"])
def test_a_deep_model_of_dummy_weights_passes_its_checks_in_bfloat16(tmp_path, variant):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    heads = {"head_dim": 256} | ({"global_head_dim": 512} if variant.startswith("gemma4") else {})
    config = tiny_config(variant, num_hidden_layers=60, layer_types=kinds * 10, **heads)
    config.save_pretrained(tmp_path)
    settings = LIMITS | {"dtype": "bfloat16", "load_format": "dummy", "kernels": "reference"}
    with start_ranks(EngineConfig(model=str(tmp_path), **settings)) as ranks:
        assert not ranks.ready.fallbacks
        assert len(ranks.generate([PROMPT[:9]], SCORED)[0].token_ids) == SCORED.max_tokens
