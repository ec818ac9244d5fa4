"""The names and help texts of the metrics, and Prometheus's text format."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from xpuray.metrics.snapshot import ON_DEMAND_STATES, STATES, Cache, Histogram, Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_LABELS = ("model_name", "engine")
_HTTP_LABELS = (*_LABELS, "route", "status")
_CACHE_LABELS = (*_LABELS, *Cache.__struct_fields__)
_LORA_LABELS = (*_LABELS, "max_lora", "running_lora_adapters", "waiting_lora_adapters")
_Figure = Callable[[Snapshot], float]
_Series = Iterable[tuple[Any, ...]]  # each with the values of its further labels, and then its own


_GAUGES: dict[str, tuple[str, _Figure]] = {
    "vllm:num_requests_running": ("Sequences in the batch.", lambda s: s.num_running),
    "vllm:num_requests_waiting": ("Sequences that wait for room or for a recovery.", lambda s: s.num_waiting),
    "vllm:kv_cache_usage_perc": (
        "Share of the cache's pages that sequences hold, from 0 to 1.",
        lambda s: s.cache_usage,
    ),
    "vllm:gpu_cache_usage_perc": ("Older name of vllm:kv_cache_usage_perc.", lambda s: s.cache_usage),
    "vllm:num_requests_swapped": ("Always 0: a preempted sequence is computed again, not swapped.", lambda _: 0),
    "vllm:cpu_cache_usage_perc": ("Always 0: there is no swap space.", lambda _: 0),
    "xpuray:host_cache_bytes": ("Size of the cache in host memory; 0 if it is off.", lambda s: s.host_cache_bytes),
    "xpuray:host_cache_usage_perc": ("Share of it that holds entries, from 0 to 1.", lambda s: s.host_cache_usage),
    "xpuray:replica_up": ("1 while the workers are ready and take requests.", lambda s: s.is_healthy),
    "xpuray:fallbacks": ("Parts of the server that run in a lesser way; see /status.", lambda s: s.num_fallbacks),
}
_COUNTERS: dict[str, tuple[str, _Figure]] = {
    "vllm:prompt_tokens": ("Prompt tokens, cached ones included.", lambda s: s.traffic.prompt_tokens),
    "vllm:generation_tokens": ("Tokens generated.", lambda s: s.traffic.generation_tokens),
    "vllm:num_preemptions": ("Sequences put back into the queue to free pages.", lambda s: s.num_preemptions),
    "vllm:prefix_cache_queries": ("Prompt tokens looked up in the prefix cache.", lambda s: s.prefix_queries),
    "vllm:prefix_cache_hits": ("Prompt tokens found in the prefix cache.", lambda s: s.traffic.cached_tokens),
    "vllm:gpu_prefix_cache_queries": ("Older name of vllm:prefix_cache_queries.", lambda s: s.prefix_queries),
    "vllm:gpu_prefix_cache_hits": ("Older name of vllm:prefix_cache_hits.", lambda s: s.traffic.cached_tokens),
    "vllm:external_prefix_cache_queries": (
        "Tokens that the device lacked, and that were looked up in host memory.",
        lambda s: s.traffic.host_queried_tokens,
    ),
    "vllm:external_prefix_cache_hits": ("Tokens restored from host memory.", lambda s: s.traffic.restored_tokens),
    "xpuray:host_cache_saved_tokens": ("Tokens copied to host memory.", lambda s: s.traffic.saved_tokens),
    "xpuray:host_cache_damaged_entries": (
        "Entries in host memory that failed their check, and were computed again.",
        lambda s: s.traffic.num_damaged_entries,
    ),
    "vllm:corrupted_requests": ("Sequences whose logits were not finite.", lambda s: s.traffic.num_corrupted),
    "vllm:spec_decode_num_drafts": ("Drafts verified, each of one sequence.", lambda s: s.traffic.num_drafts),
    "vllm:spec_decode_num_draft_tokens": ("Tokens in those drafts.", lambda s: s.traffic.num_draft_tokens),
    "vllm:spec_decode_num_accepted_tokens": ("Draft tokens accepted.", lambda s: s.num_accepted_tokens),
    "xpuray:restarts": ("Times that the workers were replaced.", lambda s: s.num_restarts),
    "xpuray:resumed_requests": ("Sequences carried over a fault.", lambda s: s.traffic.num_resumed),
}
_ON_DEMAND_COUNTERS: dict[str, tuple[str, _Figure]] = {
    "xpuray:model_loads": ("Times that the model was loaded on demand.", lambda s: s.traffic.num_loads),
    "xpuray:model_load_seconds": ("Time that those loads took.", lambda s: s.traffic.load_s),
    "xpuray:model_load_failures": ("Loads that failed.", lambda s: s.traffic.num_failed_loads),
    "xpuray:model_swaps": ("Times that the model was unloaded to make room.", lambda s: s.traffic.num_unloads),
}
_HISTOGRAMS = {  # each with its field of `Traffic`
    "vllm:time_to_first_token_seconds": ("From joining the queue to the first token.", "first_token_s"),
    "vllm:inter_token_latency_seconds": (
        "From one token of a sequence to its next. The tokens of one step share its time.",
        "between_tokens_s",
    ),
    "vllm:time_per_output_token_seconds": ("Older name of vllm:inter_token_latency_seconds.", "between_tokens_s"),
    "vllm:request_time_per_output_token_seconds": ("A finished sequence's mean time between tokens.", "per_token_s"),
    "vllm:e2e_request_latency_seconds": ("From joining the queue to the last token.", "whole_s"),
    "vllm:request_queue_time_seconds": ("From joining the queue to the first step.", "queue_s"),
    "vllm:request_prefill_time_seconds": ("From the first step to the first token.", "prefill_s"),
    "vllm:request_decode_time_seconds": ("From the first token to the last.", "decode_s"),
    "vllm:request_inference_time_seconds": ("From the first step to the last token.", "inference_s"),
    "vllm:request_prompt_tokens": ("Prompt tokens of a finished sequence.", "prompt_lengths"),
    "vllm:request_generation_tokens": ("Generated tokens of a finished sequence.", "output_lengths"),
    "vllm:request_max_num_generation_tokens": ("Generated tokens of a request's longest sequence.", "longest_outputs"),
    "vllm:iteration_tokens_total": (
        "Tokens that a step sampled, and those of the prompts it completed.",
        "step_tokens",
    ),
    "xpuray:step_seconds": ("Time of one step.", "step_s"),
    "xpuray:step_to_prediction_ratio": ("A step's time over the time that the watchdog predicted.", "step_ratios"),
}


def render(snapshots: Sequence[Snapshot], responses: Mapping[str, Mapping[int, int]] | None = None) -> bytes:
    """The body of `/metrics`. The snapshots differ in their model or their `engine`.

    `responses` are those that reached none of several models, by route and status.
    """
    return generate_latest(_Replicas(snapshots, responses or {}))


class _Replicas(Collector):
    def __init__(self, snapshots: Sequence[Snapshot], responses: Mapping[str, Mapping[int, int]]) -> None:
        self._responses = responses
        self._labelled = [([each.model_name, each.engine], each) for each in snapshots]

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (text, figure) in table.items():
                family = kind(name, text, labels=_LABELS)
                for labels, snapshot in self._rows_of(family):
                    family.add_metric(labels, figure(snapshot))
                yield family
        yield from self._on_demand()
        for name, (text, attribute) in _HISTOGRAMS.items():
            yield self._histogram(name, text, attribute)
        yield self._split(
            CounterMetricFamily("vllm:request_success", "Sequences ended.", labels=(*_LABELS, "finished_reason")),
            lambda each: each.traffic.endings.items(),
        )
        yield self._split(
            CounterMetricFamily(
                "vllm:spec_decode_num_accepted_tokens_per_pos",
                "Draft tokens accepted, by their position in the draft.",
                labels=(*_LABELS, "position"),
            ),
            lambda each: each.traffic.accepted_by_position.items(),
        )
        yield self._split(
            CounterMetricFamily("xpuray:incidents", "Faults and slow spells.", labels=(*_LABELS, "kind")),
            lambda each: each.incidents.items(),
        )
        yield self._split(
            GaugeMetricFamily("xpuray:replica_state", "1 for the state in /status.", labels=(*_LABELS, "state")),
            lambda each: [(one, one == each.state) for one in (ON_DEMAND_STATES if each.is_on_demand else STATES)],
        )
        responses = CounterMetricFamily("xpuray:http_responses", "HTTP requests that have ended.", labels=_HTTP_LABELS)
        for route, counts in self._responses.items():
            for status, count in counts.items():
                responses.add_metric(["", "", route, str(status)], count)
        yield self._split(
            responses,
            lambda each: [(route, *count) for route, counts in each.responses.items() for count in counts.items()],
        )
        yield self._split(
            GaugeMetricFamily("vllm:cache_config_info", "The cache's settings, as labels.", labels=_CACHE_LABELS),
            lambda each: [(*msgspec.structs.astuple(each.cache), 1)] if each.cache else [],
        )
        yield self._split(
            GaugeMetricFamily("vllm:lora_requests_info", "The adapters in use, as labels.", labels=_LORA_LABELS),
            _adapter_info,
        )

    def _on_demand(self) -> Iterator[Metric]:
        for name, (text, figure) in _ON_DEMAND_COUNTERS.items():
            family = CounterMetricFamily(name, text, labels=_LABELS)
            for labels, snapshot in self._rows_of(family):
                if snapshot.is_on_demand:
                    family.add_metric(labels, figure(snapshot))
            if family.samples:
                yield family

    def _rows_of(self, family: Metric) -> list[tuple[list[str], Snapshot]]:
        return [(labels, each) for labels, each in self._labelled if each.has_counts or family.type == "gauge"]

    def _histogram(self, name: str, text: str, attribute: str) -> Metric:
        family = HistogramMetricFamily(name, text, labels=_LABELS)
        for labels, snapshot in self._rows_of(family):
            histogram: Histogram = getattr(snapshot.traffic, attribute)
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            family.add_metric(labels, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)
        return family

    def _split(self, family: CounterMetricFamily | GaugeMetricFamily, series: Callable[[Snapshot], _Series]) -> Metric:
        for labels, snapshot in self._rows_of(family):
            for *more, value in series(snapshot):
                family.add_metric([*labels, *map(str, more)], value)
        return family


def _adapter_info(snapshot: Snapshot) -> _Series:
    """Its value is the time, because routers look for the series with the greatest value."""
    use = snapshot.adapters
    return [(use.num_slots, ",".join(use.running), ",".join(use.waiting), time.time())] if use else []
