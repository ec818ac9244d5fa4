"""Hands what is left of each place to the models that have a cache to put in it. Pure."""

from collections.abc import Iterator
from dataclasses import replace

from xpuray.hardware.packing.records import Packing, Place, Share


def grow(packing: Packing) -> Packing:
    """First to those that lack what they want, the largest first. Then to all, in proportion to their sizes.

    All of a model's ranks grow alike, since the one with the least sets the size of the cache.
    """
    crowds = [(place, crowd) for place in packing.places for crowd in _crowds(packing, place)]
    growing = [name for name, each in packing.assignments.items() if each.needs.card_share is None]
    for name in sorted(growing, key=lambda name: -_rank_bytes(packing, name)):
        lacking = packing.assignments[name].needs.wanted_bytes - _rank_bytes(packing, name)
        if 0 < lacking <= _room(packing, crowds, {name: 1})[name]:
            packing = _raised(packing, {name: lacking})
    while growing:  # each round fills a place, or gives a model all that it can use
        weights = {name: packing.assignments[name].needs.least_bytes for name in growing}
        room = _room(packing, crowds, weights)
        least = min(room.values())
        packing = _raised(packing, {name: int(least * weight) for name, weight in weights.items()})
        growing = [name for name in growing if room[name] > least]
    return packing


def _crowds(packing: Packing, place: Place) -> Iterator[set[str]]:
    """Models that fit there together, and should still when they have grown. Each is in at least one."""
    held = packing.held_on(place)
    resident = {name for name in held if not packing.assignments[name].needs.on_demand}
    yield resident
    others = sorted((name for name in held if name not in resident), key=held.__getitem__)
    for first in others:
        crowd = resident | {first}
        for name in others:
            if sum(held[each] for each in crowd | {name}) <= place.memory_bytes:
                crowd.add(name)
        yield crowd


def _room(packing: Packing, crowds: list[tuple[Place, set[str]]], weights: dict[str, int]) -> dict[str, float]:
    """How many times its weight each model's ranks could gain, if all of these gained as many times theirs."""
    room = {}
    for name, weight in weights.items():
        most = packing.assignments[name].needs.most_bytes
        room[name] = float("inf") if most is None else max(0, most - _rank_bytes(packing, name)) / weight
    for place, crowd in crowds:
        if gaining := crowd & weights.keys():
            shares = [
                (name, each) for name in crowd for each in packing.assignments[name].shares if each.place == place
            ]
            left = place.memory_bytes - sum(each.num_bytes for _, each in shares)
            times = left / sum(weights.get(name, 0) for name, _ in shares)
            room |= {name: min(room[name], times) for name in gaining}
    return room


def _rank_bytes(packing: Packing, name: str) -> int:
    return packing.assignments[name].replicas[0][0].num_bytes


def _raised(packing: Packing, gains: dict[str, int]) -> Packing:
    assignments = dict(packing.assignments)
    for name, gain in gains.items():
        replicas = (
            tuple(Share(each.place, each.num_bytes + gain) for each in replica)
            for replica in assignments[name].replicas
        )
        assignments[name] = replace(assignments[name], replicas=tuple(replicas))
    return replace(packing, assignments=assignments)
