"""Replicas and incidents, laid out for a terminal. Their text has been through `escaping`."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import msgspec
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from xpuray.metrics.request_log import RequestRecord
from xpuray.serve.summary import describe_layers
from xpuray.supervision.incident import Incident, describe

_MAX_ERRORS = 3
_COLOURS = {"ready": "green"} | dict.fromkeys(("degraded", "starting", "recovering", "draining"), "yellow")
_COLOURS["unloaded"] = "default"


def models_of(status: dict[str, Any]) -> list[dict[str, Any]]:
    """With one model, the whole status is that model's."""
    models: list[dict[str, Any]] = status.get("models", [status])
    return models


def is_well(replica: dict[str, Any]) -> bool:
    """An on-demand model is not expected to serve while it is unloaded, or on its way in or out."""
    excused = ("unloaded", "starting", "draining") if replica.get("on_demand") else ()
    return replica["state"] in ("ready", "degraded", *excused)


def replica_parts(status: dict[str, Any]) -> Iterator[RenderableType]:
    if cause := status.get("cause"):  # why several models have no place
        yield Text(cause, "red")
    for index, model in enumerate(models_of(status)):
        if index:
            yield Text()
        yield from _model_parts(model)
    if errors := status.get("errors"):
        yield Text("\nRequests that reached no model:")
        yield from _errors(errors)


def _model_parts(status: dict[str, Any]) -> Iterator[RenderableType]:
    for index, replica in enumerate(status["replicas"]):
        name = status["model"] if len(status["replicas"]) == 1 else f"{status['model']}, replica {index}"
        yield _headline(name, replica)
        if host_cache := replica.get("host_cache"):
            yield _host_cache(host_cache)
        if speculation := replica.get("speculation"):
            yield _speculation(speculation)
        if link := replica.get("link"):
            yield from _link(link)
        if handoff := replica.get("handoff"):
            yield Text(f"Hand-off between stages: {_rates(handoff)}")
        if loading := replica.get("loading"):
            share = f", {loading['done'] / loading['total']:.0%}" if loading["total"] else ""
            yield Text(f"Loading: {loading['phase']}{share}")
        for each in replica.get("prefills", ()):
            yield Text(f"Prefill: {each['done']:,} of {each['total']:,} tokens, {each['done'] / each['total']:.0%}")
        for line in filter(None, [replica["cause"], *replica["fallbacks"]]):
            yield Text(line, "yellow")
        if replica["workers"]:
            yield _ranks(replica["workers"], replica.get("stages", []))
        yield from _errors(replica.get("errors", []))


def _errors(records: list[dict[str, Any]]) -> Iterator[Text]:
    for record in records[-_MAX_ERRORS:]:
        yield Text(f"{record['time']} {msgspec.convert(record, RequestRecord).line()}", "yellow")


def incident_texts(status: dict[str, Any]) -> list[Text]:
    """Oldest first."""
    found = []
    for model in models_of(status):
        # A file of incidents lists no replicas, and its older lines name none.
        has_several = len(model["replicas"]) > 1 or any(record.get("replica") for record in model["incidents"])
        for record in model["incidents"]:
            where = f" {model['model']}" if "models" in status else ""
            where += f" replica {record['replica']}" if has_several and "replica" in record else ""
            found.append((msgspec.convert(record, Incident), where))
    if "models" in status:
        found.sort(key=lambda each: each[0].time)
    texts = [Text.assemble("\n", (each.time + where, "bold"), " ", describe(each)) for each, where in found]
    return texts or [Text("No incidents.")]


def _headline(name: str, replica: dict[str, Any]) -> Text:
    load, state = replica["load"], replica["state"]
    num_running = min(load["num_running"], load["num_open"])  # the engine's figure is a step old
    restarts = "1 restart" if replica["restarts"] == 1 else f"{replica['restarts']} restarts"
    figures = f", {restarts}, {num_running} running, {load['num_open'] - num_running} waiting"
    if (capacity := replica.get("capacity")) and (num_pages := capacity["num_pages"]):
        figures += f", cache {load['num_used_pages'] / num_pages:.0%} of {capacity['cache_tokens']:,} tokens"
    if capacity and (size := capacity.get("pooled_size")):
        numbers = "1 number" if size == 1 else f"{size:,} numbers"
        figures += f", gives {numbers} for an input of up to {capacity['max_model_len']:,} tokens"
    if replica.get("on_demand"):
        figures += ", on demand"
    if (rate := replica.get("prefix_hit_rate")) is not None:
        figures += f", prefix hits {rate:.0%}"
    if (uptime_s := replica.get("uptime_s")) is not None:
        figures += f", up {timedelta(seconds=uptime_s)}"
    return Text.assemble(f"{name}: ", (state, f"bold {_COLOURS.get(state, 'red')}"), figures)


def _host_cache(cache: dict[str, Any]) -> Text:
    size = f"{cache['usage']:.0%} of {cache['total_bytes'] / 2**30:.1f} GiB"
    damaged = f", damaged entries {cache['damaged_entries']:,}" if cache["damaged_entries"] else ""
    return Text(f"Host cache: {size}, {cache['restored_tokens']:,} tokens restored{damaged}")


def _speculation(speculation: dict[str, Any]) -> Text:
    drafters = " and ".join(filter(None, [speculation["drafter"], speculation["matches_text"] and "text matches"]))
    length = speculation["acceptance_length"]
    acceptance = "no drafts yet" if length is None else f"acceptance length {length:.2f}"
    return Text(f"Speculation: {speculation['method']}, drafts from {drafters}, {acceptance}")


def _rates(link: dict[str, Any]) -> str:
    return f"{1e6 * link['latency_s']:,.0f} µs, {link['bytes_per_s'] / 1e9:.2f} GB/s"


def _link(link: dict[str, Any]) -> Iterator[Text]:
    shares = [f"{share:.0%} of {kind}" for kind, share in link["estimated_share"].items() if share is not None]
    estimate = f", collectives take an estimated {' and '.join(shares)}" if shares else ""
    yield Text(f"Link: {_rates(link)}{estimate}")
    if (overlap := link["overlap"]) and overlap["min_tokens"]:
        yield Text(f"Overlap: from {overlap['min_tokens']:,} tokens, prefill computes during its collectives")
    elif overlap:
        yield Text(f"Overlap: off, because {overlap['off_reason']}")


def _ranks(workers: list[dict[str, Any]], stages: list[dict[str, Any]]) -> Table:
    table = Table("rank", *["stage"] * bool(stages), "pid", "node", "device", "kernels", "collective", box=None)
    if has_memory := any(worker.get("memory") for worker in workers):
        table.add_column("memory")
    for column in table.columns:
        column.overflow = "fold"
    for worker in workers:
        device = " ".join(dict.fromkeys(filter(None, [worker["device"], worker.get("device_name")])))
        kernels = ", ".join(dict.fromkeys((worker["kernels"] or {}).values()))
        cells = [worker["rank"], worker["pid"], worker["node"], device, kernels, worker["collective"]]
        if stages:
            cells.insert(1, f"{worker['stage']}: {describe_layers(stages[worker['stage']])}")
        if has_memory:
            memory = worker["memory"]
            cells.append(memory and f"{memory['used_bytes'] / 2**30:.1f} of {memory['total_bytes'] / 2**30:.1f} GiB")
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in cells))
    return table
