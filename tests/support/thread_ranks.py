"""Ranks as threads of this process, for code that needs a group and no supervisor."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from xpuray_worker.distributed.interface import Alone


class ThreadCollective(Alone):
    """A rank that calls alone fails at the barrier, where a real one would hang."""

    def __init__(self, rank, slots, barrier):
        super().__init__()
        self.rank, self.world_size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def all_reduce(self, tensor):
        return self.all_gather(tensor).sum(0, dtype=tensor.dtype)

    def all_gather(self, tensor):
        self.progress.enter_collective()
        self._slots[self.rank] = tensor
        self._barrier.wait()
        gathered = torch.stack(self._slots)
        self._barrier.wait()
        self.progress.leave_collective()
        return gathered


def on_threads(world_size, run):
    """What `run(collective)` gives on each rank."""
    slots, barrier = [None] * world_size, threading.Barrier(world_size, timeout=60)

    def guarded(rank):
        try:
            with torch.inference_mode():
                return run(ThreadCollective(rank, slots, barrier))
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(world_size) as pool:
        futures = [pool.submit(guarded, rank) for rank in range(world_size)]
    causes_first = sorted(futures, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
    for future in causes_first:
        future.result()
    return [future.result() for future in futures]
