"""Real Ray, fake cards."""

import re
import sys

import pytest

from tests.support.fake_cards import FOUR_CARDS, fake_host
from tests.support.server import CHECKOUT, START_DEADLINE_S, Sandbox

pytestmark = [pytest.mark.own_server, pytest.mark.slow]


def play(sandbox, scene, folder):
    command = sandbox.launch(sys.executable, "-m", "tests.support.packed_scenes", scene, folder, cwd=CHECKOUT)
    assert command.wait_exit(START_DEADLINE_S) == 0, command.output
    return command.output


def test_models_keep_their_cards_while_replicas_and_the_front_come_and_go(tmp_path):
    with Sandbox(**fake_host(tmp_path / "host", intel=FOUR_CARDS)) as sandbox:
        sandbox.start_cluster("--num-gpus=4")
        output = play(sandbox, "on_four_cards", tmp_path)
    assert re.search(r"\(a: Rank pid=.*said by a rank", output), output


def test_a_lost_host_concerns_only_its_own_models_which_get_their_cards_again(tmp_path):
    with Sandbox(**fake_host(tmp_path / "host", intel=FOUR_CARDS)) as sandbox:
        sandbox.start_cluster("--num-gpus=1")
        play(sandbox, "on_two_hosts", tmp_path)


def test_one_models_recovery_and_end_leave_anothers_ranks_alone(tmp_path):
    with Sandbox(**fake_host(tmp_path / "host")) as sandbox:
        play(sandbox, "on_the_cpu", tmp_path)


def test_a_served_rank_sizes_its_cache_within_its_share(tmp_path):
    with Sandbox(**fake_host(tmp_path / "host")) as sandbox:
        play(sandbox, "within_a_share", tmp_path)
