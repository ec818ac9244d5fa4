"""The backends that there are. Each is imported only when it is asked for, as some cannot share a process."""

import importlib
import importlib.util
import os
from dataclasses import dataclass

import torch

from xpuray_kernels.interface import Backend, UnsupportedError


@dataclass(frozen=True)
class Entry:
    path: str  # "module:Class", whose constructor takes the device
    package: str  # the import name of what it needs installed
    devices: tuple[str, ...]


BACKENDS = {
    "reference": Entry("xpuray_kernels.reference:ReferenceBackend", "torch", ("cpu", "cuda", "xpu")),
    "triton": Entry("xpuray_kernels.triton.backend:TritonBackend", "triton", ("cuda", "xpu")),
    "packed": Entry("xpuray_kernels.packed:PackedBackend", "torch", ("cpu",)),
    "ipex": Entry("xpuray_kernels.ipex:IpexBackend", "intel_extension_for_pytorch", ("cpu", "xpu")),
    "vllm-xpu": Entry("xpuray_kernels.vllm_xpu:VllmXpuBackend", "vllm_xpu_kernels", ("xpu",)),
}


def installed(device: torch.device) -> list[str]:
    """The backends for this device whose package is there. It imports none of them."""
    return [name for name, entry in BACKENDS.items() if device.type in entry.devices and _is_present(entry)]


def obstacle(name: str, device: torch.device) -> str | None:
    """Why a backend is not worth trying, as far as that shows without importing it."""
    entry = BACKENDS[name]
    is_interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type not in entry.devices and not is_interpreted:
        return f"it works on {' and '.join(entry.devices)}, and the device is {device.type}"
    return None if _is_present(entry) else f"{entry.package} is not installed"


def load_backend(name: str, device: torch.device) -> Backend:
    if reason := obstacle(name, device):
        raise UnsupportedError(reason)
    module, _, class_name = BACKENDS[name].path.partition(":")
    backend: Backend = getattr(importlib.import_module(module), class_name)(device)
    return backend


def _is_present(entry: Entry) -> bool:
    return importlib.util.find_spec(entry.package) is not None
