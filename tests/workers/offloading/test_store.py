"""Copies between a cache of random bytes and a real segment. The oracle is plain slices of the planes."""

import mmap
import random
import threading
import time
from contextlib import closing, contextmanager

import pytest
import torch

from tests.support.host_stores import GROUPS, MIXERS, Host, Rank, attention, delta_net, entry, item
from xpuray_worker.device import Device, open_device
from xpuray_worker.host_memory import open_segment
from xpuray_worker.offloading import store as store_module
from xpuray_worker.offloading.segment import Segment
from xpuray_worker.offloading.store import CopyError
from xpuray_worker.scheduling.copies import CHUNK_BYTES, STATE, Drop


@pytest.fixture
def host():
    with closing(Host()) as host:
        yield host


@contextmanager
def mapped(host):
    with open(open_segment(host.segments[0]), "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        yield memory


class Gated(Device):
    """Its steps end when the test says so."""

    def __init__(self):
        self.gate = None

    def mark(self):
        event, gate = super().mark(), self.gate
        if gate and threading.current_thread() is threading.main_thread():
            event.synchronize = lambda: gate.wait(20)
        return event


@pytest.mark.parametrize("chunk_bytes", [4 << 10, 1 << 20])
@pytest.mark.parametrize("mixers", [MIXERS, MIXERS[:1]], ids=["hybrid", "dense"])
def test_any_run_of_orders_gives_what_one_at_a_time_would(mixers, chunk_bytes):
    with closing(Host(mixers=mixers, chunk_bytes=chunk_bytes)) as host:
        rank, rng, groups = host.start(), random.Random(0), GROUPS if len(mixers) > 1 else [0]
        oracle = Rank(rank.layout, Device(), 8)
        oracle.planes = [plane.clone() for plane in rank.planes]
        saved, failures = {}, {}

        def places(group, count):
            slabs = rng.sample(range(8), count)
            return [1 + slab * rank.per_slab(group) + rng.randrange(min(3, rank.per_slab(group))) for slab in slabs]

        def slab_of(group, place):
            return (place - 1) // rank.per_slab(group)

        for _ in range(80):
            group, count, choice = rng.choice(groups), rng.randint(1, 5), rng.random()
            items = [item(group, *pair) for pair in zip(places(group, count), places(group, count), strict=True)]
            if choice < 0.45:
                rank.submit(items, is_save=True)
                slabs = {slab_of(group, each.host) for each in items}
                saved = {at: data for at, data in saved.items() if at[0] == group or slab_of(*at) not in slabs}
                saved |= {(group, each.host): [view.clone() for view in oracle.views(*each[:2])] for each in items}
            elif choice < 0.9:
                failed = [index for index, each in enumerate(items) if (group, each.host) not in saved]
                failures[rank.submit(items, is_save=False)] = failed
                for each in items:
                    for plane, view in enumerate(oracle.views(group, each.device)):
                        view[:] = saved[group, each.host][plane] if (group, each.host) in saved else 0
            else:
                rank.store.submit(Drop([entry(each) for each in items]))
                saved = {at: data for at, data in saved.items() if at not in {(group, each.host) for each in items}}
        assert {each.id: each.failed for each in rank.store.wait() if each.id in failures} == failures
        assert all(map(torch.equal, rank.planes, oracle.planes))
        assert {each[:2] for each in host.start().store.entries} == saved.keys()


def test_a_later_group_restores_pages_of_every_group_and_states_from_one_copy(host):
    rank = host.start()
    items = [item(STATE, 1, 8)]
    for group, slab in (0, 1), (1, 4):
        first, count = 1 + slab * rank.per_slab(group), rank.per_slab(group)
        items += [item(group, first + at, first + count + at) for at in range(2 * count)]
    expected = [rank.read(*each[:2]) for each in items]
    rank.save(*items)
    rank = host.start()
    assert sorted(rank.store.entries) == sorted(map(entry, items))
    assert rank.read(STATE, 1) != expected[0]
    assert rank.restore(*items) == []
    assert [rank.read(*each[:2]) for each in items] == expected


def flip(data, at):
    data[at] ^= 1


def flip_two_signs(data, at):
    data[at + 7] ^= 0x80
    data[at + 15] ^= 0x80


def swapping(size):
    def swap(data, at):
        data[at : at + 2 * size] = data[at + size : at + 2 * size] + data[at : at + size]

    return swap


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("damage", [flip, flip_two_signs, swapping(1), swapping(8), swapping(256)])
def test_a_damaged_entry_fails_alone_and_leaves_no_trace(host, group, damage):
    rank, items = host.start(), [item(group, place, place) for place in (1, 2, 3)]
    (last := rank.views(group, 2)[-1][-512:])[:2] = torch.tensor([1, 2])
    expected = [rank.read(group, place) for place in (1, 2, 3)]
    rank.save(*items)
    with mapped(host) as memory:
        damage(memory, memory[:].index(last.numpy().tobytes()))
    rank.scramble()
    assert rank.restore(*items) == [1]
    assert [rank.read(group, place) for place in (1, 2, 3)] == [expected[0], bytes(len(expected[1])), expected[2]]
    assert host.start().store.entries == [entry(items[0]), entry(items[2])]


def test_bytes_do_not_pass_under_another_key(host):
    rank, first, other = host.start(), item(0, 1, 1), item(0, 1, 1)._replace(key=b"x" * 16)
    rank.save(first)
    assert rank.restore(other) == [0] and rank.restore(first) == []
    with mapped(host) as memory:
        at = memory.find(first.key)
        memory[at : at + 16] = other.key
    assert rank.restore(other) == [0]


@pytest.mark.parametrize("num_writes", [0, 1, 3])
def test_a_save_that_stops_half_way_raises_and_leaves_neither_the_old_entry_nor_the_new(host, monkeypatch, num_writes):
    rank, kept, write, left = host.start(), item(0, 1, 1), Segment.write, iter(range(num_writes))
    rank.save(kept, item(STATE, 2, 2))
    rank.scramble()

    def failing_write(*arguments):
        if next(left, None) is None:
            raise OSError("no memory")
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Segment, "write", failing_write)
        with pytest.raises(CopyError, match="no memory"):
            rank.save(item(STATE, 3, 2)._replace(key=b"x" * 16))
        rank.store.close()
    assert host.start().store.entries == [entry(kept)]


def test_a_restore_passes_a_backlog_of_saves_unless_it_needs_one():
    with closing(Host(device=(device := Gated()))) as host:
        rank = host.start()
        rank.save(item(0, 1, 1))
        expected, device.gate = rank.read(0, 2), (gate := threading.Event())
        saves = [rank.submit([item(0, 2, 2)], is_save=True), rank.submit([item(STATE, 4, 4)], is_save=True)]
        device.gate = None
        needy, free = rank.submit([item(0, 3, 2)], is_save=False), rank.submit([item(0, 4, 1)], is_save=False)
        deadline_s = time.monotonic() + 20
        while not (ended := rank.store.poll()) and time.monotonic() < deadline_s:
            time.sleep(0.001)
        assert [each.id for each in ended] == [free]
        gate.set()
        assert sorted(each.id for each in rank.store.wait() if not each.failed) == [*saves, needy]
        assert rank.read(0, 3) == expected


def test_a_copy_that_never_ends_raises(monkeypatch):
    with closing(Host(device=(device := Gated()))) as host:
        rank, device.gate = host.start(), threading.Event()
        monkeypatch.setattr(store_module, "DEADLINE_S", 0.05)
        with pytest.raises(CopyError, match="has not moved"):
            rank.save(item(0, 1, 1))
        device.gate.set()


@pytest.mark.gpu
def test_a_card_saves_what_its_queued_kernels_write_and_restores_it_while_others_run():
    if not torch.accelerator.is_available():
        pytest.skip("needs a GPU")
    device = open_device(torch.accelerator.current_accelerator().type, 0)
    mixers = [*[delta_net(16, 48, 128)] * 3, attention(4, 256)] * 4
    with closing(Host(1, 12, mixers, device, CHUNK_BYTES, block_size=64)) as host:
        rank, matrix = host.start(), torch.zeros(4096, 4096, device=device.torch_device)
        pages = range(1 + 2 * rank.per_slab(0), 1 + 12 * rank.per_slab(0))
        items = [item(STATE, 1, 2), *(item(0, *pair) for pair in zip(pages, reversed(pages), strict=True))]

        def keep_busy():
            for _ in range(20):
                torch.mm(matrix, matrix)

        keep_busy()
        rank.scramble()
        expected = [plane.clone() for plane in rank.planes]
        rank.save(*items)
        keep_busy()
        rank.scramble()
        rank.submit(items, is_save=False)
        keep_busy()
        assert [each.failed for each in rank.store.wait()] == [[]]
        layout = rank.layout
        for part in (
            slice(layout.first_slab, layout.first_slab + layout.state_bytes),
            slice(layout.plane_bytes(2), None),
        ):
            assert all(torch.equal(now[part], then[part]) for now, then in zip(rank.planes, expected, strict=True))
        print(f"Start-up measured {rank.store.bytes_per_s / 1e9:.1f} GB/s")
