"""Decides, by timing a few of its layers both ways, whether a group overlaps a chunk's all-reduces with its compute."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.link import slowest_s
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.engine.self_check import TOLERANCES, SelfCheck
from xpuray_worker.layers.model import Model
from xpuray_worker.layers.overlap import forward_in_halves
from xpuray_worker.protocol.messages import Capacity, Loading, Overlap

_MIN_TOKENS = 512  # below this a step's time is in its launches and its weights, and halves pay both twice
_LEAST_SPEEDUP = 1.05
_NUM_LAYERS = 4  # a hybrid's layers repeat after so many
_PERIOD = 251  # of the made-up tokens: a prime, so rows that land in the wrong place show


class _Trial:
    """This rank's first layers on made-up hidden states. It needs no cache, as the mixers themselves are left out."""

    def __init__(self, model: Model, device: Device, group: Collective) -> None:
        self._layers = model.layers[:_NUM_LAYERS]
        self._parts = model.parts
        self._collective = model.parts.collective
        self._device = device
        self._group = group
        rows = torch.randn(_PERIOD, model.hidden_size, generator=torch.Generator().manual_seed(0))
        self._rows = (rows / 100).to(device.torch_device, model.dtype)  # small, so that the blocks' outputs prevail

    def problem(self, num_tokens: int) -> str | None:
        """At full size, where a sum lasts long enough for a missing wait to show."""
        expected, actual = self._whole(num_tokens), self._in_halves(num_tokens)
        gaps = (actual - expected).norm(dim=1, dtype=torch.float32) / expected.norm(dim=1, dtype=torch.float32)
        is_wrong = not bool(gaps.max() <= TOLERANCES[expected.dtype])
        if any(wrong := gather_numbers(is_wrong, self._device, self._group)):
            return f"rank {wrong.index(1)} got other results for {num_tokens:,} tokens in halves"
        return None

    def speedup(self, num_tokens: int) -> float:
        whole_s, halves_s = (
            slowest_s(partial(run, num_tokens), self._group, self._device) for run in (self._whole, self._in_halves)
        )
        return whole_s / halves_s

    def _whole(self, num_tokens: int) -> Tensor:
        residual, update = self._input(num_tokens), None
        for index, (norm, mixer, mlp_norm, mlp, _) in enumerate(self._layers):
            x = norm.forward(residual) if update is None else norm.add_and_forward(update, residual)
            update = mixer.output.forward(self._mix(index, mixer.input.forward(x, None)), None)
            update = mlp.forward(mlp_norm.add_and_forward(update, residual), None)
        assert update is not None
        return self._joined(update, residual)

    def _in_halves(self, num_tokens: int) -> Tensor:
        update, residual = forward_in_halves(self._layers, self._input(num_tokens), None, self._collective, self._mix)
        return self._joined(update, residual)

    def _joined(self, update: Tensor, residual: Tensor) -> Tensor:
        ending = self._layers[-1].ending
        return ending.join(self._parts, update, residual) if ending else residual.add_(update)

    def _input(self, num_tokens: int) -> Tensor:
        return self._rows.repeat(num_tokens // _PERIOD + 1, 1)[:num_tokens]

    def _mix(self, index: int, projected: Tensor) -> Tensor:
        return projected[:, : self._layers[index].attention.output.num_inputs].tanh()


def choose_overlap(
    config: EngineConfig,
    model: Model,
    capacity: Capacity,
    check: SelfCheck,
    device: Device,
    group: Collective,
    report: Callable[[Loading], None],
) -> tuple[Overlap | None, list[str]]:
    """Sets it in `model`, the same on every rank. Also returns a sentence if it failed its checks.

    Call it with the routes pinned. If it hangs or raises, the supervisor starts a group without overlap.
    """
    if model.parts.collective.world_size == 1:
        return None, []
    largest = capacity.max_num_batched_tokens
    if reason := _obstacle(config, device, largest):
        return Overlap(off_reason=reason), []
    report(Loading("overlap"))
    trial, overlap = _Trial(model, device, group), Overlap()
    if not (problem := trial.problem(largest)):
        model.pin_routes(False)  # pinned experts would make a mixture's compute look cheap
        overlap = _time(trial, largest)
        model.pin_routes(True)
        problem = check.overlap_problem(model) if overlap.min_tokens else None
    fallbacks = []
    if problem:
        overlap = replace(overlap, min_tokens=None, off_reason="it failed its check")
        fallbacks.append(f"Prefill waits for each of its collectives, which may be slower, because {problem}.")
        check.check_again("the overlap was")
    model.overlap_from = overlap.min_tokens
    report(Loading("self-check"))
    return overlap, fallbacks


def _obstacle(config: EngineConfig, device: Device, largest: int) -> str | None:
    if not config.overlap_collectives:
        return "it is switched off"
    if device.kind == "cpu":
        return "on the CPU, collectives need the cores that compute"
    return f"no step has {_MIN_TOKENS} tokens" if largest < _MIN_TOKENS else None


def _time(trial: _Trial, size: int) -> Overlap:
    """From the largest chunk down, for as long as it gains."""
    if (speedup := round(trial.speedup(size), 2)) < _LEAST_SPEEDUP:
        return Overlap(speedup=speedup, off_reason=f"it gained too little when it was timed ({speedup:.2f}x)")
    while size // 2 >= _MIN_TOKENS and trial.speedup(size // 2) >= _LEAST_SPEEDUP:
        size //= 2
    return Overlap(min_tokens=size, speedup=speedup)
