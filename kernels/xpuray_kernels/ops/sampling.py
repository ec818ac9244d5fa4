"""From logits to tokens."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from xpuray_kernels.ops.backend import Backend
from xpuray_kernels.ops.candidates import Place


@dataclass(frozen=True)
class SamplingInputs:
    """How to sample one token from each row of logits. All are [rows].

    The token is the argmax of logit / temperature + Gumbel noise over the tokens that the filters keep. The noise is
    a function of seed, position and token id alone, and the same in every backend. Filters apply after temperature in
    the order min_p, top_k, top_p, each on the distribution that the one before left, and ties are kept together.
    """

    temperature: Tensor  # float32; 0 is greedy, and takes the lowest id among equals
    top_p: Tensor  # float32; 1 keeps all
    top_k: Tensor  # int32; 0 keeps all
    min_p: Tensor  # float32; 0 keeps all
    seeds: Tensor  # int64, not negative
    positions: Tensor  # int64


class Sampler(Backend, Protocol):
    operation: ClassVar[str] = "sample"

    def sample(self, logits: Tensor, inputs: SamplingInputs | None) -> Tensor:
        """An int64 token id for each row of [rows, vocabulary]; greedy for all where `inputs` is None.

        A row that holds NaN or +inf, or nothing but -inf, gives -1. `logits` is left as it was.
        """

    def find_candidates(self, logits: Tensor, inputs: SamplingInputs | None, place: Place, size: int) -> Tensor:
        """A shard's part of the table in `ops/candidates.py`. `size` is a power of two, from 2 to MAX_CANDIDATES."""

    def pick_candidate(self, table: Tensor, inputs: SamplingInputs | None) -> Tensor:
        """From the sum of all shards' tables. It equals `sample` for rows with no filter, or a top_k under `size`."""
