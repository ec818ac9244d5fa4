"""The type that a model computes in. It needs no torch, so `xpuray plan` goes by the same rule as the engine."""

from typing import Literal

from xpuray_worker.config import ConfigError, DeviceKind, DTypeName


def choose_dtype_name(
    wanted: Literal["auto"] | DTypeName,
    checkpoint_dtype: str | None,
    kind: DeviceKind,
    *,
    has_bfloat16: bool,
    overflows_float16: bool = False,
) -> DTypeName:
    """Most CPUs emulate 16-bit maths at a tenth of the speed, so there "auto" is float32."""
    other: DTypeName = "float32" if overflows_float16 else "float16"
    if wanted == "bfloat16" and not has_bfloat16:
        raise ConfigError(
            f"Older cards, such as the Arc A770, have no bfloat16, and this is one. Pass --dtype {other}."
        )
    if wanted == "float16" and overflows_float16:
        raise ConfigError("This model's activations are too large for float16. Leave out --dtype.")
    if wanted != "auto":
        return wanted
    if kind == "cpu":
        return "float32"
    return "bfloat16" if has_bfloat16 and (overflows_float16 or checkpoint_dtype != "float16") else other
