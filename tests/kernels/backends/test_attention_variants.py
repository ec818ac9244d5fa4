"""Triton's attention in its other forms: with tensor descriptors, and with the tiles for Battlemage's heads of 256."""

from dataclasses import replace
from importlib.machinery import ModuleSpec

import pytest
import torch

from tests.kernels.ops.test_attention import BROAD, LARGE, Step
from xpuray_kernels.autotune.trial.process import try_backend
from xpuray_kernels.autotune.trial.records import ExpertShapes, Shapes
from xpuray_kernels.backends import registry as backends
from xpuray_kernels.backends.registry import installed, load_backend, obstacle
from xpuray_kernels.ops.quantized import Format

VARIANT = "triton-descriptors"
# With a window of 37, both a decode and a prompt begin to read in the middle of a tile.
HALF = Step(((1, 70), (1, 3), (5, 5), (13, 99)), kv_heads=1, group=6, dtype=torch.float16)


def load(name, device):
    if reason := obstacle(name, device):
        pytest.skip(f"{name}: {reason}")
    return load_backend(name, device)


def without_intel_options(tile):
    return tile and replace(tile, large_registers=False, taller=without_intel_options(tile.taller))


def with_broad_battlemage_tiles(backend):
    from xpuray_kernels.backends.triton.tiles import TILES

    arc = TILES["battlemage"]
    prefill, decode = map(without_intel_options, (arc.broad_prefill, arc.broad_decode))
    backend.tiles = replace(backend.tiles, broad_prefill=prefill, broad_decode=decode, has_fp8=False)
    return backend


@pytest.mark.parametrize(
    "step",
    [
        replace(HALF, kv_heads=2, group=2),
        replace(HALF, head_size=80, block_size=64, window=37),
        replace(HALF, block_size=32, window=1, dtype=torch.float32),
        replace(HALF, head_size=64, window=37, has_fp8_cache=True),
        replace(HALF, block_size=8),  # no descriptor fits these pages,
        replace(HALF, head_size=24, has_fp8_cache=True),  # nor these rows
    ],
    ids=str,
)
def test_descriptors_match_float64_among_nan(device, assert_close, step):
    step.check(load(VARIANT, device), device, assert_close)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("triton", replace(HALF, head_size=256, block_size=64)),
        ("triton", replace(HALF, group=9, head_size=160, window=37, has_fp8_cache=True)),
        (VARIANT, replace(HALF, head_size=256, block_size=64, window=37)),
    ],
    ids=str,
)
def test_scores_summed_in_parts_match_float64(device, assert_close, name, step):
    step.check(with_broad_battlemage_tiles(load(name, device)), device, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", VARIANT])
@pytest.mark.parametrize("has_fp8_cache", [False, True])
def test_scores_summed_in_parts_match_on_long_contexts(gpu, assert_close, name, has_fp8_cache):
    replace(BROAD, has_fp8_cache=has_fp8_cache).check(with_broad_battlemage_tiles(load(name, gpu)), gpu, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize("step", [LARGE, BROAD], ids=str)
def test_descriptors_read_a_long_fp8_cache(gpu, assert_close, step):
    replace(step, has_fp8_cache=True).check(load(VARIANT, gpu), gpu, assert_close)


@pytest.mark.slow
def test_the_variant_passes_its_start_up_trial_and_is_timed(device):
    load(VARIANT, device)
    shapes = Shapes(
        dtype="float16", hidden_size=128, num_heads=2, num_kv_heads=1, head_size=32, mlp_width=0, vocab_size=64,
        block_size=64, weight_format=Format("int4", 64), experts=ExpertShapes(2, 1, 128),
    )  # fmt: skip
    outcomes = try_backend(VARIANT, str(device), shapes, lambda: None).outcomes
    problems = {operation: outcome.problem for operation, outcome in outcomes.items()}
    assert problems == dict.fromkeys(("attention", "quantized", "experts"))
    assert all(outcome.times_us for outcome in outcomes.values())


@pytest.mark.parametrize(
    ("export", "is_offered"), [("make_tensor_descriptor", True), ("_experimental_make_tensor_descriptor", False)]
)
def test_the_variant_is_offered_only_by_a_triton_that_has_descriptors(tmp_path, monkeypatch, export, is_offered):
    (tmp_path / "language").mkdir()
    (tmp_path / "language" / "__init__.py").write_text(f"from .core import {export}\n")
    spec = ModuleSpec("triton", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(backends.importlib.util, "find_spec", {"triton": spec}.get)
    assert installed(torch.device("xpu")) == ["triton", VARIANT][: 1 + is_offered]
    assert is_offered or "no tensor descriptors" in obstacle(VARIANT, torch.device("xpu"))


@pytest.mark.parametrize(("block_size", "window"), [(64, None), (128, 200), (16, None)])
@pytest.mark.slow
def test_bulk_loads_of_a_prompts_context_match_float64_among_nan(device, assert_close, block_size, window):
    from xpuray_kernels.backends.triton.tiles import TILES

    backend = load("triton", device)
    backend.tiles = replace(backend.tiles, broad_prefill=TILES["cuda"].broad_prefill)
    step = replace(HALF, head_size=256, kv_heads=2, block_size=block_size, window=window)
    replace(step, sequences=((1, 70), (5, 5), (13, 330))).check(backend, device, assert_close)
