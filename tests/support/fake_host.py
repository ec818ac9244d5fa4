"""Host memory for the hash model. It outlives groups, and each rank's copies take their own time."""

from dataclasses import dataclass
from typing import NamedTuple

from tests.support.hash_model import Memory
from xpuray_worker.scheduling.copies import Confirm, Copied, Copy, Drop, Entry
from xpuray_worker.scheduling.host.prefixes import Speeds
from xpuray_worker.scheduling.host.saving import Intervals
from xpuray_worker.scheduling.host.tier import HostMemory

FREE = Speeds(latency_s=0.0)


def random_intervals(rng, block_size):
    return Intervals(*(block_size * rng.choice([1, 2, 3, 8]) for _ in range(3)))


class Record(NamedTuple):
    key: bytes
    content: object  # in place of a checksum
    serial: int


@dataclass
class Job:
    order: Copy | Drop
    serial: int
    contents: list  # of a save's items on the device, when it was ordered
    failed: list
    num_done: int = 0


class Segment:
    def __init__(self, capacity):
        self.memory = Memory(capacity.groups, capacity.num_host_slabs)
        self.records = {}  # by group and page
        self.confirmed = 0
        self.jobs = []


class FakeHost:
    """A restore ruins its target at once and fills it late. A save fails the test if its source changes meanwhile."""

    def __init__(self, capacity, rng, world_size=1, speeds=FREE, intervals=None):
        self.capacity, self.rng, self.speeds = capacity, rng, speeds
        self.intervals = intervals or Intervals()
        self.segments = [Segment(capacity) for _ in range(world_size)]
        self.orders = []
        self._serial = self._base = 0
        self._filled = {}  # by copy and item: how many ranks have restored it

    @property
    def is_busy(self):
        return any(segment.jobs for segment in self.segments)

    def entries(self):
        """Those that are whole on every rank, oldest first."""
        first, *others = (segment.records for segment in self.segments)
        return [
            Entry(*place, record.key)
            for place, record in sorted(first.items(), key=lambda each: each[1].serial)
            if all(place in other and other[place].key == record.key for other in others)
        ]

    def open(self, *, drops_unconfirmed=False):
        """For a new group. What the last one had not copied is lost."""
        self._base = self._serial
        self._filled.clear()
        for segment in self.segments:
            segment.jobs.clear()
            if drops_unconfirmed:
                segment.records = {at: each for at, each in segment.records.items() if each.serial <= segment.confirmed}
        return HostMemory(self.entries(), self.speeds, len(self.segments), self.intervals)

    def submit(self, orders, device):
        self.orders += orders
        for order in orders:
            if isinstance(order, Confirm):
                for segment in self.segments:
                    assert all(job.serial > self._base + order.copy_id for job in segment.jobs if job.contents)
                    segment.confirmed = self._base + order.copy_id
                continue
            contents = []
            if isinstance(order, Copy):
                assert order.items and self._base + order.id == self._serial + 1
                self._serial += 1
                for group, page, *_ in order.items:
                    if order.is_save:
                        contents.append(device.read(group, page))
                    else:
                        device.write(group, page, None)
                assert None not in contents
            for segment in self.segments:
                segment.jobs.append(Job(order, self._serial, contents, []))

    def work(self, device, most=None):
        """Each rank copies all that it has, or a random number of items up to `most`. Gives their reports."""
        reports = []
        for segment in self.segments:
            left = -1 if most is None else self.rng.randint(0, most)
            while segment.jobs and left:
                job, left = self._next_job(segment), left - 1
                self._copy_one(segment, job, device)
                if job.num_done == len(job.order.items):
                    segment.jobs.remove(job)
                    reports += [Copied(job.order.id, job.failed)] if isinstance(job.order, Copy) else []
        return reports

    def damage(self, entry=None):
        """On one rank."""
        segment = self.rng.choice(self.segments)
        if entry or segment.records:
            segment.memory.write(*(entry[:2] if entry else self.rng.choice(list(segment.records))), "damaged")

    def _next_job(self, segment):
        """A restore may pass saves, whose memory the scheduler holds."""
        for job in segment.jobs:
            if isinstance(job.order, Drop):
                break
            if not job.order.is_save:
                return job
        return segment.jobs[0]

    def _copy_one(self, segment, job, device):
        index, item = job.num_done, job.order.items[job.num_done]
        job.num_done += 1
        place = item.group, item.host
        if isinstance(job.order, Drop):
            segment.records.pop(place, None)
        elif job.order.is_save:
            assert device.read(item.group, item.device) == job.contents[index]
            segment.memory.write(*place, job.contents[index])
            segment.records[place] = Record(item.key, job.contents[index], job.serial)
        elif segment.records.get(place, ())[:2] != (item.key, segment.memory.read(*place)):
            segment.records.pop(place, None)
            job.failed.append(index)
        else:
            assert device.read(item.group, item.device) is None
            self._filled[job.serial, index] = count = self._filled.get((job.serial, index), 0) + 1
            if count == len(self.segments):
                device.write(item.group, item.device, segment.memory.read(*place))
