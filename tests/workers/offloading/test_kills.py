"""A process that saves without a pause is killed, and the next one restores what it left."""

import multiprocessing
import time
from contextlib import closing

import pytest

from tests.support.host_stores import Host, save_until_killed
from xpuray_worker.scheduling.copies import Item


@pytest.mark.slow
def test_every_entry_that_outlives_a_kill_is_whole():
    context = multiprocessing.get_context("spawn")
    with closing(Host()) as host:
        for seed in range(5):
            began = context.Event()
            process = context.Process(target=save_until_killed, args=(host.segments, seed, began))
            process.start()
            try:
                assert began.wait(120)
                time.sleep(0.2)
            finally:
                process.kill()
                process.join(20)
            rank = host.start()
            assert rank.store.entries
            for group, place, key in rank.store.entries:
                assert rank.restore(Item(group, 1, place, key)) == []
                assert set(rank.read(group, 1)) == {key[0]}
