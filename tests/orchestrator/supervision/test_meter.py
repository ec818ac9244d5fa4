"""What `/metrics` says of the real supervisor and scheduler, in virtual time, against what the clients saw."""

import asyncio
import functools
import random

import pytest

from tests.support.fake_executor import CAPACITY, FakeExecutor, Fault
from tests.support.hash_model import POISON
from tests.support.scrape import Scrape
from tests.support.simulation import generate, supervised, until
from tests.support.virtual_time import run_in_virtual_time
from xpuray.config.settings import parse_settings
from xpuray.lora.spool import Spool
from xpuray.metrics import render
from xpuray.supervision.canary import PERIOD_S
from xpuray.supervision.replica_status import describe_adapters
from xpuray.supervision.streams import Streams
from xpuray.supervision.supervisor import Supervisor
from xpuray_worker.protocol.messages import Output, Sampling

PROMPT = list(range(1, 21))


def scene(test):
    @functools.wraps(test)
    def run(**arguments):
        run_in_virtual_time(test(**arguments))

    return run


@pytest.fixture
def executor():
    return FakeExecutor(random.Random(0))


def scrape(supervisor):
    return Scrape(render(supervisor.metrics()).decode())


def sequences(count, max_tokens, prompt=PROMPT):
    return [(prompt, Sampling(max_tokens=max_tokens, seed=seed)) for seed in range(count)]


def counters(seen):
    families = [family for family in seen.families if family.type in ("counter", "histogram")]
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@scene
async def test_a_replica_can_be_scraped_before_it_starts(executor):
    seen = scrape(Supervisor(parse_settings({"model": "fake"}), executor, print))
    assert (seen("xpuray:replica_up"), seen("xpuray:replica_state", state="starting")) == (0, 1)
    assert seen.load == (0, 0, 0) and not seen.find("vllm:cache_config_info")


@scene
async def test_canaries_move_no_counter_and_no_gauge():
    executor = FakeExecutor(random.Random(0), costs_s=(0.5, 0, 0, 0, 0, 0, 0, 0))
    async with supervised(executor) as (supervisor, _):
        num_beside_canaries = 0
        for _ in range(int(2.5 * PERIOD_S)):
            await asyncio.sleep(1)
            if executor.groups[0].scheduler.busy:
                num_beside_canaries += 1
                assert scrape(supervisor).load == (0, 0, 0)
        assert num_beside_canaries >= 2 and set(counters(scrape(supervisor)).values()) == {0}


@pytest.mark.parametrize("fault", ["kill", "stuck"])
@scene
async def test_a_recovery_counts_no_token_twice_and_takes_no_counter_back(executor, fault):
    async with supervised(executor) as (supervisor, _):
        await generate(supervisor, sequences(1, 5))
        streams = asyncio.create_task(generate(supervisor, sequences(2, 100)))
        await asyncio.sleep(2)
        before = scrape(supervisor)
        assert before.load[:2] == (2, 0) and 5 < before.tokens[1] < 205
        executor.groups[0].inject(Fault(fault, 1))
        await until(lambda: not supervisor.healthy)
        during = scrape(supervisor)
        assert during.load == (0, 2, 0)
        assert (during("xpuray:replica_up"), during("xpuray:replica_state", state="recovering")) == (0, 1)
        await streams
        after = scrape(supervisor)
    for earlier, later in ((before, during), (during, after)):
        assert all(counters(later)[series] >= value for series, value in counters(earlier).items())
    assert after.tokens == (60, 205) and after.ended("length") == 3
    assert (after("vllm:prefix_cache_queries_total"), after("vllm:prefix_cache_hits_total")) == (60, 32)
    assert after("vllm:iteration_tokens_total_sum") == 60 - 32 + 205
    assert after("vllm:time_to_first_token_seconds_count") == 3
    assert after("vllm:inter_token_latency_seconds_count") == 205 - 3
    assert (after("xpuray:restarts_total"), after("xpuray:resumed_requests_total")) == (1, 2)
    assert after("xpuray:incidents_total", kind={"kill": "exit", "stuck": "hang"}[fault]) == 1


@scene
async def test_preemptions_add_up_over_groups_and_their_replays_are_not_counted(executor):
    async with supervised(executor) as (supervisor, _):
        await generate(supervisor, sequences(4, 300, [1, 2, 3]))
        executor.groups[0].inject(Fault("kill", 0))
        await generate(supervisor, sequences(4, 300, [1, 2, 3]))
        seen = scrape(supervisor)
    preemptions = [group.scheduler.load.num_preemptions for group in executor.groups]
    assert min(preemptions) > 0 and seen("vllm:num_preemptions_total") == sum(preemptions)
    assert seen.tokens == (24, 2400) and seen("vllm:prefix_cache_queries_total") == 24


@scene
async def test_each_way_to_end_has_its_reason(executor):
    async with supervised(executor) as (supervisor, _):
        [(tokens, _)] = await generate(supervisor, sequences(1, 5))
        await generate(supervisor, [(PROMPT, Sampling(max_tokens=5, stop_token_ids=(tokens[2],)))])
        await generate(supervisor, sequences(3, 100), leave_after=2)
        await generate(supervisor, sequences(1, 5, [POISON]))
        for max_tokens in (100, 2):  # the second has run to its limit before its reader meets the stop string
            stream = supervisor.open(sequences(1, max_tokens))
            await asyncio.sleep(1)
            stream.cancel(0)
            stream.close()
            stream.close()
        unfinished = asyncio.create_task(generate(supervisor, sequences(1, 300)))
        await asyncio.sleep(1)
        await supervisor.drain(0)
        await unfinished
        seen = scrape(supervisor)
    assert [seen.ended(reason) for reason in ("length", "stop", "abort", "error")] == [1, 3, 3, 2]
    assert (seen("vllm:corrupted_requests_total"), seen("vllm:e2e_request_latency_seconds_count")) == (1, 4)


@scene
async def test_a_sequence_that_finds_the_batch_full_waits_and_that_is_queue_time(executor):
    clock = asyncio.get_running_loop().time
    async with supervised(executor) as (supervisor, _):
        began_s = clock()
        batch = asyncio.create_task(generate(supervisor, sequences(CAPACITY.max_num_seqs, 50, [1, 2, 3])))
        late = asyncio.create_task(generate(supervisor, sequences(1, 2)))
        await asyncio.sleep(1)
        running, waiting, usage = scrape(supervisor).load
        assert (running, waiting) == (CAPACITY.max_num_seqs, 1) and 0 < usage < 1
        await batch
        batch_s = clock() - began_s
        await late
        seen = scrape(supervisor)
    assert seen("vllm:request_queue_time_seconds_sum") == pytest.approx(batch_s, abs=0.2)
    assert seen("vllm:request_max_num_generation_tokens_sum") == 52


@scene
async def test_the_times_of_a_sequence_are_those_of_its_steps():
    streams = Streams()
    streams.attach(lambda *_: None)
    stream = streams.open(sequences(1, 3))
    await asyncio.sleep(7)
    for took_s, started, outputs in [
        (1, [0], []),
        (2, [], [Output(0, [5])]),
        (4, [], [Output(0, [6])]),
        (8, [0], [Output(0, [7], "length")]),  # admitted again, after a preemption
    ]:
        await asyncio.sleep(took_s)
        streams.note_step(started, took_s, predicted_s=2)
        streams.deliver(outputs)
    await asyncio.sleep(100)  # a slow reader
    stream.close()
    traffic = streams.meter.read()
    phases = traffic.queue_s, traffic.prefill_s, traffic.decode_s, traffic.inference_s, traffic.whole_s
    assert [each.total for each in phases] == pytest.approx([7, 3, 12, 15, 22])
    assert (traffic.first_token_s.total, traffic.per_token_s.total) == pytest.approx((10, 6))
    assert (traffic.step_s.total, traffic.step_ratios.total) == (15, 7.5)


@scene
async def test_adapters_are_listed_by_name_as_running_or_waiting():
    spool, streams = Spool(), Streams()
    adapters = [spool.keep([name.encode()]) for name in ("sql", "law", "idle")]
    for adapter, name in zip(adapters, ("sql", "law", "idle"), strict=True):
        adapter.names |= {name}
    streams.attach(lambda *_: None)
    streams.open([([1], Sampling(max_tokens=5, adapter=each.digest)) for each in adapters[:2]] + sequences(1, 5))
    streams.note_step([0, 2], 1, 1)
    listed = describe_adapters(parse_settings({"model": "fake", "enable_lora": True}), streams, spool)
    assert (listed.num_slots, listed.running, listed.waiting) == (1, ["sql"], ["law"])
