"""A page of memory on which a rank says how far it has come, for another process to read.

A rank that is stuck in a collective still answers Ray, and a native call that holds the GIL silences every thread.
What is already written to this page can be read whatever becomes of the rank.
"""

import faulthandler
import mmap
import os
import signal
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from xpuray_worker.protocol.messages import Work

STACK_SIGNAL = signal.SIGUSR2
# For tests only. It multiplies the waits with which a serving group is watched and replaced, but none of start-up.
TIME_SCALE = float(os.environ.get("XPURAY_TIME_SCALE", "1"))
BEAT_S = 1.0 * TIME_SCALE  # an idle rank beats at least this often


class Progress(NamedTuple):
    planned: int = 0  # the last step whose plan this rank has
    launched: int = 0
    completed: int = 0  # moves only on a device event
    collectives_entered: int = 0
    collectives_left: int = 0
    waited_ns: int = 0  # within collectives
    beats: int = 0  # rises while the rank waits for work, or for a step's hidden states
    mask_waits: int = 0  # rises while rank 0 has nothing to do but wait for masks, copies or images, with deadlines
    marks: int = 0  # rises with each layer of a prompt that the device has finished
    compilations: int = 0  # rises with each kernel that starts to compile, and is odd while one may be compiling
    handed_on: int = 0  # in a pipeline: the last step whose hidden states this rank has computed for the next stage
    awaited: int = 0  # the step whose hidden states it has nothing to do but wait for; 0 if there is none
    held_up: int = 0  # 1 inside a call on a socket, where it may be waiting for another rank
    in_flight: Work = Work()  # of the steps planned and not completed; on rank 0 only


_PLANNED, _LAUNCHED, _COMPLETED, _ENTERED, _LEFT, _WAITED, _BEATS, _MASK_WAITS, *_LATER = range(len(Progress._fields))
_MARKS, _COMPILATIONS, _HANDED_ON, _AWAITED, _HELD_UP, _IN_FLIGHT = _LATER
_LAYOUT = struct.Struct(f"{_IN_FLIGHT + len(Work._fields)}q")


def page_path(folder: str, rank: int) -> Path:
    return Path(folder, f"progress-{rank}")


def stack_path(folder: str, rank: int) -> Path:
    return Path(folder, f"stack-{rank}")


def decode_progress(page: bytes) -> Progress:
    counts = _LAYOUT.unpack(page)
    return Progress._make([*counts[:_IN_FLIGHT], Work(*counts[_IN_FLIGHT:])])


def read_progress(folder: str, rank: int) -> Progress | None:
    """None until the rank has made its page."""
    try:
        return decode_progress(page_path(folder, rank).read_bytes())
    except (FileNotFoundError, struct.error):
        return None


class ProgressPage:
    """The writer's side. Without a folder, nobody else can see it."""

    def __init__(self, folder: str | None = None, rank: int = 0) -> None:
        if folder is None:
            self.memory = mmap.mmap(-1, _LAYOUT.size)
        else:
            with page_path(folder, rank).open("w+b") as file:
                file.truncate(_LAYOUT.size)
                self.memory = mmap.mmap(file.fileno(), _LAYOUT.size)
        self._cells = memoryview(self.memory).cast("q")
        self._entered_ns = 0

    @property
    def collectives_entered(self) -> int:
        return self._cells[_ENTERED]

    def planned(self, step: int) -> None:
        self._cells[_PLANNED] = step

    def launched(self, step: int) -> None:
        self._cells[_LAUNCHED] = step
        self.stopped_compiling()

    def mark(self) -> None:
        self._cells[_MARKS] += 1

    def started_compiling(self) -> None:
        self._cells[_COMPILATIONS] += 1 + self._cells[_COMPILATIONS] % 2

    def stopped_compiling(self) -> None:
        self._cells[_COMPILATIONS] += self._cells[_COMPILATIONS] % 2

    def completed(self, step: int) -> None:
        self._cells[_COMPLETED] = step

    def handed_on(self, step: int) -> None:
        self._cells[_HANDED_ON] = step

    def awaits(self, step: int) -> None:
        self._cells[_AWAITED] = step

    @contextmanager
    def held_up(self) -> Iterator[None]:
        self._cells[_HELD_UP] = 1
        try:
            yield
        finally:
            self._cells[_HELD_UP] = 0

    def add_work(self, work: Sequence[int], sign: int = 1) -> None:
        for cell, amount in enumerate(work, _IN_FLIGHT):
            self._cells[cell] += sign * amount

    def beat(self) -> None:
        self._cells[_BEATS] += 1

    def waited_for_masks(self) -> None:
        self._cells[_MASK_WAITS] += 1

    def enter_collective(self) -> None:
        self._cells[_ENTERED] += 1
        self._entered_ns = time.monotonic_ns()

    def leave_collective(self) -> None:
        self._cells[_LEFT] += 1
        self._cells[_WAITED] += time.monotonic_ns() - self._entered_ns


def offer_stacks(folder: str, rank: int) -> None:
    """Has the Python stacks written out on a native crash, and on `STACK_SIGNAL` even while the GIL is held."""
    file = os.open(stack_path(folder, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(file)
    faulthandler.register(STACK_SIGNAL, file)
