"""The real supervisor over the fake executor, with clients whose streams are checked against an oracle."""

import asyncio
import logging
import random
import traceback
from collections import Counter
from contextlib import asynccontextmanager, closing

from msgspec.structs import replace

from tests.support.fake_executor import CAPACITY, FAULTS, FakeExecutor, Fault
from tests.support.fake_host import FakeHost, random_intervals
from tests.support.fake_pipeline import PipelineExecutor
from tests.support.hash_model import VOCAB_SIZE, expected_output
from tests.support.modelled_machines import Machine
from tests.support.scheduler_bench import random_speculation
from tests.support.virtual_time import run_in_virtual_time
from xpuray.config.settings import parse_settings
from xpuray.supervision.streams import CONVICTED, GIVEN_UP
from xpuray.supervision.supervisor import Supervisor
from xpuray_worker.protocol.messages import CacheGroup, Sampling, Work

PATIENCE_S = 50_000
LONG_CONTEXT = replace(CAPACITY, max_model_len=32_768, block_size=64, num_pages=1024)
LONGEST_PROMPT_S = 150


@asynccontextmanager
async def supervised(executor, **settings):
    """Gives the started supervisor and the list of its incidents."""
    incidents = []
    supervisor = Supervisor(parse_settings({"model": "fake", **settings}), executor, incidents.append)
    await supervisor.start()
    try:
        yield supervisor, incidents
    finally:
        await supervisor.stop()
    assert executor.closed


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.5)


async def generate(supervisor, sequences, leave_after=None):
    """The tokens of each sequence, and its finish reason or error."""
    tokens, endings = [[] for _ in sequences], [None] * len(sequences)
    with closing(supervisor.open(sequences)) as stream:
        async with asyncio.timeout(PATIENCE_S):
            while None in endings and (leave_after is None or len(tokens[0]) < leave_after):
                for index, output in await stream.read(5):
                    assert endings[index] is None
                    tokens[index] += output.token_ids
                    endings[index] = output.error or output.finish_reason
    return list(zip(tokens, endings, strict=True))


def random_sequences(rng):
    prompt = rng.choices(range(VOCAB_SIZE), k=rng.choice([3, 20, 60, 300]))
    stops = tuple(rng.sample(range(VOCAB_SIZE), rng.randrange(2)))
    choices = range(rng.choice([1, 1, 3]))
    return [(prompt, Sampling(max_tokens=rng.randint(1, 60), seed=seed, stop_token_ids=stops)) for seed in choices]


def prompt_s(machine, length):
    return machine.time_s(Work(1, 0, length, length**2 // 2, length))


def long_sequences(rng, machine):
    """The field report's prompt, or as much of it as the machine computes in a few minutes."""
    length = next(
        each for each in (20_480, 8000, 2500, 500) if each == 500 or prompt_s(machine, each) < LONGEST_PROMPT_S
    )
    return [(rng.choices(range(VOCAB_SIZE), k=20) * (length // 20), Sampling(max_tokens=2))]


def detection_bound_s(group):
    """30 s, unless the device is so slow that one decode or one layer takes seconds."""
    return max(30, 40 * group.longest_decode_s, 4 * group.longest_gap_s)


async def simulate(seed, has_stages=False):
    """Seeded faults under load, and then a healed phase. Returns the incidents, and each group."""
    rng = random.Random(seed)
    machine, has_long_prompt = Machine.random(rng), rng.random() < 0.25
    if has_stages:
        num_stages, stage_size = rng.choice([(2, 1), (3, 1), (4, 1), (8, 1), (2, 2), (4, 2), (2, 3)])
        speeds = [rng.choice([1, 1, 1, 0.5, 0.25]) for _ in range(num_stages)]
        executor = PipelineExecutor(rng, speeds, stage_size, machine=machine)
    else:
        executor = FakeExecutor(rng, rng.randint(1, 4), machine=machine)
    executor.spare_hosts = [f"spare{number}" for number in range(rng.choice([0, 0, 1, 3]))]
    loads = [random_sequences(rng) for _ in range(rng.randint(1, 3 if has_long_prompt else 10))]
    if has_long_prompt:
        executor.capacity = replace(LONG_CONTEXT, max_num_batched_tokens=rng.choice([512, 2048, 40_000]))
        loads.insert(0, long_sequences(rng, machine))
    if rng.random() < 0.6:
        speculation, buckets = random_speculation(rng, CAPACITY.max_num_batched_tokens), rng.choice([(), (1, 2, 4)])
        slots = rng.choice([0, executor.capacity.num_slabs])
        executor.capacity = replace(
            executor.capacity, speculation=speculation, graph_buckets=buckets, num_state_slots=slots
        )
    if rng.random() < 0.3:
        executor.capacity = replace(executor.capacity, groups=(CacheGroup(), CacheGroup(window=20, pages_per_slab=16)))
    if rng.random() < 0.6:
        executor.capacity = capacity = replace(executor.capacity, num_host_slabs=rng.choice([20, 2000]))
        intervals = random_intervals(rng, capacity.block_size)
        executor.host = FakeHost(capacity, rng, len(executor.placements), intervals=intervals)
    load_s = max(2 * prompt_s(machine, len(loads[0][0][0])), min(400 * machine.time_s(Work(1, 1)), 100))

    async def client(sequences):
        await asyncio.sleep(0 if sequences is loads[0] else rng.uniform(0, load_s))
        leave_after = rng.choice([None, None, None, 5])
        if rng.random() < 0.03:
            sequences = [([*sequences[0][0], 1, 2, 3, 4, 5, 6], sampling) for _, sampling in sequences]
            executor.deadly.append(sequences[0][0])
        results = await generate(supervisor, sequences, leave_after)
        for (prompt, sampling), (tokens, ending) in zip(sequences, results, strict=True):
            whole, reason = expected_output(prompt, sampling)
            assert tokens == whole[: len(tokens)]
            if ending == GIVEN_UP:
                given_up.append(prompt)
            elif prompt in executor.deadly:
                assert ending == CONVICTED
            else:
                assert ending is None or (tokens, ending) == (whole, reason)

    async def trouble():
        for _ in range(rng.randint(0, 6)):
            await asyncio.sleep(rng.uniform(0, load_s / 2))
            if rng.random() < 0.2:
                executor.slowdown, executor.slow_rank = rng.uniform(2, 6), rng.randrange(len(executor.placements))
                slowed.append(executor.slow_rank)
                continue
            if rng.random() < 0.7:
                await until(lambda: executor.groups[-1].ready and not executor.groups[-1].fault)
                await asyncio.sleep(rng.uniform(0, load_s / 10))
            group, kind = executor.groups[-1], rng.choice(FAULTS)
            executor.cut_s = rng.choice([0, 20, 100])
            group.inject(Fault(kind, rng.randrange(len(executor.placements))))
            for _ in range(rng.choice([0, 0, 3]) if executor.host else 0):
                executor.host.damage()
            executor.lingers_until_s = asyncio.get_running_loop().time() + rng.choice([0, 0, 0, 12])
        executor.slowdown = 1.0

    given_up, slowed = [], []
    async with supervised(executor, max_restarts=40) as (supervisor, incidents):
        await asyncio.gather(trouble(), *map(client, loads))
        await until(lambda: supervisor.healthy and executor.groups[-1].fault is None)
        executor.lingers_until_s = 0.0
        healed = [([5, 4, 3, 2], Sampling(max_tokens=20))]
        assert await generate(supervisor, healed) == [expected_output(*healed[0])]
        await until(lambda: not executor.groups[-1].scheduler.busy)
        await until(lambda: not executor.groups[-1].scheduler.host.is_copying)
        replica = supervisor.status()["replicas"][0]
        assert replica["load"]["num_open"] == executor.groups[-1].scheduler.load.num_used_pages == 0
        assert replica["restarts"] == len(executor.groups) - 1
        assert replica["capacity"]["num_pages"] == executor.capacity.num_pages

    faults = [incident for incident in incidents if incident.kind != "degraded"]
    faults.sort(key=lambda incident: incident.ranks[0].pid)  # one that waits for the doctor is stored late
    assert len(faults) == len(executor.groups) - 1
    for group, incident in zip(executor.groups, faults, strict=False):
        assert group.fault is not None, f"a group that was only slow was killed: {incident.evidence}"
        assert incident.rank in (group.fault.rank, None), (group.fault, incident.evidence)
        if group.fault.kind not in ("device_hang", "collective_hang", "stuck"):
            assert incident.rank is not None, (group.fault, incident.evidence)
        if group.ready and has_stages:
            assert incident.stage == executor.placements[group.fault.rank].stage, (group.fault, incident.evidence)
            if group.fault.kind == "stuck" or stage_size == 1:
                assert incident.rank is not None, (group.fault, incident.evidence)
        if group.ready:
            assert group.unnoticed_s <= detection_bound_s(group), (machine, group.unnoticed_s, incident.evidence)
    for incident in incidents if has_stages else ():
        if incident.kind == "degraded":
            assert slowed, f"a pipeline at its usual speed was called degraded: {incident.evidence}"
            assert incident.rank is None or incident.rank in slowed, (slowed, incident.evidence)
    for prompt in given_up:  # only if four faults did strike it alone
        assert sum(group.last_prompts == [prompt] for group in executor.groups[:-1]) >= 4
    assert not any(group.holds(placement.node) for group in executor.groups for placement in executor.placements)
    return incidents, executor.groups


class Tally:
    def __init__(self):
        self.kinds, self.failures, self.hang_s = Counter(), {}, 0.0
        self.num_struck_with_drafts = self.num_struck_copying = self.num_restoring = self.num_damaged = 0


def try_seeds(seeds, has_stages=False):
    logging.getLogger("xpuray").setLevel(logging.CRITICAL)
    tally = Tally()
    for seed in seeds:
        try:
            incidents, groups = run_in_virtual_time(simulate(seed, has_stages))
        except Exception as error:
            tally.failures[seed] = traceback.format_exception(error)[-2:]
            continue
        tally.num_restoring += sum(each.scheduler.load.host.num_restored_tokens > 0 for each in groups[1:])
        tally.num_damaged += sum(each.scheduler.load.host.num_damaged_entries for each in groups)
        groups = groups[:-1]
        tally.num_struck_copying += sum(each.was_struck_copying for each in groups)
        tally.kinds.update(incident.kind for incident in incidents)
        tally.num_struck_with_drafts += sum(any(each.scheduler.load.drafts.accepted_by_position) for each in groups)
        usual = [group.unnoticed_s for group in groups if group.ready and detection_bound_s(group) == 30]
        tally.hang_s = max([tally.hang_s, *usual])
    return tally
