"""What the layout wastes at published shapes. `running/test_storage.py` shows that nothing in it overlaps."""

from dataclasses import replace

import pytest

from benchmarks.shapes import SHAPES
from tests.support.splits import split_of
from xpuray_worker.models import read_architecture
from xpuray_worker.models.blocks import Attention, DeltaNet
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.layout import lay_out

PAGE = 64


def mixers_of(shape):
    return [layer.mixer for layer in read_architecture(SHAPES[shape]).layers.values()]


def with_mtp(mixers):
    return [*mixers, mixers[-1]]


_FULL = mixers_of("llama-3.1-8b")[0]
_GEMMA = [replace(_FULL, num_heads=16, head_size=256, window=1024)] * 5
_GEMMA += [replace(_FULL, num_heads=16, num_kv_heads=2, head_size=512)]
MODELS = {name: mixers_of(name) for name in SHAPES} | {
    "qwen3.5-27b with mtp": with_mtp(mixers_of("qwen3.5-27b")),
    "qwen3.5-35b-a3b with mtp": with_mtp(mixers_of("qwen3.5-35b-a3b")),
    "qwen2.5-32b with a draft model": mixers_of("qwen2.5-32b")
    + [replace(_FULL, num_heads=14, num_kv_heads=2, head_size=64)] * 24,
    "qwen3.5-27b with dflash": mixers_of("qwen3.5-27b") + [_FULL] * 5,
    "gemma-4-26b-a4b": _GEMMA * 5,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_takes_at_most_a_twentieth_more_than_its_tensors(name):
    mixers, tokens = MODELS[name], 65536
    for world_size, cache_item_bytes in ((1, 2), (1, 1), (2, 2), (2, 1), (4, 2)):
        layout, shard = (
            lay_out(mixers, single_stage(len(mixers), world_size), PAGE, 2, cache_item_bytes)[0],
            Shard(0, world_size),
        )
        pages = [each.cache(shard) for each in mixers if isinstance(each, Attention)]
        used = sum(2 * (own.window or tokens) * own.num_kv_heads * own.head_size * cache_item_bytes for own in pages)
        used += 3 * sum(each.cache(shard).num_bytes(2) for each in mixers if isinstance(each, DeltaNet))
        slabs = sum((group.window or tokens) / PAGE / group.pages_per_slab for group in layout.groups)
        assert 1 <= (slabs + 3 * bool(layout.state_bytes)) * layout.slab_bytes / used < 1.05


@pytest.mark.parametrize("lengths", [(32, 32), (41, 23), (22, 22, 20), (17, 17, 16, 14), (8,) * 8])
def test_each_stage_of_a_hybrid_takes_at_most_a_tenth_more_than_its_own_tensors(lengths):
    mixers, split, tokens = MODELS["qwen3.5-27b with mtp"], split_of(lengths), 65536
    for part, layout in zip(split, lay_out(mixers, split, PAGE, 2, 2), strict=True):
        own = mixers[part.layers.start : None if part.is_last else part.layers.stop]
        used = sum(
            tokens * 2 * 4 * 256 * 2 if isinstance(each, Attention) else 3 * each.cache(part.shard).num_bytes(2)
            for each in own
        )
        assert 1 <= (tokens / PAGE / layout.groups[0].pages_per_slab + 3) * layout.slab_bytes / used < 1.1


def test_layers_that_are_all_alike_waste_nothing_and_a_slab_is_one_page():
    layout = lay_out(MODELS["qwen2.5-32b"], single_stage(64), PAGE, 2, 2)[0]
    assert layout.num_bytes(10) == 11 * 64 * 2 * PAGE * 8 * 128 * 2 and layout.groups[0].pages_per_slab == 1
