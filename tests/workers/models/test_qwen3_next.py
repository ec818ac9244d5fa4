"""What Qwen3-Next adds: delta nets with fused projections, and a head for drafts that its config does not declare."""

import json
import shutil

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.support.adapters import AdapterOracle, make_adapter
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from tests.workers.loading.quantization import hand_packed
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_worker.protocol.messages import Sampling

LIMITS = {"dtype": "float32", "max_model_len": 64, "max_num_batched_tokens": 24, "max_num_seqs": 2}
SCORED = Sampling(max_tokens=4, logprobs=3, prompt_logprobs=3)


@pytest.mark.parametrize("world_size", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_logprobs_match_transformers_and_with_an_adapter_peft(tmp_path, world_size):
    base = make_checkpoint(tmp_path / "base", "qwen3-next")
    adapter = make_adapter(tmp_path / "a", base, target_modules=["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"])
    settings = parse_settings({"model": str(base), "enable_lora": True, "lora_modules": {"a": adapter}, **LIMITS})
    with start_ranks(settings.engine_config("cpu"), world_size) as ranks:
        served = AdapterRegistry(settings, ranks.spool).find("a")
        for digest, oracle in ((None, Oracle(base)), (served.adapter.digest, AdapterOracle(base, adapter))):
            assert oracle.worst_error(ranks.generate([random_prompt(50)], replace(SCORED, adapter=digest))) < 1e-3


@pytest.mark.slow
def test_a_head_in_the_checkpoint_drafts(tmp_path):
    folder, donor = make_checkpoint(tmp_path / "a", "qwen3-next"), tmp_path / "donor"
    tensors = load_file(make_checkpoint(donor, "qwen3.5-moe-published") / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if name.startswith("mtp.")}, folder / "mtp.safetensors")
    asked = {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}
    settings = parse_settings({"model": str(folder), "speculative_config": asked, **LIMITS})
    with start_ranks(settings.engine_config("cpu")) as ranks:
        completions = ranks.generate([random_prompt(20)], replace(SCORED, max_tokens=40))
    assert not ranks.ready.fallbacks and ranks.load.drafts.num_drafts
    assert Oracle(folder).worst_error(completions) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantization", "pack", "world_size"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, lambda shape: hand_packed.awq(shape, 32), 3),
        (hand_packed.gptq_config(4, 32, desc_act=True), lambda shape: hand_packed.gptq(shape, 4, 32, act_order=1), 2),
        (
            {"quant_method": "fp8", "weight_block_size": [32, 32]},
            lambda shape: hand_packed.fp8(shape, (32, 32), "weight_scale_inv"),
            1,
        ),
    ],
    ids=["awq", "gptq", "fp8"],
)
def test_quantized_fused_projections_give_what_their_matrices_give(tmp_path, quantization, pack, world_size):
    plain = make_checkpoint(tmp_path / "plain", "qwen3-next")
    packed = shutil.copytree(plain, tmp_path / "packed")
    meant = {name: each.clone() for name, each in load_file(plain / "model.safetensors").items()}
    stored = dict(meant)
    for module in [name.removesuffix(".weight") for name in meant if "in_proj" in name]:
        made = pack(stored.pop(f"{module}.weight").shape)
        gain = 2.0 ** -int((made.matrix.std() * made.matrix.shape[1] ** 0.5).log2())
        meant[f"{module}.weight"] = (made.matrix * gain).float()
        for key, each in made.tensors.items():
            stored[f"{module}.{key}"] = (each.float() * gain if "scale" in key else each).contiguous()
    assert len(stored) > len(meant)
    save_file(meant, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    with start_ranks(parse_settings({"model": str(packed), **LIMITS}).engine_config("cpu"), world_size) as ranks:
        assert Oracle(plain).worst_error(ranks.generate([random_prompt(50)], SCORED)) < 1e-3
