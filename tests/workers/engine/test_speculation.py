"""Drafts change no token and no logprob. The oracle is the same engine without them, eager, one step at a time."""

import os
import random
import re
import signal
import time
from contextlib import closing, suppress
from functools import cache, partial
from itertools import chain

import pytest
import torch
from msgspec.structs import replace

from tests.support.adapters import make_adapter
from tests.support.conversations import (
    ANY_LENGTH,
    CASES,
    CONTEXT,
    DRAFTS,
    PROMPTS,
    RANDOM,
    SAMPLINGS,
    THINK_END,
    TOKENIZER,
    VARIANTS,
    Subject,
    assert_every_length_was_accepted,
    assert_same,
    converse,
    make_subject,
    thinking,
)
from tests.support.crowding import crowd
from tests.support.devices import CardLike
from tests.support.graph_ranks import with_graphs
from tests.support.ranks import RankFailedError, one_thread, start_ranks
from tests.support.scripted_drafts import Script
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.protocol.channel import ChannelClosedError
from xpuray_worker.protocol.messages import Submit
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.structured_output.guide import Guide
from xpuray_worker.scheduling.scheduler import Scheduler

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    return cache(lambda kind: make_subject(tmp_path_factory.mktemp(kind), VARIANTS[kind]))


@pytest.fixture
def use_graphs(monkeypatch):
    return lambda: monkeypatch.setattr("xpuray_worker.engine.loop.open_device", lambda *_: CardLike())


def test_slow_kernels_for_drafts_are_a_fallback_only_where_there_are_drafts(subject_of, monkeypatch):
    monkeypatch.setattr("xpuray_kernels.backends.reference.ReferenceBackend.tentative_fallback", lambda _: "Slow.")
    subject = subject_of("hybrid")
    for config, is_slow in ((subject.config, False), (subject.drafting("ngram"), True)):
        with one_thread(), closing(start_engine(config)) as engine:
            assert ("Slow." in engine.ready.fallbacks) == is_slow


def test_the_cases_show_what_they_are_named_for(subject_of):
    outputs = {name: each.token_ids for name, each in zip(CASES, subject_of("hybrid").expected, strict=False)}
    assert 1 < len(outputs["stop"]) < 24 and len(outputs["min_tokens"]) == 11
    assert tuple(outputs["budget"][6:][: len(THINK_END)]) == THINK_END
    assert re.fullmatch("([a-c][0-2]){9}", TOKENIZER.decode(outputs["regex"]))
    assert "<parameter=nights>" in TOKENIZER.decode(outputs["tool call"])


@pytest.mark.parametrize(
    ("kind", "has_graphs", "lengths"),
    [
        ("hybrid", True, ANY_LENGTH),
        pytest.param("hybrid", False, ANY_LENGTH, marks=slow),
        pytest.param("hybrid", True, [0, 1, 2, *[DRAFTS] * 9], marks=slow),
        pytest.param("dense", True, ANY_LENGTH, marks=slow),
        pytest.param("dense", False, ANY_LENGTH, marks=slow),
    ],
    ids=str,
)
def test_any_pattern_of_acceptance_gives_the_same_with_every_feature(
    subject_of, use_graphs, monkeypatch, kind, has_graphs, lengths
):
    subject = subject_of(kind)
    subject.script(lengths).install(monkeypatch.setattr)
    if has_graphs:
        use_graphs()
    with start_ranks(subject.drafting("mtp" if kind == "hybrid" else "draft_model")) as group:
        assert bool(group.ready.capacity.graph_buckets) == has_graphs
        completions = converse(group)
    assert_same(completions, subject.expected)
    assert_every_length_was_accepted(group)
    for found, wanted in zip(completions[-2:], subject.expected[-2:], strict=True):
        assert found.num_cached_tokens >= wanted.num_cached_tokens > 0


@pytest.mark.parametrize(
    ("kind", "method", "count", "has_graphs"),
    [
        ("hybrid", "ngram", DRAFTS, False),
        *(
            pytest.param(kind, method, count, has_graphs, marks=slow)
            for kind in VARIANTS
            for method, count in (("ngram", 5), ("suffix", None), ("draft_model", 2), ("mtp", 2), ("auto", None))
            for has_graphs in (False, True)
            if (kind, method) != ("dense", "mtp")
        ),
    ],
)
def test_each_drafter_gives_the_same_with_every_feature(
    subject_of, use_graphs, monkeypatch, kind, method, count, has_graphs
):
    subject = subject_of(kind)
    monkeypatch.setattr("xpuray_worker.scheduling.speculation.draft_costs.DraftCosts.learn", lambda *_, **__: None)
    if has_graphs:
        use_graphs()
    with start_ranks(subject.drafting(method, count)) as group:
        assert_same(converse(group), subject.expected)
    assert not group.ready.fallbacks and sum(group.load.drafts.accepted_by_position) >= 5


def runs_of(engine, request):
    """The tokens of each step."""
    engine.submit(request)
    runs = []
    while engine.busy:
        runs += [output.token_ids for output in report.outputs] if (report := engine.step()) else []
    assert engine.load.num_used_pages == 0
    return runs


@slow
@pytest.mark.parametrize("device", [lambda: None, CardLike], ids=["eager", "graphs"])
def test_a_budget_a_stop_and_each_limit_may_fall_at_any_place_of_an_accepted_run(subject_of, monkeypatch, device):
    subject = subject_of("hybrid")
    monkeypatch.setattr("xpuray_worker.running.structured_output.masks.LEAST_WAIT_WITH_DRAFTS_S", 10)
    free = subject.expected[1]
    families = {
        "budget": [thinking(5 + shift) for shift in range(4)],
        "stop": [replace(RANDOM, stop_token_ids=(free.token_ids[5 + shift],)) for shift in range(4)],
        "max_tokens": [replace(RANDOM, max_tokens=6 + shift) for shift in range(4)],
        "min_tokens": [replace(CASES["min_tokens"][1], min_tokens=5 + shift) for shift in range(4)],
    }
    with start_ranks(subject.config) as group:
        wanted = {name: group.generate([free.request.prompt] * 4, each) for name, each in families.items()}
    script = Script([], [DRAFTS])
    script.install(monkeypatch.setattr)
    with one_thread(), closing(start_engine(subject.drafting("mtp"), device=device())) as engine:
        for name, completions in wanted.items():
            for shift, each in enumerate(completions):
                is_cut_short = name in ("stop", "max_tokens")  # the drafts go on, and are right
                script.texts = [each.request.prompt + (free if is_cut_short else each).token_ids]
                runs = runs_of(engine, each.request)
                assert [*chain(*runs)] == each.token_ids
                assert [len(run) for run in runs[:3]] == [1, 4, 4 if name == "budget" else 1 + shift], name


@slow
@pytest.mark.parametrize("has_graphs", [False, True])
def test_masks_that_come_too_late_for_drafts_change_nothing(subject_of, use_graphs, monkeypatch, has_graphs):
    subject, rng = subject_of("hybrid"), random.Random(0)
    subject.script([*ANY_LENGTH, DRAFTS, DRAFTS]).install(monkeypatch.setattr)
    next_mask = Guide._next_mask
    monkeypatch.setattr(Guide, "_next_mask", lambda guide: time.sleep(rng.choice([0, 0, 0, 0.06])) or next_mask(guide))
    if has_graphs:
        use_graphs()
    with start_ranks(subject.drafting("mtp")) as group:
        assert_same(converse(group), subject.expected)
    assert_every_length_was_accepted(group)


@slow
@pytest.mark.parametrize("kind", VARIANTS)
def test_preempted_and_resumed_sequences_go_on_the_same(subject_of, use_graphs, monkeypatch, kind):
    subject, method = subject_of(kind), "mtp" if kind == "hybrid" else "draft_model"
    subject.script().install(monkeypatch.setattr)
    use_graphs()
    monkeypatch.setitem(Scheduler.__init__.__kwdefaults__, "lookahead_tokens", 0)
    crowd(monkeypatch.setattr, after_tokens=8)
    with start_ranks(subject.drafting(method, num_gpu_blocks_override=CONTEXT // 8)) as group:
        assert_same(converse(group), subject.expected)
    assert group.load.num_preemptions > 0
    assert_every_length_was_accepted(group)
    with one_thread(), closing(start_engine(subject.drafting(method))) as engine:
        for each in subject.expected:
            half = len(each.token_ids) // 2
            resumed = Submit(0, each.request.prompt, each.request.sampling, each.token_ids[:half])
            assert [*chain(*runs_of(engine, resumed))] == each.token_ids[half:]


@slow
@pytest.mark.parametrize("has_graphs", [False, True])
@pytest.mark.parametrize("kind", VARIANTS)
def test_adapters_beside_the_base_model_give_the_same(subject_of, use_graphs, monkeypatch, tmp_path, kind, has_graphs):
    subject, lora = subject_of(kind), {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
    head = {"target_modules": ["q_proj", "down_proj", "lm_head"]} if kind == "dense" else {}
    modules = {
        name: make_adapter(tmp_path / name, subject.config.model, seed, **head) for seed, name in enumerate("ab")
    }
    settings = parse_settings({"model": subject.config.model, **lora, "lora_modules": modules})

    def generate(config):
        with start_ranks(config.replace(**lora)) as group:
            registry = AdapterRegistry(settings, group.spool)
            digests = [registry.find("b").adapter.digest, None, registry.find("a").adapter.digest] * 2
            samplings = [replace(each, adapter=digest) for each, digest in zip(SAMPLINGS, digests, strict=False)]
            return group.generate(PROMPTS[:6], samplings), group

    expected, _ = generate(subject.config)
    assert expected[0].logprobs[0].chosen != pytest.approx(subject.expected[0].logprobs[0].chosen, abs=1e-3)
    Subject(subject.config, expected).script().install(monkeypatch.setattr)
    if has_graphs:
        use_graphs()
    completions, group = generate(subject.drafting("mtp" if kind == "hybrid" else "draft_model"))
    assert_same(completions, expected)
    assert_every_length_was_accepted(group)


@slow
@pytest.mark.parametrize(
    ("kind", "world_size", "has_graphs"),
    [*((kind, size, False) for kind in VARIANTS for size in (2, 3)), ("hybrid", 2, True), ("dense", 3, True)],
)
def test_several_ranks_with_drafts_give_what_one_gives_without(subject_of, kind, world_size, has_graphs):
    subject = subject_of(kind)
    config = subject.drafting("mtp" if kind == "hybrid" else "draft_model", collective="gloo")
    install = subject.script().install
    with start_ranks(config, world_size, partial(with_graphs, install) if has_graphs else install) as group:
        assert bool(group.ready.capacity.graph_buckets) == has_graphs
        assert_same(converse(group), subject.expected)
    assert_every_length_was_accepted(group)


def die_in_a_step_with_drafts(install):
    """The last rank dies between verifying and sampling."""
    sample = Runner.sample

    def dying_sample(runner, masks):
        plan, collective = runner._unsampled[0].plan, runner._model.parts.collective
        if plan.step > 12 and plan.width > 1 and collective.rank == collective.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return sample(runner, masks)

    if install:
        install()
    Runner.sample = dying_sample


@slow
@pytest.mark.parametrize(
    ("method", "world_size"),
    [("ngram", 3), ("suffix", 2), ("mtp", 2), ("draft_model", 3), ("dflash", 2), ("dflash2", 3), ("eagle3", 2)],
)
def test_with_each_drafter_a_new_group_goes_on_the_same_after_a_rank_is_killed(subject_of, method, world_size):
    subject = subject_of("hybrid")
    config = subject.drafting(method, collective="gloo")
    install = None if "dflash" in method else subject.script().install  # a script drafts a token at a time
    expected = subject.expected[: len(CASES)]
    outputs, logprobs = [[] for _ in expected], [[] for _ in expected]

    def resume(group):
        assert not group.ready.fallbacks
        for number, each in enumerate(expected):
            if len(outputs[number]) < len(each.token_ids):
                group._submit(Submit(number, each.request.prompt, each.request.sampling, outputs[number].copy()))
        deadline = time.monotonic() + 120
        while any(len(own) < len(each.token_ids) for own, each in zip(outputs, expected, strict=True)):
            assert time.monotonic() < deadline
            for report in group._poll():
                group.load = report.load
                for output in report.outputs:
                    outputs[output.id] += output.token_ids
                    logprobs[output.id] += [row.chosen for row in output.logprobs]

    with (
        start_ranks(config, world_size, partial(die_in_a_step_with_drafts, install)) as group,
        suppress(RankFailedError, ChannelClosedError),
    ):
        resume(group)
    assert any(0 < len(own) < len(each.token_ids) for own, each in zip(outputs, expected, strict=True))
    with start_ranks(config, world_size, install) as group:
        resume(group)
    assert outputs == [each.token_ids for each in expected] and sum(group.load.drafts.accepted_by_position) > 0
    for own, each in zip(logprobs, expected, strict=True):
        assert own == pytest.approx([row.chosen for row in each.logprobs], abs=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_the_mtp_head_under_triton_and_real_graphs_gives_the_cpus_plain_tokens(subject_of):
    """Even a random head is often right at a high temperature, as it draws with the target's noise."""
    subject, device = subject_of("hybrid"), torch.accelerator.current_accelerator().type
    with start_ranks(subject.drafting("mtp", device=device, kernels="triton", block_size=16)) as group:
        assert group.ready.capacity.graph_buckets and group.ready.capacity.speculation, group.ready.fallbacks
        assert_same(converse(group), subject.expected)
    assert sum(group.load.drafts.accepted_by_position) >= 10
