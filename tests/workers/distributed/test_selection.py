"""Which library is chosen, and how the xccl and ccl groups are set up."""

import os
import warnings
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support.intel_backends import install_ccl, install_xccl
from xpuray.hardware.doctor import pins
from xpuray_worker.config import ConfigError
from xpuray_worker.distributed import oneccl
from xpuray_worker.distributed.selection import choose_collective, open_collective
from xpuray_worker.protocol.messages import Wiring
from xpuray_worker.protocol.progress import ProgressPage, decode_progress

INSTALL = {"xccl": install_xccl, "ccl": install_ccl}


@pytest.fixture(autouse=True)
def _clean_environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("CCL_", "FI_", "LOCAL_"))}
    with patch.dict(os.environ, kept, clear=True):
        yield


def rank_1_of_3(name):
    wiring = Wiring(rank=1, world_size=3, supervisor_address="", secret=b"")
    return closing(open_collective(name, dist.HashStore(), wiring, ProgressPage()))


@pytest.mark.parametrize("name", INSTALL)
def test_an_intel_group_is_set_up_on_loopback_and_sums_in_the_models_own_type(monkeypatch, name):
    INSTALL[name](monkeypatch)
    with rank_1_of_3(name) as collective:
        own = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
        assert collective.all_reduce(own.clone()).tolist() == [[4, 5, 6], [7, 8, 9]]
        assert collective.all_gather(own.T).tolist() == [[[1, 1]] * 3, [[0, 3], [1, 4], [2, 5]], [[3, 3]] * 3]
        assert collective.all_reduce(torch.tensor([7, 8], dtype=torch.int32)).tolist() == [11, 12]
        group = dist.group.WORLD
    assert group.calls == [("allreduce", torch.bfloat16), ("allgather", torch.bfloat16), ("allreduce", torch.int32)]
    assert (group.environ["CCL_LOCAL_RANK"], group.environ["CCL_LOCAL_SIZE"]) == ("1", "3")
    assert group.environ["CCL_KVS_IFACE"] == group.environ["FI_TCP_IFACE"] == "lo"
    assert "CCL_PLUGIN" not in group.environ and not dist.is_initialized()
    progress = decode_progress(bytes(collective.progress.memory))
    assert progress.collectives_entered == progress.collectives_left == 4


@pytest.mark.parametrize("name", INSTALL)
def test_the_operators_variables_stand_and_a_rank_knows_its_place_on_its_host(monkeypatch, name):
    INSTALL[name](monkeypatch)
    os.environ |= {"FI_PROVIDER": "verbs", "CCL_LOCAL_RANK": "9", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    os.environ["CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD"] = "1024"
    with rank_1_of_3(name) as collective:
        collective.all_reduce(torch.ones(1))
        seen = dist.group.WORLD.environ
    assert (seen["FI_PROVIDER"], seen["CCL_LOCAL_RANK"], seen["CCL_LOCAL_SIZE"]) == ("verbs", "0", "2")
    assert seen["CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD"] == "1024"
    assert seen["CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD"] == str(4 << 30)


@pytest.mark.parametrize(
    ("name", "version", "oneccl_version", "variables", "obstacle"),
    [
        ("xccl", f"{pins.TORCH}+xpu", pins.ONECCL, {}, None),
        ("xccl", "2.14.0a0+git1234", "2022.2.0", {"CCL_ALLREDUCE": "topo"}, None),
        ("xccl", "2.13.1+xpu", "2022.1.2", {}, "before torch 2.14"),
        ("xccl", "2.14.0+xpu", "2022.1.1", {}, "oneCCL 2022.1.1 can replay wrong sums"),
        ("xccl", "2.14.0+xpu", "2022.1.2", {"CCL_ENABLE_SYCL_KERNELS": "0"}, "CCL_ENABLE_SYCL_KERNELS=0"),
        ("xccl", "2.14.0+xpu", "2022.1.2", {"CCL_TOPO_P2P_ACCESS": "0"}, "CCL_TOPO_P2P_ACCESS=0"),
        ("xccl", "2.14.0+xpu", "2022.1.2", {"CCL_ALLREDUCE": "ring"}, "CCL_ALLREDUCE=ring"),
        ("ccl", "2.8.0+xpu", "2021.15.2", {}, "cannot record ccl"),
    ],
)
def test_only_a_recent_xccl_is_put_in_graphs(monkeypatch, tmp_path, name, version, oneccl_version, variables, obstacle):
    INSTALL[name](monkeypatch)
    monkeypatch.setattr(torch, "__version__", version)
    (tmp_path / f"oneccl-{oneccl_version}.dist-info").mkdir()
    (tmp_path / f"oneccl-{oneccl_version}.dist-info/METADATA").write_text(f"Name: oneccl\nVersion: {oneccl_version}")
    monkeypatch.syspath_prepend(tmp_path)
    os.environ |= variables
    with rank_1_of_3(name) as collective:
        assert obstacle in collective.graph_obstacle if obstacle else collective.graph_obstacle is None


@pytest.mark.skipif(dist.is_xccl_available(), reason="needs a torch without xccl")
def test_auto_on_an_xpu_takes_xccl_or_else_ccl_or_else_gloo_aloud(monkeypatch):
    name, [fallback] = choose_collective("auto", "xpu", 1)
    assert name == "gloo" and "has no xccl" in fallback and "oneccl-bind-pt" in fallback
    install_ccl(monkeypatch)
    assert choose_collective("auto", "xpu", 1) == ("ccl", [])
    install_xccl(monkeypatch)
    assert choose_collective("auto", "xpu", 1) == ("xccl", [])
    assert choose_collective("ccl", "xpu", 1) == ("ccl", [])
    assert choose_collective("auto", "xpu", 2)[0] == "gloo"


def test_a_ccl_whose_xpu_half_does_not_load_is_not_used(monkeypatch):
    install_ccl(monkeypatch, lambda: warnings.warn("Warning: Cannot load xpu CCL. No libsycl.so.8", stacklevel=1))
    with pytest.raises(ConfigError, match=r"libsycl\.so\.8.*--collective auto"):
        choose_collective("ccl", "xpu", 1)


def test_without_oneccl_the_cpu_takes_gloo_unless_oneccl_was_named(monkeypatch):
    monkeypatch.setattr(oneccl, "library_folder", lambda: None)
    assert choose_collective("auto", "cpu", 1) == ("gloo", [])
    with pytest.raises(ConfigError, match=r"pip install 'xpuray\[oneccl\]'"):
        choose_collective("oneccl", "cpu", 1)


@pytest.mark.parametrize(("name", "device"), [("oneccl", "xpu"), ("ccl", "cpu"), ("xccl", "cuda"), ("nccl", "xpu")])
def test_a_library_of_another_device_is_refused(name, device):
    with pytest.raises(ConfigError, match=f"{name} does not work on {device}"):
        choose_collective(name, device, 1)


def test_started_sums_keep_to_lasting_buffers_of_their_own_and_leave_a_rank_outside_collectives(monkeypatch):
    addresses = set()

    def late_all_reduce(tensor, async_op):
        """It reads and writes only when it is awaited."""
        addresses.add(tensor.data_ptr())
        return SimpleNamespace(wait=lambda: tensor.mul_(3))

    install_xccl(monkeypatch)
    with rank_1_of_3("xccl") as collective:
        monkeypatch.setattr(dist, "all_reduce", late_all_reduce)
        for rows in (9, 2, 7):
            halves = [torch.randn(count, 8).bfloat16() for count in (rows, rows - 1)]
            waits = [collective.start_all_reduce(half.clone()) for half in halves]
            progress = decode_progress(bytes(collective.progress.memory))
            assert progress.collectives_entered == progress.collectives_left
            first = waits[0]()
            again = collective.start_all_reduce(first.clone())
            assert torch.equal(waits[1](), 3 * halves[1]) and torch.equal(again(), 3 * first)
            assert torch.equal(first, 3 * halves[0])
    assert len(addresses) == 2
