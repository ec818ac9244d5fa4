"""Chooses each rank's stage and shard. Pure."""

from collections.abc import Sequence

from xpuray_worker.config import EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.split import Part, Split, stage_of


def choose_split(config: EngineConfig, architecture: Architecture, card_bytes: Sequence[int]) -> Split:
    """`card_bytes` is each rank's memory, and 0 on the CPU."""
    world_size, count = len(card_bytes), config.pipeline_parallel_size
    bounds = [-(-architecture.num_layers * stage // count) for stage in range(count + 1)]
    size, stages = world_size // count, [stage_of(rank, world_size, count) for rank in range(world_size)]
    return tuple(
        Part(stage, range(*bounds[stage : stage + 2]), architecture.shard(rank % size, size), stage == count - 1)
        for rank, stage in enumerate(stages)
    )
