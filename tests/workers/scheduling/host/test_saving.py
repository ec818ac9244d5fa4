import pytest

from tests.support.hash_model import POISON
from tests.support.host_bench import INTERVALS, KINDS, PAGE, STEP, HostBench, text
from tests.support.scheduler_bench import speculation_of
from xpuray_worker.protocol.messages import CANARY_ID, Canary
from xpuray_worker.scheduling.copies import STATE
from xpuray_worker.scheduling.host.prefixes import Speeds


def states(entries):
    return [entry for entry in entries if entry.group == STATE]


@pytest.mark.parametrize("has_drafter", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_in_a_prompt_or_in_its_output_loses_only_a_tail(kind, depth, has_drafter):
    bench = HostBench(kind, depth=depth, speculation=speculation_of(3) if has_drafter else None)
    for seed in range(1, 5 if kind == "hybrid" else 2):  # so that no slab is blank
        bench.answer(text(700, seed))
    bench.plans.clear()
    bench.ask(prompt := text(600), 150)
    bench.step_until(lambda: len(bench.plans) == 8)
    bench.restart()
    number = bench.ask(prompt, 150)
    bench.step_until(lambda: len(bench.tokens(number)) >= 120)
    assert bench.num_cached(number) >= 8 * STEP - INTERVALS.prompt - 2 * STEP
    bench.restart()
    assert bench.answer(prompt + bench.tokens(number)) >= 720 - INTERVALS.output - 2 * PAGE


def test_each_snapshot_in_passing_replaces_the_one_before():
    bench = HostBench("hybrid")
    bench.answer(text(600), 200)
    assert len(states(bench.copied(is_save=True))) >= 9
    assert len(states(bench.host.entries())) == 2  # the prompt's end, and the output's


def test_of_a_window_only_pages_from_which_something_can_resume_are_saved():
    bench = HostBench("window")
    bench.answer(text(600), 100)
    assert len(bench.copied(is_save=True)) < 700 // PAGE / 2
    assert len(bench.host.entries()) == 2 * 24 // PAGE


def test_a_chat_that_is_quicker_to_compute_than_to_copy_is_saved_only_once_it_has_grown():
    bench = HostBench("hybrid", speeds=Speeds(slab_s=0.01, token_s=0.0004))
    bench.answer(text(60), 20)
    assert not bench.host.orders
    bench.answer(text(400))
    assert states(bench.host.entries())


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_drafter_a_page_is_saved_only_after_a_step_that_goes_on_from_it(kind):
    bench = HostBench(kind, depth=1, speculation=speculation_of(3))
    bench.ask(text(600))
    for _ in range(9):
        bench.step()
        end = bench.plans[-1].starts[0] + bench.plans[-1].counts[0]
        unfinished = {(group, table[(end - 1) // PAGE]) for group, table in enumerate(bench.model.rows[0].tables)}
        assert not unfinished & {item[:2] for item in bench.copied(is_save=True)}
    assert bench.host_load.num_saved_tokens >= 384


@pytest.mark.parametrize("kind", KINDS)
def test_slow_saves_hold_little_memory_stop_no_step_and_their_backlog_is_dropped(kind):
    bench = HostBench(kind, slabs=100)
    bench.items_a_step = 0
    for seed in range(8):
        number = bench.ask(text(500, seed))
        for _ in range(500 // STEP + 4):
            bench.step()
        bench.check(number)
        assert bench.scheduler.load.num_used_pages <= bench.capacity.num_pages / 4
    assert not bench.scheduler.load.num_preemptions
    bench.items_a_step = None
    bench.finish()
    assert kind == "window" or bench.host_load.num_saved_tokens < 8 * 400  # a window's few pages stay on the device


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_whose_logits_are_not_finite_leaves_nothing_behind(kind):
    bench = HostBench(kind)
    bench.answer([POISON, *text(600)])
    assert bench.copied(is_save=True) and not bench.host.entries() and not bench.host_load.num_used_slabs


def test_a_long_conversation_pushes_out_its_own_old_snapshots_and_not_an_idle_one():
    bench = HostBench("hybrid", host_slabs=60)
    bench.answer(idle := text(400, 1))
    history = text(400)
    for turn in range(12):
        bench.answer(history, 20)
        history = history + bench.tokens(turn + 1) + text(20, turn)
    assert len(states(bench.copied(is_save=True))) > 24
    bench.restart()
    assert bench.answer(idle) >= 400 - 2 * PAGE and bench.answer(history) >= len(history) - 20 - PAGE


def test_the_snapshot_after_a_shared_system_prompt_outlasts_the_conversations():
    bench, system = HostBench("hybrid", host_slabs=30), text(200)
    for seed in range(1, 12):
        bench.answer(system + text(100, seed), 20)
    bench.restart()
    assert bench.answer(system + text(100, 50)) == 200


def test_the_least_recently_used_goes_first_and_its_tail_before_its_head():
    bench = HostBench("dense", host_slabs=125)
    first, second, third = (text(401, seed) for seed in range(3))
    for prompt in (first, second, first, third):
        bench.answer(prompt)
    bench.restart()
    numbers = [bench.ask(prompt) for prompt in (first, third, second)]
    bench.finish()
    assert [bench.num_cached(number) for number in numbers] == [400, 400, 200]


def test_an_entry_counts_only_once_every_rank_has_reported_it():
    bench = HostBench("dense", world_size=3)
    bench.items_a_step = 0
    bench.ask(text(20))
    bench.step_until(lambda: bench.host.is_busy)
    *early, last = bench.host.work(bench.model.memory)
    bench.scheduler.note_copies(early, 0.0)
    assert not bench.scheduler.host.index.entries()
    bench.scheduler.note_copies([last], 0.0)
    assert set(bench.scheduler.host.index.entries()) == set(bench.host.entries()) != set()


def test_a_good_canary_vouches_only_for_what_was_saved_before_it_ran():
    bench = HostBench("dense")
    bench.answer(before := text(81))
    bench.scheduler.ask_canary(Canary())
    bench.answer(after := text(81, 1))
    assert bench.outputs[CANARY_ID]
    bench.scheduler.host.canary_passed()
    bench.finish()
    bench.restart(drops_unconfirmed=True)
    assert (bench.answer(before), bench.answer(after)) == (80, 0)
