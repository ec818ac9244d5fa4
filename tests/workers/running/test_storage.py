"""Every page and state is written through its layer's view, and the planes show whether any two share a byte."""

import random
from dataclasses import replace

import pytest
import torch

from tests.support.ranks import one_thread
from tests.support.splits import random_split, split_of
from tests.support.tiny_models import SHAPE, VARIANTS
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.interface import CacheShape, Kernels, KVCache
from xpuray_worker.device import Device
from xpuray_worker.models import read_architecture
from xpuray_worker.models.blocks import Attention, DeltaNet, Pages
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.split import single_stage
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.input_batch import InputBatch
from xpuray_worker.running.storage import Storage
from xpuray_worker.scheduling.layout import lay_out
from xpuray_worker.scheduling.plan import NewPages, StepPlan

KERNELS = Kernels.all_from(ReferenceBackend(torch.device("cpu")))
FAMILIES = {
    name: [layer.mixer for layer in read_architecture(SHAPE | fields).layers.values()]
    for name, fields in VARIANTS.items()
}
STATES = -1


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


def random_mixers(rng):
    """A family with another for a drafter, or layers that differ in all that they can."""
    if rng.random() < 0.5:
        return [mixer for name in rng.sample(sorted(FAMILIES), rng.randint(1, 2)) for mixer in FAMILIES[name]]
    kinds = [
        replace(
            FAMILIES["llama"][0],
            num_kv_heads=rng.choice([1, 2, 3, 6]),
            head_size=rng.choice([8, 16, 24, 40]),
            window=rng.choice([None, 9, 21]),
        )
        for _ in range(rng.randint(1, 3))
    ]
    kinds += [DeltaNet(96, rng.choice([1, 2, 3]), 6, 8, rng.choice([4, 12]), 4) for _ in range(rng.randint(0, 2))]
    return [kinds[0], *rng.choices(kinds, k=rng.randint(0, 20))]


def shape_of(mixer, shard, cache_dtype):
    own = mixer.cache(shard)
    if isinstance(own, Pages):
        return CacheShape(own.num_kv_heads, own.head_size, cache_dtype)
    return DeltaShape(**own._asdict())


def build(mixers, layout, shard, page, dtype, cache_dtype, num_slabs):
    capacity = Capacity(
        max_model_len=page * num_slabs * max(group.pages_per_slab for group in layout.groups),
        max_num_seqs=1,
        max_num_batched_tokens=1,
        block_size=page,
        vocab_size=1,
        groups=layout.groups,
        num_pages=num_slabs * layout.groups[0].pages_per_slab,
        num_state_slots=num_slabs * bool(layout.state_bytes),
    )
    shapes = [shape_of(mixer, shard, cache_dtype) for mixer in mixers]
    return Storage(shapes, len(shapes), dtype, KERNELS, Device(), capacity, layout), capacity, shapes


def table_entries(capacity, layout, group, pages):
    """What a kernel is given for these pages, and then the spare page."""
    batch = InputBatch(capacity, layout, Device())
    batch.update(StepPlan(rows=[], starts=[], counts=[], num_decodes=0, new_pages=[NewPages(group, 0, 0, pages)]))
    return [*batch._page_tables[group, 0, : len(pages)].tolist(), 0]


@pytest.mark.parametrize("seed", range(40))
def test_no_two_views_overlap_and_the_planes_take_what_was_predicted(seed):
    rng = random.Random(seed)
    mixers, world_size, page = random_mixers(rng), rng.randint(1, 5), rng.choice([8, 16])
    dtype = rng.choice([torch.float32, torch.bfloat16])
    cache_dtype = rng.choice([dtype, torch.float8_e4m3fn])
    split = (
        random_split(rng, rng.randint(1, len(mixers)), world_size)
        if seed % 2
        else single_stage(len(mixers), world_size)
    )
    whole, layouts = mixers, lay_out(mixers, split, page, dtype.itemsize, cache_dtype.itemsize)
    assert len({layout.groups for layout in layouts}) == 1
    for (_, layers, shard, is_last), layout in zip(split, layouts, strict=True):
        mixers = whole[layers.start : None if is_last else layers.stop]
        owners = 2 * [*range(len(layout.groups)), *[STATES] * any(each.state_bytes for each in layouts)]
        rng.shuffle(owners)
        storage, capacity, shapes = build(mixers, layout, shard, page, dtype, cache_dtype, len(owners))
        for plane in storage.planes:
            plane.zero_()
        places = {STATES: [0, *(1 + slab for slab, owner in enumerate(owners) if owner == STATES)]}
        for group, count in enumerate(each.pages_per_slab for each in layout.groups):
            pages = [1 + slab * count + n for slab, owner in enumerate(owners) if owner == group for n in range(count)]
            places[group] = table_entries(capacity, layout, group, pages)
        expected = 0
        for mixer, shape, layer in zip(mixers, shapes, storage.layers, strict=True):
            if isinstance(layer, KVCache):
                assert isinstance(mixer, Attention) and layout.groups[layer.group].window == mixer.window
                views = [view.unflatten(0, (-1, page)) for view in (layer.keys, layer.values)]
                own, size = places[layer.group], shape.page_bytes(page)
            else:
                views, own, size = (layer.conv, layer.recurrent), places[STATES], shape.slot_bytes(dtype.itemsize)
            for view in views:
                view.view(torch.uint8)[own] = 1
            expected += len(own) * size
        assert sum(int(plane.sum()) for plane in storage.planes) == expected
        assert sum(plane.nbytes for plane in storage.planes) == layout.num_bytes(len(owners))
        assert layout.count_slabs(layout.num_bytes(len(owners))) == len(owners)
        assert layout.count_slabs(layout.num_bytes(len(owners)) - 1) == len(owners) - 1


def test_a_stage_without_states_has_none_to_copy():
    mixers = FAMILIES["qwen3.5"]
    layout = lay_out(mixers, split_of([1, 1, 1]), 8, 4, 4)[1]
    storage, *_ = build(mixers[1:2], layout, Shard(0, 1), 8, torch.float32, torch.float32, 4)
    before = [plane.random_().clone() for plane in storage.planes]
    storage.copy_states([(1, 2)])
    assert all(map(torch.equal, storage.planes, before))


def test_states_are_all_read_before_any_is_written_and_other_slabs_stay():
    mixers = FAMILIES["qwen3.5"]
    storage, *_ = build(
        mixers, lay_out(mixers, single_stage(len(mixers)), 8, 4, 4)[0], Shard(0, 1), 8, torch.float32, torch.float32, 4
    )
    views = [view for layer in storage.layers[::2] for view in (layer.conv, layer.recurrent)]
    before = [view.normal_().clone() for view in views]
    storage.copy_states([(1, 2), (2, 1), (2, 4)])
    assert all(torch.equal(view, old[[0, 2, 1, 3, 2]]) for view, old in zip(views, before, strict=True))
