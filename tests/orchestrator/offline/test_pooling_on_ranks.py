"""`LLM.embed` and `LLM.score` on a group of Ray actors. The oracle is transformers."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.tiny_qwen_poolers import make_embedder

SCRIPT = """
import json, sys
from xpuray import LLM
texts = [f"text {number} " * number for number in range(1, 8)]
with LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, max_num_seqs=2, kv_offloading_size=0.125) as llm:
    embedded = [(each.prompt_token_ids, each.outputs.embedding) for each in llm.embed(texts)]
    scores = [each.outputs.score for each in llm.score(texts[0], texts)]
print(json.dumps([embedded, scores]))
"""


@pytest.mark.slow
@torch.no_grad()
def test_two_ranks_embed_and_score_more_inputs_than_run_at_once(tmp_path):
    model = make_embedder(folder := tmp_path / "model")
    environment = os.environ | {"RAY_ADDRESS": "local", "HOME": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, str(folder)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    embedded, scores = json.loads(ended.stdout.splitlines()[-1])
    states = torch.stack([model(torch.tensor([ids])).last_hidden_state[0, -1] for ids, _ in embedded])
    expected = torch.nn.functional.normalize(states)
    assert len(expected) == 7
    torch.testing.assert_close(torch.tensor([vector for _, vector in embedded]), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(scores), expected @ expected[0], atol=1e-4, rtol=0)
