import pytest
import torch


def exact(x):
    return x.cpu().double()


def normed(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * exact(weight)


def view(device, dtype, tokens, *shape):
    """Random values inside a larger tensor, as the parts of a fused projection are."""
    whole = torch.randn(tokens, shape[0] + 32, *shape[1:]).to(device, dtype)
    return whole[:, 16:-16], whole


@pytest.mark.parametrize("shape", [(3, 576), (1, 4096), (3, 5, 80), (2, 20, 128)], ids=str)
@pytest.mark.operation("norm")
def test_rms_norm_matches_float64(backend, device, dtype, assert_close, shape):
    x, whole = view(device, dtype, *shape)
    weight, before = torch.randn(shape[-1]).to(x), whole.clone()
    assert_close(backend.rms_norm(x, weight, 0.01), normed(exact(x), weight, 0.01))
    assert torch.equal(whole, before)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(6, 1, 256), (15, 9, 80), (1, 1, 8)])
@pytest.mark.operation("norm")
def test_queries_and_keys_are_normed_by_their_own_weights(backend, device, dtype, assert_close, heads, kv_heads, size):
    fused = torch.randn(3, 2 * heads + kv_heads, size).to(device, dtype)
    query, key, before = fused[:, : 2 * heads : 2], fused[:, 2 * heads :], fused.clone()
    weights = [torch.randn(size).to(fused) for _ in range(2)]
    outputs = backend.norm_query_and_key(query, key, *weights, 0.01)
    for output, x, weight in zip(outputs, (query, key), weights, strict=True):
        assert_close(output, normed(exact(x), weight, 0.01))
    assert torch.equal(fused, before)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(5, 3, 512), (3, 1, 80)])
@pytest.mark.operation("norm")
def test_values_are_normed_with_queries_and_keys(backend, device, dtype, assert_close, heads, kv_heads, size):
    fused = torch.randn(2, heads + 2 * kv_heads, size).to(device, dtype)
    (query, key, value), before = fused.split([heads, kv_heads, kv_heads], dim=1), fused.clone()
    inputs, weights = (query, key, key if size == 512 else value), torch.randn(3, size).to(fused)
    outputs = backend.norm_query_key_and_value(*inputs, *weights, 0.01)
    for output, x, weight in zip(outputs, inputs, weights, strict=True):
        assert_close(output, normed(exact(x), weight, 0.01))
    assert torch.equal(fused, before)


@pytest.mark.parametrize("factor", [None, 0.375])
@pytest.mark.operation("norm")
def test_a_sandwich_norm_adds_a_norm_and_norms_the_scaled_sum(backend, device, dtype, assert_close, factor):
    (x, whole), (residual, _) = view(device, dtype, 2, 5376), view(device, dtype, 2, 5376)
    (x_weight, weight), before = torch.rand(2, 5376).to(x), whole.clone()
    total = (normed(exact(x), x_weight, 0.01) + exact(residual)) * (factor or 1)
    output = backend.sandwich_norm(x, x_weight, residual, weight, 0.01, factor and torch.tensor([factor]).to(x))
    assert_close(residual, total)
    assert_close(output, normed(exact(residual), weight, 0.01))
    assert torch.equal(whole, before)


@pytest.mark.operation("norm")
def test_rms_norm_takes_values_whose_squares_overflow_float16(backend, device, assert_close):
    x = (torch.randn(2, 64) * 5000).to(device, torch.float16)
    weight = torch.ones(64).to(x)
    assert_close(backend.rms_norm(x, weight, 1e-6), normed(exact(x), weight, 1e-6))


@pytest.mark.parametrize("shape", [(3, 576), (1, 4096)], ids=str)
@pytest.mark.operation("norm")
def test_add_rms_norm_updates_the_residual_and_norms_it(backend, device, dtype, assert_close, shape):
    (x, _), (residual, _) = view(device, dtype, *shape), view(device, dtype, *shape)
    weight, total = torch.randn(shape[-1]).to(x), exact(x) + exact(residual)
    output = backend.add_rms_norm(x, residual, weight, 0.01)
    assert_close(residual, total)
    assert_close(output, normed(exact(residual), weight, 0.01))


@pytest.mark.parametrize("width", [43, 1536])
@pytest.mark.operation("activation")
def test_gated_silu_matches_float64(backend, device, dtype, assert_close, width):
    gate_up, _ = view(device, dtype, 3, 2 * width)
    gate_up[0, :2] = torch.tensor([-80.0, 80.0])
    gate, up = exact(gate_up).chunk(2, dim=1)
    assert_close(backend.gated_silu(gate_up), gate * gate.sigmoid() * up)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.operation("activation")
def test_gated_gelu_matches_float64(backend, device, dtype, assert_close):
    gate_up, _ = view(device, dtype, 3, 2 * 1100)
    gate_up[0, :2] = torch.tensor([-80.0, 80.0])
    gate, up = exact(gate_up).chunk(2, dim=1)
    assert_close(backend.gated_gelu(gate_up), torch.nn.functional.gelu(gate, approximate="tanh") * up)


@pytest.mark.operation("activation")
def test_the_soft_cap_matches_float64_and_keeps_a_nan(backend, device, dtype, assert_close):
    logits = view(device, dtype, 3, 1100)[0].mul_(20)
    logits[0, :5] = torch.tensor([torch.nan, -torch.inf, torch.inf, 6e4, 0])
    expected = 30 * (exact(logits) / 30).tanh()
    capped = backend.soft_cap(logits, 30).flatten()
    assert capped[0].isnan()
    assert_close(capped[1:], expected.flatten()[1:])


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(9, 3, 64), (10, 10, 80), (1, 1, 8)])
@pytest.mark.operation("rope")
def test_rope_turns_each_pair_by_its_angle(backend, device, dtype, assert_close, heads, kv_heads, head_size):
    fused = torch.randn(4, heads + 2 * kv_heads, head_size).to(device, dtype)
    angles, positions = torch.randn(50, head_size // 2).double(), torch.tensor([0, 49, 7, 7])
    pairs = torch.complex(*exact(fused).chunk(2, dim=-1)) * torch.exp(1j * angles[positions, None])
    expected = torch.cat((pairs.real, pairs.imag), dim=-1)
    query, key, value = fused.split([heads, kv_heads, kv_heads], dim=1)
    expected[:, -kv_heads:] = exact(value)
    backend.rope(query, key, positions.to(device), torch.cat((angles.cos(), angles.sin()), 1).float().to(device))
    assert_close(fused, expected)


@pytest.mark.operation("rope")
def test_rope_takes_one_token_whose_heads_lie_apart(backend, device, dtype, assert_close):
    whole = torch.randn(1, 6, 48).to(device, dtype)
    angles, expected = torch.randn(3, 16).double(), exact(whole)
    pairs = torch.complex(*expected[..., :32].chunk(2, dim=-1)) * torch.exp(1j * angles[2])
    expected[..., :32] = torch.cat((pairs.real, pairs.imag), dim=-1)
    cos_sin = torch.cat((angles.cos(), angles.sin()), 1).float().to(device)
    backend.rope(*whole[..., :32].split([4, 2], dim=1), torch.tensor([2], device=device), cos_sin)
    assert_close(whole, expected)
