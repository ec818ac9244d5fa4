import random

import pytest
from msgspec.structs import replace

from tests.support.fake_host import FakeHost, random_intervals
from tests.support.hash_model import POISON, VOCAB_SIZE, expected_output, score, seen
from tests.support.scheduler_bench import (
    LOST,
    Bench,
    PipelineBench,
    capacity_of,
    random_places,
    random_request,
    random_speculation,
    with_slabs,
)
from xpuray_worker.protocol.messages import CacheGroup, Constraint, Sampling, Submit
from xpuray_worker.scheduling.budget import DecodeCosts
from xpuray_worker.scheduling.host.prefixes import Speeds


def make_masks_late(bench, rng):
    """Does to guided sequences what `Masks` may: their masks come in any step, and cover any number of drafts."""
    step = bench.step

    def limits(plan):
        masked = bench.scheduler.masked(plan) if plan.masked else {}
        assert plan.width > 1 or not any(each.num_known_tokens > each.num_tokens + 1 for each in masked.values())
        found = {index: rng.randint(-1, plan.width) if each.has_quick_masks else 0 for index, each in masked.items()}
        for index, sequence in masked.items():
            sequence.has_quick_masks &= found[index] >= 0
        return found

    def step_with_masks():
        for sequence in bench.scheduler.guided():
            if sequence.is_held and sequence.num_known_tokens == sequence.num_tokens and rng.random() < 0.6:
                sequence.is_held, sequence.has_quick_masks = False, rng.random() < 0.8
        step()

    bench.limits, bench.step = limits, step_with_masks


def random_groups(rng):
    """One with full attention leads, if there is any."""
    windows = rng.choice([[None], [None], [5], [None, 3], [None, None, 9], [2, 12], [None, 1, 16]])
    return tuple(CacheGroup(window, rng.choice([1, 1, 2, 5])) for window in windows)


def random_capacity(rng, has_states, has_drafts, has_images=False):
    rows, block_size = rng.randint(1, 6), rng.choice([1, 2, 4, 8])
    context = rng.randint(3, min(60, rng.randint(3, 20) * block_size))
    limits = {"rows": rows, "block_size": block_size, "context": context, "chunk": rng.choice([0, 1, 5])}
    capacity = capacity_of(tokens=rng.randint(rows, 24), groups=random_groups(rng), **limits)
    if has_drafts:
        speculation, loras = random_speculation(rng, capacity.max_num_batched_tokens), rng.choice([0, 0, 2])
        capacity = replace(capacity, speculation=speculation, max_loras=loras, max_cpu_loras=2 * loras)
    if has_images:  # no model with states has images that attend both ways
        are_whole = not has_states and rng.random() < 0.6
        capacity = replace(capacity, max_image_tokens=rng.choice([1, 4, 13]), images_attend_both_ways=are_whole)
    return with_slabs(capacity, rng.choice([0, 0, 1, 3, 8, 30]), has_states=has_states)


def random_host(rng, capacity):
    capacity = replace(capacity, num_host_slabs=rng.choice([1, 5, 20, 100, 1000]))
    speeds = Speeds(slab_s=rng.choice([0, 0, 0.04, 0.4]), token_s=0.1, latency_s=0)
    return capacity, FakeHost(capacity, rng, rng.randint(1, 3), speeds, random_intervals(rng, capacity.block_size))


def strike(bench, rng, requests):
    """Damages an entry, or kills the group in the midst of its copies. These requests go on in the next."""
    if rng.random() < 0.4:
        bench.host.damage()
        return
    bench.restart(drops_unconfirmed=rng.random() < 0.1)
    for request in requests:
        if not any(output.finish_reason for output in bench.outputs[request.id]):
            bench.scheduler.submit(replace(request, output=request.output + bench.tokens(request.id)))


def random_pipeline(rng, capacity, stages, options):
    costs = rng.choice([None, DecodeCosts(1.0, 0.01, rng.choice([0, 0.03, 1]), 0.1, (1 / stages,) * stages)])
    depth = rng.choice([1, 2, None, None, None])
    bench = PipelineBench(replace(capacity, num_stages=stages), depth, decode_costs=costs, **options)
    bench.is_back = lambda: rng.random() < 0.8
    return bench


def run_random_workload(seed, has_states, has_drafts, has_host=False, stages=1, has_images=False):
    rng = random.Random(seed)
    capacity = random_capacity(rng, has_states, has_drafts, has_images)
    capacity, host = random_host(rng, capacity) if has_host else (capacity, None)
    depth, prefix_caching, lookahead = rng.choice([1, 2, 2]), rng.random() < 0.8 or has_host, rng.choice([0, 0, 3, 128])
    options = {"host": host, "prefix_caching": prefix_caching, "lookahead_tokens": lookahead}
    bench = Bench(capacity, depth, **options) if stages == 1 else random_pipeline(rng, capacity, stages, options)
    bench.items_a_step, has_faults = (None, 1, 4)[seed % 3], has_host and seed % 5 < 3
    bench.time_s = lambda _: seed % 2
    if has_masks := has_drafts and rng.random() < 0.4:
        make_masks_late(bench, rng)
    stems = [rng.choices(range(VOCAB_SIZE), k=60)]
    requests, aborted, places = [], {}, random_places(rng, capacity) if has_images else ()
    bench.has_arrived = lambda: rng.random() < 0.5
    for number in range(rng.randint(1, 25)):
        request = random_request(
            rng, number, capacity, stems, rng.choice([None, *"abc"]) if capacity.max_loras else None, places
        )
        if has_masks and rng.random() < 0.5:
            request = replace(request, sampling=replace(request.sampling, constraint=Constraint()))
        if rng.random() < 0.1:
            request = replace(request, sampling=replace(request.sampling, priority=rng.choice([-1, 1])))
        if requests and rng.random() < 0.15:  # a further choice
            last = requests[-1]
            request = Submit(number, last.prompt, replace(last.sampling, seed=rng.randrange(3)))
        requests.append(request)
        bench.scheduler.submit(request)
        for _ in range(rng.choice([0, 0, 1, 3, 10])):
            bench.step()
        if rng.random() < 0.15:
            victim = rng.randrange(number + 1)
            bench.scheduler.abort(victim)
            aborted.setdefault(victim, len(bench.outputs[victim]))
        if has_faults and rng.random() < 0.2:
            strike(bench, rng, [each for each in requests if each.id not in aborted])
    bench.finish()
    assert not bench.scheduler.images.wanting
    if has_host and not has_faults:
        assert not bench.scheduler.load.host.num_damaged_entries
        assert set(host.entries()) == set(bench.scheduler.host.index.entries())

    for request in requests:
        whole, reason = expected_output(request.prompt, request.sampling)
        outputs, got = bench.outputs[request.id], request.output + bench.tokens(request.id)
        if request.id in aborted:
            assert len(outputs) == aborted[request.id] and got == whole[: len(got)]
            continue
        if outputs[-1].error_kind == "unavailable":
            assert got == request.output and any(span.digest.startswith(LOST) for span in request.sampling.images)
            continue
        assert got == whole
        assert [output.finish_reason for output in outputs] == [None] * (len(outputs) - 1) + [reason]
        if (
            request.sampling.prompt_logprobs is not None
            and not request.output
            and whole
            and not request.sampling.adapter
        ):
            prompt = seen(request.prompt, request.sampling.images)
            assert outputs[0].prompt_logprobs == [score(prompt[:end]) for end in range(1, len(prompt))]

    for number in range(capacity.max_num_seqs):  # no row or state slot has leaked either
        bench.scheduler.submit(Submit(100 + number, [1], Sampling(max_tokens=1)))
    fitting = [
        count
        for count in range(capacity.max_num_seqs + 1)
        if has_states * count + sum(-(-count // each.pages_per_slab) for each in capacity.groups) <= capacity.num_slabs
    ]
    plans = [bench.scheduler.plan()] if stages == 1 else list(iter(bench.scheduler.plan, None))
    if stages == 1 or not any(plan.state_saves for plan in plans):  # whose slots the later steps would lack
        assert sum(len(plan.rows) for plan in plans) == fitting[-1]
    return bench.scheduler.load


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 10_000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_states", [False, True])
def test_random_workloads_end_with_the_right_output_and_no_leak(seeds, has_states):
    loads = [run_random_workload(seed, has_states, has_drafts=False) for seed in seeds]
    assert sum(load.num_preemptions > 0 for load in loads) > len(seeds) / 20
    assert sum(load.num_prefix_hits > 0 for load in loads) > len(seeds) / 4


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 6000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_states", [False, True])
def test_random_workloads_with_drafts_adapters_and_late_masks_end_the_same(seeds, has_states):
    loads = [run_random_workload(seed, has_states, has_drafts=True) for seed in seeds]
    assert sum(load.num_preemptions > 0 for load in loads) > len(seeds) / 20
    assert sum(load.num_prefix_hits > 0 for load in loads) > len(seeds) / 4
    assert sum(any(load.drafts.accepted_by_position[1:]) for load in loads) > len(seeds) / 4


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 4000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_states", [False, True])
def test_random_workloads_with_host_memory_kills_and_damage_end_the_same(seeds, has_states):
    loads = [run_random_workload(seed, has_states, has_drafts=seed % 7 < 3, has_host=True).host for seed in seeds]
    assert sum(load.num_restored_tokens > 0 for load in loads) > len(seeds) / 5
    assert any(load.num_damaged_entries for load in loads)


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 4000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_states", [False, True])
def test_random_workloads_with_images_that_come_late_or_never_end_the_same(seeds, has_states):
    loads = [
        run_random_workload(seed, has_states, seed % 7 < 3, seed % 11 < 4, max(1, seed // 2 % 4), has_images=True)
        for seed in seeds
    ]
    assert sum(load.num_preemptions > 0 for load in loads) > len(seeds) / 20
    assert sum(load.num_prefix_hits > 0 for load in loads) > len(seeds) / 4
    assert sum(load.host.num_restored_tokens > 0 for load in loads) > len(seeds) / 20


@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 3000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_states", [False, True])
def test_random_workloads_end_the_same_in_a_pipeline(seeds, has_states):
    loads = [run_random_workload(seed, has_states, seed % 7 < 5, seed % 11 < 4, 2 + seed // 2 % 3) for seed in seeds]
    assert sum(load.num_preemptions > 0 for load in loads) > len(seeds) / 20
    assert sum(load.num_prefix_hits > 0 for load in loads) > len(seeds) / 4
    assert sum(any(load.drafts.accepted_by_position) for load in loads) > len(seeds) / 4
    assert sum(load.host.num_restored_tokens > 0 for load in loads) > len(seeds) / 20


@pytest.mark.parametrize("clients", [3, 4, 5, 16])
@pytest.mark.parametrize("max_tokens", [20, 300])
def test_a_cache_that_just_holds_the_batch_runs_it_whole_and_preempts_nothing(clients, max_tokens):
    bench = Bench(capacity_of(rows=4, pages=4 * (12 + max_tokens) // 4))
    for number in range(clients):
        bench.scheduler.submit(Submit(number, [number] * 12, Sampling(max_tokens=max_tokens)))
    bench.finish()
    assert max(plan.num_decodes for plan in bench.plans) == min(clients, 4)
    assert bench.scheduler.load.num_preemptions == 0


def test_the_oldest_sequence_is_never_evicted():
    bench = Bench(capacity_of(pages=12), lookahead_tokens=0)
    for number in range(4):
        bench.scheduler.submit(Submit(number, [number] * 4, Sampling(max_tokens=40)))
    bench.finish()
    admitted = [admission.prompt[0] for plan in bench.plans for admission in plan.admissions]
    assert bench.scheduler.load.num_preemptions > 0 and admitted.count(0) == 1


def test_open_ended_requests_share_a_tight_cache_without_thrash():
    bench = Bench(capacity_of(rows=8, tokens=64, block_size=16, pages=40), prefix_caching=False)
    for number in range(8):
        bench.scheduler.submit(Submit(number, [number] * 10, Sampling(max_tokens=400)))
    bench.finish()
    assert max(plan.num_decodes for plan in bench.plans) >= 4
    assert sum(sum(plan.counts) for plan in bench.plans) < 2 * 8 * 410


def test_a_long_prompt_never_keeps_an_open_stream_out_of_a_step():
    bench = Bench(capacity_of(tokens=8))
    bench.scheduler.submit(Submit(0, [1], Sampling(max_tokens=60)))
    bench.step()
    bench.scheduler.submit(Submit(1, [2] * 100, Sampling(max_tokens=1)))
    bench.finish()
    assert all(plan.num_decodes == 1 for plan in bench.plans[1:60])


def test_a_prompt_takes_whole_steps_alone_and_small_chunks_beside_a_stream():
    bench = Bench(capacity_of(tokens=32, chunk=5))
    bench.scheduler.submit(Submit(0, [1] * 64, Sampling(max_tokens=60)))
    bench.scheduler.submit(Submit(1, [2] * 40, Sampling(max_tokens=1)))
    bench.finish()
    assert [plan.counts for plan in bench.plans[:11]] == [[32], [32], *[[1, 5]] * 8, [1]]


def test_copies_of_a_long_prompt_beside_a_stream_are_computed_once():
    bench = Bench(capacity_of(tokens=32, chunk=8))
    bench.scheduler.submit(Submit(0, [1], Sampling(max_tokens=60)))
    bench.step()
    for number in (1, 2, 3):
        bench.scheduler.submit(Submit(number, [2] * 42, Sampling(max_tokens=1)))
    bench.finish()
    assert [bench.outputs[number][0].num_cached_tokens for number in (1, 2, 3)] == [0, 40, 40]


def test_a_prompt_that_parts_from_a_long_one_does_not_wait_for_it():
    bench = Bench(capacity_of(tokens=32, chunk=8))
    bench.scheduler.submit(Submit(0, [1], Sampling(max_tokens=60)))
    bench.step()
    bench.scheduler.submit(Submit(1, [2] * 42, Sampling(max_tokens=1)))
    bench.scheduler.submit(Submit(2, [2] * 8 + [3] * 30, Sampling(max_tokens=1)))
    bench.step()
    assert bench.plans[1].counts == [1, 8, 8] and bench.plans[1].starts[2] == 8


def test_a_request_that_can_never_fit_is_refused_and_not_queued():
    bench = Bench(capacity_of(pages=4))
    bench.scheduler.submit(Submit(0, [1] * 10, Sampling(max_tokens=7)))
    assert bench.scheduler.load.num_waiting == 0
    bench.finish()
    [output] = bench.outputs[0]
    assert output.finish_reason == "error" and "17 tokens, and 16 fit" in output.error


def test_a_second_turn_computes_only_what_is_new():
    bench = Bench(capacity_of())
    bench.scheduler.submit(Submit(0, [3] * 10, Sampling(max_tokens=11)))
    bench.finish()
    bench.scheduler.submit(Submit(1, [3] * 10 + bench.tokens(0) + [5], Sampling(max_tokens=1)))
    bench.finish()
    assert bench.outputs[1][0].num_cached_tokens == 20 and bench.plans[-1].counts == [2]


def test_pages_that_gave_no_finite_logits_are_not_shared():
    bench = Bench(capacity_of())
    bench.scheduler.submit(Submit(0, [3] * 12 + [POISON], Sampling(max_tokens=3)))
    bench.finish()
    bench.scheduler.submit(Submit(1, [3] * 13, Sampling(max_tokens=1)))
    bench.finish()
    assert bench.outputs[0][0].finish_reason == "error" and bench.outputs[1][0].num_cached_tokens == 0
