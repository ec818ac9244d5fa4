"""Picks tokens and scores them, from logits of which each rank has its own shard of the vocabulary."""

import torch
from torch import Tensor

from xpuray_kernels.ops.interface import Kernels, SamplingInputs
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.models.sharding import Shard
from xpuray_worker.protocol.messages import Logprobs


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
    """Every rank makes the same calls and gets the same results. Logits are [rows, len(span)]."""

    def __init__(self, kernels: Kernels, collective: Collective, device: Device, vocab_size: int) -> None:
        self._kernels = kernels
        self._collective = collective
        self._device = device
        own = Shard(collective.rank, collective.world_size)
        self.span = own.aligned(vocab_size)
        self._widths = [len(each.aligned(vocab_size)) for each in own.group]

    def pick(self, logits: Tensor, inputs: SamplingInputs | None) -> Tensor:
        """As the kernels' `sample`. A graph can record it."""
        return self._collective.broadcast(self._kernels.sample.sample(self._whole(logits), inputs))

    def score(self, logits: Tensor, chosen: Tensor, widths: list[int]) -> Scores:
        logprobs = self._whole(logits).float().log_softmax(-1)
        top = logprobs.topk(min(max(widths), logprobs.shape[1]))
        own = logprobs.gather(1, chosen.long().clamp(min=0)[:, None])[:, 0]
        return Scores(own, top.indices, top.values, widths, self._device)

    def _whole(self, logits: Tensor) -> Tensor:
        if self._collective.world_size == 1:
            return logits
        padded = torch.nn.functional.pad(logits, (0, max(self._widths) - logits.shape[1])).contiguous()
        parts = zip(self._collective.all_gather(padded).unbind(), self._widths, strict=True)
        return torch.cat([part[:, :width] for part, width in parts], dim=1)
