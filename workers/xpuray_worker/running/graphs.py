"""Decode steps recorded once for each bucket of batch sizes, and replayed with one launch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from xpuray_kernels.interface import Batch
from xpuray_worker.device import Device, Replay
from xpuray_worker.running.rows import Rows
from xpuray_worker.scheduling.plan import StepPlan


class DecodeGraphs:
    """A graph ends at the hidden states. Logits kept for every bucket would cost hundreds of megabytes."""

    def __init__(self, forward: Callable[[Tensor, Batch], Tensor], rows: Rows, device: Device) -> None:
        self._forward = forward
        self._rows = rows
        self._device = device
        self._graphs: dict[int, tuple[Tensor, Replay]] = {}

    def capture(self, bucket: int) -> None:
        """Capture the largest first, so that the others fit in its memory."""
        inputs = torch.zeros(2, bucket, dtype=torch.int64, device=self._device.torch_device)  # positions, rows
        inputs[1] = self._rows.spare_row
        self._graphs[bucket] = inputs, self._device.capture(partial(self._compute, inputs))

    def replay(self, plan: StepPlan, bucket: int) -> Tensor:
        inputs, replay = self._graphs[bucket]
        padding = bucket - len(plan.rows)
        inputs.copy_(self._device.upload([plan.starts + [0] * padding, plan.rows + [self._rows.spare_row] * padding]))
        return replay()[: len(plan.rows)]

    def _compute(self, inputs: Tensor) -> Tensor:
        return self._forward(*self._rows.decode_inputs(rows=inputs[1], positions=inputs[0]))
