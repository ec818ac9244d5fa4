"""Pipelines in a real server, on real Ray and real oneCCL."""

import pytest

from tests.support.oracle import Oracle
from tests.support.ranks import needs_oneccl
from tests.support.server import START_DEADLINE_S, Sandbox
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray import LLM, SamplingParams

NUM_TOKENS = 24
PROMPTS = [random_prompt(length, length) for length in (100, 7, 30)]
FLAGS = "--skip-tokenizer-init", "--max-num-batched-tokens", 48
LAYER_TYPES = ["linear_attention", "full_attention"] * 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return make_checkpoint(folder, "qwen3.5-published", num_hidden_layers=6, layer_types=LAYER_TYPES)


@pytest.fixture(scope="module")
def on_one_rank(model):
    with LLM(str(model), device="cpu", skip_tokenizer_init=True) as llm:
        results = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=NUM_TOKENS), use_tqdm=False)
    outputs, oracle = [list(result.outputs[0].token_ids) for result in results], Oracle(model)
    for prompt, tokens in zip(PROMPTS, outputs, strict=True):
        assert tokens == oracle.logprobs(prompt + tokens[:-1])[-NUM_TOKENS:].argmax(-1).tolist()
    return outputs


def greedy(server):
    reply = server.complete(PROMPTS, max_tokens=NUM_TOKENS, return_token_ids=True)
    return [choice["token_ids"] for choice in reply["choices"]]


def has_oneccl_open(worker):
    with open(f"/proc/{worker['pid']}/maps") as maps:
        return "libccl.so.1" in maps.read()


@needs_oneccl
@pytest.mark.own_server
def test_two_stages_of_two_ranks_write_what_one_rank_does(model, on_one_rank):
    with Sandbox() as sandbox:
        server = sandbox.serve(model, "-pp", 2, "-tp", 2, *FLAGS).wait_healthy()
        assert greedy(server) == on_one_rank
        replica = server.replica()
        assert [(each["stage"], each["collective"]) for each in replica["workers"]] == [
            (stage, "oneccl") for stage in (1, 1, 0, 0)
        ]
        assert all(map(has_oneccl_open, replica["workers"]))
        assert sum(stage["num_layers"] for stage in replica["stages"]) == 6
        assert (replica["restarts"], replica["fallbacks"]) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("on_a_cluster", [False, True])
def test_three_stages_hold_the_layers_that_the_operator_chose_and_open_no_oneccl(model, on_one_rank, on_a_cluster):
    with Sandbox() as sandbox:
        if on_a_cluster:
            sandbox.start_cluster()
        server = sandbox.serve(model, "-pp", 3, *FLAGS, VLLM_PP_LAYER_PARTITION="1,3,2").wait_healthy()
        assert greedy(server) == on_one_rank
        replica = server.replica()
        assert [(each["first_layer"], each["num_layers"]) for each in replica["stages"]] == [(0, 1), (1, 3), (4, 2)]
        assert [(each["stage"], has_oneccl_open(each)) for each in replica["workers"]] == [
            (stage, False) for stage in (2, 1, 0)
        ]
        assert (replica["restarts"], replica["fallbacks"]) == (0, [])
        line = "(3 ranks in 3 stages: layer 0 on cpu, layers 1-3 on cpu, layers 4-5 on cpu)"
        server.wait_for(lambda: line in server.output)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "partition", "cause"), [(2, "3,4", "VLLM_PP_LAYER_PARTITION"), (7, "", "--pipeline-parallel-size")]
)
def test_stages_that_do_not_suit_the_model_are_refused_before_ray_starts(model, size, partition, cause):
    with Sandbox() as sandbox:
        command = sandbox.serve(model, "-pp", size, *FLAGS, VLLM_PP_LAYER_PARTITION=partition)
        assert command.wait_exit(START_DEADLINE_S) != 0
        assert cause in command.output and "Traceback" not in command.output
        assert not (sandbox.folder / "ray").exists()
