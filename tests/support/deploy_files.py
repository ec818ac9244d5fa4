"""Reads the files in deploy/, and runs the programs that judge them."""

import json
import os
import re
import shutil
import subprocess
from collections import defaultdict

import pytest
import yaml

from tests.support.server import CHECKOUT

DEPLOY = CHECKOUT / "deploy"


def program(name):
    found = shutil.which(name, path=f"{CHECKOUT / '.venv/prometheus'}{os.pathsep}{os.environ['PATH']}")
    way_out = " scripts/fetch-promtool fetches it." if name.startswith("prom") else ""
    return found or pytest.skip(f"{name} is not installed.{way_out}")


def run(name, *words, **options):
    command = [program(name), *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120, **options)


def alert_rules():
    return [rule for group in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"] for rule in group["rules"]]


def dashboard():
    return json.loads((DEPLOY / "dashboard.json").read_text())


def dashboard_queries():
    """Each query, with the labels that its legend shows."""
    board = dashboard()
    queries = [(each["expr"], each["legendFormat"]) for panel in board["panels"] for each in panel.get("targets", [])]
    queries += [(each["expr"], each["titleFormat"] + each["textFormat"]) for each in board["annotations"]["list"]]
    for variable in board["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            queries.append((selector, "{{" + label + "}}"))
    return [(query, re.findall(r"\{\{(\w+)\}\}", legend)) for query, legend in queries]


def filled_in(query, engine=".+", model=".+"):
    """As Grafana would send it. A variable that is not known here stays, and Prometheus finds nothing."""
    values = {"__rate_interval": "5m", "__range": "10m", "instance": ".+", "model": model, "engine": engine}
    for name, value in values.items():
        query = re.sub(rf"\${name}\b", value, query)
    return query


def unit():
    """The values of each key of xpuray.service, whatever its section."""
    values = defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)$", (DEPLOY / "xpuray.service").read_text(), re.MULTILINE):
        values[key].append(value)
    return dict(values)


def metric_remarks(text):
    """What `promtool check metrics` says, apart from the two things that vLLM's names make it say."""
    result = run("promtool", "check", "metrics", input=text)
    assert result.returncode in (0, 3), result.stdout  # 3 is for remarks on style, 1 for text that it cannot parse
    inherited = r"(vllm|xpuray):\w+ metric names should not contain ':'|vllm:iteration_tokens_total non-counter .*"
    return [line for line in result.stdout.splitlines() if line and not re.fullmatch(inherited, line)]
