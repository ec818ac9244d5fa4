"""The keys of a prompt's pages. The next turn of a conversation hashes only those that its last turn lacked."""

from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from xpuray_worker.protocol.tokens import Tokens
from xpuray_worker.scheduling.images.spans import Spans
from xpuray_worker.scheduling.pages import page_key

MAX_BYTES = 32 * 2**20
MAX_PROMPTS = 64
LEAST_PAGES = 128  # fewer are hashed as quickly as they are looked for

_KEY_BYTES = 72  # with its place in a list
_STRIDE = 2**14  # tokens that are compared at once


class _Prompt(NamedTuple):
    root: bytes
    tokens: NDArray[np.int32]
    keys: list[bytes]
    images: Spans

    @property
    def num_bytes(self) -> int:
        return self.tokens.nbytes + _KEY_BYTES * len(self.keys)


class PromptKeys:
    """For one size of page."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._recent: list[_Prompt] = []  # the oldest first

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self._recent)

    def of(self, root: bytes, prompt: Tokens, block_size: int, images: Spans = ()) -> list[bytes]:
        """Of its full pages. `root` is its adapter and salt, and only prompts with the same one are looked at."""
        tokens, count = np.asarray(prompt, np.int32), len(prompt) // block_size
        keys: list[bytes] = []
        others = []
        for each in self._recent if count >= LEAST_PAGES else ():
            shared = _common_length(each.tokens, tokens) // block_size if each.root == root else 0
            shared = min([shared, *(span.start // block_size for span in {*images} ^ {*each.images})])
            if shared > len(keys):
                keys = each.keys[:shared]
            if shared < len(each.keys) - 1:  # or this one takes its place
                others.append(each)
        key, view, marks = keys[-1] if keys else root, tokens.data, image_marks(images, block_size)
        for start in range(len(keys) * block_size, count * block_size, block_size):
            keys.append(
                key := page_key(key + marks[start] if start in marks else key, view[start : start + block_size])
            )
        if count >= LEAST_PAGES:
            self._recent = [*others, _Prompt(root, tokens, keys.copy(), images)][-MAX_PROMPTS:]
            while self.num_bytes > self._max_bytes:
                del self._recent[0]
        return keys


def image_marks(images: Spans, block_size: int) -> dict[int, bytes]:
    """By a page's first position: what its key covers of the images that begin in it, whose tokens are all alike."""
    marks: dict[int, bytes] = {}
    for span in images:
        page = span.start - span.start % block_size
        marks[page] = marks.get(page, b"") + msgspec.msgpack.encode(span)
    return marks


def _common_length(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    length = min(len(one), len(other))
    for start in range(0, length, _STRIDE):
        end = min(start + _STRIDE, length)
        differs = one[start:end] != other[start:end]
        if differs[first := int(differs.argmax())]:
            return start + first
    return length
