"""Splits that are made by hand, and ranks on the CPU that pass for cards of different sizes."""

from itertools import accumulate, pairwise

from xpuray_worker.device import Device
from xpuray_worker.engine import rank, startup
from xpuray_worker.models.sharding import WHOLE, Shard
from xpuray_worker.models.split import Part
from xpuray_worker.scheduling import splitting


def split_of(lengths, shards=None):
    """From each stage's number of layers, and one of its shards."""
    runs = [range(*bounds) for bounds in pairwise(accumulate(lengths, initial=0))]
    shards, last = shards or [WHOLE] * len(runs), len(runs) - 1
    return tuple(Part(at, runs[at], own, at == last) for at in range(last, -1, -1) for own in shards[at].group)


def random_split(rng, num_layers, size):
    def weights():
        return tuple(rng.randint(1, 4) for _ in range(size * rng.randint(0, 1)))

    cuts = sorted(rng.sample(range(1, num_layers), rng.randint(0, min(3, num_layers - 1))))
    lengths = [stop - start for start, stop in pairwise((0, *cuts, num_layers))]
    return split_of(lengths, [Shard(0, size, weights(), weights()) for _ in lengths])


def on_cards(gib, then=None, *, has_choice=False):
    """A `prepare`. A tiny model's weights gain nothing from uneven shards, so by default it is given no others."""
    serve = rank._serve

    def serve_on_card(config, wiring, *rest):
        Device.memory_bytes = gib[wiring.rank] << 30
        serve(config, wiring, *rest)

    def uneven_split(*arguments):
        split = splitting.choose_split(*arguments)
        assert len(set(split[0].shard.weights or split[0].shard.attention_weights)) > 1
        return split

    rank._serve, startup.choose_split = serve_on_card, uneven_split
    if not has_choice:
        splitting.shard_choices = lambda cards: [Shard(0, len(cards), cards, cards)]
    if then:
        then()
