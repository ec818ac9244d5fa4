"""The ways to spread a model over some cards: shards, stages and replicas. Pure."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xpuray.config.settings import MAX_REPLICAS, Settings
from xpuray.hardware.cards import group_by_model
from xpuray.hardware.planning.hardware import Hardware, Product
from xpuray_worker.config import ConfigError
from xpuray_worker.models import Architecture

USUAL_MOST_CARDS = 8  # every TP size up to this is tried; above it, those that use all of the cards


class Layout(NamedTuple):
    cards: tuple[Product, ...]  # of one replica, by rank
    num_stages: int
    num_replicas: int = 1

    @property
    def stage_size(self) -> int:
        return len(self.cards) // self.num_stages

    @property
    def num_cards(self) -> int:
        return len(self.cards) * self.num_replicas


def by_rank(cards: Sequence[Product], num_stages: int) -> tuple[Product, ...]:
    """As the server deals out the cards of one host, which are in the order of their numbers."""
    if num_stages == 1:
        return tuple(cards)
    stages = group_by_model([card.name for card in cards], len(cards) // num_stages)
    return tuple(cards[place] for stage in reversed(stages) for place in stage)


def can_split(architecture: Architecture, stage_size: int, num_stages: int) -> bool:
    try:
        architecture.shard(0, stage_size)
    except ConfigError:
        return False
    return num_stages <= architecture.num_layers


def list_layouts(
    settings: Settings, architecture: Architecture, hardware: Hardware, *, with_pipelines: bool
) -> list[Layout]:
    """Those that keep the sizes that `settings` states, the smaller groups first."""
    size, stages, replicas = settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.data_parallel_size
    given, count = settings.model_fields_set, hardware.count
    if hardware.product.kind == "cpu":
        if replicas > 1:
            raise ConfigError("A plan for the CPU is for one replica. Leave --data-parallel-size out.")
        return [Layout(hardware.cards * size * stages, stages)]
    if count is not None and size * stages * replicas > count:
        raise ConfigError(
            f"{size * stages * replicas} cards are needed, and the plan has {count}. "
            f"Lower {settings.size_flags} or --data-parallel-size, or name more with --cards."
        )
    most = max(USUAL_MOST_CARDS, size * stages) if count is None else count // replicas
    sizes = [size] if "tensor_parallel_size" in given else _usual(most // stages)
    shapes = [(each, stages) for each in sizes if each == size or can_split(architecture, each, stages)]
    if with_pipelines and "pipeline_parallel_size" not in given:
        shapes += [
            (each, depth)
            for each in sizes
            for depth in range(2, min(most // each, USUAL_MOST_CARDS) + 1)
            if _is_worth_trying(each * depth, most, hardware) and can_split(architecture, each, depth)
        ]
    layouts: list[Layout] = []
    for each, depth in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape[1])):
        is_free = count is not None and "data_parallel_size" not in given
        counts = range(1, min(most // (each * depth), MAX_REPLICAS) + 1) if is_free else [replicas]
        layouts += _replicated(hardware, each * depth, depth, counts)
    return layouts


def _usual(most: int) -> list[int]:
    return [each for each in range(1, most + 1) if each <= USUAL_MOST_CARDS or most % each == 0]


def _is_worth_trying(world_size: int, most: int, hardware: Hardware) -> bool:
    """A pipeline that leaves at most one card idle, or all the cards that are less than its own."""
    if most % world_size <= 1:
        return world_size <= 2 * USUAL_MOST_CARDS
    return hardware.is_mixed and world_size == hardware.cards.count(hardware.cards[hardware.best(1)[0]])


def _replicated(hardware: Hardware, world_size: int, num_stages: int, counts: Sequence[int]) -> Iterator[Layout]:
    """A replica may get any of the server's cards, so it counts as having the least of them.

    Of the counts for which those are the same, the highest is taken.
    """
    most_replicas = {}
    for count in counts:
        better = set(hardware.best(world_size * (count - 1)))
        least = [place for place in hardware.best(world_size * count) if place not in better]
        most_replicas[by_rank(hardware.at(least), num_stages)] = count
    return (Layout(cards, num_stages, count) for cards, count in most_replicas.items())
