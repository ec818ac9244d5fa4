"""Tells the turns of a tool loop how long the prompt of their query was.

Once a user asks something new, chat templates drop the reasoning of the whole loop before it. So that prompt shares
nothing with the loop's turns beyond their query, and the cache must still be able to resume from there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

_MOST_QUERIES = 4096


class LastQuery(NamedTuple):
    key: int = 0  # of the history up to it. A collision would only cost time.
    has_results: bool = False  # of tools, after it


@dataclass
class _Seen:
    prompt_len: int = 0


def last_query(messages: Sequence[Mapping[str, Any]]) -> LastQuery:
    roles = [message["role"] for message in messages]
    end = next((count for count in range(len(roles), 0, -1) if roles[count - 1] == "user"), 0)
    return LastQuery(hash(tuple(str(message["content"]) for message in messages[:end])), "tool" in roles[end:])


class Queries:
    """It outlasts the ranks, as the cache in host memory does. Safe to use from several threads."""

    def __init__(self) -> None:
        self._seen: Callable[[int], _Seen] = lru_cache(_MOST_QUERIES)(lambda _: _Seen())

    def note(self, query: LastQuery, prompt_len: int) -> int:
        """For `Sampling.query_len`."""
        seen = self._seen(query.key)
        if query.has_results:
            return min(seen.prompt_len, prompt_len)
        seen.prompt_len = prompt_len
        return 0
