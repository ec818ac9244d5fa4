"""Qwen3-Next: Qwen3.5's layers with experts, whose delta nets have fused projections."""

from collections.abc import Iterable

from xpuray_worker.models.blocks import Layer
from xpuray_worker.models.families.qwen3_5 import read_mixers
from xpuray_worker.models.family import Family
from xpuray_worker.models.fields import Config
from xpuray_worker.models.reading import read_mixtures


def _layers(config: Config) -> Iterable[Layer]:
    return map(Layer, read_mixers(config, is_fused=True), read_mixtures(config))


_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
    "mtp_num_hidden_layers": 1,  # the published checkpoints have the head, and their configs do not say so
}
_LAYER_TYPES = ("full_attention", "linear_attention")
FAMILIES = [Family("Qwen3NextForCausalLM", "qwen3_next", _layers, _DEFAULTS, layer_types=_LAYER_TYPES, norm_offset=1.0)]
