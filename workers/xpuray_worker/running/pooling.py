"""Carries out the steps of a decoder that gives embeddings or scores. Nothing is sampled, and no graph is replayed."""

from collections.abc import Callable
from itertools import accumulate

from torch import Tensor

from xpuray_worker.layers.model import Kept, Taps
from xpuray_worker.running.launched import Launched
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.plan import StepMasks, StepPlan


class PoolingRunner(Runner):
    """A decode is here only the last token of a prompt that a chunk has left over."""

    def _compute_decodes(self, plan: StepPlan) -> Tensor:
        inputs = self._inputs(plan)
        return self._forward(inputs.token_ids, inputs.batch, None, Taps())

    def _launch_decodes(self, plan: StepPlan, launched: Launched) -> Callable[[StepMasks | None], None]:
        return self._launch_prompts(plan, launched)

    def _launch_prompts(self, plan: StepPlan, launched: Launched) -> Callable[[StepMasks | None], None]:
        inputs, ends, pooled = self._inputs(plan), list(accumulate(plan.counts)), plan.all_sampled
        last_tokens = self._device.upload([ends[index] - 1 for index in pooled] or [0])  # kernels want a row
        hidden = self._forward(inputs.token_ids, inputs.batch, Kept(last_tokens, None), Taps())
        if pooled:
            launched.pooled = self._device.download(self._model.pool(hidden))
        return lambda _: None
