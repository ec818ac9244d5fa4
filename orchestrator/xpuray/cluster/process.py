"""Makes sure that a process is gone, since its card is not free before then."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

_STARTTIME = 19  # field 22 of proc_pid_stat(5), counting from the one after the name


@dataclass(frozen=True)
class ProcessId:
    """With the time of its birth, so that a later process with the same pid is left alone."""

    pid: int
    birth_ticks: int  # since boot: psutil's `create_time` moves whenever the clock is set

    @classmethod
    def of(cls, process: psutil.Process) -> "ProcessId":
        try:
            after_name = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            raise psutil.NoSuchProcess(process.pid) from None
        return cls(process.pid, int(after_name[_STARTTIME]))


def end_process(identity: ProcessId, patience_s: float, deadline_s: float) -> bool:
    """Kills it unless it ends by itself first. False if it is still there, as one stuck in its driver can be."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(identity.pid)
        if ProcessId.of(process) != identity:
            return True
        if process.status() == psutil.STATUS_STOPPED or not _ends_within(process, patience_s):
            process.kill()
            return _ends_within(process, deadline_s)
    return True


def _ends_within(process: psutil.Process, wait_s: float) -> bool:
    deadline = time.monotonic() + wait_s
    # A process shows as a zombie once its first thread has ended, while the others may still hold its files.
    while process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True
