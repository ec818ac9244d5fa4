"""A draft model's own logits. The oracle is transformers."""

import pytest

from tests.support.drafter_logits import record_passes
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.running.drafters.draft_model import DraftModel

SETTINGS = {"dtype": "float32", "block_size": 8, "max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 96}
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: str(make_checkpoint(tmp_path_factory.mktemp("tiny"), name)) for name in ("llama", "qwen3", "qwen3.5")}


def drafted_by(target, drafter, **changes):
    asked = SpeculativeConfig(method="draft_model", model=drafter, num_speculative_tokens=3)
    return EngineConfig(model=target, speculative_config=asked, **SETTINGS | changes)


@pytest.mark.parametrize(
    ("target", "drafter"), [("llama", "qwen3"), ("llama", "qwen3.5"), pytest.param("qwen3.5", "qwen3", marks=SLOW)]
)
def test_each_pass_matches_transformers_after_chunks_prefix_hits_and_partly_accepted_steps(
    folders, monkeypatch, target, drafter
):
    prompt, config = random_prompt(33), drafted_by(folders[target], folders[drafter])
    turns = [[prompt, random_prompt(1, 1)], [prompt]]
    passes, accepted = record_passes(monkeypatch, DraftModel, config, turns, Sampling(max_tokens=11))
    assert accepted[0] > accepted[1] > accepted[2] > 0
    oracle = Oracle(folders[drafter])
    for known, drafts, logits in passes:
        assert (logits.log_softmax(-1) - oracle.logprobs(known + drafts[:-1])[-3:]).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("name", "world_size"),
    [("llama", 1), pytest.param("qwen3.5", 1, marks=SLOW), pytest.param("qwen3.5", 3, marks=SLOW)],
)
def test_a_model_that_drafts_for_itself_is_always_right_greedy_or_sampled(folders, name, world_size):
    seeded = Sampling(max_tokens=21, temperature=1.2, top_k=40, top_p=0.9, seed=7)
    # With one page, no run of a hybrid is cut at a page's end.
    with start_ranks(drafted_by(folders[name], folders[name], block_size=128), world_size) as group:
        for sampling in (Sampling(max_tokens=21), seeded):
            before = group.load.drafts
            group.generate([random_prompt(20), random_prompt(5, 1)], sampling)
            after = group.load.drafts
            accepted = sum(after.accepted_by_position) - sum(before.accepted_by_position)
            assert accepted == after.num_draft_tokens - before.num_draft_tokens >= 18
