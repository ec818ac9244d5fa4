"""A delta net's tentative step and its acceptance, against a float64 loop over the tokens that stand."""

import importlib.util
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from tests.kernels.ops.test_delta import SMALL, Step, advance, assert_near, laid_out, make_batch, moved, read_back
from xpuray_kernels.ops.delta import Accepted, DeltaShape, States

pytestmark = pytest.mark.operation("delta")

QWEN = DeltaShape(16, 48, 128, 128, 4)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@dataclass(frozen=True)
class Drafts:
    width: int
    outcomes: tuple  # for each sequence, the tokens that stand, and those in its snapshot
    shape: DeltaShape = SMALL
    dtype: torch.dtype = torch.float32
    spoils: bool = False  # rejected tokens are NaN
    padding: int = 0

    def inputs(self):
        """Slot 0 is the padding's. Each sequence has a slot of NaN for its snapshot, and the log starts as NaN."""
        shape, count, rows = self.shape, len(self.outcomes), len(self.outcomes) + self.padding
        projected = torch.randn(rows, self.width, 3 + shape.channels + shape.value_heads * (shape.value_size + 2))
        if self.spoils:
            for tokens, (kept, _) in zip(projected, self.outcomes, strict=False):
                tokens[kept:] = torch.nan
        slots, save_slots = (1 + torch.randperm(2 * count)).view(2, count).tolist()
        states = States.allocate(shape, 1 + 2 * count, self.dtype, "cpu", rows * self.width + 1)
        for tensor in vars(states).values():
            tensor.fill_(torch.nan)
        for tensor in (states.conv, states.recurrent):
            tensor[slots] = torch.randn_like(tensor[slots])
        counts, save_counts = zip(*self.outcomes, strict=True)
        columns = zip((slots, counts, save_slots, save_counts), (0, 1, 0, 0), strict=True)
        accepted = Accepted(self.width, *(torch.tensor([*each, *[pad] * self.padding]) for each, pad in columns))
        return projected.flatten(0, 1).to(self.dtype), states, accepted

    def batch(self, accepted, device):
        sequences = [(self.width, self.width + 1)] * len(self.outcomes) + [(self.width, self.width)] * self.padding
        batch = make_batch(sequences, accepted.state_slots.tolist(), device, len(sequences))
        return replace(batch, decode_width=self.width, is_tentative=True, host_context_lens=None)

    def weights(self):
        return Step(shape=self.shape, dtype=self.dtype).weights()

    def check(self, backend, device):
        if backend.name == "triton" and device.type == "cpu" and self.dtype == torch.bfloat16:
            pytest.skip("the backend refuses bfloat16 in Triton's interpreter")
        weights, (rows, before, accepted) = self.weights(), self.inputs()
        on_card, states = moved(weights, device), laid_out(before, backend, device)
        output = backend.delta_net(rows.to(device)[:, 3:], on_card, states, self.batch(accepted, device))
        assert (output.dtype, output.is_contiguous()) == (self.dtype, True)
        between = read_back(states, backend)
        assert_same((between.conv, between.recurrent), (before.conv, before.recurrent))
        backend.accept_tokens(on_card, states, moved(accepted, device))
        self.compare(output, read_back(states, backend), weights, rows[:, 3:], before, accepted)

    def compare(self, output, after, weights, rows, before, accepted):
        outputs, pieces, changed = output.split(self.width), rows.split(self.width), {0}
        for index, (kept, saved) in enumerate(self.outcomes):
            slot, save_slot = int(accepted.state_slots[index]), int(accepted.save_slots[index])
            start = before.conv[slot].double(), before.recurrent[slot].double()
            if sound := kept if self.spoils else self.width:
                pair = outputs[index][:sound], advance(pieces[index][:sound], weights, *start)[0]
                assert_near(*(x.unflatten(1, (self.shape.value_heads, -1)) for x in pair), self.dtype)
            for target, count in ((slot, kept), (save_slot, saved)):
                if count:
                    _, window, state = advance(pieces[index][:count], weights, *start)
                    assert torch.equal(after.conv[target].double(), window)
                    assert_near(after.recurrent[target].flatten(1), state.flatten(1), torch.float32)
                    changed.add(target)
        others = [slot for slot in range(len(before.conv)) if slot not in changed]
        assert_same((after.conv[others], after.recurrent[others]), (before.conv[others], before.recurrent[others]))
        assert all(each.isfinite().all() for each in outputs[len(self.outcomes) :])
        assert after.logged_inputs[-1].isnan().all() and after.logged_updates[-1].isnan().all()


@pytest.fixture
def make_drafts(backend):
    """vllm-xpu-kernels takes only some shapes, in bfloat16."""
    if backend.name == "vllm-xpu":
        return partial(Drafts, shape=DeltaShape(1, 4, 128, 64, 4), dtype=torch.bfloat16)
    return Drafts


def every_outcome(width):
    return tuple((kept, saved) for kept in range(width + 1) for saved in range(kept + 1))


def test_every_count_matches_float64_and_a_rejected_nan_reaches_nothing(backend, device, make_drafts):
    make_drafts(4, ((0, 0), (1, 1), (2, 0), (3, 1), (4, 2)), spoils=True).check(backend, device)


def test_padding_shares_a_slot_and_harms_nobody(backend, device, dtype):
    Drafts(2, ((1, 0),), dtype=dtype, padding=2).check(backend, device)


@pytest.mark.parametrize(
    ("width", "shape"),
    [(1, DeltaShape(2, 4, 24, 16, 3)), (6, DeltaShape(1, 1, 72, 80, 6)), (2, DeltaShape(1, 1, 8, 8, 1))],
    ids=str,
)
def test_other_widths_and_shapes_match_float64(backend, device, width, shape):
    Drafts(width, ((width, 1),), shape).check(backend, device)


@pytest.mark.slow
@pytest.mark.parametrize("spoils", [False, True])
def test_every_count_with_every_snapshot_matches_float64(backend, device, make_drafts, spoils):
    make_drafts(5, every_outcome(5), spoils=spoils).check(backend, device)


@pytest.mark.slow
def test_the_widest_step_matches_float64(backend, device, make_drafts):
    make_drafts(32, ((32, 17), (9, 9))).check(backend, device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "battlemage"])
def test_each_cards_tiles_match_float64_in_the_interpreter(device, kind):
    pytest.importorskip("triton")
    if device.type != "cpu":
        pytest.skip("one card's Triton refuses another's options")
    from xpuray_kernels.backends.triton.backend import TritonBackend
    from xpuray_kernels.backends.triton.tiles import TILES

    Drafts(9, ((8, 2),), DeltaShape(1, 2, 128, 128, 4)).check(TritonBackend(device, TILES[kind]), device)


def test_vllm_xpu_without_triton_uses_the_reference_and_says_so(backend, device, make_drafts, monkeypatch):
    if backend.name != "vllm-xpu":
        pytest.skip("it has kernels of its own")
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "triton" else find(name, *rest)
    )
    make_drafts(3, every_outcome(3), spoils=True).check(backend, device)
    assert "Install Triton" in backend.tentative_fallback()


def test_wide_decodes_that_are_not_tentative_move_their_slots(backend, device, make_drafts):
    like = make_drafts(3, ())
    step = Step(((3, 9), (3, 3)), like.shape, like.dtype)
    weights, (rows, slots, before) = step.weights(), step.inputs()
    states, batch = laid_out(before, backend, device), make_batch(step.sequences, slots, device, num_decodes=2)
    output = backend.delta_net(rows.to(device), moved(weights, device), states, replace(batch, decode_width=3))
    step.compare(output, read_back(states, backend), weights, rows, slots, before)


def test_a_step_that_the_log_cannot_hold_is_refused(backend, device, make_drafts):
    drafts = make_drafts(3, ((1, 0),))
    weights, (rows, _, accepted) = drafts.weights(), drafts.inputs()
    states = States.allocate(drafts.shape, 3, drafts.dtype, device, max_logged=2)
    with pytest.raises(ValueError, match="3 tokens, and the log holds 2"):
        backend.delta_net(rows[:, 3:], weights, states, drafts.batch(accepted, device))
    with pytest.raises(ValueError, match="3 tokens, and the log holds 2"):
        backend.accept_tokens(weights, states, accepted)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "drafts",
    [
        Drafts(5, ((0, 0), (1, 1), (2, 0), (3, 2), (4, 0), (5, 1)), QWEN, torch.bfloat16, spoils=True, padding=2),
        Drafts(19, ((19, 8), (7, 0)), DeltaShape(5, 15, 128, 128, 4)),
        Drafts(5, ((5, 2), (3, 0)) * 4, DeltaShape(4, 16, 64, 320, 4)),
    ],
    ids=["whole", "a third", "heads that programs share"],
)
def test_a_graph_of_a_large_model_replays_right_with_other_slots_and_counts(backend, gpu, record, drafts):
    weights, (rows, before, accepted) = drafts.weights(), drafts.inputs()
    projected, batch = rows.to(gpu), drafts.batch(accepted, gpu)
    on_card, states, counted = (moved(each, gpu) for each in (weights, before, accepted))

    def verify_and_accept():
        output = backend.delta_net(projected[:, 3:], on_card, states, batch)
        backend.accept_tokens(on_card, states, counted)
        return output

    replay, output = record(verify_and_accept)
    for _ in range(2):
        drafts = replace(drafts, outcomes=drafts.outcomes[::-1])
        rows, before, accepted = drafts.inputs()
        projected.copy_(rows), states.conv.copy_(before.conv), batch.state_slots.copy_(accepted.state_slots)
        backend.recurrent_states(states).copy_(before.recurrent)
        for name in ("state_slots", "counts", "save_slots", "save_counts"):
            getattr(counted, name).copy_(getattr(accepted, name))
        replay()
        drafts.compare(output, read_back(states, backend), weights, rows[:, 3:], before, accepted)
