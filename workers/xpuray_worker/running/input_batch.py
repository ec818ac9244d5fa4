"""The state of the running sequences, which stays on the device from admission to the end."""

from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from xpuray_kernels.ops.candidates import are_candidates_enough
from xpuray_kernels.ops.interface import Batch, Prefixes, SamplingInputs
from xpuray_kernels.ops.lora import Routing, decode_routing, encode_routing, find_segments
from xpuray_worker.device import Device
from xpuray_worker.protocol.messages import NO_PENALTIES, Capacity, Sampling
from xpuray_worker.running.rotations import final_offset
from xpuray_worker.scheduling.layout import Layout
from xpuray_worker.scheduling.pages import pages_for
from xpuray_worker.scheduling.plan import NewPages, StepPlan

Integers = NDArray[np.int64]


class Inputs(NamedTuple):
    token_ids: Tensor
    batch: Batch
    rows: Tensor  # of each sequence
    token_rows: Tensor


class InputBatch:
    """A step reads its input tokens here and writes the sampled ones back, so the next need not wait for the host."""

    def __init__(self, capacity: Capacity, layout: Layout, device: Device, *, has_rope_offsets: bool = False) -> None:
        self._layout = layout
        self._device = device
        self._block_size = capacity.block_size
        self.vocab_size = capacity.vocab_size
        self.spare_row = capacity.max_num_seqs  # for padding: its page table names the spare page throughout
        num_rows = self.spare_row + 1
        num_pages = pages_for(capacity.max_model_len, capacity.block_size)

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(*shape, dtype=dtype, device=device.torch_device)

        self.tokens = zeros(torch.int32, num_rows, capacity.max_model_len + 1)
        self.next_starts = zeros(torch.int64, num_rows)  # after a step with drafts, the host learns these a step late
        self._page_tables = zeros(torch.int32, len(layout.groups), num_rows, num_pages)
        self._filters = zeros(torch.float32, 3, num_rows)  # temperature, top_p, min_p
        self._integers = zeros(torch.int64, 2, num_rows)  # top_k, seed
        self._state_slots = zeros(torch.int64, num_rows) if capacity.num_state_slots else None
        self._rope_offsets = zeros(torch.int64, num_rows) if has_rope_offsets else None  # after a row's last image
        speculation = capacity.speculation
        most = max(num_rows, speculation.max_tokens, speculation.drafter_reach) if speculation else num_rows
        self._counting = torch.arange(most + 1, dtype=torch.int32, device=device.torch_device)
        self.sampling = [Sampling(max_tokens=0)] * num_rows
        self.prompt_lens = [0] * num_rows
        # The rows that want more than the likeliest token, so that a step need not ask each one.
        self.adjusted: set[int] = set()  # by a bias, a penalty or a minimum length
        self.random: set[int] = set()  # with a temperature
        self.needing_floors: set[int] = set()  # of those, with filters for which a shard's candidates are not enough
        self.scored: set[int] = set()  # with logprobs
        self.for_drafter = self
        if has_rope_offsets and speculation and speculation.drafter != "mtp":  # others count positions as in text
            self.for_drafter = copy(self)
            self.for_drafter._rope_offsets = None

    def update(self, plan: StepPlan) -> None:
        upload = self._device.upload
        if plan.admissions:
            for admission in plan.admissions:
                tokens = np.concatenate(
                    (np.asarray(admission.prompt, np.int32), np.asarray(admission.output, np.int32))
                )
                self.tokens[admission.row, : len(tokens)] = upload(tokens, np.int32)
                self._note(admission.row, admission.sampling)
                self.prompt_lens[admission.row] = len(admission.prompt)
            rows = upload([admission.row for admission in plan.admissions])
            settings = [admission.sampling for admission in plan.admissions]
            self._filters[:, rows] = upload([(s.temperature, s.top_p, s.min_p) for s in settings], np.float32).T
            self._integers[:, rows] = upload([(min(s.top_k, self.vocab_size), s.seed) for s in settings]).T
            if self._state_slots is not None:
                self._state_slots[rows] = upload([admission.state_slot for admission in plan.admissions])
            if self._rope_offsets is not None:
                self._rope_offsets[rows] = upload([final_offset(each.images) for each in settings])
        if plan.new_pages:
            cells, entries = upload(self._table_entries(plan.new_pages))
            self._page_tables.view(-1)[cells] = entries.int()

    def inputs(self, plan: StepPlan) -> Inputs:
        """Of a step with prompt tokens."""
        rows, starts, counts = (np.array(column) for column in (plan.rows, plan.starts, plan.counts))
        query_starts, host_positions = lay_end_to_end(starts, counts)
        context_lens = starts + counts
        upload = self._device.upload
        sequence_rows, token_rows, positions = upload(rows), upload(rows.repeat(counts)), upload(host_positions)
        batch = Batch(
            positions=positions,
            **self.tables(sequence_rows, token_rows, positions),
            query_starts=upload(query_starts, np.int32),
            context_lens=upload(context_lens, np.int32),
            num_decodes=plan.num_decodes,
            host_query_lens=plan.counts,
            host_context_lens=context_lens.tolist(),
            routing=self.route(plan.adapter_slots, plan.counts, plan.num_decodes),
            state_slots=self.state_slots(sequence_rows),
            rope_rows=self.rope_rows(token_rows, positions),
        )
        if plan.prefix_saves:
            tokens, firsts, lengths, slots = prefix_columns(plan, query_starts)
            on_host = [save.count for save in plan.prefix_saves], lengths.tolist()
            batch = with_prefixes(batch, upload(tokens), upload(firsts), upload(lengths), upload(slots), *on_host)
        return Inputs(self.token_ids(token_rows, positions), batch, sequence_rows, token_rows)

    def new_token_ids(self, plan: StepPlan) -> Tensor:
        """Of a step with prompt tokens, and nothing else of its inputs."""
        counts = np.array(plan.counts)
        _, positions = lay_end_to_end(np.array(plan.starts), counts)
        return self.token_ids(*self._device.upload(np.stack((np.repeat(plan.rows, counts), positions))))

    def route(self, slots: list[int], counts: list[int], num_decodes: int) -> Routing | None:
        """For sequences with these adapter slots and numbers of tokens. None if all are the base model's."""
        if not any(slots):
            return None
        segments = find_segments(slots, counts)
        return decode_routing(self._device.upload(encode_routing(segments)), sum(counts), segments, num_decodes)

    def decode_batch(self, rows: Tensor, starts: Tensor, width: int, host_starts: list[int] | None) -> Batch:
        """Of `width` tokens for each row, from device tensors alone, so that a graph can record it."""
        positions, query_starts = self.positions(starts, width), self._counting[: len(rows) + 1]
        return Batch(
            positions=positions.flatten(),
            **self.tables(rows, rows[:, None], positions),
            query_starts=query_starts if width == 1 else query_starts * width,
            context_lens=(starts + width).int(),
            num_decodes=len(rows),
            host_query_lens=[width] * len(rows),
            host_context_lens=host_starts and [start + width for start in host_starts],
            state_slots=self.state_slots(rows),
            decode_width=width,
            rope_rows=self.rope_rows(rows[:, None], positions),
        )

    def rope_rows(self, rows: Tensor, positions: Tensor) -> Tensor | None:
        """For tokens after the last image of their row."""
        return None if self._rope_offsets is None else (positions + self._rope_offsets[rows]).flatten()

    def shown_to_drafter(self, batch: Batch) -> Batch:
        """A drafter has no adapters, and takes an image's tokens for text. An MTP head shares the rotations."""
        if self.for_drafter is not self:
            batch = replace(batch, rope_rows=None, rope_table=None, scratch={})
        if batch.image_rows is not None or batch.visible_ends is not None:
            batch = replace(batch, image_rows=None, visible_ends=None, scratch={})
        return replace(batch, routing=None)

    def positions(self, starts: Tensor, width: int) -> Tensor:
        """[rows, width]"""
        return starts[:, None] if width == 1 else starts[:, None] + self._counting[:width]

    def token_ids(self, rows: Tensor, positions: Tensor) -> Tensor:
        return self.tokens[rows, positions].long()

    def state_slots(self, rows: Tensor) -> Tensor | None:
        return None if self._state_slots is None else self._state_slots.index_select(0, rows)

    def sampling_inputs(self, rows: Tensor, positions: Tensor) -> SamplingInputs:
        temperature, top_p, min_p = self._filters.index_select(1, rows)
        top_k, seeds = self._integers.index_select(1, rows)
        return SamplingInputs(temperature, top_p, top_k.int(), min_p, seeds, positions)

    def store(self, rows: Tensor, positions: Tensor, token_ids: Tensor) -> None:
        # A step in flight reads the token of a row that failed before the host can know, so it must be a valid id.
        self.tokens[rows, positions] = token_ids.clamp(min=0).int()

    def tables(self, rows: Tensor, token_rows: Tensor, positions: Tensor) -> dict[str, Any]:
        """The fields of a batch that each cache group has its own of."""
        pages = self._page_tables[:, token_rows, positions // self._block_size]
        slots = torch.add(positions % self._block_size, pages, alpha=self._block_size).flatten(1)
        (own_slots, own_tables), *others = zip(slots, self._page_tables.index_select(1, rows), strict=True)
        return {"slots": own_slots, "page_tables": own_tables, "other_groups": tuple(others)}

    def _note(self, row: int, sampling: Sampling) -> None:
        self.sampling[row] = sampling
        is_adjusted = bool(sampling.logit_bias or sampling.min_tokens) or sampling.penalties != NO_PENALTIES
        is_random = sampling.temperature > 0
        needs_floors = is_random and not are_candidates_enough(sampling.top_k, sampling.top_p, sampling.min_p)
        wants = is_adjusted, is_random, needs_floors, sampling.logprobs is not None
        for rows, is_wanted in zip((self.adjusted, self.random, self.needing_floors, self.scored), wants, strict=True):
            (rows.add if is_wanted else rows.discard)(row)

    def _table_entries(self, new_pages: list[NewPages]) -> Integers:
        """Their cells in the tables of all groups, and each page's number among those of a layer's tensor."""
        _, num_rows, width = self._page_tables.shape
        layout, parts = self._layout, []
        for group, own in enumerate(layout.group_layouts):
            if runs := [each for each in new_pages if each.group == group]:
                pages = np.fromiter(chain.from_iterable(each.pages for each in runs), np.int64)
                counts = np.array([len(each.pages) for each in runs])
                firsts = np.array([(group * num_rows + each.row) * width + each.first for each in runs])
                cells = np.arange(len(pages)) + (firsts - counts.cumsum() + counts).repeat(counts)
                parts.append(np.stack((cells, (layout.page_offset(group, pages) - own.offset) // own.tensor_bytes)))
        return np.concatenate(parts, axis=1)


def lay_end_to_end(starts: Integers, counts: Integers) -> tuple[Integers, Integers]:
    """Of runs of consecutive numbers: where each begins and the last ends, and the numbers."""
    bounds = np.concatenate(([0], counts.cumsum()))
    return bounds, np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(counts)


def prefix_columns(plan: StepPlan, query_starts: Integers) -> tuple[Integers, Integers, Integers, Integers]:
    """The tensors of `with_prefixes`, on the host."""
    indices, counts, slots = np.array([structs.astuple(save) for save in plan.prefix_saves], np.int64).reshape(-1, 3).T
    firsts, tokens = lay_end_to_end(query_starts[indices], counts)
    return tokens, firsts, np.array(plan.starts)[indices] + counts, slots.copy()


def with_prefixes(
    batch: Batch,
    tokens: Tensor,
    query_starts: Tensor,
    context_lens: Tensor,
    slots: Tensor,
    host_query_lens: list[int],
    host_context_lens: list[int] | None,
) -> Batch:
    lengths = query_starts.int(), context_lens.int(), 0, host_query_lens, host_context_lens
    unused = tokens[:0]
    return replace(batch, prefixes=Prefixes(tokens, Batch(unused, unused, unused, *lengths, state_slots=slots)))
