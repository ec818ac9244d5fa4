"""The state machine alone, on made-up cards, with a clock that the test moves."""

import heapq
import itertools
import random
from collections import defaultdict

import pytest

from xpuray.errors import OverloadedError
from xpuray.serve.on_demand.messages import Presence
from xpuray.serve.on_demand.turns import IDLE_S, MAX_WAITING, SHORTEST_TURN_S, WAIT_S, Turns

LOADED, UNLOADED = Presence("loaded"), Presence("unloaded")


def settled(names, room, loaded=""):
    turns = Turns(names, lambda chosen: len(chosen) <= room)
    for name, _ in turns.step(0).orders:
        turns.settle(name, LOADED if name in loaded else UNLOADED, 0)
    return turns


def use(turns, name, start_s, end_s=None):
    ticket = turns.arrive(name, start_s)
    assert turns.step(start_s).admitted == [ticket]
    if end_s:
        turns.leave(ticket, end_s)
    return ticket


def test_nothing_is_loaded_until_a_rival_has_said_that_it_is_not():
    turns = Turns("ab", lambda chosen: len(chosen) <= 1)
    assert turns.step(0).orders == [("a", "tell"), ("b", "tell")]
    turns.settle("a", UNLOADED, 0)
    turns.arrive("a", 0)
    assert turns.step(100).orders == []
    turns.settle("b", UNLOADED, 100)
    assert turns.step(100).orders == [("a", "load")]


def test_the_least_recently_used_idle_model_goes_and_no_other():
    turns = settled("abcd", room=3, loaded="abc")
    use(turns, "a", 1)
    use(turns, "b", 2, 5)
    use(turns, "c", 3, 4)
    turns.arrive("d", 50)
    assert turns.step(50).orders == [("c", "unload")]
    assert turns.step(51).orders == []
    turns.settle("c", UNLOADED, 52)
    assert turns.step(52).orders == [("d", "load")]


def test_a_stream_outlasts_a_rivals_deadline_and_then_its_model_takes_requests_again():
    turns = settled("ab", room=1, loaded="a")
    use(turns, "a", 1)
    rival, later = turns.arrive("b", 10), turns.arrive("a", 20)
    step = turns.step(WAIT_S)
    assert (step.admitted, step.refused, step.orders) == ([], [], [])
    step = turns.step(WAIT_S + 10)
    [(refused, cause)] = step.refused
    assert (refused, step.admitted, step.orders) == (rival, [later], []) and "waited 15 minutes" in cause


def test_a_model_that_falls_idle_gives_up_the_rest_of_its_turn():
    turns = settled("ab", room=1)
    ticket = turns.arrive("a", 0)
    turns.step(0)
    turns.settle("a", LOADED, 100)
    turns.arrive("b", 100)
    assert turns.step(100).admitted == [ticket]
    turns.leave(ticket, 101)
    assert turns.step(101).orders == []
    assert turns.step(101 + IDLE_S).orders == [("a", "unload")]


def test_the_wait_after_a_failed_load_doubles_and_meanwhile_requests_get_the_cause():
    turns, tries_s = settled("a", room=1), []
    for now_s in range(2000):
        turns.arrive("a", now_s)
        step = turns.step(now_s)
        if step.orders:
            tries_s.append(now_s)
            turns.settle("a", Presence("unloaded", "No weights."), now_s)
            step = turns.step(now_s)
        assert "No weights." in step.refused[0][1]
    assert [b - a for a, b in itertools.pairwise(tries_s)] == [10, 20, 40, 80, 160, 320, 600, 600]


def test_the_queue_of_each_model_is_bounded():
    turns = settled("ab", room=1)
    for _ in range(MAX_WAITING):
        turns.arrive("a", 0)
    with pytest.raises(OverloadedError):
        turns.arrive("a", 0)
    turns.arrive("b", 0)


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(s, marks=pytest.mark.slow) for s in range(15, 300))])
def test_busy_clients_never_overfill_a_card_cut_a_stream_thrash_or_starve(seed):
    rng = random.Random(seed)
    sizes = {name: dict.fromkeys(rng.sample(range(2), rng.randint(1, 2)), rng.randint(1, 4)) for name in "abcde"}
    load_s, broken = {name: rng.uniform(1, 20) for name in sizes}, rng.choice([*sizes, None, None])
    pause_s = {name: rng.choice([0, 0, 5, 100]) for name in sizes}

    def fits(names):
        return all(sum(sizes[name].get(card, 0) for name in names) <= 4 for card in range(2))

    turns, events, order_of = Turns(sizes, fits), [], itertools.count()
    holding, ready, streams, served, loads_s = set(), set(), defaultdict(set), set(), []

    def later(delay_s, action, *arguments):
        heapq.heappush(events, (now_s + delay_s, next(order_of), action, arguments))

    def ask(name):
        turns.arrive(name, now_s)

    def end(ticket):
        streams[ticket.model].discard(ticket)
        turns.leave(ticket, now_s)
        later(rng.uniform(0, pause_s[ticket.model]), ask, ticket.model)

    def answer(name, order):
        fails = order == "load" and name == broken
        if fails or order == "unload":
            holding.discard(name)
        if name in holding:
            ready.add(name)
        turns.settle(name, LOADED if name in ready else Presence("unloaded", "Broken." if fails else None), now_s)

    def lose(name):
        if name in ready:
            ready.remove(name), holding.remove(name), streams[name].clear()

    now_s = 0.0
    for name in sizes:
        for _ in range(rng.randint(1, 3)):
            later(rng.uniform(0, 60), ask, name)
        later(rng.uniform(0, 4000), lose, name)
    while now_s < 2000:
        if events and events[0][0] <= now_s + 2:
            now_s, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        else:
            now_s += 2
        step = turns.step(now_s)
        for ticket in step.admitted:
            if ticket.model not in ready:
                turns.send_back(ticket)
                continue
            assert now_s - (ticket.deadline_s - WAIT_S) < len(sizes) * 100  # a load, the longest spacing and a stream
            streams[ticket.model].add(ticket)
            served.add(ticket.model)
            later(rng.uniform(0.5, 15), end, ticket)
        for ticket, cause in step.refused:
            assert ticket.model == broken and "Broken." in cause
            later(5, end, ticket)
        for name, order in step.orders:
            if order == "load":
                assert name not in holding and fits(holding | {name})
                holding.add(name)
                loads_s += [(name, now_s)] * (name != broken)
            elif order == "unload":
                assert not streams[name]
                ready.discard(name)
            later(load_s[name] if order == "load" else rng.uniform(0, 2), answer, name, order)
    assert served == sizes.keys() - {broken}
    assert len(loads_s) <= 2000 / SHORTEST_TURN_S + 20  # what restarts may keep up, and a first burst
