import pytest
import torch

from tests.support import flawed
from tests.support.devices import CardLike
from tests.support.tiny_models import make_checkpoint
from xpuray_kernels.autotune.selection import Selection
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_worker.config import EngineConfig
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.engine.self_check import SelfCheck, SelfCheckError


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), "qwen2")
    return EngineConfig(model=str(folder), kernels="reference", max_num_seqs=12)


@pytest.mark.parametrize(
    "changes",
    [{}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"max_model_len": 2}, {"max_num_batched_tokens": 12}],
    ids=str,
)
def test_a_sound_engine_passes_and_keeps_its_graphs(config, changes):
    ready = start_engine(config.replace(**changes), device=CardLike()).ready
    assert ready.capacity.graph_buckets == (1, 2, 4, 8, 12) and not ready.fallbacks
    proofs = ["On"] * ("dtype" in changes) + ["Chunked", "All"] + ["All"] * (len(changes.keys() - {"dtype"}) == 0)
    proofs += ["Steps"] * ("max_model_len" not in changes)
    assert [proof.split()[0] for proof in ready.checks] == proofs


@pytest.mark.parametrize(
    ("device", "cause"),
    [(flawed.StaleGraphs, "the graph for 4 sequences failed its check"), (flawed.NoRecording, "not permitted")],
)
def test_graphs_that_fail_are_dropped_aloud(config, device, cause):
    ready = start_engine(config, device=device()).ready
    [fallback] = ready.fallbacks
    assert ready.capacity.graph_buckets == () and "run eagerly" in fallback and cause in fallback


def test_a_kernel_that_failed_its_trial_under_a_graph_is_not_recorded(config, monkeypatch):
    monkeypatch.setattr(Selection, "graph_problem", lambda *_: "norm crashed")
    ready = start_engine(config, device=CardLike()).ready
    assert ready.capacity.graph_buckets == () and "because norm crashed" in ready.fallbacks[0]


@pytest.mark.parametrize(
    ("method", "flaw", "cause"),
    [
        ("write_cache", flawed.lose_writes_of_single_tokens, "chunked prefill and decoding agree"),
        ("gated_silu", flawed.overflow, "not finite"),
    ],
)
def test_an_engine_that_would_give_gibberish_does_not_start(config, monkeypatch, method, flaw, cause):
    monkeypatch.setattr(ReferenceBackend, method, flaw(getattr(ReferenceBackend, method)))
    with pytest.raises(SelfCheckError, match=cause):
        start_engine(config)


@torch.inference_mode()
def test_a_rank_that_disagrees_with_the_leader_is_caught(config):
    class SecondOfTwo(Alone):
        world_size = 2

        def all_gather(self, tensor):
            return tensor.new_tensor([tensor.flip(-1).tolist(), tensor.tolist()])

    engine = start_engine(config)
    check = SelfCheck(engine._runner, engine.capacity, SecondOfTwo(), torch.float32)
    with pytest.raises(SelfCheckError, match="the ranks agree"):
        check.check_eager()
