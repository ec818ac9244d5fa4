"""The alert rules and the dashboard, judged by promtool over the text that `/metrics` really gives."""

import itertools
import json
import re
from collections import defaultdict

import pytest
import yaml

from tests.support.deploy_files import DEPLOY, alert_rules, dashboard, dashboard_queries, filled_in, metric_remarks, run
from tests.support.scrape import Scrape
from tests.support.server import CHECKOUT
from xpuray.metrics import Snapshot, render
from xpuray.metrics.snapshot import ON_DEMAND_STATES, Adapters, Cache, Histogram, Traffic
from xpuray.supervision.incident import IncidentBook

TARGET = {"job": "xpuray", "instance": "a:8000"}
CACHE = Cache(
    block_size=64, num_gpu_blocks=200, cache_dtype="auto", enable_prefix_caching=True, gpu_memory_utilization=0.9
)
GROUPING = r"\b(?:by|without|on|ignoring) ?\(([^)]*)\)"


def replica(minute, *, engine=0, faults=0, **fields):
    """One that has generated 10 tokens a second, and met `faults` faults of every kind, for so many minutes."""
    traffic = Traffic(
        prompt_tokens=1200 * minute,
        cached_tokens=300 * minute,
        generation_tokens=600 * minute,
        num_corrupted=faults * minute,
        num_resumed=faults * minute,
        host_queried_tokens=900 * minute,
        restored_tokens=450 * minute,
        num_loads=minute,
        num_unloads=minute,
        load_s=20 * minute,
        num_drafts=120 * minute,
        num_draft_tokens=480 * minute,
        accepted_by_position={0: 120 * minute, 1: 90 * minute, 2: 30 * minute},
        endings={"stop": 6 * minute, "length": 0, "abort": 0, "error": faults * minute},
    )
    for name in traffic.__struct_fields__:
        if isinstance(histogram := getattr(traffic, name), Histogram):
            for _ in range(minute):
                histogram.observe(50 if faults else 0.5)
    usual = {
        "model_name": "m",
        "state": "ready",
        "is_healthy": True,
        "num_running": 4,
        "num_used_pages": 50,
        "num_waiting": faults,
        "num_fallbacks": faults,
        "num_preemptions": 2 * faults * minute,
        "num_restarts": faults * minute,
        "incidents": dict.fromkeys(IncidentBook(print).counts, faults * minute),
        "cache": CACHE,
        "adapters": Adapters(num_slots=2, running=["sql"], waiting=[]),
    }
    return Snapshot(engine=str(engine), traffic=traffic, **usual | fields)


def two_healthy(minute):
    return [replica(minute), replica(minute, engine=1)]


def one_troubled(minute):
    return [replica(minute), replica(minute, engine=1, faults=1, is_on_demand=True)]


def selector(name, labels):
    return name + "{" + ", ".join(f"{key}={json.dumps(value)}" for key, value in labels.items()) + "}"


@pytest.fixture
def expect(tmp_path):
    """Scrapes `replicas(minute)` each minute, and then has promtool compare each query with {labels: value}."""

    def check(replicas, answers, minutes=10):
        series = defaultdict(list)
        for minute in range(minutes + 1):
            series[selector("up", TARGET)].append(1)
            for sample in Scrape(render(replicas(minute)).decode()).samples:
                series[selector(sample.name, sample.labels | TARGET)].append(sample.value)
        test = {
            "interval": "1m",
            "input_series": [{"series": name, "values": " ".join(map(str, each))} for name, each in series.items()],
            "promql_expr_test": [
                {
                    "expr": query,
                    "eval_time": f"{minutes}m",
                    "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
                }
                for query, samples in answers.items()
            ],
        }
        (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": [test]}))
        result = run("promtool", "test", "rules", tmp_path / "test.yml")
        assert result.returncode == 0, result.stdout

    return check


def query_of(title):
    [panel] = [panel for panel in dashboard()["panels"] if panel["title"] == title]
    return panel["targets"][0]["expr"]


def unknown_names(query):
    """The metrics, labels and labels' values in a query that no server exports."""
    exported = defaultdict(lambda: defaultdict(set))
    for sample in Scrape(render([replica(1, is_on_demand=True)]).decode()).samples:
        for label, value in (sample.labels | TARGET).items():
            exported[sample.name][label].add(value)
    exported["up"] = {label: {value} for label, value in TARGET.items()}
    grouped = set(re.findall(r"\w+", " ".join(re.findall(GROUPING, query))))
    rest = re.sub(rf"{GROUPING}|\[.*?\]", "", query)
    unknown = set()
    for name, call, matchers in re.findall(r"\b([a-z][\w:]*)(?:( *\()|(\{.*?\}))?", rest):
        if call or name in ("and", "or", "unless"):
            continue
        if name not in exported:
            unknown.add(name)
            continue
        grouped -= exported[name].keys()
        for label, values in re.findall(r'(\w+)[=!]~?=?"(.*?)"', matchers):
            if label not in exported[name]:
                unknown.add(label)
            elif not values.startswith("$"):
                unknown |= set(values.split("|")) - exported[name][label]
    return unknown | grouped


def test_promtool_parses_the_metrics_and_remarks_only_on_the_style_of_vllms_names():
    replicas = [replica(3, faults=1), replica(0, engine=1, model_name='a"}\n\\ é', state="starting", cache=None)]
    assert metric_remarks(render(replicas).decode()) == []


@pytest.mark.parametrize("words", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_the_configuration_and_passes_the_rules_own_tests(words):
    result = run("promtool", *words.split(), cwd=DEPLOY)
    assert result.returncode == 0, result.stdout


def test_those_tests_show_every_alert_both_firing_and_quiet():
    tests = yaml.safe_load((DEPLOY / "alerts.test.yml").read_text())["tests"]
    shown = {(each["alertname"], bool(each["exp_alerts"])) for test in tests for each in test["alert_rule_test"]}
    assert shown == {(rule["alert"], fires) for rule in alert_rules() for fires in (True, False)}


def test_the_manual_lists_every_alert_with_its_severity():
    listed = re.findall(r"^\| `(Xpuray\w+)` \| (\w+) \|", (CHECKOUT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted((rule["alert"], rule["labels"]["severity"]) for rule in alert_rules())


def test_every_query_names_only_metrics_and_labels_that_are_exported():
    queries = [query for query, _ in dashboard_queries()] + [rule["expr"] for rule in alert_rules()]
    assert {query: names for query in queries if (names := unknown_names(query))} == {}


def test_a_misspelt_metric_label_or_value_would_be_noticed():
    query = 'sum by (rank) (rate(xpuray:incidents_total{kind!~"hang|hung", card="0"}[5m])) / vllm:tokens'
    assert unknown_names(query) == {"rank", "hung", "card", "vllm:tokens"}


def test_a_healthy_server_raises_no_alert(expect):
    expect(two_healthy, {"ALERTS": {}}, minutes=5)


def test_a_troubled_replica_raises_its_alerts_and_its_neighbour_none(expect):
    own = ("Incident", "RestartLoop", "WrongAnswer", "LogitsNotFinite", "Fallback", "Backlog", "Preempting")
    firing = {selector("", {"alertname": f"Xpuray{name}", "engine": "1"}): 1 for name in own}
    firing |= {selector("", {"alertname": f"Xpuray{name}"}): 1 for name in ("RequestErrors", "SlowFirstToken")}
    expect(one_troubled, {'group by (alertname, engine) (ALERTS{alertstate="firing"})': firing}, minutes=20)


def test_every_dashboard_query_gives_numbers_with_the_labels_of_its_legend(expect):
    answers = {}
    for query, labels in dashboard_queries():
        numbers = f"({filled_in(query)}) > -Inf"  # which NaN is not
        answers[f"group({numbers})"] = {"{}": 1}
        for label in labels:
            answers[f'group by (has) (label_replace({numbers}, "has", "it", "{label}", ".+"))'] = {'{has="it"}': 1}
    expect(one_troubled, answers)


def test_the_dashboard_adds_replicas_up_and_can_show_one(expect):
    totals = {"Replicas serving": 2, "Tokens a second": 20, "Waiting": 1, "Restarts": 10, "Fallbacks": 1}
    answers = {f"round({filled_in(query_of(title))})": {"{}": value} for title, value in totals.items()}
    second = {"Generated tokens a second": 10, "Cache in use": 0.25, "Prefix cache hits": 0.25, "Running": 4}
    second_labels = {"instance": "a:8000", "model_name": "m", "engine": "1"}
    for title, value in (
        second | {"Preemptions a minute": 2, "Acceptance length": 3, "Draft tokens accepted": 0.5}
    ).items():
        answers[f"round({filled_in(query_of(title), engine='1')}, 0.25)"] = {selector("", second_labels): value}
    expect(one_troubled, answers)


def test_the_dashboard_tells_models_apart_and_an_unloaded_one_raises_no_alert(expect):
    def two_models(minute):
        resting = {"state": "unloaded", "is_healthy": False, "is_on_demand": True, "num_running": 0}
        return [replica(minute), replica(minute, model_name="n", **resting)]

    labels = '{{instance="a:8000", model_name="{}", engine="0"}}'.format
    answers = {
        filled_in(query_of("Running")): {labels("m"): 4, labels("n"): 0},
        filled_in(query_of("Replicas serving"), model="n"): {"{}": 0},
        f"round({filled_in(query_of('Time of a load'))})": {'{instance="a:8000", model_name="n"}': 20},
        "ALERTS": {},
    }
    expect(two_models, answers, minutes=5)


def test_the_timeline_calls_every_state_by_its_name(expect):
    [panel] = [panel for panel in dashboard()["panels"] if panel["type"] == "state-timeline"]
    [mapping] = panel["fieldConfig"]["defaults"]["mappings"]
    numbers = {shown["text"]: int(number) for number, shown in mapping["options"].items()}
    seen = {
        f'{{instance="a:8000", model_name="m", engine="{index}"}}': numbers[state]
        for index, state in enumerate(ON_DEMAND_STATES)
    }
    replicas = [
        replica(0, engine=index, state=state, is_on_demand=True) for index, state in enumerate(ON_DEMAND_STATES)
    ]
    expect(lambda _: replicas, {filled_in(query_of("State")): seen}, minutes=1)


def test_panels_lie_apart_on_grafanas_grid_and_use_the_chosen_data_source():
    panels, cells = dashboard()["panels"], []
    for x, y, width, height in ([panel["gridPos"][key] for key in "xywh"] for panel in panels):
        cells += itertools.product(range(x, x + width), range(y, y + height))
    assert len(cells) == len(set(cells)) and max(x for x, _ in cells) == 23
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert {panel["datasource"]["uid"] for panel in panels if panel["type"] != "row"} == {"${datasource}"}
