"""The runners of a pipeline, in which a step goes round a ring.

The last stage opens it: it drafts, embeds the tokens, and hands the hidden states to the first stage. Each stage
computes its layers and hands them on, and the last also samples. So only the last stage needs the vocabulary.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch._C._distributed_c10d import Store

from xpuray_kernels.ops.delta import States
from xpuray_worker.distributed.handoff import Ring
from xpuray_worker.distributed.star import Star
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.decoding import DecodeStep
from xpuray_worker.running.launched import Launched
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.plan import StepMasks, StepPlan, StepResult


class Pipeline(NamedTuple):
    group: Star
    ring: Ring
    store: Store  # rank 0's serves the rendezvous of every stage, and stops doing so when it is dropped


class StageRunner(Runner):
    """It must `join` before its first step."""

    own_ns = 0  # of the last `run`, from the arrival of its hidden states to its end

    def join(self, pipeline: Pipeline, capacity: Capacity, taps: tuple[int, ...]) -> None:
        """`taps` are the drafter's, on every stage."""
        self._group, self.ring = pipeline.group, pipeline.ring
        drafted = capacity.speculation.max_tokens if capacity.speculation else 0
        self._inlet = self._model.open_inlet(max(capacity.max_step_tokens, drafted), taps)
        self._arrived_ns = 0

    def _image_rows(self, plan: StepPlan) -> None:
        """They went in when the step was opened."""

    def _receive(self, plan: StepPlan) -> None:
        count = sum(plan.counts)
        self.ring.receive(plan.step, self._inlet[:count])
        self._arrived_ns = time.perf_counter_ns()
        if (padded := plan.token_bucket or (plan.bucket or 0) * plan.width) > count:
            self._inlet[count:padded].zero_()  # an earlier step may have left a NaN

    def _share_result(self, launched: Launched) -> StepResult:
        """The last stage's ranks keep their own, and the others get that of rank 0."""
        result = launched.wait()
        self.own_ns = time.perf_counter_ns() - self._arrived_ns
        self.ring.flush()
        leaders = self._group.exchange(b"" if self._group.rank else msgspec.msgpack.encode(result))[0]
        return result if self._model.is_last else msgspec.msgpack.decode(leaders, type=StepResult)


class LastStage(StageRunner):
    """Several steps may be open. They are resumed in order."""

    def join(self, pipeline: Pipeline, capacity: Capacity, taps: tuple[int, ...]) -> None:
        super().join(pipeline, capacity, taps)
        self._opened: deque[tuple[Launched, Tensor | None]] = deque()  # with the limits of its drafts
        self._limits: Tensor | None = None  # of the step that is being resumed

    @torch.inference_mode()
    def open(self, plan: StepPlan) -> Launched:
        """It touches no cache but the drafter's, as earlier steps have yet to pass this stage's layers."""
        self.progress.planned(plan.step)
        launched, limits = Launched(plan, self.progress), None
        self._update(plan)
        if plan.num_decodes == len(plan.rows):
            step = super()._draft(launched)
            hidden, limits = self.decoder.embed(step), step.limits.clone() if plan.width > 1 else None
        else:
            routing = self._batch.route(plan.adapter_slots, plan.counts, plan.num_decodes)
            hidden = self._model.embed(self._batch.new_token_ids(plan), routing, Runner._image_rows(self, plan))
        self.ring.send(plan.step, hidden[: sum(plan.counts)])
        self._opened.append((launched, limits))
        return launched

    @torch.inference_mode()
    def resume(self) -> Launched:
        """Waits for the oldest open step, and goes on as `Runner.launch` does."""
        launched, self._limits = self._opened.popleft()
        self._receive(launched.plan)
        return self._launch_layers(launched)

    def launch(self, plan: StepPlan) -> Launched:
        self.open(plan)
        return self.resume()

    def run(self, plan: StepPlan, masks: StepMasks | None = None) -> StepResult:
        launched = self.launch(plan)
        return self._share_result(self.sample(masks) if plan.masked else launched)

    def compute(self, plan: StepPlan) -> Tensor:
        self.open(plan)
        self._opened.pop()
        self._receive(plan)
        return super().compute(plan)

    def _draft(self, launched: Launched) -> DecodeStep:
        """That was done when the step was opened, and other steps have used the decoder's inputs since."""
        step = self.decoder.begin(launched.plan)
        if self._limits is not None:
            step.limits.copy_(self._limits)
        return step


@dataclass
class _Tentative:
    """A step with drafts, of which the states have taken no token yet."""

    plan: StepPlan
    logs: list[Tensor] | None = None  # a copy, once another step has needed their place


class EarlierStage(StageRunner):
    """It learns from the last stage which drafts stand, and may compute other steps in between."""

    def join(self, pipeline: Pipeline, capacity: Capacity, taps: tuple[int, ...]) -> None:
        super().join(pipeline, capacity, taps)
        states = [layer for layer in self.storage.layers if isinstance(layer, States)]
        self._logs = [log for each in states for log in (each.logged_inputs, each.logged_updates)]
        self._tentative: deque[_Tentative] = deque()

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Launched:
        """Waits for the step's hidden states. It samples nothing, so no masks follow."""
        plan = replace(plan, slacks=[])  # only the checks have any, and their starts are exact
        if plan.width > 1 and self._logs:
            self._keep_logs()
            self._tentative.append(_Tentative(plan))
        self._pass_on(plan)
        launched = Launched(plan, self.progress)
        launched.done = self._device.mark()
        self.progress.launched(plan.step)
        return launched

    @torch.inference_mode()
    def settle(self, counts: list[int]) -> None:
        """The states take so many tokens of each sequence, of the oldest step with drafts."""
        if not self._logs:
            return
        oldest = self._tentative.popleft()
        if oldest.logs is not None:
            self._keep_logs()
            torch._foreach_copy_(self._logs_of(oldest.plan), oldest.logs)
        step = self.decoder.begin(oldest.plan)
        step.limits[: len(counts)] = self._device.upload(counts)
        self.decoder.settle(step)

    def run(self, plan: StepPlan, masks: StepMasks | None = None) -> StepResult:
        result = self._share_result(self.launch(plan))
        if plan.width > 1:
            self.settle(result.counts)
        return result

    def compute(self, plan: StepPlan) -> Tensor:
        """What it hands on."""
        hidden = self._pass_on(plan)
        self.ring.flush()
        return hidden

    def _pass_on(self, plan: StepPlan) -> Tensor:
        self._receive(plan)
        self.progress.planned(plan.step)
        self.ring.send(plan.step, hidden := super().compute(plan))
        return hidden

    def _keep_logs(self) -> None:
        if self._tentative and (newest := self._tentative[-1]).logs is None:
            logs = self._logs_of(newest.plan)
            newest.logs = [torch.empty_like(log) for log in logs]
            torch._foreach_copy_(newest.logs, logs)

    def _logs_of(self, plan: StepPlan) -> list[Tensor]:
        count = (plan.bucket or len(plan.rows)) * plan.width
        return [log[:count] for log in self._logs]
