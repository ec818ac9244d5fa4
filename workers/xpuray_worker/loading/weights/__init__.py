"""Sources of weights. A layer asks for the slices that its rank holds, and gets them on the device."""

from pathlib import Path

import torch

from xpuray_worker.loading.weights.dummy import DummyWeights
from xpuray_worker.loading.weights.interface import Weights
from xpuray_worker.loading.weights.stored import CheckpointWeights
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import Attention
from xpuray_worker.models.drafters.mtp import PREFIX
from xpuray_worker.models.quantization import Scheme

__all__ = ["CheckpointWeights", "DummyWeights", "Weights", "open_weights"]


def open_weights(
    architecture: Architecture,
    folder: Path | None,
    device: torch.device,
    dtype: torch.dtype,
    scheme: Scheme | None,
    rounding: Scheme | None = None,
) -> Weights:
    """Without a `folder` they are random. `rounding` quantizes what `scheme` leaves in floating point."""
    if folder is None:
        return DummyWeights(
            device,
            dtype,
            rounding or scheme,
            architecture.norm_offset,
            scales_keys=any(each.scale == 1 for each in architecture.blocks_of(Attention)),
            norms_outputs=any(layer.output_norms for layer in architecture.layers.values()),
        )
    with_mtp = any(name.startswith(PREFIX) for name in architecture.layers)
    pools = architecture.pooler is not None
    return CheckpointWeights(folder, device, dtype, scheme, rounding, with_mtp=with_mtp, may_be_bare=pools)
