import pytest

from tests.support.fake_cards import FOUR_CARDS, INTEGRATED, add_render_node, fake_host
from xpuray.cluster.cards import find_cards, resolve_device
from xpuray_worker.config import ConfigError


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
    assert numbered("xpu", fake_host(tmp_path)) == {0: "0000:04:00.0"}


@pytest.mark.parametrize(("mask", "allowed"), [("2,3", [2, 3]), ("3, 1", [1, 3]), ("1,9", [1]), ("", [0, 1, 2, 3])])
def test_the_intel_mask_filters_without_reordering(tmp_path, mask, allowed):
    assert list(numbered("xpu", fake_host(tmp_path, intel=FOUR_CARDS) | {"ZE_AFFINITY_MASK": mask})) == allowed


@pytest.mark.parametrize(
    ("mask", "allowed"), [("2,3", [2, 3]), ("3,1", [3, 1]), ("GPU-22,0", [2, 0]), ("1,-1,2", [1]), ("", [])]
)
def test_the_nvidia_mask_takes_numbers_and_uuids_in_its_own_order(tmp_path, mask, allowed):
    assert list(numbered("cuda", fake_host(tmp_path, num_nvidia=4) | {"CUDA_VISIBLE_DEVICES": mask})) == allowed


def test_a_mask_that_names_a_tile_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"ZE_AFFINITY_MASK=0\.1 .* whole cards"):
        find_cards("xpu", fake_host(tmp_path, intel=FOUR_CARDS) | {"ZE_AFFINITY_MASK": "0.1"})


@pytest.mark.parametrize(
    ("intel", "num_nvidia", "device"), [(FOUR_CARDS, 1, "xpu"), ([INTEGRATED], 1, "cuda"), ([INTEGRATED], 0, "cpu")]
)
def test_auto_takes_intel_then_nvidia_then_the_cpu(tmp_path, intel, num_nvidia, device):
    environ = fake_host(tmp_path, intel=intel, num_nvidia=num_nvidia)
    assert resolve_device("auto", environ) == device
    assert resolve_device("cpu", environ) == "cpu"
