"""The whole engine under adapters, against PEFT."""

import dataclasses
from functools import cache
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace

from tests.support.adapters import PROJECTIONS, AdapterOracle, make_adapter
from tests.support.crowding import crowd
from tests.support.devices import CardLike
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import VOCAB_SIZE, make_checkpoint, random_prompt
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.ops.interface import Kernels
from xpuray_worker.engine.kernel_choice import Chosen
from xpuray_worker.layers import linear
from xpuray_worker.loading.lora import parts
from xpuray_worker.protocol.messages import Sampling

SCORED = Sampling(max_tokens=6, logprobs=3, prompt_logprobs=3)
UNSCORED_PROMPT = replace(SCORED, prompt_logprobs=None)
PROMPT = random_prompt(70)
ADAPTERS = {
    "plain": {},
    "patterned": {
        "r": 3,
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
        "layers_to_transform": [0, 2],
        "rank_pattern": {"v_proj": 20},
        "alpha_pattern": {"down_proj": 5},
        "use_rslora": True,
    },
    "vocabulary": {"r": 12, "target_modules": [*PROJECTIONS[1:5], "embed_tokens", "lm_head"]},
}
MODELS = [None, *ADAPTERS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    make_checkpoint(folder / "base", "qwen2")
    for seed, (name, fields) in enumerate(ADAPTERS.items()):
        make_adapter(folder / name, folder / "base", seed, **fields)
    return folder


@pytest.fixture(scope="module")
def oracle_of(folder):
    return cache(lambda name: AdapterOracle(folder / "base", folder / name) if name else Oracle(folder / "base"))


def settings_for(folder, **changes):
    limits = {"max_model_len": 256, "block_size": 16, "max_num_seqs": 8, "max_num_batched_tokens": 96}
    lora = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 20, "lora_modules": {n: folder / n for n in ADAPTERS}}
    return parse_settings({"model": str(folder / "base"), "dtype": "float32", **limits, **lora, **changes})


class Served:
    def __init__(self, group, settings, oracle_of):
        self.group = group
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(parts, "PART_BYTES", 20_000)  # so that each comes in several
            self._registry = AdapterRegistry(settings, group.spool)
        self._oracle_of = oracle_of

    def check(self, names, prompt=PROMPT, sampling=SCORED, tolerance=1e-3):
        adapters = [self._registry.find(name).adapter for name in names]
        settings = [replace(sampling, adapter=adapter and adapter.digest) for adapter in adapters]
        completions = self.group.generate([prompt] * len(names), settings)
        errors = [self._oracle_of(name).worst_error([each]) for name, each in zip(names, completions, strict=True)]
        print(f"worst logprob error: {max(errors):.1e}")
        assert max(errors) < tolerance
        return completions


@pytest.fixture(
    scope="module",
    params=[(1, 3), (1, 1), (2, 3), (3, 2), pytest.param((2, 1), marks=pytest.mark.slow)],
    ids=lambda case: f"tp{case[0]}-{case[1]}-slots",
)
def served(request, folder, oracle_of):
    world_size, max_loras = request.param
    settings = settings_for(folder, max_loras=max_loras, collective="gloo")
    with start_ranks(settings.engine_config("cpu"), world_size) as group:
        yield Served(group, settings, oracle_of)


def test_the_base_model_and_three_adapters_on_one_prompt_match_peft(served, oracle_of):
    completions = served.check(MODELS * 2)
    for name, completion in zip(ADAPTERS, completions[1:], strict=False):
        assert oracle_of(None).worst_error([completion]) > 0.1, f"{name} is too weak to show anything"


def test_a_prefix_is_shared_within_an_adapter_and_never_across(served):
    prompt = random_prompt(40, seed=1)
    assert [served.check([name], prompt, UNSCORED_PROMPT)[0].num_cached_tokens for name in MODELS] == [0] * 4
    assert [each.num_cached_tokens for each in served.check(MODELS, prompt, UNSCORED_PROMPT)] == [32] * 4


def test_graphs_serve_changing_mixes_of_adapters(folder, oracle_of, monkeypatch):
    device, settings = CardLike(), settings_for(folder, max_loras=2)
    monkeypatch.setattr("xpuray_worker.engine.loop.open_device", lambda *_: device)
    with start_ranks(settings.engine_config("cpu")) as group:
        assert group.ready.capacity.graph_buckets and any("under an adapter" in each for each in group.ready.checks)
        assert group.ready.capacity.token_buckets, group.ready.fallbacks
        served, device.replays = Served(group, settings, oracle_of), 0
        for names in (MODELS * 2, [None], ["vocabulary", None, "plain"]):
            served.check(names, PROMPT[:9], UNSCORED_PROMPT)
    assert device.replays > 15


def test_preempted_requests_keep_their_adapters(folder, oracle_of, monkeypatch):
    crowd(monkeypatch.setattr)
    settings = settings_for(folder, num_gpu_blocks_override=20, max_loras=2)
    with start_ranks(settings.engine_config("cpu")) as group:
        Served(group, settings, oracle_of).check(["plain", "vocabulary"], PROMPT[:20], replace(SCORED, max_tokens=60))
    assert group.load.num_preemptions > 0


@pytest.mark.skipif(torch.accelerator.is_available(), reason="a GPU runs the test below")
def test_a_shrink_that_rides_on_the_base_matmul_matches_peft(folder, oracle_of, monkeypatch):
    triton = load_backend("triton", torch.device("cpu"))
    kernels = dataclasses.replace(Kernels.all_from(ReferenceBackend()), lora=triton)
    monkeypatch.setattr("xpuray_worker.engine.startup.choose_kernels", lambda *_: Chosen(kernels, [], None, []))
    monkeypatch.setattr(linear, "MAX_JOINED_SHARE", 10)
    settings = settings_for(folder, max_loras=2, max_num_batched_tokens=16)
    with (
        patch.object(triton, "lora_shrink", wraps=triton.lora_shrink) as shrink,
        start_ranks(settings.engine_config("cpu")) as group,
    ):
        Served(group, settings, oracle_of).check(MODELS, PROMPT[:5], replace(SCORED, max_tokens=2))
    assert {len(call.args[1].b[0][0]) for call in shrink.call_args_list} == {VOCAB_SIZE}  # the head's alone


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 0.1)])
def test_triton_under_real_graphs_matches_peft(folder, oracle_of, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(linear, "MAX_JOINED_SHARE", 0.5)
    settings = settings_for(folder, max_loras=2, dtype=dtype, kernels="triton", num_gpu_blocks_override=200)
    with start_ranks(settings.engine_config(torch.accelerator.current_accelerator().type)) as group:
        assert group.ready.capacity.graph_buckets
        Served(group, settings, oracle_of).check(MODELS * 3, tolerance=tolerance)
