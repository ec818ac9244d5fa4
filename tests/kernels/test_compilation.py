"""Triton's own specialiser and compiler, for an H100 that need not be there.

The interpreter replaces both for a whole process, so each test runs this file as a script.
"""

import os
import subprocess
import sys
from itertools import accumulate

import pytest
import torch

from xpuray_kernels.interface import Batch, CacheShape, Draw

SHARED_MEMORY_BYTES = 227 << 10
NUM_KERNELS = 13
# dtype, KV heads, group, head size, block size
LARGE_MODEL = (torch.bfloat16, 8, 4, 128, 64)
OTHER_MODELS = [
    (torch.float32, 3, 3, 64, 16),
    (torch.float32, 1, 16, 256, 256),
    (torch.float16, 1, 7, 80, 8),
    (torch.float16, 2, 1, 8, 32),
    (torch.bfloat16, 2, 5, 256, 128),
]


def run_script(*arguments):
    pytest.importorskip("triton.backends.nvidia")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run([sys.executable, __file__, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_no_step_needs_a_variant_that_a_warm_up_did_not_compile():
    run_script("count_variants")


@pytest.mark.slow
def test_every_kernel_compiles_within_shared_memory():
    run_script("compile_all")


def launch_everything(model, query_lens, table_width=1, offset=0, window=None):
    """One step's launches. The batch's tensors start `offset` elements into their storage."""
    from xpuray_kernels.triton.backend import TritonBackend
    from xpuray_kernels.triton.tiles import TILES

    def sliced(count, dtype):
        return torch.zeros(offset + count, dtype=dtype)[offset:]

    class OnDevice(torch.Tensor):
        is_cpu = False

    dtype, kv_heads, group, head_size, block_size = model
    backend = TritonBackend(torch.device("cuda"), TILES["cuda"])
    tokens, rows, hidden = sum(query_lens), len(query_lens), kv_heads * group * head_size
    tables = sliced(rows * table_width, torch.int32).view(rows, -1)
    starts = sliced(rows + 1, torch.int32).copy_(torch.tensor([0, *accumulate(query_lens)]))
    ids, lengths, numbers = sliced(tokens, torch.int64), sliced(rows, torch.int32), sliced(rows, torch.float32)
    batch = Batch(ids, ids, tables, starts, lengths, query_lens.count(1), query_lens, query_lens)
    cache = backend.allocate_cache(CacheShape(kv_heads, head_size, dtype), 2, block_size, torch.device("cpu"))
    fused = torch.empty(tokens, kv_heads * (group + 2), head_size, dtype=dtype)
    query, key, value = fused.split([kv_heads * group, kv_heads, kv_heads], dim=1)
    x, cos_sin = torch.empty(tokens, hidden, dtype=dtype), torch.empty(1, head_size)
    backend.rms_norm(x, x[0], 1e-6), backend.rms_norm(query, x[0], 1e-6), backend.add_rms_norm(x, x, x[0], 1e-6)
    backend.gated_silu(x)
    backend.rope(query, key, ids, cos_sin), backend.write_cache(key, value, cache, ids)
    backend.rope_and_write_cache(query, key, value, cos_sin, cache, batch)
    backend.attend(query.as_subclass(OnDevice), cache, batch, 1.0, window)
    logits = sliced(rows * 128_256, dtype).view(rows, -1)
    backend.sample(logits, None), backend.sample(logits, Draw(numbers, numbers, lengths, numbers, ids, ids))


def compile_instead_of_launching():
    """Gives the compiled kernels, in a list that grows."""
    import triton
    from triton.backends.compiler import GPUTarget

    class AbsentCard:
        get_current_device = staticmethod(lambda: 0)
        get_current_stream = staticmethod(lambda device: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 90, 32))

    compiled = []
    triton.runtime.driver.set_active(AbsentCard())
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **options: compiled.append(kernel.run(*arguments, grid=grid, warmup=True, **options))
    )
    return compiled


def count_variants():
    import triton

    variants = set()
    compile_instead_of_launching()
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: variants.add((fn.name, str(key))) or True
    launch_everything(LARGE_MODEL, [1]), launch_everything(LARGE_MODEL, [2])
    warm = set(variants)
    assert len({name for name, _ in warm}) == NUM_KERNELS
    for index, query_lens in enumerate([[1] * 16, [1] * 200, [16], [1, 7], [1] * 15 + [33], [1] * 16 + [5, 32]]):
        launch_everything(LARGE_MODEL, query_lens, [3, 16][index % 2], index, [None, 1, 4096][index % 3])
    assert variants == warm, variants - warm


def compile_all():
    compiled = compile_instead_of_launching()
    for model in [LARGE_MODEL, *OTHER_MODELS]:
        launch_everything(model, [1, 2])
    assert len({kernel.name for kernel in compiled}) == NUM_KERNELS
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES, (kernel.name, kernel.metadata.shared)


if __name__ == "__main__":
    {"count_variants": count_variants, "compile_all": compile_all}[sys.argv[1]]()
