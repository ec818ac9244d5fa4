from functools import partial

import pytest
import torch

from tests.workers.loading.quantization.hand_packed import (
    awq,
    compressed,
    compressed_config,
    cut,
    fp4,
    fp8,
    gptq,
    gptq_config,
    meaning,
    open_modules,
    plain,
)
from xpuray_worker.config import ConfigError
from xpuray_worker.loading.weights import interface
from xpuray_worker.models.tensors import Slice, Stack

SHAPE = (136, 320)  # the last group of 128, and the last block of 128 rows, are partial
ROWS = (range(136), range(3, 131), range(129, 130))
COLUMNS = (range(320), range(128, 256), range(64, 256), range(37, 301), range(255, 256))
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False}
BY_GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:4.2.5"]}, "sym": False}
asymmetric = partial(gptq, symmetric=False)
unpacked = partial(compressed, packed=False)
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
nvfp4 = partial(fp4, group=16, names=("weight", "weight_scale_2"))
mxfp4 = partial(fp4, group=32, names=("weight_packed",))

FORMATS = {
    "gptq": (gptq_config(), gptq),
    "gptq v1 zeros": (gptq_config(sym=False), asymmetric),
    "gptq v1 zeros that borrow": (gptq_config(**BY_GPTQMODEL), partial(asymmetric, zeros_as="word less ones")),
    "gptq 8-bit zeros that borrow": (
        gptq_config(8, **BY_GPTQMODEL),
        partial(asymmetric, bits=8, zeros_as="word less ones"),
    ),
    "gptq v2 zeros": (gptq_config(sym=False, checkpoint_format="gptq_v2"), partial(asymmetric, zeros_as="plain")),
    "gptq v2 labelled v1": (gptq_config(), partial(gptq, zeros_as="plain")),
    "gptq 8-bit": (gptq_config(8, 32, sym=False), partial(asymmetric, bits=8, group=32)),
    "gptq act-order": (gptq_config(desc_act=True, sym=False), partial(asymmetric, act_order=1)),
    "gptq whole rows": (gptq_config(group_size=-1), partial(gptq, group=None)),
    "gptq groups of 16": (gptq_config(group_size=16), partial(gptq, group=16)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, partial(awq, group=64)),
    "auto-round gptq": (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, asymmetric),
    "auto-round own": (AUTO_ROUND | {"packing_format": "auto_round"}, partial(asymmetric, zeros_as="plain")),
    "auto-round awq": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, awq),
    "w4a16": (compressed_config(group_size=128), compressed),
    "w4a16 zeros act-order": (compressed_config(group_size=128), partial(compressed, symmetric=False, act_order=1)),
    "w8a16 channel": (compressed_config(num_bits=8), partial(compressed, bits=8, group=None, symmetric=False)),
    "w4a16 unpacked": (compressed_config("naive-quantized", group_size=128), partial(unpacked, symmetric=False)),
    "w8a16 unpacked": (compressed_config("int-quantized", num_bits=8), partial(unpacked, bits=8, group=None)),
    "fp8 tensor": (FP8, partial(fp8, block=SHAPE, scale_shape=())),
    "fp8 channel": (compressed_config("float-quantized", num_bits=8, type="float"), partial(fp8, block=(1, 320))),
    "fp8 flat channel": (FP8, partial(fp8, block=(1, 320), scale_shape=(136,))),
    "fp8 block": (BLOCKS, partial(fp8, block=(128, 128), name="weight_scale_inv")),
    "fp8 block beside gptq": (gptq_config(group_size=32), partial(fp8, block=(128, 128), name="weight_scale_inv")),
    "nvfp4 modelopt": (NVFP4, nvfp4),
    "nvfp4 compressed": (
        compressed_config("nvfp4-pack-quantized", type="float", group_size=16),
        partial(nvfp4, names=("weight_packed", "weight_global_scale")),
    ),
    "mxfp4 compressed": (compressed_config("mxfp4-pack-quantized", type="float", group_size=32), mxfp4),
}


def load_one(weights, shape=SHAPE, rows=None, columns=None):
    (weight,) = weights.load_matrix(Slice("m.weight", shape, rows, columns))
    return weight


@pytest.mark.parametrize("name", FORMATS)
def test_any_span_means_that_part_of_the_packed_matrix(tmp_path, monkeypatch, name):
    monkeypatch.setattr(interface, "ELEMENTS_AT_ONCE", 50 * SHAPE[1])
    config, make = FORMATS[name]
    module = make(SHAPE)
    weights = open_modules(tmp_path, config, {"m": module})
    assert weights.stores("m.weight")
    for rows in ROWS:
        for columns in COLUMNS:
            expected = cut(module.matrix, rows, columns)
            weight = load_one(weights, SHAPE, rows, columns)
            assert weight.kind == (name.split()[0] if "fp" in name else "int8" if "8" in name else "int4")
            assert torch.equal(meaning(weight, len(columns)), expected)
            assert torch.equal(weights.load(Slice("m.weight", SHAPE, rows, columns)).double(), expected)


@pytest.mark.parametrize("name", ["gptq v1 zeros", "fp8 block", "nvfp4 modelopt", "mxfp4 compressed"])
def test_a_slice_is_multiplied_by_its_factors(tmp_path, name):
    config, make = FORMATS[name]
    weights = open_modules(tmp_path, config, {"m": (module := make(SHAPE))})
    part = Slice("m.weight", SHAPE, output_factor=32.0, input_factor=0.25)
    assert torch.equal(meaning(*weights.load_matrix(part), SHAPE[1]), 8 * module.matrix)


def test_fused_nvfp4_modules_keep_their_own_global_scales(tmp_path):
    modules = {"q": nvfp4((16, 64)), "k": nvfp4((8, 64), seed=2), "v": fp8((8, 64), (8, 64))}
    weights = open_modules(tmp_path, NVFP4, modules)
    loaded = weights.load_matrix(*(Slice(f"{name}.weight", each.matrix.shape) for name, each in modules.items()))
    assert [weight.kind for weight in loaded] == ["nvfp4", "fp8"]
    assert torch.equal(
        torch.cat([meaning(each, 64) for each in loaded]), torch.cat([each.matrix for each in modules.values()])
    )


@pytest.mark.parametrize(
    ("group", "columns", "group_size", "stored"),
    [
        (128, range(512), 128, None),
        (128, range(192, 512), 64, None),
        (128, range(32, 256), 32, None),
        (None, range(96, 256), 160, None),
        (None, range(100, 250), 160, 160),
        (128, range(8, 512), 128, 512),
        (128, range(120, 256), 32, 160),
    ],
)
def test_columns_are_padded_only_where_no_smaller_group_fits(tmp_path, group, columns, group_size, stored):
    weights = open_modules(
        tmp_path, gptq_config(group_size=group or -1), {"m": gptq((8, 512), group=group)}, dtype=torch.float16
    )
    weight = load_one(weights, (8, 512), columns=columns)
    assert (weight.group_size, None if weight.columns is None else len(weight.columns)) == (group_size, stored)
    assert weight.zeros is None
    assert weight.scales.dtype == torch.float16


def test_whole_rows_in_act_order_keep_their_groups_and_their_size(tmp_path):
    weight = load_one(open_modules(tmp_path, gptq_config(), {"m": gptq((8, 512), act_order=1)}), (8, 512))
    assert weight.group_size == 128
    assert sorted(weight.columns.tolist()) == list(range(512))


def test_neighbours_are_fused_unless_their_widths_or_act_orders_differ(tmp_path):
    shape = (16, 256)
    modules = [
        *(gptq(shape), asymmetric(shape, group=64, seed=1)),
        gptq(shape, bits=8),
        *(plain(shape), plain(shape, seed=1)),
        *(gptq(shape, act_order=1), gptq(shape, act_order=1, seed=1)),
        gptq(shape, act_order=2),
    ]
    weights = open_modules(tmp_path, gptq_config(), {f"m{index}": module for index, module in enumerate(modules)})
    loaded = weights.load_matrix(*(Slice(f"m{index}.weight", shape) for index in range(len(modules))))
    matrices = [meaning(weight, 256) for weight in loaded]
    assert [len(matrix) for matrix in matrices] == [32, 16, 32, 32, 16]
    assert torch.equal(torch.cat(matrices), torch.cat([module.matrix for module in modules]))


EXPERTS = {
    "alike": ("int4", lambda shape, seed: gptq(shape, seed=seed)),
    "an act-order for each expert": ("int4", lambda shape, seed: asymmetric(shape, act_order=1 + seed // 3, seed=seed)),
    "gate and up in two act-orders": ("int4", lambda shape, seed: asymmetric(shape, act_order=1 + seed, seed=seed)),
    "mixed groups": ("int4", lambda shape, seed: gptq(shape, group=(128, 32)[seed % 2], seed=seed)),
    "mixed widths": ("int8", lambda shape, seed: gptq(shape, (4, 8)[seed % 2], symmetric=seed < 4, seed=seed)),
    "awq": ("int4", lambda shape, seed: awq(shape, seed=seed)),
    "fp8": ("fp8", lambda shape, seed: fp8(shape, (128, 128), "weight_scale_inv", seed=seed)),
    "nvfp4": ("nvfp4", lambda shape, seed: nvfp4(shape, seed=seed)),
    "one left in 16 bits": (None, lambda shape, seed: (plain if seed < 3 else gptq)(shape, seed=seed)),
}


def assert_experts(weights, gate, up, down, kind):
    count, width, hidden = gate.shape
    for span in (range(width), range(64, 192), range(70, 141)):
        loaded = weights.load_experts(Stack("model.layers.0.mlp.experts", count, hidden, width, span))
        assert [getattr(stack, "kind", None) for stack in loaded] == [kind, kind]
        expected = torch.cat([cut(gate, span, range(hidden)), cut(up, span, range(hidden))], dim=1)
        assert torch.equal(meaning(loaded[0], hidden), expected)
        assert torch.equal(meaning(loaded[1], len(span)), cut(down, range(hidden), span))


@pytest.mark.parametrize("name", EXPERTS)
def test_experts_are_stacked_in_one_form(tmp_path, name):
    kind, make = EXPERTS[name]
    shapes = {"w1": (192, 256), "w3": (192, 256), "w2": (256, 192)}
    modules = {
        f"model.layers.0.block_sparse_moe.experts.{expert}.{module}": make(shape, 3 * expert + index)
        for expert in range(3)
        for index, (module, shape) in enumerate(shapes.items())
    }
    matrices = [module.matrix for module in modules.values()]
    stacks = (torch.stack(matrices[index::3]) for index in range(3))
    assert_experts(open_modules(tmp_path, gptq_config(), modules), *stacks, kind)


def test_fused_fp8_experts_may_have_a_block_that_straddles_gate_and_up(tmp_path):
    fused, stacks = plain((1, 1)), {}
    for name, shape in {"gate_up_proj": (400, 256), "down_proj": (256, 200)}.items():
        experts = [fp8(shape, (128, 128), seed=seed) for seed in range(2)]
        fused.tensors[name] = torch.stack([expert.tensors["weight"] for expert in experts])
        fused.tensors[f"{name}_scale_inv"] = torch.stack([expert.tensors["weight_scale"] for expert in experts])
        stacks[name] = torch.stack([expert.matrix for expert in experts])
    weights = open_modules(tmp_path, BLOCKS, {"model.language_model.layers.0.mlp.experts": fused})
    assert_experts(weights, *stacks["gate_up_proj"].chunk(2, dim=1), stacks["down_proj"], "fp8")


@pytest.mark.parametrize(
    ("config", "make", "changes", "cause"),
    [
        (None, gptq, {}, "m.qweight.*no quantization_config"),
        (gptq_config(), partial(gptq, bits=2), {}, r"m.qweight.*\[20, 136\].*4 or 8 bits"),
        (gptq_config(), gptq, {"scales": None}, "no tensor m.scales"),
        (gptq_config(sym=False), asymmetric, {"qzeros": None}, "no tensor m.qzeros"),
        (gptq_config(), gptq, {"g_idx": torch.arange(320).int()}, "m.g_idx.*no scale"),
        (gptq_config(), partial(gptq, group=64), {"g_idx": None}, "m.scales.*group or block sizes"),
        (BLOCKS, partial(fp8, block=(32, 128)), {}, "m.weight_scale.*group or block sizes"),
        (FP8, partial(fp8, block=SHAPE), {"weight_scale": None}, "no tensor m.weight_scale"),
        (FP8, plain, {"weight": torch.zeros(SHAPE).to(torch.float8_e5m2)}, "m.weight.*F8_E5M2"),
        (None, nvfp4, {}, "m.weight.*U8.*no quantization_config"),
        (NVFP4, nvfp4, {"weight_scale_2": None}, "no tensor m.weight_scale_2"),
        (NVFP4, nvfp4, {"weight_scale_2": torch.tensor(torch.inf)}, "m.weight_scale_2.*not one positive number"),
        (NVFP4, nvfp4, {"weight_scale": torch.zeros(136, 20, dtype=torch.uint8)}, r"m.weight_scale.*\[136, 10\]"),
    ],
)
def test_a_tensor_that_does_not_fit_its_module_is_named(tmp_path, config, make, changes, cause):
    module = make(SHAPE)
    module.tensors = {name: tensor for name, tensor in (module.tensors | changes).items() if tensor is not None}
    with pytest.raises(ConfigError, match=cause):
        load_one(open_modules(tmp_path, config, {"m": module}))
