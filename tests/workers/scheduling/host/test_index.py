from msgspec.structs import replace

from tests.support.scheduler_bench import capacity_of
from xpuray_worker.protocol.messages import CacheGroup
from xpuray_worker.scheduling.copies import STATE, Entry
from xpuray_worker.scheduling.host.index import HostIndex

CAPACITY = replace(capacity_of(groups=(CacheGroup(None, 2),), states=1), num_host_slabs=3)


def test_of_entries_that_a_dead_group_had_no_time_to_drop_the_newer_one_wins():
    overwritten, twin = Entry(0, 2, b"a"), Entry(0, 3, b"b")
    newer = [Entry(STATE, 1, b"c"), Entry(0, 5, b"b")]
    index = HostIndex(CAPACITY, [overwritten, twin, *newer])
    assert index.entries() == newer and set(index.take_dropped()) == {overwritten, twin}
    assert index.num_used_slabs == 2


def test_a_new_group_fills_blank_slabs_and_then_evicts_the_oldest_entries():
    oldest, newest = [Entry(0, 5, b"a"), Entry(0, 6, b"b")], Entry(STATE, 1, b"c")
    index = HostIndex(CAPACITY, [*oldest, newest])
    assert index.add(STATE, b"d").host == 2 and not index.take_dropped()
    assert index.add(STATE, b"e").host == 3 and index.take_dropped() == oldest
    assert index.add(STATE, b"f").host == 1 and index.add(STATE, b"g") is None
