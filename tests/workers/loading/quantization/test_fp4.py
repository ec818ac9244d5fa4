import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.workers.loading.quantization.hand_packed import meaning
from xpuray_worker.loading.weights import CheckpointWeights
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.tensors import Stack

CPU = torch.device("cpu")
EXPERTS = "model.layers.0.mlp.experts"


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
