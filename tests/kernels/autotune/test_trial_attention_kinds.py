"""A backend that is right for a model's first kind of attention, and wrong for another, must not be chosen."""

from dataclasses import replace

import pytest
import torch
from msgspec import structs

from xpuray_kernels.autotune import selection
from xpuray_kernels.autotune.trial import __main__ as trial
from xpuray_kernels.autotune.trial.records import AttentionShapes, Findings, Request, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.registry import obstacle
from xpuray_kernels.ops.interface import OPERATIONS

CPU = torch.device("cpu")
SHAPES = Shapes(
    dtype="bfloat16", hidden_size=256, num_heads=2, num_kv_heads=1, head_size=16, mlp_width=32, vocab_size=9,
    block_size=16, attentions=(AttentionShapes(2, 1, 16), AttentionShapes(4, 1, 32, 1024, True, 50.0, True)),
)  # fmt: skip
FLAWS = {
    "none": lambda call: {},
    "heads": lambda call: {"scale": 16**-0.5},
    "window": lambda call: {"window": None},
    "sinks": lambda call: {"sinks": None},
    "cap": lambda call: {"soft_cap": None},
    "images": lambda call: {"batch": replace(call["batch"], visible_ends=None)},
}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(trial, "time_us", lambda *_, **__: 1.0)


def try_attention(name, shapes):
    _, outcome = trial.run_trial(Request(name, "cpu", shapes, tuple(set(OPERATIONS) - {"attention"})))
    return outcome


@pytest.mark.parametrize("flaw", FLAWS)
def test_attention_that_ignores_a_trait_of_any_layer_fails_its_trial(monkeypatch, flaw):
    class Flawed(ReferenceBackend):
        def attend(self, query, cache, batch, scale, window, sinks, soft_cap):
            call = {"batch": batch, "scale": scale, "window": window, "sinks": sinks, "soft_cap": soft_cap}
            return super().attend(query, cache, **call | FLAWS[flaw](call))

    monkeypatch.setattr(trial, "load_backend", lambda *_: Flawed())
    outcome = try_attention("reference", SHAPES)
    if flaw == "none":
        assert outcome.problem is None and outcome.times_us["one"] == len(SHAPES.attentions)
    else:
        assert outcome.problem.startswith("its results are off")


def test_attention_falls_to_the_reference_where_packed_refuses_it(monkeypatch):
    if reason := obstacle("packed", CPU):
        pytest.skip(reason)

    def find(name, device, shapes, on_progress):
        _, *outcomes = trial.run_trial(Request(name, "cpu", shapes))
        return Findings({each.operation: each for each in outcomes})

    monkeypatch.setattr(selection, "recall_or_try", find)
    monkeypatch.setattr(selection, "installed", lambda device: ["reference", "packed"])
    chosen = selection.Selection("auto", CPU, structs.replace(SHAPES, dtype="float32", has_sandwich_norms=True))
    assert chosen.names["attention"] == "reference"
    assert any("packed backend is left out for attention: its attention has no sinks" in x for x in chosen.fallbacks)
