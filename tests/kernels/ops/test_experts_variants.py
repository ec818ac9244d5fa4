"""Experts with GELU or a clamped SwiGLU, with biases and scales, and in 4-bit floats."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.ops.test_experts import BIASES, FP8, MXFP4, NVFP4, Layer
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.reference import experts as reference

pytestmark = pytest.mark.operation("experts")

GPT_OSS = Layer(3, 2, 96, 32, True, (MXFP4, MXFP4), torch.float16, "clamped_swiglu", BIASES)
GEMMA = Layer(3, 2, 96, 32, True, (NVFP4, NVFP4), torch.float16, "gelu_tanh", ("expert_scales",))
LAYERS = {
    "gpt-oss": GPT_OSS,
    "Gemma": GEMMA,
    "Gemma in 16 bits": replace(GEMMA, forms=(None, None)),
    "FP8 with biases": replace(GPT_OSS, forms=(FP8, FP8)),
    "a rank with a cut group and no second bias": replace(GPT_OSS, width=20, extras=BIASES[:1], dtype=torch.float32),
    "NVFP4 with biases": replace(GEMMA, width=48, extras=(*BIASES, "expert_scales"), dtype=torch.float32),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_float64(backend, device, assert_close, name):
    replace(LAYERS[name]).build(backend, device).check(assert_close, 1, 3)


@pytest.mark.parametrize("name", ["a rank with a cut group and no second bias", "NVFP4 with biases"])
def test_the_reference_for_cards_matches_float64(device, assert_close, monkeypatch, name):
    monkeypatch.setattr(reference, "run_by_expert", reference.run_in_blocks)
    replace(LAYERS[name]).build(ReferenceBackend(device), device).check(assert_close, 1, 7)


def test_tensor_descriptors_take_biases_and_the_scales_of_rows(device, assert_close):
    triton = pytest.importorskip("xpuray_kernels.backends.triton.backend")
    layer = replace(GEMMA, hidden=160, width=96, extras=BIASES)
    layer.build(triton.DescriptorBackend(device), device).check(assert_close, 3)


REAL = {
    "gpt-oss-20b": replace(GPT_OSS, count=32, per_token=4, hidden=2880, width=2880),
    "Gemma-4-26B-A4B": replace(GEMMA, count=128, per_token=8, hidden=2816, width=704),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL)
def test_a_layer_of_its_real_size_matches_float64_also_in_a_graph(backend, gpu, assert_close, record, name):
    layer = replace(REAL[name], dtype=torch.bfloat16).build(backend, gpu)
    layer.check(assert_close, 4, 24, 1100)
    x, logits = layer.inputs(1)
    replay, mixed = record(lambda: layer.mix(x, logits))
    x.normal_(), logits.normal_()
    replay()
    assert_close(mixed, layer.expected(x, logits))
