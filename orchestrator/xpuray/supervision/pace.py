"""A group that is very slow without stalling is only reported, with the stage and the rank that the others wait for."""

from collections.abc import Sequence

from xpuray.supervision.blame import Verdict
from xpuray.supervision.observations import RankStatus
from xpuray.supervision.pipeline import Pipeline
from xpuray.supervision.predictor import SLOW_RATIO

DEGRADED_AFTER_S = 30.0
LEAST_SLOW_STEPS = 3
HEALTHY_STEPS = 8  # so many in a row end a slow spell
SLOW_STAGE_RATIO = 3.0


class Pace:
    def __init__(self, pipeline: Pipeline) -> None:
        self.slowness: Verdict | None = None
        self._pipeline = pipeline
        self._took_s = self._predicted_s = 0.0
        self._num_slow = self._num_healthy = 0
        self._waited_before_s: list[float | None] = []
        self._worked_before_s: list[float] = []

    def step_finished(self, took_s: float, predicted_s: float, statuses: Sequence[RankStatus]) -> Verdict | None:
        """Returns the slowness once, at the step that establishes it."""
        if took_s < SLOW_RATIO * predicted_s:
            self._num_healthy += 1
            if self._num_healthy >= HEALTHY_STEPS:
                self.slowness = None
                self._took_s = self._predicted_s = 0.0
                self._num_slow = 0
            return None
        if not self._num_slow:
            self._waited_before_s, self._worked_before_s = _waited_s(statuses), list(self._pipeline.worked_s)
        self._num_healthy = 0
        self._num_slow += 1
        self._took_s += took_s
        self._predicted_s += predicted_s
        if self.slowness or self._took_s < DEGRADED_AFTER_S or self._num_slow < LEAST_SLOW_STEPS:
            return None
        self.slowness = self._explain(_waited_s(statuses))
        return self.slowness

    def _explain(self, waited_now_s: list[float | None]) -> Verdict:
        evidence = f"For {self._took_s:.0f} s, steps took {self._took_s / self._predicted_s:.0f}x their predicted time."
        stage, ranks = None, self._pipeline.ranks[0]
        if len(self._pipeline.stages) > 1:
            if None in waited_now_s or (slow := self._slow_stage()) is None:
                return Verdict("degraded", None, evidence)
            stage, ranks = slow[0], self._pipeline.ranks[slow[0]]
            evidence = f"{evidence} {slow[1]}"
        if len(ranks) == 1:
            return Verdict("degraded", ranks[0], evidence, stage)
        pairs = [(waited_now_s[rank], self._waited_before_s[rank]) for rank in ranks]
        waits = [now - before for now, before in pairs if now is not None and before is not None]
        if len(waits) == len(ranks):
            least, second = sorted(waits)[:2]
            if second > max(2 * least, self._took_s / 3):
                rank = ranks[waits.index(least)]
                waiting = f"Rank {rank} waited {least:.0f} s in collectives, and each other at least {second:.0f} s."
                return Verdict("degraded", rank, f"{evidence} {waiting}", stage)
        return Verdict("degraded", None, evidence, stage)

    def _slow_stage(self) -> tuple[int, str] | None:
        """The one that has worked far longer than any other, for its part of a step at start-up."""
        worked_s = [now - before for now, before in zip(self._pipeline.worked_s, self._worked_before_s, strict=True)]
        loads = [each / share for each, share in zip(worked_s, self._pipeline.time_shares, strict=True)]
        *_, second, most = sorted(loads)
        if most <= SLOW_STAGE_RATIO * second:
            return None
        stage = loads.index(most)
        own_s = worked_s.pop(stage)
        return stage, f"Stage {stage} worked for {own_s:.0f} s, and no other for more than {max(worked_s):.0f} s."


def _waited_s(statuses: Sequence[RankStatus]) -> list[float | None]:
    return [status.progress.waited_ns / 1e9 if status.progress else None for status in statuses]
