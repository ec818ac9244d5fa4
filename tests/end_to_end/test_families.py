"""Expert, hybrid and windowed models in a real server, through the death of a worker."""

import pytest
import torch

from tests.support.faults import Faults, incidents
from tests.support.oracle import Oracle
from tests.support.server import Sandbox
from tests.support.tiny_models import make_checkpoint, random_prompt

NUM_TOKENS = 150
FAMILIES = ["qwen2-moe", "qwen3-moe", "mixtral", "qwen3.5-published", "qwen3.5-moe-published", "qwen3-next"]
FAMILIES += ["gemma3", "gemma4", "gemma4-moe", "gpt-oss"]
QUICK = ("qwen3.5-moe-published", 2)
CASES = [
    pytest.param(family, size, marks=pytest.mark.own_server if (family, size) == QUICK else pytest.mark.slow)
    for family in FAMILIES
    for size in (1, 2, 3)
]


@pytest.mark.parametrize(("family", "world_size"), CASES)
def test_logprobs_match_transformers_after_a_kill(tmp_path, family, world_size):
    folder = make_checkpoint(tmp_path, family)
    request = {"max_tokens": NUM_TOKENS, "temperature": 0.8, "seed": 1, "logprobs": 0}
    requests = [request | {"prompt": random_prompt(length, length)} for length in (100, 7)]
    with Sandbox() as sandbox:
        faults = Faults(sandbox)
        flags = "--skip-tokenizer-init", "--collective", "gloo", "--max-num-batched-tokens", 48
        server = sandbox.serve(folder, "-tp", world_size, *flags).wait_healthy()
        transcripts = faults.disturb(server, requests, lambda: faults.strike(server, "SIGKILL", world_size - 1))
        [incident] = [each for each in incidents(server) if each["kind"] == "exit"]
    assert any(each["output_tokens"] for each in incident["requests"])
    oracle = Oracle(folder)
    for body, transcript in zip(requests, transcripts, strict=True):
        tokens = transcript.token_ids[0]
        expected = oracle.logprobs(body["prompt"] + tokens[:-1])[-NUM_TOKENS:][range(NUM_TOKENS), tokens]
        torch.testing.assert_close(torch.tensor(transcript.logprobs[0]), expected, atol=1e-3, rtol=0)
