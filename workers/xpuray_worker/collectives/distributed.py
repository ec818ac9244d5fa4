"""gloo, nccl and xccl, through torch.distributed."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from xpuray_worker.collectives.interface import Collective, CollectiveError
from xpuray_worker.config import CollectiveChoice, ConfigError, DeviceKind
from xpuray_worker.progress import ProgressPage
from xpuray_worker.protocol import Wiring

# A last resort. Ranks may finish loading minutes apart, and a hang is for the front to judge.
DEADLINE = timedelta(minutes=30)

_NATIVE: dict[DeviceKind, str] = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}


def choose_collective(wanted: CollectiveChoice, device: DeviceKind, ranks_per_device: int) -> tuple[str, list[str]]:
    """The library to use, and a sentence if that is a fallback."""
    native = _NATIVE[device]
    if wanted == "gloo" or (wanted == "auto" and native == "gloo"):
        return "gloo", []
    if wanted not in ("auto", native):
        raise ConfigError(f"--collective {wanted} does not work on {device}. Use {native}, or auto.")
    if ranks_per_device > 1:
        obstacle = f"{native} cannot put two ranks on one card"
    elif not dist.is_backend_available(native):
        obstacle = f"torch {torch.__version__} has no {native}"
    else:
        return native, []
    if wanted == native:
        raise ConfigError(f"{obstacle}. Pass --collective gloo.")
    return "gloo", [f"Sums go through host memory with gloo, which is slow, because {obstacle}."]


def host_store(wiring: Wiring) -> tuple[Store, str]:
    """Rank 0's side of the rendezvous, and its address."""
    if wiring.folder is not None:
        path = os.path.join(wiring.folder, f"store-{os.getpid()}")
        return FileStore(path, wiring.world_size), f"file:{path}"
    host = wiring.host or "127.0.0.1"
    listener = socket.create_server((host, 0))  # left to itself, the store would listen on every interface
    port = listener.getsockname()[1]
    store = TCPStore(
        host, port, wiring.world_size, True, DEADLINE, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, f"tcp:{host}:{port}"


def join_store(address: str, world_size: int) -> Store:
    scheme, _, place = address.partition(":")
    if scheme == "file":
        return FileStore(place, world_size)
    host, _, port = place.rpartition(":")
    return TCPStore(host, int(port), world_size, False, DEADLINE)


def interface_of(host: str | None) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            return name
    return "lo"


class TorchCollective(Collective):
    def __init__(self, name: str, store: Store, wiring: Wiring, progress: ProgressPage) -> None:
        self.name = name
        self.progress = progress
        self.rank = wiring.rank
        self.world_size = wiring.world_size
        self.capturable = name != "gloo"
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, interface_of(wiring.host))
        self._call(
            dist.init_process_group, name, store=store, rank=self.rank, world_size=self.world_size, timeout=DEADLINE
        )

    def all_reduce(self, tensor: Tensor) -> Tensor:
        staged = self._stage(tensor)
        self._call(dist.all_reduce, staged)
        return staged.to(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        staged = self._stage(tensor).reshape(-1)
        gathered = staged.new_empty(self.world_size, staged.numel())
        if self.name == "gloo":
            self._call(dist.all_gather, list(gathered), staged)
        else:
            self._call(dist.all_gather_into_tensor, gathered.view(-1), staged)
        return gathered.view(self.world_size, *tensor.shape).to(tensor)

    def broadcast(self, tensor: Tensor) -> Tensor:
        staged = self._stage(tensor)
        self._call(dist.broadcast, staged, 0)
        return staged.to(tensor)

    def close(self) -> None:
        dist.destroy_process_group()

    def _stage(self, tensor: Tensor) -> Tensor:
        """gloo works in host memory, and sums 16-bit types best as float32."""
        if self.name != "gloo":
            return tensor
        return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)

    def _call(self, call: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        self.progress.enter_collective()
        try:
            call(*arguments, **keywords)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CollectiveError(str(error)) from error
        self.progress.leave_collective()
