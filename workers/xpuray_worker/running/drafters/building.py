"""Loads a drafter beside its target."""

from dataclasses import replace

from xpuray_worker.device import Device
from xpuray_worker.layers.model import Model
from xpuray_worker.loading.weights import open_weights
from xpuray_worker.models.drafters.found import FoundDrafter
from xpuray_worker.running.drafters.draft_model import DraftModel
from xpuray_worker.running.drafters.head import draft_head, kernels_for
from xpuray_worker.running.drafters.interface import Drafter
from xpuray_worker.running.drafters.mtp import MTPDrafter
from xpuray_worker.running.sampler import Sampler
from xpuray_worker.scheduling.sizing import Limits


def load_drafter(found: FoundDrafter, target: Model, device: Device, limits: Limits) -> Drafter:
    """Like the target it is sharded over all ranks, and loading makes no collective call. Adapters do not change it."""
    architecture, own, collective = found.architecture, found.architecture.own, target.parts.collective
    weights = open_weights(own, found.folder, device.torch_device, target.dtype, found.scheme, found.rounding)
    weights.release_memory = device.release_memory
    shard = own.shard(collective.rank, collective.world_size)
    kernels = kernels_for(found.rounding or found.scheme, target)
    parts = replace(target.parts, architecture=own, shard=shard, weights=weights, kernels=kernels, adapters=None)
    pick = Sampler(parts.kernels, collective, device, own.vocab_size).pick
    head = target.logits if architecture.has_vocabulary else draft_head(target, found.head_scheme)
    if architecture.method == "mtp":
        return MTPDrafter(architecture, parts, target, head, pick, limits.max_num_seqs + 1)
    return DraftModel(Model(parts, limits.max_model_len, lambda *_: None), own.vocab_size, pick)
