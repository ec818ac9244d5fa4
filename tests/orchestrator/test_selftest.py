import json
import os
from pathlib import Path

from xpuray.cli import main
from xpuray_kernels.interface import OPERATIONS

CHECKOUT = Path(__file__).parents[2]


def test_one_report_holds_every_backend_and_collective_a_wrong_kernel_and_no_secret(tmp_path, monkeypatch, capsys):
    paths = [CHECKOUT / "tests/support/planted_kernels", CHECKOUT, *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("FLAWS", "activation_is_wrong")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    path = tmp_path / "report.json"
    assert main(["selftest", "-tp", "2", "--device", "cpu", "--output", str(path)]) == 1
    assert f"1 failed. The report is in {path}." in capsys.readouterr().out

    report = json.loads(path.read_text())
    rows = {(row["name"], row["part"]): row for row in report["results"]}
    assert [key for key, row in rows.items() if row["state"] == "failed"] == [("ipex", "activation")]
    assert all(min(rows["reference", operation]["times_us"].values()) > 0 for operation in OPERATIONS)
    assert rows["vllm-xpu", "kernels"]["state"] == "absent" and ("oneccl", "all-reduce") in rows
    assert len(rows["gloo", "all-reduce"]["times_us"]) == 2
    assert report["doctor"] and "torch" in report["packages"] and "hf_secret" not in path.read_text()


def test_more_ranks_than_cards_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XPURAY_SYSROOT", str(tmp_path))
    assert main(["selftest", "-tp", "2", "--device", "xpu"]) == 1
    assert "0 were found" in capsys.readouterr().err
