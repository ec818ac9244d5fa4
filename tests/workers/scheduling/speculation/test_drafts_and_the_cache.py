"""Drafts cost no prefix hit and no preemption. The oracle is the same workload without them."""

import random
from itertools import cycle, product

import pytest
from msgspec.structs import replace

from tests.support.hash_model import VOCAB_SIZE, expected_output
from tests.support.scheduler_bench import Bench, capacity_of, random_speculation, speculation_of
from xpuray_worker.protocol.messages import Sampling, Submit


def cached_in_each_turn(capacity, depth, seed):
    """Of two conversations, whose turns end at a stop token or at their length."""
    rng, bench = random.Random(seed), Bench(capacity, depth)
    histories = [[0], [1]]
    for turn in range(4):
        for client, history in enumerate(histories):
            history += rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 12))
            sampling = Sampling(max_tokens=rng.randint(1, 40), stop_token_ids=(rng.randrange(VOCAB_SIZE),))
            bench.scheduler.submit(Submit(2 * turn + client, list(history), sampling))
        bench.finish()
        for client, history in enumerate(histories):
            history += bench.tokens(2 * turn + client)
    return [bench.outputs[number][0].num_cached_tokens for number in range(8)], bench.scheduler.load


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 600), marks=pytest.mark.slow)])
@pytest.mark.parametrize("num_state_slots", [0, 12])
def test_the_next_turn_finds_every_page_that_it_would_find_without_drafts(seeds, num_state_slots):
    """Steps are large, as a chunk that their limit happened to cut at a page's end would leave one more snapshot."""
    num_accepted = 0
    for seed in seeds:
        rng = random.Random(seed)
        plain = capacity_of(tokens=512, block_size=rng.choice([8, 16]), pages=128, states=num_state_slots)
        drafting, depth = replace(plain, speculation=random_speculation(rng, 32)), rng.choice([1, 2])
        (expected, _), (found, load) = cached_in_each_turn(plain, 1, seed), cached_in_each_turn(drafting, depth, seed)
        assert all(map(int.__ge__, found, expected)), (
            seed
        )  # a run, or a step in flight, may also compute the last token
        num_accepted += sum(load.drafts.accepted_by_position)
    assert num_accepted > 10 * len(seeds)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 1000), marks=pytest.mark.slow)])
def test_a_cache_that_just_holds_the_batch_preempts_nothing_for_drafts(seeds):
    num_accepted = 0
    for seed in seeds:
        rng = random.Random(seed)
        requests = [Submit(n, [n] * rng.randint(1, 9), Sampling(max_tokens=rng.randint(2, 30))) for n in range(6)]
        pages = sum(-(-(len(each.prompt) + each.sampling.max_tokens - 1) // 4) for each in requests[:3])
        capacity = replace(capacity_of(tokens=32, pages=max(10, pages)), speculation=random_speculation(rng, 32))
        bench = Bench(capacity, num_right=rng.choice([None, lambda _: 0]))
        for request in requests:
            bench.scheduler.submit(request)
        bench.finish()
        assert bench.scheduler.load.num_preemptions == 0, seed
        num_accepted += sum(bench.scheduler.load.drafts.accepted_by_position)
    assert num_accepted > 5 * len(seeds)


def test_drafts_in_flight_near_the_end_of_one_sequence_do_not_take_the_last_page_of_another():
    """No draft of the first is right, and all of the second's are."""
    for first_len, second_len, width in product(range(7, 15), range(1, 9), (3, 5)):
        capacity = replace(capacity_of(tokens=32, block_size=8, pages=5), speculation=speculation_of(width))
        script = cycle([0, width])
        bench = Bench(capacity, num_right=lambda _, script=script: next(script))
        bench.scheduler.submit(Submit(0, [0] * first_len, Sampling(max_tokens=17 - first_len)))
        bench.scheduler.submit(Submit(1, [1] * second_len, Sampling(max_tokens=25 - second_len)))
        bench.finish()
        assert bench.scheduler.load.num_preemptions == 0 < bench.scheduler.load.drafts.num_drafts


def test_a_run_never_fills_two_pages_of_a_model_with_states_as_only_one_could_be_saved():
    speculation = speculation_of(2, 4, 8, is_adaptive=True)
    bench = Bench(replace(capacity_of(block_size=4, states=8), speculation=speculation), num_right=int)
    bench.scheduler.submit(Submit(0, [1], Sampling(max_tokens=80)))
    bench.finish()
    assert max(plan.width for plan in bench.plans) == 4


@pytest.mark.parametrize("depth", [1, 2])
def test_every_pattern_of_acceptance_at_every_place_in_a_page_leaves_the_snapshot_of_the_last_full_one(depth):
    capacity = replace(capacity_of(block_size=4, states=8), speculation=speculation_of(4))
    sampling = Sampling(max_tokens=9)
    for prompt_len, pattern in product(range(1, 5), product(range(4), repeat=3)):
        script = iter(pattern)
        bench, prompt = Bench(capacity, depth, lambda _, script=script: next(script, 3)), [7] * prompt_len
        bench.scheduler.submit(Submit(0, prompt, sampling))
        bench.finish()
        assert bench.tokens(0) == expected_output(prompt, sampling)[0]
        assert len(bench.outputs[0][1].token_ids) == 1 + pattern[0]
        bench.scheduler.submit(Submit(1, history := prompt + bench.tokens(0) + [1], Sampling(max_tokens=1)))
        bench.finish()
        assert bench.outputs[1][0].num_cached_tokens >= (len(history) - 2) // 4 * 4
