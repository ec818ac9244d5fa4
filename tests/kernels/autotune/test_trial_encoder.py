"""The start-up trial of an encoder's kernels, and their comparison on a model's own layers."""

import pytest
import torch
from msgspec.structs import replace

from xpuray_kernels.autotune.comparing import ComparingBackend
from xpuray_kernels.autotune.trial import __main__ as trial
from xpuray_kernels.autotune.trial.records import Request, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.encoder import Spans
from xpuray_kernels.ops.interface import Kernels

SIZES = {"hidden_size": 64, "num_heads": 2, "num_kv_heads": 2, "head_size": 32, "mlp_width": 96, "vocab_size": 9}
SHAPES = Shapes(dtype="float32", **SIZES, block_size=1, encoder="gelu")


class Leaky(ReferenceBackend):
    def attend_both_ways(self, query, key, value, spans, scale):
        return super().attend_both_ways(query, key, value, Spans.of([len(query)], query.device), scale)


class WithoutResidual(ReferenceBackend):
    def add_layer_norm(self, x, residual, *rest):
        return super().add_layer_norm(x, None, *rest)


class WithoutGelu(ReferenceBackend):
    def project(self, x, packed, activation=None):
        return super().project(x, packed)


def test_an_encoder_tries_one_operation_and_a_decoder_does_not_try_it():
    assert SHAPES.operations == ("encoder",)
    assert "encoder" not in replace(SHAPES, encoder=None).operations


@pytest.mark.parametrize("name", ["reference", "packed"])
def test_the_backends_for_a_cpu_pass(name):
    _, outcome = trial.run_trial(Request(name, "cpu", SHAPES))
    assert outcome.problem is None and set(outcome.times_us) == {"query", "prompt"}


@pytest.mark.parametrize("planted", [Leaky, WithoutResidual, WithoutGelu])
def test_a_planted_fault_fails_the_trial(monkeypatch, planted):
    monkeypatch.setattr(trial, "load_backend", lambda name, device: planted(device))
    _, outcome = trial.run_trial(Request("", "cpu", SHAPES))
    assert outcome.problem.startswith("its results are off by")


@pytest.mark.parametrize("chosen", [ReferenceBackend, Leaky, WithoutResidual, WithoutGelu])
def test_only_a_planted_fault_shows_in_the_comparison(chosen):
    comparing, x = ComparingBackend(Kernels.all_from(chosen())), torch.randn(9, 16)
    heads = comparing.project(x, comparing.pack_projection(torch.randn(48, 16) / 4, None), "gelu").view(9, 3, 2, 8)
    attended = comparing.attend_both_ways(*heads.unbind(1), Spans.of([4, 5], x.device), 1.0)
    comparing.add_layer_norm(attended.flatten(1), x, torch.ones(16), torch.zeros(16), 1e-5)
    assert (comparing.errors["encoder"] > 0.01) == (chosen is not ReferenceBackend)
