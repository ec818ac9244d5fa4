"""The cache's memory on the device, and each layer's view of it. `scheduling.layout` says where things lie."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xpuray_kernels.ops.delta import DeltaShape, States
from xpuray_kernels.ops.interface import CacheShape, Kernels, KVCache
from xpuray_worker.device import Device
from xpuray_worker.models.blocks import State
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.layout import Layout, PagesPlace, Place, state_parts


class Storage:
    """The `shapes` after the model's own are a drafter's. Its pages and states go with the model's everywhere."""

    def __init__(
        self,
        shapes: Sequence[CacheShape | DeltaShape],
        num_own: int,
        dtype: torch.dtype,
        kernels: Kernels,
        device: Device,
        capacity: Capacity,
        layout: Layout,
    ) -> None:
        self._device = device
        self._capacity = capacity
        self.layout = layout
        allocate = torch.empty if device.kind == "cpu" else torch.zeros  # the host gives memory only once it is used
        size = layout.plane_bytes(capacity.num_slabs)
        self.planes = [allocate(size, dtype=torch.uint8, device=device.torch_device) for _ in range(layout.num_planes)]
        layers: list[KVCache | States] = []
        for shape, place in zip(shapes, layout.layers, strict=True):
            if isinstance(shape, CacheShape) and isinstance(place, PagesPlace):
                page = kernels.attention.allocate_cache(shape, 1, capacity.block_size, device.torch_device)
                keys, values = self._pages(page.keys, place.keys), self._pages(page.values, place.values)
                layers.append(KVCache(keys, values, capacity.block_size, place.group))
            else:
                assert isinstance(shape, DeltaShape) and isinstance(place, Place)
                layers.append(self._states(shape, place, dtype))
        self.layers, self.drafter_layers = layers[:num_own], layers[num_own:]

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        """From slot to slot. All are read before any is written."""
        if not (copies and self.layout.state_bytes):
            return
        layout = self.layout
        sources, targets = self._device.upload(list(zip(*copies, strict=True)))
        for plane in self.planes:
            slots = plane[layout.state_offset(0) :].view(-1, layout.stride)[:, : layout.state_bytes].view(torch.int64)
            slots.index_copy_(0, targets, slots.index_select(0, sources))

    def _pages(self, like: Tensor, place: Place) -> Tensor:
        """All the rest of the plane, in pages like this one."""
        rest = self.planes[place.plane][place.offset :]
        return rest[: len(rest) // like.nbytes * like.nbytes].view(like.dtype).view(-1, *like.shape[1:])

    def _states(self, shape: DeltaShape, place: Place, dtype: torch.dtype) -> States:
        speculation, count = self._capacity.speculation, self._capacity.num_state_slots + 1
        like = States.allocate(shape, 0, dtype, self._device.torch_device, speculation.max_tokens if speculation else 0)

        def slots(empty: Tensor, offset: int) -> Tensor:
            rest = self.planes[place.plane][place.offset + offset :].view(empty.dtype)
            strides = self.layout.stride // empty.itemsize, *empty.stride()[1:]
            return rest.as_strided((count, *empty.shape[1:]), strides)

        conv_offset, _ = state_parts(State(**vars(shape)), dtype.itemsize)
        return States(slots(like.conv, conv_offset), slots(like.recurrent, 0), like.logged_inputs, like.logged_updates)
