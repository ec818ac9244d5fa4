"""The prefix cache of a model with states. The hash model checks each state against the context that it stands for."""

import random

import pytest

from tests.support.hash_model import POISON, VOCAB_SIZE
from tests.support.scheduler_bench import Bench, capacity_of
from xpuray_worker.protocol.messages import Sampling, Submit

PAGE = 16


def bench_of(slots=12, **limits):
    return Bench(capacity_of(**{"block_size": PAGE, "tokens": 50, "pages": 200, "states": slots, **limits}))


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def computed(bench, *prompts, max_tokens=1):
    """The prompt tokens that these requests had to compute."""
    numbers = [len(bench.outputs) + index for index in range(len(prompts))]
    for number, prompt in zip(numbers, prompts, strict=True):
        bench.scheduler.submit(Submit(number, prompt, Sampling(max_tokens=max_tokens)))
    bench.finish()
    return [len(prompt) - bench.outputs[n][0].num_cached_tokens for n, prompt in zip(numbers, prompts, strict=True)]


def test_every_turn_of_a_conversation_computes_about_what_is_new_with_few_slots():
    bench, history = bench_of(slots=4, rows=2), []
    for turn in range(12):
        history += text(70, turn)
        assert computed(bench, history, max_tokens=40)[0] <= 70 + PAGE
        history += bench.tokens(turn)


def test_a_turn_whose_history_drops_the_reply_and_the_prompts_tail_resumes_near_the_prompts_end():
    for length in range(300, 300 + PAGE):
        bench, prompt = bench_of(), text(length, 0)
        computed(bench, prompt, max_tokens=60)
        assert computed(bench, prompt[:-4] + text(30, 1))[0] < 30 + PAGE + 8


@pytest.mark.parametrize("keeps_reply", [False, True])
@pytest.mark.parametrize(("users", "slots"), [(1, 3), (4, 12), (8, 24)])
def test_three_slots_a_user_keep_every_conversation_resumable(users, slots, keeps_reply):
    bench, histories = bench_of(slots, rows=users, pages=2000), [text(200, user) for user in range(users)]
    for turn in range(5):
        counts = computed(bench, *histories, max_tokens=70)
        assert turn == 0 or max(counts) <= 30 + PAGE + 8
        for user, history in enumerate(histories):
            earlier = history + bench.tokens(turn * users + user) if keeps_reply else history[:-4]
            histories[user] = earlier + text(30, 100 + turn)


def test_a_shared_system_prompt_is_saved_once_a_second_request_has_shown_where_it_ends():
    bench, system = bench_of(), text(10 * PAGE, 0)
    assert [computed(bench, system + text(40, seed))[0] for seed in (1, 2, 3)] == [200, 200, 40]


def test_copies_of_a_prompt_wait_for_the_first_ones_snapshot():
    assert computed(bench_of(), *[text(170, 0)] * 3) == [170, 10, 10]


def test_a_state_that_gave_no_finite_logits_is_not_resumed():
    bench, prompt = bench_of(), text(100, 0)
    computed(bench, [*prompt, POISON])
    assert computed(bench, prompt) == [100]
