import pytest

from tests.support.host_bench import KINDS, PAGE, HostBench, text
from xpuray_worker.scheduling.host.prefixes import Speeds
from xpuray_worker.scheduling.host.tier import DEADLINE_S

HISTORY = text(601)


def after_a_fault(kind, **options):
    bench = HostBench(kind, **options)
    bench.answer(HISTORY)
    bench.restart()
    bench.plans.clear()
    return bench


@pytest.mark.parametrize(("kind", "slabs"), [("dense", 260), ("mixed", 135), ("hybrid", 74)])
def test_eight_agents_on_a_card_that_holds_three_compute_only_their_turns(kind, slabs):
    bench = HostBench(kind, slabs=slabs)
    histories = [text(560, seed) for seed in range(8)]
    for history in histories:
        bench.answer(history)
    bench.plans.clear()
    bench.items_a_step, num_overlapping = 40, 0
    open_turns = [bench.ask(history + text(10), 16) for history in histories]
    while open_turns:
        num_plans = len(bench.plans)
        bench.step()
        assert bench.scheduler.load.num_running <= 3
        is_restoring = any(not getattr(job.order, "is_save", True) for job in bench.host.segments[0].jobs)
        num_overlapping += is_restoring and len(bench.plans) > num_plans
        for number in [each for each in open_turns if len(bench.tokens(each)) == 16]:
            bench.check(number)
            open_turns.remove(number)
            if len(bench.requests) < 8 + 32:
                open_turns.append(bench.ask(bench.requests[number].prompt + bench.tokens(number) + text(10), 16))
    computed = [len(each.prompt) - bench.num_cached(each.id) for each in bench.requests[8:]]
    missed = 26 if kind == "hybrid" else 0  # a turn, in which a full device had no slab for a snapshot
    assert max(computed) <= 10 + 2 * PAGE + missed and not bench.scheduler.load.num_preemptions
    assert bench.host_load.num_restored_tokens > 20 * 400 and len(bench.copied(is_save=False)) < 32 * 90
    assert num_overlapping > 32


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_goes_on_and_a_short_prompt_passes_while_a_history_comes_back(kind):
    bench = after_a_fault(kind)
    stream = bench.ask([1, 2], 40)
    bench.step()
    bench.items_a_step = 0
    long, short = bench.ask(HISTORY), bench.ask([3, 4, 5])
    for _ in range(20):
        bench.step()
    assert len(bench.tokens(stream)) == 20 and bench.tokens(short) and not bench.tokens(long)
    bench.items_a_step = None
    bench.finish()
    bench.check(long)
    assert bench.num_cached(long) == bench.host_load.num_restored_tokens >= 592
    assert bench.host_load.num_queried_tokens == 2 + 3 + len(HISTORY)


@pytest.mark.parametrize("kind", KINDS)
def test_choices_of_one_prompt_share_one_restore_even_if_the_first_is_aborted(kind):
    bench = after_a_fault(kind)
    first, *others = (bench.ask(list(HISTORY), 5) for _ in range(3))
    bench.step()
    bench.scheduler.abort(first)
    bench.finish()
    restored = [(item.group, item.key) for item in bench.copied(is_save=False)]
    assert len(set(restored)) == len(restored) and all(bench.num_cached(number) >= 592 for number in others)


def test_what_is_quicker_to_compute_is_not_brought_back():
    bench = after_a_fault("dense")
    bench.host.speeds = Speeds(slab_s=PAGE * 2e-4, token_s=1e-4)
    bench.restart()
    assert bench.answer(HISTORY) == 0
    bench.host.speeds = bench.host.speeds._replace(attention_pair_s=1e-6)
    bench.restart()
    assert bench.answer(HISTORY) == 600


def test_a_damaged_entry_is_computed_and_saved_again():
    bench = after_a_fault("dense")
    bench.host.damage(bench.host.entries()[30])
    assert bench.answer(HISTORY) == 30 * PAGE and bench.host_load.num_damaged_entries == 1
    bench.restart()
    assert bench.answer(HISTORY) == 600 and not bench.host_load.num_damaged_entries


def test_a_copy_that_does_not_end_switches_the_tier_off_and_keeps_its_memory_until_it_does():
    bench = after_a_fault("hybrid")
    bench.items_a_step = 0
    number = bench.ask(HISTORY)
    bench.step()
    bench.scheduler.note_copies([], 10 * DEADLINE_S)  # a long step
    assert not bench.host_load.off_reason
    for _ in range(int(DEADLINE_S)):
        bench.scheduler.note_copies([], 1.0)
    assert "switched off" in bench.host_load.off_reason
    bench.step_until(lambda: not bench.scheduler.busy)
    bench.check(number)
    assert bench.num_cached(number) == 0 and bench.scheduler.load.num_used_pages >= 600 // PAGE
    bench.items_a_step = None
    bench.finish()


@pytest.mark.parametrize(("kind", "slabs"), [("dense", 260), ("mixed", 135), ("hybrid", 74)])
@pytest.mark.parametrize("items_a_step", [5, 40])
def test_quick_agents_neither_starve_the_others_nor_evict_what_came_back_for_them(kind, slabs, items_a_step):
    bench = HostBench(kind, slabs=slabs)
    histories = [text(560, seed) for seed in range(8)]
    for history in histories:
        bench.answer(history)
    bench.items_a_step = items_a_step
    open_turns = {bench.ask(history + text(24), 4): agent for agent, history in enumerate(histories)}
    served = []
    while len(served) < 48:
        bench.step()
        for number in [each for each in open_turns if len(bench.tokens(each)) == 4]:
            served.append(agent := open_turns.pop(number))
            open_turns[bench.ask(histories[agent] + text(24 if len(served) % 3 == 0 else 2, len(served)), 4)] = agent
    assert min(map(served.count, range(8))) >= 3  # short turns pass, but leave room for one other
    assert len(bench.copied(is_save=False)) < 1.2 * bench.host_load.num_restored_tokens / PAGE + 4 * 90
