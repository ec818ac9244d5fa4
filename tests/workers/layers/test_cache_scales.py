"""Keys and values far outside FP8's range, which only the checkpoint's scales bring back into it."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import make_adapter
from tests.support.built_models import build_rank
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_worker.config import EngineConfig
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models import read_architecture
from xpuray_worker.protocol.messages import Sampling

FIXTURES = Path(__file__).parents[1] / "loading/quantization/fixtures"
KEY_GAIN, VALUE_GAIN = 2.0**11, 2.0**-13
MODELOPT, COMPRESSED = ("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for attention in [name.removesuffix("o_proj.weight") for name in tensors if name.endswith("o_proj.weight")]:
        own = {name.removeprefix(attention): each for name, each in tensors.items() if name.startswith(attention)}
        tensors |= {attention + name: each for name, each in (change(own) or {}).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def stretch(own):
    """The model computes the same."""
    if "qkv_proj.weight" in own:
        queries = own["o_proj.weight"].shape[1]
        own["q_proj.weight"], rest = own["qkv_proj.weight"].tensor_split([queries])
        own["k_proj.weight"], own["v_proj.weight"] = rest.chunk(2)
    last = "norm" if "k_norm.weight" in own else "proj"
    gains = {f"q_{last}": 1 / KEY_GAIN, f"k_{last}": KEY_GAIN, "v_proj": VALUE_GAIN, "o_proj.weight": 1 / VALUE_GAIN}
    for name, tensor in own.items():
        tensor *= next((gain for start, gain in gains.items() if name.startswith(start)), 1)


def add_scales(folder, names, key, value):
    rewrite(folder, lambda _: dict(zip(names, map(torch.tensor, (key, value)), strict=True)))


def run(folder, world_size=1, **settings):
    limits = {"max_model_len": 48, "num_gpu_blocks_override": 16, "block_size": 16, "max_num_seqs": 1}
    settings = {"kv_cache_dtype": "fp8", "collective": "gloo", "max_num_batched_tokens": 16, **limits, **settings}
    parsed = parse_settings({"model": str(folder), "dtype": "float32", **settings})
    with start_ranks(parsed.engine_config("cpu"), world_size) as ranks:
        registry = AdapterRegistry(parsed, ranks.spool)
        adapter = registry.find("a").adapter.digest if parsed.enable_lora else None
        sampling = Sampling(max_tokens=2, logprobs=0, prompt_logprobs=0, adapter=adapter)
        (completion,) = ranks.generate([random_prompt(30)], sampling)
        return completion, ranks.ready


def logprobs(folder, **settings):
    return torch.tensor([each.chosen for each in run(folder, **settings)[0].prompt_logprobs])


@pytest.mark.parametrize(
    ("variant", "names", "settings"),
    [
        ("llama-biases-tied", MODELOPT, {}),
        ("qwen3", COMPRESSED, {"quantization": "fp8"}),
        pytest.param("phi3", COMPRESSED, {"world_size": 2}, marks=pytest.mark.slow),
        pytest.param("gpt-oss", MODELOPT, {}, marks=pytest.mark.slow),
    ],
)
def test_the_cache_holds_what_it_would_for_the_model_unstretched(tmp_path, variant, names, settings):
    expected = logprobs(make_checkpoint(tmp_path, variant), **settings)
    rewrite(tmp_path, stretch)
    assert (logprobs(tmp_path, **settings) - expected).abs().mean() > 0.1
    add_scales(tmp_path, names, 0.7 * KEY_GAIN, 0.9 * VALUE_GAIN)
    torch.testing.assert_close(logprobs(tmp_path, **settings), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["gemma4", pytest.param("qwen3.5", marks=pytest.mark.slow)])
def test_norms_take_the_scales_and_the_model_stays_near_transformers(tmp_path, variant):
    oracle = Oracle(make_checkpoint(tmp_path, variant))
    usual = oracle.errors(run(tmp_path)[0]).mean()
    add_scales(tmp_path, COMPRESSED, 0.1, 0.03)
    assert oracle.errors(run(tmp_path)[0]).mean() < 1.5 * usual


@pytest.mark.parametrize("name", ["modelopt-nvfp4-qwen3.5", "compressed-nvfp4-moe"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1 / 64), (torch.float16, 1 / 16)])
def test_the_scales_that_libraries_write_are_found(name, dtype, scale):
    """Theirs are between 0.011 and 0.015."""
    architecture, outputs = read_architecture(read_config(FIXTURES / name)), []
    for cache in ("auto", "fp8"):
        config = EngineConfig(model="m", max_model_len=16, kv_cache_dtype=cache)
        model, _ = build_rank(config, architecture, 0, 1, dtype, folder=FIXTURES / name)
        outputs.append(model.layers[-1].attention.output.forward(torch.ones(1, 128, dtype=dtype), None))
    torch.testing.assert_close(outputs[1] / scale, outputs[0], atol=1e-3, rtol=0)


def test_an_adapter_adds_the_same_under_scales(tmp_path):
    base = make_checkpoint(tmp_path / "base", num_hidden_layers=1)
    settings = {"enable_lora": True, "lora_modules": {"a": make_adapter(tmp_path / "adapter", base)}}
    expected = logprobs(base, **settings)
    assert (expected - logprobs(base)).abs().mean() > 0.05
    add_scales(base, MODELOPT, 0.25, 0.125)  # only numbers that are denormal without them are rounded otherwise
    assert (logprobs(base, **settings) - expected).abs().mean() < 0.003


def test_a_scale_that_was_never_calibrated_is_left_out_aloud(tmp_path):
    add_scales(make_checkpoint(tmp_path, num_hidden_layers=2), COMPRESSED, 0.0, torch.nan)
    completion, ready = run(tmp_path)
    assert Oracle(tmp_path).errors(completion).mean() < 0.1
    assert sum("KV scales" in each for each in ready.fallbacks) == 1
