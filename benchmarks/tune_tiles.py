"""Times candidate tiles for the Triton kernels on a GPU, at the Llama-3.1-8B shape in bfloat16.

    python benchmarks/tune_tiles.py

Times are microseconds a call, from graph replays over several layers' worth of data. A star marks the tile in
`xpuray_kernels/backends/triton/tiles.py`, and `error` is the largest difference from the reference backend.
"""

import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, replace
from functools import partial

import torch

from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.triton.backend import TritonBackend
from xpuray_kernels.ops.interface import Batch, CacheShape, SamplingInputs

HEADS, KV_HEADS, HEAD, BLOCK, HIDDEN, MLP, VOCABULARY, DTYPE = 32, 8, 128, 64, 4096, 14336, 128_256, torch.bfloat16
DEVICE = torch.accelerator.current_accelerator()
# sequences, new tokens, context
STEPS = {
    "decode": [(1, 1, 640), (1, 1, 20480), (32, 1, 1150), (256, 1, 1150)],
    "prefill": [(1, 2048, 2048), (1, 2048, 20480)],
}
# rows, keys, warps, stages. Reading the page table takes stages too, so it needs 5 to buffer two tiles.
CANDIDATES = {
    "decode": [(16, 64, 4, 3), (16, 64, 4, 5), (16, 64, 2, 3), (16, 32, 2, 5), (16, 128, 4, 3), (16, 64, 4, 1)],
    "prefill": [
        (128, 64, 8, 3), (128, 64, 8, 5), (64, 64, 4, 3), (64, 64, 4, 5), (128, 128, 8, 3), (128, 128, 8, 5),
        (256, 64, 16, 5),
    ],
}  # fmt: skip
SPLITS = [(1056, 16), (1056, 132), (528, 66), (2112, 132)]  # decode_programs, max_splits


def tuned(**changes):
    return TritonBackend(DEVICE, replace(TritonBackend(DEVICE).tiles, **changes))


def with_tile(kind, sizes):
    changes = dict(zip(("rows", "keys", "warps", "stages"), sizes, strict=True))
    return tuned(**{kind: replace(getattr(tuned().tiles, kind), **changes)})


def random(*shape):
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def time_us(calls):
    module = torch.get_device_module(DEVICE)
    calls[0]()
    graph = module.CUDAGraph() if DEVICE.type == "cuda" else module.XPUGraph()
    with module.graph(graph):
        for call in calls:
            call()
    best = float("inf")
    for _ in range(3):
        module.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            graph.replay()
        module.synchronize()
        best = min(best, time.perf_counter() - start)
    return best * 1e6 / (10 * len(calls))


def make_step(backend, sequences, count, length):
    """The same query, cache contents and batch for every backend."""
    torch.manual_seed(0)
    pages = sequences * -(-length // BLOCK)
    cache = backend.allocate_cache(CacheShape(KV_HEADS, HEAD, DTYPE), pages, BLOCK, DEVICE)
    slots = torch.arange(pages * BLOCK, device=DEVICE)
    backend.write_cache(random(len(slots), KV_HEADS, HEAD), random(len(slots), KV_HEADS, HEAD), cache, slots)
    tables = torch.randperm(pages, device=DEVICE).int().view(sequences, -1)
    starts = torch.arange(sequences + 1, device=DEVICE).int() * count
    tokens, lengths = slots[: sequences * count], torch.full_like(starts[1:], length)
    decodes = sequences if count == 1 else 0
    batch = Batch(tokens, tokens, tables, starts, lengths, decodes, [count] * sequences, [length] * sequences)
    return random(len(tokens), HEADS, HEAD), cache, batch, HEAD**-0.5, None


def attention_table(kind, candidates):
    """Prints a row for each (label, backend), and gives the backend that is quickest over all the steps."""
    cases = []
    for step in STEPS[kind]:
        query, cache, *rest = make_step(tuned(), *step)
        # Enough layers that the keys come from memory and not from the L2 cache.
        layers = min(32, 2 + (200 << 20) // cache.keys.nbytes) if kind == "decode" else 2
        caches = [replace(cache, keys=cache.keys.clone(), values=cache.values.clone()) for _ in range(layers)]
        cases.append((query, caches, rest, ReferenceBackend().attend(*make_step(ReferenceBackend(), *step))))
    print(f"\n{kind:34}" + "".join(f"{'x'.join(map(str, step)):>24}" for step in STEPS[kind]) + "   error")
    costs = {}
    for label, backend in candidates:
        cells, error, cost = "", 0.0, 1.0
        try:
            for (sequences, count, length), (query, caches, rest, expected) in zip(STEPS[kind], cases, strict=True):
                difference = (backend.attend(query, caches[0], *rest) - expected).nan_to_num(torch.inf)
                error = max(error, float(difference.abs().max()))
                us = time_us([partial(backend.attend, query, cache, *rest) for cache in caches])
                if kind == "decode":
                    rate = f"{sequences * length * 2 * KV_HEADS * HEAD * DTYPE.itemsize / us / 1e6:.2f} TB/s"
                else:
                    rate = f"{4 * HEADS * HEAD * count * (length - count / 2) / us / 1e6:.0f} TFLOP/s"
                cells, cost = cells + f"{f'{us:.1f} ({rate})':>24}", cost * us
            costs[backend] = cost
        except Exception as failure:  # such as a tile that is too large for this card
            cells += f"  {type(failure).__name__}: {str(failure)[:100]}"
        print(f"{'*' if backend.tiles == tuned().tiles else ' '}{label:33}{cells}   {error:.3f}", flush=True)
    return min(costs, key=costs.get)


def other_kernels(backend, tokens):
    rows = min(tokens, 256)
    query, cache, batch, *_ = make_step(backend, 1, tokens, tokens)
    key, cos_sin = random(tokens, KV_HEADS, HEAD), torch.rand(tokens, HEAD, device=DEVICE)
    x, residual, weight, logits = (
        random(tokens, HIDDEN),
        random(tokens, HIDDEN),
        random(HIDDEN),
        random(rows, VOCABULARY),
    )
    ones, seeds = torch.ones(rows, device=DEVICE), torch.arange(rows, device=DEVICE)
    plain = SamplingInputs(0.7 * ones, ones, 0 * ones.int(), 0 * ones, seeds, seeds)
    return {
        "add_rms_norm": partial(backend.add_rms_norm, x, residual, weight, 1e-5),
        "gated_silu": partial(backend.gated_silu, random(tokens, 2 * MLP)),
        "rope_and_write_cache": partial(backend.rope_and_write_cache, query, key, key, cos_sin, cache, batch),
        "write_cache": partial(backend.write_cache, key, key, cache, batch.slots),
        "sample greedy (256 rows at most)": partial(backend.sample, logits, None),
        "sample temperature": partial(backend.sample, logits, plain),
        "sample top_p 0.9": partial(backend.sample, 3 * logits, replace(plain, top_p=0.9 * ones)),
        "sample top_k 20": partial(backend.sample, 3 * logits, replace(plain, top_k=20 * ones.int())),
    }


def compile_only(job):
    """Fills Triton's disk cache from another process. A failure shows again, in the table.

    A job is a kind of attention with a tile, or 0, 1 or 2 for that third of the other kernels.
    """
    with contextlib.suppress(Exception):
        if isinstance(job, int):
            for call in list(other_kernels(tuned(), 1).values())[job::3]:
                call()
        else:
            backend = with_tile(*job)
            backend.attend(*make_step(backend, 1, 1 if job[0] == "decode" else 2, BLOCK))


def main():
    print(torch.get_device_module(DEVICE).get_device_name(), flush=True)
    jobs = [*((kind, tile) for kind in ("prefill", "decode") for tile in CANDIDATES[kind]), 0, 1, 2]
    with ProcessPoolExecutor(min(8, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_only, jobs))

    for kind, candidates in CANDIDATES.items():
        tiles = dict.fromkeys([astuple(getattr(tuned().tiles, kind))[:4], *candidates])
        best = attention_table(kind, [(str(tile), with_tile(kind, tile)) for tile in tiles])
        if kind == "decode":
            label = f"{astuple(best.tiles.decode)[:4]} split"
            split = partial(tuned, decode=best.tiles.decode)
            attention_table(
                kind, [(f"{label} {n}/{most}", split(decode_programs=n, max_splits=most)) for n, most in SPLITS]
            )

    columns = {tokens: other_kernels(tuned(), tokens) for tokens in (1, 256, 2048)}
    print(f"\n{'tokens':34}" + "".join(f"{tokens:>10}" for tokens in columns))
    for name in columns[1]:
        print(f" {name:33}" + "".join(f"{time_us([calls[name]] * 16):10.1f}" for calls in columns.values()), flush=True)


if __name__ == "__main__":
    main()
