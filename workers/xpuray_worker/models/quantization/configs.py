"""The `quantization_config` of GPTQ, AWQ, AutoRound, FP8, MXFP4, compressed-tensors and ModelOpt checkpoints."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, convert

from xpuray_worker.models.quantization.scheme import (
    ANY,
    FP4_GROUP_SIZES,
    Precision,
    Scheme,
    ZeroStorage,
    integer_kind,
    make_scheme,
    unsupported,
)

Positive = Annotated[int, Meta(ge=1)]

_RENAMED = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_FORMAT_KEYS = ("checkpoint_format", "format", "version")
_EXTRAS = {
    "rotation": "rotations",
    "rotation_config": "rotations",
    "spinquant_config": "rotations",
    "hadamard_config": "rotations",
    "transform_config": "transforms",
    "adapter": "an EoRA adapter",
}
_AUTO_ROUND_PACKINGS: dict[str, tuple[str, ZeroStorage]] = {
    "auto": ("gptq", "less one"),
    "auto_gptq": ("gptq", "less one"),
    "gptq": ("gptq", "less one"),
    "gptq:exllamav2": ("gptq", "less one"),
    "auto_round": ("gptq", "plain"),
    "gptqmodel": ("gptq", "plain"),
    "auto_awq": ("awq", "plain"),
    "awq": ("awq", "plain"),
}
_COMPRESSED = "compressed-tensors"
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_COMPRESSED_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision")
_FP4 = {kind: Precision(kind, size) for kind, size in FP4_GROUP_SIZES.items()}
_MODELOPT_ALGORITHMS = {
    "NVFP4": _FP4["nvfp4"],
    "W4A16_NVFP4": _FP4["nvfp4"],
    "FP8": Precision("fp8", None),  # a scale for each tensor
    "FP8_PER_CHANNEL_PER_TOKEN": Precision("fp8", None),
}


class _Integers(Struct):
    """The fields that a single module may override."""

    bits: float
    group_size: Annotated[int, Meta(ge=-1)] = 128
    sym: bool = True
    desc_act: bool | None = False
    static_groups: bool | None = False
    data_type: str = "int"
    act_bits: int | None = 16


class _Exceptions(Struct):
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    extra_config: dict[str, dict[str, Any]] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


class _Fp8(Struct):
    fmt: str = "e4m3"
    weight_block_size: tuple[Positive, Positive] | None = None
    expert_dtype: str = "fp8"
    weight_scale_semantics: str | None = None


def read_gptq(config: Mapping[str, Any]) -> Scheme:
    stored_as = "marlin" if config.get("is_marlin_format") else _format(config, _FORMAT_KEYS[:2], "gptq")
    if stored_as not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ in the {stored_as} packing")
    if config.get("pack_dtype", "int32") != "int32":
        raise unsupported(f"GPTQ packed in {config['pack_dtype']}")
    meta = config.get("meta")
    by_gptqmodel = isinstance(meta, Mapping) and "gptqmodel" in str(meta.get("quantizer")).lower()
    version_one: ZeroStorage = "word less ones" if by_gptqmodel else "less one"
    return _integer_scheme("gptq", "gptq", "plain" if stored_as == "gptq_v2" else version_one, config)


def read_awq(config: Mapping[str, Any]) -> Scheme:
    stored_as = "llm-awq" if config.get("backend") == "llm-awq" else _format(config, _FORMAT_KEYS, "gemm")
    if stored_as != "gemm":
        raise unsupported(f"AWQ in the {stored_as.upper()} packing")
    return _integer_scheme("awq", "awq", "plain", {**config, "sym": not config.get("zero_point", True)})


def read_auto_round(config: Mapping[str, Any]) -> Scheme:
    stored_as = _format(config, ("packing_format", "backend"), "auto")
    packing = _AUTO_ROUND_PACKINGS.get(stored_as.removeprefix("auto_round:"))
    if packing is None:
        raise unsupported(f"AutoRound in the {stored_as} packing ({config.get('data_type', 'int')})")
    return _integer_scheme("auto-round", *packing, config)


def read_fp8(config: Mapping[str, Any]) -> Scheme:
    _refuse_extras("FP8", config)
    fields = convert(config, _Fp8)
    if fields.weight_scale_semantics is not None:
        raise unsupported("GPTQModel's FP8, whose scales are divisors")
    if not fields.fmt.startswith("e4m3") or fields.expert_dtype != "fp8":
        raise unsupported(f"FP8 in {fields.fmt}" if fields.expert_dtype == "fp8" else f"{fields.expert_dtype} experts")
    height, width = fields.weight_block_size or (None, None)
    precision = Precision("fp8", width, block_height=height)
    return make_scheme("fp8", [precision], other_names=_writers(config), skipped=_skipped(convert(config, _Exceptions)))


def read_mxfp4(config: Mapping[str, Any]) -> Scheme:
    """gpt-oss's, which has only its experts quantized."""
    return make_scheme("mxfp4", [_FP4["mxfp4"]], targets=[(r".*\.experts\.", _FP4["mxfp4"])])


def _integer_scheme(name: str, packing: str, zero_storage: ZeroStorage, config: Mapping[str, Any]) -> Scheme:
    _refuse_extras(name, config)
    exceptions = convert(config, _Exceptions)
    dynamic = [fields for pattern, fields in (exceptions.dynamic or {}).items() if not pattern.startswith("-:")]
    overrides = [fields for fields in (*dynamic, *(exceptions.extra_config or {}).values()) if isinstance(fields, dict)]
    usual = _without_nulls(config)
    widths = [convert(usual | _without_nulls(override), _Integers) for override in ({}, *overrides)]
    precisions = [_precision(name, fields) for fields in widths if fields is widths[0] or fields.bits < 16]
    if packing == "awq" and any(precision.kind != "int4" for precision in precisions):
        raise unsupported("8 bits in AWQ's packing")
    names = [packing, *_writers(config)]
    return make_scheme(name, precisions, other_names=names, zero_storage=zero_storage, skipped=_skipped(exceptions))


def _precision(name: str, fields: _Integers) -> Precision:
    if fields.data_type not in ("int", "int_sym", "int_asym"):
        raise unsupported(f"{name} in the data type {fields.data_type} ({fields.bits:g} bits)")
    if (fields.act_bits or 16) < 16:
        raise unsupported(f"{name} W{fields.bits:g}A{fields.act_bits}")
    if fields.group_size == 0:
        raise unsupported(f"{name} with one scale for a whole tensor")
    group_size = None if fields.group_size == -1 else fields.group_size
    act_order = bool(fields.desc_act and not fields.static_groups)
    return Precision(integer_kind(name, fields.bits), group_size, not fields.sym, act_order)


def _skipped(exceptions: _Exceptions) -> Iterator[str]:
    yield from (pattern[2:] for pattern in exceptions.dynamic or {} if pattern.startswith("-:"))
    overrides = (exceptions.extra_config or {}).items()
    yield from (f"(?:{pattern})$" for pattern, fields in overrides if (fields.get("bits") or 0) >= 16)
    if modules := (exceptions.modules_to_not_convert or []) + (exceptions.ignored_layers or []):
        yield rf"(.*\.)?({'|'.join(re.escape(module.strip('.')) for module in modules)})(\.|$)"


def _format(config: Mapping[str, Any], keys: tuple[str, ...], default: str) -> str:
    return next((str(config[key]).lower() for key in keys if config.get(key)), default)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in fields.items() if value is not None}


def _writers(config: Mapping[str, Any]) -> list[str]:
    return ["auto-round"] if "autoround_version" in config else []


def _refuse_extras(name: str, config: Mapping[str, Any]) -> None:
    for key, what in _EXTRAS.items():
        if config.get(key):
            raise unsupported(f"{name} and {what} ({key})")


class _Numbers(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Positive, Positive] | str | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    targets: list[str] = []
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _CompressedConfig(Struct):
    config_groups: dict[str, _Group] | None = None
    format: str = "pack-quantized"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def read_compressed_tensors(config: Mapping[str, Any]) -> Scheme | None:
    """None if no weights are quantized, as in a checkpoint that only adds scales for its KV cache."""
    fields = convert(config, _CompressedConfig)
    # A "dense" sparsity_config only reports how many of the weights happen to be 0.
    if (sparsity := (fields.sparsity_config or {}).get("format", "dense")) != "dense":
        raise unsupported(f"{_COMPRESSED} sparsity ({sparsity})")
    if fields.moe_sparsity_config:
        raise unsupported(f"{_COMPRESSED} sparsity (moe_sparsity_config)")
    if any((fields.transform_config or {}).values()):
        raise unsupported(f"{_COMPRESSED} transforms (transform_config)")
    groups = sorted((fields.config_groups or {}).values(), key=lambda group: "Linear" not in group.targets)
    targeted = [
        (group.targets, _compressed_precision(group, group.weights, group.format or fields.format))
        for group in groups
        if group.weights
    ]
    if not targeted:
        return None
    precisions = _fp4_first(precision for _, precision in targeted)
    targets = []
    if precisions[0].kind in _FP4:  # a module's name counts before its class
        targets = [(pattern, each) for names, each in targeted for pattern in _compressed_patterns(names)]
        targets += [(ANY, each) for names, each in targeted if "Linear" in names]
    names = ["fp8"] if all(precision.kind == "fp8" for precision in precisions) else []
    skipped = _compressed_patterns(fields.ignore or [])
    return make_scheme(_COMPRESSED, precisions, other_names=names, skipped=skipped, targets=targets)


def _compressed_patterns(names: list[str]) -> Iterator[str]:
    yield from (name.removeprefix("re:") for name in names if name.startswith("re:"))
    if modules := [re.escape(name) for name in names if not name.startswith("re:")]:
        yield f"({'|'.join(modules)})$"


def _fp4_first(precisions: Iterable[Precision]) -> list[Precision]:
    """A mixed checkpoint has its MLPs or experts in 4 bits, and those are most of it."""
    return sorted(precisions, key=lambda precision: precision.kind not in _FP4)


def _compressed_precision(group: _Group, weights: _Numbers, stored_as: str) -> Precision:
    activations, is_float = group.input_activations, weights.type.lower() == "float"
    fp4 = next((each for each in _FP4.values() if each.group_size == weights.group_size), None)
    if is_float and weights.num_bits != 8 and not (weights.num_bits == 4 and fp4):
        raise unsupported(f"{_COMPRESSED} FP{weights.num_bits} in groups of {weights.group_size}")
    if activations and not (is_float and activations.type.lower() == "float"):  # they stay in 16 bits here
        raise unsupported(f"{_COMPRESSED} W{weights.num_bits}A{activations.num_bits} ({activations.type} activations)")
    if stored_as == "dense":
        raise unsupported(f"{_COMPRESSED} but saved without save_compressed=True (the dense format)")
    is_fp4 = is_float and weights.num_bits == 4
    if stored_as not in (_COMPRESSED_FP4_FORMATS if is_fp4 else _COMPRESSED_FORMATS):
        raise unsupported(f"{_COMPRESSED} in the {stored_as} format")
    if is_fp4 and fp4:
        return fp4
    if weights.strategy not in (None, "tensor", "channel", "group", "block"):
        raise unsupported(f"{_COMPRESSED} scales by {weights.strategy}")
    if is_float and not weights.symmetric:
        raise unsupported(f"{_COMPRESSED} FP8 that has zero points")
    block = weights.block_structure
    if isinstance(block, str):  # as in "128x128"
        block = convert(block.split("x"), tuple[Positive, Positive], strict=False)
    height, width = block or (None, None if weights.group_size == -1 else weights.group_size)
    kind = "fp8" if is_float else integer_kind(_COMPRESSED, weights.num_bits)
    return Precision(kind, width, not weights.symmetric, weights.actorder in (True, "group", "dynamic"), height)


class _Layer(Struct):
    quant_algo: str
    group_size: int | None = None


class _ModelOptConfig(Struct):
    quant_algo: str | None
    group_size: int | None = None
    quantized_layers: dict[str, _Layer] | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


def read_modelopt(config: Mapping[str, Any]) -> Scheme | None:
    """From hf_quant_config.json or config.json. None if no weights are quantized."""
    nested = config.get("quantization")
    fields = convert({**nested, **config} if isinstance(nested, Mapping) else config, _ModelOptConfig)
    if fields.quant_algo is None:
        return None
    layers = fields.quantized_layers or {}
    asked = list(layers.values()) or [_Layer(fields.quant_algo, fields.group_size)]
    if others := {layer.quant_algo.upper() for layer in asked} - _MODELOPT_ALGORITHMS.keys():
        raise unsupported(f"ModelOpt {' and '.join(sorted(others))}")
    precisions = _fp4_first(dict.fromkeys(map(_modelopt_precision, asked)))
    targets = [
        (rf"({'|'.join(re.escape(name) for name in layers if _modelopt_precision(layers[name]) == each)})(\.|$)", each)
        for each in (precisions if layers else ())
    ]
    skipped = [*map(fnmatch.translate, dict.fromkeys((fields.exclude_modules or []) + (fields.ignore or [])))]
    if skipped and not layers and precisions[0].kind in _FP4:
        targets = [(ANY, precisions[0])]
    names = ["fp8"] if precisions[0].kind == "fp8" else []
    return make_scheme("modelopt", precisions, other_names=names, skipped=skipped, targets=targets)


def _modelopt_precision(layer: _Layer) -> Precision:
    precision = _MODELOPT_ALGORITHMS[layer.quant_algo.upper()]
    if precision.kind in _FP4 and layer.group_size not in (None, precision.group_size):
        raise unsupported(f"ModelOpt {layer.quant_algo} in groups of {layer.group_size}")
    return precision
