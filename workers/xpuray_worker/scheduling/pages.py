"""Counting pages, and naming the prefix that one contains."""

import hashlib
from array import array

from xpuray_worker.protocol.tokens import Tokens

SPARE_PAGE = 0  # takes the writes of padding, and is never handed out


def pages_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def first_page_seen(position: int, window: int | None, block_size: int) -> int:
    """The earliest page that a step from `position` may read. A drafter starts one token before it."""
    return 0 if window is None else max(0, position - window) // block_size


def page_key(previous_key: bytes, tokens: Tokens) -> bytes:
    """Names a page's tokens and all before them. A collision would hand one user another's cache, hence BLAKE2."""
    packed = array("i", tokens) if isinstance(tokens, list) else tokens
    return hashlib.blake2b(previous_key + packed.tobytes(), digest_size=16).digest()
