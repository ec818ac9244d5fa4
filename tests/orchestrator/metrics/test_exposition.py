import re
import time

import msgspec

from tests.support.scrape import Scrape
from tests.support.server import CHECKOUT
from xpuray.metrics import Snapshot, render
from xpuray.metrics.snapshot import Adapters, Cache

CACHE = Cache(
    block_size=64, num_gpu_blocks=200, cache_dtype="auto", enable_prefix_caching=False, gpu_memory_utilization=0.9
)
OF_VLLM = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info lora_requests_info "
    "gpu_cache_usage_perc num_requests_swapped cpu_cache_usage_perc",
    "counter": "prompt_tokens generation_tokens request_success num_preemptions prefix_cache_queries "
    "prefix_cache_hits corrupted_requests",
    "histogram": "time_to_first_token_seconds inter_token_latency_seconds request_time_per_output_token_seconds "
    "e2e_request_latency_seconds request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds "
    "request_prompt_tokens request_generation_tokens request_max_num_generation_tokens iteration_tokens_total "
    "time_per_output_token_seconds",
}


def snapshot(**fields):
    adapters = Adapters(num_slots=2, running=["law", "sql"], waiting=[])
    return Snapshot(
        **{"model_name": "m", "state": "ready", "is_healthy": True, "cache": CACHE, "adapters": adapters} | fields
    )


def scrape(*snapshots):
    return Scrape(render(snapshots).decode())


def test_the_names_that_dashboards_query_are_there_with_their_types_and_labels():
    seen = scrape(snapshot())
    expected = {(f"vllm:{name}", kind) for kind, names in OF_VLLM.items() for name in names.split()}
    assert expected <= {(family.name, family.type) for family in seen.families if family.samples}
    assert {(each.labels["model_name"], each.labels["engine"]) for each in seen.samples} == {("m", "0")}


def test_the_manual_lists_every_metric_and_no_other():
    rows = [line for line in (CHECKOUT / "docs/monitoring.md").read_text().splitlines() if line.startswith("| `")]
    listed = set(re.findall(r"`((?:vllm|xpuray):\w+)`", "".join(rows)))
    families = scrape(snapshot(is_on_demand=True)).families
    assert listed == {each.name + "_total" * (each.type == "counter") for each in families}


def test_only_an_on_demand_model_has_swaps_and_the_state_unloaded():
    assert b"unloaded" not in render([snapshot()]) and b"xpuray:model_" not in render([snapshot()])
    resting = snapshot(model_name="n", state="unloaded", is_on_demand=True)
    resting.traffic.num_unloads = 3
    samples = Scrape(render([snapshot(), resting], {"/v1/completions": {404: 2}}).decode()).samples
    names = ("xpuray:model_swaps_total", "xpuray:http_responses_total")
    assert [(each.labels["model_name"], each.value) for each in samples if each.name in names] == [("n", 3), ("", 2)]


def test_a_bucket_holds_all_that_is_at_most_its_bound():
    replica = snapshot()
    for length in (1, 20, 21, 10**7):
        replica.traffic.prompt_lengths.observe(length)
    seen, name = scrape(replica), "vllm:request_prompt_tokens"
    assert [seen(f"{name}_bucket", le=le) for le in ("1.0", "20.0", "50.0", "500000.0", "+Inf")] == [1, 2, 3, 3, 4]
    assert (seen(f"{name}_count"), seen(f"{name}_sum")) == (4, 10**7 + 42)


def test_snapshots_that_came_over_the_wire_are_rendered_together():
    replicas = [snapshot(engine=str(index), num_used_pages=50 * index) for index in range(2)]
    replicas[1].traffic.whole_s.observe(3.0)
    seen = scrape(*msgspec.msgpack.decode(msgspec.msgpack.encode(replicas), type=list[Snapshot]))
    assert [seen("vllm:kv_cache_usage_perc", engine=engine) for engine in "01"] == [0, 0.25]
    assert [seen("vllm:e2e_request_latency_seconds_sum", engine=engine) for engine in "01"] == [0, 3]


def test_routers_find_the_caches_size_and_the_adapters_in_labels():
    seen = scrape(snapshot())
    assert seen("vllm:cache_config_info", block_size="64", num_gpu_blocks="200", enable_prefix_caching="False") == 1
    labels = {"max_lora": "2", "running_lora_adapters": "law,sql", "waiting_lora_adapters": ""}
    assert 1e9 < seen("vllm:lora_requests_info", **labels) <= time.time()


def test_a_cache_that_is_switched_off_is_not_queried():
    replica = snapshot()
    replica.traffic.prompt_tokens = 9
    assert scrape(replica)("vllm:prefix_cache_queries_total") == 0


def test_a_name_stays_text_whatever_it_holds():
    name = 'a"} 1\nvllm:num_requests_running{x="\\ é'
    assert scrape(snapshot(model_name=name, num_running=3))("vllm:num_requests_running", model_name=name) == 3
