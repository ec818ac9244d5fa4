"""An XPU's set-up, against a stand-in that has the signatures of the installed `torch.xpu`."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from benchmarks.shapes import SHAPES
from xpuray_worker.config import ConfigError
from xpuray_worker.device import Card, Device, choose_dtype
from xpuray_worker.models import read_architecture
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.sizing import Limits, fit_allocations

GIB = 2**30
A770, B60 = "Intel(R) Arc(TM) A770 Graphics", "Intel(R) Arc(TM) Pro B60 Graphics"
B60_USABLE, B60_PHYSICAL = 24_385_683_456, 25_669_140_480  # as older and newer runtimes give its total


@pytest.fixture
def xpu(monkeypatch):
    api = create_autospec(torch.xpu)
    api.is_available.return_value = api.is_bf16_supported.return_value = True
    api.device_count.return_value = 2
    api.get_device_name.return_value = B60
    api.get_device_properties.return_value = SimpleNamespace(total_memory=B60_USABLE)
    monkeypatch.setattr(torch, "xpu", api)
    return api


@pytest.mark.parametrize(("name", "dtype"), [(A770, torch.float16), (B60, torch.bfloat16)])
def test_auto_takes_float16_on_a_card_without_bfloat16(xpu, name, dtype):
    xpu.get_device_name.return_value = name
    assert choose_dtype("auto", "bfloat16", Card("xpu", 1)) == dtype
    xpu.set_device.assert_called_once_with(1)


@pytest.mark.parametrize("name", [B60, "Intel(R) Graphics [0xe223]", "Intel(R) Data Center GPU Max 1550"])
def test_a_card_with_bfloat16_keeps_it_where_libocloc_is_missing(xpu, name):
    xpu.get_device_name.return_value, xpu.is_bf16_supported.return_value = name, False
    card = Card("xpu", 0)
    assert choose_dtype("auto", "bfloat16", card) == torch.bfloat16 and not card.fallbacks


def test_an_unknown_card_follows_its_driver_aloud(xpu):
    xpu.get_device_name.return_value, xpu.is_bf16_supported.return_value = "Intel(R) Iris(R) Xe Graphics", False
    card = Card("xpu", 0)
    assert choose_dtype("auto", "bfloat16", card) == torch.float16 and "intel-ocloc" in card.fallbacks[0]


def test_bfloat16_is_refused_on_an_a770(xpu):
    xpu.get_device_name.return_value = A770
    with pytest.raises(ConfigError, match="--dtype float16"):
        choose_dtype("bfloat16", None, Card("xpu", 0))


def test_a_card_that_torch_cannot_see_is_refused(xpu):
    with pytest.raises(ConfigError, match="xpuray doctor"):
        Card("xpu", 2)


def test_a_graph_is_recorded_after_one_eager_run_and_replays_into_the_same_tensor(xpu):
    outputs = iter([torch.zeros(1), recorded := torch.ones(1)])
    replay = Card("xpu", 0).capture(lambda: next(outputs))
    assert replay() is recorded
    xpu.XPUGraph.return_value.replay.assert_called_once_with()


def test_a_torch_without_xpu_graphs_has_none(xpu):
    del xpu.XPUGraph
    assert not Card("xpu", 0).has_graphs


@pytest.mark.parametrize("answer", [RuntimeError("doesn't support querying"), (B60_USABLE, B60_USABLE)])
def test_a_driver_that_does_not_count_what_we_hold_is_a_fallback(xpu, answer):
    xpu.mem_get_info.side_effect = [answer]
    xpu.memory_reserved.return_value = 10 * GIB
    card = Card("xpu", 0)
    free, total = card.free_and_total_bytes()
    assert total - 11 * GIB < free < total - 10 * GIB and total == B60_USABLE
    assert "ZES_ENABLE_SYSMAN" in card.fallbacks[0]


@pytest.mark.parametrize("reported", [B60_USABLE, B60_PHYSICAL])
@pytest.mark.parametrize("in_properties", [B60_USABLE, B60_PHYSICAL])
def test_a_b60_has_the_same_room_under_runtimes_that_overstate_its_total(xpu, reported, in_properties):
    xpu.get_device_properties.return_value = SimpleNamespace(total_memory=in_properties)
    xpu.mem_get_info.return_value = (reported - 13 * GIB, reported)  # another process holds 3 GiB
    xpu.memory_reserved.return_value = 10 * GIB
    card = Card("xpu", 0)
    assert card.free_and_total_bytes() == (B60_USABLE - 13 * GIB, B60_USABLE) and not card.fallbacks


def test_on_an_a770_no_tensor_of_a_step_reaches_4_gib(xpu):
    xpu.get_device_name.return_value = A770
    architecture = read_architecture(SHAPES["qwen2.5-32b"])
    limits = fit_allocations(
        Limits(8192, 16, 40_000, 64),
        architecture,
        single_stage(architecture.num_layers),
        2,
        Card("xpu", 0).max_allocation_bytes,
    )
    assert limits.max_num_batched_tokens * 2 * 27_648 * 4 < 4 * GIB


def test_a_weight_that_an_a770_cannot_allocate_is_refused():
    architecture = read_architecture(SHAPES["qwen2.5-32b"] | {"hidden_size": 8192, "num_attention_heads": 64})
    with pytest.raises(ConfigError, match="Raise --tensor-parallel-size"):
        fit_allocations(Limits(8192, 16, 2048, 64), architecture, single_stage(architecture.num_layers), 4, 4 * GIB)


def test_a_share_counts_only_its_own_process_and_caps_the_allocator(xpu):
    card = Card("xpu", 1)
    card.keep_within(8 * GIB, GIB)
    xpu.set_per_process_memory_fraction.assert_called_once_with(7 * GIB / B60_USABLE, 1)
    xpu.memory_reserved.return_value = 3 * GIB
    for free in (GIB, 20 * GIB):
        xpu.mem_get_info.return_value = free, B60_USABLE
        assert card.free_and_total_bytes() == (4 * GIB, 8 * GIB)
    assert card.memory_bytes == 8 * GIB and not card.fallbacks


def test_a_torch_that_cannot_cap_a_process_says_so(xpu):
    del xpu.set_per_process_memory_fraction
    card = Card("xpu", 0)
    card.keep_within(8 * GIB, GIB)
    assert "is not held to it" in card.fallbacks[0]


def test_a_share_of_the_host_shrinks_by_what_the_process_allocates():
    device = Device()
    device.keep_within(64 * GIB, GIB)
    before, total = device.free_and_total_bytes()
    held = torch.ones(GIB // 8, dtype=torch.uint8)
    assert total == 64 * GIB and before - device.free_and_total_bytes()[0] == pytest.approx(len(held), rel=0.1)
