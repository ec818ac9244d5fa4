"""What the start-up line says of a replica's ranks. Pure."""

from collections.abc import Mapping
from typing import Any

from xpuray_worker.protocol.messages import Capacity


def summarize_ranks(replica: Mapping[str, Any]) -> str:
    """`replica` is its part of `/status`."""
    workers, stages = replica["workers"], replica["stages"]
    count = f"{len(workers)} rank{'s' * (len(workers) > 1)}"
    if not stages:
        return f"{count} on {', '.join(dict.fromkeys(worker['device'] for worker in workers))}"
    spans_hosts = len({worker["node"] for worker in workers}) > 1
    parts = []
    for index, stage in enumerate(stages):
        own = [worker for worker in workers if worker["stage"] == index]
        devices = " + ".join(dict.fromkeys(worker["device"] for worker in own))
        host = f" at {own[0]['node']}" if spans_hosts else ""
        parts.append(f"{describe_layers(stage)} on {devices}{host}")
    return f"{count} in {len(stages)} stages: {', '.join(parts)}"


def describe_layers(stage: Mapping[str, Any]) -> str:
    first, count = stage["first_layer"], stage["num_layers"]
    return f"layer {first}" if count == 1 else f"layers {first}-{first + count - 1}"


def summarize_capacity(capacity: Capacity) -> str:
    context, at_once = f"context {capacity.max_model_len:,} tokens", f"up to {capacity.max_num_seqs} sequences at once"
    cache = f"cache {capacity.cache_tokens:,} tokens" if capacity.num_pages else ""
    gives = {0: "", 1: "scores"}.get(capacity.pooled_size, f"embeddings of {capacity.pooled_size:,} dimensions")
    return ", ".join(filter(None, (gives, context, cache, at_once)))
