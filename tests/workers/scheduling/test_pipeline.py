"""The scheduler on a pipeline with modelled times. No device is involved."""

import random
from collections import deque
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support.hash_model import VOCAB_SIZE, expected_output
from tests.support.scheduler_bench import PipelineBench, capacity_of, speculation_of, with_slabs
from xpuray_worker.protocol.messages import CANARY_ID, CacheGroup, Canary, Sampling, Submit
from xpuray_worker.scheduling.admitting import Admitter
from xpuray_worker.scheduling.budget import DecodeCosts
from xpuray_worker.scheduling.plan import StepResult
from xpuray_worker.scheduling.scheduler import Scheduler

TOKEN_S = 0.02  # of a prompt; a step's weights take 1 to read


class Stages:
    """Equal stages, each of which takes one step at a time. Every token is 0, and each draft stands with `chance`."""

    def __init__(self, count, *, context_s=0.0, draft_s=0.0, chance=0.0, depth=None, has_costs=True, **changes):
        capacity = capacity_of(rows=16, tokens=2048, block_size=16, pages=20_000, states=changes.pop("states", 0))
        costs = DecodeCosts(1.0, 0.001, context_s, 0.0, (1 / count,) * count) if has_costs else None
        capacity = replace(capacity, num_stages=count, **changes)
        self.scheduler = Scheduler(capacity, prefix_caching=True, decode_costs=costs)
        self.context_s, self.draft_s, self.chance, self.depth = context_s, draft_s, chance, depth or count + 1
        self.now_s, self.free_s, self.in_flight = 0.0, [0.0] * count, deque()
        self.plans, self.times, self._lengths, self._rng = [], [], {}, random.Random(0)

    def ask(self, length, max_tokens=1):
        self.scheduler.submit(Submit(number := len(self.times), [number] * length, Sampling(max_tokens=max_tokens)))
        self.times.append([])  # of its tokens
        return number

    def step(self):
        while len(self.in_flight) < self.depth and (plan := self.scheduler.plan()):
            ready_s = self.now_s
            for stage, free_s in enumerate(self.free_s):
                ready_s = self.free_s[stage] = max(ready_s, free_s) + self._cost_s(plan) / len(self.free_s)
            self.plans.append(plan)
            self.in_flight.append((plan, ready_s))
        before_s, (plan, self.now_s) = self.now_s, self.in_flight.popleft()
        counts = [self._standing(plan) for _ in plan.rows] if plan.width > 1 else []
        result = StepResult([0] * plan.width * len(plan.all_sampled), counts=counts)
        for output in self.scheduler.retire(result, self.now_s - before_s):
            self.times[output.id] += [self.now_s] * len(output.token_ids)

    def until(self, condition):
        while not condition():
            self.step()
        return self.now_s

    def finish(self):
        return self.until(lambda: not self.scheduler.busy)

    def decode(self, lengths, num_steps):
        """Tokens in a unit of time, once all the prompts have been computed."""
        for length in lengths:
            self.ask(length, 10_000)
        began_s, before = self.until(lambda: all(self.times)), sum(map(len, self.times))
        for _ in range(num_steps):
            self.step()
        return (sum(map(len, self.times)) - before) / (self.now_s - began_s)

    def _standing(self, plan):
        return 1 + next((n for n in range(plan.draft_passes) if self._rng.random() >= self.chance), plan.draft_passes)

    def _cost_s(self, plan):
        self._lengths |= {each.row: len(each.prompt) for each in plan.admissions}  # so that runs can be compared
        decodes_s = sum(0.001 + self.context_s * self._lengths[row] for row in plan.rows[: plan.num_decodes])
        return (1 + decodes_s) * (1 + self.draft_s * (plan.width - 1)) + TOKEN_S * sum(plan.counts[plan.num_decodes :])


@pytest.mark.parametrize("states", [0, 40])
@pytest.mark.parametrize(("count", "length", "least"), [(2, 4096, 1.6), (3, 8200, 2.4), (4, 50_000, 3.4)])
def test_one_prompt_fills_the_stages(count, length, least, states):
    alone, stages = Stages(1, states=states), Stages(count, states=states)
    alone.ask(length), stages.ask(length)
    assert alone.finish() / stages.finish() > least
    assert all(plan.starts[0] % 16 == 0 and plan.counts[0] <= 2048 for plan in stages.plans)


@pytest.mark.parametrize(
    ("length", "chunks"), [(400, [400]), (600, [304, 296]), (4096, [512] * 8), (40_960, [2048] * 20)]
)
def test_chunks_are_equal_and_neither_tiny_nor_larger_than_a_step(length, chunks):
    stages = Stages(2)
    stages.ask(length)
    stages.finish()
    assert [plan.counts[0] for plan in stages.plans] == chunks


@pytest.mark.parametrize(("lengths", "num_steps"), [([300] * 4, 4), ([500, 200], 2), ([10] * 8, 1)])
def test_short_prompts_go_in_separate_steps_unless_they_are_tiny(lengths, num_steps):
    stages = Stages(2)
    for length in lengths:
        stages.ask(length)
    stages.finish()
    assert len(stages.plans) == num_steps


def test_a_short_request_behind_a_long_prompt_is_in_the_next_step():
    stages = Stages(3)
    stages.ask(50_000)
    stages.step()
    count = len(stages.plans)
    stages.ask(200)
    stages.step()
    assert stages.plans[count].counts[0] == 200


def test_a_long_prompt_moves_on_however_many_short_ones_pass_it():
    stages = Stages(2)
    stages.ask(4096)
    for _ in range(20):
        stages.ask(400)
        stages.step()
    assert sum(map(bool, stages.times)) >= 15
    assert max(start for plan in stages.plans for start in plan.starts) >= 3000


@pytest.mark.parametrize("count", [2, 4])
def test_beside_a_stream_chunks_are_small_and_the_stream_gets_time_of_its_own(count):
    stages = Stages(count, max_chunk_beside_decodes=256)
    stages.decode([10], 1)
    began_s, prompt = stages.now_s, stages.ask(40_000)
    took_s = stages.until(lambda: stages.times[prompt]) - began_s
    assert max(max(plan.counts) for plan in stages.plans) == 256
    chunk_s = 1 + 256 * TOKEN_S
    assert max(later - earlier for earlier, later in pairwise(stages.times[0])) < 2.1 * chunk_s
    assert 0.15 < sum(plan.num_decodes == len(plan.rows) for plan in stages.plans) / took_s < 0.35
    assert took_s < 1.7 * 40_000 / 256 * chunk_s / count


def test_asking_again_while_steps_are_in_flight_does_not_search_the_queue_again(monkeypatch):
    stages = Stages(2, num_pages=100, max_model_len=1600)
    stages.ask(1000, 500), stages.ask(1000)
    stages.until(lambda: stages.times[0])
    assert stages.scheduler.plan().num_decodes == 1
    monkeypatch.delattr(Admitter, "search")
    assert stages.scheduler.plan() is None


def test_short_contexts_decode_in_one_batch():
    stages = Stages(2, context_s=1e-5)
    stages.decode([200] * 6, 20)
    assert [plan.num_decodes for plan in stages.plans[-10:]] == [6] * 10


@pytest.mark.parametrize(
    ("count", "lengths", "least"),
    [(2, [8000, 8000], 1.5), (2, [8000, 8000, 500, 500], 1.5), (2, [4000] * 3, 1.25), (4, [4000] * 8, 2.6)],
)
def test_long_contexts_decode_in_even_batches(count, lengths, least):
    alone, stages = Stages(1, depth=1, context_s=2e-4), Stages(count, context_s=2e-4)
    assert stages.decode(lengths, 120) > least * alone.decode(lengths, 20)


def test_batches_merge_when_the_long_contexts_have_ended():
    stages = Stages(2, context_s=2e-4)
    stages.decode([8000, 8000, 20, 20, 20], 20)
    assert all(plan.num_decodes < 5 for plan in stages.plans[-10:])
    stages.scheduler.abort(0), stages.scheduler.abort(1)
    stages.decode([], 10)
    assert [plan.num_decodes for plan in stages.plans[-5:]] == [3] * 5


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_no_sequence_is_starved_at_any_depth(depth):
    stages = Stages(3, depth=depth, has_costs=False)
    stages.decode([3000, 2000, 900, 50, 40, 30, 20], 10)
    before = list(map(len, stages.times))
    stages.decode([], 70)
    assert min(len(times) - count for times, count in zip(stages.times, before, strict=True)) >= 20


@pytest.mark.parametrize("lengths", [[100], [8000, 8000], [6000] * 3, [3000] * 6])
@pytest.mark.parametrize(("draft_s", "chance"), [(0.03, 0.8), (0.3, 0.7), (1.2, 0.8)])
def test_adaptive_drafts_come_near_the_best_fixed_length_which_may_be_none(lengths, draft_s, chance):
    widths, options = (2, 3, 4, 5, 8), {"context_s": 2e-4, "draft_s": draft_s, "chance": chance}
    stages = Stages(3, speculation=speculation_of(*widths, is_adaptive=True), **options)
    best = max(sum(chance**n for n in range(width)) / (1 + draft_s * (width - 1)) for width in (1, *widths))
    stages.decode(lengths, 150)
    assert stages.decode([], 400) > max(0.9, 0.88 * best) * Stages(3, **options).decode(lengths, 60)


def test_the_drafter_does_not_write_to_a_page_that_a_chunk_in_flight_has_yet_to_read():
    capacity = capacity_of(tokens=8, block_size=1, context=60, groups=(CacheGroup(4),))
    capacity = replace(capacity, num_stages=2, speculation=speculation_of(3))
    bench = PipelineBench(with_slabs(capacity, 20), prefix_caching=False)
    requests = [Submit(n, [n % VOCAB_SIZE] * (2 + 3 * n), Sampling(max_tokens=30)) for n in range(8)]
    for request in requests:
        bench.scheduler.submit(request)
    bench.finish()
    assert any(plan.draft_passes for plan in bench.plans)
    assert all(bench.tokens(each.id) == expected_output(each.prompt, each.sampling)[0] for each in requests)


def test_each_step_of_the_canary_has_the_pipeline_to_itself():
    bench = PipelineBench(replace(capacity_of(), num_stages=3))
    bench.scheduler.submit(Submit(0, [1] * 100, Sampling(max_tokens=5)))
    bench.step()
    bench.scheduler.ask_canary(Canary())
    count, bench.is_back = len(bench.plans), iter([False, True] * 100).__next__
    while not bench.outputs[CANARY_ID]:
        bench.step()
        assert len(bench.plans) == count or len(bench.in_flight) <= 1
    assert [plan.rows for plan in bench.plans[count:]] == [[4]] * 4
    bench.finish()
    assert len(bench.tokens(0)) == 5
