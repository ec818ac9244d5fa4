"""What to try next when a first start fails in its collectives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xpuray.supervision.blame import Verdict
from xpuray.supervision.watchdog import BIRTH, COLLECTIVES
from xpuray_worker.config import DeviceKind

FIRST_DELAY_S = 2.0

_MEETING = ("rendezvous", COLLECTIVES)
_ON_THE_WAY = (BIRTH, "device", "download")

# Remedies that owners of Arc cards report. The first set tunes oneCCL's SYCL kernels, and the second does without them.
_ONECCL_SETTINGS = {
    "oneCCL's settings for hosts without peer-to-peer copies": {
        "CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD": "4294967296",
        "CCL_SYCL_REDUCE_SCATTER_SIMPLE_THRESHOLD": "4294967296",
        "CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD": "4294967296",
        "CCL_SYCL_ALLTOALL_TMP_BUF": "1",
        "CCL_ZE_CACHE_OPEN_IPC_HANDLES": "0",
    },
    "oneCCL's slower ring algorithm": {
        "CCL_ALLREDUCE": "ring",
        "CCL_ENABLE_SYCL_KERNELS": "0",
        "CCL_TOPO_P2P_ACCESS": "0",
    },
}


@dataclass(frozen=True)
class Rung:
    """How a group differs from what the operator asked for."""

    title: str
    sees_group: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    uses_gloo: bool = False

    @property
    def pin(self) -> str:
        """What an operator does to start on this rung."""
        flags = "--collective gloo" if self.uses_gloo else "--device-visibility group" if self.sees_group else ""
        variables = " ".join(f"{name}={value}" for name, value in self.variables.items())
        return " and ".join(filter(None, [flags and f"pass {flags}", variables and f"set {variables}"]))


def rungs_for(device: DeviceKind, operator: Mapping[str, str], *, visibility_is_set: bool) -> list[Rung]:
    """None of them changes a setting or a variable that the operator gave."""
    widens = device != "cpu" and not visibility_is_set
    rungs = [Rung("every rank seeing all the group's cards", sees_group=True)] if widens else []
    for title, variables in _ONECCL_SETTINGS.items() if device == "xpu" else ():
        if unset := {name: value for name, value in variables.items() if name not in operator}:
            rungs.append(Rung(title, widens, unset))
    return [*rungs, Rung("gloo" if device == "cpu" else "gloo, through host memory, which is slow", uses_gloo=True)]


def failed_in_collectives(verdict: Verdict, phases: Sequence[str]) -> bool:
    """A rank that merely waited there, for one that never came, says nothing about the library."""
    if verdict.kind == "unreachable":
        return False
    if verdict.rank is not None:
        return phases[verdict.rank] in _MEETING
    return any(phase in _MEETING for phase in phases) and not any(phase in _ON_THE_WAY for phase in phases)


class Ladder:
    """It has no rungs if the operator named the library."""

    def __init__(self, rungs: Sequence[Rung] = ()) -> None:
        self._rungs = rungs
        self._taken = 0
        self._first_failure = ""

    @property
    def delay_s(self) -> float:
        """Before the rung just taken is tried."""
        return FIRST_DELAY_S * 2.0 ** (self._taken - 1)

    @property
    def fallbacks(self) -> list[str]:
        if not self._taken:
            return []
        rung = self._rungs[self._taken - 1]
        return [f"{self._first_failure}, so the group runs with {rung.title}. To start that way at once, {rung.pin}."]

    @property
    def way_out(self) -> str:
        """For when the collectives fail and there is no rung left."""
        if not self._rungs:
            return "The library named by --collective is never swapped. Pass --collective auto, or run `xpuray doctor`."
        return "No other way to connect the ranks is left. Run `xpuray doctor`, or pass --tensor-parallel-size 1."

    def descend(self, library: str | None) -> Rung | None:
        """`library` is the one that failed, if rank 0 got as far as naming it."""
        if library == "gloo" or self._taken == len(self._rungs):
            return None
        self._first_failure = self._first_failure or f"At start-up {library or 'the collective library'} failed"
        self._taken += 1
        return self._rungs[self._taken - 1]
