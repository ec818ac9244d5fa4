"""The whole engine on checkpoints that each format's own library wrote, against that library's dequantized weights.

scripts/quantized_fixtures/write makes the fixtures. In each, origin.json says how, and oracle.npz holds what
transformers computes in float32 from the dequantized weights, with activations left unquantized.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.ranks import start_ranks
from tests.support.splits import on_cards
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Sampling

TOLERANCE = 1e-3
FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
QUICK_AT_TWO_RANKS = {"gptq-act-order-moe", "awq", "compressed-fp8-block"}


def worst_error(folder, world_size=1, prepare=None):
    """Over the likeliest tokens and the chosen one at every position of the prompt."""
    with np.load(folder / "oracle.npz") as oracle:
        prompt, expected = oracle["prompt"].tolist(), oracle["logprobs"]
    limits = {"max_model_len": 32, "num_gpu_blocks_override": 4, "block_size": 16, "max_num_seqs": 1}
    config = EngineConfig(model=str(folder), dtype="float32", collective="gloo", max_num_batched_tokens=16, **limits)
    with start_ranks(config, world_size, prepare) as ranks:
        (completion,) = ranks.generate([prompt], Sampling(max_tokens=1, prompt_logprobs=20))
    errors = [
        row[[token, *scores.top_ids]] - [scores.chosen, *scores.top_values]
        for row, token, scores in zip(expected, prompt[1:], completion.prompt_logprobs, strict=True)
    ]
    error = np.abs(errors).max()
    print(f"worst logprob error: {error:.1e}")
    return error


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_shards_for_cards_of_different_sizes_agree_with_the_library(name):
    assert worst_error(FIXTURES / name, 2, partial(on_cards, (12, 48))) < TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_one_rank_agrees_with_the_library(name):
    assert worst_error(FIXTURES / name) < TOLERANCE


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK_AT_TWO_RANKS)) for name in NAMES]
)
def test_two_ranks_agree_with_the_library(name):
    assert worst_error(FIXTURES / name, world_size=2) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "fp4" in name])
def test_three_ranks_agree_with_the_library_in_fp4(name):
    assert worst_error(FIXTURES / name, world_size=3) < TOLERANCE


@pytest.mark.parametrize(("name", "algorithm"), [("tensor", "FP8"), ("channel", "FP8_PER_CHANNEL_PER_TOKEN")])
def test_fp8_in_the_layout_of_modelopt_agrees_with_the_same_numbers_in_another(tmp_path, name, algorithm):
    """Its config is a file of its own, its scales have no spare dimension, and the cache has scales too."""
    folder = shutil.copytree(FIXTURES / f"compressed-fp8-{name}", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    stored = load_file(folder / "model.safetensors")
    tensors = {key: each.float().squeeze() if key.endswith("_scale") else each.clone() for key, each in stored.items()}
    save_file(tensors | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.5)}, folder / "model.safetensors")
    assert worst_error(folder) < TOLERANCE


def off_by_one(packed):
    return packed ^ 0x11111111


def byte_off_by_one(packed):
    return packed ^ 0x01010101


def swap_neighbours(packed):
    pairs = packed.contiguous().view(torch.uint8)
    return (pairs << 4 | pairs >> 4).view(packed.dtype)


def in_order(groups):
    return groups.sort().values


def rotate(scales):
    return scales.flatten().roll(1).view_as(scales)


@pytest.mark.parametrize(
    ("name", "tensor", "mistake"),
    [
        ("gptq-symmetric", "o_proj.qweight", swap_neighbours),
        ("gptq-asymmetric", "down_proj.qzeros", off_by_one),
        ("gptq-act-order", "k_proj.g_idx", in_order),
        ("gptq-v2", "up_proj.qzeros", off_by_one),
        ("gptq-8-bit", "down_proj.qzeros", byte_off_by_one),
        ("gptq-act-order-moe", "experts.2.down_proj.g_idx", in_order),
        ("awq", "v_proj.qzeros", swap_neighbours),
        ("awq-moe", "experts.1.up_proj.qzeros", off_by_one),
        ("auto-round-awq-packing", "q_proj.qzeros", off_by_one),
        ("auto-round-mixed", "k_proj.scales", rotate),
        ("compressed-w4a16-asymmetric", "gate_proj.weight_zero_point", off_by_one),
        ("compressed-w4a16-act-order", "o_proj.weight_g_idx", in_order),
        ("compressed-w4a16-qwen3.5", "in_proj_z.weight_zero_point", swap_neighbours),
        ("compressed-fp8-block", "down_proj.weight_scale", rotate),
        ("fp8-block-moe", "experts.0.gate_proj.weight_scale_inv", rotate),
    ],
)
def test_a_wrong_zero_order_or_scale_in_one_matrix_misses_by_far(tmp_path, name, tensor, mistake):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    tensors = load_file(FIXTURES / name / "model.safetensors")
    (key,) = (key for key in tensors if key.endswith(tensor))
    save_file(tensors | {key: mistake(tensors[key])}, folder / "model.safetensors")
    assert worst_error(folder) > 30 * TOLERANCE
