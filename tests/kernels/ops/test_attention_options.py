"""Sinks, soft caps, images that attend both ways and heads of 512, against float64."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.ops.test_attention import Step, is_for_intel_cards

slow = pytest.mark.slow
IMAGES = ((1, 0, 9), (1, 9, 30), (2, 172, 200))

STEPS = {
    "mixed": Step(((1, 70), (3, 3), (9, 40))),
    "split decodes": Step(((1, 300),)),
    "whole decodes": Step(((1, 1), (1, 40)) * 4),
    "drafts": Step(((5, 200), (5, 5)), decode_width=5),
    "few drafts": Step(((2, 90), (2, 2)), decode_width=2),
    "block": Step(((5, 200), (5, 5)), decode_width=5, is_causal=False),
    "split chunk": Step(((1, 9), (6, 400))),
    "prompt": Step(((70, 70), (50, 130))),
}


def check(step, backend, device, assert_close):
    if is_for_intel_cards(backend):
        step = replace(step, head_size=max(step.head_size, 64), dtype=torch.float16)
    step.check(backend, device, assert_close)


def test_sinks_join_only_the_denominator(backend, device, assert_close):
    check(replace(STEPS["mixed"], kv_heads=1, has_sinks=True, window=20), backend, device, assert_close)


@slow
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(
    "options",
    [{"has_sinks": True}, {"soft_cap": 3.0}, {"has_sinks": True, "soft_cap": 50.0, "window": 170}],
    ids=["sinks", "cap", "both in a window"],
)
def test_a_sink_counts_once_and_a_cap_bounds_scores(backend, device, assert_close, name, options):
    check(replace(STEPS[name], **options), backend, device, assert_close)


def test_a_cap_bounds_scores(backend, device, assert_close):
    check(replace(STEPS["mixed"], kv_heads=1, soft_cap=3.0), backend, device, assert_close)


@pytest.mark.parametrize("window", [12, pytest.param(None, marks=slow), pytest.param(100, marks=slow)])
def test_an_image_attends_both_ways(backend, device, assert_close, window):
    step = Step(((1, 20), (33, 33), (35, 205)), kv_heads=1, group=2, window=window, images=IMAGES)
    check(step, backend, device, assert_close)


@slow
@pytest.mark.parametrize("window", [None, 200])
def test_an_image_longer_than_a_tile_attends_both_ways_with_sinks(backend, device, assert_close, window):
    step = Step(((560, 600),), 1, 1, window=window, images=((0, 50, 330), (0, 332, 590)), has_sinks=True)
    check(step, backend, device, assert_close)


@slow
@pytest.mark.parametrize("name", ["mixed", "drafts", "split chunk"])
@pytest.mark.parametrize("has_fp8_cache", [False, True], ids=["16 bits", "fp8"])
@pytest.mark.parametrize(
    "shape", [{"head_size": 512}, {"head_size": 64, "has_sinks": True, "window": 128}], ids=["Gemma 4", "gpt-oss"]
)
def test_the_published_heads_match(backend, device, assert_close, name, has_fp8_cache, shape):
    dtype = torch.float32 if backend.name == "packed" else torch.float16
    step = replace(STEPS[name], kv_heads=1, group=8, dtype=dtype, has_fp8_cache=has_fp8_cache, **shape)
    check(step, backend, device, assert_close)
