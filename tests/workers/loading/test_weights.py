import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle import Oracle
from tests.support.ranks import one_thread
from tests.support.tiny_models import VOCAB_SIZE, edit_config, make_checkpoint, random_prompt
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import Batch, Kernels
from xpuray_worker.config import ConfigError
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.layers.model import load_model
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.loading.weights import CheckpointWeights, DummyWeights, interface
from xpuray_worker.loading.weights.dummy import DUMMY_BLOCK_ROWS
from xpuray_worker.models import read_architecture
from xpuray_worker.models.tensors import Slice, Stack

CPU = torch.device("cpu")
PROMPT = random_prompt(48)


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    with one_thread():
        yield


def reference_kernels():
    return Kernels.all_from(ReferenceBackend())


def load(folder, config=None, *, dtype=torch.float32, kernels=None, collective=None, on_progress=lambda *_: None):
    return load_model(
        read_architecture(config or read_config(folder)),
        folder,
        kernels=kernels or reference_kernels(),
        collective=collective or Alone(),
        device=CPU,
        dtype=dtype,
        max_model_len=len(PROMPT),
        on_progress=on_progress,
    )


def logits_of(model):
    length = len(PROMPT)
    caches = [reference_kernels().attention.allocate_cache(shape, 3, 16, CPU) for shape in model.cache_shapes]
    integers = [torch.tensor(values, dtype=torch.int32) for values in ([[0, 1, 2]], [0, length], [length])]
    batch = Batch(torch.arange(length), torch.arange(length), *integers, 0, [length], [length])
    return model.logits(model.forward(torch.tensor(PROMPT), batch, caches, None))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(tensors, path, metadata={"format": "pt"})


def assert_matches_transformers(model, folder):
    torch.testing.assert_close(logits_of(model).log_softmax(-1), Oracle(folder).logprobs(PROMPT), atol=1e-3, rtol=0)


def test_slices_are_stacked_padded_and_converted_and_outlive_their_file(tmp_path):
    a, b = torch.arange(24.0).view(6, 4), -torch.arange(24.0).view(3, 8)
    save_file({"a": a.bfloat16(), "b": b}, tmp_path / "model.safetensors")
    weights = CheckpointWeights(tmp_path, CPU, torch.float32)
    stacked = weights.load(Slice("a", (6, 4), rows=range(1, 3)), Slice("b", (3, 8), columns=range(2, 6)), zero_rows=2)
    whole = weights.load(Slice("b", (3, 8)))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert torch.equal(stacked, torch.cat([a[1:3], b[:, 2:6], torch.zeros(2, 4)]))
    assert torch.equal(whole, b)


@pytest.mark.parametrize("layout", ["fused", "one by one", "mixtral"])
def test_experts_load_alike_however_they_are_stored(tmp_path, layout):
    gate_up, down = torch.randn(12, 8, 6), torch.randn(12, 6, 4)
    tensors = {"model.language_model.layers.0.mlp.experts.gate_up_proj": gate_up}
    tensors["model.language_model.layers.0.mlp.experts.down_proj"] = down
    if layout != "fused":
        block, *names = (
            "block_sparse_moe w1 w3 w2" if layout == "mixtral" else "mlp gate_proj up_proj down_proj"
        ).split()
        tensors = {
            f"model.layers.0.{block}.experts.{expert}.{name}.weight": matrix.clone()
            for name, stack in zip(names, [*gate_up.chunk(2, dim=1), down], strict=True)
            for expert, matrix in enumerate(stack)
        }
    save_file(tensors, tmp_path / "model.safetensors")
    weights = CheckpointWeights(tmp_path, CPU, torch.float32)
    loaded = weights.load_experts(Stack("model.layers.0.mlp.experts", 12, 6, 4, range(1, 3)))
    assert torch.equal(loaded[0], gate_up[:, [1, 2, 5, 6]])
    assert torch.equal(loaded[1], down[..., 1:3])
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_tensor_may_start_at_any_byte_and_keep_its_own_dtype(tmp_path):
    taps = torch.randn(5, 1, 4)
    header = json.dumps({"a": {"dtype": "F32", "shape": [5, 1, 4], "data_offsets": [0, 80]}}).encode().ljust(101)
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + taps.numpy().tobytes())
    weights = CheckpointWeights(tmp_path, CPU, torch.float16)
    assert torch.equal(weights.load(Slice("a", (5, 1, 4), range(2, 4)), dtype=torch.float32), taps[2:4])


def test_a_bfloat16_checkpoint_in_many_files_loads_with_progress(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen2", max_shard_size="100KB", dtype=torch.bfloat16)
    assert len(list(folder.glob("*.safetensors"))) > 3
    progress = []
    assert_matches_transformers(load(folder, on_progress=lambda *step: progress.append(step)), folder)
    assert progress == [(done, 4) for done in range(5)]


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"model.layers.2.mlp.up_proj.weight": None}, {}, r"no tensor model.layers.2.mlp.up_proj.weight"),
        ({"lm_head.weight": None}, {}, "no tensor lm_head.weight"),
        ({}, {"intermediate_size": 128}, r"gate_proj.weight.*\[200, 96\].*\[128, 96\]"),
        ({"lm_head.weight": torch.zeros(VOCAB_SIZE, 96, dtype=torch.int8)}, {}, "lm_head.weight.*I8"),
    ],
)
def test_a_tensor_that_does_not_fit_the_config_is_named(tmp_path, tensors, config, cause):
    edit_tensors(make_checkpoint(tmp_path), tensors)
    edit_config(tmp_path, **config)
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("stored", ["embedding", "head", "both", "two that differ"])
def test_tied_embeddings_are_one_matrix_however_they_were_saved(tmp_path, monkeypatch, stored):
    folder = make_checkpoint(tmp_path, "qwen3")
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    changes = {
        "embedding": {},
        "head": {"lm_head.weight": table, "model.embed_tokens.weight": None},
        "both": {"lm_head.weight": table},
        "two that differ": {"lm_head.weight": table.flip(0)},
    }
    edit_tensors(folder, changes[stored])
    kernels, packed = reference_kernels(), []
    monkeypatch.setattr(kernels.linear, "pack_weight", lambda weight, bias: packed.append(weight) or (weight, bias))
    monkeypatch.setattr(kernels.linear, "linear", lambda x, pair: torch.nn.functional.linear(x, *pair))
    model = load(folder, kernels=kernels)
    assert_matches_transformers(model, folder)
    (head,) = (weight for weight in packed if len(weight) == VOCAB_SIZE)
    assert (head.data_ptr() == model._vocabulary._table.data_ptr()) == (stored != "two that differ")


def test_a_step_makes_two_all_reduces_a_layer_and_one_for_the_embedding(tmp_path):
    calls = []

    class Counting(Alone):
        world_size = 2

        def all_reduce(self, tensor):
            calls.append("reduce")
            return tensor

        def all_gather(self, tensor):
            calls.append("gather")
            return torch.stack([tensor, tensor])

    model = load(make_checkpoint(tmp_path), collective=Counting())
    assert calls == []
    assert logits_of(model).shape == (len(PROMPT), 256)  # its own shard
    assert calls == ["reduce"] * 7


def test_a_dummy_slice_is_that_part_of_the_whole_dummy_tensor():
    shape = (2 * DUMMY_BLOCK_ROWS + 100, 8)
    whole = DummyWeights(CPU, torch.float32).load(Slice("a.weight", shape))
    assert len(whole.unique(dim=0)) == len(whole)
    weights = DummyWeights(CPU, torch.bfloat16)
    for rows in (range(3), range(100, DUMMY_BLOCK_ROWS), range(DUMMY_BLOCK_ROWS - 1, shape[0])):
        part = weights.load(Slice("a.weight", shape, rows, range(2, 5)))
        assert torch.equal(part, whole[rows.start : rows.stop, 2:5].bfloat16())
    assert not torch.equal(weights.load(Slice("b.weight", shape)), whole.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("width", "depth", "tied"), [(256, 64, False), (256, 64, True), pytest.param(4096, 4, True, marks=pytest.mark.slow)]
)
def test_dummy_weights_give_finite_logits_that_depend_on_the_input(dtype, width, depth, tied):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth, "vocab_size": 2048}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 1}
    config = {"model_type": "qwen2", "tie_word_embeddings": tied, **sizes, **heads}
    logits = logits_of(load(None, config, dtype=dtype))
    assert logits.dtype == dtype
    assert 0.5 < logits.float().std() < 2
    likeliest = logits.argmax(-1)
    assert len(likeliest.unique()) > len(PROMPT) / 2
    assert (likeliest == torch.tensor(PROMPT)).sum() < len(PROMPT) / 4


def test_dummy_experts_differ_from_each_other_and_not_between_spans(monkeypatch):
    monkeypatch.setattr(interface, "ELEMENTS_AT_ONCE", 2 * 6 * 4)
    weights = DummyWeights(CPU, torch.float32)
    gate_up, down = weights.load_experts(Stack("experts", 5, 6, 4, range(4)))
    assert len(gate_up.view(10, -1).unique(dim=0)) == 10
    part = weights.load_experts(Stack("experts", 5, 6, 4, range(1, 3)))
    assert torch.equal(part[0], gate_up[:, [1, 2, 5, 6]])
    assert torch.equal(part[1], down[..., 1:3])


def test_dummy_norms_multiply_by_about_one_and_dummy_delta_nets_forget_slowly():
    weights = DummyWeights(CPU, torch.float32, norm_offset=1.0)
    names = ("input_layernorm.weight", "linear_attn.norm.weight", "linear_attn.A_log", "linear_attn.dt_bias")
    offset, gated, rate, step = (weights.load(Slice(f"model.layers.0.{name}", (256,))) for name in names)
    assert (torch.cat([offset + 1, gated]) - 1).abs().max() < 0.11
    assert 0.7 < (-rate.exp() * torch.nn.functional.softplus(step)).exp().median() < 0.99


def test_a_worker_does_not_import_transformers():
    program = "import sys, xpuray_worker.engine.rank; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).strip() == "False"
