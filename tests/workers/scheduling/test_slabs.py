"""The pools, against an oracle that lists every holder and counts by brute force."""

import random

import pytest

from tests.support.hash_model import Memory
from xpuray_worker.protocol.messages import CacheGroup
from xpuray_worker.scheduling.slabs import PagePool, Slabs


class Oracle:
    def __init__(self, sizes, num_slabs):
        self.sizes, self.num_slabs = sizes, num_slabs
        self.memory = Memory([CacheGroup(None, size) for size in sizes], num_slabs)
        self.holds = []  # a group and its pages
        self.keys = set()

    def held(self, group):
        return {page for owner, pages in self.holds if owner == group for page in pages}

    def slabs_of(self, group, pages):
        return {(page - 1) // self.sizes[group] for page in pages}

    def num_free(self):
        used = [slab for group in range(len(self.sizes)) for slab in self.slabs_of(group, self.held(group))]
        assert len(used) == len(set(used)), "two groups hold one slab"
        return self.num_slabs - len(used)

    def slabs_needed(self, group, num_new, shared):
        pages = self.held(group) | set(shared)
        count = len(self.slabs_of(group, pages))
        while count * self.sizes[group] < len(pages) + num_new:
            count += 1
        return count - len(self.slabs_of(group, self.held(group)))


def run_random_calls(seed):
    rng = random.Random(seed)
    sizes, slabs = rng.choices([1, 2, 3, 7], k=rng.randint(1, 3)), Slabs(rng.randint(1, 12))
    pools, oracle = [PagePool(slabs, size) for size in sizes], Oracle(sizes, slabs.num_slabs)
    num_shared = 0
    for _ in range(80):
        pool = pools[group := rng.randrange(len(pools))]
        stem, action = rng.randrange(3), rng.random()
        keys = [bytes([stem, place]) for place in range(rng.randint(1, 9))]
        if action < 0.5:
            shared = pool.find(keys[: rng.randint(0, len(keys))])
            needed, before = pool.slabs_needed(len(keys) - len(shared), shared), slabs.num_free
            assert needed == oracle.slabs_needed(group, len(keys) - len(shared), shared)
            if needed > before:
                continue
            pool.share(shared)
            oracle.holds.append((group, pages := list(shared)))
            num_shared, is_frugal = num_shared + len(shared), rng.random() < 0.5
            for key in keys[len(shared) :]:
                may_evict = is_frugal or not slabs.blank
                page = pool.allocate(is_frugal=is_frugal)
                assert page not in oracle.held(group)
                assert may_evict or all(known in pools[owner] for owner, known in oracle.keys)
                pages.append(page)
                oracle.memory.write(group, page, key)
                oracle.keys = {(owner, known) for owner, known in oracle.keys if known in pools[owner]}
                if rng.random() < 0.9:
                    pool.index(page, key)
                    oracle.keys.add((group, key))
            assert not is_frugal or before - slabs.num_free == needed
        elif action < 0.9 and oracle.holds:
            group, pages = oracle.holds.pop(rng.randrange(len(oracle.holds)))
            pools[group].release(pages, goes_first=rng.random() < 0.3)
        elif action < 0.95:
            pool.touch(keys[-1], goes_first=rng.random() < 0.5)
        else:
            pool.discard(keys[-1])
            oracle.keys.discard((group, keys[-1]))
            assert keys[-1] not in pool
        assert slabs.num_free == oracle.num_free() == len({*slabs.blank, *slabs.idle})
        assert all(oracle.memory.read(owner, pools[owner][key]) == key for owner, key in oracle.keys)
    return num_shared


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.slow)])
def test_pools_count_as_the_oracle_does_and_find_only_what_is_still_in_memory(seeds):
    assert sum(map(run_random_calls, seeds)) > 10 * len(seeds)


def fill(pool, name, count):
    pages = [pool.allocate() for _ in range(count)]
    for place, page in enumerate(pages):
        pool.index(page, bytes([name, place]))
    return pages


@pytest.mark.parametrize("per_slab", [1, 3])
def test_the_tail_of_the_prefix_that_was_used_least_recently_goes_first_whichever_group_asks(per_slab):
    slabs = Slabs(4)
    pool, other = PagePool(slabs, per_slab), PagePool(slabs, 1)
    first, second = fill(pool, 0, 2 * per_slab), fill(pool, 1, 2 * per_slab)
    pool.release(second)
    pool.release(first)
    for expected in ([2, 1], [2, 0], [1, 0]):
        other.allocate()
        found = [pool.find(bytes([name, place]) for place in range(6)) for name in (0, 1)]
        assert [len(pages) / per_slab for pages in found] == expected


def test_a_page_of_little_use_does_not_take_a_useful_one_of_its_slab_with_it():
    pool = PagePool(Slabs(2), 2)
    old, (useful, useless) = fill(pool, 0, 2), fill(pool, 1, 2)
    pool.release(old)
    pool.release([useful])
    pool.release([useless], goes_first=True)
    pool.allocate()
    assert bytes([1, 0]) in pool and bytes([0, 0]) not in pool
