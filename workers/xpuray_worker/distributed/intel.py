"""xccl and ccl: oneCCL on Intel cards, under torch.distributed."""

import bisect
import importlib
import os
import warnings
from importlib import metadata

import torch
import torch.distributed as dist
from packaging.version import Version
from torch import Tensor
from torch._C._distributed_c10d import Store

from xpuray_worker.distributed.ccl_environment import load_plugin, set_ccl_variables
from xpuray_worker.distributed.interface import CollectiveError, StartedSum
from xpuray_worker.distributed.torch_collective import TorchCollective, gather_into
from xpuray_worker.protocol.messages import Wiring
from xpuray_worker.protocol.progress import ProgressPage

BUFFER_BYTES = 32 << 20
_BUFFER_STEP_BYTES = 4 << 20  # so that the halves of a chunk, which may differ by a tile, fit the same buffers

_TORCH_FOR_GRAPHS = "2.14"  # before it, graphs over several cards are reported to crash or to corrupt output
_ONECCL_FOR_GRAPHS = "2022.1.2"  # with 2022.1.1, a large model's graph is reported to replay wrong values
# Intel advises these for Arc. They cost nothing, and are reported to cure hangs and to let a graph record oneCCL.
_THRESHOLDS = {
    "CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD": "4294967296",
    "CCL_SYCL_REDUCE_SCATTER_SIMPLE_THRESHOLD": "4294967296",
    "CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD": "4294967296",
    "CCL_SYCL_ALLTOALL_TMP_BUF": "1",
}


def import_ccl() -> None:
    """Importing oneccl-bind-pt is what registers "ccl" with torch."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Cannot load xpu CCL")  # or it would go on, for CPU tensors alone
        try:
            importlib.import_module("oneccl_bindings_for_pytorch")
        except (ImportError, OSError, RuntimeError, UserWarning) as error:
            raise CollectiveError(f"oneccl-bind-pt cannot be imported ({error})") from error


class IntelCollective(TorchCollective):
    """oneCCL keeps its handles to a peer's memory, and hangs if that memory was freed, as `empty_cache` does.

    So eager calls go through one buffer that is never freed. A graph's tensors need none: its pool keeps them.
    A started sum needs a buffer to itself until it is awaited, and those are never freed either. They are made after
    the cache, and hold one hidden state for each token of a step, which `sizing.working_bytes` leaves room for.
    """

    def __init__(self, name: str, store: Store, wiring: Wiring, progress: ProgressPage) -> None:
        set_ccl_variables(wiring, **_THRESHOLDS)
        if name == "ccl":
            import_ccl()
        else:
            load_plugin()
        super().__init__(name, store, wiring, progress)
        if name == "xccl":
            self.graph_obstacle = _xccl_graph_obstacle()
        self._buffer: Tensor | None = None
        self._spare_buffers: list[Tensor] = []  # for started sums, the largest last

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if _is_recording(tensor):
            return super().all_reduce(tensor)
        total, buffer = tensor.contiguous(), self._buffer_for(tensor)
        with self._counted():
            for piece in total.view(-1).split(len(buffer)):
                staged = buffer[: len(piece)].copy_(piece)
                dist.all_reduce(staged)
                piece.copy_(staged)
        return total

    def start_all_reduce(self, tensor: Tensor) -> StartedSum:
        spares, total = self._spare_buffers, tensor.contiguous()
        if spares and len(spares[-1]) >= total.nbytes:
            buffer = spares.pop()
        else:  # start-up tries the largest chunk first, so this is rare
            buffer = _lasting_buffer(total.nbytes + -total.nbytes % _BUFFER_STEP_BYTES, total.device)
        wait = self._start(buffer[: total.nbytes].view(total.dtype).view(total.shape).copy_(total))

        def wait_and_release() -> Tensor:
            total.copy_(wait())
            bisect.insort(spares, buffer, key=len)
            return total

        return wait_and_release

    def all_gather(self, tensor: Tensor) -> Tensor:
        if _is_recording(tensor):
            return super().all_gather(tensor)
        own = _as_words(tensor).reshape(-1)
        gathered, buffer = own.new_empty(self.world_size, len(own)), self._buffer_for(own)
        width = len(buffer) >> self.world_size.bit_length()  # room for one piece to send, and one from each rank
        with self._counted():
            for piece, place in zip(own.split(width), gathered.split(width, 1), strict=True):
                received = buffer[width : width + place.numel()]
                gather_into(received, buffer[: len(piece)].copy_(piece))
                place.copy_(received.view(place.shape))
        return gathered.view(tensor.dtype).view(self.world_size, *tensor.shape)

    def _buffer_for(self, tensor: Tensor) -> Tensor:
        if self._buffer is None:
            self._buffer = _lasting_buffer(BUFFER_BYTES, tensor.device)
        return self._buffer.view(tensor.dtype)


def _lasting_buffer(num_bytes: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # so that it can be written in either mode
        return torch.empty(num_bytes, dtype=torch.uint8, device=device)


def _as_words(tensor: Tensor) -> Tensor:
    """The same bits. Not every release of oneCCL has kernels for int64, and its other path blocks the host."""
    if tensor.dtype != torch.int64:
        return tensor
    # A single element counts as contiguous with any stride, and only a stride of 1 can be viewed as another type.
    return tensor.contiguous().unsqueeze(-1).view(torch.int32).view(-1)


def _is_recording(tensor: Tensor) -> bool:
    ask = getattr(torch.get_device_module(tensor.device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def _xccl_graph_obstacle() -> str | None:
    if Version(str(torch.__version__)).release < Version(_TORCH_FOR_GRAPHS).release:
        return f"a graph cannot record xccl before torch {_TORCH_FOR_GRAPHS}"
    version = next((each.version for each in metadata.distributions(name="oneccl")), None)
    if version and Version(version) < Version(_ONECCL_FOR_GRAPHS):
        return f"oneCCL {version} can replay wrong sums (`xpuray doctor` gives the command that updates it)"
    # With any of these, oneCCL drives a collective from the host.
    if (algorithm := os.environ.get("CCL_ALLREDUCE") or "topo") != "topo":
        return f"a graph cannot record xccl with CCL_ALLREDUCE={algorithm}"
    switches = ("CCL_ENABLE_SYCL_KERNELS", "CCL_TOPO_P2P_ACCESS")
    return next((f"a graph cannot record xccl with {name}=0" for name in switches if os.environ.get(name) == "0"), None)
