"""The cache's layout is the backend's own, so writes are judged by what attention reads back."""

import random
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import pytest
import torch

from tests.support.fp8_rounding import nearest_fp8
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import Batch, CacheShape, Kernels, UnsupportedError

MIXED = ((1, 1), (1, 33), (1, 150), (21, 21), (1, 40), (19, 131))


def is_for_intel_cards(backend):
    return backend.name == "vllm-xpu" or (backend.name == "ipex" and not backend.capturable)


@pytest.fixture
def make_step(backend):
    """For tests that are not about the dtype or the head size, of which Intel's XPU kernels take only some."""
    return partial(Step, head_size=64, dtype=torch.float16) if is_for_intel_cards(backend) else Step


@dataclass(frozen=True)
class Step:
    """Sequences are (new tokens, context). Pages are shuffled, and every slot that must not count is poisoned."""

    sequences: tuple = MIXED
    kv_heads: int = 2
    group: int = 3
    head_size: int = 32
    block_size: int = 16
    window: int | None = None
    dtype: torch.dtype = torch.float32
    shuffled: bool = True
    first_page: int = 1
    shares_first_page: bool = False
    has_fp8_cache: bool = False
    decode_width: int = 1
    is_causal: bool = True
    has_sinks: bool = False
    soft_cap: float | None = None
    images: tuple = ()  # that attend both ways: the sequence, the first position and the end of each

    def __str__(self):
        return f"{self.kv_heads}x{self.group}x{self.head_size}-block{self.block_size}-window{self.window}"

    def prepare(self, backend, device):
        """The cache with the earlier tokens in it, the batch, the new q/k/v, and the keys and values of all tokens."""
        if device.type == "cpu" and backend.name == "triton" and self.dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter cannot multiply matrices in bfloat16")
        counts, lengths = (list(column) for column in zip(*self.sequences, strict=True))
        width, size = -(-max(lengths) // self.block_size) + 1, len(lengths)
        order = torch.randperm if self.shuffled else torch.arange
        tables = order(size * width).view(size, width) + self.first_page
        if self.shares_first_page:
            tables[:, 0] = tables[0, 0]
        shape = CacheShape(self.kv_heads, self.head_size, torch.float8_e4m3fn if self.has_fp8_cache else self.dtype)
        cache = backend.allocate_cache(shape, size * width + self.first_page, self.block_size, device)
        # IPEX on a CPU multiplies the values before a window by 0. In a server, those are the sequence's own.
        poison = 1000 if backend.name == "ipex" and not is_for_intel_cards(backend) and self.window else torch.nan
        poison = 0x7F if self.has_fp8_cache else poison  # the bits of NaN
        cache.keys.fill_(poison), cache.values.fill_(poison)

        tokens, slots, positions = [], [], []
        for table, (count, length) in zip(tables, self.sequences, strict=True):
            every = torch.arange(length)
            own_slots = (table[every // self.block_size] * self.block_size + every % self.block_size).to(device)
            table[-(-length // self.block_size) :] = 0
            tokens.append(torch.randn(length, 2 * self.kv_heads, self.head_size).to(device, self.dtype))
            if self.shares_first_page:
                tokens[-1][: self.block_size] = tokens[0][: self.block_size]
            seen = slice(max(0, length - count + 1 - (self.window or length)), length - count)
            if seen.start < seen.stop:
                backend.write_cache(*tokens[-1][seen].chunk(2, dim=1), cache, own_slots[seen])
            slots.append(own_slots[-count:]), positions.append(every[-count:])

        def int32(values):
            return torch.as_tensor(values, dtype=torch.int32).to(device)

        decodes = next((index for index, count in enumerate(counts) if count > self.decode_width), size)
        batch = Batch(
            torch.cat(positions).to(device), torch.cat(slots), int32(tables), int32([0, *accumulate(counts)]),
            int32(lengths), decodes, counts, lengths, decode_width=self.decode_width, is_causal=self.is_causal,
        )  # fmt: skip
        if self.images:
            ends = [self.visible_ends(row, length)[-count:] for row, (count, length) in enumerate(self.sequences)]
            batch = replace(batch, visible_ends=torch.cat(ends).to(device))
        new = torch.cat([own[-count:] for own, count in zip(tokens, counts, strict=True)])
        query = (2 * torch.randn(len(new), self.kv_heads * self.group, self.head_size)).to(new)
        fused = torch.cat((query, new), dim=1).split([query.shape[1], self.kv_heads, self.kv_heads], dim=1)
        return cache, batch, fused, tokens

    def visible_ends(self, sequence, length):
        ends = torch.arange(1, length + 1)
        for row, start, end in self.images:
            if row == sequence:
                ends[start:end] = end
        return ends

    def sinks(self, device):
        """From one that takes most of the weight to one that takes none. A graph can record their making."""
        heads = self.kv_heads * self.group
        return (7 - torch.arange(heads, device=device) * (11 / max(1, heads - 1))).to(self.dtype)

    def expected(self, query, tokens):
        outputs = []
        exact = torch.device("cpu") if query.device.type == "xpu" else query.device  # not every Arc has float64
        for row, queries in enumerate(query.split([count for count, _ in self.sequences])):
            own = tokens[row]
            stored = nearest_fp8(own) if self.has_fp8_cache else own
            keys, values = stored.to(exact).double().repeat_interleave(self.group, dim=1).chunk(2, dim=1)
            scores = torch.einsum("qhd,khd->hqk", queries.to(exact).double(), keys) * self.head_size**-0.5
            every = torch.arange(len(own), device=exact)
            distance = every[-len(queries) :, None] - every
            if self.soft_cap:
                scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
            later = every >= self.visible_ends(row, len(own))[-len(queries) :, None].to(exact)
            scores.masked_fill_(later & self.is_causal | (distance >= (self.window or len(own))), -torch.inf)
            if self.has_sinks:
                scores = torch.cat(
                    (scores, self.sinks(query.device).to(scores)[:, None, None].expand(-1, len(queries), 1)), -1
                )
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(own)], values))
        return torch.cat(outputs).cpu()

    def attend(self, backend, query, cache, batch):
        sinks = self.sinks(query.device) if self.has_sinks else None
        return backend.attend(query, cache, batch, self.head_size**-0.5, self.window, sinks, self.soft_cap)

    def check(self, backend, device, assert_close, **batch_changes):
        cache, batch, (query, key, value), tokens = self.prepare(backend, device)
        batch = replace(batch, **batch_changes)
        backend.write_cache(key, value, cache, batch.slots)
        output = self.attend(backend, query, cache, batch)
        assert output.is_contiguous()
        assert_close(output, self.expected(query, tokens))


def test_a_mixed_step_matches_float64(backend, device, dtype, assert_close, make_step):
    make_step(dtype=dtype).check(backend, device, assert_close)


COMMON = [
    Step(head_size=64, block_size=16, dtype=torch.float16),
    Step(group=4, head_size=128, block_size=64, dtype=torch.bfloat16),
    Step(group=4, head_size=128, block_size=64, dtype=torch.float16, window=32),
]


@pytest.mark.parametrize("step", COMMON, ids=str)
def test_no_backend_refuses_the_common_shapes(backend, device, assert_close, step):
    if backend.name == "packed":
        step = replace(step, dtype=torch.float32)
    try:
        step.check(backend, device, assert_close)
    except UnsupportedError as error:
        pytest.fail(f"{backend.name}: {error}")


def test_decodes_that_share_a_prefix_match(backend, device, assert_close, make_step):
    heads = 2 * torch.get_num_threads() + 1  # so many make IPEX on a CPU look for a beam search
    step = make_step(tuple((1, 20 + row) for row in range(4)), kv_heads=1, group=heads, shares_first_page=True)
    step.check(backend, device, assert_close)


def test_a_fresh_cache_needs_no_clearing(backend, device, assert_close, monkeypatch):
    empty, empty_like = torch.empty, torch.empty_like
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda *size, **options: empty(*size, **options).fill_(torch.nan))
        patch.setattr(torch, "empty_like", lambda x: empty_like(x).fill_(torch.nan))
        cache = backend.allocate_cache(CacheShape(1, 64, torch.float16), 1, 16, device)
    query, key, value = torch.randn(3, 1, 1, 64).to(device, torch.float16)
    zero, ones = torch.zeros(1, dtype=torch.int64, device=device), torch.ones(1, dtype=torch.int32, device=device)
    batch = Batch(zero, zero, zero.int()[None], torch.cat((zero.int(), ones)), ones, 1, [1], [1])
    backend.write_cache(key, value, cache, batch.slots)
    assert_close(backend.attend(query, cache, batch, 0.125, None), value.cpu().double())


SHORT = ((1, 70), (23, 75))
SHAPES = [
    Step(SHORT, kv_heads=3, group=1, head_size=80, block_size=8),
    Step(SHORT, kv_heads=1, group=5, head_size=96, block_size=256),
    Step(SHORT, kv_heads=1, group=7, head_size=128, block_size=64),
    Step(SHORT, kv_heads=1, group=16, head_size=8, block_size=32),
    Step(SHORT, kv_heads=1, group=2, head_size=256, block_size=128),
]


@pytest.mark.parametrize("step", SHAPES, ids=str)
def test_any_group_head_size_and_block_size_works(backend, device, assert_close, step):
    replace(step, dtype=torch.float16).check(backend, device, assert_close)


@pytest.mark.parametrize("window", [1, 5, 32, 100, 1000])
def test_a_window_reads_nothing_before_it(backend, device, assert_close, make_step, window):
    make_step(((1, 3), (1, 70), (45, 45), (25, 140)), kv_heads=1, window=window).check(backend, device, assert_close)


@pytest.mark.parametrize("lengths", [(200,), (64, 64), (1, 2, 3, 31, 32, 33, 65), (5, 300, 9, 290)], ids=str)
def test_decodes_match_whether_split_or_grouped(backend, device, assert_close, make_step, lengths):
    step = make_step(tuple((1, length) for length in lengths), kv_heads=1, shuffled=len(lengths) > 1)
    step.check(backend, device, assert_close)


def test_a_long_chunk_over_a_cached_prefix_matches(backend, device, assert_close, make_step):
    make_step(((530, 540),), kv_heads=1, group=1).check(backend, device, assert_close)


@pytest.mark.parametrize("window", [None, 20])
def test_decodes_need_no_lengths_on_the_host(backend, device, assert_close, make_step, window):
    make_step(((1, 1), (1, 70), (1, 16)), window=window).check(backend, device, assert_close, host_context_lens=None)


@pytest.mark.parametrize(("kv_heads", "group", "head_size"), [(2, 5, 80), (9, 1, 16), (1, 2, 64)])
def test_rope_fused_with_the_write_matches_float64(backend, device, dtype, assert_close, kv_heads, group, head_size):
    step = Step(((1, 9), (5, 5)), kv_heads, group, head_size, dtype=dtype)
    cache, batch, (query, key, value), tokens = step.prepare(backend, device)
    angles = torch.randn(9, head_size // 2).double()

    def turned(x):
        pairs = torch.complex(*x.cpu().double().chunk(2, dim=-1)) * torch.exp(1j * angles[batch.positions.cpu(), None])
        return torch.cat((pairs.real, pairs.imag), dim=-1)

    expected_query, expected_keys = turned(query), turned(key).to(key)
    tokens[0][-1:, :kv_heads], tokens[1][:, :kv_heads] = expected_keys.split([1, 5])
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1).float().to(device)
    backend.rope_and_write_cache(query, key, value, cos_sin, cache, batch)
    assert_close(query, expected_query)
    # A small query keeps a key's last bit, which depends on how it was rounded, from moving the weights.
    assert_close(step.attend(backend, query / 8, cache, batch), step.expected(query / 8, tokens))


@pytest.mark.parametrize("sequences", [((1, 9),), ((1, 9), (5, 5))], ids=["one token", "six"])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_quarter_of_each_head_is_rotated_and_the_whole_is_stored(backend, device, assert_close, sequences, kv_heads):
    step = Step(sequences, kv_heads, 2, 256, dtype=torch.float32 if backend.name == "packed" else torch.float16)
    cache, batch, (plain_query, key, value), tokens = step.prepare(backend, device)
    with_gates = torch.cat((plain_query, plain_query), dim=-1)  # as Qwen3.5 projects them
    query, angles = with_gates[..., :256], torch.randn(9, 32).double()
    expected = [x.cpu().to(torch.float64, copy=True) for x in (with_gates, key)]
    for x in expected:
        pairs = torch.complex(x[..., :32], x[..., 32:64]) * torch.exp(1j * angles[batch.positions.cpu(), None])
        x[..., :32], x[..., 32:64] = pairs.real, pairs.imag

    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1).float().to(device)
    Kernels.all_from(backend, ReferenceBackend()).rope.rope(query[..., :64], key[..., :64], batch.positions, cos_sin)
    assert_close(with_gates, expected[0]), assert_close(key, expected[1])
    backend.write_cache(key, value, cache, batch.slots)
    for own, keys in zip(tokens, key.split(batch.host_query_lens), strict=True):
        own[-len(keys) :, :kv_heads] = keys
    assert_close(step.attend(backend, query, cache, batch), step.expected(query, tokens))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_steps_match_float64(backend, device, assert_close, make_step, seed):
    dice = random.Random(seed)
    counts = [dice.choice([1, dice.randint(2, 70)]) for _ in range(dice.randint(1, 6))]
    sequences = tuple((count, count + dice.choice([0, dice.randint(1, 130)])) for count in counts)
    group, block_size, window = dice.randint(1, 16), 8 << dice.randint(0, 5), dice.choice([None, dice.randint(1, 120)])
    make_step(sequences, 1, group, block_size=block_size, window=window).check(backend, device, assert_close)


LARGE = Step(((1, 9000), (1, 1), (700, 700), (513, 4100), (2, 2)), 8, 4, 128, 64, dtype=torch.bfloat16)
BROAD = replace(LARGE, kv_heads=4, group=6, head_size=256)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step", [LARGE, BROAD, replace(LARGE, window=1000), replace(LARGE, sequences=((1, 300), (1, 77)) * 80)], ids=str
)
def test_steps_of_a_large_model_match_float64(backend, gpu, assert_close, step):
    step.check(backend, gpu, assert_close)


@pytest.mark.gpu
def test_pages_beyond_two_billion_elements_are_reached(backend, gpu, assert_close):
    if torch.get_device_module(gpu).get_device_properties(gpu).total_memory < 20 << 30:
        pytest.skip("needs a card with 20 GiB")
    replace(LARGE, sequences=SHORT, first_page=2**31 // (8 * 128 * 64)).check(backend, gpu, assert_close)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 300])
def test_a_graph_replays_right_with_other_lengths(backend, gpu, assert_close, record, window):
    if is_for_intel_cards(backend) and not backend.capturable:
        pytest.skip("it cannot be recorded")
    step = replace(LARGE, sequences=((1, 5000), (1, 1), (1, 640)), window=window)
    cache, batch, (query, key, value), tokens = step.prepare(backend, gpu)
    backend.write_cache(key, value, cache, batch.slots)
    padding = replace(batch, context_lens=torch.ones_like(batch.context_lens), host_context_lens=None)
    replay, output = record(lambda: step.attend(backend, query, cache, padding))
    padding.context_lens.copy_(batch.context_lens)
    replay()
    assert_close(output, step.expected(query, tokens))
