"""Adds a replica's figures to its predecessor's, and puts all replicas' side by side. Pure."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from xpuray.metrics.request_log import MAX_RECENT
from xpuray.metrics.snapshot import Snapshot, add_counts
from xpuray.serve.replicas.messages import ReplicaView, Report, StartUp
from xpuray.supervision.incident import MAX_INCIDENTS
from xpuray.supervision.replica_status import describe_load
from xpuray_worker.protocol.messages import Load, Loading

ABSENCE_DEADLINE_S = 300.0


def carry_on(past: Report | None, report: Report) -> Report:
    """`past` is the last report of the replica that this one replaced, which counts as a restart."""
    if past is None:
        return report
    old, new = past.snapshot, report.snapshot
    snapshot = add_counts(old, replace(new, num_restarts=new.num_restarts + 1))
    recent = {key: [*past.status[key], *report.status[key]][-MAX_RECENT:] for key in ("requests", "errors")}
    status = report.status | recent | {"restarts": snapshot.num_restarts}
    incidents = [*past.incidents, *report.incidents][-MAX_INCIDENTS:]
    capacity = past.first_capacity or report.first_capacity
    return replace(report, snapshot=snapshot, status=status, incidents=incidents, first_capacity=capacity)


def whole_status(model_name: str, views: Sequence[ReplicaView], cause: str | None = None) -> dict[str, Any]:
    """`cause` is why replicas cannot be reached, where more is known than their silence."""
    replicas, incidents = [], []
    for index, view in enumerate(views):
        entry = (view.report.status if view.report else _blank_status()) | {"index": index}
        entry["prefix_hit_rate"] = view.report.snapshot.prefix_hit_rate if view.report else None
        entry["speculation"] = _speculation_of(view.report) if view.report else None
        entry["host_cache"] = _host_cache_of(view.report.snapshot) if view.report else None
        if not view.is_reachable:
            silence = f"Nothing has been heard from this replica for {view.silent_s:.0f} s."
            entry |= {
                "state": "unreachable",
                "cause": cause or silence,
                "loading": None,
                "prefills": [],
                "uptime_s": None,
            }
        replicas.append(entry)
        incidents += [each | {"replica": index} for each in (view.report.incidents if view.report else ())]
    return {"model": model_name, "replicas": replicas, "incidents": sorted(incidents, key=lambda each: each["time"])}


def whole_metrics(model_name: str, views: Sequence[ReplicaView]) -> list[Snapshot]:
    """An unreachable replica keeps its counters, and has no load."""
    snapshots = []
    for index, view in enumerate(views):
        blank = Snapshot(model_name=model_name, state="unreachable", is_healthy=False, has_counts=False)
        snapshot = replace(view.report.snapshot if view.report else blank, engine=str(index))
        if not view.is_reachable:
            idle = {"num_running": 0, "num_waiting": 0, "num_used_pages": 0, "adapters": None}
            snapshot = replace(snapshot, state="unreachable", is_healthy=False, **idle)
        snapshots.append(snapshot)
    return snapshots


def whole_start_up(views: Sequence[ReplicaView]) -> StartUp:
    """Done when every replica is, and failed when any has."""
    states = [_start_up_of(view) for view in views]
    for index, state in enumerate(states):
        if state.error:
            error = f"Replica {index} of {len(states)} did not start. {state.error}"
            return StartUp(state.loading, error=error, is_hopeless=all(each.is_hopeless for each in states))
    if under_way := [state for state in states if not state.summary]:
        return under_way[0]
    return StartUp(states[0].loading, f"{len(states)} replicas: {'; '.join(str(each.summary) for each in states)}")


def _start_up_of(view: ReplicaView) -> StartUp:
    if view.current:
        return view.current.start_up
    is_overdue = view.silent_s > ABSENCE_DEADLINE_S
    error = f"Nothing was heard from it for {ABSENCE_DEADLINE_S:.0f} s. See `serve status`." if is_overdue else None
    return StartUp(Loading("ranks"), error=error)


def _speculation_of(report: Report) -> dict[str, Any] | None:
    if not (speculation := (report.status.get("capacity") or {}).get("speculation")):
        return None
    return {
        "method": speculation["method"],
        "drafter": speculation["drafter"],
        "matches_text": speculation["match_lengths"] is not None,
        "acceptance_length": report.snapshot.acceptance_length,
    }


def _host_cache_of(snapshot: Snapshot) -> dict[str, Any] | None:
    if not snapshot.host_cache_bytes:
        return None
    return {
        "total_bytes": snapshot.host_cache_bytes,
        "usage": snapshot.host_cache_usage,
        "saved_tokens": snapshot.traffic.saved_tokens,
        "restored_tokens": snapshot.traffic.restored_tokens,
        "damaged_entries": snapshot.traffic.num_damaged_entries,
    }


def _blank_status() -> dict[str, Any]:
    load = describe_load(Load(), 0)
    lists: dict[str, Any] = {key: [] for key in ("workers", "stages", "fallbacks", "checks", "requests", "errors")}
    return {"restarts": 0, "load": load, "capacity": None} | lists
