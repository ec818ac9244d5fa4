"""Ends every process of a private cluster, even when the one that started it is killed.

The kernel takes Ray's daemons down with their parent, but their agents then linger for a minute, and a frozen
rank for ever. So they all inherit a mark, and a small process waits on a pipe to kill whatever bears it.
"""

import contextlib
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator

import psutil

from xpuray.cluster.process import ProcessId, end_process

MARK_VARIABLE = "XPURAY_PRIVATE_CLUSTER"
EXIT_DEADLINE_S = 10.0
MAX_ROUNDS = 3  # a process may start another just before it is killed


@contextlib.contextmanager
def sweeper() -> Iterator[dict[str, str]]:
    """Yields the variables to start the cluster with. No process that has them outlives the block."""
    mark = secrets.token_hex(16)
    command = [sys.executable, "-P", "-m", __name__, mark]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield {MARK_VARIABLE: mark, "SPT_NOENV": "1"}  # or the agents write their titles over their environment
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(b"\n", MAX_ROUNDS * EXIT_DEADLINE_S)


def _sweep(mark: str) -> None:
    for _ in range(MAX_ROUNDS):
        killed = []
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get(MARK_VARIABLE) == mark:
                with contextlib.suppress(psutil.NoSuchProcess):
                    killed.append(ProcessId.of(process))
                    process.kill()
        if not killed:
            return
        for identity in killed:
            end_process(identity, 0, EXIT_DEADLINE_S)


if __name__ == "__main__":
    os.read(sys.stdin.fileno(), 1)
    _sweep(sys.argv[1])
