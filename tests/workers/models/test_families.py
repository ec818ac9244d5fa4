"""Configs of expert and hybrid models, against the models that transformers builds from them."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import SHAPES
from xpuray_worker.config import ConfigError
from xpuray_worker.layers.rotary import rotation_table
from xpuray_worker.models import read_architecture
from xpuray_worker.models.blocks import MLP, Attention, DeltaNet, Mixture

MROPE = {
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
    "partial_rotary_factor": 0.25,
    "rope_theta": 10000000,
    "rope_type": "default",
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
QWEN3_5_TEXT = {
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": MROPE,
    "vocab_size": 248320,
}
QWEN3_5_27B = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "tie_word_embeddings": False,
    "text_config": {
        **QWEN3_5_TEXT,
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
        "linear_num_value_heads": 48,
        "num_attention_heads": 24,
        "num_hidden_layers": 64,
        "num_key_value_heads": 4,
    },
    "vision_config": {"depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh"},
}
QWEN3_5_35B = {
    **QWEN3_5_27B,
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "text_config": {
        **QWEN3_5_TEXT,
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 10,
        "linear_num_value_heads": 32,
        "moe_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    },
}
QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "decoder_sparse_step": 1,
    "head_dim": 128,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "max_position_embeddings": 40960,
    "mlp_only_layers": [],
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "rope_scaling": None,
    "rope_theta": 1000000.0,
    "sliding_window": None,
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 5, "num_hidden_layers": 8}


def with_text(config, **fields):
    return config | {"text_config": config["text_config"] | fields}


CONFIGS = {
    "qwen3.5-27b": QWEN3_5_27B,
    "qwen3.5-35b-a3b": QWEN3_5_35B,
    "qwen3-30b-a3b": QWEN3_30B,
    "yarn": with_text(QWEN3_5_27B, rope_parameters=MROPE | YARN, num_hidden_layers=4, layer_types=None),
    **{name: {"model_type": name} for name in ("mixtral", "qwen2_moe", "qwen3_moe")},
    **{name: {"model_type": name} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    "interval": {"model_type": "qwen3_5_text", "num_hidden_layers": 7, "full_attention_interval": 3},
    "no delta net": {"model_type": "qwen3_5_text", "num_hidden_layers": 2, "full_attention_interval": 1},
    "half rotated": {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "partial_rotary_factor": 0.5},
    "dense layers": {"model_type": "qwen2_moe", **WINDOWED, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "no bias": {"model_type": "qwen2_moe", "num_hidden_layers": 2, "qkv_bias": False, "norm_topk_prob": True},
    "no experts": {"model_type": "qwen3_moe", "num_hidden_layers": 2, "mlp_only_layers": [0, 1]},
    "windowed qwen3": {"model_type": "qwen3_moe", **WINDOWED, "attention_bias": True},
    "windowed mixtral": {"model_type": "mixtral", **WINDOWED, "num_local_experts": 6, "intermediate_size": 512},
}


def as_transformers_reads(config):
    return AutoConfig.for_model(**copy.deepcopy(config))


def feed_forward_of(mlp):
    if not hasattr(mlp, "experts"):
        return MLP(*mlp.down_proj.weight.shape)
    count, hidden, width = mlp.experts.down_proj.shape
    shared = MLP(*mlp.shared_expert.down_proj.weight.shape, is_expert=True) if hasattr(mlp, "shared_expert") else None
    normalizes = getattr(mlp.gate, "norm_topk_prob", True)  # routers without the option always do
    return Mixture(hidden, count, mlp.gate.top_k, width, normalizes, shared)


def stored_shapes(architecture):
    shapes = {}
    for tensors in architecture.tensors():
        shapes |= {
            part.name: part.shape for each in (*tensors.matmuls, *tensors.plain.values()) for part in each.slices
        }
        biased = [part for each in tensors.matmuls if each.has_bias for part in each.slices]
        shapes |= {f"{part.module}.bias": part.shape[:1] for part in biased}
    return shapes


def delta_net_of(net):
    sizes = net.head_k_dim, net.head_v_dim, net.conv_kernel_size
    return DeltaNet(net.hidden_size, net.num_k_heads, net.num_v_heads, *sizes)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_config_describes_the_model_that_transformers_builds(config):
    ours, theirs = read_architecture(config), as_transformers_reads(config).get_text_config()
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(theirs)
    layers = whole.model.layers
    assert (ours.name, ours.num_layers) == (type(whole).__name__, len(layers))
    assert (ours.vocab_size, ours.hidden_size) == whole.lm_head.weight.shape
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * len(layers)
    for (mixer, feed_forward, *_), layer, kind in zip(ours.layers.values(), layers, kinds, strict=True):
        assert feed_forward == feed_forward_of(layer.mlp)
        if hasattr(layer, "linear_attn"):
            assert mixer == delta_net_of(layer.linear_attn)
            continue
        attention = layer.self_attn
        assert isinstance(mixer, Attention)
        assert (mixer.head_size, mixer.qk_norm) == (attention.head_dim, hasattr(attention, "q_norm"))
        assert mixer.window == (getattr(theirs, "sliding_window", None) if kind == "sliding_attention" else None)
    described = {name: tuple(each.shape) for name, each in whole.model.layers.named_parameters("model.layers")}
    assert stored_shapes(ours) == {name: shape for name, shape in described.items() if ".experts." not in name}
    assert ours.norm_eps == theirs.rms_norm_eps
    assert ours.norm_offset + type(whole.model.norm)(1).weight.item() == 1  # a new norm changes no scale

    positions = torch.arange(0, 4000, 97)
    cos, sin = type(whole.model.rotary_emb)(theirs)(torch.zeros(1), positions[None])
    assert ours.ropes[0].size == cos.shape[-1]
    expected = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)
    torch.testing.assert_close(rotation_table(*ours.ropes, 4000)[positions], expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_config_means_the_same_after_transformers_5_has_saved_it(config):
    assert read_architecture(json.loads(as_transformers_reads(config).to_json_string())) == read_architecture(config)


@pytest.mark.parametrize("name", ["qwen3.5-27b", "qwen3.5-35b-a3b", "qwen3-30b-a3b"])
def test_the_benchmarks_use_the_published_shapes(name):
    assert read_architecture(SHAPES[name]) == read_architecture(CONFIGS[name])


@pytest.mark.parametrize("fields", [{"rope_parameters": MROPE | YARN}, {"rope_scaling": YARN}])
def test_yarn_stretches_the_context_and_keeps_the_base_and_the_rotated_part(fields):
    ours = read_architecture(with_text(QWEN3_5_27B, **fields))
    assert (ours.max_context, ours.ropes[0].theta, ours.ropes[0].size) == (1048576, 1e7, 64)


@pytest.mark.parametrize("place", [lambda config, **fields: config | fields, with_text], ids=["outside", "inside"])
def test_tying_dtype_and_quantization_are_found_on_either_side_of_text_config(place):
    scheme = {"quant_method": "awq", "bits": 4}
    ours = read_architecture(place(QWEN3_5_27B, tie_word_embeddings=True, dtype="float16", quantization_config=scheme))
    assert (ours.tied_embeddings, ours.checkpoint_dtype, ours.quantization_config) == (True, "float16", scheme)
    plain = read_architecture(QWEN3_5_27B)
    assert (plain.tied_embeddings, plain.checkpoint_dtype, plain.quantization_config) == (False, "bfloat16", None)


def test_a_model_stripped_of_its_vision_tower_may_keep_its_text_config():
    stripped = {"architectures": ["Qwen3_5ForCausalLM"], "text_config": QWEN3_5_27B["text_config"]}
    assert read_architecture(stripped) == read_architecture(QWEN3_5_27B)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (QWEN3_30B | {"num_experts_per_tok": 129}, "129 experts out of 128"),
        (QWEN3_30B | {"num_local_experts": 64}, "num_local_experts and num_experts"),
        (QWEN3_30B | {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        (QWEN3_30B | {"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        (QWEN3_5_27B | {"rope_scaling": YARN}, "rope_scaling outside text_config"),
        (QWEN3_5_27B | {"text_config": "small"}, "text_config"),
        ({"architectures": ["Qwen3_5ForConditionalGeneration"]}, "no text_config"),
        (with_text(QWEN3_5_27B, attn_output_gate=False), "attn_output_gate"),
        (with_text(QWEN3_5_27B, output_gate_type="sigmoid"), "output_gate_type 'sigmoid'"),
        (with_text(QWEN3_5_27B, linear_num_value_heads=40), "40 delta-net value heads.*16 key heads"),
        (with_text(QWEN3_5_27B, linear_conv_kernel_dim=1), "linear_conv_kernel_dim"),
        (with_text(QWEN3_5_27B, layer_types=["sliding_attention"] * 64), "no sliding_attention"),
        (with_text(QWEN3_5_27B, layer_types=["linear_attention"] * 64), "no full_attention"),
        (with_text(QWEN3_5_27B, head_dim=20), "0.25 of each head of size 20"),
        (with_text(QWEN3_5_27B, rope_parameters=MROPE | {"partial_rotary_factor": 2}), "partial_rotary_factor"),
        ({"architectures": ["NemotronHForCausalLM"]}, "Qwen3_5MoeForConditionalGeneration"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(config, named):
    with pytest.raises(ConfigError, match=named):
        read_architecture(config)
