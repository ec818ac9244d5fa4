"""Which part of a dimension each rank of a tensor-parallel group holds. Parts need not be equal."""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

# Matmuls are fastest on widths that fill whole tiles. The first that leaves every rank a unit is used.
ALIGNMENTS = (128, 64, 32, 16, 8, 1)
# Experts are narrow, so they take a finer unit where that makes the widest part, which sets the pace, much narrower.
EXPERT_ALIGNMENTS = (128, 64, 32)
TOLERATED_EXCESS = 1.125

Weights = tuple[int, ...]  # by rank; parts are in proportion to them


class Shard(NamedTuple):
    """Without weights, the parts are as equal as they can be."""

    rank: int
    world_size: int
    weights: Weights = ()
    attention_weights: Weights = ()  # apart, since its heads also divide the cache

    @property
    def group(self) -> list["Shard"]:
        return [self._replace(rank=rank) for rank in range(self.world_size)]

    @property
    def adds_bias(self) -> bool:
        """To a product that is summed over the ranks, as the sum must hold it once."""
        return self.rank == 0

    def attention_heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        return self._replace(weights=self.attention_weights).heads(num_heads, num_kv_heads)

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """The query heads, and the KV heads, each of which serves the same number of them, in order.

        A delta net's key heads serve its value heads in the same way.
        """
        rank, group_size = self.rank, num_heads // num_kv_heads
        if self.world_size <= num_kv_heads:
            kv_heads = apportion(num_kv_heads, self._weights)[rank]
            return scaled(kv_heads, group_size), kv_heads
        # Here the ranks are dealt out to the KV heads, and those of one KV head divide its queries.
        dealt = enumerate(apportion(self.world_size, (1,) * num_kv_heads))
        kv_head, sharers = next(each for each in dealt if rank in each[1])
        within = apportion(group_size, self._weights[sharers.start : sharers.stop])[rank - sharers.start]
        first = kv_head * group_size
        return range(first + within.start, first + within.stop), range(kv_head, kv_head + 1)

    def aligned(self, size: int) -> range:
        return self._in_units(size, next((unit for unit in ALIGNMENTS if size // unit >= self.world_size), 1))

    @lru_cache(maxsize=1024)  # noqa: B019  # a shard is a small value
    def expert_columns(self, size: int) -> range:
        units = [unit for unit in EXPERT_ALIGNMENTS if size // unit >= self.world_size]
        if not units:
            return self.aligned(size)
        widest = {
            unit: max(len(each._in_units(size, unit)) / self._weights[each.rank] for each in self.group)
            for unit in units
        }
        tolerated = TOLERATED_EXCESS * min(widest.values())
        return self._in_units(size, next(unit for unit in units if widest[unit] <= tolerated))

    @property
    def _weights(self) -> Weights:
        return self.weights or (1,) * self.world_size

    def _in_units(self, size: int, unit: int) -> range:
        span = scaled(apportion(size // unit, self._weights)[self.rank], unit)
        return range(span.start, size) if self.rank == self.world_size - 1 else span


WHOLE = Shard(0, 1)


def scaled(span: range, factor: int) -> range:
    """The elements of a span of units, such as heads, that have `factor` elements each."""
    return range(span.start * factor, span.stop * factor)


@lru_cache(maxsize=1024)
def apportion(count: int, weights: Weights) -> tuple[range, ...]:
    """A run for each weight, with one unit at least. The longest for its weight is as short as it can be.

    Of equal weights, the first get the longer runs.
    """
    spare = count - len(weights)
    lengths = [max(int(spare >= 0), max(0, spare) * weight // sum(weights)) for weight in weights]
    for _ in range(count - sum(lengths)):
        lengths[min(range(len(weights)), key=lambda index: (lengths[index] + 1) / weights[index])] += 1
    return tuple(range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0)))
