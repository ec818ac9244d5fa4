"""The oracle is the tensors of a drafter and of a runner that were really built."""

import pytest
import torch
from msgspec.structs import replace

from tests.support.built_models import build_rank, held_bytes
from tests.support.ranks import one_thread
from tests.support.tiny_models import SHAPE, VARIANTS
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.models import read_architecture
from xpuray_worker.models.drafters.draft_model import read_draft_model
from xpuray_worker.models.drafters.found import with_precision
from xpuray_worker.models.drafters.mtp import read_mtp
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.drafters.building import load_drafter
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.sizing import Limits
from xpuray_worker.scheduling.speculation.choice import choose_speculation
from xpuray_worker.scheduling.speculation.memory import speculation_needs

LIMITS = Limits(max_model_len=64, max_num_seqs=4, max_num_batched_tokens=64, block_size=16)
PAGES, SLOTS = 9, 6  # with the spare ones
INDEX_BYTES = 12 << 10  # small tables of integers, which the slack of a step covers


def tiny(variant):
    return read_architecture(SHAPE | VARIANTS[variant] | {"mtp_num_hidden_layers": 1})


@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (2, 3)])
@pytest.mark.parametrize(
    ("variant", "drafter", "settings"),
    [
        ("qwen3.5", "mtp", {}),
        ("qwen3.5", "mtp", {"device": "xpu", "kv_cache_dtype": "fp8"}),
        ("qwen3.5-moe", "mtp", {"device": "xpu", "quantization": "sym_int4"}),
        ("llama", "qwen3.5", {"device": "xpu", "enable_lora": True}),
    ],
)
def test_what_a_runner_holds_for_speculation_is_predicted(variant, drafter, settings, rank, world_size):
    config, target, device = EngineConfig(model="m", max_model_len=64, **settings), tiny(variant), Device()
    architecture = read_mtp(target) if drafter == "mtp" else read_draft_model(tiny(drafter), target)
    found = with_precision(config, architecture, None)
    speculation = choose_speculation(config.speculative_config, architecture, LIMITS, 0)
    needs = speculation_needs(config, target, found, speculation, LIMITS, target.shard(rank, world_size), 2)
    sizes = {"num_pages": PAGES - 1, "num_state_slots": SLOTS - 1, "vocab_size": target.vocab_size}
    plain = Capacity(max_model_len=64, max_num_seqs=4, max_num_batched_tokens=64, block_size=16, **sizes)
    with one_thread():
        model, kernels = build_rank(config, target, rank, world_size, torch.bfloat16)
        loaded = load_drafter(found, model, device, LIMITS)
    group = model, kernels, model.parts.collective, device
    more = held_bytes(Runner(*group, replace(plain, speculation=speculation), loaded)) - held_bytes(
        Runner(*group, plain)
    )
    predicted = needs.weight_bytes + needs.buffer_bytes + PAGES * needs.page_bytes + SLOTS * needs.slot_bytes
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
