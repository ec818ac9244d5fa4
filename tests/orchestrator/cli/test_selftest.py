import json
import os
from pathlib import Path

import pytest

from xpuray.cli import main
from xpuray.cli.selftest import processes as selftest
from xpuray_kernels.ops.interface import OPERATIONS, OPTIONAL_OPERATIONS
from xpuray_worker.engine.selftest.records import RECORDING, result

CHECKOUT = Path(__file__).parents[3]


@pytest.mark.own_server
def test_one_report_holds_every_backend_and_collective_a_wrong_kernel_and_no_secret(tmp_path, monkeypatch, capsys):
    paths = [CHECKOUT / "tests/support/planted_kernels", CHECKOUT, *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("FLAWS", "activation_is_wrong")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    path = tmp_path / "report.json"
    assert main(["selftest", "-tp", "2", "--device", "cpu", "--output", str(path)]) == 1
    untried, verdict = capsys.readouterr().out.splitlines()[-2:]
    assert verdict.endswith(f" passed and 1 failed. The report is in {path}.")
    assert untried.startswith("Not tried: ") and "vllm-xpu kernels" in untried and f"gloo {RECORDING}" in untried

    report = json.loads(path.read_text())
    rows = {(row["name"], row["part"]): row for row in report["results"]}
    assert [key for key, row in rows.items() if row["state"] == "failed"] == [("ipex", "activation")]
    for operation in OPERATIONS + OPTIONAL_OPERATIONS:
        assert min(rows["reference", operation]["times_us"].values()) > 0
    assert rows["vllm-xpu", "kernels"]["state"] == "absent" and ("oneccl", "all-reduce") in rows
    assert min(rows["gloo", "all-reduce"]["link"].values()) > 0 and report["link"]["name"] in ("oneccl", "gloo")
    assert report["doctor"] and "torch" in report["packages"] and "hf_secret" not in path.read_text()


@pytest.mark.parametrize(
    ("num_answers", "states"),
    [
        (0, {"all-reduce": "failed", RECORDING: "absent"}),
        (1, {"all-reduce": "passed", RECORDING: "failed"}),
        (2, {"all-reduce": "passed", RECORDING: "passed", "closing": "failed"}),
    ],
)
def test_a_hang_is_put_down_to_the_check_that_was_running(tmp_path, monkeypatch, num_answers, states):
    def answers(config, environments, parts, deadline_s):
        if len(environments) == 1:
            yield {"libraries": {"gloo": None}}
            return
        yield from [result(part, "gloo", None) for part in ("all-reduce", RECORDING)][:num_answers]
        raise selftest._BrokeDownError("it hung")

    monkeypatch.setattr(selftest, "_answers", answers)
    monkeypatch.setattr("xpuray.cli.selftest.examine", list)
    path = tmp_path / "report.json"
    assert main(["selftest", "-tp", "2", "--device", "cpu", "--output", str(path)]) == 1
    assert {row["part"]: row["state"] for row in json.loads(path.read_text())["results"]} == states


def test_the_link_is_that_of_the_first_library_that_works_and_from_its_graph(tmp_path, monkeypatch, capsys):
    def answers(config, environments, parts, deadline_s):
        if len(environments) == 1:
            yield {"libraries": {"xccl": None, "ccl": None, "gloo": None}}
        elif config.collective == "xccl":
            raise selftest._BrokeDownError("it hung")
        else:
            for part, latency_s in (("all-reduce", 90e-6), (RECORDING, 42e-6)):
                link = {"latency_s": latency_s, "bytes_per_s": 10.3e9 if config.collective == "ccl" else 1e9}
                yield result(part, config.collective, None) | {"link": link}

    monkeypatch.setattr(selftest, "_answers", answers)
    monkeypatch.setattr("xpuray.cli.selftest.examine", list)
    path, command = tmp_path / "report.json", "xpuray plan --link 42.0,10.3"
    main(["selftest", "-tp", "2", "--device", "cpu", "--output", str(path)])
    assert f"Link: 42 µs, 10.3 GB/s, with ccl. To rank layouts for it: {command}\n" in capsys.readouterr().out
    figures = {"latency_s": 42e-6, "bytes_per_s": 10.3e9, "name": "ccl", "is_in_a_graph": True, "plan": command}
    assert json.loads(path.read_text())["link"] == figures


@pytest.mark.parametrize(
    ("arguments", "words"), [(["-q", "fp8"], "--quantization needs a MODEL"), (["./missing"], "no folder ./missing")]
)
def test_a_bad_model_or_a_flag_without_one_is_refused(capsys, arguments, words):
    assert main(["selftest", "--device", "cpu", *arguments]) == 1
    assert words in capsys.readouterr().err


def test_more_ranks_than_cards_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XPURAY_SYSROOT", str(tmp_path))
    assert main(["selftest", "-tp", "2", "--device", "xpu"]) == 1
    assert "0 were found" in capsys.readouterr().err
