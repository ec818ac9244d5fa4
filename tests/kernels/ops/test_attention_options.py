"""Sinks, soft caps, images that attend both ways and heads of 512, against float64."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.backends.test_attention_variants import VARIANT, load, without_intel_options
from tests.kernels.ops.test_attention import Step, is_for_intel_cards
from tests.kernels.ops.test_short_chunks import as_under_a_graph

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


@slow
@pytest.mark.parametrize("name", ["triton", VARIANT])
@pytest.mark.parametrize("card", ["cuda", "battlemage"])
@pytest.mark.parametrize(
    "step",
    [
        Step(((1, 70), (9, 140)), 1, 8, 512, 64),
        Step(((5, 100),), 1, 8, 512, 64, decode_width=5, has_sinks=True),
        Step(((1, 20), (33, 33), (35, 205)), 1, 2, 256, 64, 150, images=IMAGES, soft_cap=3.0),
        Step(((1, 20), (33, 33), (35, 205)), 1, 4, 64, 64, 12, images=IMAGES, soft_cap=3.0, has_sinks=True),
    ],
    ids=str,
)
def test_the_tiles_of_cards_match(device, assert_close, name, card, step):
    from xpuray_kernels.backends.triton.tiles import TILES

    backend, fields = load(name, device), ("broad_prefill", "broad_decode", "widest_prefill", "widest_decode")
    tiles = {field: without_intel_options(getattr(TILES[card], field)) for field in fields}
    backend.tiles = replace(backend.tiles, **tiles)
    replace(step, dtype=torch.float16).check(backend, device, assert_close)


PUBLISHED = {
    "gemma4_global": Step((), 4, 8, 512, 64, dtype=torch.bfloat16),
    "gemma4_fp8": Step((), 4, 8, 512, 64, dtype=torch.bfloat16, has_fp8_cache=True),
    "gpt_oss": Step((), 8, 8, 64, 64, dtype=torch.bfloat16, has_sinks=True),
    "gpt_oss_window": Step((), 8, 8, 64, 64, 128, torch.bfloat16, has_sinks=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("model", PUBLISHED)
@pytest.mark.parametrize(
    ("sequences", "width"), [(((1, 5000), (1, 1), (700, 700), (90, 400)), 1), (((5, 3000), (5, 5)), 5)], ids=str
)
def test_published_heads_match_on_a_card(gpu, assert_close, model, sequences, width):
    replace(PUBLISHED[model], sequences=sequences, decode_width=width).check(load("triton", gpu), gpu, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize("model", PUBLISHED)
@pytest.mark.parametrize("count", [1, 40], ids=["decode", "chunk"])
def test_a_graph_replays_published_heads_on_a_card(gpu, assert_close, record, model, count):
    backend, step = load("triton", gpu), replace(PUBLISHED[model], sequences=((count, 5000),))
    cache, batch, (query, key, value), tokens = step.prepare(backend, gpu)
    backend.write_cache(key, value, cache, batch.slots)
    recorded = replace(batch, host_context_lens=None) if count == 1 else as_under_a_graph(batch)
    recorded.context_lens[0] = count
    replay, output = record(lambda: step.attend(backend, query, cache, recorded))
    recorded.context_lens[0] = 5000
    replay()
    assert_close(output, step.expected(query, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("soft_cap", [None, 3.0])
def test_images_attend_both_ways_on_a_card(gpu, assert_close, soft_cap):
    images = ((1, 1500, 1780), (1, 1782, 2062))
    step = Step(((1, 70), (700, 2100)), 16, 2, 256, 64, 1024, torch.bfloat16, soft_cap=soft_cap, images=images)
    step.check(load("triton", gpu), gpu, assert_close)
