"""Chooses each rank's stage and shard. Pure.

It reads only the config and the cards' total memory, so every rank makes the same split, and so does a restart.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig, SpeculativeConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.sharding import Shard, apportion
from xpuray_worker.models.split import Part, Split, stage_of
from xpuray_worker.scheduling.balancing import Stages, balance
from xpuray_worker.scheduling.headroom import Headroom

SAME_SIZE = 1.05  # a card counts as a smaller one that it exceeds by no more
WORTHWHILE_GAIN = 1.03  # in cache, for shards that are less even


def choose_split(config: EngineConfig, architecture: Architecture, card_bytes: Sequence[int]) -> Split:
    """`card_bytes` is each rank's memory, and 0 on the CPU."""
    world_size, count = len(card_bytes), config.pipeline_parallel_size
    size, levelled = world_size // count, _level(card_bytes)
    cards = [tuple(levelled[first : first + size]) for first in reversed(range(0, world_size, size))]  # by stage
    check_stages(config, architecture)
    if config.layer_partition:
        layers = _runs(config.layer_partition)
    else:
        layers = apportion(architecture.num_layers, tuple(sum(own) or 1 for own in cards))
    shards = [architecture.shard(0, size)] * count
    is_open = count > 1 and not config.layer_partition
    if all(card_bytes) and (is_open or len(set(levelled)) > 1):
        headroom = Headroom(config, architecture, min(card_bytes))
        shards = [_best_shard(headroom, stage, layers, own) for stage, own in enumerate(cards)]
        if is_open:
            layers = _best_stages(config, architecture, headroom, layers, shards, cards)
    stages = (stage_of(rank, world_size, count) for rank in range(world_size))
    return tuple(_parts(stage, layers, shards[stage])[rank % size] for rank, stage in enumerate(stages))


def check_stages(config: EngineConfig, architecture: Architecture) -> None:
    count, num_layers, partition = config.pipeline_parallel_size, architecture.num_layers, config.layer_partition
    if count > num_layers:
        raise ConfigError(
            f"This model has {num_layers} layers, too few for {count} stages. "
            f"Lower --pipeline-parallel-size to {num_layers} or less."
        )
    if partition is None:
        return
    if len(partition) != count:
        problem = f"has {len(partition)} numbers, and --pipeline-parallel-size is {count}"
    elif min(partition) < 1:
        problem = "leaves a stage without a layer"
    elif sum(partition) != num_layers:
        problem = f"adds up to {sum(partition)} layers, and this model has {num_layers}"
    else:
        return
    example = ",".join(str(len(run)) for run in apportion(num_layers, (1,) * count))
    raise ConfigError(f"VLLM_PP_LAYER_PARTITION {problem}. Unset it, or give each stage's layers, as in {example}.")


def shard_choices(card_bytes: tuple[int, ...]) -> Iterator[Shard]:
    """The more even first. None gives a card more than its share by memory, as that would slow every step."""
    size = len(card_bytes)
    yield Shard(0, size)
    if len(set(card_bytes)) > 1:
        yield Shard(0, size, attention_weights=card_bytes)
        yield Shard(0, size, weights=card_bytes)
        yield Shard(0, size, card_bytes, card_bytes)


def _level(card_bytes: Sequence[int]) -> list[int]:
    levels: list[int] = []
    for size in sorted(card_bytes):
        if not levels or size > SAME_SIZE * levels[-1]:
            levels.append(size)
    return [max(level for level in levels if level <= size) for size in card_bytes]


def _runs(lengths: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0)))


def _parts(stage: int, layers: Sequence[range], shard: Shard) -> list[Part]:
    return [Part(stage, layers[stage], own, stage == len(layers) - 1) for own in shard.group]


def _best_shard(headroom: Headroom, stage: int, layers: Sequence[range], cards: tuple[int, ...]) -> Shard:
    choices = list(shard_choices(cards))
    held = [headroom.of_stage(_parts(stage, layers, each), cards)(layers[stage]) for each in choices]
    enough = min(max(held), max(held) / WORTHWHILE_GAIN)
    return next(each for each, contexts in zip(choices, held, strict=True) if contexts >= enough)


def _best_stages(
    config: EngineConfig,
    architecture: Architecture,
    headroom: Headroom,
    proportional: Sequence[range],
    shards: list[Shard],
    cards: list[tuple[int, ...]],
) -> tuple[range, ...]:
    parts = [_parts(stage, proportional, shard) for stage, shard in enumerate(shards)]
    *memories, last = (sum(own) for own in cards)
    # What else the last stage holds counts only against a larger card, so equal cards start from equal stages.
    memories.append(max(last - headroom.last_stage_bytes(parts[-1]), min(last, *memories)))

    def search(headroom: Headroom) -> Stages:
        stages = [headroom.of_stage(*each) for each in zip(parts, cards, strict=True)]
        return balance(architecture.num_layers, stages, memories)

    best = search(headroom)
    if best.contexts < 1 and config.max_model_len != AUTO_LENGTH:  # speculation gives way to the context
        plain = config.replace(speculative_config=SpeculativeConfig(method="none"))
        best = search(Headroom(plain, architecture, min(map(min, cards))))
    return _runs(best.lengths)
