"""Gemma 4 with experts as quantizers write it: under its multimodal names, expert by expert, beside a plain tower."""

from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from tests.support.image_requests import Illustrated
from tests.support.ranks import start_ranks
from tests.support.tiny_models import edit_config
from tests.support.tiny_vision import make_vision_checkpoint
from tests.workers.engine.test_images import GREEDY, ONE, TOLERANCE, config_for
from tests.workers.loading.quantization.hand_packed import awq, compressed, compressed_config, fp4, gptq, gptq_config

EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 160}
FORMATS = {  # groups of 64 divide neither the hidden size nor an expert's width, as those of 128 do not in the 26B
    "gptq": (gptq_config(group_size=64), partial(gptq, group=64)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32}, partial(awq, group=32)),
    "compressed-tensors": (compressed_config(strategy="group", group_size=32), partial(compressed, group=32)),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.vision_tower*"]},
        partial(fp4, group=16, names=("weight", "weight_scale_2")),
    ),
}


def quantize(folder, model, pack):
    """Gives the checkpoint and transformers' model the same new projections."""
    stored, matrices = load_file(folder / "model.safetensors"), {}
    for name, weight in model.named_parameters():
        module, _, last = name.rpartition(".")
        if last in ("gate_up_proj", "down_proj"):
            for index, expert in enumerate(weight.data):
                parts = last.removesuffix("_proj").split("_")
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    matrices[f"{module}.{index}.{part}_proj"] = matrix
            del stored[name]
        elif "language_model" in name and module.endswith("_proj"):
            matrices[module] = weight.data
            del stored[name]
    for seed, (module, matrix) in enumerate(matrices.items()):
        packed = pack(tuple(matrix.shape), seed=seed)
        matrix.copy_(packed.matrix)
        stored |= {f"{module}.{key}": each.contiguous() for key, each in packed.tensors.items()}
    save_file(stored, folder / "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(("method", "ranks"), [("gptq", 2), ("awq", 1), ("compressed-tensors", 1), ("modelopt", 1)])
def test_a_prompt_with_an_image_gives_the_logprobs_of_the_dequantized_model(tmp_path, method, ranks):
    quantization, pack = FORMATS[method]
    model = make_vision_checkpoint(tmp_path, "gemma4", intermediate_size=160, **EXPERTS)
    quantize(tmp_path, model, pack)
    edit_config(tmp_path, quantization_config=quantization)
    subject = Illustrated("gemma4", tmp_path, model)
    with start_ranks(config_for(tmp_path), ranks) as group:
        assert (group.ready.quantization, group.ready.fallbacks) == (method, [])
        assert subject.worst_error(subject.generate(group, [ONE], GREEDY)) < TOLERANCE
