"""A model of one stream's speed on 1, 2, 4 and 8 cards, from measurements on one.

    python -m benchmarks.scaling > scaling.txt
    python -m benchmarks.scaling --from scaling.txt

It runs one rank's real shard or stage, in sym_int4 with random weights and no drafts, beside a stand-in collective.
Each collective is then charged the latency and bandwidth that owners measured on two B70s, scaled to more cards as
`xpuray plan` does, and each hand-off what `xpuray plan` assumes. So the `plan` columns test its formula for a card's
work and for the overlap, and not its link. Where a link cannot be recorded, tensor-parallel decodes are eager.

It prints each measurement as a JSON line, and then the tables. Kernels compile in parallel, on a few layers of each
shard. After that one rank at a time is loaded and timed.
"""

import argparse
import gc
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from benchmarks.floors import copy_bytes_s, median_ms
from benchmarks.scaling_model import CARD_BYTES, QUANTIZATION, Record, tables
from benchmarks.scaling_rank import Rank, StandIn, Timer, build_rank
from benchmarks.shapes import SHAPES
from xpuray.hardware.cards import resolve_device
from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.ops.interface import Kernels
from xpuray_worker.config import DeviceKind, EngineConfig
from xpuray_worker.device import open_device
from xpuray_worker.models import read_architecture
from xpuray_worker.models.split import stages_of
from xpuray_worker.protocol.messages import Sampling, Submit
from xpuray_worker.scheduling.scheduler import Scheduler
from xpuray_worker.scheduling.splitting import choose_split

_FEW_LAYERS = 4  # a hybrid's layers repeat after so many
_COMPILING_SHARE = 0.6  # of the time limit
_READY, _DONE = "ready", "done"


class Options(NamedTuple):
    device: DeviceKind
    cards: list[int]
    prompt: int
    chunk: int
    runs: int


class Worker:
    """Measures the ranks that have one shape and tensor-parallel size, and so the same kernels."""

    def __init__(self, options: Options, name: str, shape: dict[str, Any], tp: int) -> None:
        self._options = options
        self._name = name
        self._shape = shape
        self._tp = tp
        self._pipelines = [count for count in options.cards if count > 1 and tp == 1]

    def __str__(self) -> str:
        return f"{self._name} at TP {self._tp}"

    def compile(self) -> None:
        layers = min(_FEW_LAYERS, self._shape["num_hidden_layers"])
        rank, _ = self._build(self._shape | {"num_hidden_layers": layers}, 1, is_last=True)
        timer = Timer(rank, self._options.prompt, 1)
        for chunk in {self._chunk(rank, pp) for pp in (1, *self._pipelines)}:
            timer.prefill(chunk)
        timer.decode()
        if self._tp > 1:
            timer.halves(self._options.chunk)

    def jobs(self) -> list[tuple[int, bool]]:
        """The number of stages, and whether it is the last or the first."""
        return [(1, True), *((pp, is_last) for pp in self._pipelines for is_last in (False, True))]

    def measure(self, pp: int, is_last: bool) -> Iterator[Record]:
        began, options = time.monotonic(), self._options
        rank, layers = self._build(self._shape, pp, is_last=is_last)
        key = {"shape": self._name, "tp": self._tp, "pp": pp, "is_last": is_last}
        timer, chunk = Timer(rank, options.prompt, options.runs), self._chunk(rank, pp)
        sizes = {"layers": layers, "prompt": options.prompt, "chunk": chunk, "load_s": round(time.monotonic() - began)}
        yield key | sizes | timer.prefill(chunk) | timer.decode()
        if self._tp > 1:
            yield key | timer.halves(chunk)

    def _build(self, shape: dict[str, Any], pp: int, *, is_last: bool) -> tuple[Rank, list[int]]:
        options, architecture, length = self._options, read_architecture(shape), self._options.prompt + 64
        config = EngineConfig(
            model=self._name,
            device=options.device,
            quantization=QUANTIZATION,
            pipeline_parallel_size=pp,
            max_model_len=length,
            max_num_seqs=1,
            max_num_batched_tokens=options.chunk,
            block_size=64,
            num_gpu_blocks_override=length // 64 + 8,
        )
        split = choose_split(config.replace(device="xpu"), architecture, [CARD_BYTES] * (pp * self._tp))
        device = open_device(options.device, 0)  # a new one, as a pool whose graphs are gone cannot be used again
        rank = build_rank(config, architecture, split, 0 if is_last else pp - 1, StandIn(self._tp), device)
        return rank, [len(layers) for layers in stages_of(split)]

    def _chunk(self, rank: Rank, pp: int) -> int:
        """As the scheduler cuts this prompt."""
        scheduler = Scheduler(replace(rank.capacity, num_stages=pp), prefix_caching=False)
        scheduler.submit(Submit(0, [0] * self._options.prompt, Sampling(max_tokens=1)))
        plan = scheduler.plan()
        assert plan is not None
        return plan.counts[0]


def measure_rates(kind: DeviceKind) -> Iterator[Record]:
    """Of a large copy, a large matmul, and the host's launch of one of our kernels."""
    device, is_cpu = open_device(kind, 0), kind == "cpu"
    size, backend = 64 if is_cpu else 8192, load_backend("reference" if is_cpu else "triton", device.torch_device)
    square = torch.randn(size, size, device=device.torch_device).bfloat16()
    row, weight, norm = square[:1], square[1], Kernels.all_from(backend).norm
    rates = {
        "bytes_s": copy_bytes_s(device, 1 << 20 if is_cpu else 1 << 29),
        "matmul_flops_s": 2e3 * size**3 / median_ms(lambda: torch.nn.functional.linear(square, square), device),
        "launch_s": median_ms(lambda: norm.rms_norm(row, weight, 1e-6), device, 200) / 1e3,
    }
    yield {"rates": {"device": device.name, "kind": kind} | {name: float(f"{x:.4g}") for name, x in rates.items()}}


@torch.inference_mode()
def _work(worker: Worker | None, kind: DeviceKind, parent: Connection) -> None:
    """Without a worker it measures the device's rates. A part that fails is reported, and the next one is tried."""

    def attempt(what: str, run: Callable[[], Iterator[Record] | None]) -> None:
        try:
            for record in run() or ():
                parent.send(record)
        except Exception:
            parent.send({"failed": what, "error": traceback.format_exc()[-700:]})
        gc.collect()
        open_device(kind, 0).release_memory()

    torch.set_num_threads(1)
    if worker:
        attempt(f"compiling {worker}", worker.compile)
    parent.send(_READY)
    parent.recv()
    for pp, is_last in worker.jobs() if worker else ():
        assert worker
        attempt(f"{worker}, {pp} stages", partial(worker.measure, pp, is_last))
    if not worker:
        attempt("the rates", partial(measure_rates, kind))
    parent.send(_DONE)


def measure(options: Options, shapes: list[str], limit_s: float) -> Iterator[Record]:
    began, context = time.monotonic(), multiprocessing.get_context("spawn")
    sizes = sorted({1, *options.cards})
    children = []
    for worker in [None, *(Worker(options, name, SHAPES[name], tp) for name in shapes for tp in sizes)]:
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(worker, options.device, theirs), daemon=True)
        process.start()
        theirs.close()
        children.append((worker, process, ours))

    def until(word: str, end_s: float, worker: Worker | None, process: Any, pipe: Connection) -> Iterator[Record]:
        with suppress(EOFError, OSError):
            while pipe.poll(max(0.0, began + end_s - time.monotonic())):
                if (message := pipe.recv()) == word:
                    return
                yield message
        process.kill()
        process.join()
        yield {"failed": str(worker or "the rates"), "error": f"it ended, or ran out of time, before it was {word}"}

    for child in children:
        yield from until(_READY, _COMPILING_SHARE * limit_s, *child)
    yield {"compiled_after_s": round(time.monotonic() - began)}
    for worker, process, pipe in children:
        if process.is_alive():
            pipe.send("go")
            yield from until(_DONE, limit_s, worker, process, pipe)
            process.kill()
            process.join()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3.5-27b", "qwen2.5-32b"])
    parser.add_argument("--cards", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--prompt", type=int, default=8192, help="tokens, which are also the context of the decode")
    parser.add_argument("--chunk", type=int, default=2048, help="the most tokens in a step")
    parser.add_argument("--runs", type=int, default=3, help="a figure is their median")
    parser.add_argument("--device", choices=("auto", "cpu"), default="auto")
    parser.add_argument("--time-limit", type=float, default=1800, help="seconds, after which the tables come anyway")
    parser.add_argument("--from", dest="source", type=Path, help="only work out the tables, from an earlier output")
    arguments = parser.parse_args(argv)
    if arguments.source:
        records = [json.loads(line) for line in arguments.source.read_text().splitlines() if line.startswith("{")]
    else:
        options = Options(
            resolve_device(arguments.device), arguments.cards, arguments.prompt, arguments.chunk, arguments.runs
        )
        records = []
        for record in measure(options, arguments.shapes, arguments.time_limit):
            print(json.dumps(record, separators=(",", ":")), flush=True)
            records.append(record)
    print("\n".join(tables(records)))
    return any("failed" in record for record in records)


if __name__ == "__main__":
    sys.exit(main())
