"""Finds where a sequence's last tokens stood before. What followed them there is likely to follow again."""

import numpy as np

from xpuray_worker.scheduling.sequence import Sequence

_MOST_CANDIDATES = 4096  # the latest, of the places that match in two tokens
_EDIT_REACH = 256  # after an edit, a copy most often goes on within this many tokens of where it broke off


class TextMatch:
    """Over the prompt, which holds a conversation's earlier turns, and the output that has reached the host."""

    def __init__(self, sequence: Sequence, longest: int) -> None:
        """A search compares `longest` tokens at most."""
        self._sequence = sequence
        self._longest = longest
        self._tokens = np.array(sequence.prompt, np.int32)  # and then room for more
        self._count = sequence.prompt_len
        self._source = 0  # the place after the match
        self._length = 0
        self._is_searched = False

    def update(self) -> int:
        """The length of the match, with the tokens that have come since. The longest one stays so while it holds."""
        sequence = self._sequence
        if sequence.num_tokens > len(self._tokens):
            self._tokens = np.resize(self._tokens, min(sequence.max_len, 2 * sequence.num_tokens))
        for token in sequence.tokens(self._count, sequence.num_tokens):
            self._tokens[self._count] = token
            self._count += 1
            if self._length and self._tokens[self._source] == token:
                self._source += 1
                self._length += 1
            else:
                self._length, self._is_searched = 0, False
        if not self._is_searched:
            self._search()
        return self._length

    def continuation(self, count: int) -> list[int]:
        """Where the match is nearer than `count` tokens, the text is taken to repeat."""
        following: list[int] = self._tokens[self._source : min(self._source + count, self._count)].tolist()
        return (following * -(-count // len(following)))[:count]

    def _search(self) -> None:
        tokens, self._is_searched = self._tokens[: self._count], True
        ends = places = np.flatnonzero(tokens[:-1] == tokens[-1])
        while len(places):
            ends, self._length = places[-_MOST_CANDIDATES:], self._length + 1
            if self._length == self._longest:
                break
            places = places if self._length == 1 else ends
            places = places[places >= self._length]
            places = places[tokens[places - self._length] == tokens[-1 - self._length]]
        if self._length:
            nearest = int(ends[min(int(ends.searchsorted(self._source)), len(ends) - 1)])
            is_resumed = self._source and 0 <= nearest - self._source < _EDIT_REACH
            self._source = 1 + (nearest if is_resumed else int(ends[-1]))
