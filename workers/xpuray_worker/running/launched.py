"""A step that the device may still be working on, and the way to its results."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from xpuray_worker.device import Event
from xpuray_worker.protocol.progress import ProgressPage
from xpuray_worker.running.sampler import Scores
from xpuray_worker.scheduling.plan import StepPlan, StepResult


@dataclass
class Launched:
    plan: StepPlan
    progress: ProgressPage
    done: Event = field(init=False)  # once its sampling has been launched
    token_ids: Tensor | None = None  # with drafts, as `Decoder.accept` gives them
    drafts: tuple[Tensor, Event] | None = None  # for the masks, as `Decoder.drafts` gives them
    logprobs: tuple[list[int], Scores] | None = None
    prompt_logprobs: dict[int, list[Scores]] = field(default_factory=dict)
    pooled: Tensor | None = None  # [sequences, size] in float32, in place of all the above

    def read_drafts(self) -> list[list[int]]:
        """Of each sequence. They are there long before the step's logits."""
        assert self.drafts is not None
        table, copied = self.drafts
        copied.synchronize()
        return [row[1 : 1 + row[0]] for row in table.tolist()]

    def wait(self) -> StepResult:
        self.done.synchronize()
        self.progress.completed(self.plan.step)
        if self.pooled is not None:
            vectors = self.pooled.numpy()
            verdicts = np.where(np.isfinite(vectors).all(axis=1), 0, -1)
            return StepResult(verdicts.tolist(), pooled=[vector.tobytes() for vector in vectors])
        token_ids, counts = [], []
        if self.token_ids is not None:
            width, table = self.plan.width, self.token_ids.numpy()
            token_ids, counts = table[:, :width].ravel().tolist(), table[:, width:].ravel().tolist()
        return StepResult(
            token_ids,
            {} if self.logprobs is None else dict(zip(self.logprobs[0], self.logprobs[1].read(), strict=True)),
            {index: [row for part in parts for row in part.read()] for index, parts in self.prompt_logprobs.items()},
            counts,
        )
