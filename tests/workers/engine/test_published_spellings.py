"""Tiny checkpoints whose configs are written as the published ones are, against transformers."""

import pytest

from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import AS_PUBLISHED, make_checkpoint_as_published, random_prompt
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Sampling

LIMITS = {"dtype": "float32", "max_model_len": 80, "max_num_batched_tokens": 24, "max_num_seqs": 2, "block_size": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "world_size"), [*((each, 1) for each in AS_PUBLISHED), ("gemma4", 2), ("gemma4-moe", 3)]
)
def test_logprobs_match_transformers(tmp_path, variant, world_size):
    folder = make_checkpoint_as_published(tmp_path, variant)
    with start_ranks(EngineConfig(model=str(folder), collective="gloo", **LIMITS), world_size) as ranks:
        completions = ranks.generate([random_prompt(70)], Sampling(max_tokens=4, logprobs=3, prompt_logprobs=3))
    assert Oracle(folder).worst_error(completions) < 1e-3
