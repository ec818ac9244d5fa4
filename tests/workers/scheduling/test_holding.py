"""Priorities, and sequences that sit steps out while their masks are computed."""

import random
from collections import defaultdict

import pytest
from msgspec.structs import replace

from tests.support.hash_model import expected_output
from tests.support.scheduler_bench import Bench, capacity_of, random_request
from xpuray_worker.protocol.messages import Constraint, Sampling, Submit


def test_a_lower_priority_starts_sooner_and_equals_start_in_order_of_arrival():
    bench = Bench(capacity_of(rows=1))
    for number, priority in enumerate([0, 5, -1, 0, -1]):
        bench.scheduler.submit(Submit(number, [number], Sampling(max_tokens=2, priority=priority)))
    bench.finish()
    assert list(bench.outputs) == [2, 4, 0, 3, 1]


@pytest.mark.parametrize("num_state_slots", [0, 2])
def test_a_guided_sequence_samples_once_for_each_mask_however_late_it_comes(num_state_slots):
    capacity, num_preemptions = capacity_of(pages=12, states=num_state_slots), 0
    for seed in range(20):
        rng, stems = random.Random(seed), [[1, 2, 3]]
        bench = Bench(capacity, lookahead_tokens=2)
        requests = [random_request(rng, number, capacity, stems) for number in range(10)]
        guided = set(rng.sample(range(10), 6))
        for request in requests:
            constraint = Constraint() if request.id in guided else None
            bench.scheduler.submit(replace(request, sampling=replace(request.sampling, constraint=constraint)))
        num_masks = defaultdict(int)
        for _ in range(20_000):
            for sequence in bench.scheduler.guided():
                if sequence.is_held and sequence.num_known_tokens == sequence.num_tokens and rng.random() < 0.4:
                    sequence.is_held = False
                    num_masks[sequence.id] += 1
            bench.step()
            if not bench.scheduler.busy:
                break
        for request in requests:
            assert request.output + bench.tokens(request.id) == expected_output(request.prompt, request.sampling)[0]
        assert num_masks == {number: len(bench.outputs[number]) for number in guided}
        num_preemptions += bench.scheduler.load.num_preemptions
    assert num_preemptions > 0
