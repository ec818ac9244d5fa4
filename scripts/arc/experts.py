"""A layer of Qwen3-30B-A3B's experts, in the forms that take different code."""

import torch

from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.quantized import Format, QuantizedWeight

COUNT, PER_TOKEN, HIDDEN, WIDTH = 128, 8, 2048, 768
ONE, BATCH, PROMPT = 1, 16, 2048
# Every variant takes seconds to compile, so the dtypes share the forms between them.
STEPS = {
    torch.bfloat16: [
        (None, [ONE, PROMPT]),
        (Format("int4", 128), [BATCH]),
        (Format("int4", 128, scale_dtype="float16"), [BATCH, PROMPT]),
    ],
    torch.float16: [
        (Format("int4", 128, has_zeros=True), [ONE, BATCH, PROMPT]),
        (Format("fp8", 128), [BATCH]),
        (Format("int4", 32, has_zeros=True), [BATCH]),
    ],
    torch.float32: [],
}


def launch(backend, batch, empty, dtype):
    for form, sizes in STEPS[dtype]:
        gate_up, down = stack(empty, form, 2 * WIDTH, HIDDEN), stack(empty, form, HIDDEN, WIDTH)
        packed = backend.pack_experts(Experts(gate_up, down, PER_TOKEN, normalizes=True))
        for tokens in sizes:
            backend.mix_experts(empty(tokens, HIDDEN), empty(tokens, COUNT), packed)


def stack(empty, form, outputs, inputs):
    if form is None:
        return empty(COUNT, outputs, inputs)
    groups = COUNT, outputs, inputs // (form.group_size or inputs)
    scale_dtype = "float32" if form.kind == "fp8" else form.scale_dtype
    return QuantizedWeight(
        form.kind,
        empty(COUNT, outputs, inputs // 2 if form.kind == "int4" else inputs, dtype=torch.uint8),
        empty(*groups, dtype=getattr(torch, scale_dtype)) if scale_dtype else empty(*groups),
        empty(*groups, dtype=torch.uint8) if form.has_zeros else None,
        empty(COUNT, inputs, dtype=torch.int32) if form.has_columns else None,
    )
