"""Makes sure that a process is gone, since its card is not free before then."""

import contextlib
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class ProcessId:
    """With the time of its birth, so that a later process with the same pid is left alone."""

    pid: int
    created: float

    @classmethod
    def own(cls) -> "ProcessId":
        process = psutil.Process()
        return cls(process.pid, process.create_time())


def kill_and_wait(identity: ProcessId, deadline_s: float) -> bool:
    """False if the process is still there, as one stuck in its driver can be."""
    deadline = time.monotonic() + deadline_s
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(identity.pid)
        if process.create_time() != identity.created:
            return True
        process.kill()
        while process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True
