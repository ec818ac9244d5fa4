import random
from dataclasses import dataclass, replace

import pytest
import torch

from tests.support.stand_ins.vllm_xpu_experts import E2M1
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.reference import experts as reference
from xpuray_kernels.ops.backend import UnsupportedError
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.quantized import Format, QuantizedWeight

pytestmark = pytest.mark.operation("experts")

# Sign, four bits of exponent and three of fraction, where the lowest exponent has no leading 1.
E4M3 = [
    sign * (fraction / 8 + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 7)
    for sign in (1, -1)
    for exponent in range(16)
    for fraction in range(8)
]
INT4, FP8 = Format("int4", 32), Format("fp8", None)
MXFP4, NVFP4 = Format("mxfp4", 32), Format("nvfp4", 16)
FORMS = {
    "int4": (INT4, INT4),
    "int4 with zeros in groups of 96": (Format("int4", 96, True), Format("int4", None, True)),
    "int4 with columns": (Format("int4", 64, True, True), Format("int4", 32, True, True)),
    "int8": (Format("int8", None), Format("int8", None)),
    "int8 with zeros": (Format("int8", 32, True), Format("int8", 64, True, True)),
    "fp8": (Format("fp8", 32), FP8),
    "only down in int4": (None, Format("int4", None)),
}
BIASES = ("gate_up_bias", "down_bias")


def random_stack(form, count, outputs, inputs, dtype, device):
    """A stack, and a function that gives one expert's matrix of it in float64."""
    if form is None:
        weights = (torch.randn(count, outputs, inputs, device=device) / inputs**0.5).to(dtype)
        return weights.clone(), lambda expert: weights[expert].double()
    if form in (MXFP4, NVFP4):
        return random_fp4_stack(form, count, outputs, inputs, device)
    group, levels = form.group_size or inputs, 16 if form.kind == "int4" else 256
    stored = -(-inputs // group) * group
    codes = torch.randint(levels, (count, outputs, stored), device=device, dtype=torch.uint8)
    zeros = torch.full((count, outputs, stored // group), 0 if form.kind == "fp8" else levels // 2, device=device)
    if form.has_zeros:
        zeros = torch.randint_like(zeros, levels)
    if form.kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    codes[..., inputs:] = zeros[..., -1:]
    numbers = torch.tensor(E4M3 if form.kind == "fp8" else range(levels), dtype=torch.float64, device=device)
    scales = (0.5 + torch.rand(zeros.shape, device=device)) / (0.4 * levels * inputs**0.5)
    scales = (
        scales if form.kind == "fp8" else scales.to(getattr(torch, form.scale_dtype) if form.scale_dtype else dtype)
    )
    columns = torch.arange(stored, device=device).repeat(count, 1) % inputs
    if form.has_columns:
        columns[:, :inputs] = torch.rand(count, inputs, device=device).argsort()

    def exact(expert):
        groups = numbers[codes[expert].long()].view(outputs, -1, group) - zeros[expert, :, :, None]
        elements = (groups * scales[expert, :, :, None]).flatten(1)
        return elements.new_zeros(outputs, inputs).index_add_(1, columns[expert], elements)

    values = codes[..., ::2] + 16 * codes[..., 1::2] if form.kind == "int4" else codes.clone()
    extras = zeros.byte() if form.has_zeros else None, columns.int() if form.has_columns or stored > inputs else None
    return QuantizedWeight(form.kind, values, scales.clone(), *extras), exact


def random_fp4_stack(form, count, outputs, inputs, device):
    stored = -(-inputs // 32) * 32
    codes = torch.randint(16, (count, outputs, stored), device=device, dtype=torch.uint8)
    codes[..., inputs:] = 0
    groups, row_scales = (count, outputs, stored // form.group_size), None
    if form == MXFP4:
        scales = torch.randint(3, groups, device=device) + 124 - inputs.bit_length() // 2
        factors = (scales.double() - 127).exp2()
    else:
        scales = torch.randint(127, groups, device=device)
        row_scales = (0.5 + torch.rand(count, outputs, device=device)) / (400 * inputs**0.5)
        factors = torch.tensor(E4M3, dtype=torch.float64, device=device)[scales] * row_scales[..., None]
    numbers = torch.tensor(E2M1, dtype=torch.float64, device=device)

    def exact(expert):
        return (numbers[codes[expert].long()] * factors[expert].repeat_interleave(form.group_size, 1))[:, :inputs]

    columns = (torch.arange(stored, device=device).repeat(count, 1) % inputs).int() if stored > inputs else None
    values = codes[..., ::2] + 16 * codes[..., 1::2]
    return QuantizedWeight(form.kind, values, scales.byte(), None, columns, row_scales), exact


@dataclass
class Layer:
    count: int = 8
    per_token: int = 2
    hidden: int = 96
    width: int = 40
    normalizes: bool = True
    forms: tuple = (None, None)
    dtype: torch.dtype = torch.float32
    activation: str = "silu"
    extras: tuple = ()  # the optional tensors of `Experts` that it has
    limit: float = 0.75

    def build(self, backend, device):
        if backend.name == "triton" and device.type == "cpu" and self.dtype == torch.bfloat16:
            pytest.skip("the interpreter has no bfloat16 products")
        self.backend, self.device, rest = backend, device, (self.dtype, device)
        gate_up, self.exact_gate_up = random_stack(self.forms[0], self.count, 2 * self.width, self.hidden, *rest)
        down, self.exact_down = random_stack(self.forms[1], self.count, self.hidden, self.width, *rest)
        sizes = {"gate_up_bias": [2 * self.width], "down_bias": [self.hidden], "expert_scales": []}
        given = {name: (torch.randn(self.count, *sizes[name]) / 2).to(device, self.dtype) for name in self.extras}
        self.exact = {name: tensor.double() for name, tensor in given.items()}
        mixture = Experts(gate_up, down, self.per_token, self.normalizes, self.activation, limit=self.limit, **given)
        self.packed = backend.pack_experts(mixture)
        return self

    def inputs(self, tokens):
        """Both have gaps between their rows, which must not be read."""
        gapped = [torch.full((tokens, size + 16), torch.nan) for size in (self.hidden, self.count)]
        return [each.to(self.device, self.dtype)[:, :-16].normal_() for each in gapped]

    def mix(self, x, logits):
        return self.backend.mix_experts(x, logits, self.packed)

    def expected(self, x, logits):
        shares = torch.zeros(logits.shape, dtype=torch.float64)
        for token, row in enumerate(logits.cpu().double().softmax(1).tolist()):
            best = sorted(range(self.count), key=lambda expert: -row[expert])[: self.per_token]
            shares[token, best] = torch.tensor([row[expert] for expert in best], dtype=torch.float64)
        shares = (shares / shares.sum(1, keepdim=True) if self.normalizes else shares).to(x.device)
        shares *= self.exact.get("expert_scales", 1)
        first, second = (self.exact.get(name, [0] * self.count) for name in BIASES)
        total = torch.zeros_like(x, dtype=torch.float64)
        for expert in shares.any(0).nonzero().flatten().tolist():
            gate, up = (x.double() @ self.exact_gate_up(expert).T + first[expert]).split(self.width, 1)
            total += shares[:, expert, None] * (self.activate(gate, up) @ self.exact_down(expert).T + second[expert])
        return total.cpu()

    def activate(self, gate, up):
        if self.activation == "gelu_tanh":
            return gate / 2 * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * up
        if self.activation == "clamped_swiglu":
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            return (up + 1) * gate * (1.702 * gate).sigmoid()
        return gate * gate.sigmoid() * up

    def check(self, assert_close, *sizes):
        for tokens in sizes:
            x, logits = self.inputs(tokens)
            mixed = self.mix(x, logits)
            assert mixed.is_contiguous() and mixed.dtype == self.dtype
            assert_close(mixed, self.expected(x, logits))


def test_a_mixture_matches_float64(backend, device, dtype, assert_close):
    Layer(dtype=dtype).build(backend, device).check(assert_close, 1, 2, 9)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.slow), torch.float16], ids=str)
def test_quantized_experts_match_float64(backend, device, dtype, assert_close, name):
    Layer(count=3, forms=FORMS[name], dtype=dtype).build(backend, device).check(assert_close, 1, 3)


@pytest.mark.parametrize(("count", "per_token"), [(60, 3), (1, 1), (5, 5)])
def test_any_number_of_experts_may_be_chosen_without_normalizing(backend, device, assert_close, count, per_token):
    Layer(count, per_token, 33, 7, normalizes=False).build(backend, device).check(assert_close, 1, 3)


def test_a_few_tokens_that_share_their_experts_match_float64(backend, device, assert_close):
    layer = Layer(count=12, per_token=3, forms=FORMS["int4"], dtype=torch.float16).build(backend, device)
    x, logits = layer.inputs(2)
    logits[:, 4] += 9
    assert_close(layer.mix(x, logits), layer.expected(x, logits))


def test_a_prompt_whose_tokens_crowd_on_few_experts_matches_float64(backend, device, assert_close):
    layer = Layer(count=6, hidden=40, width=24, dtype=torch.float16).build(backend, device)
    x, logits = layer.inputs(131)
    logits[:, 4] += 9
    logits[:, 0] -= 9
    assert_close(layer.mix(x, logits), layer.expected(x, logits))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
def test_the_lowest_index_wins_among_equal_logits(backend, device, dtype, assert_close):
    layer = Layer(count=5, hidden=32, width=16, dtype=dtype).build(backend, device)
    rows = [[-1, -0.0, -0.0, 0.0, 0.0], [-3, -2, -2, -1, -2], [1, 1, 1, 1, 1.001]]
    x, logits = layer.inputs(3)[0], torch.tensor(rows, dtype=dtype, device=device)
    expected = layer.expected(x, logits)
    assert_close(layer.mix(x, logits), expected)
    assert_close(torch.cat([layer.mix(x[token, None], logits[token, None]) for token in range(3)]), expected)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("flaw", [-torch.nan, torch.inf, -torch.inf])
def test_a_token_that_is_not_finite_harms_no_other(backend, device, assert_close, flaw):
    layer = Layer(count=9, hidden=32, width=16, dtype=torch.float16).build(backend, device)
    for tokens in (2, 6):
        x, logits = layer.inputs(tokens)
        expected = layer.expected(x, logits)
        x[0] = logits[0] = flaw
        assert_close(layer.mix(x, logits)[1:], expected[1:])


@pytest.mark.parametrize("forms", [(None, None), FORMS["int4 with columns"]], ids=["plain", "int4"])
def test_the_reference_for_cards_matches_float64(device, assert_close, monkeypatch, forms):
    monkeypatch.setattr(reference, "_MAX_GATHERED_ELEMENTS", 30_000)
    monkeypatch.setattr(reference, "run_by_expert", reference.run_in_blocks)
    Layer(forms=forms).build(ReferenceBackend(device), device).check(assert_close, 1, 7, 50)


def test_the_reference_for_cards_reads_no_values():
    x, logits, *stacks = (torch.empty(size, device="meta") for size in [(50, 96), (50, 8), (8, 80, 96), (8, 96, 40)])
    assert reference.mix(x, logits, Experts(*stacks, 2, True)).shape == x.shape


def test_the_battlemage_tiles_match_float64(device, assert_close):
    """They alone unpack without denormal numbers."""
    pytest.importorskip("triton")
    if device.type == "cuda":
        pytest.skip("NVIDIA's Triton refuses Intel's options")
    from xpuray_kernels.backends.triton.backend import TritonBackend
    from xpuray_kernels.backends.triton.tiles import TILES

    layer = Layer(2, 1, 32, 8, forms=(INT4, Format("int8", None, True)), dtype=torch.float16)
    layer.build(TritonBackend(device, TILES["battlemage"]), device).check(assert_close, 1, 3)


def test_triton_keeps_quantized_values_where_they_are_and_refuses_too_many_choices(device):
    triton = pytest.importorskip("xpuray_kernels.backends.triton.experts")
    stack, _ = random_stack(INT4, 2, 64, 64, torch.float16, device)
    down, _ = random_stack(INT4, 2, 64, 32, torch.float16, device)
    assert triton.pack(Experts(stack, down, 1, True)).gate_up.values.data_ptr() == stack.values.data_ptr()
    with pytest.raises(UnsupportedError, match="cannot choose 3 of 2 experts"):
        triton.pack(Experts(stack, down, 3, True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_mixtures_match_float64(backend, device, assert_close, seed):
    dice = random.Random(seed)
    sizes = dice.choice([8, 60, 128, 256, 512]), dice.choice([1, 4, 10]), *(2 * dice.randint(1, 170) for _ in "hw")
    forms, dtype = dice.choice([(None, None), *FORMS.values()]), dice.choice([torch.float32, torch.float16])
    layer = Layer(sizes[0], min(sizes[:2]), *sizes[2:], dice.random() < 0.5, forms, dtype)
    layer.build(backend, device).check(assert_close, 1, dice.randint(2, 8))


LARGE = Layer(128, 8, 2048, 768, dtype=torch.bfloat16)
LARGE_FORMS = {"bfloat16": None, "int4": Format("int4", 128, has_zeros=True), "fp8": Format("fp8", 128)}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_FORMS)
def test_a_layer_of_a_large_model_matches_float64(backend, gpu, assert_close, name):
    replace(LARGE, forms=(LARGE_FORMS[name],) * 2).build(backend, gpu).check(assert_close, 1, 5, 64, 1100)


@pytest.mark.gpu
def test_a_graph_replays_the_same_bits_with_other_routes(backend, gpu, assert_close, record):
    layer = replace(LARGE).build(backend, gpu)
    for tokens in (1, 64):
        x, logits = layer.inputs(tokens)
        replay, mixed = record(lambda x=x, logits=logits: layer.mix(x, logits))
        x.normal_(), logits.normal_()
        replay()
        assert_close(mixed, layer.expected(x, logits))
        assert torch.equal(mixed, layer.mix(x, logits))
