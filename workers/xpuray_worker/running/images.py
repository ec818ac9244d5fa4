"""What images add to an eager step: embeddings, rotations, and what each token may see.

Only rank 0 has the vision tower and the pixels. The other ranks of its stage get a step's embeddings in one more sum.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from xpuray_kernels.ops.interface import Batch
from xpuray_worker.device import Device
from xpuray_worker.layers.model import Model
from xpuray_worker.layers.vision import Encoder
from xpuray_worker.layers.vision.patches import are_pixels_of
from xpuray_worker.models.vision import Tower
from xpuray_worker.protocol.messages import ImageSpan, Sampling
from xpuray_worker.running.rotations import axes_of_columns, three_positions
from xpuray_worker.scheduling.plan import StepPlan

logger = logging.getLogger("xpuray")


class Images:
    def __init__(self, tower: Tower, encoder: Encoder | None, model: Model, device: Device) -> None:
        self.tower = tower
        self.encoder = encoder
        self.costs_s: tuple[float, float] | None = None  # of a token and of a pair, once they have been timed
        self.pixels: dict[bytes, Mapping[str, Tensor]] = {}  # on the host, until they are encoded
        self._embeddings: dict[bytes, Tensor] = {}
        self._model = model
        self._device = device

    def stage(self, span: ImageSpan, data: bytes) -> bool:
        """Whether the data is that of such an image."""
        try:
            tensors = load(data)
        except SafetensorError:
            return False
        if is_usable := are_pixels_of(self.tower, tensors, span.length):
            self.pixels[span.digest] = tensors
        else:
            logger.warning("An image's pixels do not suit the vision tower. Check the model's preprocessor config.")
        return is_usable

    def keep(self, digests: Collection[bytes]) -> None:
        """Steps that have been launched no longer need the others."""
        self.pixels = {digest: each for digest, each in self.pixels.items() if digest in digests}
        self._embeddings = {digest: each for digest, each in self._embeddings.items() if digest in digests}

    def rows(self, plan: StepPlan, on_layer: Callable[[], None]) -> tuple[Tensor, Tensor]:
        """As `Batch.image_rows`, for a plan that has images."""
        places = np.concatenate([np.arange(part.offset, part.offset + part.count) for part in plan.images])
        model, parts = self._model, []
        if self.encoder is None:
            rows = torch.zeros(len(places), model.hidden_size, dtype=model.dtype, device=self._device.torch_device)
        else:
            for part in plan.images:
                digest = part.span.digest
                if part.is_new:
                    self._embeddings[digest] = self.encoder.encode(self.pixels.pop(digest), part.span.grid, on_layer)
                parts.append(self._embeddings[digest][part.first : part.first + part.count])
            rows = torch.cat(parts)
        return self._device.upload(places), model.parts.collective.all_reduce(rows)

    def adapt(self, batch: Batch, plan: StepPlan, settings: Sequence[Sampling]) -> Batch:
        """`settings` are those of each row."""
        upload = self._device.upload
        work = list(zip((settings[row].images for row in plan.rows), plan.starts, plan.counts, strict=True))
        if self.tower.mrope_sections and any(images and start < images[-1].end for images, start, _ in work):
            [table] = self._model.rotation_tables.values()
            positions = upload(np.concatenate([three_positions(*own) for own in work]))
            table = table.gather(0, positions[:, upload(axes_of_columns(self.tower.mrope_sections, table.shape[1]))])
            batch = replace(batch, rope_rows=upload(np.arange(len(table))), rope_table=table)
        if self.tower.attends_both_ways and plan.images:
            ends = np.concatenate([np.arange(start, start + count) + 1 for _, start, count in work])
            for part in plan.images:
                ends[part.offset : part.offset + part.count] = part.span.end
            batch = replace(batch, visible_ends=upload(ends, np.int32))
        return batch
