"""The loop of an encoder: plan a step, launch it, and only then read the one before."""

import gc
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.protocol.messages import (
    CANARY_ID,
    AdapterPart,
    Canary,
    Fetch,
    FetchImage,
    ImageData,
    Load,
    Output,
    Planned,
    Ready,
    StepReport,
    Submit,
    Timing,
    Work,
)
from xpuray_worker.protocol.progress import ProgressPage
from xpuray_worker.running.encoder import Encoded, EncoderRunner
from xpuray_worker.scheduling.encoder.scheduler import EncoderScheduler, EncoderStep


class EncoderEngine:
    """It is driven as an `Engine` is."""

    is_copying = False

    def __init__(
        self,
        config: EngineConfig,
        runner: EncoderRunner,
        ready: Ready,
        device: Device,
        progress: ProgressPage,
        announce: Callable[[Planned], None] = lambda _: None,
    ) -> None:
        self.ready = ready
        self.capacity = ready.capacity
        self._runner = runner
        self._device = device
        self._progress = progress
        self._announce = announce
        self._depth = 1 + config.async_scheduling
        self._scheduler = EncoderScheduler(self.capacity)
        self._in_flight: deque[tuple[EncoderStep, Encoded, Work, float]] = deque()  # each with the time of its launch
        self._finished_s = 0.0  # of the last step that was retired

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    @property
    def is_computing(self) -> bool:
        return bool(self._in_flight)

    @property
    def load(self) -> Load:
        return self._scheduler.load

    def submit(self, request: Submit) -> None:
        self._scheduler.submit(request)

    def ask_canary(self, request: Canary) -> None:
        self._scheduler.ask_canary()

    def canary_passed(self) -> None:
        """An encoder saves nothing that would wait for this."""

    def abort(self, sequence_id: int) -> None:
        self._scheduler.abort(sequence_id)

    def next_fetch(self) -> Fetch | FetchImage | None:
        return None

    def receive(self, answer: AdapterPart | ImageData) -> None:
        """An encoder fetches nothing."""

    def step(self) -> StepReport | None:
        """Launches at most one step and retires at most one. None when it has no news."""
        refusals, in_flight = self._scheduler.take_refusals(), self._in_flight
        if (step := self._scheduler.plan()) is not None:
            self._launch(step)
        if in_flight and (step is None or len(in_flight) >= self._depth or in_flight[0][1].done.query()):
            return self._retire(refusals)
        return StepReport(refusals, self.load) if refusals else None

    def reset(self) -> None:
        """Forgets every input, as after a step that was interrupted half-way."""
        self._in_flight.clear()
        self._scheduler = EncoderScheduler(self.capacity)

    def close(self) -> None:
        """Gives the device's memory back. The engine cannot be used afterwards."""
        if hasattr(self, "_runner"):
            self._in_flight.clear()
            del self._runner
            gc.collect()
            self._device.release_memory()

    def _launch(self, step: EncoderStep) -> None:
        self._announce(Planned(step.number, _ids(step)))
        work, launched_s = step.work, time.monotonic()
        self._progress.add_work(work)
        self._progress.planned(step.number)
        self._in_flight.append((step, self._runner.launch(step.inputs), work, launched_s))
        self._progress.launched(step.number)

    def _retire(self, refusals: list[Output]) -> StepReport:
        """Waits for the oldest step in flight."""
        step, encoded, work, launched_s = self._in_flight.popleft()
        table = encoded.wait()
        self._progress.completed(step.number)
        self._progress.add_work(work, -1)
        began_s, self._finished_s = max(launched_s, self._finished_s), time.monotonic()
        results: list[bytes | None] = [row.tobytes() for row in table]
        for index in np.flatnonzero(~np.isfinite(table).all(axis=1)):
            results[index] = None
        outputs = refusals + self._scheduler.retire(step, results)
        timing = Timing(step.number, work, self._finished_s - began_s, 1 + len(self._in_flight), began_s - launched_s)
        return StepReport(outputs, self.load, timing, _ids(step))


def _ids(step: EncoderStep) -> list[int]:
    return [each.id for each in step.inputs if each.id != CANARY_ID]
