"""The start-up check, over threads that exchange tensors through a list."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from xpuray_worker.collectives.check import check_collective
from xpuray_worker.collectives.interface import Alone, CollectiveError
from xpuray_worker.device import Device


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

    def broadcast(self, tensor):
        return self.exchange(tensor)[self.spoil.get("root", 0)]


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
        ({"root": 1}, "a broadcast"),
    ],
)
def test_a_wrong_value_on_one_rank_stops_every_rank(spoil, call):
    for error in errors_of(3, **spoil):
        assert isinstance(error, CollectiveError) and str(error) == f"threads gave rank 1 wrong values in {call}"
