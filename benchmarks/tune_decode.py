"""Times candidate tiles and splits for Triton's decode attention on a GPU, at the Qwen3.5-27B shape.

    python benchmarks/tune_decode.py

Times are microseconds for one layer, the merge included, from graph replays over shuffled pages of random keys.
A star marks the choice in `xpuray_kernels/backends/triton/tiles.py`, and `error` is the largest distance of a head's
result from float32, relative to its length. The splits are tried with the quickest tile.
"""

import contextlib
import math
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, replace

import torch

from xpuray_kernels.backends.triton.backend import TritonBackend
from xpuray_kernels.ops.interface import Batch, CacheShape

HEADS, KV_HEADS, HEAD, BLOCK, SHORT, LONG = 24, 4, 256, 64, 512, 1 << 17
DEVICE = torch.accelerator.current_accelerator()
CACHES = (torch.bfloat16, torch.float8_e4m3fn)
STEPS = {f"{rows}x{name}": [size] * rows for name, size in (("512", SHORT), ("128K", LONG)) for rows in (1, 8, 32)}
STEPS |= {"1x8K": [8192], "128K+7x512": [LONG] + [SHORT] * 7}
# By width: rows, keys, warps, stages.
CANDIDATES = {
    1: [(16, 32, 4, 5), (16, 64, 4, 5), (16, 64, 4, 3), (16, 32, 2, 5), (16, 64, 8, 5)],
    5: [(16, 32, 4, 5), (32, 64, 4, 3), (32, 64, 4, 5), (64, 32, 4, 3), (64, 32, 4, 5), (64, 64, 4, 3), (64, 64, 4, 5)],
    16: [(32, 64, 4, 3), (64, 32, 4, 3), (64, 32, 4, 5), (64, 64, 4, 3), (128, 32, 8, 5), (128, 64, 8, 3)],
}
# decode_programs, max_splits, split_keys
SPLITS = [(1056, 16, 256), (264, 66, 256), (528, 33, 256), (792, 99, 256), (1056, 132, 128), (2112, 264, 512)]


def current_tile(width):
    tiles = TritonBackend(DEVICE).tiles
    tile = tiles.broad_decode or tiles.wide_decode
    while tile.taller and tile.rows < width * HEADS // KV_HEADS:
        tile = tile.taller
    return tile


def tuned(width, sizes, splits=None):
    changes = dict(zip(("rows", "keys", "warps", "stages"), sizes, strict=True))
    tiles = replace(TritonBackend(DEVICE).tiles, broad_decode=replace(current_tile(width), taller=None, **changes))
    if splits:
        tiles = replace(tiles, **dict(zip(("decode_programs", "max_splits", "split_keys"), splits, strict=True)))
    return TritonBackend(DEVICE, tiles)


def random_cache(dtype, pages):
    cache = TritonBackend(DEVICE).allocate_cache(CacheShape(KV_HEADS, HEAD, dtype), pages, BLOCK, DEVICE)
    for tensor in (cache.keys, cache.values):
        for part in tensor.split(1024):
            part.copy_(torch.randn(part.shape, dtype=torch.bfloat16, device=DEVICE).to(dtype).view(part.dtype))
    return cache


def make_layers(cache, width, lengths):
    """A query, and batches over other pages each: enough that the keys come from memory and not from the L2 cache."""
    rows, pages = len(lengths), max(lengths) // BLOCK
    layers = min(32, 1 + (200 << 20) // (sum(lengths) * 2 * KV_HEADS * HEAD * cache.keys.itemsize))
    tables = torch.randperm(layers * rows * pages, device=DEVICE).int().view(layers, rows, pages) % len(cache.keys)
    unused, starts = torch.zeros(rows * width), torch.arange(rows + 1, device=DEVICE).int() * width
    rest = starts, torch.tensor(lengths, device=DEVICE).int(), rows, [width] * rows, None
    query = torch.randn(rows * width, HEADS, HEAD, dtype=torch.bfloat16, device=DEVICE)
    return query, [Batch(unused, unused, table, *rest, decode_width=width) for table in tables]


def first_result(query, cache, dtype, batch):
    """Of the first sequence, in float32: [tokens, heads, head_size]."""
    width, pages = batch.decode_width, batch.page_tables[0]
    keys, values = (x[pages].view(dtype).float().transpose(0, 1).flatten(1, 2) for x in (cache.keys, cache.values))
    scores = torch.einsum("tkgd,knd->tkgn", query[:width].float().unflatten(1, (KV_HEADS, -1)), keys) * HEAD**-0.5
    positions = torch.arange(keys.shape[1], device=DEVICE)
    scores.masked_fill_(positions > positions[-width:, None, None, None], -torch.inf)
    return torch.einsum("tkgn,knd->tkgd", scores.softmax(-1), values).flatten(1, 2)


def time_us(backend, query, cache, batches):
    """It records by hand, since torch's context manager collects garbage each time, which takes longer than this."""
    module = torch.get_device_module(DEVICE)
    graph = module.CUDAGraph() if DEVICE.type == "cuda" else module.XPUGraph()
    graph.capture_begin()
    for batch in batches:
        backend.attend(query, cache, batch, HEAD**-0.5, None)
    graph.capture_end()

    def seconds(replays):
        module.synchronize()
        start = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        module.synchronize()
        return (time.perf_counter() - start) / replays

    return seconds(max(1, min(20, int(0.004 / seconds(1))))) * 1e6 / len(batches)


def print_row(label, backend, cache, steps):
    """Gives the product of the times."""
    times, error = [], 0.0
    try:
        for query, batches, expected in steps:
            result = backend.attend(query, cache, batches[0], HEAD**-0.5, None)[: len(expected)]
            gaps = (result - expected).norm(dim=-1) / expected.norm(dim=-1)
            error = max(error, float(gaps.nan_to_num(torch.inf).max()))
            times.append(time_us(backend, query, cache, batches))
    except Exception as failure:  # such as a tile that is too large for this card
        print(f"{label:19}{type(failure).__name__}: {str(failure)[:80]}", flush=True)
        return math.inf
    print(f"{label:19}" + "".join(f"{us:8.1f}" for us in times) + f"{error:9.3f}", flush=True)
    torch.get_device_module(DEVICE).empty_cache()  # the graphs' memory
    return math.prod(times)


def print_table(cache, dtype, width):
    steps = [make_layers(cache, width, lengths) for lengths in STEPS.values()]
    steps = [(query, batches, first_result(query, cache, dtype, batches[0])) for query, batches in steps]
    print(f"\n{f'{str(dtype)[6:14]}, width {width}':19}" + "".join(f" {name:>7}" for name in STEPS) + " error")
    current, tiles = astuple(current_tile(width))[:4], TritonBackend(DEVICE).tiles
    costs = {
        sizes: print_row(f"{' *'[sizes == current]}{sizes}", tuned(width, sizes), cache, steps)
        for sizes in dict.fromkeys([current, *CANDIDATES[width]])
    }
    best = min(costs, key=costs.get)
    print(f" {best} with other splits than {(tiles.decode_programs, tiles.max_splits, tiles.split_keys)}:")
    for splits in SPLITS:
        print_row(f" {splits}", tuned(width, best, splits), cache, steps)


def compile_only(dtype, width, sizes):
    """Fills Triton's disk cache from another process. A failure shows again, in the table."""
    with contextlib.suppress(Exception):
        cache = TritonBackend(DEVICE).allocate_cache(CacheShape(KV_HEADS, HEAD, dtype), 1, BLOCK, DEVICE)
        query, batches = make_layers(cache, width, [SHORT])
        tuned(width, sizes).attend(query, cache, batches[0], HEAD**-0.5, None)


def main():
    module = torch.get_device_module(DEVICE)
    print(module.get_device_name(), flush=True)
    # All widths over 1 share their variants.
    jobs = {(dtype, min(width, 2), sizes) for dtype in CACHES for width, each in CANDIDATES.items() for sizes in each}
    with ProcessPoolExecutor(min(16, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_only, *zip(*jobs, strict=True)))
    most_bytes = module.get_device_properties(DEVICE).total_memory // 3
    with module.stream(module.Stream()):  # the default one cannot be recorded
        for dtype in CACHES:
            pages = min(32 * LONG // BLOCK, most_bytes // CacheShape(KV_HEADS, HEAD, dtype).page_bytes(BLOCK))
            cache = random_cache(dtype, pages)
            for width in CANDIDATES:
                print_table(cache, dtype, width)
            del cache


if __name__ == "__main__":
    main()
