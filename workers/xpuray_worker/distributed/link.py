"""Times a group's all-reduces, for the latency and bandwidth of what connects its ranks."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from xpuray_worker.device import Device
from xpuray_worker.distributed.check import Shape, record
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.protocol.messages import Link

_MAX_BYTES = 16 << 20  # the bandwidth has levelled off by then
_EAGER_SUMS, _RECORDED_SUMS = 8, 32  # in a row, so that the one wait for the device counts for little
_ROUNDS = 3


def measure_link(collective: Collective, group: Collective, device: Device, chunk: Shape, dtype: torch.dtype) -> Link:
    """Of eager all-reduces over `collective`. Every rank of `group` gets the figures of the slowest."""
    token = torch.zeros(1, chunk[1], dtype=dtype, device=device.torch_device)
    tokens = token.new_zeros(max(1, min(chunk[0], _MAX_BYTES // token.nbytes)), chunk[1])
    latency_s = slowest_s(lambda: _sum_again(collective, token, _EAGER_SUMS), group, device) / _EAGER_SUMS
    return Link(latency_s, tokens.nbytes / slowest_s(lambda: collective.all_reduce(tokens), group, device))


def in_a_graph(
    eager: Link, collective: Collective, group: Collective, device: Device, hidden_size: int, dtype: torch.dtype
) -> Link:
    """With the latency that a replayed step pays. Call it only once `check_recording` has passed on every rank."""

    def compute() -> Tensor:
        token = torch.zeros(1, hidden_size, dtype=dtype, device=device.torch_device)
        return _sum_again(collective, token, _RECORDED_SUMS)

    return Link(slowest_s(record(device, compute), group, device) / _RECORDED_SUMS, eager.bytes_per_s)


def slowest_s(run: Callable[[], object], group: Collective, device: Device) -> float:
    """The best of a few rounds, on the rank where that is longest. One more round comes first, to warm up."""
    times_ns = []
    for _ in range(1 + _ROUNDS):
        began_ns = time.perf_counter_ns()
        run()
        device.mark().synchronize()
        times_ns.append(time.perf_counter_ns() - began_ns)
    return max(gather_numbers(min(times_ns[1:]), device, group)) / 1e9


def _sum_again(collective: Collective, zeros: Tensor, count: int) -> Tensor:
    for _ in range(count):
        zeros = collective.all_reduce(zeros)
    return zeros
