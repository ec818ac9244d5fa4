"""Carries out a step plan on one rank, without waiting for the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from xpuray_kernels.ops.interface import Batch, Kernels
from xpuray_kernels.ops.lora import Routing
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.layers.model import Kept, Model, Taps
from xpuray_worker.models.tensors import HEAD
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.decoding import Decoder, DecodeStep
from xpuray_worker.running.drafters.interface import Drafter
from xpuray_worker.running.images import Images
from xpuray_worker.running.input_batch import InputBatch, Inputs
from xpuray_worker.running.launched import Launched
from xpuray_worker.running.penalties import Places, adjust
from xpuray_worker.running.sampler import Sampler, Scores
from xpuray_worker.running.storage import Storage
from xpuray_worker.running.turns import Picks, Turns
from xpuray_worker.scheduling.copies import HostStore
from xpuray_worker.scheduling.layout import Layout
from xpuray_worker.scheduling.plan import Staging, StepMasks, StepPlan, StepResult
from xpuray_worker.scheduling.sizing import SCORED_ROWS

Unadjusted = tuple[dict[int, int], Tensor, Tensor]  # the logprobs wanted at each place, those places, and their logits


class Runner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        collective: Collective,
        device: Device,
        capacity: Capacity,
        layout: Layout,
        drafter: Drafter | None = None,
        images: Images | None = None,
    ) -> None:
        self._model = model
        self._device = device
        drafter_shapes = drafter.cache_shapes if drafter else ()
        shapes = [*model.cache_shapes, *drafter_shapes]
        self.storage = storage = Storage(
            shapes, len(model.cache_shapes), model.dtype, kernels, device, capacity, layout
        )
        self.host_store: HostStore | None = None
        self.progress = collective.progress
        self.mark: Callable[[], None] = lambda: None  # leaves a sign of progress inside an eager step with prompts
        self.images = images
        has_offsets = bool(images and images.tower.mrope_sections)
        self._batch = batch = InputBatch(capacity, layout, device, has_rope_offsets=has_offsets)
        self.sampler = Sampler(kernels, collective, device, capacity.vocab_size, model.parts.shard)
        self.decoder = Decoder(model, self._forward, drafter, self.sampler, batch, storage, device, capacity)
        self.turns = Turns(model, self._forward, self.decoder, self.sampler, batch, storage, device, capacity)
        self._unsampled: tuple[Launched, Callable[[StepMasks | None], None]] | None = None

    @torch.inference_mode()
    def stage(self, staging: Staging) -> None:
        assert self._model.adapters is not None
        self._model.adapters.stage(staging)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Launched:
        """A plan with masked sequences stops short of sampling, and `sample` must come next."""
        self.progress.planned(plan.step)
        self._update(plan)
        return self._launch_layers(Launched(plan, self.progress))

    @torch.inference_mode()
    def sample(self, masks: StepMasks | None) -> Launched:
        assert self._unsampled is not None
        (launched, sample), self._unsampled = self._unsampled, None
        sample(masks)
        self.storage.copy_states(launched.plan.state_saves)
        launched.done = self._device.mark()
        self.progress.launched(launched.plan.step)
        return launched

    def run(self, plan: StepPlan, masks: StepMasks | None = None) -> StepResult:
        """A whole step of start-up, which every rank of the group makes at the same time."""
        launched = self.launch(plan)
        return (self.sample(masks) if plan.masked else launched).wait()

    def compute(self, plan: StepPlan) -> Tensor:
        """The final hidden state of each new token, with nothing sampled. A graph's lasts until the next replay."""
        self._update(plan)
        self.storage.copy_states(plan.state_restores)
        if plan.num_decodes == len(plan.rows):
            hidden = self._compute_decodes(plan)
        elif plan.token_bucket:
            hidden = self.turns.compute(self.turns.begin(plan))[: sum(plan.counts)]
        else:
            inputs = self._inputs(plan)
            hidden = self._forward(inputs.token_ids, inputs.batch, None, Taps())
        self.storage.copy_states(plan.state_saves)
        return hidden

    def _compute_decodes(self, plan: StepPlan) -> Tensor:
        return self.decoder.verify(self.decoder.begin(plan))[: sum(plan.counts)]

    def _update(self, plan: StepPlan) -> None:
        self._batch.update(plan)
        for slot, adapter in plan.adapter_loads:
            assert self._model.adapters is not None
            self._model.adapters.load(slot, adapter)

    def _inputs(self, plan: StepPlan) -> Inputs:
        inputs = self._batch.inputs(plan)
        if self.images is None:
            return inputs
        batch = self.images.adapt(inputs.batch, plan, self._batch.sampling)
        return inputs._replace(batch=replace(batch, image_rows=self._image_rows(plan)))

    def _image_rows(self, plan: StepPlan) -> tuple[Tensor, Tensor] | None:
        return self.images.rows(plan, self.mark) if self.images and plan.images else None

    def _launch_layers(self, launched: Launched) -> Launched:
        plan = launched.plan
        self.storage.copy_states(plan.state_restores)
        if plan.num_decodes == len(plan.rows):
            launch = self._launch_decodes
        else:
            launch = self._launch_turn if plan.token_bucket else self._launch_prompts
        self._unsampled = launched, launch(plan, launched)
        return launched if plan.masked else self.sample(None)

    def _forward(self, token_ids: Tensor, batch: Batch, kept: Kept | None, taps: Taps) -> Tensor:
        """A rank that missed a sum would pair each later one with the wrong partner, and nothing else would tell."""
        before = self.progress.collectives_entered
        is_marked = batch.host_context_lens is not None and batch.num_decodes < len(batch.host_query_lens)
        on_layer = self.mark if is_marked else lambda: None
        hidden = self._model.forward(token_ids, batch, self.storage.layers, kept, taps, on_layer)
        if (made := self.progress.collectives_entered - before) != self._model.num_collectives:
            raise RuntimeError(f"This rank made {made} collectives in a pass that has {self._model.num_collectives}")
        return hidden

    def _launch_decodes(self, plan: StepPlan, launched: Launched) -> Callable[[StepMasks | None], None]:
        self.decoder.verify(step := self._draft(launched))
        return partial(self._sample_decodes, step, launched)

    def _draft(self, launched: Launched) -> DecodeStep:
        step = self.decoder.begin(plan := launched.plan)
        self.decoder.draft(step, plan)
        if plan.masked and plan.width > 1:
            launched.drafts = self._device.download(self.decoder.drafts(step)), self._device.mark()
        return step

    def _sample_decodes(self, step: DecodeStep, launched: Launched, masks: StepMasks | None) -> None:
        plan, width, count, batch = launched.plan, step.width, len(launched.plan.rows), self._batch
        rows = plan.rows if width == 1 else [row for row in plan.rows for _ in range(width)]
        logits = self.decoder.logits[: len(rows)]
        unadjusted = self._keep_for_scores(logits, rows)
        if masks or not batch.adjusted.isdisjoint(plan.rows):
            lengths = batch.positions(step.starts[:count], width).flatten() + 1
            places = Places(rows, lengths, max(plan.starts) + max(plan.slacks, default=0) + width)
            adjust(logits, self.sampler.span, places, batch, self._device, masks)
        if masks and masks.limits:
            index, limits = self._device.upload(masks.limits).T
            step.limits[index] = limits
        self._hand_over(self.decoder.accept(step)[:count], unadjusted, launched)

    def _launch_prompts(self, plan: StepPlan, launched: Launched) -> Callable[[StepMasks | None], None]:
        """If no token samples, one is kept anyway, as kernels want a row."""
        inputs, ends, drafter = self._inputs(plan), list(accumulate(plan.counts)), self.decoder.drafter
        sampled = self._device.upload([ends[index] - 1 for index in plan.all_sampled] or [0])
        taps = Taps(drafter.taps if drafter else ())
        if plan.scoring or taps.layers:
            hidden = self._forward(inputs.token_ids, inputs.batch, None, taps)
            for index in plan.scoring:
                chunk = hidden[ends[index] - plan.counts[index] : ends[index]]
                launched.prompt_logprobs[index] = self._score_prompt(chunk, plan, index)
            hidden = hidden[sampled]
        else:
            kept = Kept(sampled, self._route_each(_adapter_slots(plan, plan.all_sampled)))
            hidden = self._forward(inputs.token_ids, inputs.batch, kept, taps)

        def sample(masks: StepMasks | None) -> None:
            if indices := plan.all_sampled:
                places = [(plan.rows[index], plan.starts[index] + plan.counts[index]) for index in indices]
                rows, positions = self._device.upload(list(zip(*places, strict=True)))
                logits = self._logits(hidden, _adapter_slots(plan, indices)).float()
                self._sample_prompts(logits, Picks(rows, positions), launched, masks)
            if drafter:
                self.turns.show_drafter(inputs, taps.joined() if taps.layers else hidden[:0])

        return sample

    def _launch_turn(self, plan: StepPlan, launched: Launched) -> Callable[[StepMasks | None], None]:
        self.turns.compute(turn := self.turns.begin(plan))

        def sample(masks: StepMasks | None) -> None:
            if plan.all_sampled:
                self._sample_prompts(self.turns.logits, turn.picks, launched, masks)
            self.turns.observe(turn)

        return sample

    def _sample_prompts(self, logits: Tensor, picks: Picks, launched: Launched, masks: StepMasks | None) -> None:
        """Under a graph, `logits` and `picks` end with padding."""
        plan, batch, sampled = launched.plan, self._batch, launched.plan.all_sampled
        rows, own_logits = [plan.rows[index] for index in sampled], logits[: len(sampled)]
        unadjusted = self._keep_for_scores(own_logits, rows)
        if masks or not batch.adjusted.isdisjoint(rows):
            longest = max(plan.starts[index] + plan.counts[index] for index in sampled)
            places = Places(rows, picks.positions[: len(rows)], longest)
            adjust(own_logits, self.sampler.span, places, batch, self._device, masks)
        is_random, needs_floors = not batch.random.isdisjoint(rows), not batch.needing_floors.isdisjoint(rows)
        token_ids = self.turns.pick(logits, picks, is_random=is_random, needs_floors=needs_floors)
        self._hand_over(token_ids[: len(rows), None], unadjusted, launched)

    def _keep_for_scores(self, logits: Tensor, rows: list[int]) -> Unadjusted | None:
        """Logprobs are the model's own, before penalties and masks."""
        if self._batch.scored.isdisjoint(rows):
            return None
        wanted = (self._batch.sampling[row].logprobs for row in rows)
        widths = {place: width for place, width in enumerate(wanted) if width is not None}
        index = self._device.upload(list(widths))
        return widths, index, logits[index]

    def _hand_over(self, table: Tensor, unadjusted: Unadjusted | None, launched: Launched) -> None:
        launched.token_ids = self._device.download(table)
        if unadjusted:
            widths, index, logits = unadjusted
            chosen = table[:, : launched.plan.width].flatten()[index]
            is_replayed = bool(launched.plan.bucket or launched.plan.token_bucket)
            scores = self.sampler.score(logits, chosen, list(widths.values()), is_replayed=is_replayed)
            launched.logprobs = list(widths), scores

    def _logits(self, hidden: Tensor, slots: list[int]) -> Tensor:
        """Few adapters change the head, so outside the graphs the others are spared its kernels."""
        adapters = self._model.adapters
        is_changed = adapters is not None and adapters.changes(HEAD, set(slots))
        return self._model.logits(hidden, self._route_each(slots) if is_changed else None)

    def _route_each(self, slots: list[int]) -> Routing | None:
        """For one token of each sequence."""
        return self._batch.route(slots, [1] * len(slots), len(slots))

    def _score_prompt(self, hidden: Tensor, plan: StepPlan, index: int) -> list[Scores]:
        """Position p gives the logprob of the prompt's token p + 1."""
        row, start = plan.rows[index], plan.starts[index]
        hidden = hidden[: self._batch.prompt_lens[row] - 1 - start]
        width = self._batch.sampling[row].prompt_logprobs or 0
        parts = []
        for offset in range(0, len(hidden), SCORED_ROWS):
            some = hidden[offset : offset + SCORED_ROWS]
            logits = self._logits(some, _adapter_slots(plan, [index]) * len(some))
            following = self._batch.tokens[row, start + offset + 1 :][: len(logits)]
            parts.append(self.sampler.score(logits, following, [width] * len(logits)))
            self.mark()
        return parts


def _adapter_slots(plan: StepPlan, sequences: list[int]) -> list[int]:
    return [plan.adapter_slots[index] for index in sequences] if plan.adapter_slots else []
