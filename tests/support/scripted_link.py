"""One rank of two, over a stand-in for a link between cards: it takes time, and no CPU."""

import time
from unittest.mock import patch

import torch

from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.engine import overlap_choice, startup


class ScriptedLink(Alone):
    """The other rank is taken to hold the same values. One sum is on the link at a time."""

    name, world_size, graph_obstacle = "scripted", 2, "it is scripted"

    def __init__(self, bytes_per_s=float("inf")):
        super().__init__()
        self.bytes_per_s = bytes_per_s
        self._free_s = 0.0

    def all_reduce(self, tensor):
        self._wait_until(self._occupy(tensor))
        return tensor.mul_(2)

    def start_all_reduce(self, tensor):
        done_s = self._occupy(tensor)
        self._wait_until(0)

        def wait():
            self._wait_until(done_s)
            return tensor.mul_(2)

        return wait

    def all_gather(self, tensor):
        return torch.stack([tensor, tensor])

    def _occupy(self, tensor):
        self._free_s = max(self._free_s, time.perf_counter()) + tensor.nbytes / self.bytes_per_s
        return self._free_s

    def _wait_until(self, done_s):
        self.progress.enter_collective()
        time.sleep(max(0, done_s - time.perf_counter()))
        self.progress.leave_collective()


def start_over(link, config):
    """The runner and its `Ready`. Overlap is tried as on a card."""
    with patch.object(startup, "check_collective"), patch.object(overlap_choice, "_obstacle", return_value=None):
        return startup.start_runner(config, Device(), link, lambda _: None)
