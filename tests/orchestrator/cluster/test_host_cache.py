import asyncio
from contextlib import closing
from types import SimpleNamespace

from tests.support.fake_executor import host_at
from xpuray.cluster.host_cache import GIVEN_UP, HostCache
from xpuray.cluster.node_monitor import NodeMonitorClient
from xpuray.config.settings import parse_settings
from xpuray.hardware.host_segments import release_segments
from xpuray.supervision.blame import Witness, is_copy_error, raised_error
from xpuray.supervision.observations import Diagnostics, RankPlacement, RankStatus
from xpuray_worker.engine.rank import _describe
from xpuray_worker.offloading.store import CopyError

HOSTS = [host_at("a"), host_at("b")]


def open_cache(monitors=None):
    """Three ranks on two hosts, whose node monitors both run in this process."""
    monitors = {host: NodeMonitorClient(host, is_local=True) for host in HOSTS} | (monitors or {})
    placement = SimpleNamespace(sharing=None, device="cpu", ranks=[RankPlacement(host) for host in (HOSTS[0], *HOSTS)])
    return closing(HostCache(parse_settings({"model": "m", "kv_offloading_size": 3 / 1024}), placement, monitors))


def test_each_group_gets_the_same_segments_until_copies_have_ended_two_in_a_row():
    with open_cache() as cache:
        first = asyncio.run(cache.segments())
        assert {rank: each.num_bytes for rank, each in first.items()} == dict.fromkeys(range(3), 2**20)
        for cache.has_failed in (True, False, True):
            assert asyncio.run(cache.segments()) == first and not cache.fallbacks
        for cache.has_failed in (True, False):
            assert asyncio.run(cache.segments()) == {} and cache.fallbacks == [GIVEN_UP]


def test_a_cache_that_is_given_up_is_freed_on_other_hosts_too():
    asked, monitor = [], NodeMonitorClient(HOSTS[1], is_local=True)
    distant = SimpleNamespace(ask=lambda *arguments: asked.append(arguments[1]) or monitor.ask(*arguments))
    with open_cache({HOSTS[1]: distant}) as cache:
        for cache.has_failed in (False, True, True):
            asyncio.run(cache.segments())
    assert asked[-1] is release_segments


def test_no_rank_gets_a_segment_while_one_host_is_silent():
    silent = SimpleNamespace(ask=lambda *_: asyncio.sleep(0))
    with open_cache({HOSTS[1]: silent}) as cache:
        assert asyncio.run(cache.segments()) == {} and "could not be made" in cache.fallbacks[0]


def test_a_failed_copy_is_held_against_no_request():
    failure = _describe(CopyError("The host has no memory left."))
    witness = Witness(0, RankPlacement(HOSTS[0]), RankStatus("running"), Diagnostics(), failure)
    assert is_copy_error(failure) and raised_error([witness]) is None
    assert not is_copy_error(_describe(CopyError("UR_RESULT_ERROR_DEVICE_LOST")))
