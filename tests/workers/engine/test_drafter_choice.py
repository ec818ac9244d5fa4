"""MTP heads as checkpoints store them, and the start of a server whose drafter cannot be used."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.drafter_logits import record_passes
from tests.support.ranks import start_ranks
from tests.support.tiny_models import edit_config, make_checkpoint, random_prompt
from tests.workers.loading.quantization import hand_packed
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import UnsupportedError
from xpuray_worker.config import ConfigError, EngineConfig, SpeculativeConfig
from xpuray_worker.device import Device
from xpuray_worker.engine import drafter_choice
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.loading.checkpoint import INDEX_FILE, read_config
from xpuray_worker.loading.drafters import find_drafter
from xpuray_worker.loading.weights import open_weights
from xpuray_worker.models import read_architecture
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.running.drafters.mtp import MTPDrafter

SETTINGS = {"dtype": "float32", "max_num_seqs": 1, "max_model_len": 64}
MTP = SpeculativeConfig(method="mtp", num_speculative_tokens=2)
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
    sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    return make_checkpoint(tmp_path_factory.mktemp("original"), "qwen3.5-moe-published", **sizes)


def rewritten(original, folder, change=lambda head: head, *, file="model.safetensors", is_indexed=False):
    """With the head's tensors as `change` leaves them, in `file`."""
    shutil.copytree(original, folder)
    tensors = load_file(original / "model.safetensors")
    head = change({name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")})
    files = {"one.safetensors" if is_indexed else "model.safetensors": tensors}
    files[file] = files.get(file, {}) | head
    (folder / "model.safetensors").unlink()
    for name, own in files.items():
        save_file({key: tensor.contiguous().clone() for key, tensor in own.items()}, folder / name)
    if is_indexed:
        weight_map = {key: name for name, own in files.items() for key in own}
        (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def unfused(head):
    experts = "mtp.layers.0.mlp.experts"
    stacks = head.pop(f"{experts}.gate_up_proj"), head.pop(f"{experts}.down_proj")
    for index, (gate_up, down) in enumerate(zip(*stacks, strict=True)):
        for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            head[f"{experts}.{index}.{name}_proj.weight"] = weight
    return head


def renamed(prefix, head):
    return {prefix + name: tensor for name, tensor in head.items()}


def first_logits(folder, asked=MTP):
    config = EngineConfig(model=str(folder), speculative_config=asked, **SETTINGS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        return record_passes(monkeypatch, MTPDrafter, config, [[random_prompt(6)]], Sampling(max_tokens=4))[0][0].logits


@pytest.fixture(scope="module")
def expected(original):
    return first_logits(original)


@pytest.mark.parametrize(
    ("change", "where"),
    [
        (lambda head: renamed("model.language_model.", unfused(head)), {"file": "mtp.safetensors"}),
        pytest.param(partial(renamed, "model."), {"file": "head.safetensors", "is_indexed": True}, marks=SLOW),
        pytest.param(partial(renamed, "language_model."), {"file": "model_extra_tensors.safetensors"}, marks=SLOW),
    ],
)
def test_a_head_is_found_under_other_names_and_in_a_file_of_its_own(original, expected, tmp_path, change, where):
    assert torch.equal(first_logits(rewritten(original, tmp_path / "model", change, **where)), expected)


@pytest.mark.parametrize(
    ("pack", "quantization", "packed_part"),
    [
        (partial(hand_packed.gptq, group=32), hand_packed.gptq_config(group_size=32), ".experts."),
        pytest.param(
            partial(hand_packed.compressed, group=32), hand_packed.compressed_config(group_size=32), "", marks=SLOW
        ),
        pytest.param(
            partial(hand_packed.fp8, block=(32, 32), name="weight_scale_inv"),
            {"quant_method": "fp8", "weight_block_size": [32, 32]},
            "_proj",
            marks=SLOW,
        ),
        pytest.param(
            partial(hand_packed.fp4, group=16, names=("weight", "weight_scale_2")),
            {"quant_algo": "NVFP4"},
            "",
            marks=SLOW,
        ),
    ],
)
def test_each_tensor_of_a_head_may_be_quantized_or_not(original, tmp_path, pack, quantization, packed_part):
    def with_packed(as_floats, head):
        head = unfused(head)
        names = [name for name in head if packed_part in name and name.endswith(("_proj.weight", "fc.weight"))]
        for seed, name in enumerate(names):
            module = pack(tuple(head.pop(name).shape), seed=seed)
            stored = {"weight": module.matrix.float()} if as_floats else module.tensors
            head |= renamed(name.removesuffix("weight"), stored)
        return head

    packed, floats = (rewritten(original, tmp_path / str(each), partial(with_packed, each)) for each in (False, True))
    edit_config(packed, quantization_config=quantization)
    assert (first_logits(packed) - first_logits(floats)).abs().max() < 1e-3


def test_rounding_a_head_leaves_what_is_stored_quantized_as_it_is(original, tmp_path):
    join = hand_packed.gptq((96, 192), bits=8, group=32)

    def with_packed_join(head):
        return {name: each for name, each in head.items() if ".fc." not in name} | renamed("mtp.fc.", join.tensors)

    folder = rewritten(original, tmp_path / "model", with_packed_join)
    edit_config(folder, quantization_config=hand_packed.gptq_config(group_size=32))
    target = read_architecture(read_config(folder))
    found = find_drafter(EngineConfig(model=str(folder), device="xpu"), target, folder)
    own = found.architecture.own
    weights = open_weights(own, folder, torch.device("cpu"), torch.float32, found.scheme, found.rounding)
    (stored,) = weights.load_matrix(*found.architecture.extra.matmuls[0].slices)
    assert stored.kind == "int8" and torch.allclose(stored.dequantize(torch.float32), join.matrix.float())
    attention, mixture, _ = own.tensors()
    rounded = [*weights.load_matrix(*attention.matmuls[0].slices), *weights.load_experts(*mixture.stacks)]
    assert {each.kind for each in rounded} == {"int4"}


def test_a_kernel_that_refuses_the_copy_of_the_head_leaves_the_head_itself(original, monkeypatch):
    def refuse(*_):
        raise UnsupportedError("its rows are not whole tiles")

    monkeypatch.setattr(ReferenceBackend, "pack_quantized", refuse)
    speculation, fallbacks = started(original, SpeculativeConfig(draft_lm_head_quantization="int4"))
    assert speculation.drafter == "mtp" and "own head, which is slower, as its rows are not whole tiles" in fallbacks


def started(folder, asked=None, world_size=1, prepare=None):
    config = EngineConfig(model=str(folder), speculative_config=asked or SpeculativeConfig(), **SETTINGS)
    with start_ranks(config, world_size, prepare) as group:
        assert len(group.generate([[1, 2, 3] * 3], Sampling(max_tokens=4))[0].token_ids) == 4
        return group.ready.capacity.speculation, " ".join(group.ready.fallbacks)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: {}, "has no weights for it"),
        (lambda head: {name: each for name, each in head.items() if "v_proj" not in name}, "has no tensor mtp."),
        pytest.param(lambda head: head | {"mtp.fc.weight": torch.ones(3, 3)}, "has the shape [3, 3]", marks=SLOW),
    ],
)
def test_without_a_whole_head_text_matches_draft_alone_and_it_is_said(original, tmp_path, change, cause):
    speculation, fallbacks = started(rewritten(original, tmp_path / "model", change))
    assert speculation.drafter is None and speculation.match_lengths
    assert "The MTP head is not used" in fallbacks and cause in fallbacks


@pytest.mark.parametrize("damage", [os.unlink, pytest.param(partial(os.truncate, length=99), marks=SLOW)])
def test_a_model_starts_though_the_file_of_its_head_is_lost(original, tmp_path, damage):
    folder = rewritten(original, tmp_path / "model", file="head.safetensors", is_indexed=True)
    damage(folder / "head.safetensors")
    speculation, fallbacks = started(folder, MTP)
    assert speculation.drafter is None and speculation.is_adaptive and "head.safetensors" in fallbacks


def test_a_model_that_declares_no_head_is_silent_unless_one_is_asked_for(tmp_path):
    folder = make_checkpoint(tmp_path)
    (speculation, fallbacks), (instead, complaint) = started(folder), started(folder, MTP)
    assert not fallbacks and instead == speculation and "This model has none" in complaint


@pytest.mark.parametrize("method", ["draft_model", pytest.param("mtp", marks=SLOW)])
def test_the_models_own_head_stands_in_for_a_drafter_of_an_unknown_kind(original, tmp_path, method):
    (tmp_path / "config.json").write_text('{"architectures": ["MedusaModel"], "model_type": "medusa"}')
    speculation, fallbacks = started(original, SpeculativeConfig(method=method, model=str(tmp_path)))
    assert speculation.drafter == "mtp" and f"The drafter {tmp_path} is not used" in fallbacks


def _fail_on_rank_1():
    load = drafter_choice.load_drafter

    def failing(found, target, *others):
        if target.parts.collective.rank == 1:
            raise ConfigError("The disk is broken.")
        return load(found, target, *others)

    drafter_choice.load_drafter = failing


@SLOW
def test_no_rank_uses_a_head_that_one_could_not_load(original):
    assert started(original, world_size=2)[0].drafter == "mtp"
    speculation, fallbacks = started(original, world_size=2, prepare=_fail_on_rank_1)
    assert speculation.drafter is None and "did not all find and load it" in fallbacks


class Card(Device):
    """Loading a drafter takes `drafter_bytes` of it."""

    def __init__(self, monkeypatch, free_bytes, drafter_bytes):
        self.free_bytes, self.loaded, load = free_bytes, [], drafter_choice.load_drafter

        def loading(*arguments):
            self.free_bytes -= drafter_bytes
            self.loaded.append(load(*arguments))
            return self.loaded[-1]

        monkeypatch.setattr(drafter_choice, "load_drafter", loading)

    def free_and_total_bytes(self):
        return self.free_bytes, 1 << 30


@pytest.mark.parametrize(("free_mib", "is_loaded", "has_text"), [(600, False, False), (764, True, True)])
def test_a_head_is_not_loaded_if_it_cannot_fit_and_is_dropped_if_it_takes_more_than_predicted(
    original, monkeypatch, free_mib, is_loaded, has_text
):
    card = Card(monkeypatch, free_mib << 20, 100 << 20)
    config = EngineConfig(model=str(original), gpu_memory_utilization=1, **SETTINGS)
    engine = start_engine(config, device=card)
    speculation = engine.capacity.speculation
    assert (bool(card.loaded), bool(speculation)) == (is_loaded, has_text) and not (speculation and speculation.drafter)
    assert engine.capacity.max_model_len == 64 and "The mtp drafter is off" in engine.ready.fallbacks[0]
