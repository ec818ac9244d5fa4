"""What a group gives up so that it can start: fast collectives, graphs or overlap. The next start remembers it."""

import hashlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from xpuray.config.settings import Settings
from xpuray.supervision.blame import Verdict
from xpuray.supervision.executor import Executor, Fallback
from xpuray.supervision.watchdog import BIRTH, COLLECTIVES, GRAPH_PHASES, OVERLAP, READY
from xpuray_worker.config import DeviceKind

FIRST_DELAY_S, LONGEST_DELAY_S = 2.0, 16.0
DAY_S = 24 * 3600.0
# One failure may be chance. If the fast path fails again when it is next tried, it is left alone for longer.
FIRST_TERM_S, LATER_TERM_S = DAY_S, 30 * DAY_S
_MAX_EVIDENCE = 300  # characters; the incident has all of it

_MEETING = ("rendezvous", COLLECTIVES)
_ON_THE_WAY = (BIRTH, "device", "download")
_AFTER_GRAPHS = ("self-check", "warm-up", READY)  # where the damage from an earlier replay would show

# What owners of Arc cards report to help. The first costs least, and is the only one that leaves graphs possible.
# By one owner's report it costs about 3%. None has been tried on a card here.
_ONECCL_VARIABLES = (
    ("oneCCL's cache of memory handles off", "CCL_ZE_CACHE_OPEN_IPC_HANDLES", "0"),
    ("oneCCL's slower ring algorithm", "CCL_ALLREDUCE", "ring"),
    ("oneCCL's SYCL kernels off, which is slow", "CCL_ENABLE_SYCL_KERNELS", "0"),
    ("peer-to-peer copies off, which is slow", "CCL_TOPO_P2P_ACCESS", "0"),
)
_VISIBLE = "every rank seeing all the group's cards"

Retry = tuple[float, str]  # the least wait before the next try, and how that try differs

logger = logging.getLogger(__name__)


def collective_fallbacks(device: DeviceKind, operator: Mapping[str, str], *, visibility_is_set: bool) -> list[Fallback]:
    """In the order in which they are tried. None of them changes a setting or a variable that the operator gave."""
    variables = _ONECCL_VARIABLES if device == "xpu" else ()
    order = [Fallback(title, variables={name: value}) for title, name, value in variables if name not in operator]
    # These come later, as some drivers then take as much host memory as the ranks use on their cards.
    if device != "cpu" and not visibility_is_set:
        ring = [each for each in order if "CCL_ALLREDUCE" in each.variables]
        order.append(Fallback(_VISIBLE, sees_group=True))
        order += [Fallback(f"{_VISIBLE}, and {each.title}", True, each.variables) for each in ring]
    return [*order, Fallback("gloo" if device == "cpu" else "gloo, through host memory, which is slow", uses_gloo=True)]


def failed_in_collectives(verdict: Verdict, phases: Sequence[str]) -> bool:
    """A rank that merely waited there, for one that never came, says nothing about the collectives."""
    if verdict.kind == "unreachable":
        return False
    if verdict.rank is not None:
        return phases[verdict.rank] in _MEETING
    return any(phase in _MEETING for phase in phases) and not any(phase in _ON_THE_WAY for phase in phases)


class _Record(msgspec.Struct, frozen=True):
    """As stored."""

    remedy: str
    cause: str
    until_s: float  # in Unix time


@dataclass
class _InForce:
    title: str
    cause: str
    note: str = ""  # once it is on disk: for how long, and how to have it forgotten


class _Memory:
    """One file, named after all the facts that the fallback may depend on. A change in any of them forgets it."""

    def __init__(self, executor: Executor, subject: object) -> None:
        digest = hashlib.blake2b(repr([*executor.fingerprint(), subject]).encode(), digest_size=10).hexdigest()
        self._path: Path = executor.fallback_folder / f"{digest}.json"

    def recall(self) -> _InForce | None:
        if (record := self._read()) and 0 < record.until_s - time.time() <= LATER_TERM_S:
            return _InForce(record.remedy, record.cause, self._note(record))
        return None

    def keep(self, fallback: _InForce) -> None:
        record = _Record(fallback.title, fallback.cause, time.time() + (LATER_TERM_S if self._read() else FIRST_TERM_S))
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(record))
            draft.replace(self._path)
            fallback.note = self._note(record)
        except OSError as error:
            logger.warning("The next start must find its fallback again: %s. Set XDG_STATE_HOME.", error)

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def _note(self, record: _Record) -> str:
        until = datetime.fromtimestamp(record.until_s, UTC).strftime("%Y-%m-%d %H:%M UTC")
        return f"This is remembered until {until}. To try the fast path sooner, delete {self._path} and start again."

    def _read(self) -> _Record | None:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_Record)
        except (OSError, msgspec.DecodeError):
            return None


class Fallbacks:
    """Those that are in force for one replica, and which to try next."""

    def __init__(self, executor: Executor, settings: Settings) -> None:
        self._executor = executor
        self._settings = settings
        self._order: dict[str, Fallback] = {}  # by title; empty with --collective, or without collectives
        self._collective: _InForce | None = None
        self._eager: _InForce | None = None
        self._no_overlap: _InForce | None = None
        self._was_suspect = False  # whether graphs may have caused the last failure
        self._has_started = False

    def recall(self) -> None:
        """Call it once the executor is open."""
        if self._settings.collective == "auto" and self._has_collectives:
            is_set = "device_visibility" in self._settings.model_fields_set
            order = collective_fallbacks(self._executor.device, self._executor.operator, visibility_is_set=is_set)
            self._order = {each.title: each for each in order}
        known = self._collective_memory().recall()
        self._use(known if known and known.title in self._order else None)

    def started(self) -> None:
        """A group has passed every check. Only a first start is remembered: a later one follows some other fault."""
        self._was_suspect = False
        if self._has_started:
            return
        self._has_started = True
        for fallback, memory in (
            (self._collective, self._collective_memory()),
            (self._eager, self._graph_memory()),
            (self._no_overlap, self._overlap_memory()),
        ):
            if fallback is None:
                memory.forget()
            elif not fallback.note:
                memory.keep(fallback)

    def after_collectives_failed(self, backend: str | None) -> Retry | None:
        """`backend` is None if rank 0 had not named it."""
        current, titles = self._collective, list(self._order)
        if current and current.note:
            self._collective_memory().forget()
            self._use(None)
            return FIRST_DELAY_S, "without the remembered fallback"
        place = titles.index(current.title) + 1 if current else 0
        if backend == "gloo" or place == len(titles):
            return None
        cause = current.cause if current else f"At start-up {backend or 'the collective library'} failed"
        self._use(_InForce(titles[place], cause))
        return min(FIRST_DELAY_S * 2.0**place, LONGEST_DELAY_S), f"with {titles[place]}"

    def after_start_failed(self, verdict: Verdict, phases: Sequence[str], *, has_recorded: bool) -> Retry | None:
        """Gives up overlap or graphs, if they are to blame. Where the evidence is weak, that takes two failures.

        `phases` are those of the stage at fault, if that is known.
        """
        was_suspect, is_reachable = self._was_suspect, verdict.kind != "unreachable"
        cause = " ".join(verdict.evidence.split())[:_MAX_EVIDENCE].rstrip(".")
        if is_reachable and OVERLAP in phases and not self._no_overlap:
            self._no_overlap = _InForce("no overlap", cause)
            self._executor.allow_overlap(False)
            return FIRST_DELAY_S, "without overlapping the collectives"
        # The ranks of a stage record together, so it does not matter which of them is blamed.
        is_in_graphs = is_reachable and any(phase in GRAPH_PHASES for phase in phases)
        is_after_graphs = is_reachable and has_recorded and all(phase in _AFTER_GRAPHS for phase in phases)
        self._was_suspect = is_in_graphs or (is_after_graphs and not self._has_started)
        if self._eager or not ((is_in_graphs and not self._has_started) or (was_suspect and self._was_suspect)):
            return None
        self._eager = _InForce("eager decoding", cause)
        self._executor.allow_graphs(False)
        return FIRST_DELAY_S, "without graphs"

    @property
    def sentences(self) -> list[str]:
        sentences = []
        if each := self._collective:
            what = f"{each.cause}, so the group runs with {each.title}."
            sentences.append(f"{what} To always start that way, {self._order[each.title].pin}. {each.note}".rstrip())
        if each := self._eager:
            what = f"Decode steps run eagerly, which is slower, because a start with graphs failed: {each.cause}."
            sentences.append(f"{what} {each.note}".rstrip())
        if each := self._no_overlap:
            what = f"Prefill waits for each of its collectives, because a start with overlap failed: {each.cause}."
            sentences.append(f"{what} {each.note}".rstrip())
        return sentences

    @property
    def way_out(self) -> str:
        """For when the collectives fail and there is no fallback left."""
        if not self._has_collectives:
            return "The stages meet over sockets. Check that their hosts can reach each other on all TCP ports."
        if not self._order:
            return "The library named by --collective is never swapped. Pass --collective auto, or run `xpuray doctor`."
        return "No other way to connect the ranks is left. Run `xpuray doctor`, or pass --tensor-parallel-size 1."

    @property
    def _has_collectives(self) -> bool:
        """Stages of one rank each use no collective library, so no setting of one can help them."""
        placements = self._executor.placements
        return len(placements) > len({placement.stage for placement in placements})

    def _use(self, collective: _InForce | None) -> None:
        """What is known of graphs and overlap holds only for the collectives with which it was found."""
        self._collective = collective
        self._eager = self._graph_memory().recall()
        self._executor.use_fallback(self._order[collective.title] if collective else None)
        self._executor.allow_graphs(self._eager is None)
        self._no_overlap = self._overlap_memory().recall()
        self._executor.allow_overlap(self._no_overlap is None)

    def _collective_memory(self) -> _Memory:
        return _Memory(self._executor, [self._settings.collective, list(self._order)])

    def _overlap_memory(self) -> _Memory:
        title = self._collective and self._collective.title
        return _Memory(self._executor, [OVERLAP, self._settings.collective, title])

    def _graph_memory(self) -> _Memory:
        """Graphs may fail for one model, or with one choice of kernels, and work for another."""
        config = self._settings.engine_config(self._executor.device)
        return _Memory(self._executor, [self._collective and self._collective.title, config])
