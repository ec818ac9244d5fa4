"""What Qwen3-Next adds: delta nets with fused projections, and a head for drafts that its config does not declare."""

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from tests.support.adapters import AdapterOracle, make_adapter
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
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
