import random
import tracemalloc

import pytest
from tokenizers import AddedToken

from tests.support.tokenizer_kinds import KINDS, make_kind
from xpuray.text import token_cache
from xpuray.text.token_cache import TokenCache

# Some overlap, hold one another, or begin with a letter or a space.
ADDED = ["<|a|>", "<|b|>", "<t>", "[I]", "[/I]", "<t>\n", "b<|", "|><", "x[I]", "<<", "ab", " <w>", "w>", "<T>", "[[I["]
WORDS = ["a", "b", "abc", " ", "  ", "\n", "x", "<", "|>", "[", "e", "\u0301", "雪", "🦉", "▁", "<s>", "</s>"]
FRAMES = ["$A", "<s> $A", "<s> <s> $A </s>"] * 4 + ["$A </s> $A"]


def encode(cache, text, owner=b"", *, add_special_tokens=False, keeps=True):
    """The ids, and the text that had to be tokenized."""
    seen = []
    ids = cache.encode(text, owner, add_special_tokens=add_special_tokens, keeps=keeps, check=seen.append)
    return ids.tolist(), "".join(seen)


def turns(count, start=0):
    return "".join(f"</s>turn {number} {'abc é ' * 20}" for number in range(start, start + count))


@pytest.mark.parametrize("num_seeds", [60, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_the_tokenizers_own_whatever_its_added_tokens_and_the_edits(kind, num_seeds, monkeypatch):
    monkeypatch.setattr(token_cache, "LEAST_PART_CHARS", 1)
    num_characters = num_tokenized = 0
    for seed in range(num_seeds):
        rng = random.Random(seed)
        names = rng.sample(ADDED, rng.randint(1, 7))
        flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
        added = [AddedToken(name, **{flag: rng.random() < 0.25 for flag in flags}) for name in names]
        backend = make_kind(kind, added, rng.choice(FRAMES))
        backend.encode_special_tokens = rng.random() < 0.15
        cache, words = TokenCache(backend, " ".join([*names, "<s>", "</s>"]), max_bytes=20_000), []
        for _ in range(10):
            place = rng.choice([len(words), rng.randint(0, len(words))])
            words[place : place + rng.randint(0, 3)] = rng.choices([*WORDS, *names, *names], k=rng.randint(0, 16))
            text, is_framed = "".join(words), rng.random() < 0.3
            ids, tokenized = encode(cache, text, add_special_tokens=is_framed)
            assert ids == backend.encode(text, add_special_tokens=is_framed).ids, (seed, text)
            num_characters, num_tokenized = num_characters + len(text), num_tokenized + len(tokenized)
    assert num_tokenized < 0.7 * num_characters


def test_only_the_new_and_the_rewritten_turns_are_tokenized():
    cache = TokenCache(make_kind("qwen", []), "</s>")
    encode(cache, turns(50))
    assert encode(cache, turns(20) + turns(1, 99) + turns(31, 21))[1] == turns(1, 99) + turns(2, 50)


def test_nothing_is_found_by_another_owner_or_after_a_text_that_was_not_to_be_kept():
    cache, text = TokenCache(make_kind("qwen", []), "</s>"), turns(5)
    encode(cache, text, b"one")
    encode(cache, text, b"other", keeps=False)
    assert [encode(cache, text, owner)[1] for owner in (b"one", b"other")] == ["", text]


def test_its_memory_stays_under_the_bound_and_the_conversation_in_use_stays():
    cache = TokenCache(make_kind("qwen", []), "</s>", max_bytes=2**18)
    tracemalloc.start()
    try:
        encode(cache, turns(10))
        for start in range(10, 1000, 30):
            encode(cache, turns(30, start))
            assert encode(cache, turns(10))[1] == ""
        encode(cache, "</s>" + "a" * 2**16)
        assert 2**16 < tracemalloc.get_traced_memory()[0] < 2**18
    finally:
        tracemalloc.stop()
    assert encode(cache, turns(10))[1] == ""


def test_a_tokenizer_with_dropout_is_never_cut():
    backend = make_kind("qwen", [])
    backend.model.dropout = 0.5
    assert not TokenCache(backend, "</s>").can_cut
