"""The time of a step of decodes in a pipeline, from its planning to its retirement.

Steps keep their order, so each is as slow as those ahead of it. Only one that follows steps of its own shape shows what
that shape costs. So all batches take the same shape, for long enough that each of them is timed with it.
"""

from collections import deque

from xpuray_worker.scheduling.speculation.draft_costs import Shape


class RoundTrips:
    def __init__(self) -> None:
        self._clock_s = 0.0  # at the last retirement, after which a batch is planned at once
        self._in_flight: deque[tuple[Shape | None, float | None]] = deque()  # each with its start, if it is timed
        self._shape: Shape | None = None
        self._num_repeats = 0

    def shape_to_keep(self, num_batches: int) -> Shape | None:
        return self._shape if self._num_repeats < 2 * num_batches - 1 else None

    def note_plan(self, shape: Shape | None) -> None:
        """A step with prompt tokens has no shape."""
        is_timed = shape is not None and all(ahead == shape for ahead, _ in self._in_flight)
        self._in_flight.append((shape, self._clock_s if is_timed else None))
        self._num_repeats = self._num_repeats + 1 if shape == self._shape else 1
        self._shape = shape

    def retire(self, took_s: float) -> float | None:
        """Takes the time since the last retirement. None if the step's time says nothing of its shape."""
        self._clock_s += took_s
        _, began_s = self._in_flight.popleft()
        return None if began_s is None else self._clock_s - began_s
