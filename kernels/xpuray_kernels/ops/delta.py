"""A gated delta-net layer as the kernels see it. In place of a cache, each sequence has a state of fixed size."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from xpuray_kernels.ops.backend import Backend
from xpuray_kernels.ops.batch import Batch


@dataclass(frozen=True)
class DeltaShape:
    """One layer on one rank. Each key head serves the same number of value heads, in order."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    @property
    def channels(self) -> int:
        """Of the convolution: the queries, the keys and the values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def update_size(self) -> int:
        """Of one token's change to a state: its keys, its corrected values, and a decay for each value head."""
        return self.key_heads * self.key_size + self.value_heads * (self.value_size + 1)

    def slot_bytes(self, item_bytes: int) -> int:
        recurrent = self.value_heads * self.key_size * self.value_size
        return 4 * recurrent + item_bytes * self.channels * (self.conv_width - 1)


@dataclass(frozen=True)
class DeltaWeights:
    shape: DeltaShape
    conv: Tensor  # [conv_width, channels], the oldest token first
    decay_rates: Tensor  # [value_heads] float32; a token decays the state by exp(-rate * softplus(a + decay_bias))
    decay_biases: Tensor  # [value_heads] float32
    norm: Tensor  # [value_size]
    eps: float


@dataclass(frozen=True)
class States:
    """One layer's slots. Copying a slot in both tensors copies a sequence's state.

    A backend may order the numbers within a slot of `recurrent` as it likes. `DeltaNet.recurrent_states` reads them.

    Drafts need no state each. The tokens of a tentative step are logged, and those that are accepted are replayed.
    """

    conv: Tensor  # [slots, conv_width - 1, channels]: the last inputs, the oldest first
    recurrent: Tensor  # [slots, value_heads, key_size, value_size] float32
    logged_inputs: Tensor  # [tokens, channels]
    logged_updates: Tensor  # [tokens, update_size] float32

    @classmethod
    def allocate(
        cls, shape: DeltaShape, num_slots: int, dtype: torch.dtype, device: torch.device, max_logged: int = 0
    ) -> "States":
        conv = torch.empty(num_slots, shape.conv_width - 1, shape.channels, dtype=dtype, device=device)
        size = num_slots, shape.value_heads, shape.key_size, shape.value_size
        recurrent = torch.empty(size, dtype=torch.float32, device=device)
        log = conv.new_empty(max_logged, shape.channels), recurrent.new_empty(max_logged, shape.update_size)
        return cls(conv, recurrent, *log)

    def require_log(self, tokens: int) -> None:
        if tokens > (room := len(self.logged_inputs)):
            raise ValueError(f"A tentative step has {tokens} tokens, and the log holds {room}. Raise max_logged.")


@dataclass(frozen=True)
class Accepted:
    """How many tokens of a tentative step stand. The tensors are contiguous [sequences] of int64."""

    width: int  # the tokens that each sequence logged
    state_slots: Tensor
    counts: Tensor  # from 0 to `width`
    save_slots: Tensor  # also get a copy of the state as it is after `save_counts` tokens
    save_counts: Tensor  # at most `counts`; with 0 the slot is left as it is


class DeltaNet(Backend, Protocol):
    operation: ClassVar[str] = "delta"

    def delta_net(self, projected: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        """Convolution, delta rule and gated norm, as a contiguous [tokens, value_heads * value_size].

        A row of `projected` holds the convolution's channels, the norm's gates, and then b and a of each value head.
        Each sequence's slot moves on past its new tokens. One with no earlier context starts from zeros, whatever its
        slot holds, NaN included. In a tentative batch the slots are only read, and the tokens go to the log.
        """

    def accept_tokens(self, weights: DeltaWeights, states: States, accepted: Accepted) -> None:
        """Moves each slot on past the first tokens of the tentative batch that this backend logged last.

        What the log holds for the other tokens, NaN included, has no effect.
        """

    def tentative_fallback(self) -> str | None:
        """A sentence, if tentative steps run in a lesser way than the others."""
        return None

    def recurrent_states(self, states: States) -> Tensor:
        """A view of [slots, value_heads, key_size, value_size], however this backend lays out a slot."""
        return states.recurrent
