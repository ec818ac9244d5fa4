"""Two real ranks over a stand-in for xccl that has the faults which owners of Arc cards report."""

import pytest

from tests.support import ranks
from tests.support.oracle import Oracle
from tests.support.planted import fake_arc
from tests.support.tiny_models import make_checkpoint
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Sampling

PROMPT = list(range(3, 90))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(make_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.fixture
def group(folder, monkeypatch):
    def start(fault):
        monkeypatch.setenv("ARC_FAULT", fault)
        return ranks.start_ranks(EngineConfig(model=folder, kernels="reference", max_num_seqs=4), 2, fake_arc.install)

    return start


def assert_right(ranks, folder):
    [tokens] = [each.token_ids for each in ranks.generate([PROMPT], Sampling(max_tokens=8))]
    assert tokens == Oracle(folder).logprobs(PROMPT + tokens[:-1])[-8:].argmax(-1).tolist()


def test_a_first_start_lands_on_xccl_with_graphs(group, folder):
    with group("none") as ranks:
        assert (ranks.ready.collective, ranks.ready.fallbacks) == ("xccl", [])
        assert ranks.ready.capacity.graph_buckets == (1, 2, 4)
        assert_right(ranks, folder)


@pytest.mark.parametrize(
    ("fault", "cause", "is_checked_again"),
    [
        pytest.param("replays_garbage", "rank 1 wrong values in a replayed all-reduce", False, marks=pytest.mark.slow),
        ("replays_garbage_in_model", "failed its check", True),
    ],
)
def test_wrong_replays_on_one_rank_leave_the_group_right_and_eager(group, folder, fault, cause, is_checked_again):
    with group(fault) as ranks:
        [fallback] = ranks.ready.fallbacks
        assert "run eagerly" in fallback and cause in fallback and ranks.ready.capacity.graph_buckets == ()
        assert any("checks again" in proof for proof in ranks.ready.checks) == is_checked_again
        assert_right(ranks, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error"),
    [("nan_after_replay", "after a graph was replayed"), ("nan_after_replay_in_model", "wrong_answer")],
)
def test_a_group_whose_eager_sums_a_replay_has_spoilt_does_not_serve(group, fault, error):
    with pytest.raises(ranks.RankFailedError, match=error), group(fault):
        pass
