"""The oracle is the tensors of a drafter and of a runner that were really built."""

import pytest
import torch

from tests.support.built_models import build_rank, held_bytes
from tests.support.ranks import one_thread
from tests.support.tiny_models import SHAPE, VARIANTS
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.models import read_architecture
from xpuray_worker.models.drafters.assistant import read_assistant
from xpuray_worker.models.drafters.draft_model import read_draft_model
from xpuray_worker.models.drafters.found import with_precision
from xpuray_worker.models.drafters.mtp import read_mtp
from xpuray_worker.models.split import single_stage
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.drafters.building import load_drafter
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.cache_size import cache_layouts
from xpuray_worker.scheduling.sizing import Limits
from xpuray_worker.scheduling.speculation.choice import choose_speculation
from xpuray_worker.scheduling.speculation.memory import speculation_needs

LIMITS = Limits(max_model_len=64, max_num_seqs=4, max_num_batched_tokens=64, block_size=16)
SLABS = 6
INDEX_BYTES = 12 << 10  # small tables of integers, which the slack of a step covers


def tiny(variant):
    return read_architecture(SHAPE | VARIANTS[variant] | {"mtp_num_hidden_layers": 1})


def read_drafter(name, target):
    if name == "assistant":
        own = SHAPE | VARIANTS["gemma4"] | {"hidden_size": 64}
        return read_assistant({"text_config": own, "backbone_hidden_size": target.hidden_size}, target)
    return read_mtp(target) if name == "mtp" else read_draft_model(tiny(name), target)


@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (2, 3)])
@pytest.mark.parametrize(
    ("variant", "drafter", "settings"),
    [
        ("qwen3.5", "mtp", {}),
        ("qwen3.5", "mtp", {"device": "xpu", "kv_cache_dtype": "fp8"}),
        ("qwen3.5-moe", "mtp", {"device": "xpu", "quantization": "sym_int4"}),
        ("llama", "qwen3.5", {"device": "xpu", "enable_lora": True}),
        ("gemma4", "assistant", {}),
        ("gemma4", "assistant", {"device": "xpu"}),
    ],
)
def test_what_a_runner_holds_for_speculation_is_predicted(variant, drafter, settings, rank, world_size):
    config, target, device = EngineConfig(model="m", max_model_len=64, **settings), tiny(variant), Device()
    architecture = read_drafter(drafter, target)
    found = with_precision(config, architecture, None)
    speculation = choose_speculation(config.speculative_config, architecture, LIMITS, 0)
    split = single_stage(target.num_layers, world_size)
    needs = speculation_needs(config, target, found, speculation, LIMITS, split[rank], 2)
    with one_thread():
        model, kernels = build_rank(config, target, rank, world_size, torch.bfloat16)
        loaded = load_drafter(found, model, device, LIMITS)

    def held_and_cache_bytes(models, speculation=None, drafter=None):
        layout = cache_layouts(config, models, LIMITS, 2, split, 0)[rank]
        sizes = {"num_pages": SLABS * layout.groups[0].pages_per_slab, "num_state_slots": SLABS}
        limits = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64, "block_size": 16}
        capacity = Capacity(
            vocab_size=target.vocab_size, groups=layout.groups, speculation=speculation, **sizes, **limits
        )
        runner = Runner(model, kernels, model.parts.collective, device, capacity, layout, drafter)
        return held_bytes(runner), layout.num_bytes(SLABS)

    held, cache = held_and_cache_bytes(
        [target] if architecture.reads else [target, architecture.own], speculation, loaded
    )
    plain_held, plain_cache = held_and_cache_bytes([target])
    more, predicted = held - plain_held, needs.weight_bytes + needs.buffer_bytes + cache - plain_cache
    assert 0 <= more - predicted < INDEX_BYTES


@pytest.mark.parametrize(
    ("settings", "layer", "head"),
    [
        ({"quantization": "sym_int4"}, None, None),
        ({"device": "xpu"}, None, "int4"),
        ({"device": "xpu", "quantization": "fp8"}, None, "int4"),
        ({"device": "xpu", "quantization": "sym_int4"}, "int4", "int4"),
        (
            {"device": "xpu", "speculative_config": {"quantization": "fp8", "draft_lm_head_quantization": "none"}},
            "fp8",
            None,
        ),
    ],
)
def test_a_card_drafts_with_narrow_weights_unless_told_otherwise(settings, layer, head):
    found = with_precision(EngineConfig(model="m", **settings), read_mtp(tiny("qwen3.5")), None)
    assert (found.rounding and found.rounding.kind, found.head_scheme and found.head_scheme.kind) == (layer, head)
