"""Stand-ins for the process groups that need an Intel GPU. All of torch.distributed above them is the real thing.

They follow `src/xccl/ProcessGroupXCCL.cpp` of intel/torch-xpu-ops, and tag v2.8.0+xpu of intel/torch-ccl
(`csrc/init.cpp`, `ProcessGroupCCL.cpp`, `utils.cpp`, `gpu/dpcpp_ccl.cpp`). One process plays one rank, and each
other rank r is taken to pass a tensor full of r + 1.
"""

import os
import sys
import types
from datetime import timedelta
from importlib.machinery import ModuleSpec

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

CCL_MODULE = "oneccl_bindings_for_pytorch"
DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.bool}
DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class _OverOneCCL(dist.ProcessGroup):
    def __init__(self, store, rank, size):
        assert isinstance(store, dist.Store) and 0 <= rank < size
        super().__init__(rank, size)
        self.own, self.ranks = rank, range(size)
        self.environ = None
        self.calls = []

    def allreduce(self, tensors, options):
        [tensor] = tensors
        assert options.reduceOp == dist.ReduceOp.SUM
        return self._finish("allreduce", tensor, self._of_all_ranks(tensor).sum(0))

    def _allgather_base(self, output, tensor, options):
        if output.dtype != tensor.dtype or output.numel() != len(self.ranks) * tensor.numel():
            raise ValueError("the output must have the input's type, and world_size times its size")
        return self._finish("allgather", output, self._of_all_ranks(tensor).view_as(output))

    all_gather_single = _allgather_base

    def _of_all_ranks(self, tensor):
        self._require(tensor)
        return torch.stack([tensor if rank == self.own else torch.full_like(tensor, rank + 1) for rank in self.ranks])

    def _require(self, tensor):
        if tensor.is_sparse or not tensor.is_contiguous() or tensor.dtype not in DTYPES:
            raise ValueError("a tensor must be dense, contiguous and of a type that oneCCL has")

    def _finish(self, call, output, values):
        self._require(output)
        if self.environ is None:  # the communicator is made by the first collective
            self.environ = dict(os.environ)
            if self.environ.get("CCL_ATL_TRANSPORT") != "ofi" or self.environ.get("CCL_PROCESS_LAUNCHER") != "none":
                raise RuntimeError("oneCCL looks for an MPI launcher")
            assert 0 <= int(self.environ["CCL_LOCAL_RANK"]) < int(self.environ["CCL_LOCAL_SIZE"]) <= len(self.ranks)
        self.calls.append((call, output.dtype))
        output.copy_(values)
        future = torch.futures.Future()
        future.set_result([output])
        return _create_work_from_future(future)


class ProcessGroupXCCL(_OverOneCCL):
    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_name", "is_high_priority_stream")

    def __init__(self, store, rank, size, options=None):
        """Releases since 2025 set none of oneCCL's variables."""
        super().__init__(store, rank, size)


def _create_ccl(store, rank, size, timeout):
    assert isinstance(timeout, timedelta)
    os.environ["CCL_PROCESS_LAUNCHER"] = "none"
    os.environ["CCL_LOCAL_RANK"] = os.environ.get("LOCAL_RANK", str(rank))
    os.environ["CCL_LOCAL_SIZE"] = os.environ.get("LOCAL_WORLD_SIZE", str(size))
    return _OverOneCCL(store, rank, size)


def install_xccl(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "_XCCL_AVAILABLE", True)
    monkeypatch.setattr(dist.distributed_c10d, "ProcessGroupXCCL", ProcessGroupXCCL, raising=False)


def install_ccl(monkeypatch, on_import=lambda: None):
    """torch knows nothing of "ccl" until the module is imported."""
    for table in ("_plugins", "backend_list", "backend_capability", "backend_type_map", "default_device_backend_map"):
        monkeypatch.setattr(dist.Backend, table, getattr(dist.Backend, table).copy())
    monkeypatch.setitem(sys.modules, CCL_MODULE, None)  # so that the undoing forgets the import
    del sys.modules[CCL_MODULE]

    def execute(_):
        dist.Backend.register_backend("ccl", _create_ccl, False, ["xpu", "cpu"])
        on_import()

    loader = types.SimpleNamespace(create_module=lambda _: None, exec_module=execute)
    finder = types.SimpleNamespace(find_spec=lambda name, *_: ModuleSpec(name, loader) if name == CCL_MODULE else None)
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
