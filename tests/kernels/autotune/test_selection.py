import os
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest
import torch

from tests.support import flawed
from xpuray_kernels.autotune.ranking import choose
from xpuray_kernels.autotune.selection import BackendUnavailableError, Selection
from xpuray_kernels.autotune.trial import memory, process
from xpuray_kernels.autotune.trial.__main__ import run_trial
from xpuray_kernels.autotune.trial.records import AttentionShapes, Findings, Loaded, Outcome, Request, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.registry import BACKENDS, obstacle
from xpuray_kernels.ops.interface import OPERATIONS

CPU = torch.device("cpu")
SHAPES = Shapes(
    dtype="float32",
    hidden_size=64,
    num_heads=4,
    num_kv_heads=2,
    head_size=16,
    mlp_width=96,
    vocab_size=500,
    block_size=16,
    attentions=(AttentionShapes(4, 2, 16), AttentionShapes(4, 2, 16, window=40)),
)
ONCE = dict.fromkeys(OPERATIONS, 1)
CHECKOUT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def planted(monkeypatch, tmp_path):
    paths = [CHECKOUT / "tests/support/planted_kernels", CHECKOUT, *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(BACKENDS, "ipex", flawed.ENTRY)


def select_kernels(choice, device, shapes):
    selection = Selection(choice, device, shapes)
    return selection.load(selection.names), selection.fallbacks, selection.graph_problem(selection.names)


def timed(capturable=True, **times_us):
    return Findings({name: Outcome(name, 0, {"one": us, "batch": 2 * us}) for name, us in times_us.items()}, capturable)


def test_each_operation_goes_to_the_fastest_backend_that_passed():
    findings = {"reference": timed(**dict.fromkeys(OPERATIONS, 5)), "a": timed(norm=1, rope=9), "b": timed(norm=2)}
    findings["b"].outcomes["activation"] = Outcome("activation", 1, {"one": 0.1}, "wrong")
    assert choose(findings, ONCE, graphs=False) == dict.fromkeys(OPERATIONS, "reference") | {"norm": "a"}


@pytest.mark.parametrize(("graphs", "winner"), [(True, "reference"), (False, "quick")])
def test_a_quicker_attention_is_not_worth_the_loss_of_graphs(graphs, winner):
    findings = {"reference": timed(**dict.fromkeys(OPERATIONS, 5)), "quick": timed(False, attention=4)}
    assert choose(findings, ONCE, graphs=graphs)["attention"] == winner


@pytest.mark.parametrize(
    ("recorded_us", "calls", "winner"), [(86, 48, "triton"), (900, 48, "vendor"), (900, 1, "triton")]
)
def test_a_kernel_that_leaves_the_graph_wins_only_if_it_pays_for_every_launch_of_the_step(recorded_us, calls, winner):
    def outcome(name, recorded_us):
        return Outcome(name, 0, {"one": recorded_us}, eager_times_us={"one": recorded_us + 40})

    findings = {
        "triton": Findings({"norm": outcome("norm", 2), "delta": outcome("delta", recorded_us)}),
        "vendor": Findings({"delta": Outcome("delta", 0, {"one": 38}, graph_problem="it cannot be recorded")}),
    }
    assert choose(findings, {"norm": 128, "delta": calls}, graphs=True)["delta"] == winner


def test_without_graphs_kernels_compete_at_their_eager_times():
    findings = {
        "triton": Findings({"norm": Outcome("norm", 0, {"one": 2}, eager_times_us={"one": 30})}),
        "vendor": Findings({"norm": Outcome("norm", 0, {"one": 3}, eager_times_us={"one": 8})}),
        "reference": timed(False, attention=5),
    }
    assert choose(findings, {"norm": 1}, graphs=True)["norm"] == "triton"
    assert choose(findings, {"norm": 1, "attention": 1}, graphs=True)["norm"] == "vendor"


def test_a_named_backend_competes_with_its_variants_and_with_no_other(monkeypatch):
    found = {"triton": timed(norm=5, attention=5), "triton-descriptors": timed(attention=4), "reference": timed(norm=1)}
    monkeypatch.setattr("xpuray_kernels.autotune.selection.installed", lambda device: list(found))
    monkeypatch.setattr("xpuray_kernels.autotune.selection.obstacle", lambda *_: None)
    monkeypatch.setattr("xpuray_kernels.autotune.selection.recall_or_try", lambda name, *_: found[name])
    selection = Selection("triton", CPU, SHAPES)
    assert (selection.names["norm"], selection.names["attention"]) == ("triton", "triton-descriptors")
    selection.reject("attention", "triton-descriptors")
    assert selection.names["attention"] == "triton"


@pytest.mark.parametrize(
    ("operation", "is_refusal", "starts"), [("delta", True, True), ("delta", False, False), ("norm", True, False)]
)
def test_a_named_backend_may_leave_only_rare_shapes_to_the_reference(monkeypatch, operation, is_refusal, starts):
    found = timed(norm=1, delta=1)
    found.outcomes[operation] = Outcome(operation, problem="it has no such kernel", is_refusal=is_refusal)
    monkeypatch.setattr("xpuray_kernels.autotune.selection.recall_or_try", lambda *_: found)
    if starts:
        selection = Selection("ipex", CPU, SHAPES)
        assert (selection.names["norm"], selection.names["delta"]) == ("ipex", "reference")
        assert selection.fallbacks == ["The ipex backend is left out for delta: it has no such kernel."]
    else:
        with pytest.raises(BackendUnavailableError, match=f"{operation}: it has no such kernel"):
            Selection("ipex", CPU, SHAPES)


@pytest.mark.parametrize(
    ("unrecordable", "without_graphs", "num_processes"),
    [({"activation"}, {"activation"}, 3), (set(OPERATIONS), set(OPERATIONS), 4)],
)
def test_a_kernel_that_breaks_a_graph_costs_the_others_nothing(
    monkeypatch, unrecordable, without_graphs, num_processes
):
    def answers(request):
        requests.append(request)
        yield Loaded(OPERATIONS, True)
        for operation in OPERATIONS:
            if operation not in request.skipped:
                if request.shapes.graphs and operation in unrecordable:
                    raise process._BrokeDownError("it crashed")
                yield Outcome(operation, 0, {"one": 1 if request.shapes.graphs else 9})

    requests = []
    monkeypatch.setattr(process, "_answers", answers)
    findings = process.try_backend("ipex", "cpu", msgspec.structs.replace(SHAPES, graphs=True), lambda: None)
    seen = {name: (each.times_us["one"], each.graph_problem) for name, each in findings.outcomes.items()}
    assert seen == {name: (9, "it crashed") if name in without_graphs else (1, None) for name in OPERATIONS}
    assert len(requests) == num_processes


def test_wrong_crashing_and_slow_kernels_lose_and_are_not_tried_again(monkeypatch):
    monkeypatch.setenv("FLAWS", "norm_crashes activation_is_wrong")
    kernels, (crash, wrong), _ = select_kernels("auto", CPU, SHAPES)
    assert "ipex" not in {kernels.names()[operation] for operation in ("norm", "activation", "attention")}
    assert "ipex backend is left out for norm: it crashed (Segmentation fault" in crash
    assert "activation: its results are off by" in wrong

    monkeypatch.setattr(memory, "try_backend", Mock(side_effect=InterruptedError))
    again, fallbacks, _ = select_kernels("auto", CPU, SHAPES)
    assert again.names() == kernels.names() and fallbacks == [crash, wrong]
    with pytest.raises(BackendUnavailableError, match=r"--kernels ipex failed its check for norm.*--kernels auto"):
        select_kernels("ipex", CPU, SHAPES)
    with pytest.raises(InterruptedError):
        select_kernels("auto", CPU, msgspec.structs.replace(SHAPES, head_size=32))
    monkeypatch.setattr(memory, "_describe_device", lambda device: ["another driver"])
    with pytest.raises(InterruptedError):
        select_kernels("auto", CPU, SHAPES)


def test_a_kernel_that_hangs_meets_the_deadline_and_the_rest_are_still_tried(monkeypatch):
    monkeypatch.setenv("FLAWS", "rope_hangs")
    deadlines_s = iter([180, 180, 1, *[180] * 9])  # only the wait for rope is cut short
    findings = process.try_backend(
        "ipex", "cpu", SHAPES, lambda: monkeypatch.setattr(process, "DEADLINE_S", next(deadlines_s))
    )
    problems = {name: outcome.problem for name, outcome in findings.outcomes.items()}
    assert problems == {"norm": None, "activation": None, "rope": "it hung for 1 s", "attention": None}


def test_a_device_that_cannot_record_graphs_keeps_its_kernels_and_loses_the_graphs(monkeypatch):
    monkeypatch.setenv("FLAWS", "")
    kernels, _, graph_problem = select_kernels("ipex", CPU, msgspec.structs.replace(SHAPES, graphs=True))
    assert kernels.norm.name == "ipex" and "ipex's norm failed its trial under a graph" in graph_problem


def test_a_quicker_kernel_that_fails_under_a_graph_loses():
    quick = Findings({"norm": Outcome("norm", 0, {"one": 1}, graph_problem="it crashed")})
    findings = {"reference": timed(**dict.fromkeys(OPERATIONS, 5)), "quick": quick}
    assert choose(findings, ONCE, graphs=True)["norm"] == "reference"


@pytest.mark.parametrize(("code", "passes"), [("OUT_OF_DEVICE_MEMORY", True), ("INVALID_ARGUMENT", False)])
def test_a_full_intel_card_is_not_held_against_a_backend(monkeypatch, code, passes):
    error = RuntimeError(f"Native API failed. Native API returns: UR_RESULT_ERROR_{code}")
    monkeypatch.setattr("xpuray_kernels.backends.reference.ReferenceBackend.gated_silu", Mock(side_effect=error))
    others = tuple(each for each in OPERATIONS if each != "activation")
    _, outcome = run_trial(Request("reference", "cpu", SHAPES, others))
    assert code in outcome.problem and outcome.is_transient == passes


def test_a_backend_that_ends_the_process_as_it_loads_is_refused_with_its_last_words(monkeypatch):
    monkeypatch.setenv("FLAWS", "exits_on_import")
    with pytest.raises(BackendUnavailableError, match="status 127: wrong torch version"):
        select_kernels("ipex", CPU, SHAPES)


def test_a_named_backend_is_used_even_where_it_is_slower(monkeypatch):
    monkeypatch.setenv("FLAWS", "")
    kernels, fallbacks, _ = select_kernels("ipex", CPU, SHAPES)
    assert (kernels.attention.name, kernels.sample.name, fallbacks) == ("ipex", "reference", [])


@pytest.mark.parametrize("name", ["triton", "vllm-xpu"])
def test_a_backend_for_another_device_is_refused(monkeypatch, name):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BackendUnavailableError, match="the device is cpu"):
        select_kernels(name, CPU, SHAPES)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_to_16_bits_does_not_fail_a_right_backend(dtype):
    _, *outcomes = run_trial(Request("reference", "cpu", msgspec.structs.replace(SHAPES, dtype=dtype)))
    assert [outcome.problem for outcome in outcomes] == [None] * len(OPERATIONS)


def try_fp8_cache(backend, device, dtype):
    shapes = msgspec.structs.replace(SHAPES, dtype=dtype, has_fp8_cache=True, attentions=())
    _, outcome = run_trial(Request(backend, str(device), shapes, tuple(set(OPERATIONS) - {"attention"})))
    return outcome


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("reference", "bfloat16"), ("reference", "float16"), pytest.param("triton", "float16", marks=pytest.mark.slow)],
)
def test_a_right_backend_passes_its_trial_with_an_fp8_cache(device, name, dtype):
    if reason := obstacle(name, device):
        pytest.skip(reason)
    outcome = try_fp8_cache(name, device, dtype)
    assert (outcome.operation, outcome.problem) == ("attention", None)


@pytest.mark.parametrize("flaw", [lambda x: (x.view(torch.int16) & -16).view(x.dtype), lambda x: x.clamp(-240, 240)])
def test_an_fp8_cache_that_truncates_or_saturates_early_fails_its_trial(monkeypatch, flaw):
    def write_cache(self, key, value, cache, slots):
        ReferenceBackend.write_cache(self, flaw(key), flaw(value), cache, slots)

    monkeypatch.setenv("FLAWS", "")
    monkeypatch.setattr(flawed.FlawedBackend, "write_cache", write_cache)
    assert "its results are off by" in try_fp8_cache("ipex", CPU, "bfloat16").problem


def test_with_an_fp8_cache_the_packed_backend_is_not_tried_and_is_no_fallback(monkeypatch):
    monkeypatch.setattr("xpuray_kernels.autotune.selection.installed", lambda device: ["reference", "packed"])
    monkeypatch.setattr(memory, "try_backend", Mock(side_effect=InterruptedError))
    wide = msgspec.structs.replace(SHAPES, hidden_size=256)
    with pytest.raises(InterruptedError):
        select_kernels("auto", CPU, wide)
    kernels, fallbacks, _ = select_kernels("auto", CPU, msgspec.structs.replace(wide, has_fp8_cache=True))
    assert (set(kernels.names().values()), fallbacks) == ({"reference"}, [])


def try_lora(backend, device, dtype):
    shapes = msgspec.structs.replace(SHAPES, dtype=dtype, lora_rank=8)
    _, outcome = run_trial(Request(backend, str(device), shapes, OPERATIONS))
    return outcome


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("reference", "bfloat16"), ("reference", "float16"), pytest.param("triton", "float16", marks=pytest.mark.slow)],
)
def test_a_right_backend_passes_its_trial_for_lora(device, name, dtype):
    if reason := obstacle(name, device):
        pytest.skip(reason)
    outcome = try_lora(name, device, dtype)
    assert (outcome.operation, outcome.problem, set(outcome.times_us)) == ("lora", None, {"one", "batch", "prompt"})


def test_an_expand_that_does_nothing_fails_its_trial(monkeypatch):
    monkeypatch.setenv("FLAWS", "")
    monkeypatch.setattr(flawed.FlawedBackend, "operations", ("lora",))
    monkeypatch.setattr(flawed.FlawedBackend, "lora_expand", Mock())
    assert "its results are off by" in try_lora("ipex", CPU, "bfloat16").problem
