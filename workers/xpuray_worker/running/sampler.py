"""Picks tokens and scores them, from logits of which each rank has its own shard of the vocabulary."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from xpuray_kernels.ops.candidates import MAX_CANDIDATES, Place
from xpuray_kernels.ops.interface import Kernels, SamplingInputs
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.models.sharding import Shard
from xpuray_worker.protocol.messages import Logprobs
from xpuray_worker.running.floors import apply_filters
from xpuray_worker.running.recorded_sums import RecordedSums


class Scores:
    """The logprob of one chosen token in each row of logits, and that row's `widths[i]` likeliest tokens."""

    def __init__(self, chosen: Tensor, top_ids: Tensor, top_values: Tensor, widths: list[int], device: Device) -> None:
        self._widths = widths
        self._columns = [device.download(column) for column in (chosen, top_ids, top_values)]

    def read(self) -> list[Logprobs]:
        """Call it once the step's event has passed."""
        rows = zip(self._widths, *(column.tolist() for column in self._columns), strict=True)
        return [Logprobs(chosen, ids[:width], values[:width]) for width, chosen, ids, values in rows]


class Sampler:
    """Every rank makes the same calls and gets the same tokens. Logits are [rows, len(span)], and stay on their rank.

    Ranks exchange only sums of int32, which are exact. A graph can record the picks, and `sums` those of scores.
    """

    def __init__(self, kernels: Kernels, collective: Collective, device: Device, vocab_size: int, shard: Shard) -> None:
        self._kernels = kernels
        self._collective = collective
        self._device = device
        self._vocab_size = vocab_size
        self.span = shard.aligned(vocab_size)
        self.is_sharded = collective.world_size > 1
        self.sums = RecordedSums(collective, device)

    def pick(self, logits: Tensor, inputs: SamplingInputs | None, needs_floors: bool = True) -> Tensor:
        """As the kernels' `sample`. It takes one exchange, after those for floors if some random row needs them."""
        if not self.is_sharded or inputs is None or not needs_floors:
            return self._pick(logits, inputs, MAX_CANDIDATES)
        zeros = torch.zeros_like(inputs.min_p)
        unfiltered = replace(inputs, top_k=zeros.int(), top_p=zeros + 1, min_p=zeros)
        return self._pick(apply_filters(logits, inputs, self._collective), unfiltered, 2)

    def pick_draft(self, logits: Tensor, inputs: SamplingInputs | None) -> Tensor:
        """In one exchange. Where candidates are not enough, it equals `pick` often but not always."""
        return self._pick(logits, inputs, MAX_CANDIDATES)

    def score(self, logits: Tensor, chosen: Tensor, widths: list[int], *, is_replayed: bool = False) -> Scores:
        width, chosen = min(max(widths), self._vocab_size), chosen.long().clamp(min=0)[:, None]
        if self.is_sharded:
            return Scores(*self._score_shards(logits.float(), chosen, width, is_replayed), widths, self._device)
        logprobs = logits.float().log_softmax(-1)
        top = logprobs.topk(width)
        return Scores(logprobs.gather(1, chosen)[:, 0], top.indices, top.values, widths, self._device)

    def _pick(self, logits: Tensor, inputs: SamplingInputs | None, num_candidates: int) -> Tensor:
        kernels, collective = self._kernels.sample, self._collective
        if not self.is_sharded:
            return kernels.sample(logits, inputs)
        place = Place(self.span.start, collective.rank, collective.world_size)
        table = collective.all_reduce(kernels.find_candidates(logits, inputs, place, num_candidates))
        # Start-up tries replays that may give wrong sums, and an id beyond the vocabulary would crash the next step.
        return kernels.pick_candidate(table, inputs).clamp_(-1, self._vocab_size - 1)

    def _score_shards(
        self, logits: Tensor, chosen: Tensor, width: int, is_replayed: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        span, collective = self.span, self._collective
        columns = (chosen - span.start).clamp_(0, len(span) - 1)
        own = torch.where(columns + span.start == chosen, logits.gather(1, columns), -math.inf)
        top = (pad(logits, (0, width - len(span)), value=-math.inf) if width > len(span) else logits).topk(width)
        floats = torch.cat((logits.logsumexp(1, keepdim=True), own, top.values), dim=1)
        table = floats.new_zeros((len(logits), collective.world_size, 2 + 2 * width), dtype=torch.int32)
        table[:, collective.rank] = torch.cat((floats.view(torch.int32), top.indices.int() + span.start), dim=1)
        table = self.sums.replay(table) if is_replayed else collective.all_reduce(table)
        floats, ids = table[..., : 2 + width].view(torch.float32), table[..., 2 + width :].flatten(1)
        logprobs = floats[..., 1:] - floats[..., :1].logsumexp(1, keepdim=True)
        top = logprobs[..., 1:].flatten(1).topk(width)
        return logprobs[..., 0].amax(1), ids.gather(1, top.indices), top.values
