"""The progress bar of `LLM`, on stderr. Where that is a file, it gets only the last state."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from xpuray.offline.drivers import Choice, OnFinish
from xpuray.requests.pooling_results import PooledInput


@contextmanager
def show_progress(groups: Sequence[Sequence[Choice]]) -> Iterator[OnFinish]:
    """Yields what to call with each choice that finishes. A prompt counts once all its choices have."""
    place_of = {choice: place for place, group in enumerate(groups) for choice in group}
    num_open = [len(group) for group in groups]
    num_tokens, started_s = 0, time.perf_counter()
    bar = Progress(
        TextColumn("Processed prompts"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=len(groups))

    def count(choice: Choice) -> None:
        nonlocal num_tokens
        kind, ids = ("input", choice.prompt) if isinstance(choice, PooledInput) else ("output", choice.token_ids)
        num_tokens += len(ids)
        num_open[place_of[choice]] -= 1
        speed = f"{num_tokens / (time.perf_counter() - started_s):,.0f} {kind} tokens/s"
        bar.update(task, advance=int(num_open[place_of[choice]] == 0), description=speed)

    with bar:
        yield count
