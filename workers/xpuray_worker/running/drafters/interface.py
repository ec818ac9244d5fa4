"""What the runner asks of a drafter, and what it gives one. Graphs record both calls, so neither reads the device.

A drafter can only cost time. Whatever it proposes, the tokens that come out are the target's own picks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from xpuray_kernels.ops.delta import Accepted, DeltaShape
from xpuray_kernels.ops.interface import Batch, CacheShape, SamplingInputs
from xpuray_worker.running.input_batch import InputBatch

Pick = Callable[[Tensor, SamplingInputs | None], Tensor]


@dataclass(frozen=True)
class Computed:
    """A step that the target has computed and sampled."""

    rows: Tensor  # [sequences]
    batch: Batch  # without adapters
    token_ids: Tensor  # [tokens]
    next_token_ids: Tensor  # [tokens]
    features: Tensor  # [tokens, taps * hidden]
    counts: Tensor  # [sequences]: how many of its tokens stand; a later step computes the other positions again
    accepted: Accepted | None  # for a tentative batch, if any layer has states

    def keep_last(self, values: Tensor, by_row: Tensor) -> None:
        """Copies, from [tokens, size] to [rows, size], the values of each sequence's last token that stands."""
        lasts = (self.batch.query_starts[:-1] + self.counts - 1).clamp_(min=0)
        by_row[self.rows] = torch.where(self.counts[:, None] > 0, values[lasts], by_row[self.rows])


@dataclass(frozen=True)
class Drafting:
    """Offsets count from each sequence's last known token, which the target has not computed yet."""

    rows: Tensor
    starts: Tensor  # the position of that token
    host_starts: list[int] | None
    input_batch: InputBatch
    is_random: bool
    target_caches: Sequence[Any] = ()  # of this stage's layers, only to be read

    def batch(self, offset: int, width: int = 1) -> Batch:
        """Of `width` tokens for each sequence, from `offset` on."""
        starts = (self.starts + offset).clamp_(min=0)  # padding has no earlier token
        host_starts = self.host_starts and [max(0, start + offset) for start in self.host_starts]
        return self.input_batch.decode_batch(self.rows, starts, width, host_starts)

    def token_ids(self, offset: int) -> Tensor:
        return self.input_batch.token_ids(self.rows, self.starts + offset)

    def sampling(self, offset: int) -> SamplingInputs | None:
        """With the noise that the target will use at `offset`, so that alike logits give the same pick."""
        return self.input_batch.sampling_inputs(self.rows, self.starts + offset) if self.is_random else None

    def propose(self, offset: int, token_ids: Tensor) -> Tensor:
        """Returns them as valid ids."""
        token_ids = token_ids.clamp(0, self.input_batch.vocab_size - 1)
        self.input_batch.tokens[self.rows, self.starts + offset] = token_ids.int()
        return token_ids


class Drafter(Protocol):
    taps: tuple[int, ...]
    cache_shapes: Sequence[CacheShape | DeltaShape]  # the runner allocates them beside the target's

    def observe(self, step: Computed, caches: Sequence[Any]) -> None:
        """Follows every step, with or without drafts, so that it is always ready to draft."""

    def draft(self, step: Drafting, count: int, caches: Sequence[Any]) -> None:
        """Proposes the tokens at the offsets from 1 to `count`."""
