"""Chooses each step's drafts: the shape that promises the most tokens a second, and each sequence's source."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from xpuray_worker.protocol.messages import Capacity, DraftCounts, Speculation
from xpuray_worker.scheduling.pipeline import Pipeline
from xpuray_worker.scheduling.plan import Guess, StepPlan, StepResult, bucket_for
from xpuray_worker.scheduling.sequence import Sequence
from xpuray_worker.scheduling.speculation.acceptance_rates import MatchRates, Rate
from xpuray_worker.scheduling.speculation.draft_costs import PLAIN, DraftCosts, Shape
from xpuray_worker.scheduling.speculation.round_trips import RoundTrips
from xpuray_worker.scheduling.speculation.text_match import TextMatch

_DRAFTER_PRIOR = 0.6
_LEAST_SPEEDUP = 1.04  # a smaller promise is within the error of the estimates
_LEAST_SPEEDUP_TO_TRY = 1.2  # of a shape that has not been timed, whose cost is guessed low
_PROBE_PERIOD = 48  # steps without the trained drafter, after which it is tried again
_FIRST_PROBE_PERIOD = 6  # until enough is known to report one that fails
_PLAIN_PERIOD = 256  # steps with drafts, after which a plain one is timed again
_FAILING_RATE, _FAILING_AFTER = 0.15, 32  # tokens tried


class Drafts(NamedTuple):
    shape: Shape
    guesses: dict[Sequence, tuple[int, list[int]]]  # the length of the match, and the tokens that follow it

    def guesses_in(self, sequences: list[Sequence]) -> list[Guess]:
        """For a plan with these sequences."""
        return [
            Guess(index, sequence.num_tokens, token_ids=guess[1], match_length=guess[0])
            for index, sequence in enumerate(sequences if self.guesses else ())
            if (guess := self.guesses.get(sequence))
        ]


NO_DRAFTS = Drafts(PLAIN, {})


@dataclass(slots=True)
class _History:
    match: TextMatch | None
    rate: Rate = field(default_factory=Rate)  # of the trained drafter


class _Promise(NamedTuple):
    """The tokens that a sequence can expect to gain from 0, 1, 2... drafts of each source."""

    match_length: int
    by_text: list[float]
    by_drafter: list[float]


class DraftPlanner:
    def __init__(self, capacity: Capacity, speculation: Speculation, pipeline: Pipeline | None) -> None:
        self._pipeline, self._round_trips = pipeline, RoundTrips()
        self._speculation = speculation
        self._buckets = capacity.graph_buckets
        self._most = speculation.widths[-1] - 1
        # A step saves one state. If its run filled two pages, a stop between them would leave neither resumable.
        widest = capacity.block_size if capacity.num_state_slots and speculation.is_adaptive else speculation.widths[-1]
        self._widths = [width for width in speculation.widths if width <= widest]
        self._histories: dict[Sequence, _History] = {}
        self._match_rates, self._drafter_rate, self._costs = MatchRates(), Rate(), DraftCosts(capacity.num_stages)
        self._last_planned: deque[set[Sequence]] = deque(maxlen=capacity.num_stages)  # since the last prompt chunk
        self._steps_without_drafter = self._steps_with_drafts = self._num_tried = 0
        self.counts = DraftCounts(accepted_by_position=(0,) * self._most)

    def choose(self, sequences: list[Sequence], has_room: Callable[[int], bool]) -> Drafts:
        """For a step that only decodes. `has_room` says whether each may write the cache at so many positions."""
        speculation, size = self._speculation, self._size(len(sequences))
        if not sequences or size > speculation.max_rows:
            return NO_DRAFTS
        promises = [self._promise(sequence) for sequence in sequences]
        shapes = [
            Shape(width, passes)
            for width in self._widths
            if size * width <= speculation.max_tokens
            for passes in sorted({0, speculation.passes_for(width)})
        ]
        for shape in self._candidates(shapes, sequences, promises):
            if has_room(self.reach(shape)):
                guesses = {
                    sequence: (promise.match_length, self._continuation(sequence, shape.width))
                    for sequence, promise in zip(sequences, promises, strict=True)
                    if promise.by_text[shape.width - 1] > promise.by_drafter[shape.passes]
                }
                return Drafts(shape, guesses)
        return NO_DRAFTS

    def reach(self, shape: Shape) -> int:
        """The positions that a decode writes in the cache."""
        return max(shape.width, self._speculation.drafter_reach if shape.passes else 0)

    def note_plan(self, plan: StepPlan, sequences: list[Sequence]) -> None:
        if is_decodes_alone := plan.num_decodes == len(sequences):
            self._last_planned.append(set(sequences))
        else:
            self._last_planned.clear()
        if self._pipeline:
            self._round_trips.note_plan(Shape(plan.width, plan.draft_passes) if is_decodes_alone else None)
        self._steps_without_drafter = 0 if plan.draft_passes else self._steps_without_drafter + 1
        self._steps_with_drafts = self._steps_with_drafts + 1 if plan.width > 1 else 0

    def learn(self, plan: StepPlan, sequences: list[Sequence], result: StepResult, took_s: float) -> None:
        """Before the result's tokens are added to the sequences."""
        own_s = self._round_trips.retire(took_s) if self._pipeline else took_s
        if plan.num_decodes < len(sequences) or len(sequences) > self._speculation.max_rows:
            self._costs.interrupt()
            return
        shape = Shape(plan.width, plan.draft_passes)
        if own_s is not None:
            self._costs.learn(self._size(len(sequences)), shape, own_s, set(sequences))
        guesses = {guess.index: guess for guess in plan.guesses}
        runs = [
            (count - 1, drafted)
            for index, (sequence, count) in enumerate(zip(sequences, result.counts, strict=False))
            if count and not sequence.ended and _may_draft(sequence)
            if (drafted := self._learn_rates(sequence, shape, guesses.get(index), count - 1))
        ]
        self._match_rates.pass_a_step(was_tried=bool(guesses))
        if runs:
            self._count(runs)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def _size(self, num_rows: int) -> int:
        """The rows that a step computes, with padding."""
        return bucket_for(num_rows, self._buckets) or num_rows

    def _candidates(self, shapes: list[Shape], sequences: list[Sequence], promises: list[_Promise]) -> list[Shape]:
        """In a pipeline, an adaptive shape is chosen for the sequences of all batches."""
        batch = set(sequences)
        if self._pipeline and self._speculation.is_adaptive:
            kept = self._round_trips.shape_to_keep(self._pipeline.num_batches)
            if kept == PLAIN or kept in shapes:
                return [each for each in shapes if each == kept]
            promises = promises + [self._promise(each) for each in self._pipeline.streams if each not in batch]
        return self._ranked(shapes, promises, self._size(len(batch)), is_steady=batch in self._last_planned)

    def _ranked(self, shapes: list[Shape], promises: list[_Promise], size: int, *, is_steady: bool) -> list[Shape]:
        """Those that are better than a plain step, the best first."""
        gains = {
            shape: sum(max(each.by_text[shape.width - 1], each.by_drafter[shape.passes]) for each in promises)
            for shape in shapes
        }
        shapes = [shape for shape in shapes if gains[shape]]
        if not self._speculation.is_adaptive:
            return sorted(shapes, key=gains.__getitem__, reverse=True)
        if self._steps_with_drafts >= _PLAIN_PERIOD:
            return []
        speedups = {
            shape: (1 + gains[shape] / len(promises)) / self._costs.ratio(size, shape)
            for shape in shapes
            if is_steady or self._costs.is_measured(size, shape)  # a new shape is timed against the step before it
        }
        better = (
            shape
            for shape, speedup in speedups.items()
            if speedup >= (_LEAST_SPEEDUP if self._costs.is_measured(size, shape) else _LEAST_SPEEDUP_TO_TRY)
        )
        period = _PROBE_PERIOD if self._num_tried >= _FAILING_AFTER else _FIRST_PROBE_PERIOD
        probes = [shape for shape in shapes if shape.passes and self._steps_without_drafter >= period]
        return sorted(better, key=speedups.__getitem__, reverse=True) or probes[:1]

    def _promise(self, sequence: Sequence) -> _Promise:
        history, most, lengths = self._history(sequence), self._most, self._speculation.match_lengths
        wanted = min(most, sequence.max_len - sequence.num_known_tokens - 1) if _may_draft(sequence) else 0
        length = history.match.update() if history.match else 0
        by_text = []
        if lengths and length >= lengths[0] and wanted:
            # The match must first outlast the steps in flight.
            skipped = sequence.num_known_tokens - sequence.num_tokens + sequence.slack // 2
            by_text = self._match_rates.chances(length, skipped + wanted)[skipped:]
        rate = history.rate.estimate(self._drafter_rate.estimate(_DRAFTER_PRIOR))
        by_drafter = [rate**place for place in range(1, wanted + 1)] if self._speculation.drafter else []
        sums = ([0.0, *accumulate(chances + [0.0] * (most - len(chances)))] for chances in (by_text, by_drafter))
        return _Promise(length, *sums)

    def _history(self, sequence: Sequence) -> _History:
        if sequence not in self._histories:
            lengths = self._speculation.match_lengths
            self._histories[sequence] = _History(TextMatch(sequence, lengths[1]) if lengths else None)
        return self._histories[sequence]

    def _continuation(self, sequence: Sequence, width: int) -> list[int]:
        match = self._histories[sequence].match
        assert match is not None
        in_flight = sequence.num_known_tokens - sequence.num_tokens + sequence.slack
        return match.continuation(min(in_flight + width - 1, longest_guess(self._speculation)))

    def _learn_rates(self, sequence: Sequence, shape: Shape, guess: Guess | None, accepted: int) -> int:
        """Returns the number of its drafts."""
        if guess is not None:
            since = sequence.tokens(guess.start, sequence.num_tokens)
            if (left := len(guess.token_ids) - len(since)) > 0 and since == guess.token_ids[: len(since)]:
                self._match_rates.learn(guess.match_length + len(since), accepted, min(left, shape.width - 1))
                return min(left, shape.width - 1)
        tried = min(accepted + 1, shape.passes)
        self._num_tried += tried
        for rate in (self._histories[sequence].rate, self._drafter_rate):
            rate.add(accepted, tried)
        return shape.passes

    def _count(self, runs: list[tuple[int, int]]) -> None:
        counts, rate = self.counts, self._drafter_rate
        by_position = list(counts.accepted_by_position)
        for accepted, _ in runs:
            for position in range(accepted):
                by_position[position] += 1
        self.counts = DraftCounts(
            counts.num_drafts + len(runs),
            counts.num_draft_tokens + sum(drafted for _, drafted in runs),
            tuple(by_position),
            self._num_tried >= _FAILING_AFTER and rate.accepted < _FAILING_RATE * rate.tried,
        )


def longest_guess(speculation: Speculation) -> int:
    """Enough for the drafts of a step, after those of the step in flight."""
    return 2 * speculation.widths[-1]


def _may_draft(sequence: Sequence) -> bool:
    return sequence.has_quick_masks or not sequence.is_guided
