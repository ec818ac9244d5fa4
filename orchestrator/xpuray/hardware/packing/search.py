"""Finds a place for every rank of every model. Pure.

The largest model chooses first, and the others keep off its cards if they can. If a choice leads nowhere, the next is
tried, so what can fit does. A stage's ranks are on one host, and a model has at most one rank on a card.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, groupby

from xpuray.hardware.packing.growing import grow
from xpuray.hardware.packing.records import Assignment, Needs, Packing, Place, Share
from xpuray_worker.config import ConfigError

MAX_TRIES = 50_000  # about a second


class NoRoomError(ConfigError):
    """The models do not fit together."""


class _GaveUpError(Exception):
    pass


def pack(places: Sequence[Place], models: Sequence[Needs]) -> Packing:
    """Raises a `NoRoomError` that names the first model that does not fit beside the larger ones."""
    ordered = sorted(models, key=lambda each: (-each.least_bytes * each.world_size, -each.num_replicas))
    # Models take turns only if they must, and each gets all that it wants if all can.
    for take_turns in dict.fromkeys([False, any(each.on_demand for each in models)]):
        for is_generous in dict.fromkeys([any(each.wanted_bytes > each.least_bytes for each in models), False]):
            with suppress(_GaveUpError):
                if found := _Search(places, ordered, take_turns=take_turns, is_generous=is_generous).run():
                    return grow(Packing(tuple(places), {each.name: found[each.name] for each in models}))
    raise NoRoomError(_explain(places, ordered))


@dataclass(frozen=True)
class _Load:
    """Of one place."""

    resident_bytes: int = 0
    turn_bytes: int = 0  # of the largest of the models that take turns
    own_bytes: int = 0  # of the model that is being placed
    all_bytes: int = 0
    largest_bytes: int = 0  # that any of its models has in all

    @property
    def what_counts(self) -> tuple[int, int, int]:
        return self.resident_bytes, self.turn_bytes, self.own_bytes


class _Search:
    def __init__(
        self, places: Sequence[Place], models: Sequence[Needs], *, take_turns: bool, is_generous: bool
    ) -> None:
        self._places, self._models = places, models
        self._take_turns, self._is_generous = take_turns, is_generous
        # What must be on one host: a stage on cards, or a replica on the CPU.
        self._steps = [
            each for each in models for _ in range(each.num_replicas * (1 if each.on_cpu else each.num_stages))
        ]
        self._dead_ends: set[object] = set()
        self._num_tries = 0

    def run(self) -> dict[str, Assignment] | None:
        chosen: list[tuple[int, ...]] = []
        stack = [self._choices([], [_Load()] * len(self._places))]
        while stack:
            if (choice := next(stack[-1], None)) is None:
                stack.pop()
                del chosen[-1:]
                continue
            chosen.append(choice[0])
            if len(chosen) == len(self._steps):
                return {each.name: self._assignment(each, chosen) for each in self._models}
            stack.append(self._choices(list(chosen), choice[1]))
        return None

    def _choices(
        self, chosen: list[tuple[int, ...]], loads: list[_Load]
    ) -> Iterator[tuple[tuple[int, ...], list[_Load]]]:
        """For the next step, the best first: the numbers of its places, and the loads that follow."""
        step, places = len(chosen), self._places
        needs = self._steps[step]
        if step and self._steps[step - 1] is not needs:
            loads = [replace(load, own_bytes=0) for load in loads]
        kinds = [(each.host, each.is_cpu, each.memory_bytes, *loads[at].what_counts) for at, each in enumerate(places)]
        if (state := (step, *sorted(kinds))) in self._dead_ends:
            return
        self._dead_ends.add(state)  # it is met again only if it led nowhere
        after = {at: load for at, each in enumerate(places) if (load := self._with(needs, each, loads[at]))}
        is_later_stage = not needs.on_cpu and (step - self._steps.index(needs)) % needs.num_stages > 0
        home = places[chosen[-1][0]].host if is_later_stage else None

        def cost(at: int) -> tuple[int, int]:
            return loads[at].largest_bytes, loads[at].all_bytes - places[at].memory_bytes

        size = 1 if needs.on_cpu else needs.stage_size
        by_host = groupby(sorted(after, key=lambda at: (places[at].host, cost(at))), lambda at: places[at].host)
        hosts = [numbers for _, own in by_host if len(numbers := list(own)) >= size]
        hosts.sort(key=lambda own: (cost(own[size - 1]), min(own)))
        # A pipeline stays on one host if it can.
        for numbers in sorted(hosts, key=lambda own: (places[own[0]].host != home, len(own) < needs.world_size)):
            for choice in combinations(numbers, size):
                self._num_tries += 1
                if self._num_tries > MAX_TRIES:
                    raise _GaveUpError
                yield tuple(sorted(choice)), [after[at] if at in choice else load for at, load in enumerate(loads)]

    def _with(self, needs: Needs, place: Place, load: _Load) -> _Load | None:
        """None if it cannot go there."""
        if place.is_cpu != needs.on_cpu or (load.own_bytes and not place.is_cpu):
            return None
        rank_bytes = needs.bytes_on(place, is_generous=self._is_generous)
        num_bytes = rank_bytes * (needs.world_size if place.is_cpu else 1)
        own_bytes, takes_turns = load.own_bytes + num_bytes, needs.on_demand and self._take_turns
        after = _Load(
            load.resident_bytes + num_bytes * (not takes_turns),
            max(load.turn_bytes, own_bytes * takes_turns),
            own_bytes,
            load.all_bytes + num_bytes,
            max(load.largest_bytes, rank_bytes * needs.world_size),
        )
        return after if after.resident_bytes + after.turn_bytes <= place.memory_bytes else None

    def _assignment(self, needs: Needs, chosen: list[tuple[int, ...]]) -> Assignment:
        own = [choice for each, choice in zip(self._steps, chosen, strict=True) if each is needs]
        count = len(own) // needs.num_replicas
        hosts, replicas = [each.host for each in self._places], []
        for first in range(0, len(own), count):
            # Rank 0 is in the last stage, and on the earliest host. The first of all has the replica that it talks to.
            stages = sorted(own[first : first + count], key=lambda stage: (hosts.index(hosts[stage[0]]), -stage[0]))
            places = [self._places[at] for stage in stages for at in stage]
            shares = tuple(Share(each, needs.bytes_on(each, is_generous=self._is_generous)) for each in places)
            replicas.append(shares * needs.world_size if needs.on_cpu else shares)
        return Assignment(needs, tuple(replicas))


def _explain(places: Sequence[Place], ordered: Sequence[Needs]) -> str:
    def fit(models: Sequence[Needs]) -> bool:
        return _Search(places, models, take_turns=True, is_generous=False).run() is not None

    try:
        if alone := next((each for each in ordered if not fit([each])), None):
            return _too_large(places, alone)
        count = next(count for count in range(2, len(ordered) + 1) if not fit(ordered[:count]))
    except _GaveUpError:
        return f"No way to fit these {len(ordered)} models was found in {MAX_TRIES:,} tries. Serve fewer, or add cards."
    *placed, last = ordered[:count]
    others = [each for each in placed if each.on_cpu == last.on_cpu]
    sizes = ", ".join(f"{each.name} ({_size(places, each)})" for each in others)
    ways = ["Lower max_model_len or max_num_seqs", "use narrower weights"]
    if any(each.card_share is not None for each in (*others, last)):
        ways.append("lower an entry's gpu_memory_utilization")
    if not all(each.on_demand for each in (*others, last)):
        ways.append("let some take turns with `on_demand: true`")
    more = "raise cpu_memory_limit" if last.on_cpu else "give a small one `device: cpu`"
    return (
        f"{last.name} needs {_size(places, last)}, which is not left beside {sizes} {_offer(places, last)}. "
        f"{', '.join(ways)}, or {more}."
    )


def _too_large(places: Sequence[Place], needs: Needs) -> str:
    num_cards = needs.world_size * needs.num_replicas
    if needs.on_cpu:
        way_out = "Lower max_model_len, use narrower weights, or raise cpu_memory_limit"
    elif num_cards > sum(not each.is_cpu for each in places):
        way_out = "Lower tensor_parallel_size, pipeline_parallel_size or data_parallel_size"
    elif sum(not each.is_cpu and needs.bytes_on(each) <= each.memory_bytes for each in places) >= num_cards:
        way_out = "A stage must be on one host: use pipeline_parallel_size in place of some tensor_parallel_size"
    else:
        way_out = "Lower max_model_len, use narrower weights, or raise tensor_parallel_size"
    return f"{needs.name} needs {_size(places, needs)}, and does not fit even alone {_offer(places, needs)}. {way_out}."


def _size(places: Sequence[Place], needs: Needs) -> str:
    own = [needs.bytes_on(each) for each in places if each.is_cpu == needs.on_cpu]
    num_bytes, count = min(own, default=needs.least_bytes), needs.world_size * needs.num_replicas
    if needs.on_cpu or count == 1:
        return f"{count * num_bytes / 2**30:.1f} GiB"
    return f"{num_bytes / 2**30:.1f} GiB on each of {count} cards"


def _offer(places: Sequence[Place], needs: Needs) -> str:
    sizes = [f"{each.memory_bytes / 2**30:.1f}" for each in places if each.is_cpu == needs.on_cpu]
    if needs.on_cpu:
        return f"in {' and '.join(sizes) or 0} GiB of host memory"
    counted = (f"{sizes.count(size)} x {size} GiB" for size in dict.fromkeys(sizes))
    return f"on the free cards ({', '.join(counted) or 'none'})"
