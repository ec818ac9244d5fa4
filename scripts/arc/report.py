"""Compiles recorded launches, prints a table, and fails if one breaks a rule. Runs in .venv-arc."""

import argparse
import json
import multiprocessing
import os
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from scripts.arc import toolchain
from scripts.arc.rules import Launch, violations

_ROW = "{:<26}{:<12}{:>9}{:>16}{:>14}{:>13}{:>17}"
# Each process holds a compiler of nearly a gigabyte.
_MAX_PROCESSES = 8


def distinct(launches):
    """Where a tuned launch and another share a variant, the tuned one stands for both, as its rules are stricter."""
    return list({toolchain.variant(launch): launch for launch in sorted(launches, key=lambda x: x.tuned)}.values())


def print_table(results):
    rows = defaultdict(list)
    for launch, outcome in results:
        rows[launch.card, _name(launch)].append((launch.tuned, outcome))
    print(
        _ROW.format("kernel", "target", "variants", "matrix engines", "shared bytes", "spill bytes", "(other shapes)")
    )
    for (card, name), row in sorted(rows.items()):
        tuned, others = ([outcome for is_tuned, outcome in row if is_tuned == wanted] for wanted in (True, False))
        products, on_engines = sum(x.products for x in tuned), sum(x.engine_products for x in tuned)
        engines = "-" if not products else "yes" if on_engines == products else "no"
        shared = max(outcome.shared_bytes for _, outcome in row)
        print(_ROW.format(name, card, len(row), engines, shared, _worst_spill(tuned), _worst_spill(others)))


def _can_compile(launch):
    return toolchain.HAS_DESCRIPTORS or not launch.has_descriptors


def _name(launch):
    return launch.kernel.rpartition(".")[2]


def _worst_spill(outcomes):
    return max((outcome.spill_bytes for outcome in outcomes if outcome.spill_bytes is not None), default="-")


def main():
    parser = argparse.ArgumentParser(prog="scripts/arc/check", description=__doc__)
    parser.add_argument("launches", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--spirv", action="store_true", help="stop at SPIR-V, which tells nothing of spills")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="as in: prefill battlemage bfloat16")
    arguments = parser.parse_args()

    launches = [Launch(**fields) for fields in json.loads(arguments.launches.read_text())]
    launches = [
        launch
        for launch in launches
        if set(arguments.only) <= {_name(launch), launch.card, *launch.model.replace(",", "").split()}
    ]
    left_out = {_name(launch) for launch in launches if not _can_compile(launch)}
    launches = distinct(filter(_can_compile, launches))
    if not launches:
        sys.exit(f"No launch matches all of {arguments.only}. Name a kernel, a target, a dtype or a head size.")
    print(f"Compiling {len(launches)} variants.", flush=True)
    processes = min(_MAX_PROCESSES, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(partial(toolchain.build, machine_code=not arguments.spirv), launches)
        results = list(zip(launches, outcomes, strict=True))

    print_table(results)
    if left_out:
        names = ", ".join(sorted(left_out))
        print(f"Not compiled for Arc, as this Triton has no tensor descriptors: the descriptor variants of {names}.")
    failures = [
        f"{_name(launch)} for {launch.card} ({launch.model}) {violation}"
        for launch, outcome in results
        for violation in violations(launch, outcome)
    ]
    if failures:
        sys.exit("\n".join([*failures, "The tiles are in kernels/xpuray_kernels/backends/triton/tiles.py."]))


if __name__ == "__main__":
    main()
