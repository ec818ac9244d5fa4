"""Proves at start-up that a group's collectives return, and return the right values."""

from collections.abc import Callable

import torch
from torch import Tensor

from xpuray_kernels.ops.candidates import MAX_CANDIDATES, candidate_words
from xpuray_worker.device import Device, Replay
from xpuray_worker.distributed.interface import Collective, CollectiveError

Shape = tuple[int, int]  # [tokens, hidden]

_PERIOD = 1021  # a prime, so a chunk that lands in the wrong place shows
_REPLAYS = 3
_ROWS_WITH_DRAFTS = 256  # a step with drafts samples more rows than it has sequences


class _Patterns:
    """Whole numbers so small that 16 bits hold every partial sum exactly. Every rank knows those of all."""

    def __init__(self, collective: Collective, device: Device, dtype: torch.dtype, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        patterns = torch.randint(-2, 3, (collective.world_size, _PERIOD), generator=generator)
        self._patterns = patterns.to(device.torch_device, dtype)
        self._rank = collective.rank

    def of_all(self, shape: Shape) -> Tensor:
        return torch.stack([self._fill(pattern, shape) for pattern in self._patterns])

    def own(self, shape: Shape) -> Tensor:
        return self._fill(self._patterns[self._rank], shape)

    def total(self, shape: Shape) -> Tensor:
        return self._fill(self._patterns.sum(0, dtype=self._patterns.dtype), shape)

    def _fill(self, pattern: Tensor, shape: Shape) -> Tensor:
        count = shape[0] * shape[1]
        return pattern.repeat(count // _PERIOD + 1)[:count].view(shape)


class _Words(_Patterns):
    """Like the sampler's tables: any 32 bits from one rank and zeros from the others, or counts from all."""

    def __init__(self, collective: Collective, device: Device, seed: int) -> None:
        generator, ranks = torch.Generator().manual_seed(seed), collective.world_size
        bits = torch.randint(-(2**31), 2**31, (ranks, _PERIOD), generator=generator)
        owners = torch.arange(_PERIOD) % (ranks + 1)
        patterns = torch.where(
            owners == ranks, bits.abs() // (2 * ranks), bits * (owners == torch.arange(ranks)[:, None])
        )
        self._patterns = patterns.to(device.torch_device, torch.int32)
        self._rank = collective.rank


def check_collective(collective: Collective, device: Device, largest: Shape, dtype: torch.dtype) -> None:
    """`largest` is that of the biggest step, as libraries change algorithm with size.

    Every rank raises `CollectiveError` if any saw a wrong value. A hang is for the supervisor to judge.
    """
    if collective.world_size == 1:
        return
    patterns, smallest = _Patterns(collective, device, dtype, 0), (1, largest[1])
    results = {
        f"an all-reduce of {shape[0]:,} x {shape[1]:,}": torch.equal(
            collective.all_reduce(patterns.own(shape)), patterns.total(shape)
        )
        for shape in (smallest, largest)
    }
    everyones = patterns.of_all(smallest)
    results["a gather"] = torch.equal(collective.all_gather(patterns.own(smallest)), everyones)
    words = _Words(collective, device, 0)
    results["an all-reduce of int32"] = torch.equal(collective.all_reduce(words.own(smallest)), words.total(smallest))
    if problem := _first_problem(results, collective, device):
        raise CollectiveError(problem)


def check_recording(
    collective: Collective, device: Device, largest: Shape, dtype: torch.dtype, *, max_rows: int, num_sums: int
) -> str | None:
    """Records as many all-reduces as a decode step has. Returns, on every rank, why their replays cannot be trusted.

    Those of the sampler are among them. It raises if recording does, or if eager calls are wrong afterwards. The group
    is then of no further use.
    """
    results: dict[str, bool] = {}
    for rows in sorted({1, max_rows}, reverse=True):
        results |= _replay_sums(collective, device, (rows, largest[1]), dtype, num_sums)
    for shape in _sampled_shapes(collective.world_size, max(max_rows, _ROWS_WITH_DRAFTS)):
        call = f"a replayed all-reduce of {shape[0]:,} x {shape[1]:,} int32"
        results[call] = _are_words_replayed(collective, device, shape)
    try:
        check_collective(collective, device, largest, dtype)
    except CollectiveError as error:
        raise CollectiveError(f"after a graph was replayed, {error}") from error
    return _first_problem(results, collective, device)


def check_larger_recording(
    collective: Collective, device: Device, shape: Shape, dtype: torch.dtype, *, num_sums: int
) -> str | None:
    """After `check_recording` has passed, for one more size. A library may change its algorithm with the size."""
    return _first_problem(_replay_sums(collective, device, shape, dtype, num_sums), collective, device)


def _replay_sums(
    collective: Collective, device: Device, shape: Shape, dtype: torch.dtype, num_sums: int
) -> dict[str, bool]:
    inputs = _Patterns(collective, device, dtype, 0).own(shape)
    replay = _record_sums(collective, device, inputs, num_sums)
    matches = []
    for seed in range(1, 1 + _REPLAYS):
        patterns = _Patterns(collective, device, dtype, seed)
        inputs.copy_(patterns.own(shape))
        total = patterns.total(shape).float()
        expected = total * (num_sums - num_sums // 2) - total.flip(1) * (num_sums // 2)
        matches.append(torch.equal(replay(), expected))
    return {f"a replayed all-reduce of {shape[0]:,} x {shape[1]:,}": all(matches)}


# oneCCL may keep handles to a graph's memory, and torch cannot record into a pool whose last graph is gone.
_recorded: list[Replay] = []


def record(device: Device, compute: Callable[[], Tensor]) -> Replay:
    """A graph with collectives in it, which is kept for good."""
    _recorded.append(replay := device.capture(compute))
    return replay


def _record_sums(collective: Collective, device: Device, inputs: Tensor, num_sums: int) -> Replay:
    def compute() -> Tensor:
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for index in range(num_sums):  # neighbours differ, so a sum that gives the last one's result shows
            total += collective.all_reduce(-inputs.flip(1) if index % 2 else inputs.clone())
        return total

    return record(device, compute)


def _sampled_shapes(world_size: int, max_rows: int) -> list[Shape]:
    """The sampler's largest exchange, that of one random row, and that of one greedy row."""
    width = world_size * candidate_words(MAX_CANDIDATES)
    return [(max_rows, width), (1, width), (1, 2 * world_size)]


def _are_words_replayed(collective: Collective, device: Device, shape: Shape) -> bool:
    inputs = _Words(collective, device, 0).own(shape)
    replay = record(device, lambda: collective.all_reduce(inputs.clone()))
    matches = []
    for seed in range(1, 1 + _REPLAYS):
        words = _Words(collective, device, seed)
        inputs.copy_(words.own(shape))
        matches.append(torch.equal(replay(), words.total(shape)))
    return all(matches)


def _first_problem(results: dict[str, bool], collective: Collective, device: Device) -> str | None:
    """Of any rank, since one that went on alone would wait for the others in its next collective."""
    reports = collective.all_gather(device.upload([int(passed) for passed in results.values()])).tolist()
    for place, (call, passed) in enumerate(results.items()):
        wrong = [rank for rank, report in enumerate(reports) if report[place] != 1]
        if wrong or not passed:
            return f"{collective.name} gave rank {wrong[0] if passed else collective.rank} wrong values in {call}"
    return None
