"""Which backend is the fastest for each operation, by what the trials found. It touches no device."""

import math
from collections.abc import Mapping

from xpuray_kernels.autotune.trial.records import Findings, Outcome

# A trial times kernels alone. An eager step also pays for the host's work between them, and launches its collectives.
_EAGER_SURCHARGE = 1.25
_LEAVING_GRAPHS = 1000.0  # a cost that no difference in speed makes up for

Times = Mapping[str, Mapping[str, Mapping[str, float]]]  # by operation, backend and case


def passed(findings: Mapping[str, Findings], operation: str) -> dict[str, Outcome]:
    outcomes = {name: found.outcomes.get(operation) for name, found in findings.items()}
    return {name: outcome for name, outcome in outcomes.items() if outcome and not outcome.problem}


def choose(findings: Mapping[str, Findings], calls: Mapping[str, int], *, graphs: bool) -> dict[str, str]:
    """The backend of each operation. `calls` says how often a step runs each, and each has a backend that passed."""
    return _fastest(_times_that_count(findings, calls, graphs))


def costs(findings: Mapping[str, Findings], calls: Mapping[str, int], *, graphs: bool) -> dict[str, dict[str, float]]:
    """Of each backend that passed, by operation: the log of its time, so that the costs of several ranks add up."""
    times = _times_that_count(findings, calls, graphs)

    def cost(operation: str, name: str, outcome: Outcome) -> float:
        cases = times[operation].get(name, _eager_times(outcome))
        return math.log(max(_product(cases), 1e-30)) + _LEAVING_GRAPHS * (name not in times[operation])

    return {op: {name: cost(op, name, each) for name, each in passed(findings, op).items()} for op in calls}


def _times_that_count(findings: Mapping[str, Findings], calls: Mapping[str, int], graphs: bool) -> Times:
    """Those under a graph, or the eager ones.

    One kernel that no graph can record takes the whole step out of its graph. So the best set that can be recorded is
    held against the best of all at their eager times.
    """
    candidates = {operation: passed(findings, operation) for operation in calls}
    eager = {op: {name: _eager_times(each) for name, each in outcomes.items()} for op, outcomes in candidates.items()}
    recorded = {
        op: {name: each.times_us for name, each in outcomes.items() if can_record(findings[name], op)}
        for op, outcomes in candidates.items()
    }
    times = eager
    if graphs and all(recorded.values()):
        times = recorded
        fastest = _fastest(eager)
        leaves_graphs = not all(can_record(findings[name], operation) for operation, name in fastest.items())
        if leaves_graphs and _EAGER_SURCHARGE * _decode_us(eager, calls) < _decode_us(recorded, calls):
            times = eager
    return times


def can_record(findings: Findings, operation: str) -> bool:
    return not findings.outcomes[operation].graph_problem and (findings.capturable or operation != "attention")


def _eager_times(outcome: Outcome) -> dict[str, float]:
    return outcome.times_us | outcome.eager_times_us


def _product(cases: Mapping[str, float]) -> float:
    """Cases count by the ratio of their times, and the lone decode twice."""
    return math.prod(cases.values()) * cases.get("one", 1)


def _fastest(times: Times) -> dict[str, str]:
    return {
        operation: min((_product(cases), name) for name, cases in backends.items())[1]
        for operation, backends in times.items()
    }


def _decode_us(times: Times, calls: Mapping[str, int]) -> float:
    """Of a step with one decode, and one with a batch of them."""
    chosen = _fastest(times).items()
    return sum(calls[op] * times[op][name].get(case, 0) for op, name in chosen for case in ("one", "batch"))
