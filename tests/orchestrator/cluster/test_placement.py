"""Real Ray, fake cards."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.fake_cards import FOUR_CARDS, INTEGRATED, build_loader, fake_host
from tests.support.server import CHECKOUT, START_DEADLINE_S, Sandbox

pytestmark = pytest.mark.own_server


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    cards = fake_host(tmp_path_factory.mktemp("host"), intel=[INTEGRATED, *FOUR_CARDS], num_nvidia=4)
    return cards | {"ONEAPI_DEVICE_SELECTOR": "level_zero:*"}


@pytest.fixture(scope="module")
def cluster(host):
    with Sandbox(**host) as sandbox:
        sandbox.start_cluster("--num-gpus=4")
        yield sandbox


def born_with(sandbox, settings, **variables):
    result = sandbox.folder / "environments.json"
    script = CHECKOUT / "tests/support/born_ranks.py"
    command = sandbox.launch(sys.executable, script, json.dumps({"model": "any", **settings}), result, **variables)
    assert command.wait_exit(START_DEADLINE_S) == 0, command.output
    return json.loads(result.read_text())


def play(sandbox, scene, settings, deadline_s=START_DEADLINE_S, **variables):
    arguments = ["-m", "tests.support.node_scenes", scene, json.dumps({"model": "any", **settings})]
    command = sandbox.launch(sys.executable, *arguments, cwd=CHECKOUT, **variables)
    assert command.wait_exit(deadline_s) == 0, command.output
    return command.output


def masks_of_two_replicas(sandbox, num_ranks, **variables):
    output = play(
        sandbox, "replicas_at_once", {"tensor_parallel_size": num_ranks, "data_parallel_size": 2}, **variables
    )
    return sorted(re.findall(r"^mask (.*)$", output, re.MULTILINE))


def values(ranks, name):
    return [rank.get(name) for rank in ranks]


def test_each_actor_is_born_with_its_own_card_alone(cluster):
    ranks = born_with(cluster, {"tensor_parallel_size": 4})
    assert values(ranks, "ZE_AFFINITY_MASK") == values(ranks, "RANK") == ["0", "1", "2", "3"]
    assert values(ranks, "ONEAPI_DEVICE_SELECTOR") == values(ranks, "CUDA_VISIBLE_DEVICES") == [None] * 4


@pytest.mark.slow
def test_the_first_card_of_the_operators_order_runs_the_first_stage(cluster):
    ranks = born_with(cluster, {"device": "cuda", "pipeline_parallel_size": 3}, CUDA_VISIBLE_DEVICES="2,0,3")
    assert values(ranks, "CUDA_VISIBLE_DEVICES") == ["3", "0", "2"]
    ranks = born_with(cluster, {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "device_visibility": "group"})
    assert values(ranks, "ZE_AFFINITY_MASK") == ["2,3", "2,3", "0,1", "0,1"]
    assert values(ranks, "LOCAL_RANK") == ["0", "1", "0", "1"]


def test_the_operators_mask_is_the_allowed_set_on_a_private_cluster(host):
    with Sandbox(**host, ZE_AFFINITY_MASK="2,3") as sandbox:
        ranks = born_with(sandbox, {"tensor_parallel_size": 2})
        assert values(ranks, "ZE_AFFINITY_MASK") == ["2", "3"]
        assert values(ranks, "ONEAPI_DEVICE_SELECTOR") == [None, None]
        assert sandbox.processes() == []


def test_the_operators_mask_and_variables_reach_a_cluster_that_was_started_without_them(cluster):
    ranks = born_with(cluster, {"tensor_parallel_size": 2}, ZE_AFFINITY_MASK="2,3", CCL_ZE_IPC_EXCHANGE="sockets")
    assert values(ranks, "ZE_AFFINITY_MASK") == ["2", "3"]
    assert values(ranks, "CCL_ZE_IPC_EXCHANGE") == ["sockets", "sockets"]


def test_a_joined_host_whose_driver_crashes_is_refused_with_the_doctors_finding(host, cluster):
    folder = Path(host["XPURAY_SYSROOT"], "lib")
    build_loader(folder, FOUR_CARDS, on_init="*(volatile int *)0 = 0")
    try:
        command = cluster.launch(sys.executable, CHECKOUT / "tests/support/born_ranks.py", '{"model": "any"}', "unused")
        assert command.wait_exit(START_DEADLINE_S) == 1
    finally:
        build_loader(folder, FOUR_CARDS)
    assert "The Intel cards on 127.0.0.1 cannot be used" in command.output
    assert "died of SIGSEGV in zeInit" in command.output


def test_what_slows_a_joined_host_is_a_fallback_and_its_other_warnings_are_logged(cluster):
    output = play(
        cluster, "print_fallbacks", {"tensor_parallel_size": 2}, PYTORCH_ALLOC_CONF="expandable_segments:True"
    )
    fallbacks = "\n".join(re.findall(r"^fallback (.*)$", output, re.MULTILINE))
    assert re.search(r"(?s)On 127\.0\.0\.1: vllm-xpu-kernels is not installed.*Python.h.*--no-deps", fallbacks)
    assert "expandable_segments is switched off" in fallbacks
    warning = "On 127.0.0.1: ONEAPI_DEVICE_SELECTOR"
    assert warning in output and warning not in fallbacks


def test_nvidia_ranks_can_share_the_one_card_that_ray_reserved(cluster):
    settings = {"device": "cuda", "tensor_parallel_size": 2, "ranks_per_device": 2}
    ranks = born_with(cluster, settings, CUDA_VISIBLE_DEVICES="3,1")
    assert values(ranks, "CUDA_VISIBLE_DEVICES") in (["1", "1"], ["3", "3"])


@pytest.mark.slow
def test_replicas_that_are_placed_at_once_get_different_cards_within_the_mask(cluster):
    assert masks_of_two_replicas(cluster, 1, ZE_AFFINITY_MASK="1,3") == ["1", "3"]


def test_replicas_that_are_placed_at_once_share_out_the_cards(cluster):
    assert masks_of_two_replicas(cluster, 2) == ["0", "1", "2", "3"]


@pytest.mark.slow
def test_cards_that_ray_was_not_told_of_are_still_used_and_never_twice(host):
    with Sandbox(**host) as sandbox:
        sandbox.start_cluster("--num-gpus=0")
        ranks = born_with(sandbox, {"tensor_parallel_size": 2, "device_visibility": "group"}, ZE_AFFINITY_MASK="1,3")
        assert values(ranks, "ZE_AFFINITY_MASK") == ["1,3", "1,3"]
        assert masks_of_two_replicas(sandbox, 2) == ["0", "1", "2", "3"]
