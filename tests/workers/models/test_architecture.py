import copy
import json

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from xpuray_worker.config import ConfigError
from xpuray_worker.layers.rotary import rotation_table
from xpuray_worker.models import FAMILIES, read_architecture

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
WINDOWED = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 30}

# In the form that transformers 4 wrote, each with the context that it allows.
PUBLISHED = {
    "bare llama": ({"model_type": "llama"}, 2048),
    "bare mistral": ({"model_type": "mistral"}, 131072),
    "bare qwen2": ({"model_type": "qwen2"}, 32768),
    "bare qwen3": ({"model_type": "qwen3", "hidden_size": 1024}, 32768),
    "llama3": (
        {
            "model_type": "llama",
            "rope_theta": 500000.0,
            "rope_scaling": LLAMA3,
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "torch_dtype": "bfloat16",
        },
        131072,
    ),
    "linear": ({"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4}}, 8192),
    "yarn": ({"model_type": "qwen3", "rope_theta": 1000000, "rope_scaling": YARN}, 131072),
    "yarn of the whole context": ({"model_type": "llama", "rope_scaling": {"type": "yarn", "factor": 2.0}}, 4096),
    "yarn with mscale": ({"model_type": "qwen2", "rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 0.7}}, 131072),
    "null scaling": ({"model_type": "llama", "rope_scaling": None, "tie_word_embeddings": True}, 2048),
    "null window": ({"model_type": "mistral", "sliding_window": None, "head_dim": 64}, 131072),
    "unused window": ({"model_type": "qwen2", **WINDOWED, "use_sliding_window": False}, 32768),
    "window on the last layers": ({"model_type": "qwen2", **WINDOWED, "num_key_value_heads": None}, 32768),
}


def as_transformers_reads(config):
    return AutoConfig.for_model(**copy.deepcopy(config))


@pytest.mark.parametrize(("config", "max_context"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_published_config_means_what_it_means_to_transformers(config, max_context):
    ours, theirs = read_architecture(config), as_transformers_reads(config)
    assert ours.max_context == max_context
    assert (ours.num_layers, ours.hidden_size) == (theirs.num_hidden_layers, theirs.hidden_size)
    attention, mlp, *_ = ours.layers["model.layers.0"]
    assert (attention.num_heads, attention.num_kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
    assert (mlp.width, ours.vocab_size) == (theirs.intermediate_size, theirs.vocab_size)
    assert (ours.norm_eps, ours.tied_embeddings) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
    assert attention.head_size == getattr(theirs, "head_dim", theirs.hidden_size // theirs.num_attention_heads)
    assert ours.checkpoint_dtype == config.get("torch_dtype")
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * ours.num_layers
    window = getattr(theirs, "sliding_window", None)
    windows = [layer.mixer.window for layer in ours.layers.values()]
    assert windows == [window if kind == "sliding_attention" else None for kind in kinds]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_means_the_same_after_transformers_5_has_saved_it(name):
    config, _ = PUBLISHED[name]
    saved = json.loads(as_transformers_reads(config).to_json_string())
    assert "rope_parameters" in saved
    assert read_architecture(saved) == read_architecture(config)


@pytest.mark.parametrize("name", PUBLISHED)
def test_rotations_are_those_of_transformers_to_the_end_of_the_context(name):
    config, max_context = PUBLISHED[name]
    positions = torch.arange(max_context - 1, 0, -97)
    cos, sin = LlamaRotaryEmbedding(as_transformers_reads(config))(torch.zeros(1), positions[None])
    expected = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)
    table = rotation_table(*read_architecture(config).ropes, max_context)
    torch.testing.assert_close(table[positions], expected, atol=2e-4, rtol=0)


def test_scaling_added_by_hand_to_a_saved_config_keeps_its_base():
    saved = {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    architecture = read_architecture(saved | {"rope_scaling": YARN})
    assert (architecture.ropes[0].theta, architecture.max_context) == (1e6, 131072)


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"},
        {"architectures": ["LlamaForSequenceClassification"], "model_type": "llama"},
        {"model_type": "gpt2"},
        {},
    ],
)
def test_an_unknown_architecture_is_refused_with_the_known_ones(config):
    with pytest.raises(ConfigError, match=", ".join(FAMILIES)):
        read_architecture(config)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic.*llama3, yarn"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "each type of layer"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": {"factor": 4.0}}, "rope_type"),
        ({"rope_theta": 1}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"num_key_value_heads": 5}, "32 query heads.*5 key-value"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 32"),
        ({"layer_types": ["sliding_attention"] * 32}, "no window"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(fields, named):
    with pytest.raises(ConfigError, match=named):
        read_architecture({"architectures": ["Qwen3ForCausalLM"], **fields})
