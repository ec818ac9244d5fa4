"""Giving up graphs, and remembering fallbacks, under the real supervisor in virtual time."""

import asyncio
import random
import re
import time
from pathlib import Path

import pytest

from tests.support.fake_executor import FakeExecutor, Fault
from tests.support.simulation import supervised, until
from tests.support.virtual_time import run_in_virtual_time
from xpuray.errors import StartError
from xpuray.supervision.fallbacks import DAY_S


def host(folder, fails=lambda group, phase: False, fault="collective_hang", num_ranks=2, **facts):
    executor = FakeExecutor(random.Random(0), num_ranks)
    vars(executor).update(has_graphs=True, fallback_folder=folder, **facts)

    def on_phase(group, phase):
        if fails(group, phase):
            asyncio.get_running_loop().call_later(0.05, group.inject, Fault(fault, num_ranks - 1))

    executor.on_phase = on_phase
    return executor


def in_graphs(failing_phase):
    return lambda group, phase: phase == failing_phase and group.uses_graphs


def without(variable):
    return lambda group, phase: phase == "collectives" and not (group.fallback and variable in group.fallback.variables)


def start(executor, **settings):
    """Its fallbacks."""

    async def scene():
        async with supervised(executor, **settings) as (supervisor, _):
            fallbacks.extend(supervisor.status()["replicas"][0]["fallbacks"])

    fallbacks = []
    run_in_virtual_time(scene())
    return fallbacks


def tries(executor, **settings):
    start(executor, **settings)
    return len(executor.groups)


@pytest.mark.parametrize("fault", ["exception", "crash", "stuck", "collective_hang"])
@pytest.mark.parametrize(
    ("phase", "num_ranks", "collective"),
    [("recording", 2, "auto"), ("recording", 2, "xccl"), ("graphs", 4, "xccl"), ("graphs", 1, "auto")],
)
def test_a_group_that_fails_in_graphs_comes_up_eagerly_and_says_so(
    tmp_path, caplog, fault, phase, num_ranks, collective
):
    executor = host(tmp_path, in_graphs(phase), fault, num_ranks)
    [fallback] = start(executor, collective=collective, max_restarts=0)
    assert "run eagerly" in fallback and "--enforce-eager" not in fallback and fallback in caplog.text
    assert [(group.uses_graphs, group.fallback) for group in executor.groups] == [(True, None), (False, None)]


def test_a_hang_in_recording_the_collectives_costs_about_a_minute(tmp_path):
    start(executor := host(tmp_path, in_graphs("recording")))
    assert 60 < executor.groups[1].launched_s - executor.groups[0].launched_s < 75


def test_a_failure_after_graphs_is_put_down_to_them_only_when_it_repeats(tmp_path):
    once = host(tmp_path, lambda group, phase: phase == "warm-up" and len(once.groups) == 1, "crash")
    assert start(once) == [] and once.groups[-1].uses_graphs
    start(always := host(tmp_path, in_graphs("warm-up"), "crash"))
    assert [group.uses_graphs for group in always.groups] == [True, True, False]


def test_a_failure_that_eager_decoding_does_not_cure_ends_the_start_and_is_not_remembered(tmp_path):
    with pytest.raises(StartError, match="Rank 1 raised"):
        start(host(tmp_path, lambda group, phase: phase == "warm-up", "exception"))
    assert not list(tmp_path.iterdir())


def test_a_restart_gives_up_graphs_at_the_second_failure_and_does_not_remember_it(tmp_path):
    executor = host(tmp_path, lambda group, phase: phase == "graphs" and len(executor.groups) > 1, "exception")

    async def scene():
        async with supervised(executor) as (supervisor, _):
            executor.groups[0].inject(Fault("kill", 0))
            await until(lambda: len(executor.groups) > 1 and supervisor.healthy)
            assert "run eagerly" in supervisor.status()["replicas"][0]["fallbacks"][0]

    run_in_virtual_time(scene())
    assert [group.uses_graphs for group in executor.groups] == [True, True, True, False] and not list(
        tmp_path.iterdir()
    )


@pytest.mark.parametrize(("fails", "first_tries"), [(without("CCL_ALLREDUCE"), 3), (in_graphs("graphs"), 2)])
def test_what_worked_is_used_at_once_and_aloud_until_the_host_changes_or_its_file_is_deleted(
    tmp_path, fails, first_tries
):
    first, second = host(tmp_path, fails), host(tmp_path, fails)
    [found], [recalled] = start(first), start(second)
    assert (len(first.groups), len(second.groups)) == (first_tries, 1) and found == recalled
    assert start(host(tmp_path, driver="2.0")) == []
    Path(re.search(r"delete (\S+) and start again", recalled)[1]).unlink()
    assert start(host(tmp_path)) == []


def test_graphs_are_given_up_for_one_model_and_a_fallback_for_all(tmp_path):
    def fails(group, phase):
        return without("CCL_ALLREDUCE")(group, phase) or in_graphs("graphs")(group, phase)

    assert [tries(host(tmp_path, fails)) for _ in range(2)] == [4, 1]
    [fallback] = start(executor := host(tmp_path), model="another")
    assert "ring" in fallback and executor.groups[0].uses_graphs
    assert start(host(tmp_path), collective="xccl") == []


def test_one_failure_is_remembered_for_a_day_and_a_repeated_one_for_a_month(tmp_path, monkeypatch):
    def on_day(day, executor):
        monkeypatch.setattr(time, "time", lambda: 1.8e9 + day * DAY_S)
        return tries(executor)

    fails = without("CCL_ALLREDUCE")
    assert [on_day(day, host(tmp_path, fails)) for day in (0, 0.9, 1.1, 30)] == [3, 1, 3, 1]
    assert on_day(32, cured := host(tmp_path)) == 1 and cured.fallback is None and not list(tmp_path.iterdir())


def test_a_remembered_fallback_that_fails_is_forgotten_and_the_fast_path_is_tried(tmp_path):
    start(host(tmp_path, without("CCL_ALLREDUCE")))
    executor = host(tmp_path, lambda group, phase: phase == "collectives" and group.fallback)
    assert start(executor) == [] and len(executor.groups) == 2 and not list(tmp_path.iterdir())


def test_a_damaged_file_or_a_folder_that_cannot_be_written_stops_nothing(tmp_path, caplog):
    fails = without("CCL_ALLREDUCE")
    start(host(tmp_path, fails))
    [file] = tmp_path.iterdir()
    file.write_text('{"remedy": 3')
    assert tries(host(tmp_path, fails)) == 3
    [fallback] = start(host(file, fails))
    assert "remembered" not in fallback and "Set XDG_STATE_HOME" in caplog.text


@pytest.mark.parametrize("fault", ["collective_hang", "exception"])
def test_a_start_that_fails_in_the_overlap_gives_up_that_alone_and_the_next_start_remembers(tmp_path, fault):
    for num_groups in (2, 1):
        executor = host(tmp_path, lambda group, phase: phase == "overlap", fault, has_overlap=True)
        [fallback] = start(executor)
        assert "a start with overlap failed" in fallback and len(executor.groups) == num_groups
        assert executor.groups[-1].uses_graphs and executor.fallback is None
