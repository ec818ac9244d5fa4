"""The arithmetic of drafts on the device: which tokens are verified, and how many of them stand.

The target picks a token at every position, with the noise that plain decoding would use. A draft stands if it equals
that pick, so the text is the same whatever was drafted.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xpuray_worker.scheduling.plan import Guess


def count_matches(drafts: Tensor, picks: Tensor, starts: Tensor) -> Tensor:
    """The drafts before each sequence's first miss. Both are [sequences, drafts], and follow the positions `starts`."""
    return (drafts == picks).cumprod(1).sum(1)


def encode_guesses(guesses: list[Guess], num_rows: int, longest: int) -> NDArray[np.int64]:
    """[rows, 2 + longest]: the position of the first token, their number, and the tokens."""
    table = np.zeros((num_rows, 2 + longest), np.int64)
    for guess in guesses:
        table[guess.index, : 2 + len(guess.token_ids)] = guess.start, len(guess.token_ids), *guess.token_ids
    return table


def apply_guesses(guesses: Tensor, tokens: Tensor, rows: Tensor, starts: Tensor, limits: Tensor, width: int) -> Tensor:
    """Makes drafts of the guesses that agree with the tokens sampled since. The others change nothing."""
    firsts, counts, guessed = guesses[:, :1], guesses[:, 1:2], guesses[:, 2:]
    rows, nexts = rows[:, None], starts[:, None] + 1
    places, skipped = torch.arange(guessed.shape[1], device=rows.device), nexts - firsts
    sampled = tokens[rows, torch.minimum(firsts + places, nexts)]
    holds = ((sampled == guessed) | (places >= skipped)).all(1, keepdim=True) & (counts > skipped)
    ahead = places[: width - 1]
    drafts = guessed.gather(1, (skipped + ahead).clamp_(0, len(places) - 1)).int()
    tokens[rows, nexts + ahead] = torch.where(holds, drafts, tokens[rows, nexts + ahead])
    return limits.copy_(torch.where(holds, (counts - skipped).clamp_(max=width - 1), limits[:, None])[:, 0])


def count_to_page_end(starts: Tensor, counts: Tensor, block_size: int) -> Tensor:
    """Of the `counts` tokens that stand, those up to the last page end among them. 0 if there is none."""
    return (counts - (starts + counts) % block_size).clamp_(min=0)
