"""The vllm-xpu backend at shapes that it must take. Here every refusal that is not asked for is a failure."""

import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.ops import test_attention, test_delta
from tests.support.stand_ins import vllm_xpu
from tests.support.vendor_limits import DocumentedLimitError, mark_limits
from xpuray_kernels.autotune.trial.cases import CASES, Cases
from xpuray_kernels.autotune.trial.records import ExpertShapes, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.interface import CacheShape, UnsupportedError
from xpuray_kernels.ops.quantized import Format, QuantizedWeight

BF16, XPU = torch.bfloat16, torch.device("xpu")
# heads, KV heads, and the delta net's key heads and value heads
QWEN3_5 = {"27B": (24, 4, 16, 48), "35B-A3B": (16, 2, 16, 32)}
FORMS = ["16 bits", "int4", "fp8 blocks", "fp8 rows", "fp8 whole"]
each_rank_count = pytest.mark.parametrize("ranks", [1, 2, 4])


@pytest.fixture
def backend(monkeypatch, device):
    if device.type == "cpu":
        vllm_xpu.install(monkeypatch)
    elif device.type != "xpu":
        pytest.skip("needs an XPU, or no GPU for the stand-in")
    return load_backend("vllm-xpu", XPU)


@pytest.fixture
def stand_in(backend, device):
    if device.type != "cpu":
        pytest.skip("needs the stand-in")
    return backend


def random_stack(form, size, dtype, device, scale_dtype=None):
    """A stack or a matrix, and its elements in float64."""
    *_, outputs, inputs = size
    if form == "16 bits":
        weights = (torch.randn(size) / inputs**0.5).to(dtype)
        return weights.to(device, copy=True), weights.double()
    rows, columns = {"int4": (1, 128), "fp8 blocks": (128, 128), "fp8 rows": (1, inputs)}.get(form, size[-2:])
    scales = (0.2 + torch.rand(*size[:-2], outputs // rows, inputs // columns)).repeat_interleave(rows, -2)
    if form == "int4":
        codes, scales = torch.randint(16, size, dtype=torch.uint8), (scales / 4 / inputs**0.5).to(scale_dtype or dtype)
        numbers, values = codes.double() - 8, codes[..., ::2] + 16 * codes[..., 1::2]
    else:
        numbers, scales = (64 * torch.randn(size)).to(torch.float8_e4m3fn), scales / 64 / inputs**0.5
        numbers, values = numbers.double(), numbers.view(torch.uint8)
    exact = numbers * scales.double().repeat_interleave(columns, -1)
    return QuantizedWeight(form.split()[0], values.to(device), scales.to(device)), exact


class Mixture:
    def __init__(self, form, device, dtype=BF16, sizes=(5, 2, 256, 128), normalizes=True, scale_dtype=None):
        self.count, per_token, self.hidden, width = sizes
        rest = dtype, device, scale_dtype
        gate_up, self.gate_up = random_stack(form, (self.count, 2 * width, self.hidden), *rest)
        down, self.down = random_stack(form, (self.count, self.hidden, width), *rest)
        self.experts, self.dtype, self.device = Experts(gate_up, down, per_token, normalizes), dtype, device

    def inputs(self, tokens):
        """Views with gaps between the rows."""
        both = torch.randn(tokens, self.hidden + self.count).to(self.device, self.dtype)
        return both.split([self.hidden, self.count], dim=1)

    def expected(self, x, logits):
        total = torch.zeros(x.shape, dtype=torch.float64)
        for row, shares, result in zip(x.cpu().double(), logits.cpu().double().softmax(1), total, strict=True):
            best = shares.argsort(descending=True, stable=True)[: self.experts.per_token]
            for expert in best:
                gate, up = (self.gate_up[expert] @ row).chunk(2)
                result += shares[expert] * self.down[expert] @ (gate * gate.sigmoid() * up)
            result /= shares[best].sum() if self.experts.normalizes else 1
        return total

    def check(self, backend, assert_close, *token_counts):
        packed = backend.pack_experts(self.experts)
        for x, logits in map(self.inputs, token_counts):
            mixed = backend.mix_experts(x, logits, packed)
            assert mixed.is_contiguous() and mixed.dtype == self.dtype
            assert_close(mixed, self.expected(x, logits))


@each_rank_count
@pytest.mark.parametrize("model", QWEN3_5)
@pytest.mark.parametrize("has_fp8_cache", [False, True], ids=["16 bits", "fp8"])
def test_the_attention_of_qwen3_5_matches_float64(backend, device, assert_close, model, ranks, has_fp8_cache):
    heads, kv_heads = (max(1, count // ranks) for count in QWEN3_5[model][:2])
    step = test_attention.Step(((1, 70), (1, 1), (18, 66)), kv_heads, heads // kv_heads, 256, 64, dtype=BF16)
    replace(step, has_fp8_cache=has_fp8_cache).check(backend, device, assert_close)


@each_rank_count
@pytest.mark.parametrize("model", QWEN3_5)
def test_the_delta_net_of_qwen3_5_matches_float64(backend, device, model, ranks):
    shape = DeltaShape(*(count // ranks for count in QWEN3_5[model][2:]), 128, 128, 4)
    test_delta.Step(((1, 9), (1, 1), (2, 2), (2, 70)), shape, BF16, gap=8).check(backend, device)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow), 4])
@pytest.mark.parametrize("form", FORMS[:3])
def test_experts_of_the_size_of_qwen3_5_match_float64(backend, device, assert_close, form, ranks):
    Mixture(form, device, sizes=(9, 8, 2048, 512 // ranks)).check(backend, assert_close, 1)


def test_eight_of_256_experts_are_chosen(backend, device, assert_close):
    Mixture("16 bits", device, sizes=(256, 8, 32, 32)).check(backend, assert_close, 1, 9)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("dtype", "normalizes"), [(BF16, True), (torch.float16, False)], ids=str)
def test_experts_match_float64(backend, device, assert_close, form, dtype, normalizes):
    Mixture(form, device, dtype, normalizes=normalizes).check(backend, assert_close, 1, 11)


@pytest.mark.parametrize("form", FORMS)
def test_experts_are_packed_in_place(backend, device, assert_close, monkeypatch, form):
    monkeypatch.setattr("xpuray_kernels.backends.vllm_xpu.experts._TRANSPOSED_AT_ONCE_BYTES", 140_000)
    mixture = Mixture(form, device)
    stack, packed = mixture.experts.gate_up, backend.pack_experts(mixture.experts)
    assert packed.gate_up.values.data_ptr() == (stack if form == "16 bits" else stack.values).data_ptr()
    x, logits = mixture.inputs(9)
    assert_close(backend.mix_experts(x, logits, packed), mixture.expected(x, logits))


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda down: replace(down, zeros=torch.full_like(down.scales, 7, dtype=torch.uint8)), "zero points"),
        (lambda down: replace(down, columns=torch.arange(128).repeat(5, 1)), "act-order"),
        (lambda down: replace(down, scales=down.scales.float()), "would round"),
        (lambda down: replace(down, kind="int8"), "int8"),
        (lambda down: replace(down, kind="fp8", scales=down.scales.float().repeat(1, 1, 2)), "whole blocks"),
    ],
)
def test_experts_that_are_refused_stay_as_they_were(backend, device, edit, complaint):
    experts = Mixture("int4", device).experts
    before = experts.gate_up.values.clone()
    with pytest.raises(UnsupportedError, match=complaint):
        backend.pack_experts(replace(experts, down=edit(experts.down)))
    assert torch.equal(experts.gate_up.values, before)


def test_float16_scales_of_experts_are_refused_under_bfloat16(backend, device, assert_close):
    with pytest.raises(UnsupportedError, match="would round them"):
        Mixture("int4", device, scale_dtype=torch.float16).check(backend, assert_close, 1)


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.float32], ids=str)
def test_the_int4_matmul_keeps_scales_that_bfloat16_cannot_hold(stand_in, scale_dtype):
    """The two groups cancel but for the last bits of a scale."""
    values = torch.tensor([0x99] * 16 + [0x77] * 16, dtype=torch.uint8).repeat(8, 1)
    scales = torch.tensor([1 + 2**-10, 1], dtype=scale_dtype).repeat(8, 1)
    packed = stand_in.pack_quantized(QuantizedWeight("int4", values, scales), None)
    assert stand_in.quantized_linear(torch.ones(1, 64, dtype=BF16), packed).tolist() == [[2**-5] * 8]


def test_scales_are_not_given_to_a_kernel_that_was_made_for_another_dtype(stand_in, device):
    weights = [random_stack("int4", (8, 128), dtype, device)[0] for dtype in (BF16, torch.float16)]
    first, second = (stand_in.pack_quantized(weight, None) for weight in weights)
    stand_in.quantized_linear(x := torch.ones(1, 128, dtype=BF16), first)
    with pytest.raises(UnsupportedError, match="differ in dtype"):
        stand_in.quantized_linear(x, second)


def test_the_decodes_of_a_mixed_step_get_the_kernel_that_splits_a_context(stand_in, device, assert_close):
    test_attention.Step(((1, 200), (1, 3), (20, 40), (1, 9)), dtype=BF16).check(stand_in, device, assert_close)
    assert sys.modules[vllm_xpu.FLASH].launches == [("split decode", 2, 200), ("prefill", 21, 40)]


@pytest.mark.parametrize("cuts", [[70], [1, 2, 4, 5, 8, 41, 42, 43]], ids=str)
def test_the_delta_net_in_chunks_matches_transformers(backend, device, cuts):
    test_delta.check_against_transformers(backend, device, cuts, DeltaShape(2, 4, 64, 128, 4), BF16)


@pytest.mark.parametrize(
    ("operation", "weight_format"),
    [("delta", None), *(("experts", each) for each in (None, Format("int4", 128), Format("fp8", 128)))],
    ids=["delta", "experts", "int4 experts", "fp8 experts"],
)
def test_the_cases_of_the_start_up_trial_agree_with_the_reference(backend, device, operation, weight_format):
    sizes = {"hidden_size": 256, "num_heads": 1, "num_kv_heads": 1, "head_size": 64, "mlp_width": 64}
    layers = {"delta": DeltaShape(2, 4, 64, 64, 4), "experts": ExpertShapes(count=5, per_token=2, width=128)}
    shapes = Shapes(dtype="bfloat16", vocab_size=9, block_size=16, weight_format=weight_format, **sizes, **layers)
    subjects = Cases(backend, shapes, device, BF16), Cases(ReferenceBackend(device), shapes, device, torch.float32)
    for case, standard in zip(*map(CASES[operation], subjects), strict=True):
        for actual, expected in zip(case.call(), standard.call(), strict=True):
            assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.04


class Calls(TorchDispatchMode):
    """The operations that an adapter calls. What a stand-in does inside one is not seen."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation)
        return operation(*args, **(kwargs or {}))


def test_no_step_reads_a_value_on_the_host(stand_in, device, monkeypatch):
    monkeypatch.setattr(sys.modules[vllm_xpu.FLASH], "flash_attn_varlen_func", lambda *_, **__: None)
    step = test_attention.Step(window=20, dtype=BF16, has_fp8_cache=True)
    cache, batch, (query, _, _), _ = step.prepare(stand_in, device)
    mixture = Mixture("fp8 rows", device)
    packed, inputs = stand_in.pack_experts(mixture.experts), mixture.inputs(3)
    delta = test_delta.Step(((1, 4), (3, 3)), DeltaShape(2, 4, 64, 64, 4), BF16)
    weights, (rows, slots, states) = delta.weights(), delta.inputs()
    delta_batch = test_delta.make_batch(delta.sequences, slots, device)
    with Calls() as calls:
        step.attend(stand_in, query, cache, batch)
        stand_in.mix_experts(*inputs, packed)
        stand_in.delta_net(rows, weights, states, delta_batch)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert torch.ops._xpu_C.gdn_attention.default in calls.operations
    assert [each for each in calls.operations if waiting & set(each.tags)] == []


def test_only_a_refusal_in_the_table_of_limits_can_skip_a_test(stand_in, device):
    def refuse(*_):
        raise UnsupportedError("its attention takes another head size")

    stand_in.allocate_cache = refuse
    mark_limits(stand_in, XPU)
    for head_size, kind in ((256, UnsupportedError), (100, DocumentedLimitError)):
        with pytest.raises(UnsupportedError) as caught:
            stand_in.allocate_cache(CacheShape(1, head_size, BF16), 1, 64, device)
        assert caught.type is kind
