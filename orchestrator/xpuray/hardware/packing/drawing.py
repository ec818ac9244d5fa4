"""A server's plan as text and as data: the cards, and what sits on each. Pure."""

from typing import Any

from xpuray.escaping import harmless
from xpuray.hardware.packing.planning import ServerPlan
from xpuray.hardware.packing.records import Packing, Place
from xpuray.hardware.planning.tables import table, wrapped

BAR_WIDTH = 24


def draw(plan: ServerPlan) -> str:
    packing, lines = plan.packing, []
    has_hosts = len({place.host for place in packing.places}) > 1
    rows = {place: _rows(packing, place) for place in packing.places}
    cells = iter(table([row for own in rows.values() for row in own], left=(0, 1, 3)))
    for place, own in rows.items():
        if own or not place.is_cpu:
            title = "CPU" if place.is_cpu else f"{place.card}, {place.product}"
            lines.append(f"{title}{f' on {place.host}' * has_hosts}, {_gib(place.memory_bytes)} GiB")
            lines += [f"  {next(cells)}" for _ in own] or ["  unused"]
    figures = [["Model", "Needs GiB", "Weights GiB", "Cache GiB", "Cache tokens", "Context"]]
    for name, each in plan.forecasts.items():
        sizes = (packing.assignments[name].needs.least_bytes, each.weight_bytes, each.cache_bytes)
        counts = (each.capacity.cache_tokens, each.capacity.max_model_len)
        figures.append([harmless(name), *map(_gib, sizes), *(f"{count:,}" for count in counts)])
    return "\n".join([*lines, "", *table(figures, left=(0,)), "", *wrapped(_notes(plan))])


def as_data(plan: ServerPlan) -> dict[str, Any]:
    packing = plan.packing
    places = [
        {
            "host": place.host,
            "card": place.card,
            "product": place.product,
            "memory_bytes": place.memory_bytes,
            "models": _held_on(packing, place),
        }
        for place in packing.places
    ]
    models = [
        {
            "model": name,
            "replicas": [
                [{"host": each.place.host, "card": each.place.card} for each in replica] for replica in own.replicas
            ],
            "least_bytes": own.needs.least_bytes,
            "on_demand": own.needs.on_demand,
            "takes_turns": packing.takes_turns(name),
            "displaces": packing.displaces(name),
            **vars(plan.forecasts[name]),
            "cache_tokens": plan.forecasts[name].capacity.cache_tokens,
        }
        for name, own in packing.assignments.items()
    ]
    return {"problem": None, "places": places, "models": models}


def _held_on(packing: Packing, place: Place) -> dict[str, int]:
    return {
        name: place.memory_bytes if _is_whole(packing, name, place) else num_bytes
        for name, num_bytes in packing.held_on(place).items()
    }


def _is_whole(packing: Packing, name: str, place: Place) -> bool:
    return any(
        packing.has_whole_cards(name, index) and any(share.place == place for share in replica)
        for index, replica in enumerate(packing.assignments[name].replicas)
    )


def _rows(packing: Packing, place: Place) -> list[list[str]]:
    """Each bar starts where the last ended, but those that take turns all start at the same point."""
    rows, start = [], 0
    held = _held_on(packing, place)
    for name in sorted(held, key=lambda name: (packing.takes_turns(name), -held[name])):
        own, width = packing.assignments[name], max(1, round(BAR_WIDTH * held[name] / place.memory_bytes))
        first = min(round(BAR_WIDTH * start / place.memory_bytes), BAR_WIDTH - width)
        remarks = [
            *([] if place.is_cpu else _ranks(packing, name, place)),
            *(["takes turns" if packing.takes_turns(name) else "on demand"] * own.needs.on_demand),
        ]
        bar = ("." * first + "#" * width).ljust(BAR_WIDTH, ".")
        rows.append([f"[{bar}]", harmless(name), f"{_gib(held[name])} GiB", ", ".join(remarks)])
        start += held[name] * (not packing.takes_turns(name))
    return rows


def _ranks(packing: Packing, name: str, place: Place) -> list[str]:
    replicas = packing.assignments[name].replicas
    index, rank = next(
        (index, rank) for index, own in enumerate(replicas) for rank, share in enumerate(own) if share.place == place
    )
    return [f"replica {index}"] * (len(replicas) > 1) + [f"rank {rank}"] * (len(replicas[0]) > 1)


def _notes(plan: ServerPlan) -> list[str]:
    notes = ["The table is for one rank. What a model needs includes its runtime, a step and one full context."]
    for name, forecast in plan.forecasts.items():
        if rivals := plan.packing.displaces(name):
            notes.append(f"{name} displaces {', '.join(rivals)}.")
        elif plan.packing.takes_turns(name):
            notes.append(f"{name} fits beside any one of the other on-demand models, but not beside all.")
        notes += [f"{name}: {fallback}" for fallback in forecast.fallbacks]
    return [harmless(note) for note in notes]


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f}"
