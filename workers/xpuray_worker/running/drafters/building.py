"""Loads a drafter beside its target."""

from dataclasses import replace

import torch

from xpuray_worker.config import ConfigError
from xpuray_worker.device import Device
from xpuray_worker.layers.model import Model
from xpuray_worker.layers.rotary import rotation_table
from xpuray_worker.loading.weights import open_weights
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.drafters.dflash import DFlashArchitecture
from xpuray_worker.models.drafters.eagle3 import Eagle3Architecture
from xpuray_worker.models.drafters.found import FoundDrafter
from xpuray_worker.models.tensors import HEAD
from xpuray_worker.running.drafters.assistant import Assistant
from xpuray_worker.running.drafters.dflash import DFlashDrafter
from xpuray_worker.running.drafters.draft_model import DraftModel
from xpuray_worker.running.drafters.eagle3 import Eagle3Drafter
from xpuray_worker.running.drafters.head import assistant_head, draft_head, kernels_for
from xpuray_worker.running.drafters.interface import Drafter
from xpuray_worker.running.drafters.mtp import MTPDrafter
from xpuray_worker.running.drafters.own_head import OwnHead
from xpuray_worker.running.sampler import Sampler
from xpuray_worker.scheduling.sizing import Limits


def load_drafter(found: FoundDrafter, target: Model, device: Device, limits: Limits) -> Drafter:
    """It has the target's shard, and loading makes no collective call. Adapters do not change it."""
    architecture, own, collective = found.architecture, found.architecture.own, target.parts.collective
    dtype = _dtype(architecture, target.dtype, device)
    weights = open_weights(own, found.folder, device.torch_device, dtype, found.scheme, found.rounding)
    weights.release_memory = device.release_memory
    kernels = kernels_for(found.rounding or found.scheme, target)
    parts = replace(target.parts, architecture=own, weights=weights, kernels=kernels, adapters=None)
    if parts.cache_dtype == target.dtype:
        parts = replace(parts, cache_dtype=dtype)
    pick = Sampler(parts.kernels, collective, device, own.vocab_size, parts.shard).pick_draft
    if architecture.reads:
        head = assistant_head(target, parts, found.head_scheme)
        return Assistant(architecture, parts, target, head, pick, limits.max_num_seqs + 1)
    head = target.logits if architecture.has_vocabulary else draft_head(target, found.head_scheme)
    if architecture.has_head:
        head = OwnHead(parts, architecture.matmul(HEAD), found.folder).logits
    if isinstance(architecture, DFlashArchitecture | Eagle3Architecture):
        tables = {rope: rotation_table(rope, limits.max_model_len).to(weights.device) for rope in own.ropes}
        if isinstance(architecture, Eagle3Architecture):
            return Eagle3Drafter(architecture, parts, tables, target.embed, head, pick, limits.max_num_seqs + 1)
        head_dtype = dtype if architecture.has_head else target.dtype
        return DFlashDrafter(architecture, parts, tables, target.embed, lambda x: head(x.to(head_dtype)), pick)
    if architecture.method == "mtp":
        return MTPDrafter(architecture, parts, target, head, pick, limits.max_num_seqs + 1)
    return DraftModel(Model(parts, limits.max_model_len, lambda *_: None), own.vocab_size, pick)


def _dtype(architecture: DrafterArchitecture, target: torch.dtype, device: Device) -> torch.dtype:
    """Quantized models often run in float16, where the activations of a DFlash trained in bfloat16 overflow."""
    if (architecture.method, architecture.own.checkpoint_dtype, target) != ("dflash", "bfloat16", torch.float16):
        return target
    if not device.has_bfloat16:
        raise ConfigError(f"It needs bfloat16, which {device.name} lacks. Name another model in --speculative-config.")
    return torch.bfloat16
