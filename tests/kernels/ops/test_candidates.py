import itertools
from dataclasses import replace

import pytest
import torch

from tests.kernels.ops.test_sampling import FILTERS, expected_token, filtered_case, make_inputs
from xpuray_kernels.backends.reference.backend import ReferenceBackend
from xpuray_kernels.ops.candidates import MAX_CANDIDATES, Place, are_candidates_enough
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.running.floors import apply_filters

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.operation("sample")]

REFERENCE = ReferenceBackend()


def summed_table(backends, logits, inputs, edges, size=MAX_CANDIDATES):
    shards = enumerate(zip(backends, itertools.pairwise(edges), strict=True))
    return sum(
        backend.find_candidates(logits[:, start:stop], inputs, Place(start, rank, len(backends)), size)
        for rank, (backend, (start, stop)) in shards
    )


def exact_rows(tokens):
    """Of the rows that `filtered_case` makes."""
    return [
        token
        for token, row in zip(tokens, itertools.cycle(FILTERS))
        if row.get("temperature") == 0
        or are_candidates_enough(row.get("top_k", 0), row.get("top_p", 1), row.get("min_p", 0))
    ]


@pytest.mark.parametrize("size", [MAX_CANDIDATES, pytest.param(2, marks=pytest.mark.slow)])
def test_ranks_with_different_backends_pick_the_token_that_the_whole_row_gives(backend, device, size):
    short = [{"top_k": 20, "top_p": 0.8, "min_p": 0.01}, {"top_k": 63, "temperature": 9.0}] if size > 2 else [{}, {}]
    settings = [{}, {"temperature": 0.0}, *short, {}]
    logits = torch.randn(5, 400, device=device)
    logits[1], logits[2], logits[3, :300], logits[4, 7] = logits[1] * 0, logits[2].round(), -torch.inf, torch.nan
    inputs = make_inputs(device, settings, [1, 2, 3, 4, 5], [9] * 5)
    table = summed_table([backend, REFERENCE], logits, inputs, (0, 300, 400), size)
    expected = [*(expected_token(logits[row], settings[row], row + 1, 9) for row in range(4)), -1]
    assert (
        backend.pick_candidate(table, inputs).tolist() == REFERENCE.pick_candidate(table, inputs).tolist() == expected
    )


def test_greedy_takes_the_lowest_id_among_the_shards_equals(backend, device, dtype):
    logits = torch.randn(4, 700).to(device, dtype)
    logits[0, [650, 301]], logits[1, -1], logits[2], logits[3, :600], logits[3, 600:] = 9, torch.nan, -torch.inf, -4, -3
    table = summed_table([backend, backend, REFERENCE], logits, None, (0, 300, 600, 700))
    assert backend.pick_candidate(table, None).tolist() == [301, -1, -1, 600]


@pytest.mark.slow
def test_backends_agree_on_every_row_even_where_candidates_are_not_enough(backend, device):
    logits, inputs, expected = filtered_case(device, torch.float32, 1400, 2)
    table = summed_table([backend] * 2, logits, inputs, (0, 1100, 1400))
    tokens = backend.pick_candidate(table, inputs).tolist()
    assert tokens == REFERENCE.pick_candidate(table, inputs).tolist() and exact_rows(tokens) == exact_rows(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_graph_samples_from_the_shards_of_a_large_vocabulary(backend, gpu, record, dtype):
    logits, inputs, expected = filtered_case(gpu, dtype, 248_320, 4)
    recorded = torch.zeros_like(logits)

    def pick(inputs):
        table = summed_table([backend] * 2, recorded, inputs, (0, 140_032, 248_320))
        return backend.pick_candidate(table, inputs), REFERENCE.pick_candidate(table, inputs)

    replay, (sampled, by_reference, greedy, _) = record(lambda: (*pick(inputs), *pick(None)))
    recorded.copy_(logits)
    replay()
    assert exact_rows(sampled.tolist()) == exact_rows(expected) and torch.equal(sampled, by_reference)
    assert greedy.tolist() == logits.float().cpu().numpy().argmax(axis=1).tolist()


@pytest.mark.gpu
def test_a_graph_finds_the_floors_of_any_filters(backend, gpu, record):
    logits, inputs, expected = filtered_case(gpu, torch.float32, 248_320, 4)
    recorded, plain = torch.zeros_like(logits), make_inputs(gpu, [{}] * len(logits), [0], [0])
    unfiltered = replace(inputs, top_k=plain.top_k, top_p=plain.top_p, min_p=plain.min_p)

    def pick():
        table = summed_table([backend] * 2, apply_filters(recorded, inputs, Alone()), unfiltered, (0, 999, 248_320), 2)
        return backend.pick_candidate(table, unfiltered)

    replay, tokens = record(pick)
    recorded.copy_(logits)
    replay()
    assert tokens.tolist() == expected
