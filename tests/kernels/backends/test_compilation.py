"""Triton's own specialiser and compiler, for cards that need not be there.

The interpreter replaces both for a whole process, so a test that needs them runs this file as a script.
"""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from scripts.arc.rules import Launch, Outcome, violations

SHARED_MEMORY_BYTES = 227 << 10
ROOT = Path(__file__).parents[3]
# dtype, KV heads, group, head size, block size
LARGE_MODEL = (torch.bfloat16, 8, 4, 128, 64)
WIDEST_MODEL = (torch.bfloat16, 4, 8, 512, 64)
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
    command = [sys.executable, "-m", "tests.kernels.backends.test_compilation", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_no_step_needs_a_variant_that_a_warm_up_did_not_compile():
    run_script("count_variants")


@pytest.mark.slow
def test_every_kernel_compiles_within_shared_memory():
    run_script("compile_all")


@pytest.mark.slow
def test_the_descriptor_variants_of_attention_use_descriptors_within_shared_memory():
    run_script("compile_descriptors")


def test_arc_launches_are_recorded_with_their_options_and_a_forgotten_kernel_is_named(tmp_path):
    (tmp_path / "later.py").write_text("import triton\n\n@triton.jit\ndef forgotten(x):\n    pass\n")
    run_script("record_for_arc", str(tmp_path))


@pytest.mark.parametrize(
    ("card", "tuned", "changes", "complaint"),
    [
        ("battlemage", True, {}, None),
        ("battlemage", True, {"spill_bytes": 64}, "spills 64"),
        ("battlemage", True, {"engine_products": 1}, "1 of 2"),
        ("battlemage", False, {"spill_bytes": 64, "engine_products": 0}, None),
        ("battlemage", False, {"shared_bytes": 131_073}, "shared memory"),
        ("a770", True, {"spill_bytes": 64, "engine_products": 0}, None),
        ("a770", True, {"shared_bytes": 65_537}, "shared memory"),
        ("a770", False, {"error": "no such type"}, "no such type"),
    ],
)
def test_each_arc_rule_holds_where_it_should(card, tuned, changes, complaint):
    sound = Outcome(products=2, engine_products=2, shared_bytes=65_536, spill_bytes=0)
    found = list(violations(Launch(card, "prefill", [], {}, "a model", tuned), replace(sound, **changes)))
    assert [complaint in text for text in found] == ([True] if complaint else [])


@pytest.mark.parametrize("window", [None, 1, 37])
@pytest.mark.parametrize(("group", "head", "block"), [(1, 128, 64), (5, 128, 16), (16, 64, 32)])
def test_attention_with_the_battlemage_tiles_matches_float64(device, assert_close, group, head, block, window):
    pytest.importorskip("triton")
    if device.type == "cuda":
        pytest.skip("NVIDIA's Triton refuses Intel's options")
    from tests.kernels.ops.test_attention import Step
    from xpuray_kernels.backends.triton.backend import TritonBackend
    from xpuray_kernels.backends.triton.tiles import TILES

    sequences = ((1, 70), (33, 33), (1, 40), (29, 131))
    step = Step(
        sequences, kv_heads=1, group=group, head_size=head, block_size=block, window=window, dtype=torch.float16
    )
    step.check(TritonBackend(device, replace(TILES["battlemage"], max_splits=2)), device, assert_close)


def nvidia_step_and_kernel_names():
    from scripts.arc.record import kernels_in
    from scripts.arc.step import launch_everything
    from xpuray_kernels.backends.triton import jit

    return partial(launch_everything, "cuda"), {name.rpartition(".")[2] for name in kernels_in(jit)}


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

    launch_everything, names = nvidia_step_and_kernel_names()
    variants = set()
    compile_instead_of_launching()
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: variants.add((fn.name, str(key))) or True
    launch_everything(LARGE_MODEL, [1]), launch_everything(LARGE_MODEL, [2])
    warm = set(variants)
    assert {name.rpartition(".")[2] for name, _ in warm} == names
    for index, query_lens in enumerate([[1] * 16, [1] * 200, [16], [1, 7], [1] * 15 + [33], [1] * 16 + [5, 32]]):
        launch_everything(LARGE_MODEL, query_lens, [3, 16][index % 2], index, [None, 1, 4096][index % 3])
    assert variants == warm, variants - warm


def compile_all():
    launch_everything, names = nvidia_step_and_kernel_names()
    compiled = compile_instead_of_launching()
    for model in [LARGE_MODEL, *OTHER_MODELS]:
        launch_everything(model, [1, 2])
    launch_everything(WIDEST_MODEL, [1, 2], only_attention=True, extras=("sinks", "cap", "images"))
    assert {kernel.name for kernel in compiled} == names
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES, (kernel.name, kernel.metadata.shared)


def compile_descriptors():
    from xpuray_kernels.backends.triton.backend import DescriptorBackend

    launch_everything, _ = nvidia_step_and_kernel_names()
    compiled = compile_instead_of_launching()
    for model in [LARGE_MODEL, OTHER_MODELS[1], OTHER_MODELS[-1], WIDEST_MODEL]:
        launch_everything(model, [1, 2], only_attention=True, backend_class=DescriptorBackend)
    for kernel in compiled:
        assert ("cp.async.bulk.tensor" in kernel.asm["ptx"]) == (kernel.name in ("prefill", "decode")), kernel.name
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES, (kernel.name, kernel.metadata.shared)


def record_for_arc(folder):
    import triton

    from scripts.arc import record
    from xpuray_kernels.backends.triton import jit

    for version, spelling in [("3.3.0b1", "large"), ("3.5.1", "large"), ("3.6.0", "256"), ("3.10.0", "256")]:
        triton.__version__ = version
        launches = record.record("battlemage", LARGE_MODEL)
        modes = {launch.kernel.rpartition(".")[2]: launch.options.get("grf_mode") for launch in launches}
        assert (modes["prefill"], modes["decode"], modes["rope"]) == (spelling, spelling, None)
    assert not any("grf_mode" in launch.options for launch in record.record("cuda", LARGE_MODEL))

    broad = record.record("battlemage", (torch.bfloat16, 4, 6, 256, 64), only_attention=True)
    assert all(launch.tuned for launch in broad)
    assert {launch.arguments[1]["dtype"] for launch in broad} >= {"bfloat16", "uint8"}
    variants = {launch.kernel.rpartition(".")[2] for launch in record.record_descriptors("battlemage", LARGE_MODEL)}
    assert variants >= {"prefill", "decode"} and "rope" not in variants

    jit.__path__.append(folder)
    with pytest.raises(SystemExit, match=r"battlemage: xpuray_kernels\.backends\.triton\.jit\.later\.forgotten\. "):
        record.main("3.3.0")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
