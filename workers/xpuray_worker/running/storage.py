"""What the layers keep of each sequence: pages of keys and values, or state slots."""

from collections.abc import Sequence

import torch

from xpuray_kernels.ops.delta import DeltaShape, States
from xpuray_kernels.ops.interface import CacheShape, Kernels, KVCache
from xpuray_worker.device import Device
from xpuray_worker.protocol.messages import Capacity

Shapes = Sequence[CacheShape | DeltaShape]


class Storage:
    """A drafter's layers use the same pages and slots as the model's, so the prefix cache holds both."""

    def __init__(
        self,
        shapes: Shapes,
        drafter_shapes: Shapes,
        dtype: torch.dtype,
        kernels: Kernels,
        device: Device,
        capacity: Capacity,
    ) -> None:
        def allocate(shape: CacheShape | DeltaShape) -> KVCache | States:
            if isinstance(shape, CacheShape):
                return kernels.attention.allocate_cache(shape, capacity.num_pages + 1, capacity.block_size, where)
            return States.allocate(shape, capacity.num_state_slots + 1, dtype, where, max_logged)

        where, max_logged = device.torch_device, capacity.speculation.max_tokens if capacity.speculation else 0
        self._device = device
        self.layers = [allocate(shape) for shape in shapes]
        self.drafter_layers = [allocate(shape) for shape in drafter_shapes]

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        """From slot to slot. All are read before any is written."""
        if not copies:
            return
        sources, targets = self._device.upload(list(zip(*copies, strict=True)))
        for layer in (*self.layers, *self.drafter_layers):
            for slots in (layer.conv, layer.recurrent) if isinstance(layer, States) else ():
                slots.index_copy_(0, targets, slots.index_select(0, sources))
