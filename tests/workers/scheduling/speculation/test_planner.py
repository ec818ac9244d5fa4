"""The adaptive planner inside the scheduler, on made-up costs. A plain step takes one unit of time."""

import random

import pytest
from msgspec.structs import replace

from tests.support import hash_model
from tests.support.scheduler_bench import Bench, capacity_of, speculation_of
from xpuray_worker.protocol.messages import Sampling, Submit

WIDTHS = (2, 3, 4, 5, 8, 16)


class Stream:
    """One client that asks again and again."""

    def __init__(self, depth, token_cost, pass_cost, chance=0.0, **sources):
        self.token_cost, self.pass_cost, self.chance = token_cost, pass_cost, chance
        self._rng = random.Random(0)
        speculation = speculation_of(*WIDTHS, is_adaptive=True, **sources)
        self.bench = Bench(replace(capacity_of(block_size=16), speculation=speculation), depth, self._num_right)
        self.bench.time_s = lambda plan: self._cost(plan) * self._rng.uniform(0.97, 1.03)

    def speedup(self, num_requests):
        self.bench.plans.clear()
        for _ in range(num_requests):
            number = len(self.bench.outputs)
            self.bench.scheduler.submit(Submit(number, [1], Sampling(max_tokens=100, seed=number)))
            self.bench.finish()
        return 100 * num_requests / sum(map(self._cost, self.bench.plans))

    @property
    def is_reported(self):
        return self.bench.scheduler.load.drafts.is_drafter_failing

    def _cost(self, plan):
        return 1 + self.token_cost * (plan.width - 1) + self.pass_cost * plan.draft_passes

    def _num_right(self, count):
        return next((place for place in range(count) if self._rng.random() >= self.chance), count)


def best_speedup(stream):
    return max(
        sum(stream.chance**place for place in range(width)) / (1 + (stream.token_cost + stream.pass_cost) * (width - 1))
        for width in (1, *WIDTHS[:-1])
    )


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("token_cost", "pass_cost", "chance"), [(0.01, 0.05, 0.8), (0.1, 0.2, 0.7), (0.9, 0.2, 0.8)])
def test_it_comes_near_the_best_fixed_length_which_may_be_none(depth, token_cost, pass_cost, chance):
    stream = Stream(depth, token_cost, pass_cost, chance)
    stream.speedup(2)
    assert stream.speedup(6) > max(0.97, 0.88 * best_speedup(stream)) and not stream.is_reported


@pytest.mark.parametrize("depth", [1, 2])
def test_a_drafter_that_is_never_accepted_is_dropped_and_reported_and_comes_back_when_it_is_right(depth):
    stream = Stream(depth, 0.02, 0.08)
    stream.speedup(2)
    assert stream.speedup(8) > 0.97 and stream.is_reported
    stream.chance = 0.9
    stream.speedup(6)
    assert stream.speedup(3) > 0.8 * best_speedup(stream) and not stream.is_reported


def test_drafts_that_were_once_slow_are_used_again_when_they_have_become_cheap():
    stream = Stream(2, 1.5, 0.1, 0.8)
    assert stream.speedup(4) > 0.9
    stream.token_cost = 0.02
    stream.speedup(10)
    assert stream.speedup(3) > 0.8 * best_speedup(stream)


@pytest.mark.parametrize("depth", [1, 2])
def test_chance_matches_in_random_text_cost_next_to_nothing(depth):
    stream = Stream(depth, 0.2, 0.0, has_drafter=False, matches_text=True)
    assert stream.speedup(6) > 0.97 and not stream.is_reported


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("has_drafter", [False, True])
def test_a_long_match_gets_the_longest_drafts(depth, has_drafter, monkeypatch):
    monkeypatch.setattr(hash_model, "next_token", lambda context, _: (context[-1] + 1) % hash_model.VOCAB_SIZE)
    stream = Stream(depth, 0.01, 0.05, 0.6, has_drafter=has_drafter, matches_text=True)
    stream.bench.scheduler.submit(Submit(0, [*range(hash_model.VOCAB_SIZE)] * 2, Sampling(max_tokens=600)))
    stream.bench.finish()
    runs = [len(output.token_ids) for output in stream.bench.outputs[0]]
    assert runs.count(16) > 30 and not any(plan.draft_passes for plan in stream.bench.plans[10:-3])
