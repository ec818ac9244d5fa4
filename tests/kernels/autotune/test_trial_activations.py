"""A backend that leaves out a part of Gemma's or gpt-oss's feed-forward blocks must not be chosen."""

from dataclasses import replace

import pytest
import torch

from tests.support.stand_ins import vllm_xpu
from xpuray_kernels.autotune.comparing import ComparingBackend
from xpuray_kernels.autotune.trial import __main__ as trial
from xpuray_kernels.autotune.trial.records import ExpertShapes, Request, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.ops.interface import OPERATIONS, Kernels
from xpuray_kernels.ops.quantized import Format

GPT_OSS = ExpertShapes(3, 2, 64, "clamped_swiglu", has_biases=True, weight_format=Format("mxfp4", 32))
GEMMA = ExpertShapes(3, 2, 64, "gelu_tanh", has_scales=True, weight_format=Format("nvfp4", 16))
FLAWED_ACTIVATIONS = {
    "gated_gelu": lambda self, gate_up: self.gated_silu(gate_up),
    "soft_cap": lambda self, logits, cap: logits.clamp_(-cap, cap),
}


@pytest.fixture
def judge(monkeypatch):
    def run(backend, operation, experts=None):
        monkeypatch.setattr(trial, "load_backend", lambda *_: backend)
        monkeypatch.setattr(trial, "time_us", lambda *_, **__: 1.0)
        shapes = Shapes(
            dtype="bfloat16", hidden_size=512, num_heads=1, num_kv_heads=1, head_size=16, mlp_width=64, vocab_size=99,
            block_size=16, activation="gelu_tanh", logit_cap=30.0, experts=experts,
        )  # fmt: skip
        _, outcome = trial.run_trial(Request("", "cpu", shapes, tuple(set(OPERATIONS) - {operation})))
        return outcome

    return run


def with_one_row_scale(mixture):
    return replace(mixture, down=replace(mixture.down, row_scales=mixture.down.row_scales[:, :1].expand(-1, 512)))


@pytest.mark.parametrize(
    ("experts", "flaw"),
    [
        (GPT_OSS, lambda mixture: replace(mixture, gate_up_bias=None)),
        (GPT_OSS, lambda mixture: replace(mixture, down_bias=None)),
        (GPT_OSS, lambda mixture: replace(mixture, limit=1e9)),
        (GEMMA, lambda mixture: replace(mixture, activation="silu")),
        (GEMMA, lambda mixture: replace(mixture, expert_scales=None)),
        (GEMMA, with_one_row_scale),
    ],
    ids=["first bias", "second bias", "limit", "GELU", "scales of experts", "scales of rows"],
)
def test_experts_that_leave_something_out_fail_their_trial(judge, experts, flaw):
    class Flawed(ReferenceBackend):
        def pack_experts(self, mixture):
            return super().pack_experts(flaw(mixture))

    assert judge(ReferenceBackend(), "experts", experts).problem is None
    assert judge(Flawed(), "experts", experts).problem.startswith("its results are off")


@pytest.mark.parametrize("method", FLAWED_ACTIVATIONS)
def test_a_wrong_activation_fails_its_trial_and_shows_in_a_comparison(judge, method):
    flawed = type("Flawed", (ReferenceBackend,), {method: FLAWED_ACTIVATIONS[method]})()
    assert judge(flawed, "activation").problem.startswith("its results are off")
    for backend in (flawed, ReferenceBackend()):
        comparing = ComparingBackend(Kernels.all_from(backend))
        comparing.gated_gelu(torch.randn(3, 128)), comparing.soft_cap(30 * torch.randn(3, 99), 30.0)
        assert (comparing.errors["activation"] > 0.04) == (backend is flawed)


def test_vllm_xpu_passes_with_mxfp4_and_refuses_nvfp4(judge, monkeypatch):
    vllm_xpu.install(monkeypatch)
    backend = load_backend("vllm-xpu", torch.device("xpu"))
    assert judge(backend, "activation").problem is None and judge(backend, "experts", GPT_OSS).problem is None
    assert judge(backend, "experts", GEMMA).is_refusal
