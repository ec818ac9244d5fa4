"""What a new group finds in the segments of the one before, and when it does without them."""

import os
import shutil
from contextlib import closing

import pytest
from msgspec.structs import replace

from tests.support.host_stores import GROUPS, MIXERS, Host, entry, item
from tests.support.ranks import one_thread
from tests.support.splits import split_of
from tests.support.tiny_models import make_checkpoint
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.engine.startup import start_runner
from xpuray_worker.offloading.opening import StoreUnavailableError
from xpuray_worker.offloading.segment import Segment
from xpuray_worker.scheduling.copies import STATE, Copy


def test_entries_come_oldest_first_across_groups_and_other_content_finds_none():
    with closing(Host()) as host:
        items = [item(0, 1, 3), item(STATE, 2, 5), item(0, 1, 1)]
        for each in items:
            host.start().save(each)
        assert host.start().store.entries == list(map(entry, items))
        assert host.start("another model").store.entries == []
        assert host.start().store.entries == []


def test_a_full_segment_loses_nothing_to_the_proof_of_a_round_trip():
    with closing(Host()) as host:
        rank = host.start()
        items = [item(STATE, 1, 1 + slab) for slab in range(rank.num_host_slabs)]
        rank.save(*items)
        assert host.start().restore(*items) == []


@pytest.mark.parametrize("drops", [True, False])
def test_what_came_after_the_last_confirmed_copy_can_be_dropped(drops):
    with closing(Host()) as host:
        rank, items = host.start(), [item(0, place, place) for place in (1, 2, 3, 4)]
        first = rank.save(items[0])
        rank = host.start()
        confirmed = rank.save(items[1])
        rank.save(items[2])
        rank.store.confirm(confirmed)
        assert host.start().save(items[3]) == first  # ids start again in each group
        assert host.start(drops_unconfirmed=drops).store.entries == list(map(entry, items[: 2 if drops else 4]))


def test_stages_that_lack_a_group_or_states_hold_its_entries_like_the_others():
    with closing(Host(split=split_of([1] * len(MIXERS)))) as host:
        host.start()
        items = [
            item(group, 1 + at * host.ranks[0].per_slab(group), 1 + at * host.ranks[0].per_slab(group))
            for at, group in enumerate(GROUPS)
        ]

        def read():
            return [[rank.read(each.group, each.device) for each in items] for rank in host.ranks]

        saved = read()
        assert all(sum(map(bool, own)) == 1 for own in saved)
        for rank in host.ranks:
            rank.save(*items)
        host.start()
        assert read() != saved
        for rank in host.ranks:
            assert set(rank.store.entries) == set(map(entry, items)) and rank.restore(*items) == []
            assert rank.restore(
                *(each._replace(key=bytes(16), device=each.device + 4 * rank.per_slab(each.group)) for each in items)
            ) == [0, 1, 2]
        assert read() == saved


def test_ranks_share_out_their_hosts_memory_by_need_and_never_across_hosts():
    with closing(Host(split=split_of([3, 2]), mixers=[MIXERS[0]] * 5, num_slabs=60, block_size=64)) as host:
        given = host.segments[0].num_bytes
        assert host.start().num_host_slabs == 60
        for rank in host.ranks:
            rank.save(*(item(0, page, page) for page in range(1, 61)))
        last, first = (512 * os.stat(each.path).st_blocks for each in host.segments.values())
        assert last < given < first and last + first <= 2 * given
        host.segments[1] = replace(host.segments[1], pool=1)
        assert host.start().num_host_slabs == 50


def test_ranks_keep_only_what_all_of_them_hold_under_the_same_key():
    with closing(Host(world_size=3)) as host:
        host.start()
        common, missed, late = [item(0, 1, 1), item(STATE, 2, 4)], item(0, 2, 2), item(STATE, 2, 7)
        for index, rank in enumerate(host.ranks):
            differing = item(0, 3, 3)._replace(key=bytes([index == 2]) * 16)
            rank.save(*common, differing, *[missed] * (index != 1), *[late] * (index == 0))
        host.start()
        assert [rank.store.entries for rank in host.ranks] == [list(map(entry, common))] * 3
        assert (
            len({(rank.num_host_slabs, round(rank.store.bytes_per_s / rank.store.slab_bytes)) for rank in host.ranks})
            == 1
        )
        assert host.ranks[0].restore(*common, missed, late) == [2, 3]


def test_a_segment_of_another_shard_is_emptied():
    with closing(Host(world_size=3)) as host:
        host.start()
        for rank in host.ranks:
            rank.save(item(0, 1, 1))
        host.segments[1], host.segments[2] = host.segments[2], host.segments[1]
        assert host.start().store.entries == []


@pytest.mark.parametrize(
    ("change", "cause"), [({"name": "gone"}, "rank 1 could not copy"), ({"num_bytes": 9000, "pool": 1}, "too small")]
)
def test_one_ranks_trouble_switches_it_off_on_all(change, cause):
    with closing(Host(world_size=2)) as host:
        host.segments[1] = replace(host.segments[1], **change)
        with pytest.raises(StoreUnavailableError, match=cause):
            host.start()
        assert [type(error) for error in host.errors] == [StoreUnavailableError] * 2


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", max_position_embeddings=64)
    settings = {"max_num_seqs": 2, "num_gpu_blocks_override": 16, "speculative_config": {"method": "none"}}
    return EngineConfig(model=str(folder), dtype="float32", block_size=16, **settings)


def start_and_save(config, host):
    """The entries that it found, or None if it has no store, and its `Ready`."""
    with one_thread():
        source = replace(host.segments[0], drops_unconfirmed=False)
        runner, ready = start_runner(config, Device(), Alone(), lambda _: None, source)
    if runner.host_store is None:
        return None, ready
    with closing(runner.host_store) as store:
        store.submit(Copy(1, True, [item(0, 1, 1)]))
        store.wait()
        return store.entries, ready


def test_an_engine_keeps_entries_only_while_the_model_and_its_cache_are_the_same(config, tmp_path):
    config = config.replace(model=shutil.copytree(config.model, str(tmp_path / "model")))
    with closing(Host()) as host:
        assert start_and_save(config, host)[1].capacity.num_host_slabs > 0
        config = config.replace(num_gpu_blocks_override=12, max_model_len=48)
        assert start_and_save(config, host)[0] == [entry(item(0, 1, 1))]
        os.utime(tmp_path / "model" / "model.safetensors")
        assert start_and_save(config, host)[0] == []
        assert start_and_save(config.replace(hf_overrides={"rms_norm_eps": 1e-3}), host)[0] == []


def test_an_engine_whose_round_trip_fails_says_so_and_starts_without_it(config, monkeypatch):
    monkeypatch.setattr(Segment, "write", lambda *_: None)
    with closing(Host()) as host:
        entries, ready = start_and_save(config, host)
    assert entries is None and ready.capacity.num_host_slabs == 0
    assert any("host memory is off" in each and "checksum" in each for each in ready.fallbacks)
