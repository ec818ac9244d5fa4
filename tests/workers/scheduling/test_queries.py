"""A user's query after a tool loop, whose reasoning the template then drops, on a cache that is full."""

import pytest

from tests.support.host_bench import PAGE, HostBench, text

NEAR = 2 * PAGE  # of the query's end


def tool_loop(bench, history, num_turns, restart_at=None):
    """Gives the prompt of the next query, which has the loop's turns in other words."""
    bench.answer(history, 20)
    prompt = history
    for turn in range(num_turns):
        prompt = prompt + bench.tokens(len(bench.requests) - 1) + text(30, len(history) + turn)
        if turn == restart_at:
            bench.restart()
        assert bench.answer(prompt, 20, query_len=len(history)) >= len(prompt) - 50 - NEAR
    return history[:-4] + text(30, len(history))


def fill(bench):
    for seed in range(100, 108):
        bench.answer(text(400, seed))


@pytest.mark.parametrize(("kind", "slabs"), [("hybrid", 40), ("mixed", 80), ("window", 30)])
def test_the_next_query_resumes_after_the_last_one_on_the_card(kind, slabs):
    bench, history = HostBench(kind, slabs, host_slabs=0), text(400)
    fill(bench)
    for _ in range(3):
        shared, history = len(history), tool_loop(bench, history, 8)
        assert bench.answer(history) >= shared - NEAR


@pytest.mark.parametrize("restart_at", [None, 1])
@pytest.mark.parametrize(("kind", "slabs"), [("hybrid", 45), ("mixed", 90), ("window", 30)])
def test_the_next_query_resumes_after_the_last_one_in_host_memory(kind, slabs, restart_at):
    bench = HostBench(kind, host_slabs=slabs)
    fill(bench)
    history = tool_loop(bench, text(400), 8, restart_at)
    bench.restart()
    assert bench.answer(history) >= 400 - NEAR


def test_a_loop_that_was_pushed_off_the_card_saves_its_query_again():
    bench, history = HostBench("hybrid", 40, host_slabs=0), text(400)
    bench.answer(history)
    fill(bench)
    assert bench.answer(history + text(200, 1), query_len=400) == 0
    assert bench.answer(history[:-4] + text(30, 2)) >= 400 - NEAR
