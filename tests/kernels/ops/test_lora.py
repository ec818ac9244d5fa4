"""A backend lays out the result of a shrink as it likes, so most tests judge what the expand after it has added."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_kernels.ops.lora import (
    BASE_SLOT,
    RUN_TOKENS,
    LoraWeights,
    decode_routing,
    encode_routing,
    find_segments,
    max_runs,
)

pytestmark = pytest.mark.operation("lora")

NUM_ADAPTERS = 3
MIXED = ((2, 1), (0, 1), (3, 1), (3, 6), (0, 3), (1, 4), (2, 2))


def decodes(*slots):
    return tuple((slot, 1) for slot in slots)


SCATTERED = decodes(3, 0, 1, 2, 2, 0, 0, 3, 1, 0)


@dataclass(frozen=True)
class Step:
    """Sequences are (slot, new tokens). The dtype is one that every backend takes."""

    sequences: tuple = MIXED
    widths: tuple = (48, 16)
    rank: int = 8
    inputs: int = 64
    dtype: torch.dtype = torch.float16
    graph_runs: int = 0  # if any, it is routed as under a graph that has room for so many

    @property
    def slots(self):
        return torch.tensor([slot for slot, count in self.sequences for _ in range(count)])

    def routing(self, device):
        slots, counts = zip(*self.sequences, strict=True)
        segments = find_segments(slots, counts)
        encoded = torch.from_numpy(encode_routing(segments, self.graph_runs or 1)).to(device)
        num_decodes = next((index for index, count in enumerate(counts) if count > 1), len(counts))
        return decode_routing(encoded, sum(counts), None if self.graph_runs else segments, num_decodes)

    def prepare(self, device):
        weights = LoraWeights.zeros(1 + NUM_ADAPTERS, self.rank, self.inputs, self.widths, self.dtype, device)
        for factor in (weights.a, *weights.b):
            factor[1:] = torch.randn(factor[1:].shape) / factor.shape[2] ** 0.5
        x, output = (torch.randn(len(self.slots), size) for size in (self.inputs, sum(self.widths)))
        output[:, 0] = -0.0  # which adding a zero would change
        return x.to(device, self.dtype), weights, output.to(device, self.dtype)

    def shrunk(self, x, weights):
        return self._products(weights.a, x)

    def expanded(self, low, weights, output):
        lows = zip(weights.b, low.split(self.rank, dim=1), strict=True)
        return output.cpu().double() + torch.cat([self._products(b, own) for b, own in lows], dim=1)

    def expected(self, x, weights, output):
        return self.expanded(self.shrunk(x, weights), weights, output)

    def _products(self, matrices, vectors):
        matrices, vectors, slots = matrices.cpu().double(), vectors.cpu().double(), self.slots
        products = vectors.new_zeros(len(vectors), matrices.shape[1])
        for slot in range(1, 1 + NUM_ADAPTERS):
            products[slots == slot] = vectors[slots == slot] @ matrices[slot].T
        return products

    def updated(self, backend, x, weights, output):
        if backend.name == "triton" and x.is_cpu and x.dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no matrix product in bfloat16")
        routing, output = self.routing(x.device), output.clone()
        try:
            backend.lora_expand(backend.lora_shrink(x, weights, routing), weights, routing, output)
        except UnsupportedError:
            assert self.dtype == torch.float32, "no backend may refuse 16 bits"
            raise
        return output

    def check(self, backend, device, assert_close):
        x, weights, output = self.prepare(device)
        actual = self.updated(backend, x, weights, output)
        assert_close(actual, self.expected(x, weights, output))
        assert_same_bits(actual, output, self.slots == BASE_SLOT)


def assert_same_bits(actual, expected, rows):
    assert torch.equal(actual.cpu()[rows].view(torch.uint8), expected.cpu()[rows].view(torch.uint8))


ROUTES = pytest.mark.parametrize(
    "step", [Step(), Step(SCATTERED), Step(SCATTERED, graph_runs=8)], ids=["mixed", "decodes", "graph"]
)


@pytest.mark.parametrize("cut", [1, 2, 12, 30])
def test_a_step_that_is_cut_in_two_matches_float64(backend, device, assert_close, cut):
    step = Step(((0, 1), (2, 1), (3, 1), (3, 20), (1, 4), (0, 7)))
    x, weights, output = step.prepare(device)
    expected, whole = step.expected(x, weights, output), step.routing(x.device)
    for start, stop in ((0, cut), (cut, len(x))):
        routing = whole.of_tokens(start, stop)
        assert (routing is None) == (not step.slots[start:stop].any())
        if routing:
            backend.lora_expand(
                backend.lora_shrink(x[start:stop], weights, routing), weights, routing, output[start:stop]
            )
    assert_close(output, expected)


def test_a_mixed_step_matches_float64(backend, device, dtype, assert_close):
    Step(dtype=dtype).check(backend, device, assert_close)
    Step(widths=(64, 32), rank=32, dtype=dtype).check(backend, device, assert_close)


@pytest.mark.parametrize("widths", [(64,), (5,), (72, 24), (130, 7, 33), (128, 32, 32), (16, 65, 1, 40)], ids=str)
def test_each_slice_goes_to_its_own_columns(backend, device, assert_close, widths):
    Step(((3, 1), (0, 1), (1, 3)), widths).check(backend, device, assert_close)


@pytest.mark.parametrize("rank", [16, 24, 64, pytest.param(264, marks=pytest.mark.slow)])
def test_any_rank_matches_float64(backend, device, assert_close, rank):
    Step(((3, 1), (1, 3)), (64, 32, 32), rank).check(backend, device, assert_close)


@pytest.mark.parametrize("inputs", [1, 37, 129, 200, 321])
def test_any_number_of_inputs_matches_float64(backend, device, assert_close, inputs):
    Step(((3, 1), (1, 3)), (32,), inputs=inputs).check(backend, device, assert_close)


@pytest.mark.parametrize(
    "sequences",
    [
        pytest.param(decodes(3), id="one decode"),
        pytest.param(SCATTERED, id="decodes in any order"),
        pytest.param(decodes(0, 0, *[2] * (RUN_TOKENS + 1), 3), id="decodes that share an adapter"),
        pytest.param(((0, 1), (0, 5)), id="no adapter"),
        pytest.param(((1, RUN_TOKENS - 1), (2, RUN_TOKENS), (3, RUN_TOKENS + 1)), id="prompts at the edge of a run"),
        pytest.param(((0, 3), (2, 2 * RUN_TOKENS + 1), (1, 2)), id="a short prompt after a long one"),
        pytest.param((*SCATTERED, (2, 1), (2, 5), (1, 1), (0, 2)), id="a segment of a decode and a prompt"),
    ],
)
def test_each_token_gets_its_own_adapter(backend, device, assert_close, sequences):
    Step(sequences, (32,)).check(backend, device, assert_close)


@ROUTES
def test_the_parts_of_a_shrink_add_up(backend, device, assert_close, step):
    step = replace(step, inputs=200)
    x, weights, _ = step.prepare(device)
    low, rows = backend.lora_shrink(x, weights, step.routing(device)), step.slots != BASE_SLOT
    assert low.is_contiguous() and low.dtype in (torch.float32, x.dtype)
    assert_close(low.sum(0).to(x.dtype).cpu()[rows], step.shrunk(x, weights)[rows])


@ROUTES
def test_an_expand_takes_one_part_that_no_shrink_made(backend, device, assert_close, step):
    step = replace(step, widths=(72,))
    _, weights, output = step.prepare(device)
    low = (torch.randn(len(output), step.rank) * (step.slots != BASE_SLOT)[:, None]).to(device, step.dtype)
    expected = step.expanded(low, weights, output)
    backend.lora_expand(low[None], weights, step.routing(device), output)
    assert_close(output, expected)


@ROUTES
@pytest.mark.parametrize("flaw", ["token", "base token", "a", "b"])
def test_a_nan_harms_no_other_row(backend, device, assert_close, step, flaw):
    step = replace(step, widths=(32,))
    x, weights, output = step.prepare(device)
    expected, slots = step.expected(x, weights, output), step.slots
    if flaw in ("a", "b"):
        (weights.a if flaw == "a" else weights.b[0])[2] = torch.nan
        harmed = slots == 2
    else:
        row = (slots == (3 if flaw == "token" else BASE_SLOT)).nonzero()[-1].item()
        x[row] = torch.nan
        harmed = (torch.arange(len(x)) == row) & (slots != BASE_SLOT)
    actual = step.updated(backend, x, weights, output).cpu()
    assert actual[harmed].isnan().all()
    assert_close(actual[~harmed], expected[~harmed])
    assert_same_bits(actual, output, slots == BASE_SLOT)


def test_the_input_may_be_a_view_and_is_left_as_it_was(backend, device, assert_close):
    step = Step()
    x, weights, output = step.prepare(device)
    view = x.new_full((len(x), step.inputs + 7), torch.nan)[:, 3:-4].copy_(x)
    assert_close(step.updated(backend, view, weights, output), step.expected(x, weights, output))
    assert torch.equal(view, x)


def test_one_routing_serves_layers_of_other_shapes(backend, device, assert_close):
    routing = Step().routing(device)
    for step in (Step(widths=(64,), rank=32), Step(widths=(7, 9), inputs=37)):
        x, weights, output = step.prepare(device)
        expected = step.expected(x, weights, output)
        backend.lora_expand(backend.lora_shrink(x, weights, routing), weights, routing, output)
        assert_close(output, expected)


def check_replays(backend, device, assert_close, record, first, others):
    """The tensors stay and their contents change, so whatever a backend kept from an earlier call is stale."""
    first = replace(first, graph_runs=max_runs(len(first.sequences), NUM_ADAPTERS))
    (x, weights, before), routing = first.prepare(device), first.routing(device)
    output = before.clone()
    replay, _ = record(lambda: backend.lora_expand(backend.lora_shrink(x, weights, routing), weights, routing, output))
    for sequences in others:
        step = replace(first, sequences=sequences)
        fresh = step.routing(device)
        routing.slots.copy_(fresh.slots), routing.runs.copy_(fresh.runs), output.copy_(before)
        replay()
        assert_close(output, step.expected(x, weights, before))
        assert_same_bits(output, before, step.slots == BASE_SLOT)


def test_routing_for_a_graph_may_change_between_calls(backend, device, assert_close):
    others = [decodes(3, 2, 2, 1, 0), decodes(0, 0, 0, 0, 0), decodes(0, 3, 3, 3, 3)]
    check_replays(backend, device, assert_close, lambda call: (call, call()), Step(decodes(1, 1, 0, 0, 0)), others)


@pytest.mark.parametrize("num_adapters", [1, 2, 3, 16])
def test_max_runs_is_the_most_that_any_batch_needs(num_adapters):
    limit = 4 * RUN_TOKENS
    own = [0] + [(len(encode_routing(find_segments([1], [count]), 0)) - count) // 3 for count in range(1, limit + 1)]
    most = [0] * (limit + 1)  # by the number of tokens, over every way to share them among the adapters so far
    for _ in range(num_adapters):
        most = [max(most[tokens - count] + own[count] for count in range(tokens + 1)) for tokens in range(limit + 1)]
    for tokens in range(1, limit + 1):
        assert most[tokens] <= max_runs(tokens, num_adapters) <= most[tokens] + 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_steps_match_float64(backend, device, assert_close, seed):
    dice = random.Random(seed)
    counts = [1] * dice.randint(0, 12) + [dice.randint(1, 70) for _ in range(dice.randint(1, 4))]
    sequences = tuple((dice.randint(0, NUM_ADAPTERS), count) for count in counts)
    unit = dice.choice([1, 8, 32])
    widths = tuple(unit * dice.randint(1, 160 // unit) for _ in range(dice.randint(1, 4)))
    Step(sequences, widths, 8 * dice.randint(1, 5), unit * dice.randint(1, 300 // unit)).check(
        backend, device, assert_close
    )


LARGE = Step((*SCATTERED, (1, 700), (0, 90), (3, 513)), (4096, 1024, 1024), 8, 4096)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step",
    [LARGE, replace(LARGE, widths=(11008, 11008), rank=64), replace(LARGE, widths=(4096,), rank=16, inputs=11008)],
    ids=["qkv", "gate and up", "down"],
)
def test_steps_of_a_large_model_match_float64(backend, gpu, assert_close, step):
    step.check(backend, gpu, assert_close)


@pytest.mark.gpu
def test_a_graph_replays_right_with_other_adapters(backend, gpu, assert_close, record):
    if backend.name == "ipex":
        pytest.skip("it cannot be recorded")
    shares = [(0, 33, 33, 14), (80, 0, 0, 0), (5, 0, 74, 1)]
    others = [decodes(*(slot for slot, count in enumerate(share) for _ in range(count))) for share in shares]
    check_replays(backend, gpu, assert_close, record, replace(LARGE, sequences=decodes(*[1] * 80)), others)
