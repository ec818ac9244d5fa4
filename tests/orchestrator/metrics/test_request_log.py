import asyncio
import logging
import random
import re
from contextlib import closing

import pytest

from tests.support.fake_executor import FakeExecutor
from tests.support.fleet import local_fleet
from tests.support.simulation import generate, supervised
from tests.support.virtual_time import run_in_virtual_time
from xpuray.config.settings import Settings
from xpuray.errors import OverloadedError
from xpuray.metrics.request_log import MAX_LINES_AT_ONCE, MAX_RECENT, RequestLog, RequestRecord
from xpuray.metrics.throughput import log_periodically
from xpuray.supervision import queue_limit
from xpuray_worker.protocol.messages import Sampling

TWO = Settings(model="m", data_parallel_size=2)
PROMPT = list(range(20)) * 16


def record(status):
    return RequestRecord(time="", id="-", method="POST", route="/v1/messages", status=status, duration_s=0.0)


def test_a_flood_is_summed_up_and_hides_no_other_failure(caplog):
    log = RequestLog()
    for status in [401] * 5000 + [500] + [200] * 100:
        log.add(record(status))
    log.end_period()
    assert len(caplog.messages) == MAX_LINES_AT_ONCE + 2 and " 500 " in caplog.messages[-2]
    assert caplog.messages[-1].endswith("4,900 with status 401.")
    caplog.clear()
    for _ in range(5000):
        log.add(record(401))
    assert len(caplog.messages) == 10
    assert log.responses == {"/v1/messages": {401: 10_000, 500: 1, 200: 100}}
    assert [len(each) for each in log.status().values()] == [MAX_RECENT] * 2


@pytest.mark.parametrize("logs_stats", [True, False])
def test_a_throughput_line_comes_for_each_ten_busy_seconds(caplog, logs_stats):
    async def scene():
        executor = FakeExecutor(random.Random(0), costs_s=(0.05, 0.0, 0.1, 0.0, 0.0, 0.0, 0, 0))
        async with supervised(executor) as (supervisor, _):
            task = asyncio.create_task(log_periodically(supervisor.metrics, RequestLog(), logs_stats=logs_stats))
            await asyncio.sleep(98)
            await generate(supervisor, [(PROMPT, Sampling(max_tokens=50))])
            await asyncio.sleep(100)
            task.cancel()

    caplog.set_level(logging.INFO, "xpuray.metrics")
    run_in_virtual_time(scene())
    lines = [line for line in caplog.messages if line.startswith("Throughput")]
    if not logs_stats:
        assert lines == []
        return
    rates = [map(float, re.findall(r"([\d.]+) tokens/s", line)) for line in lines]
    assert [round(10 * sum(each)) for each in zip(*rates, strict=True)] == [320, 50]
    assert 4 <= len(lines) <= 6 and "1 running, 0 waiting" in lines[0] and "of 320 tokens" in lines[0]


def test_prefill_moves_within_a_step_and_starts_from_the_cached_tokens():
    async def watch(supervisor, prompt):
        seen, answer = [], asyncio.create_task(generate(supervisor, [(prompt, Sampling(max_tokens=2))]))
        while not answer.done():
            seen += [(each["done"], each["total"]) for each in supervisor.status()["replicas"][0]["prefills"]]
            await asyncio.sleep(1)
        assert supervisor.status()["replicas"][0]["prefills"] == []
        return seen

    async def scene():
        async with supervised(FakeExecutor(random.Random(0), costs_s=(0.05, 0, 0.5, 0, 0, 0, 0, 0))) as (supervisor, _):
            return await watch(supervisor, PROMPT[:160]), await watch(supervisor, PROMPT)

    cold, warm = run_in_virtual_time(scene())
    assert cold == sorted(cold) and cold[0][0] < 8 and cold[-1][0] > 150 and {total for _, total in cold} == {160}
    assert len(set(cold)) > 40  # in five steps
    assert warm == sorted(warm) and 152 <= warm[0][0] < 168


def test_responses_and_recent_requests_outlast_their_replica():
    async def scene():
        async with local_fleet(TWO) as fleet:
            first, second = fleet.replicas
            first.own.requests.add(record(200))
            second.own.requests.add(record(429))
            await generate(second.supervisor, [(PROMPT, Sampling(max_tokens=1))])
            await generate(second.supervisor, [(PROMPT, Sampling(max_tokens=1))])
            await second.stop()
            third = await fleet.add()
            third.own.requests.add(record(429))
            return await first.agent.metrics(), (await first.agent.status())["replicas"]

    snapshots, replicas = run_in_virtual_time(scene())
    assert [each.responses for each in snapshots] == [{"/v1/messages": {200: 1}}, {"/v1/messages": {429: 2}}]
    assert [len(each["errors"]) for each in replicas] == [0, 2]
    assert [each["prefix_hit_rate"] for each in replicas] == [None, 312 / 640]


def test_a_replica_at_its_bound_of_tokens_is_full_before_it_refuses(monkeypatch):
    async def scene():
        async with local_fleet(TWO) as fleet:
            replica = fleet.replicas[0]
            with closing(replica.supervisor.open([(list(PROMPT), Sampling(max_tokens=50)) for _ in range(18)])):
                assert (await replica.agent.routing_stats())["state"] == "ready"
                with closing(replica.supervisor.open([(list(PROMPT), Sampling(max_tokens=50))])):
                    assert (await replica.agent.routing_stats())["state"] == "full"
                    with pytest.raises(OverloadedError, match="tokens"):
                        replica.supervisor.open([([1] * 399, Sampling(max_tokens=1))])
            assert (await replica.agent.routing_stats())["state"] == "ready"

    monkeypatch.setattr(queue_limit, "MAX_QUEUED_TOKENS", 6400)
    run_in_virtual_time(scene())
