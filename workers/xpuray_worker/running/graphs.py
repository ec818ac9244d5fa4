"""Parts of a step that are recorded once for each shape, and then replayed with one launch."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from torch import Tensor

from xpuray_worker.device import Device, Replay


class Graphs:
    """A part reads and writes tensors that outlive it. What it returns lasts until the next replay of any graph."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._replays: dict[Hashable, Replay] = {}
        self._is_recording = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside it, `run` records each key that is new."""
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def run(self, key: Hashable | None, compute: Callable[[], Tensor]) -> Tensor:
        """Without a key it runs eagerly. Record the largest first, so that the others fit in its memory."""
        if key is None:
            return compute()
        if self._is_recording and key not in self._replays:
            self._replays[key] = self._device.capture(compute)
        return self._replays[key]()
