"""What the operator sees of a group's drafts. The counts are put into the fake group's step reports."""

import json
import random

import pytest
from msgspec import msgpack
from msgspec.structs import replace
from rich.console import Console

from tests.support.fake_executor import CAPACITY, FakeExecutor, Fault
from tests.support.scrape import Scrape
from tests.support.simulation import generate, supervised, until
from tests.support.virtual_time import run_in_virtual_time
from xpuray.cli.status.report import replica_parts
from xpuray.metrics import Snapshot, render
from xpuray.metrics.throughput import throughput_line
from xpuray.serve.replicas.merging import carry_on, whole_status
from xpuray.serve.replicas.messages import ReplicaView, Report
from xpuray.supervision.drafter_watch import FAILING
from xpuray.supervision.journal import Entry
from xpuray.supervision.meter import Meter
from xpuray_worker.protocol.messages import DraftCounts, Output, Ready, Sampling, Speculation, StepReport

SPECULATION = Speculation(
    method="auto", widths=(2, 4), max_tokens=16, max_rows=4, is_adaptive=True, match_lengths=(3, 8), drafter="mtp"
)


class DraftingExecutor(FakeExecutor):
    def new_group(self, on_message, on_loss):
        self.drafts = DraftCounts()

        def with_drafts(rank, message):
            if isinstance(message, StepReport):
                message.load = replace(message.load, drafts=self.drafts)
            elif isinstance(message, Ready):
                message = replace(message, capacity=replace(CAPACITY, speculation=SPECULATION))
            on_message(rank, message)

        return super().new_group(with_drafts, on_loss)

    async def tell(self, supervisor, drafts):
        self.drafts = drafts
        await generate(supervisor, [([1, 2, 3], Sampling(max_tokens=3))])

    async def restart(self, supervisor):
        self.groups[-1].inject(Fault("kill", 0))
        await until(lambda: not supervisor.healthy)
        await until(lambda: supervisor.healthy)


def report_of(supervisor):
    status = supervisor.status()["replicas"][0] | {"requests": [], "errors": []}
    report = Report(index=0, instance_id="a", status=status, snapshot=supervisor.metrics()[0])
    return msgpack.decode(msgpack.encode(report), type=Report)


def counts(snapshot):
    seen, name = Scrape(render([snapshot]).decode()), "vllm:spec_decode_num_{}_total".format
    by_position = {each.labels["position"]: each.value for each in seen.find(name("accepted_tokens_per_pos"))}
    return *(seen(name(each)) for each in ("drafts", "draft_tokens", "accepted_tokens")), by_position


def test_the_counts_go_on_over_a_new_group_and_a_new_replica_and_are_shown():
    async def scene():
        executor = DraftingExecutor(random.Random(0))
        async with supervised(executor) as (supervisor, _):
            idle = report_of(supervisor)
            await executor.tell(supervisor, DraftCounts(4, 4, (3,)))
            await executor.tell(supervisor, DraftCounts(8, 16, (6, 3, 1)))
            await executor.restart(supervisor)
            assert counts(supervisor.metrics()[0]) == (8, 16, 10, {"0": 6, "1": 3, "2": 1})
            await executor.tell(supervisor, DraftCounts(2, 2, (2,)))
            return idle, report_of(supervisor)

    idle, report = run_in_virtual_time(scene())
    assert counts(report.snapshot) == (10, 18, 12, {"0": 8, "1": 3, "2": 1})
    assert "acceptance length 2.20" in throughput_line(idle.snapshot, report.snapshot, 10)
    merged = carry_on(report, report)
    assert counts(merged.snapshot) == (20, 36, 24, {"0": 16, "1": 6, "2": 2})

    status = json.loads(json.dumps(whole_status("m", [ReplicaView(each) for each in (merged, idle, None)])))
    shown = {"method": "auto", "drafter": "mtp", "matches_text": True, "acceptance_length": 2.2}
    assert [each["speculation"] for each in status["replicas"]] == [shown, shown | {"acceptance_length": None}, None]
    console = Console(width=200)
    with console.capture() as capture:
        console.print(*replica_parts(status | {"replicas": status["replicas"][:2]}))
    assert "Speculation: auto, drafts from mtp and text matches, acceptance length 2.20" in capture.get()
    assert "no drafts yet" in capture.get()


def test_a_failing_drafter_is_a_fallback_while_it_fails_and_is_logged_once(caplog):
    async def scene():
        executor, seen = DraftingExecutor(random.Random(0)), []
        async with supervised(executor) as (supervisor, _):
            for _ in range(2):
                for is_failing in (True, False, True):
                    await executor.tell(supervisor, DraftCounts(is_drafter_failing=is_failing))
                    seen.append(supervisor.status()["replicas"][0]["fallbacks"])
                await executor.restart(supervisor)
        return seen

    assert run_in_virtual_time(scene()) == [[FAILING], [], [FAILING]] * 2
    assert caplog.messages.count(FAILING) == 1


def test_a_method_that_only_vllm_has_is_a_fallback_and_is_logged_once(caplog):
    async def scene():
        async with supervised(FakeExecutor(random.Random(0)), spec_method="medusa") as (supervisor, _):
            return supervisor.status()["replicas"][0]["fallbacks"]

    [fallback] = run_in_virtual_time(scene())
    assert "'medusa' is not supported" in fallback and caplog.messages.count(fallback) == 1


def test_the_tokens_of_one_step_share_its_time():
    meter, entry = Meter(), Entry([1, 2], Sampling(max_tokens=9))
    for now_s, tokens in ((1.0, [5]), (1.08, [6, 7, 8, 9]), (1.15, [3])):
        meter.stepped([(entry, Output(0, tokens))], now_s)
    seen = Scrape(render([Snapshot(model_name="m", state="ready", is_healthy=True, traffic=meter.read())]).decode())
    name = "vllm:inter_token_latency_seconds"
    assert (seen.tokens[1], seen(f"{name}_count"), seen(f"{name}_bucket", le="0.025")) == (6, 5, 4)
    assert seen(f"{name}_sum") == pytest.approx(0.15)
