"""A step of decodes alone, in four parts: draft, guess, verify and accept. None waits for the device.

Each part is a graph of its own where the plan has a bucket, and they hand on their results in tensors that stay in
place. So masks and penalties can come between the last two, and the same code runs without graphs.

In a pipeline the last stage also embeds, before the other stages verify. Those settle in place of accepting.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from xpuray_kernels.ops.delta import Accepted, DeltaShape
from xpuray_kernels.ops.interface import Batch
from xpuray_kernels.ops.lora import BASE_SLOT, Routing, Segment, decode_routing, encode_routing, find_segments, max_runs
from xpuray_worker.device import Device
from xpuray_worker.layers.model import Model, Taps
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running import verification
from xpuray_worker.running.drafters.interface import Computed, Drafter, Drafting
from xpuray_worker.running.graphs import Graphs
from xpuray_worker.running.input_batch import InputBatch
from xpuray_worker.running.sampler import Sampler
from xpuray_worker.running.storage import Storage
from xpuray_worker.scheduling.plan import Guess, StepPlan, decode_plan
from xpuray_worker.scheduling.speculation.planner import longest_guess
from xpuray_worker.scheduling.states import SPARE_SLOT

Forward = Callable[[Tensor, Batch, None, Taps], Tensor]

_ON_THE_DEVICE = -1  # as a start: only the device knows it yet
_NUM_COLUMNS = 4


@dataclass(frozen=True)
class DecodeStep:
    """The tensors are [size], and views of memory that is the same for every step of this size."""

    bucket: int | None
    size: int  # sequences, with padding
    width: int
    is_random: bool
    needs_floors: bool  # as `Sampler.pick` takes it, and never on one rank
    rows: Tensor
    starts: Tensor
    limits: Tensor  # the most drafts that may stand; with -1 not even a token is sampled
    save_slots: Tensor
    routing: Tensor  # encoded, and empty without adapters
    segments: list[Segment] | None  # like `host_starts`, None under a graph
    host_starts: list[int] | None

    def key(self, *part: Hashable) -> Hashable | None:
        return None if self.bucket is None else (self.bucket, *part)


class Decoder:
    def __init__(
        self,
        model: Model,
        forward: Forward,
        drafter: Drafter | None,
        sampler: Sampler,
        input_batch: InputBatch,
        storage: Storage,
        device: Device,
        capacity: Capacity,
    ) -> None:
        self._model = model
        self._forward = forward
        self.drafter = drafter
        self._sampler = sampler
        self._batch = input_batch
        self._storage = storage
        self._device = device
        self._capacity = capacity
        self.graphs = Graphs(device)
        speculation = capacity.speculation
        tokens = max(capacity.max_num_seqs, speculation.max_tokens if speculation else 0)
        empty = partial(torch.empty, device=device.torch_device)
        self._inputs = empty(_NUM_COLUMNS * capacity.max_num_seqs + 4 * tokens, dtype=torch.int64)
        guesses = (speculation.max_rows, 2 + longest_guess(speculation)) if speculation else (0, 0)
        self._guesses = empty(guesses, dtype=torch.int64)
        self._features = empty(tokens, len(drafter.taps) * model.hidden_size if drafter else 0, dtype=model.dtype)
        has_logits = model.is_last and not capacity.pools
        self.logits = empty(tokens, len(sampler.span) * has_logits, dtype=torch.float32)

    def capture(self, bucket: int, width: int) -> None:
        """Records every variant. With adapter slots there are two of the model's, so base requests pay nothing."""
        plan = decode_plan([self._batch.spare_row], [0], [bucket], width)
        speculation = self._capacity.speculation
        passes = speculation.passes_for(width) if speculation and self.drafter else 0
        with self.graphs.recording():
            for slots in ([BASE_SLOT], []) if self._capacity.max_loras else ([],):
                step = self.begin(structs.replace(plan, adapter_slots=slots))
                self.verify(step)
                if self._capacity.num_stages > 1 and self._model.is_last:
                    self.embed(step)
            if not self._model.is_last:
                if width > 1:
                    self.settle(step)
                return
            guesses = [Guess(0, 1, [0], 1)] if width > 1 else []
            for is_random in (True, False):
                step = replace(step, is_random=is_random)
                self.draft(step, structs.replace(plan, draft_passes=passes, guesses=guesses))
                self.accept(step)
            if self._sampler.is_sharded:
                self.accept(replace(step, is_random=True, needs_floors=True))
                self._sampler.sums.capture()

    def begin(self, plan: StepPlan) -> DecodeStep:
        count, width = len(plan.rows), plan.width
        size = plan.bucket or count
        columns = np.zeros((_NUM_COLUMNS, size), np.int64)
        columns[0] = self._batch.spare_row
        columns[:2, :count] = plan.rows, plan.starts
        columns[2, :count] = plan.draft_passes
        columns[3, :count] = plan.save_slots or SPARE_SLOT
        if plan.slacks:
            columns[1, np.flatnonzero(plan.slacks)] = _ON_THE_DEVICE
        encoded, segments = columns.ravel(), None
        if plan.adapter_slots:
            segments = find_segments(plan.adapter_slots + [BASE_SLOT] * (size - count), [width] * size)
            num_runs = max_runs(size * width, self._capacity.max_loras) if plan.bucket else 1
            encoded = np.concatenate((encoded, encode_routing(segments, num_runs)))
        inputs = self._inputs[: len(encoded)].copy_(self._device.upload(encoded))
        rows, starts, limits, save_slots = inputs[: columns.size].view(_NUM_COLUMNS, size).unbind()
        if plan.slacks:
            torch.where(starts == _ON_THE_DEVICE, self._batch.next_starts[rows], starts, out=starts)
        is_random = not self._batch.random.isdisjoint(plan.rows)
        needs_floors = self._sampler.is_sharded and not self._batch.needing_floors.isdisjoint(plan.rows)
        on_host = (segments, plan.starts) if plan.bucket is None else (None, None)
        routing = inputs[columns.size :]
        return DecodeStep(
            plan.bucket, size, width, is_random, needs_floors, rows, starts, limits, save_slots, routing, *on_host
        )

    def draft(self, step: DecodeStep, plan: StepPlan) -> None:
        """Puts the drafts after each sequence's last token. A guess that still holds replaces the drafter's."""
        if plan.draft_passes:
            key = step.key("draft", plan.draft_passes, step.is_random)
            self.graphs.run(key, partial(self._draft, step, plan.draft_passes))
        if plan.guesses:
            encoded = verification.encode_guesses(plan.guesses, step.size, self._guesses.shape[1] - 2)
            guesses = self._guesses[: step.size].copy_(self._device.upload(encoded))
            arguments = guesses, self._batch.tokens, step.rows, step.starts, step.limits, step.width
            self.graphs.run(step.key("guess", step.width), partial(verification.apply_guesses, *arguments))

    def drafts(self, step: DecodeStep) -> Tensor:
        """[size, width]: each sequence's number of drafts, and then the drafts."""
        drafts = self._batch.tokens[step.rows[:, None], self._batch.positions(step.starts, step.width)[:, 1:]]
        return torch.cat((step.limits[:, None], drafts), dim=1)

    def embed(self, step: DecodeStep) -> Tensor:
        def embed() -> Tensor:
            token_ids = self._token_ids(step, self._batch.positions(step.starts, step.width))
            return self._model.embed(token_ids, _routing(step))

        return self.graphs.run(step.key("embed", step.width, len(step.routing)), embed)

    def settle(self, step: DecodeStep) -> None:
        """The states take as many tokens of each sequence as `limits` says."""

        def settle() -> Tensor:
            self._accept_in_states(step, step.limits)
            return step.limits

        if any(isinstance(shape, DeltaShape) for shape in self._model.cache_shapes):
            self.graphs.run(step.key("settle", step.width), settle)

    def verify(self, step: DecodeStep) -> Tensor:
        """Leaves each token's logits in `logits`, and returns its final hidden state."""
        return self.graphs.run(step.key("verify", step.width, len(step.routing)), partial(self._verify, step))

    def accept(self, step: DecodeStep) -> Tensor:
        """[size, width]: the tokens. With drafts, one more column says how many of them stand."""
        key = step.key("accept", step.width, step.is_random, step.needs_floors)
        return self.graphs.run(key, partial(self._accept, step))

    def _draft(self, step: DecodeStep, count: int) -> Tensor:
        assert self.drafter is not None
        rows, caches = self._batch.for_drafter, self._storage.layers
        drafting = Drafting(step.rows, step.starts, step.host_starts, rows, step.is_random, caches)
        self.drafter.draft(drafting, count, self._storage.drafter_layers)
        return step.limits

    def _verify(self, step: DecodeStep) -> Tensor:
        token_ids, batch = self._tokens_and_batch(step, self._batch)
        count, batch = len(token_ids), replace(batch, routing=_routing(step))
        taps = Taps(self.drafter.taps if self.drafter else ())
        hidden = self._forward(token_ids, batch, None, taps)
        if taps.layers:
            self._features[:count] = taps.joined()
        if self._model.is_last:
            self.logits[:count] = self._model.logits(hidden, batch.routing)
        return hidden

    def _accept(self, step: DecodeStep) -> Tensor:
        batch, width = self._batch, step.width
        nexts = batch.positions(step.starts, width) + 1
        rows = step.rows[:, None].expand_as(nexts)
        inputs = batch.sampling_inputs(rows.flatten(), nexts.flatten()) if step.is_random else None
        picks = self._sampler.pick(self.logits[: nexts.numel()], inputs, step.needs_floors).view_as(nexts)
        sampled, counts, accepted = picks, None, None
        if width > 1:
            drafts = batch.tokens[rows, nexts]
            counts = verification.count_matches(drafts[:, :-1], picks[:, :-1], step.starts).minimum(step.limits) + 1
            sampled = torch.where(nexts == (step.starts + counts)[:, None], picks, drafts)
            accepted = self._accept_in_states(step, counts)
        batch.store(rows, nexts, sampled)
        if self._capacity.speculation:
            counts = torch.ones_like(step.rows) if counts is None else counts
            batch.next_starts[step.rows] = step.starts + counts
            if self.drafter:
                token_ids, inner = self._tokens_and_batch(step, batch.for_drafter)
                features, following = self._features[: len(token_ids)], sampled.clamp(min=0).flatten()
                computed = Computed(step.rows, inner, token_ids, following, features, counts, accepted)
                self.drafter.observe(computed, self._storage.drafter_layers)
        return sampled if width == 1 or counts is None else torch.cat((sampled, counts[:, None]), dim=1)

    def _accept_in_states(self, step: DecodeStep, counts: Tensor) -> Accepted | None:
        if (slots := self._batch.state_slots(step.rows)) is None:
            return None
        to_page_end = verification.count_to_page_end(step.starts, counts, self._capacity.block_size)
        accepted = Accepted(step.width, slots, counts, step.save_slots, to_page_end * (step.save_slots != SPARE_SLOT))
        self._model.accept_tokens(self._storage.layers, accepted)
        return accepted

    def _tokens_and_batch(self, step: DecodeStep, rows: InputBatch) -> tuple[Tensor, Batch]:
        batch = rows.decode_batch(step.rows, step.starts, step.width, step.host_starts)
        return self._token_ids(step, batch.positions), replace(batch, is_tentative=True) if step.width > 1 else batch

    def _token_ids(self, step: DecodeStep, positions: Tensor) -> Tensor:
        return self._batch.token_ids(step.rows[:, None], positions.view(step.size, step.width)).flatten()


def _routing(step: DecodeStep) -> Routing | None:
    count = step.size * step.width
    return decode_routing(step.routing, count, step.segments, count) if len(step.routing) else None


def speculative_shapes(capacity: Capacity, buckets: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each bucket and width that a step with drafts may have."""
    if speculation := capacity.speculation:
        for bucket in buckets:
            if bucket <= speculation.max_rows:
                yield from ((bucket, width) for width in speculation.widths if bucket * width <= speculation.max_tokens)
