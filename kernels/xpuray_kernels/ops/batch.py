"""The sequences of a step, as attention and the delta net see them."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from xpuray_kernels.ops.lora import Routing


@dataclass(frozen=True)
class Batch:
    """The sequences of one step, their new tokens laid end to end.

    The first `num_decodes` sequences have `decode_width` new tokens each, and the rest have one or more. A width over
    1 is for steps of decodes alone. Under a graph `host_context_lens` is None, as the lengths change between replays,
    and all are decodes or none is. If none is, `host_query_lens` are only upper bounds, the last sequences may have no
    tokens, and a delta net may be given rows after the last sequence's, whose results are not defined.

    Padding is a sequence with no earlier context, whose table names page 0 throughout. Table entries past a sequence's
    context name any valid page, and slots past it may hold anything, NaN included. No other sequence has tokens in
    those slots, so attention may overwrite them.
    """

    positions: Tensor  # [tokens] int64
    slots: Tensor  # [tokens] int64: page * block_size + offset
    page_tables: Tensor  # [sequences, pages] int32
    query_starts: Tensor  # [sequences + 1] int32
    context_lens: Tensor  # [sequences] int32, the new tokens included
    num_decodes: int
    host_query_lens: list[int]
    host_context_lens: list[int] | None
    routing: Routing | None = None  # if any token has an adapter
    state_slots: Tensor | None = None  # [sequences] int64, if the model has states; all padding shares one
    other_groups: tuple[tuple[Tensor, Tensor], ...] = ()  # `slots` and `page_tables` of the cache groups from 1 on
    decode_width: int = 1
    is_tentative: bool = False  # states stay as they are until `accept_tokens`; only decodes with earlier context
    is_causal: bool = True  # otherwise each of a decode's new tokens sees all of them
    prefixes: "Prefixes | None" = None  # for the layers with states; backends ignore it
    # [tokens] int32 or int64, never under a graph: each token sees the positions before its end. That is its own + 1,
    # or for a prompt's image that attends both ways, the end of the image, which lies within the new tokens.
    visible_ends: Tensor | None = None
    # The next three are for the layers, and backends ignore them. After an image, RoPE may not go by `positions`.
    rope_rows: Tensor | None = None  # [tokens] int64: each token's row of the rotation table
    rope_table: Tensor | None = None  # in place of the model's, never under a graph
    image_rows: tuple[Tensor, Tensor] | None = None  # never under a graph: tokens, and what replaces their embeddings
    scratch: dict[Any, Any] = field(default_factory=dict)  # what a backend works out once for all layers

    @property
    def lasting_scratch(self) -> dict[Any, Any]:
        """Under a graph nothing is kept: work remembered from a warm-up run would be missing from the recording."""
        return {} if self.host_context_lens is None else self.scratch

    def of_group(self, group: int) -> "Batch":
        """As the layers of one cache group see it. Backends get only such batches."""
        if not group:
            return self
        if (entry := ("group", group, self.is_causal)) not in self.scratch:
            slots, tables = self.other_groups[group - 1]
            self.scratch[entry] = replace(self, slots=slots, page_tables=tables, other_groups=(), scratch={})
        own: Batch = self.scratch[entry]
        return own

    def without_visible_ends(self) -> "Batch":
        """For the layers in which an image attends as text does."""
        if self.visible_ends is None:
            return self
        if "without visible ends" not in self.scratch:
            self.scratch["without visible ends"] = replace(self, visible_ends=None, scratch={})
        causal: Batch = self.scratch["without visible ends"]
        return causal

    def token_by_token(self) -> "Batch":
        """For attention that takes one token for each decode: each new token as a sequence of its own.

        Where the batch is not causal, this does not suit a window, which would count back from the last new token.
        """
        if (width := self.decode_width) == 1:
            return self
        if "token by token" not in (scratch := self.lasting_scratch):
            count, lengths = len(self.positions), self.host_context_lens
            unseen = range(width - 1, -1, -1) if self.is_causal else [0] * width
            ends = self.positions + 1 if self.is_causal else self.context_lens.repeat_interleave(width)
            scratch["token by token"] = Batch(
                self.positions,
                self.slots,
                self.page_tables.repeat_interleave(width, dim=0),
                torch.arange(count + 1, dtype=torch.int32, device=self.positions.device),
                ends.int(),
                num_decodes=count,
                host_query_lens=[1] * count,
                host_context_lens=lengths and [length - later for length in lengths for later in unseen],
            )
        single: Batch = scratch["token by token"]
        return single

    def with_host_lengths(self) -> "Batch":
        """For a backend on the CPU, where the lengths of a graph's prompts are at hand."""
        if self.host_context_lens is not None or self.num_decodes:
            return self
        counts = [count for count in self.query_starts.diff().tolist() if count]
        lengths = self.context_lens[: len(counts)].tolist()
        return replace(self, host_query_lens=counts, host_context_lens=lengths, scratch={})

    def require_state_slots(self) -> Tensor:
        if self.state_slots is None:
            raise ValueError("A delta-net layer needs the slot of each sequence. Set the batch's state_slots.")
        return self.state_slots


@dataclass(frozen=True)
class Prefixes:
    """The first tokens of some of a step's sequences, after which a state is to be saved.

    They are computed once more, as sequences of their own whose slots hold a copy of the state before the step.
    """

    tokens: Tensor  # their indices in the step
    batch: Batch
