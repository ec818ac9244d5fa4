"""The table of candidates through which ranks pick a token, when each has only a shard of the logits.

It is int32, and floats travel as their bits. A rank fills its own place and leaves zeros in the others, so a sum over
the ranks is exact. Choosing from that sum takes only integers and correctly rounded operations, so every backend on
every card makes the same choice.

For greedy rows alone it is [2, rows, ranks]: each shard's highest logit, and that token's id.

Otherwise it is [rows, ranks, 4 * size + 1]: `size` logits, noises, ids and counts, then UNITS_PER_NAT / temperature.
Let k be the row's top_k, or size - 1 if that is less or there is none. The candidates are:

- each token above the shard's kth largest logit;
- in the last place but one, the winner among the tokens at that logit, with their number as its count;
- in the last place, the winner among the rest, with a count that makes up their mass.

An empty place has a logit of -inf and a count of 0. NaN travels as +inf.
"""

import math
from typing import NamedTuple

MAX_CANDIDATES = 64
MAX_COUNT = 1 << 20
# Noise, and a scaled logit's depth under the peak, are whole numbers of 2^-24 bits.
UNITS_PER_NAT = 2**24 / math.log(2)
MAX_DEPTH = 1 << 30  # no noise makes up for this much


class Place(NamedTuple):
    """Of a shard, in the vocabulary and in the table."""

    first_id: int
    rank: int
    world_size: int


def candidate_words(size: int) -> int:
    return 4 * size + 1


def are_candidates_enough(top_k: int, top_p: float, min_p: float) -> bool:
    """Whether MAX_CANDIDATES give the pick that the whole row would, whatever the logits are."""
    return top_k < MAX_CANDIDATES if top_k > 0 else top_p >= 1 and min_p == 0
