"""On the PYTHONPATH of a server under test, this lets `tests.support.faults` plant faults in its ranks."""

import contextlib
import ctypes
import importlib.util
import os
import signal
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ.get("PLANTED_FAULTS", ""))
SPIN_CYCLES = 120_000_000_000  # about a minute at 2 GHz


def take(moment):
    """The fault that waits for this rank at this moment. It strikes once."""
    order = FOLDER / f"{moment}-{os.environ['RANK']}"
    if not order.exists():
        return None
    fault = order.read_text()
    order.unlink()
    return fault


def strike(fault):
    import torch

    if fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    elif fault == "hold_the_gil":
        while True:
            ctypes.PyDLL(None).sleep(600)
    elif fault == "exception":
        raise ArithmeticError("planted")
    elif fault == "out_of_memory":
        torch.empty(1 << 50, dtype=torch.uint8)
    elif fault == "spin_the_device":
        torch.cuda._sleep(SPIN_CYCLES)


def plant():
    from xpuray_worker import rank
    from xpuray_worker.collectives.distributed import TorchCollective
    from xpuray_worker.models.llama import Llama

    forward, logits, all_reduce, start_runner = (
        Llama.forward,
        Llama.logits,
        TorchCollective.all_reduce,
        rank.start_runner,
    )
    skips = []

    def faulty_forward(self, token_ids, batch, caches):
        is_mid_prefill = any(length > count > 1 for length, count in lengths(batch))
        fault = take("prefill" if is_mid_prefill else "step")
        skips.extend([True] if fault == "skip_a_collective" else [])
        strike(fault)
        if (deadly := FOLDER / "deadly-token").exists() and int(deadly.read_text()) in token_ids:
            strike("exception")
        return forward(self, token_ids, batch, caches)

    def lengths(batch):
        return zip(batch.host_context_lens or [], batch.host_query_lens, strict=False)

    def faulty_logits(self, hidden):
        """Unlike the forward pass, this is outside the graphs."""
        with contextlib.suppress(FileNotFoundError):
            time.sleep(float((FOLDER / f"slow-{os.environ['RANK']}").read_text()))
        fault, values = take("logits"), logits(self, hidden)
        strike(fault)
        if fault == "nan":
            values[0, 5] = float("nan")
        return values

    def faulty_all_reduce(self, tensor):
        return tensor if skips and skips.pop() else all_reduce(self, tensor)

    def faulty_start_runner(*arguments):
        strike(take("start"))
        return start_runner(*arguments)

    Llama.forward, Llama.logits, TorchCollective.all_reduce = faulty_forward, faulty_logits, faulty_all_reduce
    rank.start_runner = faulty_start_runner


class AfterTheRankIsImported:
    def find_spec(self, name, path, target=None):
        if name != "xpuray_worker.rank":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_plant(module):
            execute(module)
            sys.modules["xpuray_worker"].rank = module
            plant()

        spec.loader.exec_module = execute_and_plant
        return spec


if "PLANTED_FAULTS" in os.environ and "RANK" in os.environ:
    sys.meta_path.insert(0, AfterTheRankIsImported())
