import mmap
import os
import random
import stat
import subprocess
import sys

import pytest
from msgspec.structs import replace

from xpuray.config.settings import parse_settings
from xpuray.hardware import host_segments
from xpuray.hardware.host_cache import GIB, Promised, Room, size_host_cache
from xpuray.hardware.host_segments import find_room, hold_segments, own_segment, release_segments
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.host_memory import HostMemory, open_segment

MIB = 2**20
WORKSTATION = HostMemory(64 * GIB, 60 * GIB)


def size(device="xpu", rooms=None, **settings):
    """Of a replica of two ranks, in GiB."""
    rooms = rooms or [Room(WORKSTATION, 2, 2)]
    num_bytes, fallbacks = size_host_cache(parse_settings({"model": "m", **settings}), device, 2, rooms)
    return 2 * num_bytes / GIB, fallbacks


def test_the_default_is_a_modest_share_on_a_gpu_for_all_replicas_together():
    alone, fallbacks = size()
    assert 12 < alone < 15 and not fallbacks
    assert 4 * size(rooms=[Room(WORKSTATION, 2, 8)])[0] < alone
    assert size(rooms=[Room(WORKSTATION, 1, 1), Room(HostMemory(16 * GIB, 8 * GIB), 1, 1)])[0] < 4
    assert "too little" in size(rooms=[Room(HostMemory(16 * GIB, 2 * GIB), 2, 2)])[1][0]


def test_there_is_none_on_the_cpu_at_zero_or_without_prefix_caching(caplog):
    assert size("cpu") == size(kv_offloading_size=0) == (0, [])
    assert size(kv_offloading_size=4, enable_prefix_caching=False) == (0, [])
    assert "--kv-offloading-size has no effect" in caplog.text


def test_a_size_is_summed_over_the_ranks_and_lowered_aloud():
    assert size("cpu", kv_offloading_size="1.5") == (1.5, [])
    lowered, [fallback] = size(kv_offloading_size=100)
    assert 30 < lowered < 45 and f"has {lowered:.2f} GiB, and not the 100 GiB" in fallback


@pytest.mark.parametrize("value", [-1, "nan", "inf", True, "4GB", 1e300])
def test_a_size_that_is_no_number_of_gib_is_refused(value):
    with pytest.raises(ConfigError, match="--kv-offloading-size cannot be"):
        size(kv_offloading_size=value)


def test_servers_that_start_one_after_another_never_promise_more_than_is_free():
    rng = random.Random(0)
    for _ in range(20):
        promised = written = 0
        for _ in range(12):
            memory = HostMemory(64 * GIB, 60 * GIB - written)
            room = Room(memory, 2, 2, Promised(promised, written))
            promised += int(GIB * size(rooms=[room], kv_offloading_size=rng.choice([None, 8, 100]))[0])
            written = rng.randint(written, promised)
        assert 30 * GIB < promised < 45 * GIB


def test_a_segment_is_private_keeps_its_bytes_and_counts_before_it_is_written():
    before = find_room(1, 1).promised
    try:
        first = hold_segments("test", [0, 1], 8 * MIB)
        with open(open_segment(first[1]), "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            memory[:MIB] = b"x" * MIB
            assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
            with pytest.raises(PermissionError):
                file.truncate(0)
        assert hold_segments("test", [0, 1], 8 * MIB) == first
        for rank, byte in enumerate((b"\0", b"x")):
            with open(open_segment(first[rank]), "rb") as file:
                assert file.read(1) == byte
        found = dict(host_segments._segments_on_host())
        assert [found[each.name].st_size for each in first.values()] == [8 * MIB] * 2
        assert find_room(1, 1).promised != before
        with pytest.raises(FileNotFoundError, match="no longer the cache"):
            open_segment(replace(first[0], path=first[1].path))
    finally:
        release_segments("test")
    assert not {each.name for each in first.values()} & dict(host_segments._segments_on_host()).keys()


def test_a_segment_goes_with_a_killed_holder():
    program = "from xpuray.hardware.host_segments import *; print(hold_segments('a', [0], 4096)[0].name); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", program], text=True, **pipes) as holder:
        name = holder.stdout.readline().strip()
        assert name in dict(host_segments._segments_on_host())
        holder.kill()
    assert name not in dict(host_segments._segments_on_host())


def test_an_engine_starts_without_memory_that_cannot_be_made(monkeypatch):
    def refuse(*_):
        raise PermissionError("not permitted")

    monkeypatch.setattr(os, "memfd_create", refuse)
    with own_segment(EngineConfig(model="m", kv_offloading_size=0.01)) as (segment, [fallback]):
        assert segment is None and "not permitted" in fallback


def test_several_models_divide_the_default_and_an_embedder_has_none():
    memory = HostMemory(128 * GIB, 100 * GIB)
    alone, _ = size_host_cache(EngineConfig(model="any"), "xpu", 3, [Room(memory, 3, 3)])
    large, small, embedder = (
        size_host_cache(EngineConfig(model="any"), "xpu", 1, [Room(memory, 1, 1, part=part, num_other_ranks=2)])
        for part in (0.75, 0.25, 0)
    )
    assert (large[0], small[0]) == pytest.approx((0.75 * 3 * alone, 0.25 * 3 * alone)) and embedder == (0, [])
