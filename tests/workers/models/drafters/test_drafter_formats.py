import math

import pytest
from safetensors.torch import load_file

from tests.support.tiny_drafters import VARIANTS, make_drafter
from tests.support.tiny_models import SHAPE, edit_config
from xpuray_worker.config import ConfigError, EngineConfig, SpeculativeConfig
from xpuray_worker.loading.checkpoint import canonical_name
from xpuray_worker.loading.drafters import find_drafter
from xpuray_worker.models import read_architecture

TARGET = read_architecture({**SHAPE, "model_type": "llama"})
BLOCK = VARIANTS["dflash"].config["dflash_config"]


def find(folder, **asked):
    config = EngineConfig(model="target", speculative_config=SpeculativeConfig(model=str(folder), **asked))
    return find_drafter(config, TARGET, folder)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_config_tells_the_method_and_describes_every_stored_weight(tmp_path, name):
    drafter = find(make_drafter(tmp_path, name)).architecture
    assert (drafter.method, drafter.taps, drafter.reach) == (name[:6], VARIANTS[name].taps, VARIANTS[name].block)
    groups = [
        each
        for tensors in (*drafter.own.tensors(), drafter.extra)
        for each in (*tensors.matmuls, *tensors.plain.values())
    ]
    described = {part.name: math.prod(map(len, part.spans)) for each in groups for part in each.slices}
    stored = load_file(tmp_path / "model.safetensors")
    assert described == {canonical_name(key): stored[key].numel() for key in stored.keys() - {"d2t", "t2d"}}


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("dflash", {"hidden_size": 64}, "hidden_size is 64, and the model needs 96"),
        ("dflash", {"vocab_size": 600}, "vocab_size is 600"),
        ("dflash", {"num_target_layers": 36}, "num_target_layers is 36"),
        ("dflash", {"dflash_config": BLOCK | {"target_layer_ids": [1, 3]}}, "reads layers"),
        ("dflash", {"dflash_config": BLOCK | {"target_layer_ids": None}}, "Add the target_layer_ids"),
        ("dflash", {"dflash_config": BLOCK | {"mask_token_id": 515}}, "mask_token_id"),
        ("dflash", {"dflash_config": BLOCK | {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("dflash", {"architectures": ["Qwen3DSparkModel"]}, "Qwen3DSparkModel"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size"),
        ("dflash", {"block_size": 1}, "block_size"),
        ("dflash2", {"sliding_window": None}, "cannot be read.*no window"),
        ("dflash2-speculators", {"draft_vocab_size": 100}, "smaller vocabulary"),
        ("dflash2-speculators", {"conv_group_size": 7}, "conv_group_size"),
        ("eagle3", {"num_hidden_layers": 2}, "num_hidden_layers"),
        ("eagle3", {"draft_vocab_size": 600}, "draft_vocab_size"),
        ("eagle3-speculators", {"embed_requires_grad": True}, "embed_requires_grad"),
        ("eagle3-speculators", {"speculators_model_type": "peagle"}, "peagle"),
    ],
)
def test_a_drafter_that_would_draft_wrongly_is_refused(tmp_path, name, changes, complaint):
    edit_config(make_drafter(tmp_path, name), **changes)
    with pytest.raises(ConfigError, match=complaint):
        find(tmp_path)


def test_a_method_that_is_not_the_checkpoints_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="method eagle3, and its model is for dflash"):
        find(make_drafter(tmp_path, "dflash2"), method="eagle3")


@pytest.mark.parametrize(
    ("changes", "are_causal"),
    [
        ({"is_causal": None}, (True, True)),
        ({"is_causal": None, "causal": False}, (False, False)),
        ({"is_causal": None, "layer_types": None, "use_swa": True}, (False, False)),
    ],
)
def test_a_windowed_block_is_causal_as_in_vllm(tmp_path, changes, are_causal):
    edit_config(make_drafter(tmp_path, "dflash2"), **changes)
    drafter = find(tmp_path).architecture
    assert drafter.are_causal == are_causal and all(layer.mixer.window for layer in drafter.own.layers.values())


def test_a_drafter_with_a_head_of_its_own_takes_no_copy_of_the_targets(tmp_path):
    assert find(make_drafter(tmp_path, "eagle3"), draft_lm_head_quantization="int4").head_scheme is None
    assert find(make_drafter(tmp_path, "dflash"), draft_lm_head_quantization="int4").head_scheme.kind == "int4"
