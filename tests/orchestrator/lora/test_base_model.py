import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import make_adapter
from tests.support.tiny_models import edit_config, make_checkpoint
from xpuray.config.settings import LoraModule, Settings
from xpuray.errors import RequestError
from xpuray.lora.base_model import Base
from xpuray.lora.files import AdapterError
from xpuray.lora.reading import read_adapter
from xpuray.lora.registry import AdapterRegistry
from xpuray.lora.spool import Spool
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models import read_architecture

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
CACHE = "/cache/hub/models--{}/snapshots/0e9e39f249a16976918f6564b8830bc894c89659"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("base"))
    return Base(str(folder), folder, read_architecture(read_config(folder)), has_weights=True)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), base.folder, target_modules=["q_proj"])


def read(adapter, trained_on, base, **options):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": trained_on}))
    return list(read_adapter(adapter, base, 8, **options).factors)


def named(base, name):
    return dataclasses.replace(base, name=name, folder=Path(name) if name.startswith("/") else base.folder)


@pytest.mark.parametrize(
    ("trained_on", "served"),
    [
        (None, LLAMA),
        ("", LLAMA),
        ("unsloth/meta-llama-3.1-8b-instruct-unsloth-bnb-4bit", LLAMA),
        ("hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4", LLAMA),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w8a8", LLAMA),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "/models/Qwen2___5-7B-Instruct"),
        ("Qwen/Qwen3-8B-FP8", "Qwen/Qwen3-8B"),
        ("Qwen/Qwen3.5-27B", "Intel/Qwen3.5-27B-int4-AutoRound"),
        ("Qwen/Qwen3.5-27B", "/models/Qwen3.5-27B-int4-mixed-auto-round"),
        ("Qwen/Qwen3.5-27B", "acme/Qwen3.5-27B-AutoRound-W4G128-sym-inc"),
        ("Qwen/Qwen3-32B", "acme/Qwen3-32B-FP8-Static-PerTensor"),
        ("meta-llama/Llama-2-7b-hf", "/models/llama2_7b"),
        ("meta-llama/Llama-2-7b-hf", "/models/meta-llama_Llama-2-7b-hf"),
        (CACHE.format("meta-llama--Meta-Llama-3.1-8B-Instruct"), LLAMA),
        ("D:\\models\\Llama-3.1-8B-Instruct\\", LLAMA),
        ("/workspace/checkpoint-500", LLAMA),
        ("./merged-4bit", LLAMA),
        ("~\0", LLAMA),
        (LLAMA, "/models/current"),
    ],
)
def test_names_of_one_model_and_names_that_tell_nothing_are_accepted(base, adapter, trained_on, served):
    assert len(read(adapter, trained_on, named(base, served))) == 3


@pytest.mark.parametrize(
    ("trained_on", "served"),
    [
        ("meta-llama/Llama-3.1-8B", LLAMA),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", LLAMA),
        ("microsoft/phi-4", LLAMA),
        ("/workspace/Mistral-7B-v0.1/", "mistralai/Mistral-7B-v0.3"),
        ("HuggingFaceTB/SmolLM2-135M", "/models/SmolLM2-135M-Instruct"),
        (CACHE.format("microsoft--phi-4"), LLAMA),
        (LLAMA, CACHE.format("microsoft--phi-4")),
    ],
)
def test_another_model_is_refused_until_the_operator_states_the_base(base, adapter, trained_on, served):
    with pytest.raises(AdapterError, match=r"another base model.*names differ.*as base_model_name"):
        read(adapter, trained_on, named(base, served))
    assert len(read(adapter, trained_on, named(base, served), stated_base=served)) == 3


def test_a_stated_base_is_checked_too(base, adapter):
    with pytest.raises(AdapterError, match="its base_model_name is 'microsoft/phi-4'"):
        read(adapter, LLAMA, named(base, LLAMA), stated_base="microsoft/phi-4")


@pytest.mark.parametrize("alias", ["chat", "coder-7b"])
def test_a_served_name_that_picks_the_model_leaves_the_check_to_the_adapters_own(base, adapter, tmp_path, alias):
    (folder := tmp_path / "Llama-3.1-8B-Instruct").symlink_to(base.folder)
    registry = AdapterRegistry(Settings(model=str(folder), served_model_name=(alias,), enable_lora=True), Spool())
    module = LoraModule(name="a", path=str(adapter), base_model_name=alias)
    read(adapter, LLAMA, base)
    assert registry.read(module, is_for_a_client=True).digest
    read(adapter, "microsoft/phi-4", base)
    with pytest.raises(RequestError, match="base_model_name_or_path is 'microsoft/phi-4'"):
        registry.read(module, is_for_a_client=True)


def test_a_relative_folder_is_not_taken_for_a_hub_name(base, adapter):
    assert len(read(adapter, LLAMA, dataclasses.replace(base, name="/".join(base.folder.parts[-2:])))) == 3


def test_a_link_to_the_served_folder_is_accepted_whatever_its_name(base, adapter, tmp_path):
    (tmp_path / "other-7B").symlink_to(base.folder)
    assert len(read(adapter, str(tmp_path / "other-7B"), named(base, LLAMA))) == 3


def test_a_rounded_or_quantized_copy_is_the_same_model(base, adapter, tmp_path):
    make_checkpoint(tmp_path, dtype=torch.bfloat16, max_shard_size="100KB")
    edit_config(tmp_path, quantization_config={"quant_method": "awq"}, max_position_embeddings=64)
    assert len(read(adapter, str(tmp_path), base)) == 3


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 2}, {"architectures": ["GemmaForCausalLM"]}])
def test_a_folder_with_another_architecture_is_refused(base, adapter, tmp_path, changes):
    shutil.copy(base.folder / "config.json", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(AdapterError, match="different architectures"):
        read(adapter, str(tmp_path), base)


def test_a_folder_with_other_weights_is_refused_unless_the_served_ones_are_random(base, adapter, tmp_path):
    shutil.copy(base.folder / "config.json", tmp_path)
    weights = load_file(base.folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 1.02}, tmp_path / "model.safetensors")
    with pytest.raises(AdapterError, match="final norms differ"):
        read(adapter, str(tmp_path), base)
    assert len(read(adapter, str(tmp_path), dataclasses.replace(base, has_weights=False))) == 3
