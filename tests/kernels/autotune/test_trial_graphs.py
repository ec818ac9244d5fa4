"""A trial must not lose a kernel over a recording that no step makes."""

import pytest

from xpuray_kernels.autotune.trial import __main__ as trial
from xpuray_kernels.autotune.trial.records import Request, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.delta import DeltaShape
from xpuray_kernels.ops.interface import OPERATIONS


@pytest.mark.parametrize(("operation", "method"), [("attention", "attend"), ("delta", "delta_net")])
def test_a_kernel_whose_prompts_cannot_be_recorded_keeps_its_graphs(monkeypatch, operation, method):
    backend, state, recorded = ReferenceBackend(), {"is_recording": False}, []
    right = getattr(backend, method)

    def run(x, *rest):
        if state["is_recording"]:
            recorded.append(len(x))
        return right(x, *rest)

    def time_us(call, device, *, as_graph):
        state["is_recording"] = as_graph
        call()
        state["is_recording"] = False
        return 1.0

    setattr(backend, method, run)
    monkeypatch.setattr(trial, "time_us", time_us)
    monkeypatch.setattr(trial, "load_backend", lambda *_: backend)
    sizes = {"hidden_size": 32, "num_heads": 2, "num_kv_heads": 1, "head_size": 16, "mlp_width": 32, "vocab_size": 9}
    shapes = Shapes(dtype="float32", block_size=16, graphs=True, delta=DeltaShape(1, 2, 16, 16, 4), **sizes)
    skipped = tuple(each for each in (*OPERATIONS, "delta") if each != operation)
    _, outcome = trial.run_trial(Request("reference", "cpu", shapes, skipped))
    assert not outcome.problem and set(outcome.times_us) >= {"one", "batch", "prompt"}
    assert recorded == ([1, 16, 10] if operation == "attention" else [1, 16])
