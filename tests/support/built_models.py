"""One rank's part of a model, really built by the layers, and the bytes that it then holds."""

from types import FunctionType

import torch
from torch import Tensor

from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import Kernels
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.layers.model import Model
from xpuray_worker.layers.parts import Parts
from xpuray_worker.loading.lora.bank import AdapterBank
from xpuray_worker.loading.weights import CheckpointWeights, DummyWeights
from xpuray_worker.models.quantization import read_scheme


class _Unfilled(DummyWeights):
    """On the meta device, where a model of any size takes no memory."""

    def __init__(self, dtype):
        super().__init__(torch.device("cpu"), dtype)
        self.device = torch.device("meta")

    def _fill(self, target, part):
        """There is nothing to write to."""

    def _fill_experts(self, target, name, experts, part):
        """There is nothing to write to."""


def build_rank(config, architecture, rank, world_size, dtype, *, folder=None, on_meta=False, part=None):
    """The model and its kernels. Without a `folder` the weights are random."""
    cpu, own, collective = torch.device("cpu"), part.shard if part else architecture.shard(rank, world_size), Alone()
    collective.rank, collective.world_size = rank, world_size
    scheme = read_scheme(architecture.quantization_config, config.quantization)
    weights = CheckpointWeights(folder, cpu, dtype, scheme) if folder else DummyWeights(cpu, dtype, scheme)
    kernels = Kernels.all_from(ReferenceBackend(cpu))
    bank = AdapterBank(config.max_loras, config.max_lora_rank, Device(), dtype) if config.enable_lora else None
    cache_dtype = torch.float8_e4m3fn if config.kv_cache_dtype == "fp8" else dtype
    parts = Parts(
        architecture, own, _Unfilled(dtype) if on_meta else weights, kernels, collective, cache_dtype, bank, scheme
    )
    return Model(parts, config.max_model_len, lambda *_: None, part and part.layers), kernels


def held_bytes(root):
    return sum(storage_sizes(root))


def storage_sizes(root):
    """The bytes of every storage that can be reached from `root`, each counted once."""
    storages, seen, waiting = {}, set(), [root]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, Tensor):
            storages[each.untyped_storage()._cdata] = each.untyped_storage().nbytes()
        elif isinstance(each, list | tuple):
            waiting += each
        elif isinstance(each, dict):
            waiting += each.values()
        elif isinstance(each, FunctionType):
            waiting += [cell.cell_contents for cell in each.__closure__ or ()]
        elif type(each).__module__.startswith("xpuray"):
            waiting += getattr(each, "__dict__", {}).values()
    return list(storages.values())
