from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from xpuray.errors import RequestError
from xpuray.text import framing


@pytest.fixture
def words():
    """Spaces give no token, as in BERT's."""
    backend = Tokenizer(models.WordLevel({"?": 0, "cat": 1}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return SimpleNamespace(backend=backend, longest_token=3)


def test_words_behind_many_spaces_are_found(words):
    (ids,) = framing.tokenize_heads(words, [" " * 20_000 + "cat " * 20_000], 10)
    assert list(ids[:10]) == [1] * 10 and len(ids) < 20_000


def test_a_huge_text_of_hardly_any_tokens_is_refused_before_it_is_tokenized_whole(words, monkeypatch):
    monkeypatch.setattr(framing, "_MOST_HEAD_CHARS", 20_000)
    with pytest.raises(RequestError, match="give only 1 tokens"):
        list(framing.tokenize_heads(words, ["cat" + " " * 100_000], 10))
