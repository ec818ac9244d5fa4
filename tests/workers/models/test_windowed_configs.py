"""Configs of Gemma and gpt-oss, against the models that transformers builds from them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.workers.models.test_families import as_transformers_reads, stored_shapes, with_text
from xpuray.hardware.planning.estimate import estimate
from xpuray.hardware.planning.hardware import PRODUCTS
from xpuray_kernels.autotune.trial.records import AttentionShapes, ExpertShapes
from xpuray_kernels.ops.quantized import Format
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.dtypes import choose_dtype_name
from xpuray_worker.engine.kernel_shapes import kernel_shapes, with_options
from xpuray_worker.layers.rotary import rotation_table
from xpuray_worker.models import read_architecture
from xpuray_worker.models.blocks import Mixture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.cache_size import cache_layouts
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.sizing import choose_limits

GEMMA4_31B = {
    "architectures": ["Gemma4ForConditionalGeneration"],
    "model_type": "gemma4",
    "text_config": {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_hidden_layers": 60,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
    },
}
GEMMA4_26B = with_text(
    GEMMA4_31B,
    hidden_size=2816,
    intermediate_size=2112,
    num_hidden_layers=30,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_global_key_value_heads=2,
    enable_moe_block=True,
    num_experts=128,
    top_k_experts=8,
    moe_intermediate_size=704,
)
GEMMA3_4B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
CONFIGS = {
    "gemma-4-31b": GEMMA4_31B,
    "gemma-4-26b-a4b": GEMMA4_26B,
    "values of their own, and a last layer that is made full": with_text(
        GEMMA4_31B, attention_k_eq_v=False, num_hidden_layers=8, use_bidirectional_attention=None
    ),
    "unified": {"model_type": "gemma4_unified_text", "num_hidden_layers": 6},
    "gemma-3-4b": GEMMA3_4B,
    "older fields": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 4,
        "sliding_window_pattern": 2,
        "rope_theta": 5e5,
        "rope_local_base_freq": 2e4,
        "query_pre_attn_scalar": 168,
    },
    "gpt-oss-20b": GPT_OSS_20B,
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_config_describes_the_model_that_transformers_builds(config):
    ours, theirs = read_architecture(config), as_transformers_reads(config).get_text_config()
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(theirs)
    assert (ours.name, ours.tied_embeddings) == (type(whole).__name__, theirs.tie_word_embeddings)
    assert (ours.vocab_size, ours.hidden_size) == whole.lm_head.weight.shape
    assert (ours.max_context, ours.norm_eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)
    stored = {name: tuple(each.shape) for name, each in whole.model.layers.state_dict(prefix="model.layers.").items()}
    assert stored_shapes(ours) == {name: shape for name, shape in stored.items() if ".experts." not in name}
    for layer, built in zip(ours.layers.values(), whole.model.layers, strict=True):
        mixer, attention = layer.mixer, built.self_attn
        assert (mixer.scale or mixer.head_size**-0.5, mixer.window) == (attention.scaling, attention.sliding_window)

    rotary, positions = type(whole.model.rotary_emb)(theirs), torch.arange(0, 4000, 97)
    kinds = {kind: layer.mixer.rope for kind, layer in zip(theirs.layer_types, ours.layers.values(), strict=True)}
    for kind, rope in kinds.items():
        turns = rotary(torch.zeros(1), positions[None], *[kind] * ours.name.startswith("Gemma"))
        expected = torch.cat([each[0, :, : rope.size // 2] for each in turns], -1)
        torch.testing.assert_close(rotation_table(rope, 4000)[positions], expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_config_means_the_same_after_transformers_has_saved_it(config):
    assert read_architecture(json.loads(as_transformers_reads(config).to_json_string())) == read_architecture(config)


def test_only_the_windows_of_gemma_4_see_whole_images():
    layers = read_architecture(GEMMA4_31B).layers.values()
    assert [layer.mixer.sees_whole_images for layer in layers] == ([True] * 5 + [False]) * 10
    assert not read_architecture(with_text(GEMMA4_31B, use_bidirectional_attention=None)).sees_whole_images


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (with_text(GEMMA4_31B, hidden_size_per_layer_input=256), "hidden_size_per_layer_input.*E2B"),
        (with_text(GEMMA4_31B, num_kv_shared_layers=20), "num_kv_shared_layers.*E2B"),
        (with_text(GEMMA4_31B, use_bidirectional_attention="all"), "both directions"),
        (with_text(GEMMA4_31B, hidden_activation="gelu"), "'gelu'.*gelu_pytorch_tanh"),
        (with_text(GEMMA4_31B, per_layer_config={"5": {"intermediate_size": 8}}), "intermediate_size"),
        (with_text(GEMMA4_31B, num_global_key_value_heads=5), "32 query heads"),
        (with_text(GEMMA4_31B, sliding_window=None), "no window"),
        (with_text(GEMMA4_31B, rope_parameters={"rope_type": "yarn", "factor": 2}), "rope_parameters"),
        (with_text(GEMMA4_26B, top_k_experts=129), "129 experts out of 128"),
        (with_text(GEMMA4_26B, num_experts=None), "num_experts"),
        (with_text(GEMMA3_4B, use_bidirectional_attention=True), "both directions"),
        (GPT_OSS_20B | {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        (GPT_OSS_20B | {"num_experts_per_tok": 33}, "33 experts out of 32"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(config, named):
    with pytest.raises(ConfigError, match=named):
        read_architecture(config)


def test_gemma_avoids_float16():
    def chosen(config, wanted="auto", has_bfloat16=True):
        model = read_architecture(config | {"dtype": "float16"})
        limits = {"has_bfloat16": has_bfloat16, "overflows_float16": model.overflows_float16}
        return choose_dtype_name(wanted, model.checkpoint_dtype, "xpu", **limits)

    assert [chosen(each) for each in (GEMMA3_4B, GEMMA4_31B, GPT_OSS_20B)] == ["bfloat16", "bfloat16", "float16"]
    assert [chosen(each, has_bfloat16=False) for each in (GEMMA3_4B, GEMMA4_31B)] == ["float32", "float16"]
    with pytest.raises(ConfigError, match="too large for float16"):
        chosen(GEMMA3_4B, "float16")


@pytest.mark.parametrize("world_size", range(1, 9))
def test_experts_of_4_bit_floats_are_split_between_groups(world_size):
    for model in map(read_architecture, (GPT_OSS_20B, GEMMA4_26B)):
        (mixture,) = model.blocks_of(Mixture)
        assert not any(len(mixture.columns(model.shard(rank, world_size))) % 32 for rank in range(world_size))


def test_the_trial_is_told_every_kind_of_attention_and_of_experts():
    def shapes(config, has_images):
        model = read_architecture(config)
        plain = kernel_shapes(model, model.shard(1, 2), torch.bfloat16, 64, True, has_images)
        scheme = read_scheme(model.quantization_config, None)
        return with_options(plain, scheme, 0, has_fp8_cache=False, architecture=model)

    gemma = shapes(GEMMA4_26B, True)
    assert gemma.attentions == (AttentionShapes(8, 4, 256, 1024, has_visible_ends=True), AttentionShapes(8, 1, 512))
    assert (gemma.activation, gemma.logit_cap, gemma.has_sandwich_norms) == ("gelu_tanh", 30, True)
    assert gemma.experts == ExpertShapes(128, 8, 320, "gelu_tanh", has_scales=True)
    assert not shapes(GEMMA4_26B, False).attentions[0].has_visible_ends

    packing = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    oss = shapes(GPT_OSS_20B | {"quantization_config": packing}, True)
    assert oss.attentions == tuple(AttentionShapes(32, 4, 64, window, has_sinks=True) for window in (128, None))
    assert oss.experts == ExpertShapes(32, 4, 1472, "clamped_swiglu", True, weight_format=Format("mxfp4", 32))
    assert "quantized" not in oss.operations


WINDOWS_NEED = 2 * 2 * (10 * 4 * 512 * 131072 + 50 * 16 * 256 * 1024)  # 11.6 GB


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_gemma_4_at_128k_holds_within_a_tenth_of_what_its_windows_need(world_size):
    config, model = EngineConfig(model="m", device="xpu", max_model_len=131072), read_architecture(GEMMA4_31B)
    limits = choose_limits(config, model, 32 << 30)
    layouts = cache_layouts(config, [model], limits, 2, single_stage(60, world_size), 32 << 30)
    pages = [(pages_for(each.window or 131072, limits.block_size), each.pages_per_slab) for each in layouts[0].groups]
    slabs = sum(-(-count // per_slab) for count, per_slab in pages)
    assert WINDOWS_NEED <= sum(layout.num_bytes(slabs) for layout in layouts) < 1.1 * WINDOWS_NEED


def test_a_tenth_more_than_the_windows_need_also_holds_a_step():
    config = EngineConfig(model="m", device="xpu", max_model_len=131072, kv_cache_memory_bytes=int(0.55 * WINDOWS_NEED))
    assert not estimate(
        config.replace(quantization="sym_int4"), read_architecture(GEMMA4_31B), [PRODUCTS["B70"]] * 2, 1
    ).problem


@pytest.mark.parametrize("config", [GEMMA4_31B, GEMMA4_26B, GEMMA3_4B, GPT_OSS_20B])
def test_each_can_be_planned(config):
    settings = EngineConfig(model="m", device="xpu", max_model_len=131072)
    assert not estimate(settings, read_architecture(config), [PRODUCTS["B70"]] * 4, 131072).problem
