"""Tokenizes many texts at once, and puts a model's special tokens around one text or a pair."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import tokenizers

from xpuray.errors import RequestError
from xpuray.text.tokenizer import Tokenizer

Ids: TypeAlias = "array[int]"

_BATCH_CHARS = 2**18  # the tokenizer needs a hundred times a text's size in memory
_LEAST_HEAD_CHARS = 2**13
_MOST_HEAD_CHARS = 2**20  # or more, if the context's tokens can spell more
_CHARS_PER_TOKEN = 8  # more than in prose or code


class Frame(NamedTuple):
    """The tokens that stand before, between and after the texts."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    num_of_first_type: int | None = None  # of these tokens; None if a pair has one token type

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: Ids, second: Sequence[int] = ()) -> memoryview:
        ids = array("i", self.before) + first
        for part in (self.between, second, self.after):
            ids.extend(part)
        return memoryview(ids).toreadonly()

    def strip(self, ids: Ids) -> "Ids | None":
        """What stands inside the frame of one text. None if the ids lack it."""
        start, end = len(self.before), len(ids) - len(self.after)
        is_framed = start <= end and (tuple(ids[:start]), tuple(ids[end:])) == (self.before, self.after)
        return ids[start:end] if is_framed else None


def find_frame(tokenizer: Tokenizer, *, of_a_pair: bool) -> Frame:
    probe = tokenizer.backend.encode("a", "a" if of_a_pair else None)
    places = [place for place, is_added in enumerate(probe.special_tokens_mask) if not is_added]
    before, after = tuple(probe.ids[: places[0]]), tuple(probe.ids[places[-1] + 1 :])
    if not of_a_pair:
        return Frame(before, (), after)
    length = len(places) // 2
    between = tuple(probe.ids[places[length - 1] + 1 : places[length]])
    return Frame(before, between, after, probe.type_ids.index(1) - length if 1 in probe.type_ids else None)


def share_room(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. The longer one gives way first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (min(first, room - shorter), shorter) if first > second else (shorter, min(second, room - shorter))


def tokenize_heads(tokenizer: Tokenizer, texts: Sequence[str], most: int) -> Iterator[Ids]:
    """The ids of each text, without special tokens. Of a text with far more than `most`, only the first come."""
    head_chars = max(_LEAST_HEAD_CHARS, _CHARS_PER_TOKEN * most)
    for batch in _batches(texts, head_chars):
        encodings = tokenizer.backend.encode_batch_fast([text[:head_chars] for text in batch], add_special_tokens=False)
        for text, encoding in zip(batch, encodings, strict=True):
            ids = encoding.ids
            if len(text) > head_chars and len(ids) <= most + tokenizer.longest_token:
                ids = tokenize_head(tokenizer.backend, text, most, tokenizer.longest_token)
            yield array("i", ids)


def tokenize_head(backend: tokenizers.Tokenizer, text: str, most: int, longest_token: int) -> list[int]:
    """The same for one text. Raises `RequestError` if far more of it would have to be read than its ids can spell."""
    enough = most + longest_token  # the last tokens of a text that is cut may differ from the true ones
    num_chars = _CHARS_PER_TOKEN * enough
    while True:
        ids: list[int] = backend.encode_batch_fast([text[:num_chars]], add_special_tokens=False)[0].ids
        if num_chars >= len(text) or len(ids) > enough:
            return ids
        if num_chars >= max(_MOST_HEAD_CHARS, longest_token * (enough + 1)):
            raise RequestError(
                f"The first {num_chars:,} characters of a text give only {len(ids):,} tokens. "
                "Shorten it, or remove its long runs of spaces or of unknown characters."
            )
        num_chars *= 2


def _batches(texts: Sequence[str], head_chars: int) -> Iterator[list[str]]:
    batch: list[str] = []
    num_chars = 0
    for text in texts:
        batch.append(text)
        num_chars += min(len(text), head_chars)
        if num_chars >= _BATCH_CHARS:
            yield batch
            batch, num_chars = [], 0
    yield batch
