import random
from collections import Counter
from itertools import combinations, product

import pytest

from xpuray.hardware.packing.records import Needs, Place
from xpuray.hardware.packing.search import NoRoomError, pack

GIB = 2**30


def cards(*sizes, host="a"):
    return [Place(host, f"xpu:{index}", size * GIB, "card") for index, size in enumerate(sizes)]


def fixed(name, gib, **more):
    return Needs(name, gib * GIB, most_bytes=gib * GIB, **more)


def cards_of(packing, name):
    return [share.place.card for share in packing.assignments[name].shares]


def made_up(rng):
    places = []
    for host in "ab"[: rng.randint(1, 2)]:
        places += cards(*rng.choices([12, 16, 24, 32], k=rng.randint(1, 3)), host=host)
        places.append(Place(host, None, rng.randint(8, 40) * GIB))
    models = []
    for index in range(rng.randint(2, 5)):
        least, on_cpu = rng.randint(GIB, rng.choice([4, 12, 22]) * GIB), rng.random() < 0.2
        wanted = least + rng.choice([0, 0, 3 * GIB])
        shape = rng.choice([(1, 1, 1)] * 5 + [(2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 1, 2), (2, 2, 1)])
        share = rng.choice([0.3, 0.5]) if not on_cpu and rng.random() < 0.15 else None
        most = rng.choice([None, None, wanted, wanted + 2 * GIB])
        models.append(Needs(f"m{index}", least, wanted, most, share, *shape, on_cpu, rng.random() < 0.4))
    return places, models


def ways_to_place(needs, places):
    """Each as the bytes that it takes of every place."""

    def size(place):
        return max(needs.least_bytes, int((needs.card_share or 0) * place.memory_bytes))

    if needs.on_cpu:
        hosts = [place for place in places if place.card is None]
        choices = [chosen * needs.world_size for chosen in product(hosts, repeat=needs.num_replicas)]
    else:
        choices = [
            chosen
            for chosen in combinations([each for each in places if each.card], needs.world_size * needs.num_replicas)
            if all(count % needs.stage_size == 0 for count in Counter(each.host for each in chosen).values())
        ]
    return [{place: chosen.count(place) * size(place) for place in chosen} for chosen in choices]


def can_fit(places, models, at_once):
    """Tries every way, with the resident models beside each of the sets in `at_once`."""
    resident = {each.name for each in models if not each.on_demand}
    return any(
        all(
            sum(way.get(place, 0) for each, way in zip(models, ways, strict=True) if each.name in resident | loaded)
            <= place.memory_bytes
            for loaded in at_once
            for place in places
        )
        for ways in product(*(ways_to_place(each, places) for each in models))
    )


def is_within(packing, loaded):
    held = Counter()
    for name, own in packing.assignments.items():
        for replica in own.replicas if name in loaded or not own.needs.on_demand else ():
            for share in replica:
                held[share.place] += share.num_bytes
    return all(num_bytes <= place.memory_bytes for place, num_bytes in held.items())


def check_shape(needs, replicas):
    assert [len(replica) for replica in replicas] == [needs.world_size] * needs.num_replicas
    shares = [share for replica in replicas for share in replica]
    assert all((share.place.card is None) == needs.on_cpu and share.num_bytes >= needs.least_bytes for share in shares)
    assert needs.on_cpu or len({share.place for share in shares}) == len(shares)
    for first in range(0, len(shares), needs.stage_size):
        assert len({share.place.host for share in shares[first : first + needs.stage_size]}) == 1
    if needs.most_bytes and not needs.card_share:
        assert all(share.num_bytes <= needs.most_bytes for share in shares)


@pytest.mark.parametrize("seeds", [range(250), pytest.param(range(250, 5000), marks=pytest.mark.slow)], ids=len)
def test_nothing_is_overcommitted_and_what_can_fit_does(seeds):
    outcomes = Counter()
    for seed in seeds:
        places, models = made_up(random.Random(seed))
        on_demand = [each.name for each in models if each.on_demand]
        if not can_fit(places, models, [set(), *({name} for name in on_demand)]):
            with pytest.raises(NoRoomError):
                pack(places, models)
            outcomes["refused"] += 1
            continue
        packing = pack(places, models)
        for each in models:
            check_shape(each, packing.assignments[each.name].replicas)
        for count in range(len(on_demand) + 1):
            for loaded in combinations(on_demand, count):
                assert packing.fits(loaded) == is_within(packing, loaded), seed
                assert packing.fits(loaded) or count > 1, seed
        assert packing.fits(on_demand) == can_fit(places, models, [set(on_demand)]), seed
        outcomes["together" if packing.fits(on_demand) else "in turns"] += 1
    assert len(outcomes) == 3


def test_a_large_model_gets_whole_cards_and_small_ones_share_the_rest():
    models = [fixed("embedder", 2), Needs("small", 6 * GIB), Needs("large", 18 * GIB, stage_size=2), fixed("ranker", 3)]
    packing = pack(cards(24, 24, 24), models)
    assert cards_of(packing, "large") == ["xpu:0", "xpu:1"] and packing.has_whole_cards("large", 0)
    assert packing.held_on(packing.places[2]) == pytest.approx(
        {"embedder": 2 * GIB, "small": 19 * GIB, "ranker": 3 * GIB}
    )
    assert not packing.has_whole_cards("small", 0)


@pytest.mark.parametrize(("num_stages", "ranks"), [(2, ["b xpu:1", "b xpu:0"]), (3, ["a xpu:0", "b xpu:1", "b xpu:0"])])
def test_a_pipeline_stays_on_one_host_or_has_rank_0_on_the_first(num_stages, ranks):
    packing = pack(cards(24) + cards(24, 24, host="b"), [fixed("m", 20, num_stages=num_stages)])
    assert [f"{each.place.host} {each.place.card}" for each in packing.assignments["m"].shares] == ranks


def test_a_drafter_comes_before_another_models_larger_cache():
    models = [Needs("large", 12 * GIB, 17 * GIB), Needs("small", 6 * GIB), Needs("other", GIB, 9 * GIB)]
    assert pack(cards(24), models).held_on(*cards(24)) == {"large": 17 * GIB, "small": 6 * GIB, "other": GIB}


def test_large_on_demand_models_displace_each_other_and_leave_a_small_one_loaded():
    models = [Needs("a", 15 * GIB, on_demand=True), Needs("b", 14 * GIB, on_demand=True), fixed("c", 2, on_demand=True)]
    packing = pack(cards(24), models)
    assert [packing.displaces(name) for name in "abc"] == [["b"], ["a"], []]
    assert packing.held_on(*cards(24)) == pytest.approx({"a": 22 * GIB, "b": 22 * GIB, "c": 2 * GIB})


def test_the_models_that_keep_a_cache_in_host_memory_divide_it():
    models = [Needs("a", 20 * GIB, stage_size=2, has_host_cache=True), Needs("b", 9 * GIB, has_host_cache=True)]
    packing = pack(cards(24, 24, 16), [*models, fixed("c", 4)])
    assert [packing.part_of_host_cache(name, "a") for name in "abc"] == pytest.approx([0.8, 0.2, 0])


@pytest.mark.parametrize(
    ("places", "models", "words"),
    [
        (cards(24), [fixed("a", 15), fixed("b", 14)], r"b needs 14.0 GiB.*beside a \(15.0 GiB\).*on_demand: true"),
        (cards(24), [fixed("a", 2), fixed("b", 30)], "b needs 30.0 GiB.*even alone.*raise tensor_parallel_size"),
        (cards(24), [fixed("a", 2, stage_size=2)], "each of 2 cards.*Lower tensor_parallel_size"),
        (cards(24) + cards(24, host="b"), [fixed("a", 2, stage_size=2)], "A stage must be on one host"),
        ([Place("a", None, 3 * GIB)], [fixed(name, 2, on_cpu=True) for name in "ab"], "raise cpu_memory_limit"),
    ],
)
def test_a_refusal_names_the_model_and_the_way_out(places, models, words):
    with pytest.raises(NoRoomError, match=words):
        pack(places, models)


@pytest.mark.slow
def test_a_search_that_would_take_too_long_ends():
    models = [Needs(f"m{index}", 7 * GIB + index * 2**20) for index in range(25)]
    with pytest.raises(NoRoomError, match="tries"):
        pack(cards(*[24] * 8), models)
