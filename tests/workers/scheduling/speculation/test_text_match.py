"""The oracle compares the end of the text with every earlier place."""

import random
from array import array

import pytest

from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.scheduling.sequence import Sequence
from xpuray_worker.scheduling.speculation.text_match import TextMatch


def sequence_of(prompt, output=()):
    return Sequence(0, 0, Sampling(max_tokens=200), prompt, array("i", output))


def match_lengths(text):
    """For each place that has a token after it: how many tokens up to it equal the last ones."""
    return {
        end: next((back for back in range(end) if text[end - 1 - back] != text[-1 - back]), end)
        for end in range(1, len(text))
    }


@pytest.mark.parametrize("longest", [1, 3, 24])
def test_the_match_is_the_longest_and_the_guess_is_what_followed_it(longest):
    for seed in range(40):
        rng = random.Random(seed)
        alphabet = range(rng.choice([1, 2, 4, 30]))
        text = rng.choices(alphabet, k=rng.randint(1, 30))
        sequence = sequence_of(text[: rng.randint(1, len(text))])
        for token in text[sequence.prompt_len :]:
            sequence.append(token)
        match = TextMatch(sequence, longest)
        for _ in range(15):
            length, lengths = match.update(), match_lengths(text)
            best = max(lengths.values(), default=0)
            assert min(best, longest) <= length <= best
            if length:
                assert match.continuation(7) in [(7 * text[end:])[:7] for end in lengths if lengths[end] >= length]
            copied = text[rng.randrange(len(text)) :][: rng.randrange(6)]
            for token in rng.choice([copied, match.continuation(4) if length else [], [rng.choice(alphabet)]]):
                sequence.append(token)
                text.append(token)


def test_after_an_edit_the_copy_goes_on_where_it_broke_off_and_not_at_the_latest_match():
    file = [*range(100, 120), 1, 2, *range(120, 140), 1, 2, *range(140, 160)]
    sequence = sequence_of(file, file[:18])
    match = TextMatch(sequence, 24)
    assert match.update() == 18
    for token in (999, 1, 2):
        sequence.append(token)
    assert match.update() == 2 and match.continuation(3) == [120, 121, 122]


def test_a_long_match_is_found_behind_thousands_of_single_tokens_that_match():
    sequence = sequence_of([5, 6, 7, 8, 9, *[7, 0] * 10_000, 5, 6, 7])
    match = TextMatch(sequence, 24)
    assert match.update() == 3 and match.continuation(2) == [8, 9]
