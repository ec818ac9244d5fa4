import hashlib
import random
import struct
from array import array

import pytest

from xpuray_worker.protocol.messages import ImageSpan, Sampling
from xpuray_worker.protocol.tokens import pack
from xpuray_worker.scheduling import prompt_keys
from xpuray_worker.scheduling.pages import page_key
from xpuray_worker.scheduling.prompt_keys import PromptKeys
from xpuray_worker.scheduling.sequence import Sequence

BLOCK = 4


def afresh(root, tokens):
    keys = [root]
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        data = keys[-1] + struct.pack(f"{BLOCK}i", *tokens[start : start + BLOCK])
        keys.append(hashlib.blake2b(data, digest_size=16).digest())
    return keys[1:]


@pytest.fixture
def hashed(monkeypatch):
    pages = []
    monkeypatch.setattr(prompt_keys, "page_key", lambda *page: pages.append(page) or page_key(*page))
    return pages


def test_the_keys_are_those_hashed_afresh_whatever_prompts_came_before(monkeypatch):
    monkeypatch.setattr(prompt_keys, "_STRIDE", 50)
    rng, shared, prompts = random.Random(0), PromptKeys(max_bytes=100_000), [[1] * 500]
    for _ in range(300):
        prompt = rng.choice(prompts[-8:]).copy()
        place = rng.choice([len(prompt), rng.randrange(len(prompt))])
        prompt[place : place + rng.randint(0, 9)] = rng.choices(range(2), k=rng.randint(0, 12))
        prompts.append(prompt)
        sampling = Sampling(max_tokens=1, adapter=rng.choice([None, "a"]), cache_salt=rng.choice([b"", b"s"]))
        output = rng.choices(range(2), k=rng.randint(0, 9))
        sequence = Sequence(0, 0, sampling, rng.choice([list, pack])(prompt), array("i", output), shared)
        expected = afresh((sampling.adapter or "").encode() + sampling.cache_salt, prompt + output)
        assert sequence.page_keys(len(expected), BLOCK) == expected
        assert shared.num_bytes <= 100_000


def test_a_turn_hashes_only_its_new_pages_and_another_choice_none(hashed):
    keys, history = PromptKeys(), list(range(4000))
    counts = []
    for root, prompt in [(b"", history), (b"other", history), (b"", history + [1] * 8), (b"", history + [1] * 8)]:
        hashed.clear()
        keys.of(root, pack(prompt), BLOCK)
        counts.append(len(hashed))
    assert counts == [1000, 1000, 2, 0]


def test_one_busy_conversation_does_not_push_out_another(hashed):
    keys, idle = PromptKeys(), [7] * 1000
    keys.of(b"", idle, BLOCK)
    for length in range(1000, 2000, 10):
        keys.of(b"", [1] * length + [2, 3], BLOCK)
    hashed.clear()
    keys.of(b"", idle, BLOCK)
    assert not hashed


def test_keys_cover_an_image_from_its_first_token_on_whatever_prompts_came_before():
    shared, prompt = PromptKeys(), [1] * 1000
    first = ImageSpan(b"a", 10, 6, (2, 3))
    seconds = [(b"a", 602, 6, (2, 3)), (b"b", 602, 6, (2, 3)), (b"a", 602, 6, (3, 2)), (b"a", 603, 6, (2, 3))]
    images = [(first,), *((first, ImageSpan(*each)) for each in seconds)]
    keys = [shared.of(b"", prompt, BLOCK, each) for each in images]
    assert keys == [PromptKeys().of(b"", prompt, BLOCK, each) for each in images]
    assert [len(set(page)) for page in zip(*keys, strict=True)] == [1] * 150 + [len(images)] * 100
    plain = shared.of(b"", prompt, BLOCK)
    assert plain == afresh(b"", prompt) and set(plain) & set(keys[0]) == set(plain[:2])
