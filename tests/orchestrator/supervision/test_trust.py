"""The supervisor and the cache in host memory. What the ranks say of it is put into the fake group's messages."""

import asyncio
import json
import random

import pytest
from msgspec.structs import replace
from rich.console import Console

from tests.orchestrator.supervision.test_drafter_watch import report_of
from tests.support.fake_executor import CAPACITY, FakeExecutor, Fault
from tests.support.scrape import Scrape
from tests.support.simulation import generate, supervised, until
from tests.support.virtual_time import run_in_virtual_time
from xpuray.cli.status.report import replica_parts
from xpuray.metrics import render
from xpuray.serve.replicas.merging import whole_status
from xpuray.serve.replicas.messages import ReplicaView
from xpuray.supervision.canary import PERIOD_S
from xpuray.supervision.trust import Trust
from xpuray_worker.protocol.messages import CanaryPassed, HostLoad, Ready, Sampling, StepReport


class OffloadingExecutor(FakeExecutor):
    num_passed = 0
    is_not_finite = False

    def new_group(self, on_message, on_loss):
        self.host_load = HostLoad()

        def with_host_cache(rank, message):
            if isinstance(message, StepReport):
                message.load = replace(message.load, host=self.host_load)
                for output in message.outputs if self.is_not_finite else ():
                    output.finish_reason, output.error_kind, self.is_not_finite = "error", "not_finite", False
            elif isinstance(message, Ready):
                message = replace(message, capacity=replace(CAPACITY, num_host_slabs=8))
            on_message(rank, message)

        def counting(*messages):
            self.num_passed += messages.count(CanaryPassed())
            send(*(each for each in messages if each != CanaryPassed()))

        group = super().new_group(with_host_cache, on_loss)
        send, group.send = group.send, counting
        return group

    async def restart(self, supervisor, kind="kill", error=None):
        self.groups[-1].inject(Fault(kind, 0), error)
        await until(lambda: not supervisor.healthy)
        await until(lambda: supervisor.healthy)


async def ask(supervisor):
    await generate(supervisor, [([1, 2, 3], Sampling(max_tokens=1))])


async def a_kill(executor, supervisor):
    await executor.restart(supervisor)


async def a_lost_card(executor, supervisor):
    await executor.restart(supervisor, "exception", "UR_RESULT_ERROR_DEVICE_LOST")


async def a_nan_and_a_kill(executor, supervisor):
    executor.is_not_finite = True
    await ask(supervisor)
    await executor.restart(supervisor)


async def a_nan_a_good_canary_and_a_kill(executor, supervisor):
    executor.is_not_finite = True
    await ask(supervisor)
    await asyncio.sleep(PERIOD_S + 5)
    assert executor.num_passed == 2
    await executor.restart(supervisor)


async def a_wrong_answer_and_a_kill_in_the_next_start(executor, supervisor):
    executor.drift = 3.0
    executor.on_phase = lambda group, _: len(executor.groups) == 2 and group.inject(Fault("kill", 1))
    await until(lambda: not supervisor.healthy)
    assert executor.num_passed == 1
    executor.drift = 0.0
    await until(lambda: supervisor.healthy)
    await executor.restart(supervisor)


@pytest.mark.parametrize(
    ("trouble", "drops"),
    [
        (a_kill, [False]),
        (a_lost_card, [True]),
        (a_nan_and_a_kill, [True]),
        (a_nan_a_good_canary_and_a_kill, [False]),
        (a_wrong_answer_and_a_kill_in_the_next_start, [True, True, False]),
    ],
)
def test_what_was_not_confirmed_is_dropped_after_wrong_numbers_and_only_then(trouble, drops):
    async def scene():
        async with supervised(executor) as (supervisor, _):
            await trouble(executor, supervisor)

    executor = OffloadingExecutor(random.Random(0))
    run_in_virtual_time(scene())
    assert [group.drops_unconfirmed for group in executor.groups] == [True, *drops]


def test_a_canary_does_not_clear_a_doubt_that_came_after_it_was_asked_for():
    trust = Trust()
    trust.canary_asked()
    trust.doubt()
    trust.canary_passed()
    assert trust.is_in_doubt


def test_the_counts_go_on_over_a_new_group_and_are_shown_until_the_cache_is_switched_off():
    async def scene():
        executor, reports = OffloadingExecutor(random.Random(0)), []
        async with supervised(executor) as (supervisor, _):
            for load in (HostLoad(1, 900, 40, 30, 1), HostLoad(2, 100, 2000, 1500), HostLoad(off_reason="It is off.")):
                executor.host_load = load
                await ask(supervisor)
                reports.append(report_of(supervisor))
                await executor.restart(supervisor)
        return reports[1:]

    on, off = run_in_virtual_time(scene())
    seen = Scrape(render([on.snapshot]).decode())
    assert [seen(f"vllm:external_prefix_cache_{each}_total") for each in ("queries", "hits")] == [2040, 1530]
    names = "bytes", "usage_perc", "saved_tokens_total", "damaged_entries_total"
    assert [seen(f"xpuray:host_cache_{name}") for name in names] == [2**30, 0.25, 1000, 1]
    status = json.loads(json.dumps(whole_status("m", [ReplicaView(on), ReplicaView(off)])))
    assert (status["replicas"][1]["host_cache"], status["replicas"][1]["fallbacks"]) == (None, ["It is off."])
    console = Console(width=200)
    with console.capture() as capture:
        console.print(*replica_parts(status))
    assert "Host cache: 25% of 1.0 GiB, 1,530 tokens restored, damaged entries 1" in capture.get()
