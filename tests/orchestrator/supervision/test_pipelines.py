"""The supervisor over stages, in virtual time."""

import asyncio
import dataclasses
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.orchestrator.supervision.test_supervisor import FIELD_PROMPT, LONG, expected, now_s, scene
from tests.support.fake_executor import Fault
from tests.support.fake_pipeline import PipelineExecutor
from tests.support.modelled_machines import Machine
from tests.support.simulation import LONG_CONTEXT, generate, supervised, until
from xpuray.errors import StartError
from xpuray.supervision import incident_log
from xpuray.supervision.incident import describe
from xpuray_worker.protocol.messages import Loading, Sampling


def pipeline(speeds=(1, 1, 1), stage_size=1, **options):
    return PipelineExecutor(random.Random(0), speeds, stage_size, **options)


def slow_pipeline(speeds=(1, 1, 1)):
    """The 32B shape, where a chunk stays in a stage for about as long as the watchdog allows between two marks."""
    executor = pipeline(speeds, machine=Machine(3, 1))
    executor.capacity = replace(LONG_CONTEXT, max_num_batched_tokens=2048)
    return executor


@pytest.mark.parametrize("kind", ["kill", "stop", "stuck", "exception", "cut"])
@pytest.mark.parametrize("rank", range(4))
@scene
async def test_a_fault_of_any_rank_of_two_by_two_is_named_with_its_stage_within_15_s(kind, rank):
    executor, sequences = pipeline((1, 1), 2), [([1, 2, 3], Sampling(max_tokens=60, seed=seed)) for seed in range(3)]
    async with supervised(executor) as (supervisor, incidents):
        streams = asyncio.create_task(generate(supervisor, sequences))
        await asyncio.sleep(1)
        executor.groups[0].inject(Fault(kind, rank))
        struck_s = now_s()
        await until(lambda: incidents)
        assert now_s() - struck_s < 15 and await streams == expected(sequences)
    [incident], stage = incidents, 1 - rank // 2
    assert (incident.rank, incident.stage) == (rank, stage)
    assert f", rank {rank} of stage {stage} (xpu:{rank} on host{rank})." in describe(incident)


@scene
async def test_a_hang_inside_a_stages_collective_names_the_stage_alone_and_is_stored_in_format_1(tmp_path):
    executor = pipeline((1, 1), 2)
    async with supervised(executor) as (supervisor, incidents):
        executor.placements = [replace_card(each) for each in executor.placements]
        executor.groups[0].inject(Fault("collective_hang", 3))
        await generate(supervisor, LONG[:1])
    incident_log.append(tmp_path / "log", incidents[0])
    [stored], _ = incident_log.read(tmp_path / "log")
    assert (stored.version, stored.rank, stored.stage, stored.verdict) == (1, None, 0, "stage 0")
    assert [(each.stage, each.step_awaited > 0) for each in stored.ranks] == [(1, True)] * 2 + [(0, False)] * 2


def replace_card(placement):
    """With one that the supervisor does not know, so that the kernel's log names no rank."""
    return dataclasses.replace(placement, card=dataclasses.replace(placement.card, pci_address="elsewhere"))


@pytest.mark.parametrize("rank", range(3))
@scene
async def test_a_hang_is_caught_within_30_s_although_the_other_stages_go_on_with_long_chunks(rank):
    executor = slow_pipeline()
    async with supervised(executor) as (supervisor, incidents):
        stream = supervisor.open(FIELD_PROMPT)
        await asyncio.sleep(100)
        executor.groups[0].inject(Fault("device_hang", rank))
        await until(lambda: incidents)
        stream.close()
    assert executor.groups[0].most_in_flight == 4 and executor.groups[0].unnoticed_s < 26
    assert [(each.kind, each.rank, each.stage) for each in incidents] == [("hang", rank, 2 - rank)]


@pytest.mark.parametrize("speeds", [(1, 1, 1), (0.2, 1, 1), (1, 1, 0.2)])
@scene
async def test_a_long_prompt_on_slow_and_uneven_stages_is_healthy_and_shows_steady_progress(speeds):
    prompt, seen = [(FIELD_PROMPT[0][0][:6000], Sampling(max_tokens=2))], []
    async with supervised(slow_pipeline(speeds)) as (supervisor, incidents):
        stream = asyncio.create_task(generate(supervisor, prompt))
        while not stream.done():
            await asyncio.sleep(4)
            seen += [each["done"] for each in supervisor.status()["replicas"][0]["prefills"]]
        assert await stream == expected(prompt) and not incidents
    assert len(seen) > 15 and seen[-1] > 5500 and all(0 < later - earlier < 600 for earlier, later in pairwise(seen))


@scene
async def test_steps_alone_are_not_called_slow_after_hundreds_that_overlapped():
    executor = pipeline((1,) * 8, costs_s=(0.05, 0.0, 0.2, 0.0, 0.0, 0.0, 0, 0))
    prompts = [([seed % 20, seed // 20] * 190, Sampling(max_tokens=1)) for seed in range(12)]
    async with supervised(executor) as (supervisor, incidents):
        await generate(supervisor, prompts)
        for seed in range(12):
            await generate(supervisor, [([seed, 7] * 8, Sampling(max_tokens=1))])
        ratios = supervisor.metrics()[0].traffic.step_ratios
    assert executor.groups[0].most_in_flight >= 8 and not incidents
    assert sum(ratios.counts) > 500 and not any(ratios.counts[ratios.bounds.index(3) + 1 :])


@pytest.mark.parametrize(("stage_size", "rank", "stage"), [(1, 0, 2), (1, 1, 1), (2, 1, 2), (2, 4, 0)])
@scene
async def test_a_collapse_is_reported_with_the_slow_stage_and_rank(stage_size, rank, stage):
    executor = pipeline(stage_size=stage_size)
    async with supervised(executor) as (supervisor, incidents):
        await generate(supervisor, LONG[:1])
        executor.slowdown, executor.slow_rank = 100, rank
        stream = supervisor.open(LONG)
        await asyncio.sleep(60)
        stream.close()
    assert [(each.kind, each.rank, each.stage) for each in incidents] == [("degraded", rank, stage)]


@scene
async def test_only_the_request_that_fails_in_some_stage_is_refused():
    executor, deadly = pipeline(), [([9] * 100, Sampling(max_tokens=9))]
    executor.deadly.append(deadly[0][0])
    async with supervised(executor) as (supervisor, _):
        others, [(_, ending)] = await asyncio.gather(generate(supervisor, LONG), generate(supervisor, deadly))
    assert others == expected(LONG) and "twice when it ran alone" in ending


@scene
async def test_stages_of_one_rank_that_cannot_meet_try_no_other_collectives():
    def hang(group, phase):
        if phase == "rendezvous":
            asyncio.get_running_loop().call_later(0.05, group.inject, Fault("stuck", 1))

    executor = pipeline()
    executor.on_phase = hang
    with pytest.raises(StartError, match="The stages meet over sockets"):
        async with supervised(executor):
            pass
    assert [group.fallback for group in executor.groups] == [None] * 3


@pytest.mark.parametrize(("rank", "keeps_graphs"), [(0, True), (1, False)])
@scene
async def test_graphs_are_given_up_only_for_a_fault_in_a_stage_that_is_recording_them(rank, keeps_graphs):
    def strike(group, phase):
        if phase == "weights" and len(executor.groups) == 1:
            group._say(1, Loading("graphs"))
            asyncio.get_running_loop().call_later(0.05, group.inject, Fault("kill", rank))

    executor = pipeline((1, 1))
    executor.has_graphs, executor.on_phase = True, strike
    async with supervised(executor):
        assert executor.groups[-1].uses_graphs == keeps_graphs
