"""Which sequences are in the steps that rank 0 has planned and not finished, and how far prompts have come. Pure."""

from collections import deque
from collections.abc import Iterable

from xpuray.metrics.snapshot import Prefill
from xpuray.supervision.journal import Entry
from xpuray.supervision.pipeline import Pipeline
from xpuray_worker.protocol.messages import Planned


class PlannedSteps:
    """Each `Planned` holds from its own step until the next one's."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._planned: deque[Planned] = deque()
        self._finished = 0

    @property
    def ids(self) -> set[int]:
        return {each for planned in self._planned for each in planned.ids}

    def add(self, planned: Planned) -> None:
        self._planned.append(planned)
        self._forget_finished()

    def finish(self, step: int) -> Planned:
        """What that step held."""
        planned, self._finished = self._planned[0], step
        self._forget_finished()
        return planned

    def prefills(self, entries: Iterable[Entry], share_of_a_mark: float) -> list[Prefill]:
        """The tokens of each unfinished step count by the share of the layers that they have passed."""
        positions: dict[int, int] = {}
        for planned in (each for each in self._planned if each.step > self._finished):
            share = self._pipeline.share_done(planned.step, share_of_a_mark)
            if not share and planned.step > self._finished + 1:
                break
            for start, (sequence_id, end) in zip(planned.chunk_starts, planned.chunk_ends, strict=True):
                positions[sequence_id] = positions.get(sequence_id, start) + int(share * (end - start))
        prefills = []
        for entry in entries:
            if entry.sequence_id in positions:
                prefills.append(Prefill(positions[entry.sequence_id], len(entry.prompt) + len(entry.output)))
            elif entry.num_prefilled and not entry.output:
                prefills.append(Prefill(entry.num_prefilled, len(entry.prompt)))
        return prefills

    def _forget_finished(self) -> None:
        while len(self._planned) > 1 and self._planned[1].step <= self._finished + 1:
            self._planned.popleft()
