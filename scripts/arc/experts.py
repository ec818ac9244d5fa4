"""Layers of experts, in the forms that take different code."""

from dataclasses import replace

import torch

from xpuray_kernels.autotune.trial.records import ExpertShapes
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.quantized import FOUR_BIT_KINDS, FP4_GROUP_SIZES, Format, QuantizedWeight

# The hidden size and the experts of Qwen3-30B-A3B, gpt-oss-20b and Gemma-4-26B-A4B.
QWEN = 2048, ExpertShapes(128, 8, 768)
GPT_OSS = 2880, ExpertShapes(32, 4, 2880, "clamped_swiglu", has_biases=True)
GEMMA = 2816, ExpertShapes(128, 8, 704, "gelu_tanh", has_scales=True)
ONE, BATCH, PROMPT = 1, 16, 2048
# Every variant takes seconds to compile, so the dtypes share the forms between them.
STEPS = {
    torch.bfloat16: [
        (QWEN, None, [ONE, PROMPT]),
        (QWEN, Format("int4", 128), [BATCH]),
        (QWEN, Format("int4", 128, scale_dtype="float16"), [BATCH, PROMPT]),
        (GPT_OSS, Format("mxfp4", 32), [ONE, BATCH, PROMPT]),
        (GEMMA, Format("nvfp4", 16), [ONE, BATCH]),
    ],
    torch.float16: [
        (QWEN, Format("int4", 128, has_zeros=True), [ONE, BATCH, PROMPT]),
        (QWEN, Format("fp8", 128), [ONE, BATCH]),
        (QWEN, Format("int4", 32, has_zeros=True), [BATCH]),
        (GEMMA, Format("int4", 32, has_zeros=True), [ONE]),
    ],
    torch.float32: [],
}


def launch(backend, batch, empty, dtype):
    for (hidden, shapes), form, sizes in STEPS[dtype]:
        count, width = shapes.count, shapes.width
        gate_up, down = stack(empty, form, count, 2 * width, hidden), stack(empty, form, count, hidden, width)
        mixture = Experts(gate_up, down, shapes.per_token, True, shapes.activation)
        if shapes.has_biases:
            mixture = replace(mixture, gate_up_bias=empty(count, 2 * width), down_bias=empty(count, hidden))
        if shapes.has_scales:
            mixture = replace(mixture, expert_scales=empty(count))
        packed = backend.pack_experts(mixture)
        for tokens in sizes:
            backend.mix_experts(empty(tokens, hidden), empty(tokens, count), packed)


def stack(empty, form, count, outputs, inputs):
    if form is None:
        return empty(count, outputs, inputs)
    groups = count, outputs, inputs // (form.group_size or inputs)
    scale_dtype = "float32" if form.kind == "fp8" else "uint8" if form.kind in FP4_GROUP_SIZES else form.scale_dtype
    return QuantizedWeight(
        form.kind,
        empty(count, outputs, inputs // 2 if form.kind in FOUR_BIT_KINDS else inputs, dtype=torch.uint8),
        empty(*groups, dtype=getattr(torch, scale_dtype)) if scale_dtype else empty(*groups),
        empty(*groups, dtype=torch.uint8) if form.has_zeros else None,
        empty(count, inputs, dtype=torch.int32) if form.has_columns else None,
        empty(count, outputs, dtype=torch.float32) if form.kind == "nvfp4" else None,
    )
