"""Several real Ray nodes on this machine. The scenes are in `tests/support/node_scenes.py`."""

import pytest

from tests.orchestrator.cluster.test_placement import play
from tests.support.fake_cards import FOUR_CARDS, fake_host
from tests.support.server import Sandbox
from tests.support.tiny_models import make_checkpoint

pytestmark = pytest.mark.slow


def test_a_group_keeps_its_cards_until_there_are_enough_to_move_to(tmp_path):
    with Sandbox(**fake_host(tmp_path, intel=FOUR_CARDS)) as sandbox:
        sandbox.start_cluster("--num-gpus=2")
        play(sandbox, "cards_move", {"tensor_parallel_size": 3})


@pytest.mark.timeout(900)
def test_streams_outlast_a_cut_link_a_rejoined_node_and_a_move_without_any_restart_budget(tmp_path):
    settings = {"model": str(make_checkpoint(tmp_path)), "device": "cpu", "tensor_parallel_size": 2, "max_restarts": 0}
    with Sandbox() as sandbox:
        sandbox.start_cluster("--num-cpus=1")
        output = play(sandbox, "hosts_come_and_go", settings, deadline_s=800)
    assert "No host has enough free CPUs, so the group spans 2 hosts: 127.0.0.1, 127.0.0.2." in output


@pytest.mark.timeout(600)
def test_an_on_demand_model_that_was_unloaded_on_a_lost_host_loads_when_that_is_back(tmp_path):
    settings = {"model": str(make_checkpoint(tmp_path)), "device": "cpu", "tensor_parallel_size": 2}
    with Sandbox() as sandbox:
        sandbox.start_cluster("--num-cpus=1")
        play(sandbox, "an_unload_outlasts_its_host", settings, deadline_s=500)
