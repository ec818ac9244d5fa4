"""Runs a trial's process under a deadline, and starts another for the operations after one that brought it down."""

import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing, suppress

import msgspec
from msgspec.structs import replace

from xpuray_kernels.autotune.trial.records import Findings, Loaded, Outcome, Request, Shapes

DEADLINE_S = 180.0  # for loading, and for each operation with its compilation
_EXIT_DEADLINE_S = 5.0
_CRASHED, _HUNG = "it crashed", "it hung"


class _BrokeDownError(Exception):
    """The trial's process crashed or hung."""


def try_backend(
    backend: str, device: str, shapes: Shapes, on_progress: Callable[[], None], skipped: tuple[str, ...] = ()
) -> Findings:
    outcomes: dict[str, Outcome] = {}
    loaded = None
    left: list[str] = []
    while loaded is None or left:
        try:
            with closing(_answers(Request(backend, device, shapes, (*skipped, *outcomes)))) as answers:
                for answer in answers:
                    on_progress()
                    if isinstance(answer, Loaded):
                        loaded = answer
                    elif not answer.operation:
                        return Findings({}, problem=answer.problem)
                    else:
                        outcomes[answer.operation] = answer
                    assert loaded is not None
                    if not (left := [each for each in loaded.operations if each not in (*skipped, *outcomes)]):
                        break
        except _BrokeDownError as error:
            on_progress()
            if loaded is None:
                return Findings({}, problem=f"{error} as it loaded")
            # If graphs have failed before, the device may have none that work, and each hang costs a whole deadline.
            suspects = left if any(each.graph_problem for each in outcomes.values()) else left[:1]
            outcomes |= {operation: Outcome(operation, problem=str(error)) for operation in suspects}
            if shapes.graphs:  # the fault may lie with the graph
                others = tuple(each for each in loaded.operations if each not in suspects)
                eager = try_backend(backend, device, replace(shapes, graphs=False), on_progress, others)
                for operation, outcome in eager.outcomes.items():
                    outcomes[operation] = outcome if outcome.problem else replace(outcome, graph_problem=str(error))
            left = left[len(suspects) :]
    return Findings(outcomes, loaded.capturable)


def breakdowns(findings: Findings) -> frozenset[str]:
    """The operations at which a trial's process crashed or hung. An empty name stands for loading."""
    problems = [("", findings.problem)]
    problems += [(name, each.problem or each.graph_problem) for name, each in findings.outcomes.items()]
    return frozenset(name for name, problem in problems if problem and problem.startswith((_CRASHED, _HUNG)))


def _answers(request: Request) -> Generator[Loaded | Outcome, None, None]:
    """Ends only by an error, so the reader must stop when it has heard enough."""
    command = [sys.executable, "-m", "xpuray_kernels.autotune.trial", msgspec.json.encode(request).decode()]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, bufsize=0)
        assert process.stdout is not None
        try:
            while select.select([process.stdout], [], [], DEADLINE_S)[0]:
                if not (line := process.stdout.readline()).endswith(b"\n"):
                    log.seek(0)
                    raise _BrokeDownError(_describe_exit(process, log.read()))
                yield msgspec.json.decode(line, type=Loaded | Outcome)
            raise _BrokeDownError(f"{_HUNG} for {DEADLINE_S:.0f} s")
        finally:
            process.stdout.close()
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_DEADLINE_S)


def _describe_exit(process: subprocess.Popen[bytes], log: bytes) -> str:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_DEADLINE_S)
    status = process.returncode or 0
    how = signal.strsignal(-status) if status < 0 else f"status {status}"
    last_line = log.decode(errors="replace").strip().splitlines()[-1:]
    return f"{_CRASHED} ({': '.join([str(how), *last_line])[:300]})"
