"""A scheduler with host memory, and conversations to give it. Pages hold 8 tokens, and steps 64."""

import random

from msgspec.structs import replace

from tests.support.fake_host import FREE, FakeHost
from tests.support.hash_model import VOCAB_SIZE, expected_output
from tests.support.scheduler_bench import Bench, capacity_of
from xpuray_worker.protocol.messages import CacheGroup, Sampling, Submit
from xpuray_worker.scheduling.copies import Copy
from xpuray_worker.scheduling.host.saving import Intervals

PAGE, STEP = 8, 64
INTERVALS = Intervals(pages=16, output=32, prompt=128)
KINDS = {  # the groups, and whether there are states
    "dense": ((CacheGroup(),), False),
    "window": ((CacheGroup(24),), False),
    "mixed": ((CacheGroup(None, 2), CacheGroup(24, 1)), False),
    "hybrid": ((CacheGroup(None, 4),), True),
}


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


class HostBench(Bench):
    def __init__(self, kind, slabs=100, host_slabs=1000, depth=2, speeds=FREE, world_size=2, **changes):
        groups, has_states = KINDS[kind]
        capacity = capacity_of(rows=8, tokens=STEP, block_size=PAGE, context=2000, groups=groups)
        sizes = {"num_pages": slabs * groups[0].pages_per_slab, "num_state_slots": slabs * has_states}
        self.capacity = replace(capacity, num_host_slabs=host_slabs, **sizes, **changes)
        host = FakeHost(self.capacity, random.Random(0), world_size, speeds, INTERVALS)
        super().__init__(self.capacity, depth, host=host, lookahead_tokens=PAGE)
        self.requests = []

    @property
    def host_load(self):
        return self.scheduler.load.host

    def ask(self, prompt, max_tokens=1, **more):
        self.requests.append(request := Submit(len(self.requests), prompt, Sampling(max_tokens=max_tokens, **more)))
        self.scheduler.submit(request)
        return request.id

    def answer(self, prompt, max_tokens=1, **more):
        """The tokens that were not computed."""
        number = self.ask(prompt, max_tokens, **more)
        self.finish()
        self.check(number)
        return self.num_cached(number)

    def check(self, number):
        request = self.requests[number]
        assert self.tokens(number) == expected_output(request.prompt, request.sampling)[0]

    def num_cached(self, number):
        return self.outputs[number][0].num_cached_tokens

    def step_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.step()
        raise AssertionError("it never came about")

    def copied(self, *, is_save):
        copies = [order for order in self.host.orders if isinstance(order, Copy) and order.is_save == is_save]
        return [item for copy in copies for item in copy.items]
