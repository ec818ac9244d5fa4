"""Small steps with prompt tokens under graphs. The oracles are the eager path and transformers."""

from functools import cache

import pytest
import torch
from msgspec.structs import replace

from tests.support.devices import CardLike
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.protocol.messages import Capacity, Sampling, Submit
from xpuray_worker.running.drafters.interface import Drafting
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.turns import Turns
from xpuray_worker.scheduling.budget import LayerCosts
from xpuray_worker.scheduling.plan import token_buckets
from xpuray_worker.scheduling.scheduler import Scheduler

PAGE = 16
GREEDY = Sampling(max_tokens=5, logprobs=2)
SAMPLINGS = [
    GREEDY,
    replace(GREEDY, max_tokens=9, temperature=0.9, top_p=0.9, seed=3),
    replace(GREEDY, max_tokens=2, repetition_penalty=1.5, logit_bias=((7, 3.0),)),
    replace(GREEDY, temperature=1.0, top_k=5, seed=4, logprobs=None),
]
MTP = SpeculativeConfig(method="mtp", num_speculative_tokens=2)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def config_of(tmp_path_factory):
    @cache
    def make(variant):
        folder = make_checkpoint(tmp_path_factory.mktemp("model"), variant, max_position_embeddings=4096)
        limits = {"max_num_seqs": 3, "max_model_len": 160, "max_num_batched_tokens": 64, "block_size": PAGE}
        return EngineConfig(
            model=str(folder), dtype="float32", speculative_config=SpeculativeConfig(method="none"), **limits
        )

    return make


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr("xpuray_worker.engine.loop.open_device", lambda *_: CardLike())


def record(monkeypatch, owner, method):
    """The last argument of each call."""
    calls, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *rest: calls.append(rest[-1]) or original(*rest))
    return calls


def converse(group):
    first = group.generate([random_prompt(length, length) for length in (90, 3, 40, 17)], SAMPLINGS)
    turns = [each.request.prompt + each.token_ids + random_prompt(30, 1) for each in first]
    return first + group.generate(turns, SAMPLINGS[::-1])


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen3.5-published", {"speculative_config": MTP}),
        ("qwen3", {}),
        pytest.param("qwen3", {"kernels": "reference"}, marks=slow),
        pytest.param("qwen3.5-moe", {}, marks=slow),
    ],
)
def test_graphs_give_the_tokens_logprobs_and_drafts_of_the_eager_path(config_of, card, monkeypatch, variant, changes):
    plans, drafts = record(monkeypatch, Runner, "launch"), record(monkeypatch, Drafting, "propose")

    def run():
        with start_ranks(config_of(variant).replace(**changes)) as group:
            assert not group.ready.fallbacks
            plans.clear(), drafts.clear()
            return converse(group), [each.tolist()[0] for each in drafts]

    found, found_drafts = run()
    with_prompts = [plan for plan in plans if plan.num_decodes < len(plan.rows)]
    assert all(plan.token_bucket for plan in with_prompts) and any(plan.num_decodes for plan in with_prompts)
    monkeypatch.setattr("xpuray_worker.engine.proving.token_buckets", lambda _: ())
    expected, expected_drafts = run()
    assert found_drafts == expected_drafts and bool(found_drafts) == ("speculative_config" in changes)
    for own, other in zip(found, expected, strict=True):
        assert (own.token_ids, own.num_cached_tokens) == (other.token_ids, other.num_cached_tokens)
        for left, right in zip(own.logprobs, other.logprobs, strict=True):
            assert [left.chosen, *left.top_values] == pytest.approx([right.chosen, *right.top_values], abs=1e-4)


def check_turns_of_one_step(config, monkeypatch):
    """Each leaves out the last one's answer, so it resumes from the state that was saved inside that one's chunk."""
    plans, prompt, completions = record(monkeypatch, Runner, "launch"), [], []
    with start_ranks(config) as group:
        assert config.enforce_eager or group.ready.capacity.token_buckets, group.ready.fallbacks
        for count in (45, 30, 33):
            plans.clear()
            completions += group.generate([prompt := prompt + random_prompt(count, count)], GREEDY)
            [plan] = [plan for plan in plans if not plan.num_decodes]
            assert plan.prefix_saves and bool(plan.token_bucket) != config.enforce_eager
    assert [each.num_cached_tokens for each in completions] == [0, 2 * PAGE, 4 * PAGE]
    assert Oracle(config.model).worst_error(completions) < 1e-3


@pytest.mark.parametrize("is_eager", [False, pytest.param(True, marks=slow)])
def test_a_hybrids_turn_is_one_step_that_saves_its_state_in_passing(config_of, card, monkeypatch, is_eager):
    check_turns_of_one_step(config_of("qwen3.5-moe").replace(enforce_eager=is_eager), monkeypatch)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_turns_under_real_graphs_match_transformers(config_of, monkeypatch):
    on_card = {"device": torch.accelerator.current_accelerator().type, "num_gpu_blocks_override": 100}
    check_turns_of_one_step(config_of("qwen3.5-moe").replace(kernels="triton", **on_card), monkeypatch)


def cannot_take_prompts(monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "__init__", lambda *_: None)


def cannot_be_recorded(monkeypatch):
    def refuse(*_):
        raise RuntimeError("operation not permitted while recording")

    monkeypatch.setattr(Turns, "capture", refuse)


def lose_prefixes(monkeypatch):
    monkeypatch.setattr("xpuray_worker.running.turns.with_prefixes", lambda batch, *_: batch)


def pick_the_first_token(monkeypatch):
    pick = Turns.pick
    monkeypatch.setattr(Turns, "pick", lambda *rest, **how: pick(*rest, **how) * (not rest[2].is_replayed))


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        (cannot_take_prompts, "reference's attention takes no prompts under a graph"),
        (lose_prefixes, "tokens failed its check"),
        pytest.param(cannot_be_recorded, "not permitted", marks=slow),
        pytest.param(pick_the_first_token, "sampling after a prompt failed its check", marks=slow),
    ],
)
def test_turns_that_fail_run_eagerly_aloud_and_decodes_keep_their_graphs(config_of, card, monkeypatch, flaw, cause):
    flaw(monkeypatch)
    with start_ranks(config_of("qwen3.5-published").replace(kernels="reference")) as group:
        [fallback], capacity = group.ready.fallbacks, group.ready.capacity
        assert "Short prompts run eagerly" in fallback and cause in fallback
        assert capacity.graph_buckets == (1, 2, 3) and capacity.token_buckets == ()
        assert len(group.generate([random_prompt(20)], GREEDY)[0].token_ids) == GREEDY.max_tokens


@pytest.mark.parametrize(
    ("lengths", "sampling", "costs", "bucket"),
    [
        ([32], GREEDY, LayerCosts(), 32),
        ([100, 29], GREEDY, LayerCosts(token_s=1e-4), 192),
        ([513], GREEDY, LayerCosts(), None),
        ([2] * 17, GREEDY, LayerCosts(), None),
        ([32], replace(GREEDY, prompt_logprobs=0), LayerCosts(), None),
        ([100], GREEDY, LayerCosts(token_s=1e-3), None),  # too long to go without progress marks
    ],
)
def test_the_scheduler_gives_a_graph_to_the_steps_that_one_can_hold(lengths, sampling, costs, bucket):
    limits = {"max_model_len": 1024, "max_num_seqs": 20, "max_num_batched_tokens": 1024}
    capacity = Capacity(**limits, block_size=PAGE, num_pages=500, vocab_size=1000)
    capacity = replace(capacity, token_buckets=token_buckets(capacity))
    scheduler = Scheduler(capacity, prefix_caching=False, layer_costs=costs)
    for number, length in enumerate(lengths):
        scheduler.submit(Submit(number, [number] * length, sampling))
    plan = scheduler.plan()
    assert (sum(plan.counts), plan.token_bucket) == (sum(lengths), bucket)
