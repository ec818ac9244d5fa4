"""Where the steps in flight are, from the pages of a group's ranks. Without a pipeline there is one stage. Pure.

A step goes round a ring: the last stage opens it, each earlier stage computes it in turn, and the last one retires it.
"""

from collections.abc import Sequence

from xpuray.supervision.observations import RankStatus
from xpuray_worker.protocol.messages import Stage
from xpuray_worker.protocol.progress import Progress


class Pipeline:
    def __init__(self, stages_of_ranks: Sequence[int]) -> None:
        self.stages = range(max(stages_of_ranks) + 1)
        self.ranks = [[rank for rank, own in enumerate(stages_of_ranks) if own == stage] for stage in self.stages]
        self.layer_shares = self.time_shares = [1 / len(self.stages)] * len(self.stages)
        self.worked_s = [0.0] * len(self.stages)  # for how long each has been seen to hold a step
        self.retired = 0  # the last step that rank 0 has reported
        self._done = [0] * len(self.stages)
        self._pages = [Progress()] * len(stages_of_ranks)  # the last that could be read
        self._marks_before = [0] * len(self.stages)  # when each was first seen to be through with its last step

    def measured(self, stages: Sequence[Stage]) -> None:
        if stages:
            self.layer_shares = self.time_shares = _shares([each.num_layers for each in stages])
            if all(each.decode_s for each in stages):
                self.time_shares = _shares([each.decode_s for each in stages])

    def read(self, statuses: Sequence[RankStatus], elapsed_s: float) -> None:
        self._pages = [status.progress or page for status, page in zip(statuses, self._pages, strict=True)]
        done = max(self.retired, self._pages[0].completed)
        for stage in reversed(self.stages):  # a later stage vouches for one whose pages cannot be read
            done = done if stage == self.stages[-1] else max(done, self._handed_on(stage))
            if done != self._done[stage]:
                self._done[stage], self._marks_before[stage] = done, self._marks(stage)
        for stage in self.holders():
            self.worked_s[stage] += elapsed_s

    def done(self, stage: int) -> int:
        """The last step whose layers all the ranks of that stage have finished."""
        return self._done[stage]

    def counts(self, stage: int) -> list[tuple[int, ...]]:
        """They change with each sign of progress. A wait for a mask is one, as rank 0 has its own deadline for that."""
        pages = [self._pages[rank] for rank in self.ranks[stage]]
        return [(self._done[stage], page.handed_on, page.marks, page.mask_waits) for page in pages]

    def holders(self) -> dict[int, int]:
        """The stages that have a step's input and have not handed that step on, each with the oldest such step."""
        *earlier, last = self.stages
        if not earlier:
            return {}
        opened = self._handed_on(last)
        given = [opened, *map(self.done, earlier)]
        held = {stage: self.done(stage) + 1 for stage in self.stages if given[stage] > self.done(stage)}
        if last not in held and self._pages[0].planned > opened:
            held[last] = opened + 1
        if self._pages[0].held_up:  # by a rank that is too busy, or too stuck, to read the plans
            held.pop(last, None)
        return held

    def share_done(self, step: int, share_of_a_mark: float) -> float:
        """Of the model's layers, for a step with prompt tokens."""
        total = 0.0
        for stage, share in enumerate(self.layer_shares):
            if self.done(stage) >= step:
                total += share
            elif self.done(stage) == step - 1:
                total += min(share, (self._marks(stage) - self._marks_before[stage]) * share_of_a_mark)
        return total

    def _handed_on(self, stage: int) -> int:
        return min(self._pages[rank].handed_on for rank in self.ranks[stage])

    def _marks(self, stage: int) -> int:
        return self._pages[self.ranks[stage][0]].marks


def _shares(amounts: Sequence[float]) -> list[float]:
    return [amount / sum(amounts) for amount in amounts]
