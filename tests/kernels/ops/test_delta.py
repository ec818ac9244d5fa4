"""The gated delta-net layer against a float64 loop over tokens, and against the layer in transformers."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.functional import silu, softplus

from xpuray_kernels.ops.delta import DeltaShape, DeltaWeights, States
from xpuray_kernels.ops.interface import Batch

pytestmark = pytest.mark.operation("delta")

SMALL = DeltaShape(key_heads=1, value_heads=2, key_size=16, value_size=24, conv_width=4)
TWO_GROUPS = DeltaShape(2, 4, 16, 24, 4)
# Of the mean distance between rows, relative to their length.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 6e-3, torch.bfloat16: 4e-2}


@pytest.fixture
def make_step(backend):
    """For tests that are not about the shape or the dtype, of which vllm-xpu-kernels takes only some."""
    if backend.name == "vllm-xpu":
        return partial(Step, shape=DeltaShape(2, 4, 64, 128, 4), dtype=torch.bfloat16)
    return Step


def advance(rows, weights, window, state):
    """The definition. Gives the outputs, and the window and the state after them."""
    shape, outputs = weights.shape, []
    heads, keys = shape.value_heads, shape.key_heads * shape.key_size
    served_by = torch.arange(heads) // (heads // shape.key_heads)
    for row in rows.double():
        inputs, gate, b, a = row.split([shape.channels, heads * shape.value_size, heads, heads])
        window = torch.cat((window, inputs[None]))
        query, key, value = silu((window * weights.conv).sum(0)).tensor_split([keys, 2 * keys])
        window = window[1:]
        query, key = (x.view(shape.key_heads, -1)[served_by] for x in (query, key))
        query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        state = state * torch.exp(-weights.decay_rates * softplus(a + weights.decay_biases))[:, None, None]
        change = b.sigmoid()[:, None] * (value.view(heads, -1) - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * change[:, None, :]
        read = torch.einsum("hk,hkv->hv", query, state) / shape.key_size**0.5
        normed = read / (read.square().mean(1, keepdim=True) + weights.eps).sqrt() * weights.norm
        outputs.append(normed.flatten() * silu(gate))
    return torch.stack(outputs), window, state


def make_batch(sequences, slots, device, num_decodes=None):
    """Each sequence is its new tokens and its context length."""
    counts, lengths = map(list, zip(*sequences, strict=True))
    if num_decodes is None:
        num_decodes = next((index for index, count in enumerate(counts) if count > 1), len(counts))
    starts, context_lens = (torch.tensor(x, device=device).int() for x in ([0, *accumulate(counts)], lengths))
    slots = torch.tensor(slots, device=device)
    return Batch(None, None, None, starts, context_lens, num_decodes, counts, lengths, state_slots=slots)


def assert_near(actual, expected, dtype):
    """Over the last dimension. A row that happens to be short, by cancellation, is judged as a typical one."""
    lengths = expected.norm(dim=-1)
    errors = (actual.cpu().double() - expected).norm(dim=-1) / lengths.clamp(min=lengths.mean())
    assert errors.mean() < TOLERANCES[dtype]
    # Where a result nearly cancels, its norm magnifies even the rounding of the queries and keys.
    assert errors.max() < 4 * TOLERANCES[dtype]


@dataclass(frozen=True)
class Step:
    sequences: tuple = ((1, 9), (1, 1), (37, 37), (1, 5), (2, 3), (1, 1), (32, 100), (3, 3))
    shape: DeltaShape = SMALL
    dtype: torch.dtype = torch.float32
    gap: int = 0  # before each row
    edit: object = None  # of the queries and keys, the values, b and a, in place

    def weights(self):
        shape = self.shape
        conv, norm = torch.randn(shape.conv_width, shape.channels) / 2, 1 + torch.randn(shape.value_size) / 4
        rates, biases = torch.logspace(-2, 0.5, shape.value_heads), torch.randn(shape.value_heads)
        return DeltaWeights(shape, conv.to(self.dtype), rates, biases, norm.to(self.dtype), 1e-6)

    def inputs(self):
        """Rows, slots and states. There is NaN wherever nothing may be read."""
        shape, heads = self.shape, self.shape.value_heads
        values = heads * shape.value_size
        widths = [self.gap, shape.channels - values, values, values, heads, heads]
        rows = torch.randn(sum(count for count, _ in self.sequences), sum(widths))
        gaps, keys, values, _, b, a = rows.split(widths, dim=1)
        gaps.fill_(torch.nan)
        if self.edit:
            self.edit(keys, values, b, a)
        *slots, idle, _ = torch.randperm(len(self.sequences) + 2).tolist()
        states = States.allocate(shape, len(slots) + 2, self.dtype, "cpu")
        used = [idle, *(slot for slot, (count, length) in zip(slots, self.sequences, strict=True) if length > count)]
        for tensor in (states.conv, states.recurrent):
            tensor.fill_(torch.nan)[used] = torch.randn_like(tensor[used])
        return rows.to(self.dtype), slots, states

    def check(self, backend, device):
        if backend.name == "triton" and device.type == "cpu" and self.dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter cannot multiply bfloat16 matrices")
        weights, (rows, slots, before) = self.weights(), self.inputs()
        projected, states = rows.to(device, copy=True)[:, self.gap :], laid_out(before, backend, device)
        batch = make_batch(self.sequences, slots, device)
        output = backend.delta_net(projected, moved(weights, device), states, batch)
        assert (output.dtype, output.is_contiguous()) == (self.dtype, True)
        assert torch.equal(projected.cpu(), rows[:, self.gap :])
        self.compare(output, read_back(states, backend), weights, rows[:, self.gap :], slots, before)

    def compare(self, output, after, weights, rows, slots, before):
        outputs, pieces = [], rows.split([count for count, _ in self.sequences])
        for piece, slot in zip(pieces, slots, strict=True):
            start = (x[slot].double().nan_to_num(0) for x in (before.conv, before.recurrent))
            expected, window, state = advance(piece, weights, *start)
            outputs.append(expected)
            assert torch.equal(after.conv[slot].double(), window)
            assert_near(after.recurrent[slot].flatten(1), state.flatten(1), self.dtype)
        assert_near(*(x.unflatten(1, (self.shape.value_heads, -1)) for x in (output, torch.cat(outputs))), self.dtype)
        others = [slot for slot in range(len(before.conv)) if slot not in slots]
        for new, old in ((after.conv, before.conv), (after.recurrent, before.recurrent)):
            torch.testing.assert_close(new[others], old[others], rtol=0, atol=0, equal_nan=True)


def moved(record, device):
    return replace(record, **{name: x.to(device, copy=True) for name, x in vars(record).items() if torch.is_tensor(x)})


def laid_out(states, backend, device):
    own = moved(states, device)
    backend.recurrent_states(own).copy_(states.recurrent)
    return own


def read_back(states, backend):
    return moved(replace(states, recurrent=backend.recurrent_states(states)), "cpu")


def test_a_step_of_decodes_and_prompts_matches_float64(backend, device, dtype, make_step):
    make_step(dtype=dtype, gap=3).check(backend, device)


@pytest.mark.parametrize(
    "shape", [DeltaShape(2, 6, 24, 16, 3), DeltaShape(2, 2, 8, 40, 6), DeltaShape(1, 1, 16, 16, 1)], ids=str
)
def test_other_shapes_match_float64(backend, device, shape):
    Step(((1, 7), (1, 1), (2, 9), (35, 35)), shape).check(backend, device)


def strong_decays(keys, values, b, a):
    a.sub_(4)[:20] = 3e4
    a[40:50] = 15


def one_key(keys, values, b, a):
    """The worst case for the triangular inverse: each token overwrites the one before, and nothing fades."""
    keys.mul_(0.02).add_(torch.randn(keys.shape[1]))
    b.add_(8), a.sub_(20)


def huge_values(keys, values, b, a):
    """The state and the convolution's results pass the range of float16."""
    values.sign_().mul_(3e4)


def tiny_values(keys, values, b, a):
    values.mul_(2e-3), keys.mul_(1e-3)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # in the interpreter's SiLU, which then gives 0
@pytest.mark.parametrize("edit", [strong_decays, one_key, huge_values, tiny_values])
def test_hard_numbers_match_float64(backend, device, dtype, edit, make_step):
    make_step(((1, 4), (100, 100)), dtype=dtype, gap=3, edit=edit).check(backend, device)


def test_the_reference_splits_long_prompts_and_many_decodes(device):
    from xpuray_kernels.backends.reference import ReferenceBackend

    sequences = (*[(1, 1), (1, 8), (1, 3)] * 7, (257, 257), (300, 301))
    Step(sequences, DeltaShape(1, 4, 128, 128, 4)).check(ReferenceBackend(device), device)


@pytest.mark.parametrize("kind", ["cuda", "cuda-small", "battlemage", "a770"])
def test_each_cards_tiles_match_float64_in_the_interpreter(device, kind):
    pytest.importorskip("triton")
    if device.type != "cpu":
        pytest.skip("one card's Triton refuses another's options")
    from xpuray_kernels.backends.triton.backend import TritonBackend
    from xpuray_kernels.backends.triton.tiles import TILES

    step = Step(((1, 3), (67, 70)), DeltaShape(1, 1, 128, 128, 4), torch.float16)
    step.check(TritonBackend(device, TILES[kind]), device)


def test_padding_shares_a_slot_and_harms_nobody(backend, device, make_step):
    step = make_step(((1, 6), (1, 1)), gap=3)
    weights, (rows, slots, before) = step.weights(), step.inputs()
    states, picks = laid_out(before, backend, device), [0, 1, 1, 1, 1]
    batch = make_batch([step.sequences[pick] for pick in picks], [slots[pick] for pick in picks], device)
    batch = replace(batch, host_context_lens=None)
    output = backend.delta_net(rows[picks].to(device)[:, 3:], moved(weights, device), states, batch)
    assert output.isfinite().all()
    step.compare(output[:2], read_back(states, backend), weights, rows[:, 3:], slots, before)


def test_a_sequence_of_nan_harms_no_other(backend, device, make_step):
    step = make_step(((1, 6), (1, 6), (5, 9), (3, 3), (4, 8)), gap=3)
    weights, (rows, slots, states) = moved(step.weights(), device), step.inputs()
    batch, spoiled, kept = make_batch(step.sequences, slots, device), rows.clone(), [0, 2, 3, 4, 5, 6, 10, 11, 12, 13]
    spoiled[[1, 7, 8, 9]] = torch.nan
    outputs = [backend.delta_net(x.to(device)[:, 3:], weights, moved(states, device), batch) for x in (rows, spoiled)]
    assert torch.equal(outputs[0][kept], outputs[1][kept])


def test_a_batch_without_state_slots_is_refused(backend, device):
    step = Step(((1, 1),))
    rows, slots, states = step.inputs()
    batch = replace(make_batch(step.sequences, slots, device), state_slots=None)
    with pytest.raises(ValueError, match="state_slots"):
        backend.delta_net(rows, step.weights(), states, batch)


def check_against_transformers(backend, device, cuts, shape=TWO_GROUPS, dtype=torch.float32):
    from transformers import Qwen3_5TextConfig
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

    config = Qwen3_5TextConfig(
        hidden_size=32, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=shape.key_size,
        linear_value_head_dim=shape.value_size, linear_conv_kernel_dim=4,
    )  # fmt: skip
    layer = Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    layer.out_proj = torch.nn.Identity()
    layer.norm.weight.normal_(1, 0.25), layer.dt_bias.normal_(), layer.A_log.copy_(torch.linspace(-5, 1, 4))
    x = 2 * torch.randn(cuts[-1], 32)
    projected = torch.cat([getattr(layer, f"in_proj_{name}")(x) for name in ("qkv", "z", "b", "a")], dim=1)
    projected = projected.to(device, dtype)
    conv, norm = layer.conv1d.weight[:, 0].T.contiguous().to(dtype), layer.norm.weight.to(dtype)
    weights = DeltaWeights(shape, conv, layer.A_log.exp(), layer.dt_bias, norm, config.rms_norm_eps)
    states, outputs = States.allocate(shape, 2, dtype, device), []
    states.conv.fill_(torch.nan), states.recurrent.fill_(torch.nan)
    for start, end in pairwise([0, *cuts]):
        # A lone token is a decode or a prompt, by turns.
        batch = make_batch([(end - start, end)], [1], device, num_decodes=int(end - start == 1 and end % 2))
        outputs.append(backend.delta_net(projected[start:end], moved(weights, device), states, batch))
    assert_near(torch.cat(outputs), layer(x[None])[0].double(), dtype)


@pytest.mark.parametrize("cuts", [[70], [1, 2, 4, 5, 8, 41, 42, 43]], ids=str)
def test_a_sequence_in_chunks_matches_transformers(backend, device, cuts):
    check_against_transformers(backend, device, cuts)


@pytest.mark.slow
@pytest.mark.parametrize("cut", range(1, 68))
def test_every_split_of_a_sequence_matches_transformers(backend, device, cut):
    check_against_transformers(backend, device, [cut, 68])


LARGE = Step(((1, 900), (1, 1), (1, 2), (333, 333), (1, 40), (2, 2), (128, 700)), DeltaShape(16, 48, 128, 128, 4))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step",
    [
        replace(LARGE, dtype=torch.bfloat16),
        replace(LARGE, dtype=torch.float16, shape=DeltaShape(5, 15, 128, 128, 4), edit=one_key),
    ],
    ids=["whole", "a third"],
)
def test_steps_of_a_large_model_match_float64(backend, gpu, step):
    step.check(backend, gpu)


@pytest.mark.gpu
def test_a_graph_replays_right_with_other_slots_and_lengths(backend, gpu, record):
    step = replace(LARGE, sequences=((1, 5),) * 4, dtype=torch.bfloat16)
    weights, (rows, slots, before) = step.weights(), step.inputs()
    projected, on_card, states = rows.to(gpu), moved(weights, gpu), moved(before, gpu)
    batch = replace(make_batch(step.sequences, slots, gpu), host_context_lens=None)
    replay, output = record(lambda: backend.delta_net(projected, on_card, states, batch))
    for lengths in ([1, 7, 1, 300], [2, 1, 9, 1]):
        step = replace(step, sequences=tuple((1, length) for length in lengths))
        rows, slots, before = step.inputs()
        projected.copy_(rows), states.conv.copy_(before.conv)
        backend.recurrent_states(states).copy_(before.recurrent)
        batch.context_lens.copy_(torch.tensor(lengths)), batch.state_slots.copy_(torch.tensor(slots))
        replay()
        step.compare(output, read_back(states, backend), weights, rows, slots, before)
