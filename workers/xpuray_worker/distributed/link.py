"""Times a group's all-reduces and hand-offs, for the latency and bandwidth of what connects its ranks."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from xpuray_worker.device import Device
from xpuray_worker.distributed.check import Shape, record
from xpuray_worker.distributed.handoff import Ring
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.protocol.messages import Link

_MAX_BYTES = 16 << 20  # the bandwidth has levelled off by then
_MAX_HANDOFF_BYTES = 2 << 20  # a hand-off may cross a slow network, and a lap has one for each stage
_EAGER_SUMS, _RECORDED_SUMS = 8, 32  # in a row, so that the one wait for the device counts for little
_ROUNDS = 3


def measure_link(collective: Collective, group: Collective, device: Device, chunk: Shape, dtype: torch.dtype) -> Link:
    """Of eager all-reduces over `collective`. Every rank of `group` gets the figures of the slowest."""
    token, tokens = _token_and_chunk(device, chunk, dtype, _MAX_BYTES)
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


def measure_handoff(
    ring: Ring, group: Collective, num_stages: int, device: Device, chunk: Shape, dtype: torch.dtype
) -> Link:
    """Of one hand-off from device to device, as the mean of a lap round the ring."""
    opens_laps = group.rank < group.world_size // num_stages

    def lap(hidden: Tensor) -> None:
        if opens_laps:
            ring.send(0, hidden)
        ring.receive(0, hidden)
        if not opens_laps:
            ring.send(0, hidden)
        ring.flush()

    token, tokens = _token_and_chunk(device, chunk, dtype, _MAX_HANDOFF_BYTES)
    token_s, tokens_s = (slowest_s(partial(lap, each), group, device) / num_stages for each in (token, tokens))
    return Link(token_s, tokens.nbytes / tokens_s)


def slowest_s(run: Callable[[], object], group: Collective, device: Device) -> float:
    """The best of a few rounds, on the rank where that is longest. One more round comes first, to warm up."""
    times_ns = []
    for _ in range(1 + _ROUNDS):
        began_ns = time.perf_counter_ns()
        run()
        device.mark().synchronize()
        times_ns.append(time.perf_counter_ns() - began_ns)
    return max(gather_numbers(min(times_ns[1:]), device, group)) / 1e9


def _token_and_chunk(device: Device, chunk: Shape, dtype: torch.dtype, max_bytes: int) -> tuple[Tensor, Tensor]:
    token = torch.zeros(1, chunk[1], dtype=dtype, device=device.torch_device)
    return token, token.new_zeros(max(1, min(chunk[0], max_bytes // token.nbytes)), chunk[1])


def _sum_again(collective: Collective, zeros: Tensor, count: int) -> Tensor:
    for _ in range(count):
        zeros = collective.all_reduce(zeros)
    return zeros
