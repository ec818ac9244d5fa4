"""The quantized and expert products that load through tensor descriptors, against float64."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.ops import test_experts, test_quantized
from xpuray_kernels.ops.quantized import Format

tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(not hasattr(tl, "make_tensor_descriptor"), reason="this Triton has no descriptors")


@pytest.fixture
def backend(device):
    from xpuray_kernels.backends.triton.backend import DescriptorBackend

    return DescriptorBackend(device)


@pytest.fixture
def half(device):
    return torch.float16 if device.type == "cpu" else torch.bfloat16


@pytest.fixture
def choices(monkeypatch):
    """Whether each launch of a product had descriptors."""
    from xpuray_kernels.backends.triton.jit.experts_grouped import multiply_blocks
    from xpuray_kernels.backends.triton.jit.quantized import quantized_matmul

    noted = []
    for kernel in (quantized_matmul, multiply_blocks):

        def run(*arguments, original=kernel.run, **options):
            noted.append(options["DESCRIPTORS"])
            return original(*arguments, **options)

        monkeypatch.setattr(kernel, "run", run)
    return noted


@pytest.mark.parametrize("matrix", test_quantized.MATRICES)
def test_a_quantized_product_matches_float64(backend, device, half, assert_close, choices, matrix):
    layer = test_quantized.Layer(*test_quantized.MATRICES[matrix], half, device)
    test_quantized.check_backend(backend, layer, assert_close, 3, 19)
    assert choices == [matrix != "nvfp4-short-rows"] * 2  # its rows are too short for a descriptor


@pytest.mark.parametrize(
    ("inputs", "offset", "gap"), [(96, 0, 0), (256, 4, 4), (256, 0, 4)], ids=["short rows", "start", "stride"]
)
def test_what_a_descriptor_cannot_take_is_read_by_pointers(
    backend, device, half, assert_close, choices, inputs, offset, gap
):
    layer = test_quantized.Layer(Format("int4", 32), 24, inputs, half, device)
    x = torch.randn(3, offset + inputs + gap).to(device, half)[:, offset : offset + inputs]
    assert_close(backend.quantized_linear(x, backend.pack_quantized(layer.weight, layer.bias)), layer.expected(x))
    assert choices == [False]


@pytest.mark.parametrize("name", ["plain", "int4 with columns", "int8 with zeros", "fp8"])
def test_a_mixture_matches_float64(backend, device, half, assert_close, choices, name):
    layer = test_experts.Layer(3, 2, 160, 136, forms=test_experts.FORMS.get(name, (None, None)), dtype=half)
    layer.build(backend, device).check(assert_close, 3 if device.type == "cpu" else 50)
    assert choices == [True, True]


def test_experts_with_unaligned_rows_are_read_by_pointers(backend, device, half, assert_close, choices):
    test_experts.Layer(3, 2, 64, 35, dtype=half).build(backend, device).check(assert_close, 3)
    assert choices == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 16, 64, 200])
def test_a_graph_replays_a_real_layer_on_new_inputs(backend, gpu, record, assert_close, tokens):
    layer = test_quantized.Layer(Format("int4", 128, scale_dtype="float16"), 1024, 5120, torch.bfloat16, gpu)
    packed, x = backend.pack_quantized(layer.weight, layer.bias), layer.inputs(tokens)
    replay, output = record(lambda: backend.quantized_linear(x, packed))
    for _ in range(5):
        x.normal_()
        replay()
        assert_close(output, layer.expected(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", test_experts.LARGE_FORMS)
def test_a_graph_replays_a_mixture_with_other_routes(backend, gpu, record, assert_close, name):
    layer = replace(test_experts.LARGE, forms=(test_experts.LARGE_FORMS[name],) * 2).build(backend, gpu)
    for tokens in (64, 1100):
        x, logits = layer.inputs(tokens)
        replay, mixed = record(lambda x=x, logits=logits: layer.mix(x, logits))
        x.normal_(), logits.normal_()
        replay()
        assert_close(mixed, layer.expected(x, logits))
