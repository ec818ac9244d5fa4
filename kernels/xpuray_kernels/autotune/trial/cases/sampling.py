"""The cases of sampling, from whole rows and from shards."""

from collections.abc import Iterator

import torch
from torch import Tensor

from xpuray_kernels.autotune.trial.cases.inputs import Case, Cases, one_result
from xpuray_kernels.ops.candidates import MAX_CANDIDATES, Place
from xpuray_kernels.ops.interface import SamplingInputs


def sample(cases: Cases) -> Iterator[Case]:
    def column(*values: float, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=cases.device)

    logits, counting = 4 * cases.random(4, cases.shapes.vocab_size), torch.arange(4, device=cases.device)
    filters = column(1, 0.9, 0.9, 1), column(0, 0, 20, 0, dtype=torch.int32), column(0, 0, 0, 0.1)
    inputs = SamplingInputs(column(0.7, 0.7, 1, 1), *filters, counting, counting + 9)
    yield Case("one", one_result(cases.kernels.sample.sample, logits[:1], None))
    yield Case("batch", one_result(cases.kernels.sample.sample, logits, inputs))
    if cases.shapes.is_sharded:
        yield Case("greedy shard", one_result(_pick_from_shard, cases, logits, None, 2))
        for size in (2, MAX_CANDIDATES):
            yield Case(f"{size} candidates", one_result(_pick_from_shard, cases, logits, inputs, size))


def _pick_from_shard(cases: Cases, logits: Tensor, inputs: SamplingInputs | None, size: int) -> Tensor:
    kernels = cases.kernels.sample
    tables = (kernels.find_candidates(logits, inputs, Place(rank * logits.shape[1], rank, 2), size) for rank in (0, 1))
    return kernels.pick_candidate(torch.add(*tables), inputs)
