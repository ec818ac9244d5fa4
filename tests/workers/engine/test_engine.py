"""Pipelining, graphs and resuming change nothing. The oracle is depth one, eager, a request at a time."""

import random
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace

from tests.support.devices import CardLike
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.protocol.messages import Sampling, Submit
from xpuray_worker.running.warm_up import warm_up_plans

SAMPLINGS = [
    Sampling(max_tokens=30, logprobs=2),
    Sampling(max_tokens=21, temperature=0.9, seed=5, top_p=0.8, logprobs=0),
    Sampling(max_tokens=25, temperature=1.1, seed=6, top_k=9, min_p=0.05, repetition_penalty=1.3, logprobs=1),
    Sampling(max_tokens=18, frequency_penalty=0.7, presence_penalty=0.4, logprobs=0, prompt_logprobs=1),
    Sampling(max_tokens=40, logit_bias=((7, 100.0),), stop_token_ids=(7,), min_tokens=11, logprobs=0),
]
REQUESTS = [
    Submit(number, random.Random(number).choices(range(300), k=length), sampling)
    for number, (length, sampling) in enumerate(zip([1, 70, 9, 150, 33], SAMPLINGS, strict=True))
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", max_position_embeddings=256)
    return EngineConfig(
        model=str(folder),
        dtype="float32",
        block_size=16,
        max_num_seqs=8,
        max_num_batched_tokens=48,
        gpu_memory_utilization=0.3,
        num_gpu_blocks_override=64,
    )


def generate(engine, requests):
    """Tokens and chosen logprobs of each request."""
    for request in requests:
        engine.submit(request)
    results = {request.id: ([], []) for request in requests}
    while engine.busy:
        report = engine.step()
        for output in report.outputs if report else []:
            results[output.id][0].extend(output.token_ids)
            results[output.id][1].extend(each.chosen for each in (output.prompt_logprobs or []) + output.logprobs)
    assert engine.load.num_used_pages == 0
    return [results[request.id] for request in requests]


@pytest.fixture(scope="module")
def expected(config):
    engine = start_engine(config.replace(async_scheduling=False, enable_prefix_caching=False))
    return [generate(engine, [request])[0] for request in REQUESTS]


def assert_same(results, expected):
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(results, expected, strict=True):
        assert tokens == expected_tokens
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)


def test_two_steps_in_flight_and_padded_graphs_give_the_same_tokens(config, expected):
    device = CardLike()
    assert_same(generate(start_engine(config, device=device), REQUESTS), expected)
    assert device.replays > 10


def test_a_stop_token_cannot_be_sampled_before_min_tokens(expected):
    tokens, _ = expected[4]
    assert len(tokens) == 12 and tokens.index(7) == 11


def test_a_resumed_sequence_goes_on_as_if_it_had_never_stopped(config, expected):
    resumed = [replace(request, output=tokens[:8]) for request, (tokens, _) in zip(REQUESTS, expected, strict=True)]
    results = generate(start_engine(config, device=CardLike()), resumed)
    assert [tokens for tokens, _ in results] == [tokens[8:] for tokens, _ in expected]


def test_after_a_step_that_was_interrupted_a_reset_makes_the_engine_whole(config, expected):
    engine = start_engine(config, device=CardLike())
    with patch.object(engine._runner, "launch", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        generate(engine, REQUESTS[1:])
    engine.reset()
    assert_same(generate(engine, REQUESTS), expected)


def test_warm_up_leaves_no_trace_and_reaches_the_limits(config, expected):
    engine = start_engine(config, device=CardLike())
    plans = list(warm_up_plans(engine.capacity))
    for plan in plans:
        engine._runner.launch(plan).wait()
    assert max(sum(plan.counts) for plan in plans) == 48 and max(len(plan.rows) for plan in plans) == 8
    assert_same(generate(engine, REQUESTS), expected)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"num_gpu_blocks_override": 3}, "lower --max-model-len to 48"),
        ({"num_gpu_blocks_override": 10**11}, "no room to compute"),
        ({"max_model_len": 257}, "made for 256 tokens"),
        ({"max_model_len": 1}, "Raise --max-model-len to 2"),
        ({"max_num_seqs": 49}, "Raise --max-num-batched-tokens"),
    ],
)
def test_limits_that_cannot_work_are_refused_with_the_way_out(config, changes, advice):
    with pytest.raises(ConfigError, match=advice):
        start_engine(config.replace(**changes))


@pytest.fixture
def on_card(config):
    if not torch.accelerator.is_available():
        pytest.skip("needs a GPU")
    return config.replace(device=torch.accelerator.current_accelerator().type)


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [True, False])
def test_a_card_gives_the_cpus_tokens_with_triton_kernels_eager_and_replayed(on_card, expected, eager):
    engine = start_engine(on_card.replace(kernels="triton", enforce_eager=eager))
    assert engine.ready.kernels["attention"] == "triton" and bool(engine.capacity.graph_buckets) != eager
    assert_same(generate(engine, REQUESTS), expected)
    engine.close()


@pytest.mark.gpu
def test_two_ranks_on_one_card_give_the_tokens_of_one(on_card, expected):
    with start_ranks(on_card.replace(ranks_per_device=2), 2) as group:
        completions = group.generate([request.prompt for request in REQUESTS], SAMPLINGS)
    assert group.ready.collective == "gloo" and any("gloo" in fallback for fallback in group.ready.fallbacks)
    results = [(each.token_ids, [row.chosen for row in each.prompt_logprobs + each.logprobs]) for each in completions]
    assert_same(results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [True, False])
def test_no_kernel_compiles_after_start_up(on_card, monkeypatch, eager):
    from triton import knobs

    engine = start_engine(on_card.replace(dtype="float16", kernels="triton", enforce_eager=eager))
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for requests in (REQUESTS, REQUESTS[1:4], *([request] for request in REQUESTS)):
        generate(engine, requests)
    engine.close()
    assert compiled == []


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5-moe"])
def test_a_short_request_behind_a_prompt_of_6000_tokens_is_answered_within_two_steps(tmp_path, family):
    folder = make_checkpoint(tmp_path, family, max_position_embeddings=8192)
    engine = start_engine(EngineConfig(model=str(folder), dtype="float32", max_model_len=6144))
    short = Submit(1, random.Random(1).choices(range(300), k=16), Sampling(max_tokens=1, logprobs=0))
    [(alone, _)] = generate(engine, [short])
    engine.submit(Submit(0, random.Random(0).choices(range(300), k=6000), Sampling(max_tokens=1)))
    engine.step()
    engine.submit(short)
    reports = (report for _ in range(100) if (report := engine.step()))
    steps, outputs = next((count, report.outputs) for count, report in enumerate(reports, 1) if report.outputs)
    assert steps <= 2 and [(each.id, each.token_ids) for each in outputs] == [(1, alone)] and engine.busy
    engine.close()
