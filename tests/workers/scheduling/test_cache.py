"""Cache groups on one budget. The hash model checks every page that a step reads."""

import random

import pytest
from msgspec.structs import replace

from tests.support.hash_model import POISON, VOCAB_SIZE
from tests.support.scheduler_bench import Bench, capacity_of, speculation_of, with_slabs
from xpuray_worker.protocol.messages import CacheGroup, Sampling, Submit

PAGE, WINDOW = 16, 40
KINDS = {
    "full": (CacheGroup(None, 5),),
    "window": (CacheGroup(WINDOW),),
    "both": (CacheGroup(None, 3), CacheGroup(WINDOW, 2)),
    "two windows": (CacheGroup(WINDOW, 3), CacheGroup(2 * WINDOW)),
}
each_kind = pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)
with_and_without_states = pytest.mark.parametrize("has_states", [False, True])


def bench_of(groups, num_more, has_states=False, speculation=None, **limits):
    capacity = capacity_of(**{"block_size": PAGE, "tokens": 50, "context": 1000, "groups": groups, **limits})
    return Bench(with_slabs(replace(capacity, speculation=speculation), num_more, has_states))


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def cached(bench, *prompts, max_tokens=1):
    first = len(bench.outputs)
    for number, prompt in enumerate(prompts, first):
        bench.scheduler.submit(Submit(number, prompt, Sampling(max_tokens=max_tokens)))
    bench.finish()
    return [bench.outputs[first + index][0].num_cached_tokens for index in range(len(prompts))]


def test_pages_behind_a_window_are_freed():
    bench, used = bench_of(KINDS["window"], 100), []
    bench.scheduler.submit(Submit(0, text(500, 0), Sampling(max_tokens=300)))
    while bench.scheduler.busy:
        bench.step()
        used.append(bench.scheduler.load.num_used_pages)
    assert max(used) * PAGE <= WINDOW + 50 + 3 * PAGE and max(used[20:]) * PAGE <= WINDOW + 3 * PAGE


@each_kind
@with_and_without_states
@pytest.mark.parametrize("keeps_reply", [False, True])
def test_the_next_turn_hits_at_the_end_of_the_reply_or_of_the_prompt_in_a_full_cache(groups, has_states, keeps_reply):
    for length in range(300, 300 + PAGE, 3):
        bench = bench_of(groups, 12, has_states)
        cached(bench, text(990, 1))
        cached(bench, prompt := text(length, 0), max_tokens=150)
        shared = prompt + bench.tokens(1) if keeps_reply else prompt[:-4]
        assert cached(bench, shared + text(30, 2))[0] > len(shared) - PAGE - (1 if keeps_reply else 4)


@each_kind
@with_and_without_states
def test_what_a_failed_sequence_computed_is_never_found(groups, has_states):
    bench, prompt = bench_of(groups, 200, has_states), text(300, 0)
    for length in (50, 170, 300):
        bench = bench_of(groups, 200, has_states)
        cached(bench, [*prompt, POISON])
        assert cached(bench, prompt[:length]) == [0]


def test_the_snapshot_that_a_failed_sequence_started_from_is_taken_afresh():
    bench, prompt = bench_of(KINDS["full"], 50, has_states=True), text(10 * PAGE + 8, 0)
    cached(bench, prompt)
    assert cached(bench, [*prompt, POISON]) == [0] and any(plan.state_restores for plan in bench.plans)
    assert cached(bench, [*prompt, *text(40, 1)]) == [0]
    assert cached(bench, prompt) == [0]


@pytest.mark.parametrize("num_more", [32 * 4, 1000])
def test_a_repeat_of_32_prompts_with_drafts_and_states_hits_in_full(num_more):
    limits = {"rows": 32, "tokens": 128, "context": 300}
    bench = bench_of((CacheGroup(None, 37),), num_more, True, speculation_of(4, tokens=128), **limits)
    bench = Bench(replace(bench.model.capacity, graph_buckets=(1, 8, 32)))
    prompts = [text(100, seed) for seed in range(32)]
    cached(bench, *prompts, max_tokens=70)
    assert any(plan.width > 1 and plan.num_decodes == 32 for plan in bench.plans)
    assert cached(bench, *prompts, max_tokens=70) == [80] * 32


def test_a_snapshot_that_is_resumed_stays_as_long_as_the_pages_before_it():
    bench, prompt = bench_of((CacheGroup(),), 0, has_states=True, context=20 * PAGE), text(5 * PAGE + 8, 0)
    cached(bench, prompt)
    cached(bench, prompt, max_tokens=4 * PAGE)
    cached(bench, text(12 * PAGE + 8, 1))
    assert cached(bench, prompt) == [5 * PAGE]


def test_a_prompts_snapshot_stays_when_a_stream_that_had_left_it_in_passing_moves_on():
    bench, stem = bench_of(KINDS["full"], 50, has_states=True), text(10, 0)
    bench.scheduler.submit(Submit(0, stem, Sampling(max_tokens=200)))
    while len(bench.tokens(0)) < 2 * PAGE + 2:
        bench.step()
    prompt = stem + bench.tokens(0)
    assert cached(bench, prompt) == cached(bench, prompt) == [2 * PAGE]


def test_states_and_pages_share_the_memory_by_need():
    bench = bench_of((CacheGroup(None, 4),), 0, has_states=True, rows=16)
    cached(bench, text(999, 0))
    cached(bench, *[[number] for number in range(16)], max_tokens=10)
    assert bench.model.capacity.num_slabs == 17 and max(plan.num_decodes for plan in bench.plans) == 13
