"""What a step with drafts costs beside a plain one, learnt from the steps that are served.

Times move with the context and with the machine's load. So only neighbours are compared: two steps in a row with the
same sequences and different shapes. In a pipeline, the steps of other batches may lie between them.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

# Of a plain step, until there is a measurement. Both are low, so that every shape that might gain is tried.
_TOKEN_SHARE = 0.003
_PASS_SHARE = 0.02
_LEAST_GAIN = 0.2  # the weight of a new measurement
_HALF_LIFE_STEPS = 2000  # of what an unused shape was seen to cost, as one stall must not rule it out for good


class Shape(NamedTuple):
    width: int = 1
    passes: int = 0  # tokens that the trained drafter is asked for


PLAIN = Shape()


@dataclass(slots=True)
class _Measured:
    extra: float  # beyond a plain step's time, as a share of it
    count: int
    step: int  # in which it last ran


class DraftCosts:
    def __init__(self, most_batches: int) -> None:
        self._measured: dict[int, dict[Shape, _Measured]] = {}  # by the size of the batch
        self._recent: deque[tuple[object, Shape, float]] = deque(maxlen=most_batches)  # the newest first
        self._step = 0

    def is_measured(self, size: int, shape: Shape) -> bool:
        return shape == PLAIN or shape in self._measured.get(size, ())

    def ratio(self, size: int, shape: Shape) -> float:
        """Its time over that of a plain step."""
        if shape == PLAIN:
            return 1.0
        guessed = _guessed_extra(size, shape)
        if not (known := self._measured.get(size)):
            return 1 + guessed
        nearest = shape if shape in known else min(known, key=lambda each: abs(_guessed_extra(size, each) - guessed))
        measured, growth = known[nearest], guessed / _guessed_extra(size, nearest)
        faded: float = 0.5 ** ((self._step - measured.step) / _HALF_LIFE_STEPS)
        return 1 + measured.extra * faded * min(growth, math.sqrt(growth))

    def interrupt(self) -> None:
        """After a step of another kind, no earlier step is a neighbour."""
        self._recent.clear()

    def learn(self, size: int, shape: Shape, took_s: float, batch: object) -> None:
        """`batch` is equal for steps with the same sequences."""
        self._step += 1
        before, before_s = next((each[1:] for each in self._recent if each[0] == batch), (shape, took_s))
        self._recent.appendleft((batch, shape, (took_s + min(took_s, before_s)) / 2 if before == shape else took_s))
        known = self._measured.setdefault(size, {})
        if before != shape and took_s > 0 and before_s > 0:
            learnt, other, ratio = (before, shape, before_s / took_s)
            if shape != PLAIN:
                learnt, other, ratio = (shape, before, took_s / before_s)
            extra = max(0.0, ratio * self.ratio(size, other) - 1)
            measured = known.setdefault(learnt, _Measured(extra, 0, self._step))
            measured.count += 1
            measured.extra += (extra - measured.extra) * max(_LEAST_GAIN, 1 / measured.count)
        if shape in known:
            known[shape].step = self._step


def _guessed_extra(size: int, shape: Shape) -> float:
    return _TOKEN_SHARE * size * (shape.width - 1) + _PASS_SHARE * shape.passes
