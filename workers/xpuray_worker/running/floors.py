"""Applies any filters to logits that are shared among ranks, in a fixed number of small exchanges.

A filter keeps the tokens at or above some logit, its floor. Each exchange finds some bits of a floor: the ranks sum
how much they have above each trial floor. That is tokens for top_k, and then mass for top_p. The sums are integers, so
every rank sees the same ones.

Few rows take eight exchanges of 1 KiB a row, and many take sixteen of 64 bytes. Both find the same floors.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from xpuray_kernels.ops.interface import SamplingInputs
from xpuray_worker.distributed.interface import Collective

MANY_ROWS = 128  # above it, the bytes cost a link through the host more than eight more calls do
_HIGHEST = 2**31 - 1
_MIN_TEMPERATURE = 1e-20


def apply_filters(logits: Tensor, inputs: SamplingInputs, collective: Collective) -> Tensor:
    """A copy with -inf for each token that its row's filters reject."""
    logits = logits.float().nan_to_num(math.inf, math.inf, -math.inf)
    ordered = logits.sort(descending=True).values
    keys = _keys(ordered)
    temperature = inputs.temperature.clamp(min=_MIN_TEMPERATURE)[:, None]

    by_count, top_k = _Search(keys), torch.where(inputs.top_k > 0, inputs.top_k, _HIGHEST)[:, None]
    trials = by_count.trials()
    counts, peaks = _sum_and_gather(next(trials), ordered[:, 0], collective)
    by_count.narrow(counts, top_k)
    peak, least = peaks.amax(1, keepdim=True), inputs.min_p.log()[:, None]
    scaled = (ordered - peak).div_(temperature)
    masses = pad(scaled.masked_fill_(scaled < least, -math.inf).exp_().cumsum(1), (1, 0))  # of the best 0, 1, ...
    del ordered, scaled
    for own in trials:
        if by_count.bits_left == 8:
            counts, bounds = _sum_and_gather(own, masses.gather(1, own[:, -1:])[:, 0], collective)
        else:
            counts = collective.all_reduce(own.int())
        by_count.narrow(counts, top_k)

    scale = 2.0**30 / bounds.sum(1, keepdim=True)  # the bounds are little more than what top_k keeps
    by_mass, top_p, wanted = _Search(keys), inputs.top_p[:, None], None
    num_kept = torch.searchsorted(keys, by_count.floor.int(), right=True)
    for own in by_mass.trials():
        sums = collective.all_reduce(masses.gather(1, own.minimum(num_kept)).mul_(scale).round_().int()).float()
        wanted = (top_p * sums[:, -1:]).clamp_(min=1) if wanted is None else wanted
        by_mass.narrow(sums, wanted)

    floor = torch.where(top_p < 1, by_mass.floor.minimum(by_count.floor), by_count.floor).int()
    is_rejected = (_keys(logits) > floor) | ((logits - peak).div_(temperature) < least)
    return logits.masked_fill_(is_rejected & (logits < peak), -math.inf)


class _Search:
    """For the least key up to which the ranks together have a wanted amount."""

    def __init__(self, keys: Tensor) -> None:
        self._keys = keys
        self._bits = 4 if len(keys) > MANY_ROWS else 8  # that one exchange finds
        self.bits_left = 32
        self.floor = keys.new_full((len(keys), 1), -(2**31), dtype=torch.int64)  # the bits found so far

    def trials(self) -> Iterator[Tensor]:
        """[rows, trials]: how many tokens of this rank each trial floor keeps. Call `narrow` after each."""
        bins = torch.arange(1, 2**self._bits + 1, device=self._keys.device)
        while self.bits_left:
            ends = torch.add(self.floor, bins, alpha=1 << (self.bits_left - self._bits)).sub_(1)
            yield torch.searchsorted(self._keys, ends.int(), right=True)

    def narrow(self, sums: Tensor, wanted: Tensor) -> None:
        self.bits_left -= self._bits
        self.floor.add_((sums[:, :-1] < wanted).sum(1, keepdim=True), alpha=1 << self.bits_left)


def _keys(logits: Tensor) -> Tensor:
    """Integers that rise as the logits fall, with one key for both zeros."""
    bits = logits.view(torch.int32)
    return torch.where(bits < 0, bits & _HIGHEST, -bits)


def _sum_and_gather(counts: Tensor, value: Tensor, collective: Collective) -> tuple[Tensor, Tensor]:
    """In one exchange: the sums of the counts, and every rank's float for each row."""
    bins, words = counts.shape[1], pad(counts.int(), (0, collective.world_size))
    words[:, bins + collective.rank] = value.view(torch.int32)
    words = collective.all_reduce(words)
    return words[:, :bins], words[:, bins:].view(torch.float32)
