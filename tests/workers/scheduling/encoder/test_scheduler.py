import random
from collections import Counter, deque

import pytest

from xpuray_worker.protocol.messages import CANARY_ID, Capacity, Fork, Load, Pooling, Sampling, Submit
from xpuray_worker.scheduling.encoder.limits import largest_step
from xpuray_worker.scheduling.encoder.scheduler import EncoderScheduler


def capacity_of(max_model_len=32, max_num_seqs=8, max_num_batched_tokens=64):
    limits = {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": max_num_batched_tokens}
    return Capacity(max_model_len=max_model_len, **limits, block_size=1, num_pages=0, vocab_size=50, pooled_size=1)


def submit(input_id, length, request=0, priority=0):
    return Submit(input_id, [1] * length, Sampling(max_tokens=1, pooling=Pooling(request=request), priority=priority))


def ids(step):
    return [each.id for each in step.inputs]


@pytest.mark.parametrize("seed", range(30))
def test_steps_are_bounded_full_and_fair_and_each_input_is_answered_once(seed):
    rng = random.Random(seed)
    capacity = capacity_of(rng.randint(1, 40), rng.randint(1, 12), rng.randint(1, 100))
    scheduler, in_flight = EncoderScheduler(capacity), deque()
    waiting, owed, count = {}, set(), 0  # `waiting` has each input's request and length
    passed = Counter()  # for two requests, how often the second was served since the first last was

    def plan():
        if (step := scheduler.plan()) is None:
            assert not waiting
            return
        in_flight.append(step)
        if ids(step) == [CANARY_ID]:
            return
        num_tokens, taken = step.work.prefill_tokens, {each: waiting.pop(each) for each in ids(step)}
        assert len(taken) <= capacity.max_num_seqs and num_tokens <= largest_step(capacity)
        assert num_tokens <= capacity.max_num_batched_tokens or len(taken) == 1
        firsts = {request: (each, length) for each, (request, length) in reversed(waiting.items())}
        room = capacity.max_num_batched_tokens - num_tokens
        assert not firsts or len(taken) == capacity.max_num_seqs or any(size > room for _, size in firsts.values())
        assert all(each < firsts[request][0] for each, (request, _) in taken.items() if request in firsts)
        served = Counter(request for request, _ in taken.values())
        for request in range(5):
            for other in range(5):
                if request in firsts:
                    assert served[other] <= served[request] + 1
                is_passed = request in firsts and not served[request]
                passed[request, other] = is_passed * (passed[request, other] + served[other])
        assert max(passed.values()) <= 1

    def retire():
        step = in_flight.popleft()
        outputs = scheduler.retire(step, [b"%d" % each for each in ids(step)])
        assert {each.id for each in outputs} == owed.union([CANARY_ID]).intersection(ids(step))
        assert all(each.pooled == b"%d" % each.id for each in outputs)
        owed.difference_update(ids(step))

    for action in rng.choices(["submit", "abort", "canary", "plan", "retire"], [4, 2, 1, 8, 8], k=300):
        if action == "submit":
            request = rng.randrange(5)
            for count in range(count + 1, count + 1 + rng.choice([1, 1, 3, 20])):  # noqa: B020
                waiting[count] = request, rng.randint(1, capacity.max_model_len)
                scheduler.submit(submit(count, waiting[count][1], request))
                owed.add(count)
        elif action == "abort":
            scheduler.abort(aborted := rng.choice([0, *sorted(owed)]))
            owed.discard(aborted)
            if (request := waiting.pop(aborted, [None])[0]) not in {each for each, _ in waiting.values()}:
                passed.subtract({pair: times for pair, times in passed.items() if pair[0] == request})
        elif action == "canary":
            scheduler.ask_canary()
        elif action == "plan" and len(in_flight) < 2:
            plan()
        elif action == "retire" and in_flight:
            retire()
        assert scheduler.load == Load(num_running=len(owed) - len(waiting), num_waiting=len(waiting))
    while scheduler.busy:
        retire() if in_flight else plan()
    assert not owed and not in_flight and scheduler.load == Load()


def test_a_query_is_in_the_next_step_behind_2000_texts():
    scheduler = EncoderScheduler(capacity_of())
    for index in range(2000):
        scheduler.submit(submit(index, 30))
    scheduler.plan()
    scheduler.submit(submit(9999, 5, request=1))
    assert 9999 in ids(scheduler.plan())


def test_a_lower_priority_starts_sooner():
    scheduler = EncoderScheduler(capacity_of(max_num_seqs=1))
    for index, priority in enumerate([0, 5, -1, 0]):
        scheduler.submit(submit(index, 3, request=index, priority=priority))
    assert [ids(scheduler.plan()) for _ in range(4)] == [[2], [0], [3], [1]]


def test_each_fork_has_its_own_second_segment():
    scheduler, forks = EncoderScheduler(capacity_of()), [Fork(1, 0, [1] * 4, [], Pooling(3)), Fork(2, 0, [1] * 5, [])]
    scheduler.submit(Submit(0, [1] * 3, Sampling(max_tokens=1, pooling=Pooling(1)), forks=forks))
    assert [each.second_segment for each in scheduler.plan().inputs] == [1, 3, 1]


@pytest.mark.parametrize(
    ("prompt", "pooling", "words"),
    [([], Pooling(), "0 tokens"), ([1] * 33, Pooling(), "1 to 32"), ([50], Pooling(), "0 to 49"),
     ([-1], Pooling(), "0 to 49"), ([1], None, "generates no text")],
)  # fmt: skip
def test_a_bad_input_is_refused_and_harms_no_other(prompt, pooling, words):
    scheduler = EncoderScheduler(capacity_of())
    scheduler.submit(Submit(0, prompt, Sampling(max_tokens=1, pooling=pooling)))
    assert scheduler.busy
    scheduler.submit(submit(1, 32))
    (refusal,) = scheduler.take_refusals()
    assert refusal.finish_reason == "error" and words in refusal.error and ids(scheduler.plan()) == [1]
