"""Attention for decodes of several tokens, as speculation verifies and drafts them."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.backends.test_attention_variants import VARIANT, load, with_broad_battlemage_tiles
from tests.kernels.ops.test_attention import BROAD, LARGE, Step, is_for_intel_cards

HALF = Step(kv_heads=1, group=6, head_size=64, dtype=torch.float16)
CAUSAL_OR_NOT = pytest.mark.parametrize("is_causal", [True, False], ids=["causal", "not causal"])


def wide(step, width, lengths, **changes):
    return replace(step, sequences=tuple((width, length) for length in lengths), decode_width=width, **changes)


def suited(step, backend):
    return replace(step, dtype=torch.float32) if backend.name == "packed" else step


@pytest.mark.parametrize(("width", "window", "is_causal"), [(2, None, False), (8, None, True), (5, 37, True)])
def test_wide_decodes_match_float64(backend, device, assert_close, width, window, is_causal):
    """One has no earlier context, and the new tokens of another lie on both sides of the end of a page and a tile."""
    step = wide(HALF, width, (65, width), window=window, is_causal=is_causal)
    suited(step, backend).check(backend, device, assert_close)


@pytest.mark.parametrize(("window", "is_causal"), [(None, True), (2, True), (20, False)])
def test_wide_decodes_need_no_lengths_on_the_host(backend, device, assert_close, window, is_causal):
    step = wide(HALF, 3, (3, 33), kv_heads=2, group=2, window=window, is_causal=is_causal)
    suited(step, backend).check(backend, device, assert_close, host_context_lens=None)


def test_wide_decodes_read_an_fp8_cache(backend, device, assert_close):
    wide(HALF, 4, (66,), has_fp8_cache=True).check(backend, device, assert_close)


@pytest.mark.parametrize(("name", "is_causal"), [("triton", True), (VARIANT, False)])
def test_scores_summed_in_parts_match_for_wide_decodes(device, assert_close, name, is_causal):
    step = wide(HALF, 5, (99,), head_size=256, block_size=64, window=37, is_causal=is_causal)
    step.check(with_broad_battlemage_tiles(load(name, device)), device, assert_close)


def test_triton_takes_the_width_as_a_bound_on_each_sequences_new_tokens(device, assert_close):
    step = replace(HALF, sequences=((1, 40), (11, 75), (4, 4)), decode_width=12)
    step.check(load("triton", device), device, assert_close)


@pytest.mark.parametrize("width", [1, 3])
def test_each_context_takes_its_own_number_of_splits_among_nan(device, assert_close, monkeypatch, width):
    backend, new_empty = load("triton", device), torch.Tensor.new_empty
    backend.tiles = replace(backend.tiles, decode_programs=21, max_splits=7, short_splits=2, split_keys=64)

    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    wide(HALF, width, (3, 290, 100), group=1).check(backend, device, assert_close)


@pytest.mark.slow
@CAUSAL_OR_NOT
@pytest.mark.parametrize("window", [None, 3, 50])
@pytest.mark.parametrize(("width", "group", "block_size"), [(3, 1, 64), (16, 3, 32), (32, 7, 16)])
def test_any_width_matches_float64(backend, device, assert_close, width, group, block_size, window, is_causal):
    lengths = (width, 129, 64, 400, 127 + width)
    step = wide(HALF, width, lengths, group=group, block_size=block_size, window=window, is_causal=is_causal)
    suited(step, backend).check(backend, device, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize("has_fp8_cache", [False, True])
@pytest.mark.parametrize(("step", "width"), [(BROAD, 1), (BROAD, 2), (BROAD, 5), (BROAD, 16), (BROAD, 32), (LARGE, 5)])
def test_decodes_of_a_large_model_match_on_long_contexts(backend, gpu, assert_close, step, width, has_fp8_cache):
    wide(step, width, (40_001, width, 513), has_fp8_cache=has_fp8_cache).check(backend, gpu, assert_close)


@pytest.mark.gpu
@CAUSAL_OR_NOT
@pytest.mark.parametrize("window", [None, 300])
def test_a_graph_replays_wide_decodes_with_other_lengths(backend, gpu, assert_close, record, window, is_causal):
    if is_for_intel_cards(backend) and not backend.capturable:
        pytest.skip("it cannot be recorded")
    step = wide(BROAD, 5, (9000, 5, 642), window=window, is_causal=is_causal)
    cache, batch, (query, key, value), tokens = step.prepare(backend, gpu)
    backend.write_cache(key, value, cache, batch.slots)
    padding = replace(batch, context_lens=torch.full_like(batch.context_lens, 5), host_context_lens=None)
    replay, output = record(lambda: step.attend(backend, query, cache, padding))
    padding.context_lens.copy_(batch.context_lens)
    replay()
    assert_close(output, step.expected(query, tokens))
