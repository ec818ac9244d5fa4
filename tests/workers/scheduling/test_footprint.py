"""The oracle is the memory of the tensors that the layers really hold."""

from pathlib import Path

import pytest
import torch

from benchmarks.shapes import SHAPES
from tests.support.built_models import build_rank, held_bytes
from tests.support.ranks import one_thread
from tests.support.splits import split_of
from tests.support.tiny_models import SHAPE, VARIANTS
from xpuray_kernels.ops.interface import CacheShape
from xpuray_worker.config import EngineConfig
from xpuray_worker.loading.checkpoint import read_config
from xpuray_worker.models import read_architecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.footprint import footprints
from xpuray_worker.scheduling.work import count_weights

CONFIG = EngineConfig(model="m", max_model_len=50)
CHECKPOINTS = sorted((Path(__file__).parents[2] / "workers/loading/quantization/fixtures").iterdir())


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


def tiny(variant, **changes):
    return read_architecture(SHAPE | VARIANTS[variant] | changes)


def predict(config, architecture, world_size, dtype=torch.bfloat16):
    scheme = read_scheme(architecture.quantization_config, config.quantization)
    return footprints(config, architecture, scheme, single_stage(architecture.num_layers, world_size), dtype.itemsize)


def predicted_and_held(config, architecture, world_size, dtype=torch.bfloat16, **source):
    ranks = predict(config, architecture, world_size, dtype)
    built = (build_rank(config, architecture, rank, world_size, dtype, **source)[0] for rank in range(world_size))
    return [rank.weight_bytes + rank.position_bytes * config.max_model_len for rank in ranks], [*map(held_bytes, built)]


@pytest.mark.parametrize("quantization", [None, "fp8", "sym_int4"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_are_predicted_to_the_byte_for_every_family_width_and_rank(variant, quantization):
    for world_size in (1, 3):
        predicted, held = predicted_and_held(CONFIG.replace(quantization=quantization), tiny(variant), world_size)
        assert predicted == held


@pytest.mark.parametrize("variant", ["llama-biases-tied", "qwen2-moe", "qwen3.5-moe"])
@pytest.mark.parametrize(("world_size", "dtype"), [(1, torch.float32), (2, torch.float16), (4, torch.float32)])
def test_the_slots_of_adapters_are_counted_with_the_weights(variant, world_size, dtype):
    config = CONFIG.replace(enable_lora=True, max_loras=3, max_lora_rank=12)
    predicted, held = predicted_and_held(config, tiny(variant), world_size, dtype)
    assert predicted == held


@pytest.mark.parametrize("variant", ["llama-biases-tied", "qwen2-moe", "qwen3.5", "qwen3.5-moe"])
def test_stages_and_uneven_shards_are_predicted_to_the_byte(variant):
    config, architecture = CONFIG.replace(enable_lora=True, quantization="fp8"), tiny(variant)
    split = split_of([2, 1], [Shard(0, 2, (1, 3)), Shard(0, 3, (2, 1, 1), (1, 3, 1))])
    for part, own in zip(split, footprints(config, architecture, read_scheme(None, "fp8"), split, 2), strict=True):
        model, _ = build_rank(config, architecture, *part.shard[:2], torch.bfloat16, part=part)
        assert own.weight_bytes + own.position_bytes * config.max_model_len == held_bytes(model)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_shapes_of_real_models_are_predicted_to_the_byte(shape):
    architecture = read_architecture(SHAPES[shape] | {"quantization_config": None})
    for world_size, rank in ((1, 0), (3, 2)):
        own = predict(CONFIG, architecture, world_size)[rank]
        model, _ = build_rank(CONFIG, architecture, rank, world_size, torch.bfloat16, on_meta=True)
        assert own.weight_bytes + own.position_bytes * CONFIG.max_model_len == held_bytes(model)


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_quantized_checkpoints_are_predicted_from_their_config(folder):
    """Modules that a mixed checkpoint stores in another width are counted in the usual one."""
    architecture = read_architecture(read_config(folder))
    for world_size in (1, 2):
        predicted, held = predicted_and_held(CONFIG, architecture, world_size, folder=folder)
        assert predicted == pytest.approx(held, rel=0.1 if folder.name.endswith("mixed") else 0.001)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen3.5", "qwen3.5-moe-published"])
def test_pages_and_states_take_what_was_predicted(variant, kv_cache_dtype):
    config, architecture = CONFIG.replace(kv_cache_dtype=kv_cache_dtype), tiny(variant)
    for rank, own in enumerate(predict(config, architecture, 4)):
        model, _ = build_rank(config, architecture, rank, 4, torch.bfloat16)
        pages = sum(shape.page_bytes(1) for shape in model.cache_shapes if isinstance(shape, CacheShape))
        states = sum(shape.slot_bytes(2) for shape in model.cache_shapes if not isinstance(shape, CacheShape))
        assert (own.token_bytes, own.slot_bytes) == (pages, states)


@pytest.mark.parametrize("shape", ["llama-3.1-8b", "qwen3-30b-a3b", "qwen3.5-35b-a3b"])
def test_a_token_reads_its_own_experts_and_not_the_embedding(shape):
    architecture = read_architecture(SHAPES[shape])
    (own,) = predict(CONFIG, architecture, 1)
    assert own.read_bytes == pytest.approx(2 * count_weights(architecture).active, rel=0.002)
