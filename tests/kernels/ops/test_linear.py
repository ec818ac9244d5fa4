import pytest
import torch

from xpuray_kernels.backends.packed.backend import PackedBackend

pytestmark = pytest.mark.operation("linear")


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 128, 256), (1, 67, 200), (1, 5, 8200), (3, 67, 200)])
def test_linear_is_the_matrix_product(backend, device, dtype, assert_close, rows, outputs, inputs, biased):
    x, weight = torch.randn(rows, inputs).to(dtype), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if biased else None
    packed = backend.pack_weight(weight.to(device), bias.to(device) if biased else None)
    assert_close(
        backend.linear(x.to(device), packed), x.double() @ weight.double().T + (bias.double() if biased else 0)
    )


def test_a_router_takes_a_few_tokens_with_gaps_between_them(backend, device, dtype, assert_close):
    x = torch.full((5, 216), torch.nan, dtype=dtype, device=device)[:, :200].normal_()
    weight, bias = (torch.randn(9, 200) / 200**0.5).to(dtype), torch.randn(9).to(dtype)
    output = backend.linear(x, backend.pack_weight(weight.to(device), bias.to(device)))
    assert_close(output, x.cpu().double() @ weight.double().T + bias.double())


@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs fbgemm")
@pytest.mark.parametrize(
    ("source", "scale", "is_packed"),
    [
        (torch.bfloat16, 0.1, True),
        (torch.float16, 0.1, True),
        (torch.float32, 0.1, False),
        (torch.bfloat16, 1e6, False),
        (torch.bfloat16, 1e-7, False),
    ],
)
def test_packing_for_the_cpu_never_costs_accuracy(source, scale, is_packed):
    backend = PackedBackend(torch.device("cpu"))
    x, weight, bias = torch.randn(5, 200), (scale * torch.randn(67, 200)).to(source).float(), scale * torch.randn(67)
    packed = backend.pack_weight(weight, bias)
    expected = x.double() @ weight.double().T + bias
    assert isinstance(packed, tuple) != is_packed
    assert (backend.linear(x, packed) - expected).norm() < 1e-6 * expected.norm()
