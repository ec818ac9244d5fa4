"""Low-rank adapters as the kernels see them: stacked in slots, with each token routed to one slot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xpuray_kernels.ops.backend import Backend, UnsupportedError

BASE_SLOT = 0  # holds zeros for good, since some kernels do not skip an index of -1
RUN_TOKENS = 16  # the most that one program of a Triton kernel takes


@dataclass(frozen=True)
class LoraWeights:
    """The adapters of projections that share an input, whose outputs lie side by side: one slice for each.

    A slice adds B @ A @ x to its outputs. B carries the adapter's scale, and a lower rank is padded with zeros.
    """

    a: Tensor  # [slots, slices * rank, inputs]
    b: tuple[Tensor, ...]  # [slots, outputs, rank] for each slice, contiguous, and one after the other in memory

    @classmethod
    def zeros(
        cls, num_slots: int, rank: int, inputs: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "LoraWeights":
        """`num_slots` counts the base slot, and `rank` is a multiple of 8."""
        a = torch.zeros(num_slots, len(widths) * rank, inputs, dtype=dtype, device=device)
        blocks = a.new_zeros(num_slots * sum(widths), rank).split([num_slots * width for width in widths])
        return cls(a, tuple(block.unflatten(0, (num_slots, -1)) for block in blocks))

    @property
    def rank(self) -> int:
        return self.b[0].shape[2]


class Segment(NamedTuple):
    """Consecutive tokens with one slot."""

    first: int
    length: int
    slot: int


@dataclass(frozen=True)
class Routing:
    """Each token's slot, in three forms. Under a graph `segments` is None, as they change between replays."""

    slots: Tensor  # [tokens] int64
    runs: Tensor  # [runs, 3] int64: the adapters' segments, cut to RUN_TOKENS at most; padding has length 0
    segments: list[Segment] | None  # they cover every token, those of the base slot too
    num_decodes: int  # the first tokens, each of another sequence
    scratch: dict[Any, Any] = field(default_factory=dict)  # what a backend works out once for all layers

    @property
    def lasting_scratch(self) -> dict[Any, Any]:
        """As `Batch.lasting_scratch`."""
        return {} if self.segments is None else self.scratch

    def of_tokens(self, start: int, stop: int) -> "Routing | None":
        """For those alone, or None if they have no adapter. It is not for graphs, and copies nothing from the host."""
        assert self.segments is not None
        spans = ((max(first, start), min(first + length, stop), slot) for first, length, slot in self.segments)
        segments = [Segment(first - start, end - first, slot) for first, end, slot in spans if first < end]
        if all(segment.slot == BASE_SLOT for segment in segments):
            return None
        firsts, lengths, slots = self.runs.unbind(1)
        firsts, ends = firsts.clamp(start, stop), (firsts + lengths).clamp(start, stop)
        runs = torch.stack((firsts - start, ends - firsts, slots), dim=1) * (firsts < ends)[:, None]
        return Routing(self.slots[start:stop], runs, segments, min(max(self.num_decodes, start), stop) - start)


def find_segments(slots: Sequence[int], counts: Sequence[int]) -> list[Segment]:
    """Of sequences that have these slots and these numbers of tokens."""
    starts = [0, *accumulate(counts)]
    segments, index = [], 0
    for slot, group in groupby(slots):
        end = index + len(list(group))
        segments.append(Segment(starts[index], starts[end] - starts[index], slot))
        index = end
    return segments


def decodes_and_prompts(segments: list[Segment], num_decodes: int) -> tuple[list[Segment], list[Segment]]:
    """Those that have an adapter. One that holds both kinds of token counts as a prompt."""
    adapted = [segment for segment in segments if segment.slot != BASE_SLOT]
    decodes = [segment for segment in adapted if segment.first + segment.length <= num_decodes]
    return decodes, adapted[len(decodes) :]


def max_runs(num_tokens: int, num_adapters: int) -> int:
    """Where each adapter's tokens are consecutive."""
    return min(num_tokens, (num_tokens - 1) // RUN_TOKENS + num_adapters)


def encode_routing(segments: Sequence[Segment], num_runs: int = 1) -> NDArray[np.int64]:
    """The slots and then at least `num_runs` runs, for the device in one copy."""
    runs = [
        (start, min(RUN_TOKENS, first + length - start), slot)
        for first, length, slot in segments
        if slot != BASE_SLOT
        for start in range(first, first + length, RUN_TOKENS)
    ]
    runs += [(0, 0, BASE_SLOT)] * (num_runs - len(runs))
    _, lengths, slots = zip(*segments, strict=True)
    return np.concatenate((np.repeat(slots, lengths), np.ravel(runs)), dtype=np.int64)


def decode_routing(encoded: Tensor, num_tokens: int, segments: list[Segment] | None, num_decodes: int) -> Routing:
    return Routing(encoded[:num_tokens], encoded[num_tokens:].view(-1, 3), segments, num_decodes)


class Lora(Backend, Protocol):
    operation: ClassVar[str] = "lora"
    joins_lora: bool = False  # whether it has `lora_expand_joined`

    def lora_shrink(self, x: Tensor, weights: LoraWeights, routing: Routing) -> Tensor:
        """A @ x for each token, in parts that add up to it: a contiguous [parts, tokens, slices * rank].

        The backend chooses the number of parts, and float32 or the dtype of `x`. Rows of the base slot are not defined.
        """

    def lora_expand(self, low: Tensor, weights: LoraWeights, routing: Routing, output: Tensor) -> None:
        """Adds B @ low to a contiguous [tokens, outputs of all slices]. Rows of the base slot stay as they are.

        `low` is from this backend's `lora_shrink`, or is one part in the dtype of `output`, zero for the base slot.
        """

    def lora_expand_joined(self, products: Tensor, weights: LoraWeights, routing: Routing) -> None:
        """For a backend that `joins_lora`: the matmul has done the shrink, since A lay below its weight.

        A row of `products` holds the outputs, to which B @ low is added, then each slot's low but the base slot's.
        """
        raise UnsupportedError("it needs a shrink of its own")
