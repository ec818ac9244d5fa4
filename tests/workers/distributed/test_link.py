"""On a clock that only a scripted link moves."""

import pytest
import torch

from tests.support.devices import CardLike
from xpuray_worker.distributed import link
from xpuray_worker.distributed.interface import Alone

HIDDEN = 5120


class Scripted(Alone):
    """A call costs 90 us, or 42 in a graph, or its bytes at 10 GB/s. The first is slow, and a peer is twice as slow."""

    def __init__(self, device):
        super().__init__()
        self.device, self.now_ns = device, 0

    def all_reduce(self, tensor):
        self.now_ns += max(42_000 if self.device.replays else 90_000, tensor.nbytes // 10) if self.now_ns else 10**9
        return tensor

    def all_gather(self, tensor):
        return torch.stack([tensor, 2 * tensor])


def test_the_link_is_that_of_the_slowest_rank_and_a_graph_changes_only_its_latency(monkeypatch):
    collective = Scripted(device := CardLike())
    monkeypatch.setattr(link.time, "perf_counter_ns", lambda: collective.now_ns)
    eager = link.measure_link(collective, collective, device, (8192, HIDDEN), torch.bfloat16)
    assert (eager.latency_s, eager.bytes_per_s) == pytest.approx((180e-6, 5e9))
    recorded = link.in_a_graph(eager, collective, collective, device, HIDDEN, torch.bfloat16)
    assert (recorded.latency_s, recorded.bytes_per_s) == pytest.approx((84e-6, 5e9))
