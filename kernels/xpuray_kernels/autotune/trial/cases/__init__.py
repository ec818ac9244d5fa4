"""The calls by which each operation is judged: those of one decode, of a batch of them, and of a prompt."""

from collections.abc import Callable, Iterator

from xpuray_kernels.autotune.trial.cases import attention, delta, elementwise, encoder, experts, linear, lora, sampling
from xpuray_kernels.autotune.trial.cases.inputs import Case, Cases

__all__ = ["CASES", "Case", "Cases"]

CASES: dict[str, Callable[[Cases], Iterator[Case]]] = {
    "norm": elementwise.norm,
    "activation": elementwise.activation,
    "rope": elementwise.rope,
    "attention": attention.attention,
    "linear": linear.linear,
    "sample": sampling.sample,
    "lora": lora.lora,
    "quantized": linear.quantized,
    "experts": experts.experts,
    "delta": delta.delta,
    "encoder": encoder.encoder,
}
