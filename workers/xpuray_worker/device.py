"""The one place that knows how a CPU, a CUDA card and an XPU differ."""

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Protocol

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from xpuray_kernels.alchemist import MAX_ALLOCATION_BYTES, is_alchemist
from xpuray_worker.config import ConfigError, DeviceKind, DTypeName
from xpuray_worker.dtypes import choose_dtype_name

Replay = Callable[[], Tensor]

_UNSEEN_BYTES = 512 << 20  # what the runtime and the desktop may hold
_USABLE_SHARE = 0.95  # of a Battlemage card's memory
_CARD_SIZE_STEP_BYTES = 2 << 30

# Older drivers give the PCI id in place of a name.
_BATTLEMAGE = re.compile(r"\bB\d{2,3}\b|\[0xe2", re.IGNORECASE)
_MAX = re.compile(r"GPU Max|\[0x0b", re.IGNORECASE)


class Event(Protocol):
    """A point in the device's queue of work."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """The CPU has no queue."""


class Device:
    """The CPU, on which work is done by the time it has been launched."""

    kind: DeviceKind = "cpu"
    name = "cpu"
    torch_device = torch.device("cpu")
    has_graphs = False
    has_bfloat16 = True
    memory_bytes = 0
    max_allocation_bytes: int | None = None
    fallbacks: tuple[str, ...] = ()
    _share_bytes: int | None = None

    def keep_within(self, share_bytes: int, runtime_bytes: int) -> None:
        """From now on that share counts as all its memory, and only this process's use counts against it.

        `runtime_bytes` stands for what a process holds on a card outside torch, which no driver tells by process.
        """
        self._share_bytes = share_bytes

    def upload(self, values: ArrayLike, dtype: type[np.generic] = np.int64) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype))

    def download(self, tensor: Tensor) -> Tensor:
        """A host tensor, which may be read once a later event has passed."""
        return tensor

    def host_buffer(self, size: int, dtype: torch.dtype) -> Tensor:
        """Memory that the device can copy from while the host goes on."""
        return torch.empty(size, dtype=dtype, pin_memory=self.torch_device.type != "cpu")

    def mark(self) -> Event:
        return _Passed()

    def side_stream(self) -> Callable[[], AbstractContextManager[None]]:
        """A new queue beside that of the steps. A thread's work and marks go there while it is in the context."""
        return nullcontext

    def capture(self, compute: Callable[[], Tensor]) -> Replay:
        """Records `compute`. Each replay does the same work on the same memory, and returns the same tensor."""
        raise NotImplementedError(f"{self.name} has no graphs")

    def free_and_total_bytes(self) -> tuple[int, int] | None:
        """None where the device has no memory of its own, and no share of the host's."""
        if self._share_bytes is None:
            return None
        ctypes.CDLL(None).malloc_trim(0)  # or what loading has freed would count
        own = psutil.Process().memory_info()
        return max(0, self._share_bytes - (own.rss - own.shared)), self._share_bytes

    def used_and_total_bytes(self) -> tuple[int, int] | None:
        """None on the CPU. It disturbs nothing, so what the allocator keeps for later steps counts as used."""
        return None

    def release_memory(self) -> None:
        """The host allocator keeps nothing back."""


class Card(Device):
    def __init__(self, kind: DeviceKind, index: int) -> None:
        self._api: Any = torch.xpu if kind == "xpu" else torch.cuda
        if not self._api.is_available() or index >= self._api.device_count():
            build = "PyTorch's XPU build" if kind == "xpu" else "a CUDA build of PyTorch"
            raise ConfigError(
                f"torch {torch.__version__} cannot open {kind} device {index}. "
                f"Install {build} and the card's driver (see `xpuray doctor`), or pass --device cpu."
            )
        self._api.set_device(index)
        self._graph_type = getattr(self._api, "XPUGraph" if kind == "xpu" else "CUDAGraph", None)
        self._graph_pool: Any = None
        self._runtime_bytes = 0
        self.kind = kind
        self.name = self._api.get_device_name(index)
        self.torch_device = torch.device(kind, index)
        self.memory_bytes = self._usable_bytes(self._api.get_device_properties(index).total_memory)
        self.has_graphs = self._graph_type is not None
        if kind == "xpu" and is_alchemist(self.name):
            self.has_bfloat16 = False
            self.max_allocation_bytes = MAX_ALLOCATION_BYTES
        elif kind == "xpu" and (_BATTLEMAGE.search(self.name) or _MAX.search(self.name)):
            self.has_bfloat16 = True  # torch would ask libocloc, and say no where that is not installed
        else:
            self.has_bfloat16 = self._api.is_bf16_supported(including_emulation=False)
            if kind == "xpu" and not self.has_bfloat16:
                self._fall_back(
                    f"The driver reports no bfloat16 for {self.name}, so float16 takes its place. "
                    "If the card has bfloat16, install intel-ocloc."
                )

    def keep_within(self, share_bytes: int, runtime_bytes: int) -> None:
        self.memory_bytes = self._share_bytes = min(share_bytes, self.memory_bytes)
        self._runtime_bytes = runtime_bytes
        if not hasattr(self._api, "set_per_process_memory_fraction"):
            self._fall_back(
                f"torch {torch.__version__} cannot limit a process's memory on this card, so the model is sized for "
                "its share, and is not held to it. Update torch."
            )
            return
        index = self.torch_device.index
        total = self._api.get_device_properties(index).total_memory
        self._api.set_per_process_memory_fraction(max(0, self.memory_bytes - runtime_bytes) / total, index)

    def upload(self, values: ArrayLike, dtype: type[np.generic] = np.int64) -> Tensor:
        # From pageable memory the copy would wait for the step in flight.
        return super().upload(values, dtype).pin_memory().to(self.torch_device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)

    def mark(self) -> Event:
        event: Event = self._api.Event()
        self._api.current_stream().record_event(event)
        return event

    def side_stream(self) -> Callable[[], AbstractContextManager[None]]:
        stream = self._api.Stream(self.torch_device)

        @contextmanager
        def enter() -> Iterator[None]:
            self._api.set_device(self.torch_device.index)  # each thread has a current device of its own
            with self._api.stream(stream):
                yield

        return enter

    def capture(self, compute: Callable[[], Tensor]) -> Replay:
        if self._graph_type is None:
            return super().capture(compute)
        if self._graph_pool is None:
            self._graph_pool = self._api.graph_pool_handle()  # one pool serves all, as no two replay at once
        compute()  # kernels compile and libraries set themselves up outside the recording
        graph = self._graph_type()
        with self._api.graph(graph, pool=self._graph_pool):
            output = compute()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def free_and_total_bytes(self) -> tuple[int, int]:
        self.release_memory()
        return self._read_free_and_total_bytes()

    def used_and_total_bytes(self) -> tuple[int, int]:
        free, total = self._read_free_and_total_bytes()
        return total - free, total

    def _read_free_and_total_bytes(self) -> tuple[int, int]:
        if self._share_bytes is not None:
            return max(0, self._share_bytes - self._runtime_bytes - self._api.memory_reserved()), self._share_bytes
        if self.kind != "xpu":
            free, total = self._api.mem_get_info()
            return free, total
        held = self._api.memory_reserved()
        try:
            free, total = self._api.mem_get_info()
        except RuntimeError:
            free = total = 0
        used = total - free
        if not total or used < held:  # some drivers raise, and others give a figure that never falls
            used = held + _UNSEEN_BYTES
            self._fall_back(
                "The driver does not report free memory correctly, so the cache is sized as if the card were ours "
                "alone. Set ZES_ENABLE_SYSMAN=1, or update the driver."
            )
        usable = min(total or self.memory_bytes, self.memory_bytes)
        return max(0, usable - used), usable

    def release_memory(self) -> None:
        self._api.synchronize()
        self._api.empty_cache()

    def _usable_bytes(self, total: int) -> int:
        """Newer runtimes give a Battlemage card's physical memory, which shows as nearly the card's nominal size."""
        if self.kind != "xpu" or not _BATTLEMAGE.search(self.name):
            return total
        nominal = math.ceil(total / _CARD_SIZE_STEP_BYTES) * _CARD_SIZE_STEP_BYTES
        return round(total * _USABLE_SHARE) if total > 0.98 * nominal else total

    def _fall_back(self, sentence: str) -> None:
        self.fallbacks = tuple(dict.fromkeys([*self.fallbacks, sentence]))


def open_device(kind: DeviceKind, index: int) -> Device:
    return Device() if kind == "cpu" else Card(kind, index)


def choose_dtype(
    wanted: Literal["auto"] | DTypeName, checkpoint_dtype: str | None, device: Device, overflows_float16: bool = False
) -> torch.dtype:
    name = choose_dtype_name(
        wanted, checkpoint_dtype, device.kind, has_bfloat16=device.has_bfloat16, overflows_float16=overflows_float16
    )
    dtype: torch.dtype = getattr(torch, name)
    return dtype
