"""Follows one sequence's output, and says which tokens may come next."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from xpuray_worker.protocol.messages import Budget, Sampling
from xpuray_worker.running.structured_output.open_call import OpenCall
from xpuray_worker.running.structured_output.vocabulary import ConstraintError, Vocabulary

Mask = NDArray[np.uint8]  # a bit for each token, the lowest first

DEAD_END = (
    "No token can follow: the constraints of this request rule out every one. "
    "Loosen the grammar, allowed_token_ids or bad_words."
)


class Guide:
    """Any call may be slow, and may raise `GuideError`."""

    def __init__(self, sampling: Sampling, vocabulary: Vocabulary) -> None:
        assert sampling.constraint is not None
        constraint = sampling.constraint
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._matcher = (
            None if constraint.grammar is None else vocabulary.matcher(constraint.grammar, sampling.cache_salt)
        )
        self._reasoning = None if constraint.budget is None else _Reasoning(constraint.budget)
        self._bad_words = constraint.bad_words
        self._output: list[int] = []
        everything = np.packbits(np.ones(vocabulary.size, bool), bitorder="little")
        self._allowed = everything if constraint.allowed is None else np.frombuffer(constraint.allowed, np.uint8)
        self._restricts_for_good = bool(self._matcher or self._bad_words or constraint.allowed)
        self._stops = self._only(sampling.stop_token_ids)

    def follow(self, tokens: list[int]) -> Mask | None:
        """Takes the tokens that are new since the last call. None says that the rest of the output is free."""
        for token in tokens:
            self._take(token)
        return self._next_mask()

    def look_ahead(self, mask: Mask, drafts: list[int]) -> Iterator[Mask | None]:
        """From the present `mask`, the one after each draft, as far as the drafts are allowed. It changes nothing.

        A draft that leads nowhere is no error yet, as it may never be sampled.
        """
        ahead = copy.copy(self)
        ahead._matcher, ahead._reasoning = self._matcher and self._matcher.deep_copy(), copy.deepcopy(self._reasoning)
        ahead._output = self._output.copy()
        for token in drafts:
            if not mask[token >> 3] >> (token & 7) & 1 or token in self._sampling.stop_token_ids:
                return
            try:
                ahead._take(token)
                following = ahead._next_mask()
            except ConstraintError:
                return
            yield following
            if following is None:
                return
            mask = following

    def _next_mask(self) -> Mask | None:
        if self._reasoning is None and not self._restricts_for_good:
            return None
        mask, may_end = self._by_grammar()
        if self._reasoning and (forced := self._reasoning.forced) is not None:
            only = self._only([forced])
            if (mask & only).any():  # a grammar refuses it amid a character, which is then finished first
                return only
        mask &= self._allowed
        mask &= ~self._only(word[-1] for word in self._bad_words if self._has_begun(word))
        if len(self._output) < self._sampling.min_tokens:
            mask &= ~self._stops
        if mask.any():
            return mask
        if may_end and self._stops.any():
            return self._stops
        raise ConstraintError(DEAD_END)

    def _take(self, token: int) -> None:
        self._output.append(token)
        if self._matcher:
            self._matcher.consume_token(token)
        if self._reasoning:
            tokenizer = self._vocabulary.tokenizer()
            if not self._reasoning.take(token, tokenizer.decode_bytes([token] if token < tokenizer.vocab_size else [])):
                self._reasoning = None

    def _by_grammar(self) -> tuple[Mask, bool]:
        """What the grammar allows, and whether the output so far is a whole sentence of it."""
        if self._matcher is None:
            return np.full_like(self._allowed, 0xFF), False
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)[: len(self._allowed)]
        may_end = self._matcher.is_accepting()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:200]
            raise ConstraintError(f"The grammar could not be followed ({reason}). Simplify it.")
        mask = np.zeros_like(self._allowed)  # a model may have more rows than its tokenizer has tokens
        mask[: len(bits)] = bits
        mask &= ~self._only([self._vocabulary.tokenizer().eos_token])
        return mask | self._stops if may_end else mask, may_end

    def _has_begun(self, word: tuple[int, ...]) -> bool:
        return len(word) == 1 or tuple(self._output[1 - len(word) :]) == word[:-1]

    def _only(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros_like(self._allowed)
        for token in tokens:
            if token < self._vocabulary.size:
                mask[token >> 3] |= 1 << (token & 7)
        return mask


class _Reasoning:
    """Goes by bytes, because a model may spell a marker in any tokens."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._start = budget.start.encode()  # empty once the reasoning is open
        self._end = budget.end.encode()
        self._recent = b""
        self._num_tokens = self._num_forced = 0
        self._call = OpenCall(budget.call_marker, budget.call_body) if budget.call_marker else None

    @property
    def forced(self) -> int | None:
        if self._start or self._num_tokens < self._budget.max_tokens:
            return None
        if self._call and self._call.is_open and not self._num_forced:  # the tag would land in its arguments
            return None
        return self._budget.end_ids[self._num_forced]

    def take(self, token: int, piece: bytes) -> bool:
        """Returns whether reasoning goes on, or may yet begin."""
        text = self._recent + piece
        if self._start:
            self._recent = text = text.lstrip()
            if not text.startswith(self._start):
                return self._start.startswith(text)
            text, self._start = text.removeprefix(self._start), b""
        else:
            self._num_forced += token == self.forced
            self._num_tokens += 1
        if self._call:
            self._call.take(piece)
        self._recent = text[-len(self._end) :]
        return self._num_forced < len(self._budget.end_ids) if self._num_forced else self._end not in text
