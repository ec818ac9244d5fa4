import pytest

from tests.support.fake_cards import (
    A770,
    B60,
    FOUR_CARDS,
    INTEGRATED,
    MAX_1550,
    MAX_1550_UNDER_XE,
    METEOR_LAKE,
    add_render_node,
    fake_host,
)
from xpuray.cluster.environment import rank_environment
from xpuray.cluster.layout import spread_ranks
from xpuray.config.settings import Settings
from xpuray.hardware.cards import find_cards, resolve_device
from xpuray.hardware.host import Host
from xpuray.hardware.sysfs import read_gpus
from xpuray.supervision.observations import RankPlacement
from xpuray_worker.config import ConfigError

MASK, HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"
TWO_MAXES = dict.fromkeys(FOUR_CARDS[:2], MAX_1550)


def numbered(kind, environ):
    return {card.index: card.pci_address for card in find_cards(kind, environ)}


def test_intel_cards_are_numbered_by_pci_address_and_not_by_render_node(tmp_path):
    environ = fake_host(tmp_path, intel=[INTEGRATED, *reversed(FOUR_CARDS)])
    assert numbered("xpu", environ) == dict(enumerate(FOUR_CARDS))


def test_in_pci_order_the_integrated_gpu_takes_number_zero_and_is_still_left_out(tmp_path):
    environ = fake_host(tmp_path, intel=[INTEGRATED, *FOUR_CARDS[:2]]) | {"ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}
    assert numbered("xpu", environ) == {1: FOUR_CARDS[0], 2: FOUR_CARDS[1]}


def test_what_level_zero_cannot_open_takes_no_number(tmp_path):
    add_render_node(tmp_path, "0000:01:00.0", vendor="0x1002", driver="amdgpu")
    add_render_node(tmp_path, "0000:02:00.0", driver="vfio-pci")
    add_render_node(tmp_path, "0000:03:00.0", has_device_file=False)
    add_render_node(tmp_path, "0000:04:00.0", driver="i915")
    add_render_node(tmp_path, "0000:03:00.1", has_link=False)
    assert numbered("xpu", fake_host(tmp_path)) == {0: "0000:04:00.0"}


@pytest.mark.parametrize(("mask", "allowed"), [("2,3", [2, 3]), ("3, 1", [1, 3]), ("1,9", [1]), ("", [0, 1, 2, 3])])
def test_the_intel_mask_filters_without_reordering(tmp_path, mask, allowed):
    assert list(numbered("xpu", fake_host(tmp_path, intel=FOUR_CARDS) | {"ZE_AFFINITY_MASK": mask})) == allowed


@pytest.mark.parametrize(
    ("mask", "allowed"), [("2,3", [2, 3]), ("3,1", [3, 1]), ("GPU-22,0", [2, 0]), ("1,-1,2", [1]), ("", [])]
)
def test_the_nvidia_mask_takes_numbers_and_uuids_in_its_own_order(tmp_path, mask, allowed):
    assert list(numbered("cuda", fake_host(tmp_path, num_nvidia=4) | {"CUDA_VISIBLE_DEVICES": mask})) == allowed


def test_the_integrated_gpu_is_used_when_the_mask_names_it(tmp_path):
    environ = fake_host(tmp_path, intel={INTEGRATED: METEOR_LAKE, FOUR_CARDS[0]: A770, FOUR_CARDS[1]: A770})
    assert numbered("xpu", environ) == numbered("xpu", environ | {MASK: ""}) == dict(enumerate(FOUR_CARDS[:2]))
    assert numbered("xpu", environ | {MASK: "2,3"}) == {2: INTEGRATED}  # its media GT is no second tile


def test_a_discrete_card_at_the_integrated_gpus_address_is_kept(tmp_path):
    assert numbered("xpu", fake_host(tmp_path, intel={INTEGRATED: B60})) == {0: INTEGRATED}


@pytest.mark.parametrize("model", [MAX_1550, MAX_1550_UNDER_XE])
def test_tiles_are_numbered_through_by_default(tmp_path, model):
    first, second = FOUR_CARDS[:2]
    environ = fake_host(tmp_path, intel={second: model, first: model})
    assert numbered("xpu", environ) == {0: first, 1: first, 2: second, 3: second}


def ranks_on(environ, **options):
    cards = find_cards("xpu", environ)
    placements = [RankPlacement(Host("here", "here", "python", ((0,),), 1), card) for card in cards]
    ranks = [rank_environment(placements, rank, environ, **options) for rank in range(len(placements))]
    return [(rank.variables[HIERARCHY], rank.variables[MASK], rank.device_index) for rank in ranks]


@pytest.mark.parametrize(
    ("variables", "hierarchy", "masks"),
    [
        ({MASK: "1,2"}, "FLAT", ["1", "2"]),
        ({HIERARCHY: "COMBINED", MASK: "3"}, "COMBINED", ["3"]),
        ({HIERARCHY: "COMPOSITE"}, "COMPOSITE", ["0.0", "0.1", "1.0", "1.1"]),
        ({HIERARCHY: "COMPOSITE", MASK: "1,0.1,0.2,2"}, "COMPOSITE", ["0.1", "1.0", "1.1"]),
    ],
)
def test_each_rank_gets_one_tile(tmp_path, variables, hierarchy, masks):
    assert ranks_on(fake_host(tmp_path, intel=TWO_MAXES) | variables) == [(hierarchy, mask, 0) for mask in masks]


def test_ranks_that_see_both_tiles_of_a_card_see_them_as_two_devices(tmp_path):
    environ = fake_host(tmp_path, intel=TWO_MAXES) | {HIERARCHY: "COMPOSITE", MASK: "1"}
    assert ranks_on(environ, sees_group=True) == [("FLAT", "2,3", 0), ("FLAT", "2,3", 1)]


@pytest.mark.parametrize(
    ("intel", "mask", "words"),
    [(FOUR_CARDS, "0.1", "has one tile"), (TWO_MAXES, "0.1", "=COMPOSITE"), (FOUR_CARDS, "0,-1", "by number")],
)
def test_a_mask_that_the_driver_would_misread_is_refused(tmp_path, intel, mask, words):
    with pytest.raises(ConfigError, match=f"{MASK}={mask} .*{words}"):
        find_cards("xpu", fake_host(tmp_path, intel=intel) | {MASK: mask})


def test_a_variable_that_would_renumber_a_running_nodes_cards_is_refused(tmp_path):
    environ = fake_host(tmp_path, intel=TWO_MAXES)
    cards, gpus = tuple(find_cards("xpu", environ)), tuple(read_gpus(environ))
    host = Host("node", "there", "python", ((0,),), 1, cards, gpus=gpus)
    four = Settings(model="m", tensor_parallel_size=4)
    assert spread_ranks([host], "xpu", four, {HIERARCHY: "FLAT", "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1"}) == [(host, 4)]
    with pytest.raises(ConfigError, match="COMPOSITE renumbers the cards on there"):
        spread_ranks([host], "xpu", four, {HIERARCHY: "COMPOSITE"})


@pytest.mark.parametrize(
    ("intel", "num_nvidia", "device"), [(FOUR_CARDS, 1, "xpu"), ([INTEGRATED], 1, "cuda"), ([INTEGRATED], 0, "cpu")]
)
def test_auto_takes_intel_then_nvidia_then_the_cpu(tmp_path, intel, num_nvidia, device):
    environ = fake_host(tmp_path, intel=intel, num_nvidia=num_nvidia)
    assert resolve_device("auto", environ) == device
    assert resolve_device("cpu", environ) == "cpu"
