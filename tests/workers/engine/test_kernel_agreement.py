"""Two ranks whose trials found different things. Times are planted, and vendors' backends are the reference renamed."""

import os
from functools import partial

import pytest

from tests.support.ranks import start_ranks
from tests.support.thread_ranks import on_threads
from tests.support.tiny_models import make_checkpoint
from xpuray_kernels.autotune import selection
from xpuray_kernels.autotune.trial.records import Findings, Outcome, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import OPERATIONS, OPTIONAL_OPERATIONS, UnsupportedError
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.device import Device
from xpuray_worker.engine import rank, startup
from xpuray_worker.engine.kernel_agreement import agree
from xpuray_worker.protocol.messages import Sampling

SIZES = ("hidden_size", "num_heads", "num_kv_heads", "head_size", "mlp_width", "vocab_size", "block_size")
SHAPES = Shapes(dtype="float32", graphs=True, **dict.fromkeys(SIZES, 8))


def findings(planted):
    """From a time, or an outcome's fields."""
    fields = planted if isinstance(planted, dict) else {"times_us": {"one": planted}}
    return Findings({each: Outcome(each, **fields) for each in OPERATIONS + OPTIONAL_OPERATIONS})


def plant(set_attribute, times):
    set_attribute(selection, "installed", lambda _: list(times))
    set_attribute(selection, "recall_or_try", lambda name, *_: findings(times[name]))


FAILED = {"problem": "it is wrong"}
UNRECORDABLE = {"times_us": {"one": 1.9}, "graph_problem": "it hangs"}


@pytest.mark.parametrize(
    ("first", "second", "errors", "expected"),
    [
        ({"ipex": 1, "triton": 1.1}, {"ipex": 3, "triton": 1}, {}, "triton"),
        ({"ipex": 1, "triton": 3}, {"ipex": 1.1, "triton": 1}, {}, "ipex"),
        ({"ipex": 1, "triton": 8}, {"ipex": FAILED, "triton": 8}, {}, "triton"),
        ({"ipex": 1, "triton": 8}, {"triton": 8}, {}, "triton"),
        ({"ipex": 1, "triton": FAILED}, {"ipex": FAILED, "triton": 1}, {}, "reference"),
        ({"ipex": 1, "triton": 2}, {"ipex": UNRECORDABLE, "triton": 2}, {}, "triton"),
        ({"ipex": 1, "triton": 2}, {"ipex": 1, "triton": 2}, {"ipex": 0.05}, "triton"),
        ({"ipex": 1, "triton": 2}, {"ipex": 1, "triton": 2}, {"ipex": 0.05, "triton": 0.04, "reference": 9}, "triton"),
    ],
)
def test_ranks_take_the_fastest_backend_that_passed_on_all_of_them(monkeypatch, first, second, errors, expected):
    selections = []
    for times in (first, second):
        plant(monkeypatch.setattr, {"reference": 99} | times)
        selections.append(selection.Selection("auto", Device.torch_device, SHAPES))
    known = [{}, {("norm", name): error for name, error in errors.items()}]
    one, other = on_threads(2, lambda own: agree(selections[own.rank], known[own.rank], Device(), own))
    assert one == other and one["norm"] == expected and "attention" not in one


def prepare_rank(flaw, folder):
    """Each rank finds another backend the fastest, and ipex is the faster for the two together."""

    class Triton(ReferenceBackend):
        name = "triton"

    class Ipex(ReferenceBackend):
        name = "ipex"

        def add_rms_norm(self, *arguments):
            return super().add_rms_norm(*arguments) * (1.05 if flaw == "norm" and state["rank"] else 1)

        def pack_experts(self, experts):
            if flaw == "refusal" and state["rank"] and state["is_loading"]:
                raise UnsupportedError("a shard has cut its blocks")
            return super().pack_experts(experts)

    def load_model(*arguments, kernels, **rest):
        state["is_loading"] = True
        (folder / str(state["rank"])).write_text(" ".join(kernels.names(("norm", "experts", "attention")).values()))
        try:
            return load(*arguments, kernels=kernels, **rest)
        finally:
            state["is_loading"] = False

    def serve(config, wiring, *rest):
        state["rank"] = wiring.rank
        plant(setattr, {"reference": 9, "ipex": 1.1 if wiring.rank else 0.5, "triton": 1})
        right_serve(config, wiring, *rest)

    state, load, right_serve = {"is_loading": False}, startup.load_model, rank._serve
    backends = {"reference": ReferenceBackend, "ipex": Ipex, "triton": Triton}
    os.environ["XDG_CACHE_HOME"] = str(folder)
    selection.load_backend = lambda name, _: backends[name]()
    startup.load_model, rank._serve = load_model, serve


@pytest.mark.parametrize(
    ("flaw", "shared"),
    [
        pytest.param(None, "ipex ipex", marks=pytest.mark.slow),
        pytest.param("norm", "triton ipex", marks=pytest.mark.slow),
        ("refusal", "ipex triton"),
    ],
)
def test_a_group_serves_with_shared_kernels_whatever_one_rank_finds(tmp_path, flaw, shared):
    model = str(make_checkpoint(tmp_path / "model", "qwen3.5-moe"))
    limits = {"max_num_seqs": 2, "max_model_len": 32, "speculative_config": SpeculativeConfig(method="none")}
    config = EngineConfig(model=model, collective="gloo", **limits)
    with start_ranks(config, 2, partial(prepare_rank, flaw, tmp_path)) as group:
        [completion] = group.generate([[1, 2, 3]], Sampling(max_tokens=2))
    assert len(completion.token_ids) == 2
    assert [(tmp_path / each).read_text() for each in "01"] == [f"{shared} ipex", f"{shared} triton"]
