import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_vision import UNIFIED, make_vision_checkpoint, model_inputs, processed, random_image
from xpuray_worker.config import ConfigError
from xpuray_worker.layers.vision import load_tower
from xpuray_worker.models.vision import read_tower

CPU = torch.device("cpu")


def tower_in(folder):
    return read_tower(json.loads((folder / "config.json").read_text()))


@pytest.mark.parametrize("kind", ["qwen3.5", "gemma4", UNIFIED])
@torch.inference_mode()
def test_a_tower_gives_what_transformers_gives_for_images_of_any_shape(tmp_path, kind):
    model = make_vision_checkpoint(tmp_path, kind)
    tower = tower_in(tmp_path)
    encoder = load_tower(tower, tmp_path, CPU, torch.float32)
    for image in (random_image(40, 56), random_image(90, 9, 1), random_image(8, 32, 2)):
        [expected] = model.model.get_image_features(**model_inputs(kind, [image])).pooler_output
        torch.testing.assert_close(encoder.encode(*processed(kind, image)), expected, atol=2e-4, rtol=1e-4)
    stored = sum(each.nbytes for name, each in load_file(tmp_path / "model.safetensors").items() if "vis" in name)
    assert tower.weight_bytes(4) == stored
    assert load_tower(tower, None, CPU, torch.bfloat16).encode(*processed(kind, image)).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("has_published_names", [True, False])
@torch.inference_mode()
def test_the_12b_is_read_from_shards_under_either_names_and_does_not_overflow_float16(tmp_path, has_published_names):
    model, image = make_vision_checkpoint(tmp_path / "whole", UNIFIED), random_image(40, 56)
    model.model.embed_vision.patch_dense.weight.mul_(1e5)
    model.save_pretrained(tmp_path, max_shard_size="20KB", save_original_format=has_published_names)
    assert ("vision_embedder" in (tmp_path / "model.safetensors.index.json").read_text()) == has_published_names
    [expected] = model.model.get_image_features(**model_inputs(UNIFIED, [image])).pooler_output
    found = load_tower(tower_in(tmp_path), tmp_path, CPU, torch.float16).encode(*processed(UNIFIED, image))
    torch.testing.assert_close(found.float(), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [(None, "no tensor visual.blocks.1.attn.qkv"), (torch.Tensor.char, "is quantized"), (torch.t, "has the shape")],
)
def test_a_tower_that_is_missing_packed_or_of_another_shape_is_refused(tmp_path, change, message):
    make_vision_checkpoint(tmp_path, "qwen3.5")
    weights = load_file(path := tmp_path / "model.safetensors")
    weight = weights.pop(name := "model.visual.blocks.1.attn.qkv.weight")
    save_file(weights | ({name: change(weight).contiguous()} if change else {}), path)
    with pytest.raises(ConfigError, match=message):
        load_tower(tower_in(tmp_path), tmp_path, CPU, torch.float32)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("model_type", "grid"), [("qwen3_5", (32, 64)), ("gemma4", (28, 40)), ("gemma4_unified", (28, 40))]
)
@torch.inference_mode()
def test_a_tower_of_the_usual_size_stays_within_its_working_memory(model_type, grid):
    tower = read_tower({"model_type": model_type, "text_config": {}, "vision_config": {}})
    encoder = load_tower(tower, None, torch.accelerator.current_accelerator(), torch.bfloat16)
    tokens, api = grid[0] * grid[1], torch.get_device_module()
    pixels = torch.randint(256, (tokens * tower.merge**2, tower.patch_elements), dtype=torch.uint8)
    api.reset_peak_memory_stats()
    before = api.memory_allocated()
    assert encoder.encode({"pixel_values": pixels}, grid).isfinite().all()
    assert api.max_memory_allocated() - before < tower.working_bytes(tokens, 2)
