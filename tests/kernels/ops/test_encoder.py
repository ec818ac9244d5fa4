"""An encoder's operation against float64 maths."""

import math

import pytest
import torch

from xpuray_kernels.ops.encoder import Spans

pytestmark = pytest.mark.operation("encoder")


def wide(x):
    return x.cpu().double()


def attention_in_float64(qkv, lengths, scale):
    results = []
    for own in wide(qkv).split(lengths):
        query, key, value = own.unbind(1)
        weights = (torch.einsum("qhd,khd->hqk", query, key) * scale).softmax(-1)
        results.append(torch.einsum("hqk,khd->qhd", weights, value))
    return torch.cat(results)


def attend(backend, qkv, lengths, scale):
    if backend.name == "triton" and qkv.is_cpu and qkv.dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter gives wrong matrix products in bfloat16")
    return backend.attend_both_ways(*qkv.unbind(1), Spans.of(lengths, qkv.device), scale)


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh"])
def test_a_projection_and_its_activation_match_float64(backend, device, dtype, assert_close, activation):
    x = torch.randn(5, 96, device=device).to(dtype)[:, :64]
    weight, bias = (torch.randn(1100, 64, device=device) / 4).to(dtype), torch.randn(1100, device=device).to(dtype)
    expected = wide(x) @ wide(weight).T + wide(bias)
    if activation == "gelu":
        expected *= (1 + torch.erf(expected / math.sqrt(2))) / 2
    elif activation:
        expected *= (1 + torch.tanh(math.sqrt(2 / math.pi) * (expected + 0.044715 * expected**3))) / 2
    assert_close(backend.project(x, backend.pack_projection(weight, bias), activation), expected)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
@pytest.mark.parametrize("rows", [1, 300])
def test_a_projection_needs_no_bias_and_keeps_every_bit_of_its_weight(backend, device, assert_close, rows, stored):
    x, weight = torch.randn(rows, 48, device=device), torch.randn(3, 48, device=device).to(stored).float()
    assert_close(backend.project(x, backend.pack_projection(weight, None)), wide(x) @ wide(weight).T)


@pytest.mark.parametrize("has_residual", [True, False])
def test_the_norm_matches_float64_and_keeps_the_residual(backend, device, dtype, assert_close, has_residual):
    x, residual = (torch.randn(4, 2, 384, device=device) + 1).to(dtype).unbind(1)
    weight, bias = torch.randn(2, 384, device=device).to(dtype)
    total, before = wide(x) + has_residual * wide(residual), residual.clone()
    centred = total - total.mean(1, keepdim=True)
    expected = centred / (centred.square().mean(1, keepdim=True) + 0.01).sqrt() * wide(weight) + wide(bias)
    assert_close(backend.add_layer_norm(x, residual if has_residual else None, weight, bias, 0.01), expected)
    assert torch.equal(residual, before)


@pytest.mark.parametrize("head_size", [32, 64, 26])
def test_each_token_sees_all_of_its_own_input(backend, device, dtype, assert_close, head_size):
    lengths = [3, 3, 1, 131, 64]
    qkv = torch.randn(sum(lengths), 3, 2, head_size, device=device).to(dtype)
    actual = attend(backend, qkv, lengths, 0.2)
    assert actual.is_contiguous()
    assert_close(actual, attention_in_float64(qkv, lengths, 0.2))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_input_that_is_not_finite_harms_no_other(backend, device, assert_close):
    lengths = [5, 5, 5, 9]
    qkv = torch.randn(sum(lengths), 3, 2, 32, device=device)
    expected, others = attention_in_float64(qkv, lengths, 0.2), [*range(5), *range(10, 24)]
    qkv[5:10] = torch.nan
    assert_close(attend(backend, qkv, lengths, 0.2)[others], expected[others])


@pytest.mark.slow
def test_an_input_may_have_8192_tokens(backend, device, assert_close):
    if backend.name == "triton" and device.type == "cpu":
        pytest.skip("too slow for Triton's interpreter")
    qkv = torch.randn(8192 + 2, 3, 1, 64, device=device)
    assert_close(attend(backend, qkv, [2, 8192], 0.125), attention_in_float64(qkv, [2, 8192], 0.125))
