"""Sums of int32 tables of any shape, from a few graphs that hold nothing else.

The table of a step's logprobs varies with the rows that ask and with how many tokens they ask for. These graphs serve
every bucket and width, and steps without logprobs never meet them.
"""

from functools import cached_property, partial

import torch
from torch import Tensor

from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.running.graphs import Graphs
from xpuray_worker.scheduling.plan import bucket_for

SIZES = (1 << 10, 1 << 13, 1 << 15)  # in words; a larger table goes in pieces


class RecordedSums:
    """Every rank makes the same calls."""

    def __init__(self, collective: Collective, device: Device) -> None:
        self._collective = collective
        self._device = device
        self._graphs = Graphs(device)
        self._is_recorded = False

    @cached_property
    def _words(self) -> Tensor:
        return torch.zeros(SIZES[-1], dtype=torch.int32, device=self._device.torch_device)

    def capture(self) -> None:
        """Only the first call does anything, and none on one rank."""
        if self._collective.world_size > 1 and not self._is_recorded:
            with self._graphs.recording():
                for size in reversed(SIZES):
                    self.replay(self._words.new_zeros(size))
            self._is_recorded = True

    def replay(self, table: Tensor) -> Tensor:
        """Overwrites `table`, which is contiguous, with its sum over the ranks."""
        for piece in table.view(-1).split(SIZES[-1]):
            words = self._words[: bucket_for(len(piece), SIZES)]
            words[: len(piece)], words[len(piece) :] = piece, 0
            piece.copy_(self._graphs.run(len(words), partial(self._collective.all_reduce, words))[: len(piece)])
        return table

    def problem(self, group: Collective) -> str | None:
        """With the replays on any rank of `group`, which has every stage of a pipeline."""
        matches = [self._is_right(size, seed) for size in SIZES for seed in (1, 2) if self._is_recorded]
        if all(verdicts := gather_numbers(all(matches), self._device, group)):
            return None
        return f"a replayed all-reduce for logprobs gave rank {verdicts.index(0)} wrong values"

    def _is_right(self, size: int, seed: int) -> bool:
        """As in use, each word has any 32 bits on one rank, and zeros on the others."""
        bits = torch.randint(-(2**31), 2**31, (size,), generator=torch.Generator().manual_seed(seed)).int()
        own = bits * ((torch.arange(size) + seed) % self._collective.world_size == self._collective.rank)
        return torch.equal(self.replay(own.to(self._device.torch_device)).cpu(), bits)
