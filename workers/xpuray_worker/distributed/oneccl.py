"""oneCCL for ranks on the CPU, through its C API."""

import ctypes
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from xpuray_worker.distributed.ccl_environment import C_API, library_folder, set_ccl_variables
from xpuray_worker.distributed.interface import Collective, CollectiveError
from xpuray_worker.protocol.messages import Wiring
from xpuray_worker.protocol.progress import ProgressPage

INSTALL = "pip install 'xpuray[oneccl]'"

# The wheels have no usable run path, so each library is loaded before those that need it.
_LIBRARIES = (
    *("libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so", "libur_loader.so.0", "libsycl.so.9"),
    *(C_API, "libccl.so.1", "libccl_legacy_cpu.so"),
)
_VARIABLES = {
    "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
    # A worker thread that spins for a core of its own turns microseconds into scheduler ticks.
    "CCL_WORKER_OFFLOAD": "0",
    "CCL_YIELD": "sched_yield",
    "CCL_LOG_LEVEL": "error",
}
_DTYPES = {torch.int32: 2, torch.int64: 4, torch.float32: 7}
_BYTE = 1
_SUM = 0
_ID_KEY = "oneccl-id"


class _UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 4096),)


# The last two arguments of a collective are the communicator and a stream. With no stream, the call blocks.
_SIGNATURES = {
    "onecclGetUniqueId": (POINTER(_UniqueId),),
    "onecclCommInitRank": (POINTER(c_void_p), c_size_t, _UniqueId, c_int),
    "onecclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "onecclAllGather": (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
    "onecclCommDestroy": (c_void_p,),
}


def is_installed() -> bool:
    folder = library_folder()
    return folder is not None and all((folder / name).exists() for name in _LIBRARIES)


def _load(folder: Path) -> ctypes.CDLL:
    try:
        api = {name: ctypes.CDLL(str(folder / name)) for name in _LIBRARIES}[C_API]
        for name, arguments in _SIGNATURES.items():
            getattr(api, name).argtypes = arguments
    except (OSError, AttributeError) as error:
        raise CollectiveError(f"oneCCL cannot be loaded: {error}") from error
    return api


class OneCCLCollective(Collective):
    """A call whose peer has died never returns, and cannot be aborted. The supervisor then kills the rest."""

    name = "oneccl"
    graph_obstacle = "a graph cannot record oneccl"

    def __init__(self, store: Store, wiring: Wiring, progress: ProgressPage) -> None:
        self.progress = progress
        self.rank = wiring.rank
        self.world_size = wiring.world_size
        if (folder := library_folder()) is None:
            raise CollectiveError(f"rank 0 has oneCCL and the host of rank {self.rank} does not. Run `{INSTALL}` there")
        set_ccl_variables(wiring, **_VARIABLES)
        self._api = _load(folder)
        self._communicator = c_void_p()
        unique_id = _UniqueId()
        if self.rank == 0:
            self._check("onecclGetUniqueId", byref(unique_id))
            store.set(_ID_KEY, bytes(unique_id).hex())
        else:
            unique_id = _UniqueId.from_buffer_copy(bytes.fromhex(store.get(_ID_KEY).decode()))
        self._call("onecclCommInitRank", byref(self._communicator), self.world_size, unique_id, self.rank)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        # oneCCL truncates bfloat16 sums where it should round them.
        staged = (tensor.float() if tensor.is_floating_point() else tensor).contiguous()
        address, dtype = staged.data_ptr(), _DTYPES[staged.dtype]
        self._call("onecclAllReduce", address, address, staged.numel(), dtype, _SUM, self._communicator, None)
        return staged.to(tensor.dtype)

    def all_gather(self, tensor: Tensor) -> Tensor:
        own = tensor.contiguous()
        gathered = own.new_empty(self.world_size, *own.shape)
        self._call("onecclAllGather", own.data_ptr(), gathered.data_ptr(), own.nbytes, _BYTE, self._communicator, None)
        return gathered

    def close(self) -> None:
        self._check("onecclCommDestroy", self._communicator)

    def _call(self, function: str, *arguments: object) -> None:
        self.progress.enter_collective()
        self._check(function, *arguments)
        self.progress.leave_collective()

    def _check(self, function: str, *arguments: object) -> None:
        if code := getattr(self._api, function)(*arguments):
            raise CollectiveError(f"{function} failed with code {code}. CCL_LOG_LEVEL=info makes oneCCL say more")
