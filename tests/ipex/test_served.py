"""The small model on real IPEX kernels. It runs in the environment that scripts/create-ipex-environment makes."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from transformers import AutoTokenizer

from tests.conftest import SMALL_MODEL
from tests.support.oracle import Oracle
from tests.support.server import Sandbox

pytestmark = pytest.mark.skipif(not find_spec("intel_extension_for_pytorch"), reason="IPEX is not installed")

# Longer than a step's budget, so it is prefilled in chunks, and than a page, so that later requests share it.
PREFIX = "A traveller who had crossed every border in Europe kept a notebook of the towns she had seen. " * 3
NUM_TOKENS = 8


@pytest.fixture(scope="module")
def server(small_model):
    with Sandbox() as sandbox:
        flags = ("--kernels", "ipex", "--dtype", "float32", "--max-model-len", 256, "--max-num-batched-tokens", 32)
        yield sandbox.serve(SMALL_MODEL, *flags, "--max-num-seqs", 8).wait_healthy()


def test_status_names_ipex_for_each_operation_that_it_has(server):
    (worker,) = server.replica()["workers"]
    assert [worker["kernels"][operation] for operation in ("norm", "rope", "attention")] == ["ipex"] * 3


def test_logprobs_are_those_of_transformers(server, small_model):
    tokenizer, oracle = AutoTokenizer.from_pretrained(small_model), Oracle(small_model)
    countries = ["France", "Italy", "Spain", "Norway", "Poland", "Greece"]
    prompts = [tokenizer.encode(f"{PREFIX}The capital of {country} is") for country in countries]

    def complete(prompt):
        return server.complete(prompt, max_tokens=NUM_TOKENS, ignore_eos=True, logprobs=0)["choices"][0]

    choices = [complete(prompts[0])]
    with ThreadPoolExecutor(len(prompts)) as pool:
        choices += pool.map(complete, prompts[1:])

    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = prompt + tokenizer.encode(choice["text"])
        expected = oracle.logprobs(tokens[:-1])[len(prompt) - 1 :].max(dim=-1)
        assert tokens[len(prompt) :] == expected.indices.tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-3)
