"""On the PYTHONPATH of a server under test, this lets `tests.support.faults` plant faults in its ranks."""

import contextlib
import ctypes
import importlib.util
import itertools
import os
import signal
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ.get("PLANTED_FAULTS", ""))
CLOCK_HZ = 1_980_000_000  # of an H100 or H200
SPIN_CYCLES = 200 * CLOCK_HZ
LONG_STEP_TOKENS = 300
LONGEST_WIDE_DELAY_S = 1.0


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

    if fault in ("SIGKILL", "SIGSTOP", "SIGSEGV"):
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


def kill_the_waiting_peer(collective, progress_folder):
    """Rank 0 of two holds back from an all-reduce until rank 1 is inside it."""
    from xpuray_worker.protocol.progress import read_progress

    while read_progress(progress_folder, 1).collectives_entered <= collective.progress.collectives_entered:
        time.sleep(0.01)
    time.sleep(0.2)
    os.kill(int((FOLDER / "pid-1").read_text()), signal.SIGKILL)


def plant():
    from xpuray_worker.distributed.oneccl import OneCCLCollective
    from xpuray_worker.distributed.torch_collective import TorchCollective
    from xpuray_worker.engine import rank
    from xpuray_worker.layers.model import Model
    from xpuray_worker.running.decoding import Decoder
    from xpuray_worker.running.runner import Runner

    if "ARC_FAULT" in os.environ:
        sys.path.append(str(Path(__file__).parents[3]))
        importlib.import_module("tests.support.planted.fake_arc").install()

    forward, verify, logits = Model.forward, Decoder.verify, Runner._logits
    start_runner, offer_stacks = rank.start_runner, rank.offer_stacks
    for_the_next_sum, progress_folders, gibberish = [], [], []

    def faulty_forward(self, token_ids, batch, *rest):
        is_mid_prefill = any(length > count > 1 for length, count in lengths(batch))
        fault = take("prefill" if is_mid_prefill else "step")
        for_the_next_sum.extend([fault] if fault in ("skip_a_collective", "kill_the_waiting_peer") else [])
        strike(fault)
        if (deadly := FOLDER / "deadly-token").exists() and int(deadly.read_text()) in token_ids:
            strike("exception")
        if len(token_ids) > LONG_STEP_TOKENS:
            rest = (*rest[:-1], faulty_layers(rest[-1], len(self.cache_shapes), token_ids))
        return forward(self, token_ids, batch, *rest)

    def faulty_layers(on_layer, num_layers, token_ids):
        """In a long step, each layer can be slowed by some seconds a token, and the middle one can be struck."""
        layers = itertools.count()

        def after_a_layer():
            if (slow := FOLDER / f"slow-layers-{os.environ['RANK']}").exists():
                delay_s = float(slow.read_text()) * len(token_ids)
                sys.modules["torch"].cuda._sleep(int(delay_s * CLOCK_HZ)) if token_ids.is_cuda else time.sleep(delay_s)
            if next(layers) == num_layers // 2 and (fault := take("layer")):
                (FOLDER / "struck").write_text(str(time.time()))
                strike(fault)
            on_layer()

        return after_a_layer

    def lengths(batch):
        return zip(batch.host_context_lens or [], batch.host_query_lens, strict=False)

    def spoil(values, width):
        """A rank's shard of the logits, outside the graphs. A delay is for each token, or drafts outrun it."""
        with contextlib.suppress(FileNotFoundError):
            delay_s = float((FOLDER / f"slow-{os.environ['RANK']}").read_text())
            time.sleep(min(width * delay_s, max(delay_s, LONGEST_WIDE_DELAY_S)))
        strike(fault := take("logits"))
        if fault == "nan":
            values[0, 5] = float("nan")
        gibberish.extend([fault] if fault == "gibberish" else [])
        return values.copy_(10 * values.flip(-1)) if gibberish else values  # large enough to drown the other shards

    def faulty_verify(self, step):
        hidden = verify(self, step)
        spoil(self.logits[: len(hidden)], step.width)
        return hidden

    def faulty_logits(self, *arguments):
        return spoil(logits(self, *arguments), 1)

    def faulty(all_reduce):
        def faulty_all_reduce(self, tensor):
            """A file named after a collective and a rank holds a fault that strikes in every group."""
            standing = FOLDER / f"{self.name}-{self.rank}"
            fault = for_the_next_sum.pop() if for_the_next_sum else standing.exists() and standing.read_text()
            if fault == "skip_a_collective":
                return tensor
            if fault == "kill_the_waiting_peer":
                kill_the_waiting_peer(self, progress_folders[0])
            elif fault == "hang":
                time.sleep(3600)
            total = all_reduce(self, tensor)
            return total + 1 if fault == "wrong" else total

        return faulty_all_reduce

    def faulty_start_runner(config, device, collective, report, *rest):
        def faulty_report(loading):
            report(loading)
            if loading.phase == "weights":
                strike(take("start"))

        return start_runner(config, device, collective, faulty_report, *rest)

    def noting_offer_stacks(folder, own_rank):
        progress_folders.append(folder)
        (FOLDER / f"pid-{own_rank}").write_text(str(os.getpid()))
        offer_stacks(folder, own_rank)

    Model.forward, Decoder.verify, Runner._logits = faulty_forward, faulty_verify, faulty_logits
    rank.start_runner, rank.offer_stacks = faulty_start_runner, noting_offer_stacks
    for collective in (TorchCollective, OneCCLCollective):
        collective.all_reduce = faulty(collective.all_reduce)


class AfterTheRankIsImported:
    def find_spec(self, name, path, target=None):
        if name != "xpuray_worker.engine.rank":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_plant(module):
            execute(module)
            sys.modules["xpuray_worker.engine"].rank = module
            plant()

        spec.loader.exec_module = execute_and_plant
        return spec


if "PLANTED_FAULTS" in os.environ and "RANK" in os.environ:
    sys.meta_path.insert(0, AfterTheRankIsImported())
