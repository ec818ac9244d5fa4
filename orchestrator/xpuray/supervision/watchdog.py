"""Tells a hung group from a slow one, by the time between signs of progress: finished steps, and marks inside them.

In a pipeline each stage that has work is also timed by itself, as the others go on with the steps in flight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xpuray.supervision.blame import Hold
from xpuray.supervision.observations import RankStatus
from xpuray.supervision.pipeline import Pipeline
from xpuray.supervision.predictor import Predictor
from xpuray_worker.protocol.messages import Work
from xpuray_worker.protocol.progress import BEAT_S, TIME_SCALE

FLOOR_S = 8.0 * TIME_SCALE
CEILING_S = 24.0 * TIME_SCALE
PROMPT_MULTIPLE = 32.0
DECODE_MULTIPLE = 6.0  # decodes are many and alike, so their prediction is much better
# Where a healthy gap is itself many seconds long, the ceiling gives way to these multiples of it.
PREDICTED_MULTIPLE, SEEN_MULTIPLE = 5.0, 3.0
COMPILATION_S = 120.0  # for a kernel variant that the warm-up did not meet
LONGEST_TICK_S = 1.0  # time in which the watchdog itself did not run is held against nobody
RESTING_S = 3 * BEAT_S

BIRTH = "starting the process"
COLLECTIVES = "collectives"
GRAPH_PHASES = ("recording", "graphs")  # of the collectives alone, and of the model
OVERLAP = "overlap"
READY = "ready"
# For each phase of start-up, the longest that a group may go without reporting progress.
PHASE_DEADLINES_S = {
    BIRTH: 300.0,
    "device": 120.0,
    "rendezvous": 120.0,
    "download": 6 * 3600.0,
    COLLECTIVES: 30.0,
    "recording": 60.0,
    "kernels": 300.0,
    "weights": 600.0,
    "cache": 120.0,
    "graphs": 600.0,
    OVERLAP: 300.0,  # kernels may compile for a chunk's size
    "warm-up": 600.0,
    "self-check": 600.0,
}
OTHER_PHASE_DEADLINE_S = 8.0


class Alarm(NamedTuple):
    symptom: str
    hold: Hold | None = None


@dataclass
class _Wait:
    """For the next sign of progress."""

    quiet_s: float = 0.0  # since the last, for as long as one has been due
    predicted_s: float = 0.0
    multiple: float = DECODE_MULTIPLE


class Watchdog:
    """Watches one group from its birth. Tell it what the group says, and call `check` several times a second."""

    def __init__(self, pipeline: Pipeline) -> None:
        num_ranks = sum(map(len, pipeline.ranks))
        self.phases = [BIRTH] * num_ranks
        self.predictor: Predictor | None = None
        self._pipeline = pipeline
        self._wait = _Wait()  # of the whole group
        self._stage_waits: dict[int, _Wait] = {}
        self._slowdown = 1.0
        self._longest_gap_s = 0.0  # of late
        self._counts = [pipeline.counts(stage) for stage in pipeline.stages]
        self._compilations = [0] * num_ranks
        self._beats = [0] * num_ranks
        self._beatless_s = [0.0] * num_ranks
        self._idle_s = 0.0
        self._stopped_s = [0.0] * num_ranks
        self._yet_to_check = set(range(num_ranks))  # their collectives
        self._checking_s = 0.0

    def phase_reported(self, rank: int, phase: str) -> None:
        self.phases[rank] = phase
        if phase == COLLECTIVES:
            self._yet_to_check.discard(rank)
        self._wait = _Wait()

    def step_finished(self, over_prediction: float) -> None:
        """A group that has become slow is given more time, since it is better left slow than restarted."""
        self._slowdown = max(1.0, over_prediction / 2, self._slowdown * 0.9)
        self._longest_gap_s *= 0.9
        self._progressed(self._pipeline.stages[-1])

    def adapter_fetched(self) -> None:
        """No step may finish until a large adapter is whole, and each part of it is a sign of life."""
        self._wait = _Wait()
        self._stage_waits.clear()

    def is_resting(self, rank: int) -> bool:
        return self._beats[rank] > 0 and self._beatless_s[rank] < RESTING_S

    def check(self, elapsed_s: float, statuses: Sequence[RankStatus], *, work_is_due: bool) -> Alarm | None:
        """Why the group counts as hung, if it does. `elapsed_s` is the time since the last check."""
        tick_s = min(elapsed_s, LONGEST_TICK_S)
        self._pipeline.read(statuses, tick_s)
        for rank, status in enumerate(statuses):
            self._stopped_s[rank] = self._stopped_s[rank] + tick_s if status.state == "stopped" else 0.0
            self._beatless_s[rank] += tick_s
            if status.progress and status.progress.beats != self._beats[rank]:
                self._beats[rank], self._beatless_s[rank] = status.progress.beats, 0.0
        if max(self._stopped_s) > FLOOR_S:
            return Alarm(f"A rank has been stopped for {max(self._stopped_s):.0f} s.")
        if self.predictor is None or any(phase != READY for phase in self.phases):
            return self._check_start_up(tick_s)

        self._note_progress(statuses)
        leader = statuses[0].progress
        if work_is_due or (leader and leader.planned > leader.completed):
            # Or requests that come and go within the floor would hide a rank 0 that is stuck between steps.
            self._idle_s = self._idle_s + tick_s if leader and leader.planned == leader.completed else 0.0
            return self._check_steps(tick_s, leader.in_flight if leader else Work())
        self._wait = _Wait()
        self._stage_waits.clear()
        return self._check_idle(tick_s, statuses)

    def _note_progress(self, statuses: Sequence[RankStatus]) -> None:
        for stage, ranks in enumerate(self._pipeline.ranks):
            if (counts := self._pipeline.counts(stage)) != self._counts[stage]:
                self._counts[stage], self._idle_s = counts, 0.0
                self._progressed(stage)
            for rank in ranks:
                if (page := statuses[rank].progress) and page.compilations != self._compilations[rank]:
                    self._compilations[rank], self._wait = page.compilations, _Wait()
                    self._stage_waits.pop(stage, None)

    def _progressed(self, stage: int) -> None:
        """While another stage holds a step, the whole group may have been quiet because that one hangs."""
        own = self._stage_waits.pop(stage, _Wait() if self._stage_waits else self._wait)
        if not self._is_compiling(None):
            self._longest_gap_s = max(self._longest_gap_s, own.quiet_s)
        self._wait = _Wait()

    def _is_compiling(self, stage: int | None) -> bool:
        ranks = range(len(self.phases)) if stage is None else self._pipeline.ranks[stage]
        return any(self._compilations[rank] % 2 for rank in ranks)

    def _check_start_up(self, tick_s: float) -> Alarm | None:
        """Ranks wait for each other, so the most generous deadline among their phases holds for all."""
        self._wait.quiet_s += tick_s
        if not self._yet_to_check and COLLECTIVES in self.phases:  # even if some rank has come out of them
            self._checking_s += tick_s
            if self._checking_s > PHASE_DEADLINES_S[COLLECTIVES]:
                return Alarm(f"The first collectives did not return within {self._checking_s:.0f} s.")
            return None
        phase = max(self.phases, key=lambda phase: PHASE_DEADLINES_S.get(phase, OTHER_PHASE_DEADLINE_S))
        if self._wait.quiet_s > PHASE_DEADLINES_S.get(phase, OTHER_PHASE_DEADLINE_S):
            return Alarm(f"Start-up made no progress for {self._wait.quiet_s:.0f} s, in the phase {phase!r}.")
        return None

    def _check_steps(self, tick_s: float, in_flight: Work) -> Alarm | None:
        assert self.predictor is not None
        two_steps = 2 / max(2, in_flight.steps)  # a pipeline has more in flight, and a gap is no longer for that
        pipeline = self._pipeline
        weights = [max(1.0, own / even) for own, even in zip(pipeline.time_shares, pipeline.layer_shares, strict=True)]
        self._stage_waits = {stage: self._stage_waits.get(stage) or _Wait() for stage in pipeline.holders()}
        waits: list[tuple[int | None, _Wait]] = [*self._stage_waits.items(), (None, self._wait)]
        for stage, wait in waits:
            wait.quiet_s += tick_s
            gap_s = self.predictor.predict_gap_s(in_flight, max(weights) if stage is None else weights[stage])
            wait.predicted_s = max(wait.predicted_s, two_steps * gap_s)
            if in_flight.prefill_tokens:
                wait.multiple = PROMPT_MULTIPLE
        for stage, wait in waits:
            if wait.quiet_s > max(self._deadline_s(wait), COMPILATION_S * self._is_compiling(stage)):
                times = f"for {wait.quiet_s:.1f} s, where {wait.predicted_s:.3f} s was predicted."
                subject = "No step made" if stage is None else "A stage with work made no"
                return Alarm(f"{subject} progress {times}", self._oldest_hold(wait.quiet_s if stage is not None else 0))
        return None

    def _deadline_s(self, wait: _Wait) -> float:
        return max(
            min(FLOOR_S + wait.multiple * self._slowdown * wait.predicted_s, CEILING_S),
            PREDICTED_MULTIPLE * wait.predicted_s,
            SEEN_MULTIPLE * self._longest_gap_s,
        )

    def _oldest_hold(self, quiet_s: float) -> Hold | None:
        """Among the stages that have been quiet for about so long. The others are only going on with their steps."""
        holds = [
            Hold(step, stage)
            for stage, step in self._pipeline.holders().items()
            if self._stage_waits.get(stage, _Wait()).quiet_s >= quiet_s / 2
        ]
        return min(holds, default=None)

    def _check_idle(self, tick_s: float, statuses: Sequence[RankStatus]) -> Alarm | None:
        """A rank that cannot be read is left to the canary, as the fault may be its node monitor's."""
        self._idle_s += tick_s
        readable = [self._beatless_s[rank] for rank, status in enumerate(statuses) if status.progress]
        if (silent_s := min(self._idle_s, max(readable, default=0.0))) > FLOOR_S:
            return Alarm(f"With no work due, a rank has not been back at its loop for {silent_s:.0f} s.")
        return None
