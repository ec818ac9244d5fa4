"""Proves at start-up that a group's collectives return, and return the right values."""

import torch
from torch import Tensor

from xpuray_worker.collectives.interface import Collective, CollectiveError
from xpuray_worker.device import Device

_PERIOD = 1021  # a prime, so a chunk that lands in the wrong place shows


def check_collective(collective: Collective, device: Device, largest: tuple[int, int], dtype: torch.dtype) -> None:
    """`largest` is the [tokens, hidden] of the biggest step, as libraries change algorithm with size.

    Every rank raises `CollectiveError` if any saw a wrong value. A hang is for the front to judge.
    """
    if collective.world_size == 1:
        return
    # Whole numbers so small that 16 bits hold every partial sum exactly.
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randint(-2, 3, (collective.world_size, _PERIOD), generator=generator)
    own, smallest = patterns[collective.rank], (1, largest[1])

    def fill(pattern: Tensor, shape: tuple[int, int], kind: torch.dtype = dtype) -> Tensor:
        count = shape[0] * shape[1]
        return pattern.to(device.torch_device, kind).repeat(count // _PERIOD + 1)[:count].view(shape)

    results = {
        f"an all-reduce of {shape[0]:,} x {shape[1]:,}": torch.equal(
            collective.all_reduce(fill(own, shape)), fill(patterns.sum(0), shape)
        )
        for shape in (smallest, largest)
    }
    results["a gather"] = torch.equal(
        collective.all_gather(fill(own, smallest)), torch.stack([fill(each, smallest) for each in patterns])
    )
    results["a broadcast"] = torch.equal(
        collective.broadcast(fill(own, smallest, torch.int64)), fill(patterns[0], smallest, torch.int64)
    )

    # A rank that went on alone would wait for the others in its next collective.
    reports = collective.all_gather(device.upload([int(passed) for passed in results.values()])).tolist()
    for place, (call, passed) in enumerate(results.items()):
        wrong = [rank for rank, report in enumerate(reports) if report[place] != 1]
        if wrong or not passed:
            rank = wrong[0] if passed else collective.rank
            raise CollectiveError(f"{collective.name} gave rank {rank} wrong values in {call}")
