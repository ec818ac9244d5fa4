"""Remembers the ids of a conversation's parts, so that a turn tokenizes only the text that is new or was rewritten.

A tokenizer first splits a text at its added tokens, and normalizes and encodes what lies between them apart. So a text
that is cut in front of such a token gives the same ids part by part, if `_always_splits` holds for the token.
"""

import re
import sys
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

import tokenizers

MAX_BYTES = 64 * 2**20  # about 25 histories of 200,000 tokens
LEAST_PART_CHARS = 64

_ENTRY_BYTES = 256  # the key's tuple, its owner and its place in the table
_MOST_MARKERS = 32  # the search tries each in turn


class TokenCache:
    """Safe to use from several threads."""

    def __init__(self, backend: tokenizers.Tokenizer, template_text: str, max_bytes: int = MAX_BYTES) -> None:
        """It cuts at the tokens that `template_text` spells."""
        self._backend = backend
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._ids: OrderedDict[tuple[bytes, str], bytes] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()
        markers = _find_markers(backend, template_text)
        self._marker = re.compile("|".join(map(re.escape, markers)))
        self._frame = _find_frame(backend, markers[0]) if markers else None

    @property
    def can_cut(self) -> bool:
        """Otherwise every text is tokenized whole, and nothing is kept."""
        return self._frame is not None

    def encode(
        self, text: str, owner: bytes, *, add_special_tokens: bool, keeps: bool, check: Callable[[str], None]
    ) -> memoryview:
        """Only what the same `owner` has had kept is found. `check` first sees all that must be tokenized."""
        if self._frame is None:
            check(text)
            return memoryview(self._tokenize([text], add_special_tokens)[0]).cast("i")
        keys = [(owner, part) for part in self._cut(text)]
        with self._lock:
            found = [self._ids.get(key) for key in keys]
        missing = [key[1] for key, ids in zip(keys, found, strict=True) if ids is None]
        check("".join(missing))
        fresh = iter(self._tokenize(missing, False))
        parts = [next(fresh) if ids is None else ids for ids in found]
        if keeps:
            self._keep(keys, parts)
        before, after = self._frame if add_special_tokens else (b"", b"")
        return memoryview(b"".join((before, *parts, after))).cast("i")

    def _cut(self, text: str) -> Iterator[str]:
        start = 0
        while match := self._marker.search(text, start + LEAST_PART_CHARS):
            yield text[start : (start := match.start())]
        yield text[start:]

    def _tokenize(self, texts: list[str], add_special_tokens: bool) -> list[bytes]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [array("i", each.ids).tobytes() for each in encodings]

    def _keep(self, keys: list[tuple[bytes, str]], parts: list[bytes]) -> None:
        with self._lock:
            for key, ids in zip(keys, parts, strict=True):
                if key in self._ids:
                    self._ids.move_to_end(key)
                elif (size := _size(key, ids)) <= self._max_bytes // 4:
                    self._ids[key] = ids
                    self._num_bytes += size
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= _size(*self._ids.popitem(last=False))


def _size(key: tuple[bytes, str], ids: bytes) -> int:
    """At most. A text that is not ASCII also holds the UTF-8 that the tokenizer has asked it for."""
    text = key[1]
    return _ENTRY_BYTES + sys.getsizeof(ids) + len(text) * (1 if text.isascii() else 8) + sys.getsizeof("\U0001f600")


def _find_markers(backend: tokenizers.Tokenizer, template_text: str) -> list[str]:
    if getattr(backend.model, "dropout", None):  # its ids are random
        return []
    added = backend.get_added_tokens_decoder().values()
    rivals = [token.content for token in added if not token.normalized]
    return [
        token.content
        for token in added
        if token.content in template_text
        and not (token.special and backend.encode_special_tokens)
        and _always_splits(token, rivals)
    ][:_MOST_MARKERS]


def _always_splits(token: tokenizers.AddedToken, rivals: Collection[str]) -> bool:
    """Whether its text is this token wherever it stands, and is to the text before it as the end would be.

    Its first character must not be one that the token before it could strip, or take for more of its word.
    """
    text = token.content
    if token.normalized or token.lstrip or token.single_word or text[0] not in "<[":
        return False
    beginnings = tuple(text[:length] for length in range(1, len(text)))
    return not any(rival.endswith(beginnings) or (text in rival and rival != text) for rival in rivals)


def _find_frame(backend: tokenizers.Tokenizer, marker: str) -> tuple[bytes, bytes] | None:
    """The ids that `add_special_tokens` puts before a text, and after it. None if the text is changed too."""
    encoding = backend.encode(marker, add_special_tokens=True)
    if encoding.special_tokens_mask.count(0) != 1:
        return None
    place = encoding.special_tokens_mask.index(0)
    return array("i", encoding.ids[:place]).tobytes(), array("i", encoding.ids[place + 1 :]).tobytes()
