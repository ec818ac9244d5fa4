"""Products with quantized weights, against float64 maths on the numbers that the weights were packed from."""

import itertools
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.stand_ins import vllm_xpu
from xpuray_kernels.autotune.trial.cases import CASES, Cases
from xpuray_kernels.autotune.trial.quantized import random_weight
from xpuray_kernels.autotune.trial.records import Shapes
from xpuray_kernels.backends.reference import quantized as reference
from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.backends.triton.quantized_tiles import TILES, MatmulTile
from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_kernels.ops.quantized import Format, QuantizedWeight

pytestmark = pytest.mark.operation("quantized")

# E4M3 by its definition. Codes 127 and 255 are NaN, and no weight.
FP8 = [
    (1 - code // 128 * 2) * (code % 8 / 8 + bool(e := code // 8 % 16)) * 2.0 ** (max(e, 1) - 7) for code in range(256)
]
FP4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
# format, outputs, inputs
MATRICES = {
    "int4": (Format("int4", 128), 72, 1152),
    "int4-act-order": (Format("int4", 32, True, True), 40, 352),
    "int4-odd-group": (Format("int4", 192, True), 67, 384),
    "int4-rows": (Format("int4", None, True), 8, 160),
    "int8": (Format("int8", 64, True), 67, 320),
    "int8-rows": (Format("int8", None), 1, 96),
    "fp8": (Format("fp8", None), 67, 1056),
    "fp8-blocks": (Format("fp8", 128), 128, 256),
    "fp8-small-blocks": (Format("fp8", 32, has_columns=True), 64, 96),
    "mxfp4": (Format("mxfp4", 32), 67, 1056),
    "nvfp4": (Format("nvfp4", 16, has_columns=True), 72, 608),
    "nvfp4-short-rows": (Format("nvfp4", 16), 3, 32),
}


class Layer:
    def __init__(self, format, outputs, inputs, dtype, device, biased=True):
        scale_dtype = getattr(torch, format.scale_dtype) if format.scale_dtype else dtype
        kind, size, levels = format.kind, format.group_size or inputs, 16 if "4" in format.kind else 256
        codes, groups = torch.randint(levels, (outputs, inputs)), (outputs, inputs // size)
        scales = (0.5 + torch.rand(groups)) * 2 / levels / inputs**0.5
        zeros = torch.randint(levels, groups, dtype=torch.uint8) if format.has_zeros else None
        stored_scales = row_scales = None
        if "fp4" in kind:
            numbers = torch.tensor(FP4, dtype=torch.float64)[codes]
            if kind == "mxfp4":
                stored_scales = torch.randint(116, 122, groups, dtype=torch.uint8)
                scales = 2.0 ** (stored_scales.double() - 127)
            else:
                stored_scales, row_scales = torch.randint(127, groups, dtype=torch.uint8), scales[:, 0] / 32
                scales = torch.tensor(FP8, dtype=torch.float64)[stored_scales.long()] * row_scales[:, None]
        elif kind == "fp8":
            codes[codes % 128 == 127] = 0
            numbers = torch.tensor(FP8, dtype=torch.float64)[codes]
            scales = scales[torch.arange(outputs) // size * size] if format.group_size else scales
        else:
            numbers, scales = (
                codes - (levels // 2 if zeros is None else zeros.repeat_interleave(size, 1)),
                scales.to(scale_dtype),
            )
        columns = torch.randperm(inputs, dtype=torch.int32) if format.has_columns else None
        self.exact = numbers * scales.double().repeat_interleave(size, 1)
        if columns is not None:
            self.exact = self.exact[:, columns.argsort()]
        values = (codes[:, ::2] + 16 * codes[:, 1::2] if levels == 16 else codes).byte()
        scales = scales if stored_scales is None else stored_scales
        tensors = values, scales, zeros, columns, row_scales, torch.randn(outputs).to(dtype) if biased else None
        *tensors, self.bias = (None if tensor is None else tensor.to(device) for tensor in tensors)
        self.weight, self.dtype, self.device = QuantizedWeight(kind, *tensors), dtype, device

    def inputs(self, tokens):
        """With gaps between the rows, in which a stray read finds NaN."""
        width = self.exact.shape[1]
        padded = torch.full((tokens, 2 * width + 16), torch.nan, dtype=self.dtype, device=self.device)
        return padded[:, :width].copy_(torch.randn(tokens, width))

    def expected(self, x):
        return x.cpu().double() @ self.exact.T + (0 if self.bias is None else self.bias.cpu().double())

    def check(self, multiply, assert_close, *token_counts):
        for tokens in token_counts:
            output = multiply(x := self.inputs(tokens))
            assert output.dtype == self.dtype and output.stride() == (len(self.exact), 1)
            assert_close(output, self.expected(x))


def check_backend(backend, layer, assert_close, *token_counts):
    if backend.name == "triton" and layer.device.type == "cpu" and layer.dtype == torch.bfloat16:
        pytest.skip("the interpreter gets bfloat16 products wrong")
    packed = backend.pack_quantized(layer.weight, layer.bias)
    layer.check(lambda x: backend.quantized_linear(x, packed), assert_close, *token_counts)


@pytest.fixture
def half(device):
    return torch.float16 if device.type == "cpu" else torch.bfloat16


@pytest.fixture
def launcher():
    return pytest.importorskip("xpuray_kernels.backends.triton.quantized")


@pytest.mark.parametrize("matrix", MATRICES)
def test_the_product_matches_float64(backend, device, half, assert_close, matrix):
    layer = Layer(*MATRICES[matrix], half, device, biased="rows" not in matrix)
    check_backend(backend, layer, assert_close, 1, 3, 19, 40 if device.type == "cpu" else 600)


@pytest.mark.parametrize("matrix", ["int4-act-order", "int8", "fp8-blocks", "nvfp4"])
def test_every_dtype_is_served(backend, device, dtype, assert_close, matrix):
    check_backend(backend, Layer(*MATRICES[matrix], dtype, device), assert_close, 1, 3)


@pytest.mark.parametrize("tokens", [1, 2, 300])
def test_every_fp8_number_is_read_exactly(backend, device, half, tokens):
    codes = [code for code in range(256) if code % 128 != 127]
    values = torch.tensor(codes, dtype=torch.uint8, device=device)[:, None].repeat(1, 32)
    packed = backend.pack_quantized(QuantizedWeight("fp8", values, torch.ones(len(codes), 1, device=device)), None)
    x = torch.eye(32, dtype=half, device=device)[torch.arange(tokens) * 17 % 32]
    assert backend.quantized_linear(x, packed).tolist() == [[FP8[code] for code in codes]] * tokens


@pytest.mark.parametrize("tokens", [1, 2, 300])
def test_every_nvfp4_number_is_read_exactly_under_the_least_and_greatest_scales(backend, device, half, tokens):
    pairs = list(itertools.product(range(16), (0, 1, 7, 8, 9, 63, 125, 126)))
    codes, scales = torch.tensor(pairs, dtype=torch.uint8, device=device).T[..., None]
    ones = torch.ones(len(pairs), device=device)
    weight = QuantizedWeight("nvfp4", (17 * codes).repeat(1, 16), scales.repeat(1, 2), row_scales=ones)
    x = torch.eye(32, dtype=half, device=device)[torch.arange(tokens) * 17 % 32]
    output = backend.quantized_linear(x, backend.pack_quantized(weight, None))
    assert output.tolist() == [[FP4[code] * FP8[scale] for code, scale in pairs]] * tokens


@pytest.mark.parametrize("tokens", [1, 2, 300])
def test_an_int4_zero_may_be_16(backend, device, half, tokens):
    values = torch.full((8, 16), 0x30, dtype=torch.uint8, device=device)
    zeros = torch.full((8, 1), 16, dtype=torch.uint8, device=device)
    packed = backend.pack_quantized(QuantizedWeight("int4", values, torch.ones_like(zeros, dtype=half), zeros), None)
    output = backend.quantized_linear(torch.ones(tokens, 32, dtype=half, device=device), packed)
    assert output.tolist() == [[16 * (0 - 16) + 16 * (3 - 16)] * 8] * tokens


def test_the_reference_works_in_pieces(monkeypatch, device, assert_close):
    monkeypatch.setattr(reference, "_PIECE_ELEMENTS", 5000)
    layer = Layer(*MATRICES["int4-act-order"], torch.float32, device)
    layer.check(lambda x: reference.linear(x, layer.weight, layer.bias), assert_close, 3)


def test_triton_packs_in_place_and_in_pieces(monkeypatch, launcher, device, assert_close):
    monkeypatch.setattr(launcher, "_PACKED_AT_ONCE_BYTES", 1000)
    layer, backend = Layer(*MATRICES["int4"], torch.float32, device), load_backend("triton", device)
    packed = backend.pack_quantized(layer.weight, layer.bias)
    assert packed.halves.data_ptr() == layer.weight.values.data_ptr()
    layer.check(lambda x: backend.quantized_linear(x, packed), assert_close, 1)


def run_ptx(code, constraints, arguments, dtype, is_pure, pack):
    """Stands in for an NVIDIA card under the interpreter, with the few instructions that the kernels spell out."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def pick_bytes(low, high, choice):
        return sum(((low | high << 32) >> 8 * (choice >> 4 * place & 15) & 255) << 8 * place for place in range(4))

    def look_up(*operands):
        *inputs, table = operands
        rows = (row for index, row in enumerate(itertools.product((-1, 0), repeat=3)) if table >> index & 1)
        return sum((inputs[0] ^ a) & (inputs[1] ^ b) & (inputs[2] ^ c) for a, b, c in rows)

    instructions = {"mov.b32": lambda a: a, "shr.u32": np.right_shift, "and.b32": np.bitwise_and}
    instructions |= {"mad.lo.u32": lambda a, b, c: a * b + c, "prmt.b32": pick_bytes, "lop3.b32": look_up}
    data = np.ascontiguousarray(arguments[0].handle.data)
    assert (constraints, data.itemsize * pack) == ("=r,r", 4)
    registers = {"$1": data.view(np.uint32).astype(np.int64)}
    for name, target, sources in re.findall(r"(\S+) (\S+), (.*?);", code):
        operands = [registers[word] if word[0] == "$" else int(word, 0) for word in sources.split(", ")]
        registers[target] = instructions[name](*operands) & 0xFFFFFFFF
    return tl.tensor(TensorHandle(registers["$0"].astype(np.uint32).view(data.dtype), dtype), arguments[0].type)


@pytest.fixture
def emulated_ptx(monkeypatch, launcher, device):
    if device.type != "cpu":
        pytest.skip("the emulation is for the interpreter")
    monkeypatch.setattr("triton.language.inline_asm_elementwise", run_ptx)


@pytest.mark.parametrize("card", ["cuda", pytest.param("battlemage", marks=pytest.mark.slow)])
@pytest.mark.parametrize("matrix", ["int4", "int4-act-order", "int4-odd-group", "int8", "fp8", "fp8-blocks", "nvfp4"])
def test_the_tiles_of_cards_match_float64(launcher, emulated_ptx, device, assert_close, card, matrix):
    format, outputs, inputs = MATRICES[matrix]
    layer, tiles = Layer(format, min(outputs, 19), inputs, torch.float16, device), TILES[card]
    packed = launcher.pack(layer.weight, layer.bias)
    layer.check(lambda x: launcher.linear(x, packed, tiles), assert_close, 1, 5, 33, 600)
    layer.check(lambda x: launcher.linear(x, packed, replace(tiles, matmuls=(), byte_matmuls=())), assert_close, 1)


@pytest.mark.slow
@pytest.mark.parametrize("matrix", ["int4", "int4-act-order", "int4-odd-group", "int4-rows"])
def test_every_int4_tile_matches_float64_whatever_matrix_it_is_for(
    launcher, emulated_ptx, device, assert_close, matrix
):
    format, outputs, inputs = MATRICES[matrix]
    layer = Layer(format, min(outputs, 19), inputs, torch.float16, device)
    packed = launcher.pack(layer.weight, layer.bias)
    for card in ("cuda", "battlemage"):
        for tile in TILES[card].matmuls:
            tiles = replace(TILES[card], matmuls=(replace(tile, least_outputs=0, least_inputs=0),))
            layer.check(partial(launcher.linear, weight=packed, tiles=tiles), assert_close, tile.most_tokens // 2 + 1)


def test_parts_of_unequal_length_cover_every_input_once(launcher, device, assert_close):
    layer = Layer(Format("int4", 128), 19, 27 * 128, torch.float16, device)  # 13.5 steps in 3 parts
    tile = MatmulTile(8, tokens=8, rows=32, depth=128, warps=4, fold=2, programs=3, scales_sums=True)
    packed, tiles = launcher.pack(layer.weight, layer.bias), replace(TILES["interpreter"], matmuls=(tile,))
    layer.check(lambda x: launcher.linear(x, packed, tiles), assert_close, 5)


@pytest.mark.parametrize("kind", ["int4", "fp8", "fp4"])
def test_the_ptx_for_bfloat16_places_every_field(emulated_ptx, kind):
    import triton
    import triton.language as tl

    from xpuray_kernels.backends.triton.jit.quantized import _place_pairs

    @triton.jit
    def place(halves, output, PLACE_PAIRS: tl.constexpr, PLANE: tl.constexpr, KIND: tl.constexpr):
        places = tl.arange(0, 1 << 16)
        placed = PLACE_PAIRS(tl.load(halves + places), PLANE, KIND, tl.bfloat16)
        tl.store(output + places, placed.to(tl.int16, bitcast=True))

    halves, bits = torch.randperm(1 << 16), 8 if kind == "fp8" else 4
    numbers, exponent = {"int4": (range(128, 144), 0), "fp8": (FP8, -120), "fp4": (FP4, -126)}[kind]
    meanings = torch.tensor(numbers).double() * 2.0**exponent
    for plane in range(16 // bits):
        place[(1,)](halves.short(), output := torch.empty(1 << 16, dtype=torch.int16), _place_pairs, plane, kind)
        assert torch.equal(output.view(torch.bfloat16).double(), meanings[halves >> bits * plane & (1 << bits) - 1])


@pytest.mark.parametrize(
    ("format", "outputs", "dtype", "complaint"),
    [
        (Format("int4", 64), 67, torch.float16, None),
        (Format("int4", 64, True, True), 64, torch.bfloat16, None),
        (Format("fp8", None), 67, torch.bfloat16, None),
        (Format("fp8", 64), 128, torch.float16, None),
        (Format("int4", 64), 64, torch.float32, "float16 or bfloat16"),
        (Format("int8", 64), 64, torch.float16, "int8"),
        (Format("nvfp4", 16), 64, torch.float16, "nvfp4"),
        (Format("int4", 64, True), 67, torch.float16, "67 outputs"),
        (Format("fp8", 64), 96, torch.float16, "whole blocks"),
    ],
)
def test_vllm_xpu_refuses_just_what_it_has_no_matmul_for(monkeypatch, assert_close, format, outputs, dtype, complaint):
    vllm_xpu.install(monkeypatch)
    backend, layer = (
        load_backend("vllm-xpu", torch.device("xpu")),
        Layer(format, outputs, 128, dtype, torch.device("cpu")),
    )
    if complaint is None:
        check_backend(backend, layer, assert_close, 1, 2)
    else:
        with pytest.raises(UnsupportedError, match=complaint):
            check_backend(backend, layer, assert_close, 1)


def trial_cases(backend, format, device, dtype):
    sizes = {"hidden_size": 128, "num_heads": 2, "num_kv_heads": 1, "head_size": 32, "mlp_width": 64}
    shapes = Shapes(dtype="float16", vocab_size=9, block_size=16, weight_format=format, **sizes)
    return CASES["quantized"](Cases(backend, shapes, device, dtype))


@pytest.mark.parametrize(
    "format", [Format("int4", 64, True, True), Format("fp8", 64), Format("nvfp4", 16)], ids=lambda each: each.kind
)
def test_the_trial_gives_a_backend_and_the_reference_the_same_numbers(backend, device, format):
    standards = trial_cases(load_backend("reference", device), format, device, torch.float32)
    for case, standard in zip(trial_cases(backend, format, device, torch.float16), standards, strict=True):
        for actual, expected in zip(case.call(), standard.call(), strict=True):
            assert (actual - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("format", [Format("int4", 64, True), Format("int8", None), Format("fp8", 32)])
def test_a_random_stack_fills_up_its_last_group_with_nothing(device, format):
    weight = random_weight(torch.Generator(device).manual_seed(0), "float16", format, 3, 20, 77)
    elements = weight.dequantize(torch.float32)
    assert 0.02 < elements[..., :77].std() < 0.05 and not elements[..., 77:].any()
    assert weight.columns[:, :77].sort().values.tolist() == [list(range(77))] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("matrix", ["int4", "fp8-small-blocks", "nvfp4"])
def test_a_graph_replays_the_product_on_new_inputs(backend, gpu, record, assert_close, matrix):
    layer = Layer(*MATRICES[matrix], torch.bfloat16, gpu)
    packed = backend.pack_quantized(layer.weight, layer.bias)
    for x in map(layer.inputs, (1, 3, 600)):
        replay, output = record(lambda x=x: backend.quantized_linear(x, packed))
        x.normal_()
        replay()
        assert_close(output, layer.expected(x))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "format", [Format("int4", 128), Format("fp8", None), Format("nvfp4", 16)], ids=lambda each: each.kind
)
def test_a_real_layer_matches_float64_and_repeats_itself(backend, gpu, assert_close, format):
    layer = Layer(format, 8192, 5120, torch.bfloat16, gpu)
    packed = backend.pack_quantized(layer.weight, layer.bias)
    for x in map(layer.inputs, (1, 2, 5, 16, 32, 64, 100, 160, 200, 600)):
        output = backend.quantized_linear(x, packed)
        assert_close(output, layer.expected(x))
        assert all(torch.equal(backend.quantized_linear(x, packed), output) for _ in range(20))
