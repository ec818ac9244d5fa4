"""Shows how start-up goes: a bar on a terminal, and a line for each phase anywhere else."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from xpuray.config.logs import stamped
from xpuray.escaping import harmless
from xpuray_worker.protocol.messages import Loading

_TITLES = {
    "ranks": "Starting the ranks",
    "device": "Opening the devices",
    "rendezvous": "Connecting the ranks",
    "download": "Fetching the model",
    "collectives": "Checking the collectives",
    "recording": "Checking the collectives in a graph",
    "kernels": "Trying the kernels",
    "weights": "Loading weights",
    "cache": "Sizing the cache",
    "graphs": "Capturing graphs",
    "overlap": "Timing the overlap of collectives",
    "warm-up": "Warming up",
    "self-check": "Checking the answers",
}


class LoadingDisplay:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._rows: dict[str, tuple[str, TaskID]] = {}  # the phase of each model, and its bar
        self._printed: set[str] = set()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, loading: Loading, model: str = "") -> None:
        """`model` is for a server of several, which each have a bar."""
        title = (f"{harmless(model)}: " if model else "") + _TITLES.get(loading.phase, loading.phase)
        if not self._console.is_terminal and title not in self._printed:
            self._printed.add(title)
            self._console.out(stamped(title), highlight=False)
        if model not in self._rows or self._rows[model][0] != loading.phase:
            self.finish(model)
            self._rows[model] = loading.phase, self._bar.add_task(title, total=None)
        self._bar.update(self._rows[model][1], completed=loading.done, total=loading.total or None)

    def finish(self, model: str) -> None:
        if row := self._rows.pop(model, None):
            self._bar.remove_task(row[1])
