"""One rank's shards of adapters: a cache of them on the host, and the device slots that the layers compute with.

A column-parallel projection holds all of A and its rows of B. A row-parallel one holds its columns of A and all of
B, and adds its share before the sum that it makes anyway. So adapters cost no collective.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from xpuray_kernels.ops.lora import BASE_SLOT, LoraWeights
from xpuray_worker.device import Device
from xpuray_worker.loading.lora.parts import decode_part
from xpuray_worker.models.tensors import EMBEDDING, Slice, padded_lora_rank
from xpuray_worker.scheduling.plan import Staging

_DUMMY_GAIN = 0.02  # how much the made-up adapter of start-up changes an output, relative to its input


class _Place(NamedTuple):
    a: Tensor  # [slots, rank, inputs], both without the base slot
    b: Tensor  # [slots, outputs, rank]
    inputs: slice
    outputs: Sequence[range]


_Shard = dict[str, tuple[Tensor, Tensor]]  # A and B of each module, at the adapter's own rank


class AdapterBank:
    def __init__(self, num_slots: int, max_rank: int, device: Device, dtype: torch.dtype) -> None:
        self.lora_rank = padded_lora_rank(max_rank)
        self.num_slots = num_slots
        self._device = device
        self._dtype = dtype
        self._places: dict[str, _Place] = {}
        self._factors: dict[tuple[str, range], float] = {}  # by module and span of outputs
        self._host: dict[str, _Shard] = {}
        # For each slot, the LoRA rank of each module that its adapter changes.
        self._slot_ranks: list[dict[str, int]] = [{} for _ in range(BASE_SLOT + 1 + num_slots)]

    def allocate(
        self,
        inputs: range,
        outputs: Mapping[str, Sequence[range]],
        padding: tuple[int, int] = (0, 0),
        home: Tensor | None = None,
    ) -> LoraWeights:
        """Slots for modules that share an input, and this rank's spans of them. `padding` adds inputs and outputs.

        With a `home`, which is rows of zeros, A lies there and has no base slot.
        """
        widths = [sum(map(len, spans)) + padding[1] for spans in outputs.values()]
        num_inputs, device = len(inputs) + padding[0], self._device.torch_device
        weights = LoraWeights.zeros(len(self._slot_ranks), self.lora_rank, num_inputs, widths, self._dtype, device)
        if home is not None:
            own = weights.a[BASE_SLOT + 1 :]
            weights = replace(weights, a=home[: own.shape[0] * own.shape[1]].view(own.shape))
        slots = slice(-self.num_slots, None)
        a_slices = weights.a.split(self.lora_rank, dim=1)
        for (module, spans), a, b in zip(outputs.items(), a_slices, weights.b, strict=True):
            columns, height = slice(inputs.start, inputs.stop), sum(map(len, spans))
            self._places[module] = _Place(a[slots, :, : len(inputs)], b[slots, :height], columns, spans)
        return weights

    def scale_like(self, *slices: Slice) -> None:
        """What adapters add to these slices gets their factors too."""
        self._factors |= {(part.module, part.spans[0]): part.factor for part in slices if part.factor != 1}

    def stage(self, staging: Staging) -> None:
        """Adds this rank's shard of one part to the host cache."""
        part = staging.part
        earlier = self._host.get(part.adapter, {}) if part.index else {}
        self._host = {adapter: self._host[adapter] for adapter in staging.kept if adapter != part.adapter}
        if not part.count:
            return
        shard: _Shard = {}
        for module, a, b, scale in decode_part(part.data):
            if (place := self._places.get(module)) is None:  # it belongs to another stage
                continue
            rows = torch.cat([b[span.start : span.stop] for span in place.outputs])
            shard[module] = a[:, place.inputs], self._with_factors(module, rows.float() * scale)
        self._host[part.adapter] = earlier | self._in_one_buffer(shard)

    def load(self, slot: int, adapter: str) -> None:
        """The copies queue behind the steps in flight, and do not hold up the host."""
        shard, index = self._host[adapter], slot - BASE_SLOT - 1
        ranks = {module: len(a) for module, (a, _) in shard.items()}
        for module, old_rank in self._slot_ranks[slot].items():
            if old_rank > ranks.get(module, 0):
                self._places[module].a[index].zero_()
                self._places[module].b[index].zero_()
        self._slot_ranks[slot] = ranks
        for module, (a, b) in shard.items():
            self._places[module].a[index, : len(a)].copy_(a, non_blocking=True)
            self._places[module].b[index, :, : len(a)].copy_(b, non_blocking=True)

    def changes(self, module: str, slots: Iterable[int]) -> bool:
        return any(module in self._slot_ranks[slot] for slot in slots)

    def fill_with_dummy(self) -> None:
        """Puts one weak random adapter into every slot, for the self-check and the warm-up."""
        generator = torch.Generator(self._device.torch_device).manual_seed(0)
        for module, (a, b, _, _) in self._places.items():
            gains = 1 if module == EMBEDDING else a.shape[2] ** -0.5, _DUMMY_GAIN * self.lora_rank**-0.5
            for factor, gain in zip((a, b), gains, strict=True):
                factor[:] = gain * torch.randn(factor.shape[1:], generator=generator, device=a.device)
            self._with_factors(module, b)
        for ranks in self._slot_ranks[BASE_SLOT + 1 :]:
            ranks.update(dict.fromkeys(self._places, self.lora_rank))

    def _with_factors(self, module: str, b: Tensor) -> Tensor:
        """In place, on [..., this rank's outputs, rank]."""
        spans = self._places[module].outputs
        for span, rows in zip(spans, b.split([len(span) for span in spans], dim=-2), strict=True):
            if factor := self._factors.get((module, span)):
                rows *= factor
        return b

    def _in_one_buffer(self, shard: _Shard) -> _Shard:
        """Memory that a card can copy from is slow to allocate."""
        sizes = [factor.numel() for pair in shard.values() for factor in pair]
        pieces = iter(self._device.host_buffer(sum(sizes), self._dtype).split(sizes))

        def kept(factor: Tensor) -> Tensor:
            piece: Tensor = next(pieces)
            return piece.view(factor.shape).copy_(factor)

        return {module: (kept(a), kept(b)) for module, (a, b) in shard.items()}
