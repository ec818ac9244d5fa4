from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.built_models import build_rank, held_bytes
from tests.workers.loading.quantization.hand_packed import compressed_config, meaning
from xpuray_kernels.autotune.trial.cases import CASES, Cases
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_worker.config import EngineConfig
from xpuray_worker.engine.kernel_shapes import kernel_shapes, with_options
from xpuray_worker.loading.checkpoint import canonical_name, read_config
from xpuray_worker.loading.weights import CheckpointWeights, DummyWeights
from xpuray_worker.models import read_architecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.sharding import WHOLE, Shard
from xpuray_worker.models.split import single_stage
from xpuray_worker.models.tensors import HEAD, Slice, Stack
from xpuray_worker.scheduling.footprint import footprints

CPU = torch.device("cpu")
EXPERTS = "model.layers.0.mlp.experts"
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("kind", [None, "mxfp4"])
def test_gpt_oss_experts_mean_what_they_do_in_transformers(tmp_path, kind):
    count, size, generator = 3, 96, torch.Generator().manual_seed(0)  # square, as in the published models
    tensors, matrices = {}, {}
    for name, outputs in {"gate_up_proj": 2 * size, "down_proj": size}.items():
        blocks = torch.randint(256, (count, outputs, size // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(115, 130, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        matrices[name] = convert_moe_packed_tensors(blocks, scales)  # [experts, inputs, outputs]
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales} if kind else {name: matrices[name]}
        tensors[f"{name}_bias"] = torch.randn(count, outputs, generator=generator)
    save_file({f"{EXPERTS}.{name}": each for name, each in tensors.items()}, tmp_path / "model.safetensors")
    weights = CheckpointWeights(tmp_path, CPU, torch.float32, read_scheme(kind and {"quant_method": kind}, None))

    def gate_then_up(alternating, span):
        return torch.cat([alternating[..., 0::2][..., span], alternating[..., 1::2][..., span]], dim=-1)

    for shard in (Shard(rank, ranks) for ranks in (1, 3, 4) for rank in range(ranks)):
        span = shard.expert_columns(size)
        stack = Stack(EXPERTS, count, size, size, span, 2, has_gate_up_bias=True, has_down_bias=shard.adds_bias)
        (gate_up, down), (gate_up_bias, down_bias) = weights.load_experts(stack), weights.load_expert_biases(stack)
        assert [getattr(each, "kind", None) for each in (gate_up, down)] == [kind, kind]
        assert torch.equal(meaning(gate_up, size), gate_then_up(matrices["gate_up_proj"], span).mT.double())
        assert torch.equal(meaning(down, len(span)), matrices["down_proj"][:, span].mT.double())
        assert torch.equal(gate_up_bias, gate_then_up(tensors["gate_up_proj_bias"], span))
        assert torch.equal(down_bias, tensors["down_proj_bias"]) if shard.rank == 0 else down_bias is None


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*-??fp4*")), ids=lambda folder: folder.name)
def test_every_matrix_stays_packed_as_its_config_says_and_means_what_its_library_says(folder):
    architecture = read_architecture(read_config(folder))
    scheme = read_scheme(architecture.quantization_config, None)
    weights = CheckpointWeights(folder, CPU, torch.float32, scheme)
    slices = {HEAD: Slice(f"{HEAD}.weight", (architecture.vocab_size, architecture.hidden_size))}
    for block in (block for name, layer in architecture.layers.items() for block in layer.tensors(name, WHOLE)):
        slices |= {part.module: Slice(part.name, part.shape) for matmul in block.matmuls for part in matmul.slices}
        for stack in block.stacks:
            parts = [part for matrix in stack.matrices for part in matrix]
            own = (part.of_expert(stack.name, index) for part in parts for index in range(stack.num_experts))
            slices |= {part.module: part for part in own}
    with np.load(folder / "oracle.npz") as oracle:
        products = {canonical_name(name): torch.from_numpy(oracle[name]) for name in oracle if "." in name}
    assert set(products) == {
        part.name for part in slices.values() if weights.stores(part.name) and scheme.rounds(part.module)
    }
    for name, expected in products.items():
        part = slices[name.removesuffix(".weight")]
        (weight,) = weights.load_matrix(part)
        assert weight.kind == scheme.of(part.module).kind
        product = meaning(weight, part.shape[1]) @ torch.arange(part.shape[1]).double().cos()
        torch.testing.assert_close(product.float(), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["modelopt-nvfp4-qwen3.5", "modelopt-nvfp4-moe", "mxfp4-gpt-oss"])
def test_stored_and_dummy_weights_take_the_predicted_bytes_on_three_ranks(name):
    config, architecture = EngineConfig(model="m", max_model_len=16), read_architecture(read_config(FIXTURES / name))
    scheme = read_scheme(architecture.quantization_config, None)
    for rank, own in enumerate(footprints(config, architecture, scheme, single_stage(architecture.num_layers, 3), 2)):
        for folder in (FIXTURES / name, None):
            model, _ = build_rank(config, architecture, rank, 3, torch.bfloat16, folder=folder)
            assert held_bytes(model) == own.weight_bytes + 16 * own.position_bytes


def test_the_trial_multiplies_by_both_formats_of_a_mixed_checkpoint():
    architecture = read_architecture(read_config(FIXTURES / "modelopt-nvfp4-qwen3.5"))
    scheme, kinds = read_scheme(architecture.quantization_config, None), set()
    shapes = kernel_shapes(architecture, WHOLE, torch.float32, 16, False)
    shapes = with_options(shapes, scheme, 0, has_fp8_cache=False, architecture=architecture)

    class Noting(ReferenceBackend):
        def pack_quantized(self, weight, bias):
            kinds.add(weight.kind)
            return super().pack_quantized(weight, bias)

    next(CASES["quantized"](Cases(Noting(CPU), shapes, CPU, torch.float32))).call()
    assert kinds == {"fp8", "nvfp4"}


def test_a_mixed_compressed_tensors_config_gives_each_module_its_own_format():
    config = compressed_config("mixed-precision", num_bits=8, type="float") | {"ignore": ["lm_head"]}
    config["config_groups"]["group_1"] = {
        "targets": ["re:.*mlp.*_proj$"],
        "format": "nvfp4-pack-quantized",
        "weights": {"num_bits": 4, "type": "float", "group_size": 16, "strategy": "tensor_group"},
    }
    scheme = read_scheme(config, "compressed-tensors")
    modules = ("model.layers.0.self_attn.q_proj", f"{EXPERTS}.0.up_proj", "model.layers.0.mlp.gate", HEAD)
    assert [getattr(scheme.of(module), "kind", None) for module in modules] == ["fp8", "nvfp4", None, None]


@pytest.mark.parametrize(
    ("config", "spellings"),
    [
        ({"quant_method": "mxfp4"}, ["mxfp4", "gpt_oss_mxfp4"]),
        ({"quant_algo": "NVFP4"}, ["modelopt", "modelopt_fp4", "modelopt_mixed"]),
    ],
    ids=["mxfp4", "nvfp4"],
)
def test_dummy_weights_are_packed_near_the_plain_ones_whatever_the_shard(config, spellings):
    (scheme,) = {read_scheme(config, spelling) for spelling in spellings}
    packed, plain = DummyWeights(CPU, torch.float32, scheme), DummyWeights(CPU, torch.float32)
    _, whole = packed.load_experts(Stack(EXPERTS, 2, 64, 96, range(96)))
    _, exact = plain.load_experts(Stack(EXPERTS, 2, 64, 96, range(96)))
    _, part = packed.load_experts(Stack(EXPERTS, 2, 64, 96, range(40, 96)))
    assert whole.kind == scheme.kind and (meaning(whole, 96) - exact).norm() < 0.15 * exact.norm()
    assert torch.equal(meaning(part, 56), meaning(whole, 96)[..., 40:])
