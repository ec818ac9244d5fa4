"""The libraries that torch.distributed drives."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from xpuray_kernels.out_of_memory import is_out_of_memory
from xpuray_worker.distributed.interface import Collective, CollectiveError, StartedSum
from xpuray_worker.distributed.rendezvous import DEADLINE, default_to_own_interface
from xpuray_worker.protocol.messages import Wiring
from xpuray_worker.protocol.progress import ProgressPage

gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name


class TorchCollective(Collective):
    def __init__(self, name: str, store: Store, wiring: Wiring, progress: ProgressPage) -> None:
        self.name = name
        self.progress = progress
        self.rank = wiring.rank
        self.world_size = wiring.world_size
        self.graph_obstacle = None if name == "nccl" else f"a graph cannot record {name}"
        default_to_own_interface(wiring.host, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        with self._counted():
            dist.init_process_group(name, store=store, rank=self.rank, world_size=self.world_size, timeout=DEADLINE)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        staged = self._stage(tensor)
        with self._counted():
            dist.all_reduce(staged)
        return staged.to(tensor)

    def start_all_reduce(self, tensor: Tensor) -> StartedSum:
        wait, device, dtype = self._start(self._stage(tensor)), tensor.device, tensor.dtype
        return lambda: wait().to(device, dtype)

    def all_gather(self, tensor: Tensor) -> Tensor:
        staged = self._stage(tensor).reshape(-1)
        gathered = staged.new_empty(self.world_size, staged.numel())
        with self._counted():
            if self.name == "gloo":
                dist.all_gather(list(gathered), staged)
            else:
                gather_into(gathered.view(-1), staged)
        return gathered.view(self.world_size, *tensor.shape).to(tensor)

    def close(self) -> None:
        dist.destroy_process_group()

    def _start(self, staged: Tensor) -> StartedSum:
        """On a card the library sums in a queue of its own, and it is the card that waits for that, not the host."""
        with self._counted():
            work = dist.all_reduce(staged, async_op=True)

        def wait() -> Tensor:
            with self._counted():
                work.wait()
            return staged

        return wait

    def _stage(self, tensor: Tensor) -> Tensor:
        """gloo works in host memory, and sums 16-bit types best as float32."""
        if self.name != "gloo":
            return tensor.contiguous()
        return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self.progress.enter_collective()
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise CollectiveError(str(error)) from error
        self.progress.leave_collective()
