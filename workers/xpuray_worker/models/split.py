"""Which part of a model each rank of a group holds: a stage of its layers, and a shard of each of them.

Rank 0 plans and samples, so it belongs to the last stage, and the ranks of earlier stages have higher numbers. The last
stage also holds the embedding, the head and the drafter.
"""

from typing import NamedTuple

from xpuray_worker.models.sharding import Shard


class Part(NamedTuple):
    stage: int
    layers: range
    shard: Shard
    is_last: bool  # whether its stage is


Split = tuple[Part, ...]  # by rank


def single_stage(num_layers: int, world_size: int = 1) -> Split:
    """With equal shards."""
    return tuple(Part(0, range(num_layers), shard, True) for shard in Shard(0, world_size).group)


def stage_of(rank: int, world_size: int, num_stages: int) -> int:
    return num_stages - 1 - rank // (world_size // num_stages)


def stages_of(split: Split) -> list[range]:
    """The layers of each."""
    return [part.layers for part in reversed(split) if part.shard.rank == 0]
