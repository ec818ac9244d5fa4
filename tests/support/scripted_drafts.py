"""Replaces what a real drafter proposes by known texts, which it follows for a chosen number of tokens in each step."""

import random

import torch

from xpuray_worker.running.drafters.interface import Drafting

_propose = Drafting.propose


class Script:
    """`texts` are prompts with their outputs. Ranks that have equal scripts propose the same."""

    def __init__(self, texts, lengths):
        self.texts = texts
        self.lengths = lengths  # of the right drafts before the wrong one
        self._rng = random.Random(0)
        self._num_right = {}

    def install(self, set_attribute=setattr):
        """It reads the device, so it is for the CPU and `CardLike`."""
        set_attribute(Drafting, "propose", lambda step, offset, _: _propose(step, offset, self._drafts(step, offset)))

    def _drafts(self, step, offset):
        drafts = []
        for row, start in zip(step.rows.tolist(), step.starts.tolist(), strict=True):
            if offset == 1:
                self._num_right[row] = self._rng.choice(self.lengths)
            known = step.input_batch.tokens[row, : start + 1].tolist()
            rest = next((text[start + offset :] for text in self.texts if text[: start + 1] == known), None) or [0]
            drafts.append(rest[0] ^ (offset == self._num_right[row] + 1))
        return torch.tensor(drafts)
