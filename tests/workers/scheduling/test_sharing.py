"""A short prompt does not wait, and nobody starves."""

import random
from itertools import count, groupby

import pytest
from msgspec.structs import replace

from tests.support.hash_model import VOCAB_SIZE
from tests.support.scheduler_bench import Bench, capacity_of, speculation_of
from xpuray_worker.protocol.messages import Fork, Pooling, Sampling, Submit
from xpuray_worker.scheduling.budget import LayerCosts
from xpuray_worker.scheduling.plan import StepResult
from xpuray_worker.scheduling.scheduler import Scheduler

STEP = 64


class Clients(Bench):
    def __init__(self, speculation=None, loras=0, layer_costs=None, pooled_size=0, **limits):
        capacity = capacity_of(**{"rows": 8, "tokens": STEP, "block_size": 8, "pages": 2000, **limits})
        capacity = replace(
            capacity, speculation=speculation, max_loras=loras, max_cpu_loras=4 * loras, pooled_size=pooled_size
        )
        super().__init__(capacity, layer_costs=layer_costs)
        self.time_s = lambda plan: 1 + sum(plan.counts[plan.num_decodes :]) / 4
        self._ids = count()
        self.prompts = {}

    def ask(self, length, max_tokens=1, n=1, stem=(), **sampling):
        number = next(self._ids)
        self.prompts[number] = [*stem, *random.Random(number).choices(range(VOCAB_SIZE), k=length)]
        forks = [Fork(id=next(self._ids), seed=seed, prompt=None, output=[]) for seed in range(1, n)]
        sampling = Sampling(max_tokens=max_tokens, **sampling)
        self.scheduler.submit(Submit(number, self.prompts[number], sampling, forks=forks))
        return number

    def run(self, steps):
        for _ in range(steps):
            self.step()

    def steps_until_sampled(self, number):
        """From now, counting the step that samples its first token."""
        first = len(self.plans)
        for _ in range(2000):
            self.step()
            if self.tokens(number):
                return len(self.plans) - len(self.in_flight) - first
        raise AssertionError("it was never answered")


@pytest.mark.parametrize("states", [0, 50])
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    "ahead",
    [[(1500, 1)], [(600, 1)] * 5, [(1500, 1), (300, 1)], [(30, 1)] * 300, [(600, 2)], [(600, 128)]],
    ids=["long", "several", "long and medium", "many", "n=2", "n=128"],
)
def test_a_short_prompt_is_in_the_next_step(ahead, steps_before, states):
    clients = Clients(states=states, rows=16)
    for length, n in ahead:
        clients.ask(length, n=n)
    clients.run(steps_before)
    assert clients.steps_until_sampled(clients.ask(10)) == 1


def pooling_clients(**limits):
    clients = Clients(pooled_size=1, **limits)
    requests = count()

    def ask(num_inputs, length=STEP // 2, priority=0):
        pooling = Pooling(request=next(requests))
        return [clients.ask(length, pooling=pooling, priority=priority) for _ in range(num_inputs)]

    return clients, ask


@pytest.mark.parametrize("steps_before", [0, 30])
def test_a_small_pooling_request_shares_the_steps_with_a_large_one_of_like_inputs(steps_before):
    clients, ask = pooling_clients()
    ask(300)
    clients.run(steps_before)
    assert clients.steps_until_sampled(ask(10)[-1]) <= 12  # a step holds one input of each


def test_a_pooling_input_that_has_started_does_not_wait_for_a_later_request():
    clients, ask = pooling_clients()
    *_, last = ask(50, length=3 * STEP)
    ask(1)
    while clients.scheduler.load.num_waiting:
        clients.step()
    ask(50, length=STEP)
    assert clients.steps_until_sampled(last) <= 6


def test_a_pooling_request_takes_turns_with_those_of_its_own_priority():
    clients, ask = pooling_clients()
    ask(200, priority=1)
    ask(200)
    clients.run(95)
    assert clients.steps_until_sampled(*ask(1, priority=1)) <= 10


def test_an_earlier_pooling_request_does_not_keep_the_memory_from_a_long_input():
    clients, ask = pooling_clients(pages=40)
    ask(600, length=30)
    clients.run(3)
    assert clients.steps_until_sampled(*ask(1, length=200)) <= 20


def test_a_flow_of_small_pooling_requests_does_not_starve_a_large_one():
    clients, ask = pooling_clients()
    large, small = ask(20), [ask(1)[0] for _ in range(8)]
    for _ in range(200):
        clients.step()
        small = [ask(1)[0] if clients.tokens(each) else each for each in small]
    assert all(map(clients.tokens, large))


def test_a_short_turn_of_a_long_conversation_counts_as_short():
    clients = Clients()
    history = clients.prompts[clients.ask(1000)]
    clients.finish()
    clients.ask(500)
    clients.run(2)
    assert clients.steps_until_sampled(clients.ask(10, stem=history)) == 1


def test_a_short_prompt_passes_where_time_and_not_tokens_limits_the_step():
    clients = Clients(layer_costs=LayerCosts(token_s=0.04))
    clients.ask(1000)
    clients.run(2)
    assert clients.steps_until_sampled(clients.ask(10)) == 1 and sum(clients.plans[2].counts) <= 26


def test_a_short_prompt_takes_the_next_free_row_from_the_further_choices_of_a_request():
    clients = Clients()
    clients.ask(41, max_tokens=10, n=128)
    clients.run(5)
    assert clients.scheduler.load.num_running == 8 and clients.steps_until_sampled(clients.ask(20)) <= 10


@pytest.mark.parametrize("states", [0, 4])
def test_a_short_prompt_passes_one_that_waits_for_memory(states):
    clients = Clients(pages=120, states=states)
    clients.ask(500, max_tokens=100)
    clients.run(12)
    blocked = clients.ask(600)
    clients.run(3)
    assert clients.steps_until_sampled(clients.ask(10)) == 1 and clients.scheduler.load.num_waiting == 1
    clients.finish()
    assert clients.tokens(blocked) and clients.scheduler.load.num_preemptions == 0


@pytest.mark.parametrize(
    ("limits", "length", "max_tokens"),
    [({}, 20, 1), ({}, STEP, 1), ({}, 5, 9), ({"rows": 2}, 5, 3), ({"rows": 1}, 5, 3), ({"pages": 82}, 10, 12)],
)
def test_an_endless_flow_of_short_prompts_does_not_starve_long_ones(limits, length, max_tokens):
    clients = Clients(**limits)
    for step in range(120):
        if step == 3:
            longs = [clients.ask(640), clients.ask(640)]
        clients.ask(length, max_tokens)
        clients.ask(length, max_tokens)
        clients.step()
    assert all(map(clients.tokens, longs))


def test_short_prompts_do_not_keep_the_adapter_slot_from_a_long_one():
    clients = Clients(loras=1)
    for step in range(80):
        if step == 9:
            long = clients.ask(300, adapter="long")
        clients.ask(5, 3, adapter="ab"[step % 2])
        clients.step()
    assert clients.tokens(long)


def test_a_short_prompt_does_not_pass_a_more_urgent_one_and_an_urgent_one_passes_all():
    clients = Clients()
    clients.ask(10 * STEP)
    clients.step()
    assert clients.steps_until_sampled(clients.ask(5, priority=1)) == 10
    clients.ask(10 * STEP)
    clients.step()
    assert clients.steps_until_sampled(clients.ask(8 * STEP, priority=-1)) == 8


@pytest.mark.parametrize("lengths", [(1024, 1024), (16, 2000)])
def test_a_bulk_of_prompts_fills_its_steps(lengths):
    rng, limits = random.Random(0), {"rows": 256, "tokens": 2048, "block_size": 64, "pages": 9000}
    scheduler, sizes, order = Scheduler(capacity_of(**limits), prefix_caching=False), [], []
    for number in range(256):
        scheduler.submit(Submit(number, [1] * rng.randint(*lengths), Sampling(max_tokens=200)))
    while scheduler.load.num_waiting:
        sizes.append(sum((plan := scheduler.plan()).counts))
        order += scheduler.starting()
        scheduler.retire(StepResult([1] * len(plan.all_sampled)), 1.0)
    assert set(sizes[:-1]) == {2048} and (order == sorted(order) or lengths[0] < lengths[1])


@pytest.mark.parametrize("speculation", [None, speculation_of(3)])
def test_streams_get_a_quarter_of_the_time_to_themselves_beside_long_prompts(speculation):
    clients = Clients(speculation)
    clients.ask(5, max_tokens=900)
    clients.run(3)
    longs, first = [clients.ask(2000), clients.ask(900)], len(clients.plans)
    clients.steps_until_sampled(longs[0])
    plans = clients.plans[first:]
    alone = [plan for plan in plans if plan.num_decodes == len(plan.rows)]
    assert 0.2 < sum(map(clients.time_s, alone)) / sum(map(clients.time_s, plans)) < 0.3
    assert len(list(groupby(plan.num_decodes == len(plan.rows) for plan in plans))) > 20
    assert all(plan.width == (3 if speculation else 1) for plan in alone)


def test_a_short_prompt_does_not_wait_for_the_steps_that_are_the_streams():
    clients = Clients()
    clients.ask(5, max_tokens=900)
    clients.ask(3000)
    for _ in range(12):
        clients.run(3)
        assert clients.steps_until_sampled(clients.ask(10)) == 1
