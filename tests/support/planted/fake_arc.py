"""Makes CPU ranks behave as Arc cards under xccl are reported to. gloo carries the data between the processes.

Always planted: a large sum fails without Intel's thresholds, a buffer that is freed leaves a stale handle, and int64 or
a broadcast leaves the fast path. Where the real library would hang or block, this one raises. ARC_FAULT adds a fault.
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.devices import CardLike

LARGE_BYTES = 4096
FAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int32)


class Card(CardLike):
    def __init__(self):
        self.mode = "eager"
        self.has_model = False
        self.shared = []  # the memory that peers hold handles to; a graph's pool is never freed
        self.has_stale_handle = False

    def release_memory(self):
        self.has_stale_handle |= any(each.expired() for each in self.shared)

    def capture(self, compute):
        compute()
        self.release_memory()  # as torch does before it records
        modes = iter(["recording"])

        def compute_in_graph():
            self.mode = next(modes, "replay")
            try:
                return compute()
            finally:
                self.mode = "eager"

        return super().capture(compute_in_graph)


CARD = Card()


class ProcessGroupXCCL(dist.ProcessGroup):
    class Options:
        pass

    def __init__(self, store, rank, size, options=None):
        super().__init__(rank, size)
        self.own = rank
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=120))
        self.has_replayed = False

    def allreduce(self, tensors, options):
        [tensor] = tensors
        self._admit(tensor)
        if tensor.nbytes > int(os.environ.get("CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD", LARGE_BYTES)):
            raise RuntimeError("zeMemOpenIpcHandle failed")
        if CARD.mode == "recording" and self._has("refuses_recording"):
            raise RuntimeError("this algorithm cannot be recorded")
        self.gloo.allreduce([tensor]).wait()
        if CARD.mode == "replay" and self._has("replays_garbage"):
            tensor.copy_(tensor.roll(1, -1) * 100)
        if CARD.mode == "eager" and self.has_replayed and self._has("nan_after_replay"):
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
        self.has_replayed |= CARD.mode == "replay" and self._has("nan_after_replay")
        return _done(tensor)

    def _allgather_base(self, output, tensor, options):
        self._admit(output, tensor)
        self.gloo.allgather([list(output.view(-1, len(tensor)))], [tensor]).wait()
        return _done(output)

    all_gather_single = _allgather_base

    def broadcast(self, tensors, options):
        raise RuntimeError("a broadcast blocks the host")

    def _has(self, fault):
        """On rank 1 alone. With "_in_model", only the model's own graphs have it."""
        return self.own == 1 and os.environ.get("ARC_FAULT") in (fault, CARD.has_model and f"{fault}_in_model")

    def _admit(self, *tensors):
        if CARD.has_stale_handle:
            raise RuntimeError("a page fault on a stale handle")
        for tensor in tensors:
            if tensor.dtype not in FAST_DTYPES or not tensor.is_contiguous():
                raise RuntimeError(f"no kernel takes this tensor of {tensor.dtype}")
            if CARD.mode == "eager":
                CARD.shared.append(StorageWeakRef(tensor.untyped_storage()))


def _done(tensor):
    future = torch.futures.Future()
    future.set_result([tensor])
    return _create_work_from_future(future)


def install():
    from xpuray_worker.distributed import intel, selection
    from xpuray_worker.engine import rank, startup

    load_model = startup.load_model

    def noting_load_model(*arguments, **keywords):
        CARD.has_model = True
        return load_model(*arguments, **keywords)

    startup.load_model = noting_load_model
    rank.open_device = lambda kind, index: CARD
    selection.LIBRARIES["cpu"] = ("xccl",)
    intel.BUFFER_BYTES = 1 << 14  # so that the tiny models' larger tensors go in pieces
    intel._TORCH_FOR_GRAPHS = intel._ONECCL_FOR_GRAPHS = "0"
    torch.cpu.is_current_stream_capturing = lambda: CARD.mode != "eager"
    dist.distributed_c10d._XCCL_AVAILABLE = True
    dist.distributed_c10d.ProcessGroupXCCL = ProcessGroupXCCL
