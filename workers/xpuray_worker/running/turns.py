"""A small step with prompt tokens, in three graphs: compute, pick and observe. None waits for the device.

A graph is recorded for a number of tokens. How they are shared among the sequences is known only on the device, where
a decode is a chunk of one token. The spare row takes the tokens that are left, and the other sequences have none.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from xpuray_kernels.ops.interface import Batch
from xpuray_kernels.ops.lora import BASE_SLOT, RUN_TOKENS, decode_routing, encode_routing, find_segments
from xpuray_worker.device import Device
from xpuray_worker.layers.model import Model, Taps
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.decoding import Decoder, Forward
from xpuray_worker.running.drafters.interface import Computed
from xpuray_worker.running.graphs import Graphs
from xpuray_worker.running.input_batch import InputBatch, Inputs, lay_end_to_end, prefix_columns, with_prefixes
from xpuray_worker.running.sampler import Sampler
from xpuray_worker.running.storage import Storage
from xpuray_worker.scheduling.plan import MAX_TURN_SEQS, MAX_TURN_TOKENS, StepPlan, prefill_plan


class Picks(NamedTuple):
    """Where each row of logits samples."""

    rows: Tensor
    positions: Tensor
    is_replayed: bool = False


class _Sequences(NamedTuple):
    """With room for the most sequences, the padding, and the end of the last."""

    rows: Tensor
    query_starts: Tensor
    context_lens: Tensor
    prefix_starts: Tensor
    prefix_context_lens: Tensor
    prefix_slots: Tensor
    sampled_tokens: Tensor
    sampled_rows: Tensor
    sampled_positions: Tensor


@dataclass(frozen=True)
class Turn:
    """Views of memory that is the same for every step with this bucket. Those of `picks` are the same for all."""

    bucket: int
    sequences: _Sequences
    tokens: Tensor  # [3, bucket]: the row and the position of each, and the tokens of the prefixes
    routing: Tensor  # of the head and then of the tokens, encoded, and empty without adapters
    picks: Picks


class Turns:
    def __init__(
        self,
        model: Model,
        forward: Forward,
        decoder: Decoder,
        sampler: Sampler,
        input_batch: InputBatch,
        storage: Storage,
        device: Device,
        capacity: Capacity,
    ) -> None:
        self._model = model
        self._forward = forward
        self._decoder = decoder
        self._sampler = sampler
        self._batch = input_batch
        self._storage = storage
        self._device = device
        self._capacity = capacity
        self._graphs = Graphs(device)
        self._size = size = min(capacity.max_num_seqs, MAX_TURN_SEQS)
        empty = partial(torch.empty, device=device.torch_device)
        routing = 4 * size + MAX_TURN_TOKENS + 3 * self._max_runs(MAX_TURN_TOKENS)
        self._inputs = empty(len(_Sequences._fields) * (size + 2) + 3 * MAX_TURN_TOKENS + routing, dtype=torch.int64)
        taps = len(decoder.drafter.taps) if decoder.drafter else 0
        self._features = empty(MAX_TURN_TOKENS, taps * model.hidden_size, dtype=model.dtype)
        self.logits = decoder.logits[:size]  # those of the sequences that sample come first

    def capture(self, bucket: int) -> None:
        """Records every variant. It computes nothing but padding."""
        plan = structs.replace(prefill_plan(self._batch.spare_row, 0, bucket), token_bucket=bucket)
        with self._graphs.recording():
            for slots in ([BASE_SLOT], []) if self._capacity.max_loras else ([],):
                self.compute(turn := self.begin(structs.replace(plan, adapter_slots=slots)))
            if not self._model.is_last:
                return
            for is_random, needs_floors in ((True, True), (True, False), (False, False)):
                self.pick(self.logits, turn.picks, is_random=is_random, needs_floors=needs_floors)
            self.observe(turn)

    def begin(self, plan: StepPlan) -> Turn:
        bucket = plan.token_bucket
        assert bucket is not None
        spare, size, sampled, padding = self._batch.spare_row, self._size, plan.all_sampled, bucket - sum(plan.counts)
        rows, starts, counts = np.array([[*plan.rows, spare], [*plan.starts, 0], [*plan.counts, padding]])
        query_starts, positions = lay_end_to_end(starts, counts)
        prefix_tokens, prefix_starts, *prefixes = prefix_columns(plan, query_starts)
        ends = starts + counts
        columns = [(rows, spare), (query_starts, bucket), (ends, 0), (prefix_starts, len(prefix_tokens))]
        columns += [(each, 0) for each in (*prefixes, query_starts[1:][sampled] - 1)]
        columns += [(rows[sampled], spare), (ends[sampled], 1)]
        parts = [_filled(values, size + 2, filling) for values, filling in columns]
        parts += [rows.repeat(counts), positions, _filled(prefix_tokens, bucket, 0)]
        if slots := plan.adapter_slots:
            head_slots = [slots[index] for index in sampled] + [BASE_SLOT] * (size - len(sampled))
            parts.append(encode_routing(find_segments(head_slots, [1] * size), size))
            parts.append(encode_routing(find_segments([*slots, BASE_SLOT], counts.tolist()), self._max_runs(bucket)))
        encoded = np.concatenate(parts)
        inputs = self._inputs[: len(encoded)].copy_(self._device.upload(encoded))
        table, tokens, routing = inputs.tensor_split([end := len(columns) * (size + 2), end + 3 * bucket])
        sequences = _Sequences(*table.view(len(columns), -1))
        picks = Picks(sequences.sampled_rows[:size], sequences.sampled_positions[:size], is_replayed=True)
        return Turn(bucket, sequences, tokens.view(3, bucket), routing, picks)

    def compute(self, turn: Turn) -> Tensor:
        """Fills `logits`, and returns each token's final hidden state."""
        return self._graphs.run(("compute", turn.bucket, len(turn.routing)), partial(self._compute, turn))

    def pick(self, logits: Tensor, picks: Picks, *, is_random: bool, needs_floors: bool) -> Tensor:
        """Samples, and stores the tokens in their rows. It also serves the steps that have no graph."""
        needs_floors = needs_floors and self._sampler.is_sharded

        def pick_and_store() -> Tensor:
            inputs = self._batch.sampling_inputs(picks.rows, picks.positions) if is_random else None
            token_ids = self._sampler.pick(logits, inputs, needs_floors)
            self._batch.store(picks.rows, picks.positions, token_ids)
            return token_ids

        return self._graphs.run(("pick", is_random, needs_floors) if picks.is_replayed else None, pick_and_store)

    def observe(self, turn: Turn) -> None:
        if self._decoder.drafter:
            features = self._features[: turn.bucket]
            self._graphs.run(("observe", turn.bucket), lambda: self.show_drafter(self._step_inputs(turn), features))

    def show_drafter(self, inputs: Inputs, features: Tensor) -> Tensor:
        """After the step has sampled. It returns the token after each, as a graph must return something."""
        assert self._decoder.drafter is not None
        batch = self._batch.shown_to_drafter(inputs.batch)
        following = self._batch.token_ids(inputs.token_rows, batch.positions + 1)
        counts = batch.query_starts.diff().long()
        computed = Computed(inputs.rows, batch, inputs.token_ids, following, features, counts, None)
        self._decoder.drafter.observe(computed, self._storage.drafter_layers)
        return following

    def _compute(self, turn: Turn) -> Tensor:
        inputs, size, drafter = self._step_inputs(turn), self._size, self._decoder.drafter
        batch, head_routing = inputs.batch, None
        if len(turn.routing):
            head_routing = decode_routing(turn.routing[: 4 * size], size, None, size)
            batch = replace(batch, routing=decode_routing(turn.routing[4 * size :], turn.bucket, None, 0))
        taps = Taps(drafter.taps if drafter else ())
        hidden = self._forward(inputs.token_ids, batch, None, taps)
        if taps.layers:
            self._features[: turn.bucket] = taps.joined()
        if self._model.is_last:
            self.logits[:] = self._model.logits(hidden[turn.sequences.sampled_tokens[:size]], head_routing)
        return hidden

    def _step_inputs(self, turn: Turn) -> Inputs:
        own, size, (token_rows, positions, prefix_tokens) = turn.sequences, self._size, turn.tokens
        rows = own.rows[: size + 1]
        batch = Batch(
            positions=positions,
            **self._batch.tables(rows, token_rows, positions),
            query_starts=own.query_starts.int(),
            context_lens=own.context_lens[: size + 1].int(),
            num_decodes=0,
            host_query_lens=[turn.bucket] * (size + 1),
            host_context_lens=None,
            state_slots=self._batch.state_slots(rows),
            rope_rows=self._batch.rope_rows(token_rows, positions),
        )
        if batch.state_slots is not None:
            prefixes = own.prefix_starts[: size + 1], own.prefix_context_lens[:size], own.prefix_slots[:size]
            batch = with_prefixes(batch, prefix_tokens, *prefixes, [turn.bucket] * size, None)
        return Inputs(self._batch.token_ids(token_rows, positions), batch, rows, token_rows)

    def _max_runs(self, bucket: int) -> int:
        return bucket // RUN_TOKENS + self._size


def _filled(values: NDArray[np.int64], size: int, filling: int) -> NDArray[np.int64]:
    column = np.full(size, filling, np.int64)
    column[: len(values)] = values
    return column
