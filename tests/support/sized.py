"""Ranks on paper, with 16-bit weights and so much memory free."""

from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.cache_size import RankMemory, Sizer, cache_layouts

MIB, GIB = 1 << 20, 1 << 30


def ranks_with(config, architecture, limits, free_bytes, total_bytes):
    split = single_stage(architecture.num_layers, len(free_bytes))
    layouts = cache_layouts(config, [architecture], limits, 2, split, total_bytes)
    return [
        RankMemory(part, own, total_bytes, free) for part, own, free in zip(split, layouts, free_bytes, strict=True)
    ]


def sizer_for(config, architecture, limits, free_bytes, total_bytes):
    return Sizer(config, architecture, 2, ranks_with(config, architecture, limits, free_bytes, total_bytes))
