"""A rank of each stage is killed, stopped and hung in a real server. Streams must be whole, and blame must be right."""

from itertools import product

import pytest

from tests.end_to_end.conftest import TIME_SCALE
from tests.support.faults import Faults, incidents, stream_all, wait_for_restarts
from tests.support.ranks import needs_oneccl
from tests.support.server import Sandbox
from tests.support.tiny_models import make_checkpoint, random_prompt

pytestmark = pytest.mark.own_server

KINDS = {"SIGKILL": "exit", "SIGSTOP": "hang", "hold_the_gil": "hang"}
RANKS = {2: (1, 0), 4: (2, 1)}  # by the size of the group: the one to strike in each stage
CASES = [
    pytest.param(*case, marks=() if case == (0, "decoding", "hold_the_gil") else pytest.mark.slow)
    for case in product((0, 1), ("prefill", "decoding"), KINDS)
]
STREAMS = [
    {"prompt": random_prompt(5), "max_tokens": 30, "temperature": 0},
    {"prompt": random_prompt(9), "max_tokens": 24, "seed": 7, "n": 2, "top_p": 0.9},
    {"prompt": random_prompt(300), "max_tokens": 20, "seed": 8},
]


def bodies(salt):
    """With a new salt, the long prompt is computed in chunks again."""
    return [body | {"ignore_eos": True, "cache_salt": salt} for body in STREAMS]


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=[pytest.mark.slow, needs_oneccl])], ids=["tp1", "tp2"])
def pipeline(request, tmp_path_factory):
    """A hybrid in two stages of so many ranks, the way to its faults, and the streams that it gives without any."""
    folder = make_checkpoint(tmp_path_factory.mktemp("tiny"), "qwen3.5")
    flags = "--skip-tokenizer-init", "--max-num-batched-tokens", 64, "--max-restarts", 100
    with Sandbox(XPURAY_TIME_SCALE=TIME_SCALE) as sandbox:
        faults = Faults(sandbox)
        server = sandbox.serve(folder, "-pp", 2, "-tp", request.param, *flags).wait_healthy()
        collectives = {worker["collective"] for worker in server.replica()["workers"]}
        assert (collectives == {"oneccl"}) == (request.param > 1)
        yield server, faults, stream_all(server, bodies("undisturbed"))


@pytest.mark.parametrize(("stage", "moment", "fault"), CASES)
def test_the_stage_and_the_rank_are_named_and_open_streams_see_only_a_pause(pipeline, stage, moment, fault):
    server, faults, undisturbed = pipeline
    known, replica = len(incidents(server)), server.replica()
    rank, requests = RANKS[len(replica["workers"])][stage], bodies(f"{stage} {moment} {fault}")
    if moment == "prefill":
        faults.plant(fault, rank, "prefill")
        transcripts = stream_all(server, requests)
    else:
        transcripts = faults.disturb(server, requests, lambda: faults.strike(server, fault, rank))
    wait_for_restarts(server, replica["restarts"] + 1)
    assert transcripts == undisturbed and [each.usage for each in transcripts] == [(5, 30), (9, 48), (300, 20)]
    [incident] = [each for each in incidents(server)[known:] if each["kind"] != "degraded"]
    print(incident["evidence"])
    assert (incident["kind"], incident["rank"], incident["stage"]) == (KINDS[fault], rank, stage)
    outputs = [each["output_tokens"] for each in incident["requests"] if each["prompt_tokens"] == 300]
    assert len(outputs) == 1 and (outputs[0] == 0) == (moment == "prefill")
    assert f"Incident: {KINDS[fault]}, rank {rank} of stage {stage} (cpu on 127.0.0.1)." in server.output
