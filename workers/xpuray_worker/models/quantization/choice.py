"""Settles the scheme between a checkpoint's config and --quantization."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import ValidationError

from xpuray_worker.config import ConfigError
from xpuray_worker.models.quantization.configs import (
    read_auto_round,
    read_awq,
    read_compressed_tensors,
    read_fp8,
    read_gptq,
    read_modelopt,
    read_mxfp4,
)
from xpuray_worker.models.quantization.scheme import Scheme, unsupported

AT_LOAD = {
    "fp8": Scheme("fp8", "fp8", None, at_load=True),
    "sym_int4": Scheme("sym_int4", "int4", 128, at_load=True),
}
_READERS: dict[str, Callable[[Mapping[str, Any]], Scheme | None]] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "auto-round": read_auto_round,
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "modelopt": read_modelopt,
    "mxfp4": read_mxfp4,
}
# Other servers name a kernel or a library where only the format matters here.
_SPELLINGS = {
    "fp8_e4m3": "fp8",
    "modelopt_fp8": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "gpt_oss_mxfp4": "mxfp4",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "inc": "auto-round",
    "compressed_tensors": "compressed-tensors",
}
_ANY_INTEGER_PACKING = ("moe_wna16", "ipex")
_DTYPES = {"fp16": "float16", "float16": "float16", "bf16": "bfloat16", "bfloat16": "bfloat16"}


def spell_out_method(name: str) -> str:
    """The usual spelling of a value of --quantization. The ValueError's text follows "cannot be 'x':"."""
    method = _SPELLINGS.get(name.lower(), name.lower())
    if method in _DTYPES:
        raise ValueError(f"that is not a quantization. Leave it out, and give --dtype {_DTYPES[method]}")
    if method not in (*AT_LOAD, *_READERS, *_ANY_INTEGER_PACKING):
        raise ValueError(
            "it is not supported. Give fp8 or sym_int4 to quantize a 16-bit checkpoint as it loads, or leave it out "
            "for a GPTQ, AWQ, AutoRound, compressed-tensors, FP8, NVFP4 or MXFP4 checkpoint"
        )
    return method


def read_scheme(config: Mapping[str, Any] | None, requested: str | None) -> Scheme | None:
    """From config.json's `quantization_config`, and --quantization. None is a model that stays in 16 bits."""
    try:
        method = None if requested is None else spell_out_method(requested)
    except ValueError as error:
        raise ConfigError(f"--quantization cannot be {requested!r}: {error}.") from None
    stored = _read_stored(config) if config else None
    if method is None:
        return stored
    if stored is None:
        if method not in AT_LOAD:
            raise ConfigError(
                f"--quantization {requested} describes a quantized checkpoint, and this one's weights are not. "
                "Leave it out, or give fp8 or sym_int4 to quantize them as they load."
            )
        return AT_LOAD[method]
    names = {stored.name, *stored.other_names}
    if method not in names and not (method in _ANY_INTEGER_PACKING and names & {"gptq", "awq"}):
        raise ConfigError(
            f"This checkpoint is already quantized with {stored.name} ({stored.kind}), and --quantization {requested} "
            "does not match that. Leave it out: the checkpoint's config says all that is needed."
        )
    return stored


def _read_stored(config: Mapping[str, Any]) -> Scheme | None:
    named = str(config.get("quant_method") or _guess_method(config))
    reader = _READERS.get(_SPELLINGS.get(named.lower(), named.lower()))
    if reader is None:
        algorithm = config.get("quant_algo")
        raise unsupported(f"{named} ({algorithm})" if algorithm else named)
    try:
        return reader(config)
    except ValidationError as error:
        raise ConfigError(
            f"The checkpoint's quantization_config is not valid for {named}: {error}. Correct it or fetch it again."
        ) from None


def _guess_method(config: Mapping[str, Any]) -> str:
    """Early configs do not name it."""
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in config or "modelopt" in str(config.get("producer")):
        return "modelopt"
    if "w_bit" in config:
        return "awq"
    return "gptq" if "desc_act" in config else "a method that its config does not name (as MLX's do not)"
