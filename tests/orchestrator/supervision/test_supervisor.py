"""The supervisor's policies, each in a scene of its own, in virtual time."""

import asyncio
import functools
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support.fake_executor import FakeExecutor, Fault
from tests.support.hash_model import POISON, expected_output
from tests.support.modelled_machines import Machine
from tests.support.simulation import LONG_CONTEXT, generate, supervised, until
from tests.support.virtual_time import run_in_virtual_time
from xpuray.config.settings import parse_settings
from xpuray.errors import OverloadedError, RequestError, StartError, UnavailableError
from xpuray.supervision.streams import GIVEN_UP
from xpuray.supervision.supervisor import Supervisor
from xpuray_worker.protocol.messages import Sampling

LONG = [([1, 2, 3], Sampling(max_tokens=390, seed=seed)) for seed in range(2)]


def scene(test):
    @functools.wraps(test)
    def run(**arguments):
        run_in_virtual_time(test(**arguments))

    return run


def now_s():
    return asyncio.get_running_loop().time()


def expected(sequences):
    return [expected_output(*sequence) for sequence in sequences]


@pytest.fixture
def executor():
    return FakeExecutor(random.Random(0))


@scene
async def test_the_ranks_and_what_they_found_are_given_only_while_they_serve(executor):
    async with supervised(executor) as (supervisor, _):
        assert [placement.device for placement, _ in supervisor.ranks] == ["xpu:0", "xpu:1"]
        assert supervisor.ranks[0][1].capacity == supervisor.capacity
    assert supervisor.ranks == []


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("kind", ["stop", "stuck"])
@pytest.mark.parametrize("rank", [0, 1])
@scene
async def test_a_stall_turns_health_off_within_15_s_and_names_the_rank(executor, busy, kind, rank):
    async with supervised(executor) as (supervisor, incidents):
        streams = asyncio.create_task(generate(supervisor, LONG if busy else []))
        await asyncio.sleep(2)
        executor.groups[0].inject(Fault(kind, rank))
        stalled_s = now_s()
        await until(lambda: not supervisor.healthy)
        assert now_s() - stalled_s < 15 and supervisor.live
        assert await streams == expected(LONG if busy else [])
        await until(lambda: supervisor.healthy)
    assert [(each.kind, each.rank, each.device) for each in incidents] == [("hang", rank, f"xpu:{rank}")]


@scene
async def test_clients_that_soon_give_up_do_not_hide_a_stall(executor):
    async with supervised(executor) as (supervisor, incidents):
        await generate(supervisor, LONG)
        await asyncio.sleep(1)
        executor.groups[0].inject(Fault("stuck", 0))
        for _ in range(2):
            stream = supervisor.open(LONG)
            await asyncio.sleep(5)
            stream.close()
            await asyncio.sleep(1)
        assert [(each.kind, each.rank) for each in incidents] == [("hang", 0)]


@scene
async def test_a_stall_among_decodes_of_half_a_second_is_caught_within_15_s():
    executor = FakeExecutor(random.Random(0), costs_s=(0.42, 0.0, 0.01, 0.0, 0.0, 0.0, 0, 0))
    async with supervised(executor) as (supervisor, _):
        streams = asyncio.create_task(generate(supervisor, LONG))
        await asyncio.sleep(30)
        executor.groups[0].inject(Fault("device_hang", 1))
        stalled_s = now_s()
        await until(lambda: not supervisor.healthy)
        assert now_s() - stalled_s < 15 and await streams == expected(LONG)


@scene
async def test_prefill_steps_of_a_minute_after_hours_of_quick_decodes_are_healthy():
    executor = FakeExecutor(random.Random(0), costs_s=(0.05, 0.0, 1.5, 0.002, 0.0, 0.0, 0, 0))
    async with supervised(executor) as (supervisor, incidents):
        for _ in range(20):
            await generate(supervisor, LONG)
        started_s, sequences = now_s(), [(list(range(20)) * 19, Sampling(max_tokens=2))]
        assert await generate(supervisor, sequences) == expected(sequences)
        assert now_s() - started_s > 500 and not incidents


@scene
async def test_prompts_that_share_slow_steps_each_show_their_progress_and_both_outlive_a_fault():
    executor = FakeExecutor(random.Random(0), costs_s=(0.05, 0.0, 0.5, 0.0, 0.0, 0.0, 0, 0))
    long, short = ([([token] * length, Sampling(max_tokens=2))] for token, length in ((1, 380), (2, 120)))
    async with supervised(executor) as (supervisor, incidents):
        streams, seen = [asyncio.create_task(generate(supervisor, long))], []
        await asyncio.sleep(20)
        streams.append(asyncio.create_task(generate(supervisor, short)))
        for _ in range(70):
            await asyncio.sleep(1)
            seen.append({each["total"]: each["done"] for each in supervisor.status()["replicas"][0]["prefills"]})
        both = [each for each in seen if len(each) == 2]
        for total in (380, 120):
            done = [each[total] for each in both]
            assert done == sorted(done) and done[0] + 16 < done[-1] < total
        assert not incidents
        executor.groups[-1].inject(Fault("kill", 1))
        assert await streams[1] == expected(short) and not streams[0].done()
        assert await streams[0] == expected(long) and len(incidents) == 1


@scene
async def test_three_faults_in_a_row_are_recovered_at_once_and_more_back_off_until_the_budget_is_spent(executor):
    async with supervised(executor) as (supervisor, incidents):
        streams = asyncio.create_task(generate(supervisor, LONG))
        while supervisor.live:
            await asyncio.sleep(0.6)
            executor.groups[-1].inject(Fault("kill", 1))
            await until(lambda: not supervisor.healthy)
            await until(lambda: supervisor.healthy or not supervisor.live)
        delays = [f"Restarting in {delay} s." for delay in (1, 2, 4, 8, 16)]
        assert [each.action for each in incidents] == ["Restarting."] * 3 + delays + ["Giving up."]
        for (tokens, ending), (whole, _) in zip(await streams, expected(LONG), strict=True):
            assert "restart budget is spent. Rank 1 ended" in ending and tokens == whole[: len(tokens)]
        with pytest.raises(UnavailableError, match="Rank 1 ended"):
            supervisor.open(LONG)


@scene
async def test_a_fault_every_minute_never_spends_the_budget(executor):
    async with supervised(executor) as (_, incidents):
        for _ in range(30):
            executor.groups[-1].inject(Fault("kill", 0))
            await asyncio.sleep(60)
    assert [each.action for each in incidents] == ["Restarting."] * 30


@scene
async def test_a_request_that_kills_the_group_twice_alone_is_refused_and_the_others_finish(executor):
    deadly = [([9] * 40, Sampling(max_tokens=9))]
    executor.deadly.append(deadly[0][0])
    async with supervised(executor) as (supervisor, incidents):
        others, [(_, ending)] = await asyncio.gather(generate(supervisor, LONG), generate(supervisor, deadly))
        assert others == expected(LONG) and "twice when it ran alone" in ending
        assert [group.last_prompts for group in executor.groups if group.fault][-2:] == [executor.deadly] * 2 and len(
            incidents
        ) <= 4
        count = len(incidents)
        assert await generate(supervisor, deadly) == [([], ending)] and len(incidents) == count


FIELD_PROMPT = [(list(range(20)) * 1024, Sampling(max_tokens=3))]


def field_executor(max_num_batched_tokens=2048):
    """The 32B shape, at about the speed of four B60s."""
    executor = FakeExecutor(random.Random(0), 4, machine=Machine(3, 30))
    executor.capacity = replace(LONG_CONTEXT, max_num_batched_tokens=max_num_batched_tokens)
    return executor


@pytest.mark.parametrize("slowdown", [1, 4])
@pytest.mark.parametrize("max_num_batched_tokens", [2048, 40_000])
@scene
async def test_a_hang_in_the_first_long_prompt_is_caught_within_30_s(max_num_batched_tokens, slowdown):
    executor = field_executor(max_num_batched_tokens)
    async with supervised(executor) as (supervisor, incidents):
        executor.slowdown = slowdown
        stream = asyncio.create_task(generate(supervisor, FIELD_PROMPT))
        await asyncio.sleep(15 * slowdown)
        assert not stream.done()
        executor.groups[0].inject(Fault("device_hang", 2))
        assert await stream == expected(FIELD_PROMPT)
    assert [each.kind for each in incidents if each.kind != "degraded"] == ["hang"] and executor.groups[
        0
    ].unnoticed_s < 30


@pytest.mark.parametrize(("kills_at_s", "finishes"), [((12, 5, 5), True), ((3, 6, 9, 12, 15), True), ((1,) * 4, False)])
@scene
async def test_kills_during_a_long_prompt_convict_nobody_and_four_without_headway_end_it(kills_at_s, finishes):
    executor = field_executor()
    async with supervised(executor) as (supervisor, _):
        stream = asyncio.create_task(generate(supervisor, FIELD_PROMPT))
        for after_s in kills_at_s:
            await until(lambda: supervisor.healthy)
            await asyncio.sleep(after_s)
            executor.groups[-1].inject(Fault("kill", 1))
            await until(lambda: not supervisor.healthy)
        assert await stream == (expected(FIELD_PROMPT) if finishes else [([], GIVEN_UP)])
        assert await generate(supervisor, FIELD_PROMPT) == expected(FIELD_PROMPT)


@scene
async def test_requests_that_only_waited_through_faults_are_not_run_alone(executor):
    queue = [([seed % 20, 2, 3], Sampling(max_tokens=40, seed=seed)) for seed in range(100)]
    async with supervised(executor) as (supervisor, _):
        streams = asyncio.create_task(generate(supervisor, queue))
        for _ in range(3):
            await until(lambda: supervisor.healthy)
            executor.groups[-1].inject(Fault("exception", 0))
            await until(lambda: not supervisor.healthy)
        await until(lambda: supervisor.healthy)
        await asyncio.sleep(3)  # the few that were running have had their turns alone
        assert executor.groups[-1].scheduler.load.num_running == executor.capacity.max_num_seqs
        assert await streams == expected(queue)


@scene
async def test_ranks_on_the_cpu_restart_without_the_long_waits_that_protect_cards(executor):
    executor.device = "cpu"
    async with supervised(executor, max_restarts=100) as (supervisor, incidents):
        for _ in range(12):
            executor.groups[-1].inject(Fault("kill", 1))
            await until(lambda: not supervisor.healthy)
            await until(lambda: supervisor.healthy)
    assert {each.action for each in incidents} == {"Restarting.", "Restarting in 1 s."}


@scene
async def test_a_lone_stream_that_gets_ahead_between_faults_is_not_suspected(executor):
    async with supervised(executor) as (supervisor, _):
        stream = asyncio.create_task(generate(supervisor, LONG[:1]))
        for _ in range(3):
            await until(lambda: supervisor.healthy)
            await asyncio.sleep(1)
            executor.groups[-1].inject(Fault("kill", 0))
            await asyncio.sleep(0.1)
        assert await stream == expected(LONG[:1]) and len(executor.groups) == 4


@scene
async def test_logits_that_are_not_finite_end_one_request_and_restart_nothing(executor):
    async with supervised(executor) as (supervisor, incidents):
        *others, (tokens, ending) = await generate(supervisor, [*LONG, ([POISON], Sampling(max_tokens=5))])
        assert others == expected(LONG) and not tokens and "not finite" in ending and not incidents


@scene
async def test_a_collapse_is_reported_with_the_slow_rank_and_passes_without_a_restart(executor):
    async with supervised(executor) as (supervisor, incidents):
        await generate(supervisor, LONG)
        executor.slowdown, executor.slow_rank = 40, 1
        streams = asyncio.create_task(generate(supervisor, LONG))
        await asyncio.sleep(60)
        assert supervisor.status()["replicas"][0]["state"] == "degraded" and supervisor.healthy
        executor.slowdown = 1
        assert await streams == expected(LONG) and supervisor.status()["replicas"][0]["state"] == "ready"
    assert [(each.kind, each.rank) for each in incidents] == [("degraded", 1)] and len(executor.groups) == 1


@scene
async def test_an_idle_group_that_changes_its_answer_is_replaced(executor):
    async with supervised(executor) as (supervisor, incidents):
        await asyncio.sleep(100)
        executor.drift = -3
        await until(lambda: incidents)
        executor.drift = 0
        await until(lambda: supervisor.healthy)
    assert [each.kind for each in incidents] == ["wrong_answer"] and len(executor.groups) == 2


@pytest.mark.parametrize("lasts", [True, False])
@scene
async def test_a_full_batch_that_changes_its_answer_is_replaced_only_if_it_does_so_twice(executor, caplog, lasts):
    load = [([1, 2, 3], Sampling(max_tokens=100, seed=seed)) for seed in range(60)]
    async with supervised(executor) as (supervisor, incidents):
        streams, executor.drift = asyncio.create_task(generate(supervisor, load)), -3
        while not (incidents if lasts else "It is asked again" in caplog.text):
            await asyncio.sleep(0.01)
        assert not streams.done()
        executor.drift = 0
        assert await streams == expected(load)
    assert [each.kind for each in incidents] == ["wrong_answer"] * lasts


@scene
async def test_new_requests_wait_through_a_recovery_in_a_bounded_queue(executor):
    async with supervised(executor, max_num_queued_seqs=2) as (supervisor, _):
        executor.groups[0].inject(Fault("kill", 0))
        await until(lambda: not supervisor.healthy)
        waiting = asyncio.create_task(generate(supervisor, LONG * 3))
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError):
            supervisor.open(LONG[:1])
        assert await waiting == expected(LONG * 3)


@scene
async def test_a_request_that_an_empty_queue_could_not_hold_is_not_told_to_try_again(executor):
    async with supervised(executor, max_num_queued_seqs=2) as (supervisor, _):
        limit = supervisor.capacity.max_num_seqs + 2
        with pytest.raises(RequestError, match=f"at most {limit} can be open at once. Send fewer"):
            supervisor.open(LONG[:1] * (limit + 1))
        supervisor.open(LONG[:1] * limit).close()


@scene
async def test_no_group_starts_while_a_process_of_the_last_lingers(executor):
    async with supervised(executor) as (supervisor, _):
        executor.lingers_until_s = now_s() + 10
        executor.groups[0].inject(Fault("kill", 0))
        await until(lambda: len(executor.groups) == 2)
        assert executor.groups[1].launched_s > executor.lingers_until_s and supervisor.live


@scene
async def test_a_first_start_is_tried_three_times_with_growing_pauses(executor):
    executor.on_launch = lambda group: group.inject(Fault("exception", 1))
    with pytest.raises(StartError, match=r"could not start\. Rank 1 raised"):
        async with supervised(executor):
            pass
    gaps = [later.launched_s - earlier.launched_s for earlier, later in pairwise(executor.groups)]
    assert len(gaps) == 2 and gaps[0] > 1 and gaps[1] > 2 and executor.closed and executor.groups[-1].ended


@scene
async def test_a_phase_of_start_up_that_hangs_meets_its_deadline(executor):
    def hang_the_first(group):
        if len(executor.groups) == 1:
            asyncio.get_running_loop().call_later(0.05, group.inject, Fault("stuck", 1))

    executor.on_launch = hang_the_first
    async with supervised(executor) as (_, [incident]):
        assert (incident.kind, incident.rank) == ("hang", 1) and "'device'" in incident.evidence and now_s() < 140


@pytest.mark.parametrize(("deadline_s", "finishes"), [(60, True), (1, False)])
@scene
async def test_a_drain_refuses_new_requests_and_waits_for_open_ones_up_to_its_deadline(executor, deadline_s, finishes):
    async with supervised(executor) as (supervisor, _):
        streams = asyncio.create_task(generate(supervisor, LONG))
        await asyncio.sleep(1)
        await supervisor.drain(deadline_s)
        with pytest.raises(UnavailableError, match="shutting down"):
            supervisor.open(LONG)
        results = await streams
        assert results == expected(LONG) if finishes else all("shut down" in ending for _, ending in results)


@pytest.mark.parametrize(("kind", "phase"), [("kill", "device"), ("crash", "weights")])
@scene
async def test_a_native_crash_at_start_up_has_the_doctors_findings_in_its_error(executor, kind, phase):
    def crash(group, reached):
        if reached == phase:
            asyncio.get_running_loop().call_later(0.05, group.inject, Fault(kind, 1))

    executor.on_phase, executor.findings = crash, ["The loader is too old."]
    with pytest.raises(StartError, match=r"Rank 1 ended.*The loader is too old"):
        async with supervised(executor):
            pass
    assert set(executor.examined) == {1}


@pytest.mark.parametrize("stays", [True, False])
@scene
async def test_the_doctor_does_not_hold_up_a_recovery_or_lose_its_incident(executor, stays):
    executor.findings, executor.doctor_s = ["The loader is too old."], 20
    async with supervised(executor) as (supervisor, stored):
        for kind in ("kill", "crash"):
            executor.groups[-1].inject(Fault(kind, 1))
            struck_s = now_s()
            await until(lambda: not supervisor.healthy)
            await until(lambda: supervisor.healthy)
        assert now_s() - struck_s < executor.doctor_s and executor.examined == [1]
        await asyncio.sleep(executor.doctor_s if stays else 0)
        shown = [each["evidence"] for each in supervisor.status()["incidents"]]
    assert [each.evidence for each in stored] == shown and ["too old" in each for each in shown] == [False, stays]


@pytest.mark.parametrize("after_s", [0, 0.05, 1])
@scene
async def test_a_stop_during_the_first_start_ends_that_start_with_an_error(executor, after_s):
    supervisor = Supervisor(parse_settings({"model": "fake"}), executor, lambda _: None)
    starting = asyncio.create_task(supervisor.start())
    await asyncio.sleep(after_s)
    await supervisor.stop()
    with pytest.raises(StartError, match="shutting down"):
        await asyncio.wait_for(starting, 60)
    assert all(group.ended for group in executor.groups)
