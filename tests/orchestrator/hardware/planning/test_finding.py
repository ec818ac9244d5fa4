from dataclasses import replace

import pytest

from tests.support.fake_cards import A770, B60, FOUR_CARDS, GIB, MAX_1550, Model, add_render_node
from xpuray.hardware.planning.finding import found_hardware
from xpuray.hardware.planning.hardware import PRODUCTS
from xpuray_worker.config import ConfigError


def host(root, *models, **variables):
    for address, model in zip(FOUR_CARDS, models, strict=False):
        add_render_node(root, address, model)
    return {"XPURAY_SYSROOT": str(root), "PATH": str(root), **variables}


def add_nvidia_smi(root, name, memory):
    program = root / "nvidia-smi"
    answers = f"*memory.total*) echo 'GPU-1, {name}, {memory}';; *) echo '0, 00000000:01:00.0, GPU-1';;"
    program.write_text(f'#!/bin/sh\ncase "$1" in {answers} esac\n')
    program.chmod(0o755)


def test_the_cards_are_those_that_the_mask_allows(tmp_path):
    hardware = found_hardware("auto", host(tmp_path, B60, B60, B60, ZE_AFFINITY_MASK="0,2"))
    assert (hardware.product, hardware.count, hardware.notes) == (PRODUCTS["B60"], 2, ())


def test_each_tile_counts_as_a_card(tmp_path):
    hardware = found_hardware("xpu", host(tmp_path, MAX_1550))
    assert hardware.count == 2 and 60 * GIB < hardware.product.memory_bytes < 64 * GIB


def test_mixed_cards_keep_their_own_figures_and_their_numbers(tmp_path):
    hardware = found_hardware("auto", host(tmp_path, B60, A770, B60, B60, ZE_AFFINITY_MASK="1,2,3"))
    assert hardware.cards == (PRODUCTS["A770"], PRODUCTS["B60"], PRODUCTS["B60"])
    assert hardware.mask(2) == {"ZE_AFFINITY_MASK": "2,3"} and not hardware.mask(3)


def test_the_smaller_a770_is_known_by_its_mapped_memory(tmp_path):
    models = (replace(A770, bar_bytes=size) for size in (8 * GIB, 16 * GIB, 256 << 20))
    small, large, unknown = found_hardware("auto", host(tmp_path, *models)).cards
    assert 7 * GIB < small.memory_bytes < 8 * GIB and small.is_alchemist
    assert large == unknown == PRODUCTS["A770"]


@pytest.mark.parametrize("mapped", [256 << 20, 8 * GIB])
def test_the_sizes_that_an_a770_offers_tell_its_memory_whatever_is_mapped(tmp_path, mapped):
    up_to_8_gib, up_to_16_gib = "0000000000003f00", "0000000000007f00"
    models = (replace(A770, bar_bytes=mapped, bar_sizes=sizes) for sizes in (up_to_8_gib, up_to_16_gib))
    assert found_hardware("auto", host(tmp_path, *models)).cards == (PRODUCTS["A770-8GB"], PRODUCTS["A770"])


def test_a_card_without_figures_asks_for_its_memory(tmp_path):
    with pytest.raises(ConfigError, match=r"Arc A750\. Give --cards 1 --device-memory"):
        found_hardware("auto", host(tmp_path, Model(0x56A1, "i915", 8 * GIB, ())))


@pytest.mark.parametrize(("name", "bandwidth"), [("NVIDIA H200", 4.8e12), ("NVIDIA L40S", None)])
def test_an_nvidia_card_has_the_memory_that_its_driver_lists(tmp_path, name, bandwidth):
    add_nvidia_smi(tmp_path, name, 46068)
    product = found_hardware("auto", host(tmp_path)).product
    assert (product.kind, product.bandwidth_bytes_s) == ("cuda", bandwidth)
    assert 44 * GIB < product.memory_bytes < 45 * GIB


def test_an_nvidia_card_that_lists_no_memory_asks_for_it(tmp_path):
    add_nvidia_smi(tmp_path, "NVIDIA GB10", "[N/A]")
    with pytest.raises(ConfigError, match="--device-memory"):
        found_hardware("auto", host(tmp_path))


def test_a_host_without_cards_is_planned_as_a_cpu_aloud_unless_cards_were_asked_for(tmp_path):
    hardware = found_hardware("auto", host(tmp_path))
    assert hardware.product.kind == "cpu" and "--cards" in hardware.notes[0]
    with pytest.raises(ConfigError, match="No xpu card was found"):
        found_hardware("xpu", host(tmp_path))
