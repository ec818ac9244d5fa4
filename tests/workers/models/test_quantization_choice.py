import argparse
import json
import subprocess
import sys

import pytest

from tests.workers.loading.quantization.hand_packed import compressed_config, gptq_config
from xpuray.config.flags import add_settings_flags, settings_from
from xpuray.config.settings import parse_settings
from xpuray.serve.preflight import check_model
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models.quantization import read_scheme

LLAMA = {"model_type": "llama"} | dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 128)
LLAMA |= {"num_hidden_layers": 1, "num_attention_heads": 2}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
AUTO_ROUND = gptq_config(quant_method="auto-round", data_type="int", packing_format="auto_round:auto_gptq")
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_DYNAMIC = compressed_config("float-quantized", {"num_bits": 8, "type": "float"}, num_bits=8, type="float")
W4A16 = compressed_config(group_size=128, strategy="group")
MIXED_LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (gptq_config(desc_act=True, sym=False), ("gptq", "int4", 128, True, True)),
        (gptq_config(8, -1, desc_act=True), ("gptq", "int8", None, False, False)),
        (gptq_config(desc_act=True, static_groups=True), ("gptq", "int4", 128, False, False)),
        (gptq_config(dynamic={"lm_head": {}, "-:.*attn.*": {"bits": 2}}), ("gptq", "int4", 128, False, False)),
        (AWQ, ("awq", "int4", 128, True, False)),
        (
            AUTO_ROUND | {"extra_config": {"a": {"bits": 8}, "b": {"bits": 16}}},
            ("auto-round", "int4", 128, False, False),
        ),
        (FP8, ("fp8", "fp8", 128, False, False)),
        (FP8_DYNAMIC | {"kv_cache_scheme": {"num_bits": 8}}, ("compressed-tensors", "fp8", None, False, False)),
        (W4A16 | {"sparsity_config": {"format": "dense"}}, ("compressed-tensors", "int4", 128, False, False)),
        (
            compressed_config(group_size=32, symmetric=False, actorder="group"),
            ("compressed-tensors", "int4", 32, True, True),
        ),
    ],
)
def test_a_config_gives_the_format_of_most_modules(config, expected):
    scheme = read_scheme(config, None)
    assert (scheme.name, scheme.kind, scheme.group_size, scheme.has_zeros, scheme.has_columns) == expected


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        ({"quant_algo": "W4A8_AWQ", "producer": {"name": "modelopt"}}, "ModelOpt W4A8_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED_LAYERS | {"c": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        (gptq_config(3), "3-bit gptq"),
        (gptq_config(dynamic={"+:.*mlp.*": {"bits": 2}}), "2-bit gptq"),
        (gptq_config(group_size=8), "groups of 8"),
        (gptq_config(checkpoint_format="marlin"), "marlin"),
        (gptq_config(is_marlin_format=True), "marlin"),
        (gptq_config(pack_dtype="int16"), "int16"),
        (gptq_config(rotation="hadamard"), "rotations"),
        (AWQ | {"version": "gemv"}, "GEMV"),
        (AWQ | {"bits": 8}, "8 bits in AWQ"),
        (AUTO_ROUND | {"extra_config": {"a": {"bits": 2}}}, "2-bit auto-round"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp"),
        (AUTO_ROUND | {"act_bits": 8}, "W4A8"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "GPTQModel's FP8"),
        (compressed_config("int-quantized", {"num_bits": 8}, num_bits=8), "W8A8"),
        (compressed_config("nvfp4-pack-quantized", type="float", group_size=64), "FP4 in groups of 64"),
        (compressed_config("float-quantized", type="float", group_size=32), "float-quantized"),
        (compressed_config("marlin-24"), "marlin-24"),
        (compressed_config("dense"), "save_compressed"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (W4A16 | {"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}, "transforms"),
    ],
)
def test_another_scheme_is_refused_by_name_before_anything_starts(tmp_path, config, name):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": config}))
    with pytest.raises(ConfigError, match=f"{name}.*not supported. Serve .* --quantization sym_int4"):
        check_model(parse_settings({"model": str(tmp_path)}), fetch_weights=True)


@pytest.mark.parametrize("config", [gptq_config("four"), {"quant_method": "awq"}, FP8 | {"weight_block_size": [0, 1]}])
def test_a_malformed_config_names_its_field(config):
    with pytest.raises(ConfigError, match=r"not valid.*(bits|weight_block_size)"):
        read_scheme(config, None)


@pytest.mark.parametrize(
    ("config", "matching"),
    [
        (gptq_config(), "gptq gptq_marlin moe_wna16"),
        (AWQ, "awq awq_marlin moe_wna16"),
        (AUTO_ROUND, "gptq gptq_marlin auto-round inc moe_wna16"),
        (W4A16, "compressed-tensors"),
        (FP8_DYNAMIC, "compressed-tensors fp8"),
        (FP8, "fp8"),
        (None, "fp8 sym_int4"),
    ],
)
def test_a_named_method_must_be_the_checkpoints_own(config, matching):
    methods = "gptq gptq_marlin awq awq_marlin auto-round inc compressed-tensors fp8 moe_wna16 sym_int4"
    for method in methods.split():
        if method not in matching.split():
            with pytest.raises(ConfigError, match=f"--quantization {method}.*Leave it out"):
                read_scheme(config, method)
        elif config:
            assert read_scheme(config, method) == read_scheme(config, None)
        else:
            assert read_scheme(config, method).at_load


@pytest.mark.parametrize(
    ("inside", "file", "beside", "expected"),
    [
        (None, "quantize_config.json", {"bits": 8, "group_size": 32, "desc_act": False}, ("gptq", 32, "less one")),
        (None, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, ("awq", 64, "plain")),
        (
            gptq_config(),
            "quantize_config.json",
            {"group_size": 32, "checkpoint_format": "gptq_v2"},
            ("gptq", 128, "plain"),
        ),
        (AWQ, "quantize_config.json", gptq_config(checkpoint_format="marlin"), ("awq", 128, "plain")),
    ],
)
def test_a_side_file_adds_what_config_json_leaves_out(tmp_path, inside, file, beside, expected):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": inside}))
    (tmp_path / file).write_text(json.dumps(beside))
    scheme = read_scheme(read_config(tmp_path)["quantization_config"], None)
    assert (scheme.name, scheme.group_size, scheme.zero_storage) == expected


def from_flags(*flags):
    parser = argparse.ArgumentParser()
    add_settings_flags(parser)
    return settings_from(parser.parse_args(["model", *flags])).quantization


def test_load_in_low_bit_is_another_name_for_quantization(tmp_path):
    (tmp_path / "a.yaml").write_text("load-in-low-bit: sym_int4")
    file = ("--config", str(tmp_path / "a.yaml"))
    assert from_flags(*file) == parse_settings({"model": "m", "load_in_low_bit": "sym_int4"}).quantization == "sym_int4"
    assert from_flags(*file, "-q", "fp8") == from_flags(*file, "--load-in-low-bit", "fp8_e4m3") == "fp8"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--load-in-low-bit", "fp16"], "--load-in-low-bit.*--dtype float16"),
        (["--load-in-low-bit", "bf16"], "--dtype bfloat16"),
        (["-q", "fp8_e5m2"], "'fp8_e5m2'.*not supported. Give fp8 or sym_int4"),
        (["-q", "fp8", "--load-in-low-bit", "sym_int4"], "Give one of them"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_refused(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        from_flags(*flags)


def test_choosing_a_scheme_needs_no_torch():
    program = (
        "import sys, xpuray_worker.models.quantization, xpuray_worker.loading.checkpoint; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).strip() == "False"
