"""The rows that the device's side of `xpuray selftest` gives. Trials run in this process."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.devices import CardLike
from tests.support.tiny_encoders import make_encoder
from tests.workers.distributed.test_check import Frozen, Threads
from xpuray_kernels.autotune.trial import __main__ as trial
from xpuray_kernels.autotune.trial.records import Findings, Outcome, Request
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import OPERATIONS, OPTIONAL_OPERATIONS, UnsupportedError
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.engine.selftest import __main__ as selftest
from xpuray_worker.engine.selftest.records import RECORDING, ModelPart
from xpuray_worker.engine.selftest.shapes import forms, left_out, shapes_to_try

CONFIG = EngineConfig(model="none", device="cpu", collective="gloo")
FIXTURES = Path(__file__).parents[2] / "workers/loading/quantization/fixtures"


class Xpu(CardLike):
    kind = "xpu"


@pytest.mark.parametrize("device", [Device(), Xpu()], ids=["cpu", "xpu"])
def test_the_built_in_shapes_cover_every_operation_and_width(device):
    tried = {each for shapes in shapes_to_try(CONFIG, device, None) for each in forms(shapes).items()}
    assert {operation for operation, _ in tried} == {*OPERATIONS, *OPTIONAL_OPERATIONS}
    assert {(operation, form) for operation in ("quantized", "experts") for form in ("int4", "fp8")} < tried
    assert any("FP8 cache" in form for _, form in tried)


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_model_gives_its_own_operations_and_the_others_are_named(tmp_path, has_weights):
    ignored = () if has_weights else ("*.safetensors",)
    folder = shutil.copytree(FIXTURES / "gptq-qwen3.5", tmp_path / "model", ignore=shutil.ignore_patterns(*ignored))
    (shapes,) = shapes_to_try(CONFIG.replace(dtype="bfloat16"), Device(), ModelPart(str(folder), 0, 1))
    assert {"quantized", "delta"} < set(shapes.operations) and shapes.weight_format.scale_dtype == "float16"
    untried = [(operation, form) for operation, form, _ in left_out([shapes], has_model=True)]
    assert untried == [("experts", ""), ("attention", "FP8 cache"), ("graphs", "")]


def test_an_encoder_gives_its_one_operation(tmp_path):
    model = make_encoder(tmp_path)
    (shapes,) = shapes_to_try(CONFIG, Device(), ModelPart(str(tmp_path), 0, 1))
    assert shapes.operations == ("encoder",) and shapes.hidden_size == model.config.hidden_size
    assert not list(left_out([shapes], has_model=True))


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("spoil", "state"),
    [
        (lambda right: right, "passed"),
        (lambda right: 2 * right, "failed"),
        (lambda _: throw(RuntimeError("device lost")), "failed"),
        (lambda _: throw(AssertionError()), "failed"),
        (lambda _: throw(UnsupportedError("it has no kernel for this width")), "absent"),
    ],
)
def test_a_kernel_is_reported_once_and_a_refusal_is_no_failure(monkeypatch, spoil, state):
    class Planted(ReferenceBackend):
        operations = ("activation",)

        def gated_silu(self, gate_up):
            return spoil(super().gated_silu(gate_up))

    def try_here(name, device, shapes, on_progress):
        _, *outcomes = trial.run_trial(Request(name, device, shapes))
        return Findings({outcome.operation: outcome for outcome in outcomes})

    monkeypatch.setattr(trial, "load_backend", lambda name, device: Planted(device))
    monkeypatch.setattr(selftest, "try_backend", try_here)
    rows = selftest.try_kernels("planted", Device(), shapes_to_try(CONFIG, Device(), None))
    assert [(row["part"], row["state"]) for row in rows] == [("activation", state)]


def test_a_crash_at_later_shapes_is_not_hidden_by_an_earlier_pass(monkeypatch):
    outcomes = iter([Outcome("norm", 0.0), Outcome("norm", problem="it crashed (Aborted)"), Outcome("norm", 0.0)])
    monkeypatch.setattr(selftest, "try_backend", lambda *_: Findings({"norm": next(outcomes)}))
    rows = selftest.try_kernels("planted", Device(), shapes_to_try(CONFIG, Device(), None)[:3])
    assert [row["state"] for row in rows] == ["passed", "failed"]


@pytest.mark.parametrize(("device", "state"), [(CardLike, "passed"), (Frozen, "failed"), (Device, "absent")])
def test_replayed_sums_have_a_row_of_their_own(monkeypatch, device, state):
    monkeypatch.setattr(selftest, "_DECODE_SUMS", 3)
    slots, barrier = [None] * 2, threading.Barrier(2, timeout=60)

    def rows_of(rank):
        return list(selftest.reduce(CONFIG, device(), Threads(rank, slots, barrier, {}), None))

    with ThreadPoolExecutor(2) as pool:
        rows, _ = pool.map(rows_of, range(2))
    assert [(row["part"], row["state"]) for row in rows] == [("all-reduce", "passed"), (RECORDING, state)]
