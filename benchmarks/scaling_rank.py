"""One rank's real shard or stage, run alone: a stand-in collective counts what the other ranks would be sent."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.ops.interface import Kernels
from xpuray_kernels.ops.quantized import Matrix
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.layers.model import Model
from xpuray_worker.layers.parts import Parts
from xpuray_worker.loading.weights import DummyWeights
from xpuray_worker.models import Architecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.split import Split
from xpuray_worker.models.tensors import Slice
from xpuray_worker.protocol.messages import Capacity, Sampling
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.cache_size import RankMemory, Sizer, cache_layouts
from xpuray_worker.scheduling.plan import Admission, StepPlan, decode_plan, made_up_pages, prefill_plan
from xpuray_worker.scheduling.sizing import choose_limits

HALVES_PATTERN = "SSWSWSWW"  # in a layer whose halves overlap: where a sum is started, and where one is waited for
_ROOM_BYTES = 1 << 40  # the size of the cache is given, so no card need be measured


class StandIn(Alone):
    """A sum is this rank's own term. A graph can record it, as it does nothing."""

    def __init__(self, world_size: int) -> None:
        super().__init__()
        self.world_size = world_size
        self.traffic = Counter[str]()
        self.on_event: Callable[[str], None] = lambda _: None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor
        return self._count("layer" if tensor.is_floating_point() else "sampling", tensor)

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        def wait() -> Tensor:
            self.on_event("W")
            self.progress.enter_collective()
            self.progress.leave_collective()
            return tensor

        self._count("started", tensor)
        self.on_event("S")
        return wait

    def all_gather(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError("a step gathers nothing")

    def _count(self, kind: str, tensor: Tensor) -> Tensor:
        self.progress.enter_collective()
        self.traffic.update({f"{kind}_calls": 1, f"{kind}_bytes": tensor.nbytes})
        self.progress.leave_collective()
        return tensor


class _Repeated(DummyWeights):
    """Matrices that are alike get copies of the same random values, which spares most of the time of quantizing."""

    @cached_property
    def _made(self) -> dict[object, list[Matrix]]:
        return {}

    def load_matrix(self, *slices: Slice) -> list[Matrix]:
        if (key := tuple((part.module.split(".")[-1], part.shape, *part.spans) for part in slices)) not in self._made:
            self._made[key] = super().load_matrix(*slices)
        return deepcopy(self._made[key])


class Rank(NamedTuple):
    runner: Runner
    model: Model
    capacity: Capacity
    collective: StandIn
    device: Device


def build_rank(
    config: EngineConfig,
    architecture: Architecture,
    split: Split,
    rank: int,
    collective: StandIn,
    device: Device,
    **changes: Any,
) -> Rank:
    """With random weights, and with no trial, check or graph. `changes` are to its capacity."""
    is_cpu, part = device.kind == "cpu", split[rank]
    dtype, names = (torch.float32, ["reference"]) if is_cpu else (torch.bfloat16, ["triton", "reference"])
    kernels = Kernels.all_from(*(load_backend(name, device.torch_device) for name in names))
    limits = choose_limits(config, architecture)
    layouts = cache_layouts(config, [architecture], limits, dtype.itemsize, split, 0)
    memories = [RankMemory(own, layout, _ROOM_BYTES, None) for own, layout in zip(split, layouts, strict=True)]
    capacity = replace(Sizer(config, architecture, dtype.itemsize, memories).size(limits), **changes)
    scheme = read_scheme(architecture.quantization_config, config.quantization)
    weights = _Repeated(device.torch_device, dtype, scheme, architecture.norm_offset)
    parts = Parts(architecture, part.shard, weights, kernels, collective, dtype, None, scheme)
    model = Model(parts, limits.max_model_len, lambda *_: None, part.layers)
    if split[0].stage:
        model.open_inlet(limits.max_num_batched_tokens, ()).normal_()
    runner = Runner(model, kernels, collective, device, capacity, layouts[rank])
    return Rank(runner, model, capacity, collective, device)


class Timer:
    """Of one greedy request. Each figure is the median of some runs, after one that warms up."""

    def __init__(self, rank: Rank, num_tokens: int, runs: int) -> None:
        self._rank = rank
        self._num_tokens = num_tokens
        self._runs = runs
        # Ids of the first shard, as the others' embeddings would be zeros, on which matmuls are faster.
        vocabulary = rank.model.parts.shard.aligned(rank.capacity.vocab_size)
        tokens = np.random.default_rng(0).integers(len(vocabulary), size=num_tokens + 1).tolist()
        self._admissions = [Admission(0, tokens, [], Sampling(max_tokens=1), 1)]
        self._pages = made_up_pages(rank.capacity, [0], len(tokens))

    def prefill(self, chunk: int) -> dict[str, Any]:
        plans = list(self._chunks(chunk))
        runs = [[self._time_ms(plan, 1) for plan in plans] for _ in range(1 + self._runs)]
        return {"chunks_ms": np.median(runs[1:], axis=0).round(2).tolist(), "prefill": self._traffic(plans)}

    def decode(self) -> dict[str, Any]:
        """After `prefill`. A pipeline's step is alone, as it waits for the one before. Others follow back to back."""
        eager, device = decode_plan([0], [self._num_tokens], []), self._rank.device
        plan = replace(eager, bucket=1) if device.has_graphs else eager
        with self._rank.runner.decoder.graphs.recording():
            self._launch(plan)

        def median_ms(plan: StepPlan, repeats: int, runs: int) -> float:
            return round(statistics.median([self._time_ms(plan, repeats) for _ in range(1 + runs)][1:]), 3)

        return {
            "decode_ms": median_ms(plan, 10 * self._runs, self._runs),
            "decode_alone_ms": median_ms(plan, 1, 10 * self._runs),
            "decode_eager_ms": median_ms(eager, self._runs, self._runs),
            "decode": self._traffic([eager]),
        }

    def halves(self, chunk: int) -> dict[str, Any]:
        """A prefill that overlaps. `gaps_ms` is the mean compute before each event of HALVES_PATTERN."""
        self._rank.model.overlap_from = 2
        figures, gaps = self.prefill(chunk), []
        for plan in self._chunks(chunk):
            pattern, times_ms = self._trace(plan)
            if not pattern or pattern != HALVES_PATTERN * (len(pattern) // len(HALVES_PATTERN)):
                raise ValueError(f"the halves' sums came in the order {pattern[:24]!r}, and not {HALVES_PATTERN}")
            gaps.append(np.diff(times_ms).reshape(-1, len(HALVES_PATTERN)))
        self._rank.model.overlap_from = None
        return {"halves": figures | {"gaps_ms": np.concatenate(gaps).mean(0).round(4).tolist()}}

    def _chunks(self, chunk: int) -> Iterator[StepPlan]:
        for start in range(0, self._num_tokens, chunk):
            plan = prefill_plan(0, start, min(chunk, self._num_tokens - start))
            plan = replace(plan, sampled=[]) if start + chunk < self._num_tokens else plan
            yield plan if start else replace(plan, admissions=self._admissions, new_pages=self._pages)

    def _launch(self, plan: StepPlan) -> None:
        runner = self._rank.runner
        (runner.launch if self._rank.model.is_last else runner.compute)(plan)

    def _time_ms(self, plan: StepPlan, repeats: int) -> float:
        self._rank.device.mark().synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            self._launch(plan)
        self._rank.device.mark().synchronize()
        return 1e3 * (time.perf_counter() - began) / repeats

    def _traffic(self, plans: list[StepPlan]) -> dict[str, int]:
        (traffic := self._rank.collective.traffic).clear()
        for plan in plans:
            self._launch(plan)
        return dict(traffic) if self._rank.collective.world_size > 1 else {}

    def _trace(self, plan: StepPlan) -> tuple[str, list[float]]:
        """The events of a step, and when the device came to its start and to each."""
        device, kinds, stamps = self._rank.device, list[str](), list[Any]()

        def note(kind: str) -> None:
            kinds.append(kind)
            if device.kind == "cpu":
                stamps.append(1e3 * time.perf_counter())
            else:
                stamps.append(torch.get_device_module(device.torch_device).Event(enable_timing=True))
                stamps[-1].record()

        self._rank.collective.on_event = note
        note("")
        self._launch(plan)
        self._rank.collective.on_event = lambda _: None
        device.mark().synchronize()
        return "".join(kinds), stamps if device.kind == "cpu" else [stamps[0].elapsed_time(each) for each in stamps]
