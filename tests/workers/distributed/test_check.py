"""The start-up check, over threads that exchange tensors through a list."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.devices import CardLike
from xpuray_worker.device import Device
from xpuray_worker.distributed.check import check_collective, check_recording
from xpuray_worker.distributed.interface import Alone, CollectiveError


class Threads(Alone):
    name = "threads"

    def __init__(self, rank, slots, barrier, spoil):
        self.rank, self.world_size = rank, len(slots)
        self.slots, self.barrier, self.spoil = slots, barrier, spoil if rank == 1 else {}

    def exchange(self, tensor):
        self.slots[self.rank] = tensor
        self.barrier.wait()
        everyones = torch.stack(self.slots)
        self.barrier.wait()
        return everyones

    def all_reduce(self, tensor):
        return self.spoil.get("all_reduce", sum)(self.exchange(tensor))

    def all_gather(self, tensor):
        return self.spoil.get("all_gather", torch.clone)(self.exchange(tensor))


def errors_of(world_size, dtype=torch.bfloat16, **spoil):
    slots, barrier = [None] * world_size, threading.Barrier(world_size, timeout=60)
    with ThreadPoolExecutor(world_size) as pool:
        ranks = [Threads(rank, slots, barrier, spoil) for rank in range(world_size)]
        futures = [pool.submit(check_collective, each, Device(), (40, 64), dtype) for each in ranks]
        return [future.exception() for future in futures]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_sound_library_passes_in_every_type(dtype):
    assert errors_of(16, dtype) == [None] * 16


@pytest.mark.parametrize(
    ("spoil", "call"),
    [
        ({"all_reduce": lambda parts: sum(parts[:-1])}, "an all-reduce of 1 x 64"),
        ({"all_reduce": lambda parts: sum(parts).roll(1, 0)}, "an all-reduce of 40 x 64"),
        ({"all_gather": lambda parts: parts.flip(0)}, "a gather"),
        ({"all_reduce": lambda parts: sum(parts).float().to(parts.dtype)}, "an all-reduce of int32"),
    ],
)
def test_a_wrong_value_on_one_rank_stops_every_rank(spoil, call):
    for error in errors_of(3, **spoil):
        assert isinstance(error, CollectiveError) and str(error) == f"threads gave rank 1 wrong values in {call}"


class Frozen(CardLike):
    """A replay sums what the inputs held when it was recorded."""

    def capture(self, compute):
        recorded = compute().clone()
        return lambda: (compute(), recorded)[1]


def recording_outcomes(device_of_rank_1=CardLike, spoil=None):
    """`spoil` is given rank 1's device, and returns its all-reduce."""
    slots, barrier = [None] * 3, threading.Barrier(3, timeout=60)
    devices = [CardLike(), device_of_rank_1(), CardLike()]
    flaws = {"all_reduce": spoil(devices[1])} if spoil else {}
    with ThreadPoolExecutor(3) as pool:
        futures = [
            pool.submit(
                check_recording,
                Threads(rank, slots, barrier, flaws),
                device,
                (40, 64),
                torch.bfloat16,
                max_rows=8,
                num_sums=5,
            )
            for rank, device in enumerate(devices)
        ]
        return [future.exception() or future.result() for future in futures]


def test_sound_replays_pass():
    assert recording_outcomes() == [None] * 3


def test_every_rank_learns_of_a_replay_that_ignores_new_inputs():
    assert recording_outcomes(Frozen) == ["threads gave rank 1 wrong values in a replayed all-reduce of 8 x 64"] * 3


def test_every_rank_learns_of_a_replay_that_rounds_integers():
    def spoil(device):
        return lambda parts: sum(parts) if parts.shape[2] == 64 else sum(parts).float().to(parts.dtype)

    problem = "threads gave rank 1 wrong values in a replayed all-reduce of 256 x 771 int32"
    assert recording_outcomes(spoil=spoil) == [problem] * 3


def test_every_rank_stops_if_a_replay_spoils_a_later_eager_sum():
    def spoil(device):
        return lambda parts: sum(parts) * (torch.nan if device.replays and parts.shape[1] == 40 else 1)

    for error in recording_outcomes(spoil=spoil):
        assert isinstance(error, CollectiveError) and "after a graph was replayed" in str(error)
