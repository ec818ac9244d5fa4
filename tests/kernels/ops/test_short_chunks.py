"""Short chunks on long contexts: attention splits them, and a graph knows their lengths only on the device."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import pad

from tests.kernels.backends.test_attention_variants import VARIANT, load, with_broad_battlemage_tiles
from tests.kernels.ops import test_delta as delta
from tests.kernels.ops.test_attention import Step
from xpuray_kernels.backends.triton.attention import PROMPT_PARTIALS_BYTES
from xpuray_worker.scheduling import sizing

TURN = Step(((1, 70), (13, 205), (1, 190), (3, 3)), kv_heads=1, group=6)


def as_under_a_graph(batch, num_empty=2):
    """With no decodes, no lengths on the host, and sequences without tokens at the end."""
    return replace(
        batch,
        page_tables=None if batch.page_tables is None else pad(batch.page_tables, (0, 0, 0, num_empty)),
        state_slots=None if batch.state_slots is None else pad(batch.state_slots, (0, num_empty)),
        query_starts=pad(batch.query_starts, (0, num_empty), value=sum(batch.host_query_lens)),
        context_lens=pad(batch.context_lens, (0, num_empty)),
        num_decodes=0,
        host_query_lens=[sum(batch.host_query_lens)] * (len(batch.host_query_lens) + num_empty),
        host_context_lens=None,
    )


@pytest.fixture
def replaying(backend):
    if not backend.replays_prompts:
        pytest.skip(f"{backend.name} computes prompts only eagerly")
    return backend


def test_a_chunk_that_is_split_beside_a_decode_matches_float64(device, assert_close):
    backend = load("triton", device)
    backend.tiles = replace(backend.tiles, long_context=100, split_overhead=0)
    cache, batch, (query, key, value), tokens = TURN.prepare(backend, device)
    backend.write_cache(key, value, cache, batch.slots)
    assert_close(TURN.attend(backend, query, cache, batch), TURN.expected(query, tokens))
    [(splits, _)] = batch.scratch.values()
    assert splits > 1


@pytest.mark.parametrize("window", [None, pytest.param(5, marks=pytest.mark.slow), 70])
def test_attention_needs_no_lengths_of_prompts_on_the_host(replaying, device, assert_close, window):
    step = replace(TURN, window=window, group=2)
    cache, batch, (query, key, value), tokens = step.prepare(replaying, device)
    replaying.write_cache(key, value, cache, batch.slots)
    assert_close(step.attend(replaying, query, cache, as_under_a_graph(batch)), step.expected(query, tokens))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("name", ["triton", VARIANT])
def test_split_chunks_match_with_battlemages_tiles_and_an_fp8_cache(device, assert_close, name, window):
    step = Step(((12, 700),), 1, 6, 256, 64, window, torch.float16, has_fp8_cache=True)
    step.check(with_broad_battlemage_tiles(load(name, device)), device, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize("has_fp8_cache", [False, True])
def test_a_turn_on_a_long_history_matches_float64_on_a_card(gpu, assert_close, has_fp8_cache):
    step = Step(((1, 3000), (150, 6000), (1, 900)), 4, 6, 256, 64, None, torch.bfloat16, has_fp8_cache=has_fp8_cache)
    step.check(load("triton", gpu), gpu, assert_close)


@pytest.mark.operation("delta")
def test_the_delta_net_leaves_out_empty_sequences_and_rows_after_the_last(replaying, device):
    step = delta.Step(((1, 9), (35, 99), (2, 2)))
    weights, (rows, slots, before) = step.weights(), step.inputs()
    states, batch = delta.laid_out(before, replaying, device), delta.make_batch(step.sequences, slots, device)
    projected = pad(rows, (0, 0, 0, 5), value=torch.nan).to(device)
    output = replaying.delta_net(projected, delta.moved(weights, device), states, as_under_a_graph(batch))
    step.compare(output[: len(rows)], delta.read_back(states, replaying), weights, rows, slots, before)


def test_the_cache_leaves_room_for_the_partials():
    assert PROMPT_PARTIALS_BYTES <= sizing.SLACK_BYTES // 4
