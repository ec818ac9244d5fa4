"""Ranks with a small cache of random bytes and a segment of host memory each, and no model."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import torch
from msgspec.structs import replace

from xpuray.hardware.host_segments import hold_segments, new_owner, release_segments
from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.models.blocks import Attention, DeltaNet
from xpuray_worker.models.rope import Rope
from xpuray_worker.models.split import single_stage
from xpuray_worker.offloading.opening import open_store
from xpuray_worker.scheduling.copies import STATE, Copy, Entry, Item
from xpuray_worker.scheduling.layout import lay_out


def attention(num_kv_heads, head_size, window=None):
    heads = {"num_heads": 2 * num_kv_heads, "num_kv_heads": num_kv_heads, "head_size": head_size}
    return Attention(hidden_size=64, rope=Rope(16, 10_000.0, None), window=window, **heads)


def delta_net(key_heads, value_heads, size):
    return DeltaNet(
        hidden_size=64, key_heads=key_heads, value_heads=value_heads, key_size=size, value_size=size, conv_width=4
    )


MIXERS = [attention(3, 16), delta_net(3, 6, 32), attention(3, 32, window=32), delta_net(3, 6, 32), attention(3, 16)]
GROUPS = [STATE, 0, 1]


def item(group, device, host):
    return Item(group, device, host, f"{group} {host}".encode().ljust(16, b"\0"))


def entry(item):
    return Entry(item.group, item.host, item.key)


class Threads(Alone):
    """A rank of a group whose ranks are threads."""

    def __init__(self, rank, barrier, board):
        super().__init__()
        self.rank, self.world_size, self._barrier, self._board = rank, barrier.parties, barrier, board

    def all_gather(self, tensor):
        self._board[self.rank] = tensor
        self._barrier.wait(20)
        gathered = torch.stack([self._board[rank] for rank in range(self.world_size)])
        self._barrier.wait(20)
        return gathered


class Rank:
    def __init__(self, layout, device, num_slabs):
        self.layout, self.device, self.store, self._id = layout, device, None, 0
        size, where = layout.plane_bytes(num_slabs), device.torch_device
        self.planes = [torch.zeros(size, dtype=torch.uint8, device=where) for _ in range(layout.num_planes)]

    def scramble(self):
        for plane in self.planes:
            plane.random_()

    def per_slab(self, group):
        return 1 if group == STATE else self.layout.groups[group].pages_per_slab

    def views(self, group, place):
        """Of a page or a state, in each plane."""
        layout = self.layout
        size = layout.state_bytes if group == STATE else layout.group_layouts[group].page_bytes
        slab, within = divmod(place - 1, self.per_slab(group))
        return [plane[layout.first_slab + slab * layout.stride + within * size :][:size] for plane in self.planes]

    def read(self, group, place):
        return torch.cat(self.views(group, place)).cpu().numpy().tobytes()

    def submit(self, items, *, is_save):
        self._id += 1
        self.store.submit(Copy(self._id, is_save, items))
        return self._id

    def save(self, *items):
        copy_id = self.submit(list(items), is_save=True)
        assert [(each.id, each.failed) for each in self.store.wait()] == [(copy_id, [])]
        return copy_id

    def restore(self, *items):
        """The places of those that failed."""
        self.submit(list(items), is_save=False)
        (copied,) = self.store.wait()
        return copied.failed


class Host:
    """Holds the segments, as a node monitor does, for one group of ranks after another."""

    def __init__(
        self, world_size=1, num_slabs=8, mixers=MIXERS, device=None, chunk_bytes=16 << 10, block_size=8, split=None
    ):
        self.layouts = lay_out(mixers, split or single_stage(len(mixers), world_size), block_size, 2, 2)
        self.ranks, self._owner = [], new_owner()
        self._device, self._num_slabs, self._chunk_bytes = device or Device(), num_slabs, chunk_bytes
        num_bytes = int((num_slabs + 1.9) * mean(each.slab_bytes for each in self.layouts)) + 8192
        self.segments = hold_segments(self._owner, list(range(len(self.layouts))), num_bytes)

    def start(self, content="model", *, drops_unconfirmed=False):
        """A new group, whose caches have random bytes. It gives the first rank."""
        self._stop()
        self.ranks = [Rank(layout, self._device, self._num_slabs) for layout in self.layouts]
        barrier, board = threading.Barrier(len(self.ranks)), {}

        def start(index, rank):
            source = replace(self.segments[index], drops_unconfirmed=drops_unconfirmed)
            group = Threads(index, barrier, board)
            opened = open_store(source, content, rank.planes, rank.layout, rank.device, group, self._chunk_bytes)
            rank.store, rank.num_host_slabs = opened
            rank.scramble()

        with ThreadPoolExecutor(len(self.ranks)) as pool:
            starts = [pool.submit(start, *each) for each in enumerate(self.ranks)]
        self.errors = [each.exception() for each in starts]
        for each in starts:
            each.result()
        return self.ranks[0]

    def close(self):
        self._stop()
        release_segments(self._owner)

    def _stop(self):
        for rank in self.ranks:
            if rank.store:
                rank.store.close()


def save_until_killed(segments, seed, began):
    """Each entry is filled with the first byte of its key."""
    host, rng = Host(), random.Random(seed)
    host.segments = segments
    rank = host.start()
    while True:
        group, key = rng.choice(GROUPS), rng.randbytes(16)
        for view in rank.views(group, 1):
            view.fill_(key[0])
        rank.save(Item(group, 1, 1 + rng.randrange(8) * rank.per_slab(group), key))
        began.set()
