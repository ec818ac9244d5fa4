"""Quantized modules packed number by number, each with the float64 matrix that it means."""

from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file

from xpuray_kernels.ops.quantized import FP4_GROUP_SIZES, QuantizedWeight
from xpuray_worker.loading.weights import CheckpointWeights
from xpuray_worker.models.quantization import read_scheme

CPU = torch.device("cpu")
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass
class Module:
    tensors: dict
    matrix: torch.Tensor


def words(numbers, bits, order=None):
    """Packs each row, the first number in the lowest bits."""
    per_word = 32 // bits
    numbers = np.pad(numbers, ((0, 0), (0, -numbers.shape[1] % per_word)))
    fields = (numbers[:, place::per_word] << (bits * slot) for slot, place in enumerate(order or range(per_word)))
    return torch.from_numpy(sum(fields).astype(np.uint32).view(np.int32)).contiguous()


def random_levels(shape, bits, group, symmetric, act_order, seed):
    random = np.random.default_rng(seed)
    groups = np.arange(shape[1]) // (group or shape[1])
    grid = (shape[0], groups[-1] + 1)
    if act_order:
        groups = np.random.default_rng(act_order).permutation(groups)
    values = random.integers(0, 2**bits, shape)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else random.integers(0, 2**bits, grid)
    scales = random.uniform(-1, 1, grid).astype(np.float16)
    matrix = torch.from_numpy((values - zeros[:, groups]) * scales[:, groups].astype(np.float64))
    return values, zeros, torch.from_numpy(scales), torch.from_numpy(groups).int(), matrix


def gptq(shape, bits=4, group=128, *, symmetric=True, act_order=0, zeros_as="less one", seed=0):
    """`act_order` seeds the order of the columns."""
    values, zeros, scales, groups, matrix = random_levels(shape, bits, group, symmetric, act_order, seed)
    qzeros = words((zeros.T - (zeros_as == "less one")) % 2**bits, bits)
    if zeros_as == "word less ones":
        qzeros -= 0x11111111 if bits == 4 else 0x01010101
    return Module({"qweight": words(values, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, matrix)


def awq(shape, group=128, *, seed=0):
    values, zeros, scales, _, matrix = random_levels(shape, 4, group, False, 0, seed)
    packed = {"qweight": words(values.T, 4, AWQ_ORDER), "qzeros": words(zeros.T, 4, AWQ_ORDER)}
    return Module(packed | {"scales": scales.T}, matrix)


def compressed(shape, bits=4, group=128, *, symmetric=True, act_order=0, packed=True, seed=0):
    values, zeros, scales, groups, matrix = random_levels(shape, bits, group, symmetric, act_order, seed)
    tensors = {"weight_scale": scales} | ({"weight_g_idx": groups} if act_order else {})
    if packed:
        tensors |= {"weight_packed": words(values, bits), "weight_shape": torch.tensor(shape)}
        stored_zeros = words(zeros.T, bits).T
    else:
        tensors["weight"], stored_zeros = (torch.from_numpy(each - 2 ** (bits - 1)).char() for each in (values, zeros))
    return Module(tensors | ({} if symmetric else {"weight_zero_point": stored_zeros}), matrix)


def fp8(shape, block, name="weight_scale", scale_shape=None, *, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = (100 * torch.randn(shape, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    scales = torch.rand(grid, generator=generator).half().float()
    spread = torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]
    stored_scales = scales if scale_shape is None else scales.view(scale_shape)
    return Module({"weight": values, name: stored_scales}, values.double() * spread)


def fp4(shape, group, names, *, seed=0):
    """`names` are those of the values and of nvfp4's global scale, which differs from seed to seed."""
    random = np.random.default_rng(seed)
    codes, grid = random.integers(0, 16, shape), (shape[0], shape[1] // group)
    numbers = torch.from_numpy(np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2))
    tensors = {names[0]: words(codes, 4).view(torch.uint8)}
    if group == 32:
        tensors["weight_scale"] = torch.from_numpy(random.integers(120, 130, grid)).byte()
        scales = 2 ** (tensors["weight_scale"].double() - 127)
    else:
        tensors["weight_scale"] = torch.from_numpy(random.uniform(0, 2, grid)).to(torch.float8_e4m3fn)
        scales, divisor = tensors["weight_scale"].double() / 2 ** (seed % 5 + 3), 2.0 ** (seed % 5 + 3)
        tensors[names[1]] = torch.tensor([divisor] if names[1] == "weight_global_scale" else 1 / divisor)
    return Module(tensors, numbers * scales.repeat_interleave(group, 1))


def plain(shape, *, seed=0):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return Module({"weight": matrix}, matrix.double())


def gptq_config(bits=4, group_size=128, **fields):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, **fields}


def compressed_config(stored_as="pack-quantized", activations=None, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": {"group_0": group}}


def open_modules(folder, config, modules, *, requested=None, dtype=torch.float32):
    tensors = {f"{name}.{key}": each for name, module in modules.items() for key, each in module.tensors.items()}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return CheckpointWeights(folder, CPU, dtype, read_scheme(config, requested))


def meaning(weight, num_inputs):
    """The matrix or stack that kernels would multiply by, after a check of the form that they are promised."""
    if not isinstance(weight, QuantizedWeight):
        return weight.double()
    assert weight.num_columns % 32 == 0
    assert weight.group_size == FP4_GROUP_SIZES.get(weight.kind, weight.group_size // 32 * 32)
    assert weight.group_size * weight.scales.shape[-1] == weight.num_columns
    parts = (weight.values, weight.scales, weight.zeros, weight.columns, weight.row_scales)
    assert all(part.is_contiguous() for part in parts if part is not None)
    stored = weight.dequantize(torch.float64)
    if weight.columns is None:
        return stored
    assert weight.columns.dtype == torch.int32
    assert weight.columns.shape == (*stored.shape[:-2], weight.num_columns)
    return stored @ torch.nn.functional.one_hot(weight.columns.long(), num_inputs).double()


def cut(matrix, rows, columns):
    return matrix[..., rows.start : rows.stop, columns.start : columns.stop]
