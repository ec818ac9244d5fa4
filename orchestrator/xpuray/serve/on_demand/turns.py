"""Which on-demand model is loaded when, and which request goes on. Pure: the caller has the clock and does the I/O.

Models get room in the order of their oldest waiting request. One that is in the way keeps serving through its turn,
then takes no new requests, and is unloaded when its open ones have ended.
"""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass, field
from typing import Literal

from xpuray.errors import OverloadedError
from xpuray.serve.on_demand.messages import Order, Presence
from xpuray.supervision.recovery import LONGEST_DELAY_ON_THE_CPU_S
from xpuray.supervision.restarts import RestartPolicy

MAX_WAITING = 256  # for one model
WAIT_S = 900.0
SHORTEST_TURN_S = 30.0
TURN_TO_LOAD_RATIO = 2.0  # so under contention at most a third of the time goes into loading
IDLE_S = 2.0  # a model that has had no request for this long gives up the rest of its turn
RETRY_S = 1.0
FIRST_BACK_OFF_S, LONGEST_BACK_OFF_S = 10.0, 600.0

Fits = Callable[[Set[str]], bool]  # whether these models may be loaded at once
Phase = Literal["unknown", "unloaded", "loading", "loaded", "unloading", "stuck"]


@dataclass(frozen=True)
class Ticket:
    """One request."""

    number: int
    model: str
    deadline_s: float


@dataclass
class Step:
    admitted: list[Ticket] = field(default_factory=list)
    refused: list[tuple[Ticket, str]] = field(default_factory=list)
    orders: list[tuple[str, Order]] = field(default_factory=list)  # each is to be answered by `settle`


@dataclass
class _Model:
    phase: Phase = "unknown"
    is_asked: bool = False  # an order is under way
    waiting: set[Ticket] = field(default_factory=set)
    open: set[Ticket] = field(default_factory=set)
    ordered_s: float = 0.0
    used_s: float = 0.0
    stays_until_s: float = 0.0  # even when idle, which spaces the swaps
    turn_ends_s: float = 0.0
    back_off_s: float = 0.0
    retry_at_s: float = 0.0
    error: str | None = None
    stuck_replica: str | None = None  # only this one can tell that the rank has ended


class Turns:
    """Each model starts as unknown, and counts as holding its room until its replica has said otherwise."""

    def __init__(self, names: Iterable[str], fits: Fits, on_cpu: Collection[str] = (), time_scale: float = 1.0) -> None:
        self._models = {name: _Model() for name in names}
        self._fits = fits
        self._on_cpu = on_cpu
        self._scale = time_scale
        self._numbers = itertools.count()
        self._spacing = RestartPolicy(budget=sys.maxsize)
        self._last_load_s: float | None = None

    @property
    def needs_ticks(self) -> bool:
        """Whether time alone can change the next step."""
        return any(model.waiting or model.phase == "stuck" for model in self._models.values())

    def is_stuck(self, name: str) -> bool:
        return self._models[name].stuck_replica is not None

    def arrive(self, name: str, now_s: float) -> Ticket:
        waiting = self._models[name].waiting
        if len(waiting) >= MAX_WAITING:
            raise OverloadedError(f"{len(waiting)} requests already wait for {name} to be loaded. Try again later.")
        ticket = Ticket(next(self._numbers), name, now_s + WAIT_S)
        waiting.add(ticket)
        return ticket

    def leave(self, ticket: Ticket, now_s: float) -> None:
        """Whether it waits, is open or was refused."""
        model = self._models[ticket.model]
        if model.open == {ticket}:  # not sooner, or a busy model that is being emptied would lose its place
            model.used_s = now_s
        model.waiting.discard(ticket)
        model.open.discard(ticket)

    def send_back(self, ticket: Ticket) -> None:
        """For an admitted request that did not find its model loaded. It keeps its place and its deadline."""
        model = self._models[ticket.model]
        model.open.remove(ticket)
        model.waiting.add(ticket)
        if model.phase == "loaded":
            model.phase = "unknown"

    def settle(self, name: str, presence: Presence, now_s: float) -> None:
        model = self._models[name]
        if model.stuck_replica not in (None, presence.replica):
            cause = f"A rank of {name} would not end, and its replica is gone. Start the server again once it has."
            presence = Presence("stuck", cause)
        else:
            model.stuck_replica = presence.replica if presence.state == "stuck" else None
        before, model.phase, model.is_asked, model.error = model.phase, presence.state, False, presence.error
        if presence.state == "loaded":
            model.used_s, model.back_off_s = now_s, 0.0
            model.stays_until_s = max(model.stays_until_s, now_s + RETRY_S * self._scale)
            if before == "loading":
                turn_s = max(SHORTEST_TURN_S * self._scale, TURN_TO_LOAD_RATIO * (now_s - model.ordered_s))
                model.turn_ends_s = now_s + turn_s
                model.stays_until_s = max(model.stays_until_s, now_s + self._spacing_s(name, now_s) * self._scale)
        elif presence.state == "stuck":
            model.retry_at_s = now_s + RETRY_S * self._scale
        elif before == "loading" or (before == "unknown" and presence.error):
            model.error = presence.error or "Its replica was replaced while it loaded."
            model.back_off_s = min(max(2 * model.back_off_s, FIRST_BACK_OFF_S), LONGEST_BACK_OFF_S)
            model.retry_at_s = now_s + model.back_off_s * self._scale

    def step(self, now_s: float) -> Step:
        """Call it after each event, and now and then while `needs_ticks`."""
        step = Step()
        for model in self._models.values():
            if model.phase == "stuck" and now_s >= model.retry_at_s:
                model.phase = "unknown"  # its rank may have ended since
        for name, model in self._models.items():
            if model.phase == "unknown" and not model.is_asked:
                self._order(step, name, "tell", now_s)
            if model.waiting:
                self._refuse(step, name, now_s)
        queue = sorted(
            (min(ticket.number for ticket in model.waiting), name)
            for name, model in self._models.items()
            if model.waiting
        )
        planned = self._in("unknown", "loading", "loaded", "stuck")  # once the older requests have had their way
        promised = self._in("stuck")  # those of them that nothing displaces
        closed: set[str] = set()
        for _, name in queue:
            model = self._models[name]
            if model.phase == "loaded" and name not in closed:
                step.admitted += sorted(model.waiting, key=lambda ticket: ticket.number)
                model.open |= model.waiting
                model.waiting, model.used_s = set(), now_s
            elif model.phase == "loading" and name in planned:
                promised.add(name)
            elif model.phase == "unloaded" and self._fits(promised | {name}):
                promised.add(name)
                victims = self._in_the_way(planned | {name}, promised, now_s)
                planned = planned - victims | {name}
                if all(self._may_go(victim, now_s) for victim in victims):
                    closed |= victims
                    if not any(self._models[victim].open for victim in victims):
                        for victim in sorted(victims):
                            self._order(step, victim, "unload", now_s)
                if not victims and self._fits((self._models.keys() - self._in("unloaded")) | {name}):
                    self._order(step, name, "load", now_s)
        return step

    def _refuse(self, step: Step, name: str, now_s: float) -> None:
        model, stuck = self._models[name], self._in("stuck")
        refused = set(model.waiting)
        if name in stuck or not self._fits(stuck | {name}):
            cause = f"{name} cannot be loaded. " + " ".join(str(self._models[each].error) for each in sorted(stuck))
        elif model.phase == "unloaded" and now_s < model.retry_at_s:
            wait_s = max(model.retry_at_s - now_s, 1)
            cause = f"{name} could not be loaded. {model.error} A request after {wait_s:.0f} s will try again."
        else:
            refused = {ticket for ticket in refused if now_s >= ticket.deadline_s}
            reason = "it is still loading" if model.phase == "loading" else "its cards are not free"
            cause = f"This request waited {WAIT_S / 60:.0f} minutes for {name}, and {reason}. See /status, and retry."
        model.waiting -= refused
        step.refused += [(ticket, cause) for ticket in refused]

    def _in_the_way(self, wanted: Set[str], promised: Set[str], now_s: float) -> set[str]:
        """Those that can go soonest, the least recently used first, and none that need not."""

        def reluctance(name: str) -> tuple[bool, bool, float, str]:
            return not self._may_go(name, now_s), bool(self._models[name].open), self._models[name].used_s, name

        kept = set(promised)
        for name in sorted(wanted - promised, key=reluctance, reverse=True):
            if self._fits(kept | {name}):
                kept.add(name)
        return set(wanted - kept)

    def _may_go(self, name: str, now_s: float) -> bool:
        model = self._models[name]
        is_idle = not model.open and now_s >= model.used_s + IDLE_S * self._scale
        return model.phase == "loaded" and now_s >= model.stays_until_s and (is_idle or now_s >= model.turn_ends_s)

    def _spacing_s(self, name: str, now_s: float) -> float:
        """Each load on a card counts as a restart, and the time between loads as service."""
        if name in self._on_cpu:
            return LONGEST_DELAY_ON_THE_CPU_S
        served_s, self._last_load_s = (0.0 if self._last_load_s is None else now_s - self._last_load_s), now_s
        return self._spacing.delay_s(served_s) or 0.0

    def _in(self, *phases: Phase) -> set[str]:
        return {name for name, model in self._models.items() if model.phase in phases}

    def _order(self, step: Step, name: str, order: Order, now_s: float) -> None:
        model = self._models[name]
        model.is_asked, model.ordered_s = True, now_s
        if order != "tell":
            model.phase = "loading" if order == "load" else "unloading"
        step.orders.append((name, order))
