"""Ranks are threads. The oracles are the filters as they are defined, in float64, and the sampler on one rank."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec.structs import astuple

from tests.kernels.ops.test_sampling import DEFAULTS, expected_token, make_inputs
from tests.support.devices import CardLike
from tests.support.thread_ranks import on_threads
from xpuray_kernels.backends.reference.backend import ReferenceBackend
from xpuray_kernels.ops.candidates import are_candidates_enough
from xpuray_kernels.ops.interface import Kernels
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.models.sharding import Shard
from xpuray_worker.running.floors import MANY_ROWS, apply_filters
from xpuray_worker.running.sampler import Sampler

KERNELS = Kernels.all_from(ReferenceBackend())
VOCABULARY = 700  # shards of 384 and 316, or 256, 256 and 188
MIXES = [
    dict(zip(("temperature", "top_k", "top_p", "min_p"), values, strict=True))
    for values in itertools.product((0.0, 0.6, 4.0), (0, 1, 20, 63, 64, 300, 9999), (1.0, 0.93, 0.31), (0.0, 0.07))
]
SHORT_MIXES = [mix for mix in MIXES if are_candidates_enough(mix["top_k"], mix["top_p"], mix["min_p"])]
LOGITS = {
    "normal": lambda x: x * 3,
    "flat": lambda x: x * 0,  # with zeros of both signs
    "nearly flat": lambda x: x * 1e-5 - 7,
    "tied across shards": lambda x: x.round() - 1,
    "first shard masked": lambda x: x.index_fill(1, torch.arange(384), -torch.inf),
    "three tokens left": lambda x: x.masked_fill(
        torch.arange(VOCABULARY) % 97 + torch.arange(VOCABULARY) // 200 > 0, -torch.inf
    ),
}


class Threads(Alone):
    def __init__(self, rank, slots, barrier):
        self.rank, self.world_size, self.slots, self.barrier = rank, len(slots), slots, barrier
        self.sizes = []

    def all_reduce(self, tensor):
        assert tensor.dtype == torch.int32 and tensor.is_contiguous()
        self.sizes.append(tensor.nbytes)
        self.slots[self.rank] = tensor
        self.barrier.wait()
        total = sum(self.slots)
        self.barrier.wait()
        return total

    all_gather = None


def on_ranks(world_size, logits, call):
    """What every rank got, and the bytes in each exchange."""
    slots, barrier = [None] * world_size, threading.Barrier(world_size, timeout=60)

    def run(collective):
        sampler = Sampler(KERNELS, collective, Device(), logits.shape[1], Shard(collective.rank, world_size))
        return call(sampler, logits[:, sampler.span.start : sampler.span.stop])

    ranks = [Threads(rank, slots, barrier) for rank in range(world_size)]
    with ThreadPoolExecutor(world_size) as pool:
        first, *others = pool.map(run, ranks)
    assert all(other == first for other in others)
    return first, ranks[0].sizes


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def inputs_for(mixes):
    return make_inputs("cpu", mixes, list(range(len(mixes))), [11] * len(mixes))


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("needs_floors", [False, True])
@pytest.mark.parametrize("kind", LOGITS)
def test_ranks_pick_what_one_rank_does_under_every_mix_of_filters(world_size, needs_floors, kind):
    mixes = MIXES if needs_floors else SHORT_MIXES
    logits, inputs = LOGITS[kind](randn(len(mixes), VOCABULARY)), inputs_for(mixes)
    before = logits.clone()
    tokens, sizes = on_ranks(world_size, logits, lambda sampler, own: sampler.pick(own, inputs, needs_floors).tolist())
    assert tokens == [expected_token(logits[row], mix, row, 11) for row, mix in enumerate(mixes)]
    assert tokens == KERNELS.sample.sample(logits, inputs).tolist()
    assert len(sizes) == (9 if needs_floors else 1) and torch.equal(logits, before)


@pytest.mark.parametrize("kind", LOGITS)
def test_a_row_has_the_same_floor_among_many_rows_as_among_few(kind):
    def kept(copies):
        inputs = inputs_for(MIXES * copies)

        def call(sampler, own):
            is_kept = apply_filters(own, inputs, sampler._collective).isfinite().sum(1)
            return sampler._collective.all_reduce(is_kept.int()).tolist()

        return on_ranks(3, LOGITS[kind](randn(len(MIXES), VOCABULARY)).repeat(copies, 1), call)

    (few, few_sizes), (many, many_sizes) = kept(1), kept(2)
    assert len(few) <= MANY_ROWS < len(many) and many == few * 2
    assert (len(few_sizes), len(many_sizes)) == (9, 17)


@pytest.mark.parametrize("kind", LOGITS)
def test_a_greedy_pick_is_the_lowest_id_among_equals_and_takes_one_exchange(kind):
    logits = LOGITS[kind](randn(9, VOCABULARY)).bfloat16()
    tokens, sizes = on_ranks(3, logits, lambda sampler, own: sampler.pick(own, None).tolist())
    assert tokens == logits.float().numpy().argmax(1).tolist() and sizes == [9 * 3 * 8]


@pytest.mark.parametrize("needs_floors", [False, True])
@pytest.mark.parametrize("mix", [None, {}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}, {"temperature": 1e-42}], ids=str)
def test_a_row_that_is_broken_in_any_shard_gives_minus_one_and_harms_no_other(mix, needs_floors):
    logits = randn(5, VOCABULARY)
    logits[0, 699], logits[1, 3], logits[2], logits[3], logits[4, 300] = torch.nan, torch.inf, -torch.inf, torch.nan, 99
    inputs = None if mix is None else inputs_for([mix] * 5)
    tokens, _ = on_ranks(3, logits, lambda sampler, own: sampler.pick(own, inputs, needs_floors).tolist())
    assert tokens == [-1, -1, -1, -1, 300]


@pytest.mark.parametrize("mix", [{"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 100, "top_p": 0.95}], ids=str)
def test_a_draft_takes_one_exchange_and_nearly_always_equals_the_pick(mix):
    logits, inputs = randn(200, 5000) * 4, inputs_for([mix] * 200)
    drafts, sizes = on_ranks(2, logits, lambda sampler, own: sampler.pick_draft(own, inputs).tolist())
    assert (torch.tensor(drafts) == KERNELS.sample.sample(logits, inputs)).sum() >= 194 and len(sizes) == 1


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("widths", [[0] * 4, [5, 0, 20, 1], [300, 1000, 2, 2]], ids=str)
def test_logprobs_are_those_of_the_whole_row(world_size, widths):
    logits, chosen = randn(4, VOCABULARY) * 3, torch.tensor([0, 255, 384, 699], dtype=torch.int32)
    scores, sizes = on_ranks(world_size, logits, lambda sampler, own: sampler.score(own, chosen, widths).read())
    assert len(sizes) == (world_size > 1)
    for score, row, token, width in zip(scores, logits.double().log_softmax(1), chosen, widths, strict=True):
        values, ids = row.topk(min(width, VOCABULARY))
        own, top_ids, top_values = astuple(score)
        assert own == pytest.approx(float(row[token]), abs=1e-5) and top_ids == ids.tolist()
        assert top_values == pytest.approx(values.tolist(), abs=1e-5)


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize(
    ("is_random", "needs_floors", "calls"), [(False, False, 1), (True, False, 1), (True, True, 17)]
)
def test_a_pick_reads_nothing_on_the_host_and_moves_under_a_hundredth_of_the_logits(
    world_size, is_random, needs_floors, calls
):
    logits = torch.empty(256, 248_320, dtype=torch.bfloat16, device="meta")  # which has no values to read
    inputs = make_inputs("meta", [DEFAULTS] * 256, [0] * 256, [0] * 256) if is_random else None
    shape, sizes = on_ranks(world_size, logits, lambda sampler, own: sampler.pick(own, inputs, needs_floors).shape)
    assert shape == (256,) and len(sizes) == calls and sum(sizes) < logits.nbytes / 100


@pytest.mark.parametrize(("rows", "width", "calls"), [(1, 0, 1), (40, 20, 1), (20, 500, 2)])
def test_logprobs_from_recorded_sums_equal_the_eager_ones(rows, width, calls):
    logits, chosen = randn(rows, VOCABULARY).round(), torch.arange(rows) * 17

    def run(collective):
        sampler = Sampler(
            KERNELS, collective, device := CardLike(), VOCABULARY, Shard(collective.rank, collective.world_size)
        )
        sampler.sums.capture()
        assert sampler.sums.problem(collective) is None
        own, device.replays = logits[:, sampler.span.start : sampler.span.stop], 0
        eager, replayed = (sampler.score(own, chosen, [width] * rows, is_replayed=each) for each in (False, True))
        assert replayed.read() == eager.read()
        return device.replays

    assert on_threads(2, run) == [calls] * 2


def test_a_recorded_sum_that_repeats_its_first_result_on_one_rank_is_rejected_by_all():
    class Stale(CardLike):
        def capture(self, compute):
            output = compute().clone()
            return lambda: (compute(), output)[1]

    def run(collective):
        sums = Sampler(
            KERNELS,
            collective,
            Stale() if collective.rank else CardLike(),
            VOCABULARY,
            Shard(collective.rank, collective.world_size),
        ).sums
        sums.capture()
        return sums.problem(collective)

    assert on_threads(2, run) == ["a replayed all-reduce for logprobs gave rank 1 wrong values"] * 2
