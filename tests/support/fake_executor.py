"""Ranks, devices and sockets in virtual time. The scheduler inside is the real one, over the hash model."""

import asyncio
import os
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from tests.support.hash_model import VOCAB_SIZE, HashModel
from xpuray.hardware.cards import Card
from xpuray.hardware.host import Host
from xpuray.supervision.observations import Diagnostics, RankPlacement, RankStatus
from xpuray_worker.engine.step_costs import measure_costs_s
from xpuray_worker.protocol.messages import (
    Canary,
    CanaryPassed,
    Capacity,
    Failed,
    Loading,
    Logprobs,
    Ready,
    Rendezvous,
    StepReport,
    Submit,
    Timing,
)
from xpuray_worker.protocol.progress import ProgressPage, decode_progress
from xpuray_worker.scheduling.scheduler import Scheduler
from xpuray_worker.scheduling.work import layer_costs, work_of

CAPACITY = Capacity(
    max_model_len=400, max_num_seqs=4, max_num_batched_tokens=32, block_size=8, num_pages=64, vocab_size=VOCAB_SIZE
)
NUM_LAYERS = 16
ITEMS_A_STEP = 12  # the most that a rank copies
FAULTS = ("kill", "stop", "stuck", "exception", "out_of_memory", "device_hang", "collective_hang", "cut")
ON_THE_DEVICE = ("device_hang", "collective_hang")


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int


def host_at(address):
    return Host(address, address, "python", ((0,),), 1)


class FakeExecutor:
    """`costs_s` are the device's true costs, unless it is a `machine`.

    A sequence whose prompt is in `deadly` raises the same error whenever it samples. No other two errors are alike.
    """

    fallbacks = stages = ()
    device = "xpu"

    def __init__(self, rng, num_ranks=2, costs_s=(0.03, 0.002, 0.004, 1e-5, 1e-6, 0.001, 0.001, 0.003), machine=None):
        self.rng = rng
        self.placements = [
            RankPlacement(host_at(f"host{rank}"), Card(rank, "xpu", f"0000:0{rank}:00.0")) for rank in range(num_ranks)
        ]
        self.costs_s = costs_s
        self.machine = machine
        self.capacity = CAPACITY
        self.num_layers = machine.num_layers if machine else NUM_LAYERS
        self.mark_shares = machine.mark_shares if machine else (1, 1, 1 / NUM_LAYERS, 1 / NUM_LAYERS, *[1] * 6)
        self.host = None  # a `FakeHost`
        self.groups = []
        self.deadly = []
        self.slowdown, self.slow_rank = 1.0, 0
        self.drift = 0.0  # added to every logprob
        self.lingers_until_s = 0.0
        self.on_launch = lambda group: None
        self.operator = {}
        self.fallback = None
        self.allows_graphs = self.allows_overlap = True
        self.has_graphs = self.has_overlap = False
        self.fallback_folder = Path(os.devnull)  # in which nothing can be kept
        self.driver = "1.0"
        self.collective = "xccl"
        self.on_phase = lambda group, phase: None
        self.findings, self.doctor_s, self.examined = [], 15.0, []
        self.cut_until_s = {}  # by host
        self.cut_s = 0.0
        self.spare_hosts = []
        self.hosts_without_the_model = set()
        self.shunned = {}
        self.closed = False

    async def open(self):
        await asyncio.sleep(0.1)

    def new_group(self, on_message, on_loss):
        assert not any(group.holds(placement.node) for group in self.groups for placement in self.placements), (
            "two groups hold a card"
        )
        self.groups.append(self._make_group(on_message, on_loss))
        return self.groups[-1]

    def _make_group(self, on_message, on_loss):
        return FakeGroup(self, on_message, on_loss)

    def time_s(self, work):
        if self.machine:
            return self.machine.time_s(work)
        return sum(cost * amount for cost, amount in zip(self.costs_s, work, strict=False))

    def is_cut(self, host):
        return asyncio.get_running_loop().time() < self.cut_until_s.get(host, 0)

    async def lost_ranks(self):
        now_s = asyncio.get_running_loop().time()
        reasons = {host: reason for host, (until_s, reason) in self.shunned.items() if until_s > now_s}
        reasons |= {host: f"The host {host} does not answer." for host in self.cut_until_s if self.is_cut(host)}
        return {
            rank: reasons[placement.node] for rank, placement in enumerate(self.placements) if placement.node in reasons
        }

    def shun(self, rank, reason):
        self.shunned[self.placements[rank].node] = asyncio.get_running_loop().time() + 60, reason

    async def move(self):
        lost = await self.lost_ranks()
        await asyncio.sleep(0.5)
        if len(lost) > len(self.spare_hosts):
            return "No card is free."
        self.placements = [
            replace(placement, host=host_at(self.spare_hosts.pop(0)), is_distant=True) if rank in lost else placement
            for rank, placement in enumerate(self.placements)
        ]
        return None

    def use_fallback(self, fallback):
        self.fallback = fallback

    def allow_graphs(self, is_allowed):
        self.allows_graphs = is_allowed

    def allow_overlap(self, is_allowed):
        self.allows_overlap = is_allowed

    def fingerprint(self):
        return [self.driver, self.operator]

    def prepare_next(self):
        pass

    def close(self):
        self.closed = True

    async def end_orphans(self):
        return not await self.groups[-1].stop(0)


class FakeGroup:
    def __init__(self, executor, on_message, on_loss):
        self.executor = executor
        self.ranks = range(len(executor.placements))
        self.capacity = structs.replace(executor.capacity, num_stages=len(executor.stages) or 1)
        self._costs_s = measure_costs_s(
            executor.capacity, lambda plan: executor.time_s(work_of(plan)) * executor.rng.uniform(1, 1.3)
        )
        self.scheduler = self._new_scheduler()
        self.unnoticed_s = None  # from the fault until the supervisor looked into it
        self.longest_decode_s = self.longest_gap_s = 0.0
        self.last_prompts = []  # of the sequences in the steps in flight, or else in the last one
        self.was_struck_copying = False
        self._struck_s = None
        self._marks, self._marking = 0, None  # those of finished steps; the start and the length of a prompt's step
        self.fallback = executor.fallback
        self.uses_graphs = executor.has_graphs and executor.allows_graphs
        self.host_cache_bytes = 2**30
        self.fault = None
        self.ready = False
        self.hosts = [placement.node for placement in executor.placements]
        self._living = set(self.ranks)
        self.launched_s = asyncio.get_running_loop().time()
        self._on_message, self._on_loss = on_message, on_loss
        self._pages = [ProgressPage() for _ in self.ranks]
        self._waited_s = [0.0 for _ in self.ranks]
        self._states = ["running" for _ in self.ranks]
        self._resting = []
        self._kernel_log = ()
        self._inbox = deque()
        self._wire = deque()
        self._mail = asyncio.Event()
        self._task = None

    @property
    def ended(self):
        return not self._living

    def holds(self, host):
        return any(self.hosts[rank] == host for rank in self._living)

    def pid(self, rank):
        return 1000 * len(self.executor.groups) + rank

    async def launch(self, *, drops_unconfirmed):
        self.drops_unconfirmed = drops_unconfirmed
        if self.executor.host:
            self.scheduler = self._new_scheduler(self.executor.host.open(drops_unconfirmed=drops_unconfirmed))
        self._task = asyncio.create_task(self._run())
        self.executor.on_launch(self)

    def send(self, *messages):
        self._inbox.extend(messages)
        self._mail.set()

    async def read(self):
        if "unreachable" in self._states:
            await asyncio.sleep(0.75)
        for rank in self._resting:
            self._pages[rank].beat()
        return [
            RankStatus(state, None if state == "unreachable" else self._progress(rank))
            for rank, state in enumerate(self._states)
        ]

    async def collect_diagnostics(self):
        if self.fault and self._struck_s is not None:
            self.unnoticed_s = asyncio.get_running_loop().time() - self._struck_s
        await asyncio.sleep(0.15)
        stacks = {self.fault.rank: "Fatal Python error"} if self.fault and self.fault.kind == "crash" else {}
        return [Diagnostics(stacks.get(rank, f"stack of {rank}"), self._kernel_log) for rank in self.ranks]

    async def ask_doctor(self, rank):
        self.executor.examined.append(rank)
        await asyncio.sleep(self.executor.doctor_s)
        return self.executor.findings

    async def stop(self, gentle_s):
        if self._task.done() and not self._task.cancelled():
            self._task.result()
        self._task.cancel()
        self._on_loss = lambda *_: None  # step reports that are still on the wire do arrive, as late output
        await asyncio.sleep(self.executor.rng.uniform(0, gentle_s))
        lingers = asyncio.get_running_loop().time() < self.executor.lingers_until_s
        self._living = {
            rank for rank in self._living if self.executor.is_cut(self.hosts[rank]) or (lingers and rank == 0)
        }
        return sorted(self._living)

    def inject(self, fault, error=None):
        """The first fault wins. The other ranks do what they would: wait, complain, or notice nothing."""
        if self.fault or self._task.done():
            return
        self.fault, rng = fault, self.executor.rng
        self._struck_s = asyncio.get_running_loop().time()
        self.was_struck_copying = self.scheduler.host.is_copying
        error = error or f"error {'I' * len(self.executor.groups)}"
        if fault.kind == "cut":
            self.executor.cut_until_s[self.hosts[fault.rank]] = asyncio.get_running_loop().time() + self.executor.cut_s
        if fault.kind == "crash":
            fault = Fault("kill", fault.rank)
        self._halt(fault)
        if fault.kind in ON_THE_DEVICE:
            if rng.random() < 0.5:
                self._kernel_log = (f"xe {self.executor.placements[fault.rank].pci_address}: Engine reset",)
            return
        self._states[fault.rank] = {"kill": "gone", "stop": "stopped", "cut": "unreachable"}.get(fault.kind, "running")
        if fault.kind in ("kill", "exception", "out_of_memory"):
            for rank in rng.sample(self.ranks, len(self.ranks)):  # a victim may well be heard first
                if rank == fault.rank or rng.random() < 0.5:
                    if rank != fault.rank or fault.kind != "kill":
                        self._say(rank, Failed(fault.kind if rank == fault.rank else "peer", error))
                    self._put_on_wire(lambda rank=rank: self._on_loss(rank, "its connection closed"))

    def _halt(self, fault):
        self._task.cancel()
        if self._resting and fault.kind not in ON_THE_DEVICE:
            self._resting = [rank for rank in self.ranks if rank != fault.rank]
        else:
            self._resting = []
            self._block(fault, self.ranks)

    def _block(self, fault, ranks):
        """Those that share collectives wait in the next one."""
        for rank in ranks:
            if fault.kind == "collective_hang" or (rank != fault.rank and fault.kind != "device_hang"):
                self._pages[rank].enter_collective()

    def _new_scheduler(self, memory=None):
        costs = layer_costs(self._costs_s, self.executor.mark_shares)
        return Scheduler(self.capacity, prefix_caching=True, lookahead_tokens=4, layer_costs=costs, host_memory=memory)

    def _progress(self, rank):
        marks = self._marks
        if self._marking:
            now_s = asyncio.get_running_loop().time() if self._struck_s is None else self._struck_s
            marks += int((now_s - self._marking[0]) / self._marking[1] * self.executor.num_layers)
        progress = decode_progress(bytes(self._pages[rank].memory))
        return progress._replace(waited_ns=int(self._waited_s[rank] * 1e9), marks=marks)

    def _say(self, rank, message):
        self._put_on_wire(lambda: self._on_message(rank, message))

    def _put_on_wire(self, delivery):
        self._wire.append(delivery)
        asyncio.get_running_loop().call_later(self.executor.rng.uniform(0, 0.02), lambda: self._wire.popleft()())

    async def _run(self):
        for phase in ("device", "rendezvous", "collectives", "recording", "weights", "graphs", "overlap", "warm-up"):
            if phase == "overlap" and not (self.executor.has_overlap and self.executor.allows_overlap):
                continue
            if phase in ("recording", "graphs") and not self.uses_graphs:
                continue
            for rank in self.ranks:
                self._say(rank, Loading(phase))
            if phase == "rendezvous":
                self._say(
                    0,
                    Rendezvous(
                        "", "", "gloo" if self.fallback and self.fallback.uses_gloo else self.executor.collective
                    ),
                )
            for rank in self.ranks:
                if phase == "weights" and self.hosts[rank] in self.executor.hosts_without_the_model:
                    self.fault = Fault("config", rank)
                    self._say(rank, Failed("config", "There is no folder /models/fake."))
                    return
            self.executor.on_phase(self, phase)
            await asyncio.sleep(self.executor.rng.uniform(0.1, 2))
        about = {"device": "fake", "dtype": "float32", "kernels": {}, "collective": "fake", "fallbacks": []}
        about["stages"] = self.executor.stages
        for rank in self.ranks:
            self._say(
                rank,
                Ready(capacity=self.capacity, costs_s=self._costs_s, mark_shares=self.executor.mark_shares, **about),
            )
        self.ready = True
        await self._lead()

    async def _lead(self):
        model, in_flight = HashModel(self.capacity), deque()
        host, tier = self.executor.host, self.scheduler.host
        while True:
            if not (self.scheduler.busy or tier.is_copying or self._inbox):
                self._resting = list(self.ranks)
                self._mail.clear()
                await self._mail.wait()
                self._resting = []
            self._read_mail()
            if host:
                self.scheduler.note_copies(host.work(model.memory, ITEMS_A_STEP), 0.0)
            if (plan := self.scheduler.plan()) is not None:
                for page in self._pages:
                    page.planned(plan.step)
                in_flight.append((plan, model.run(plan), *self._announce(plan, model)))
            if host:
                host.submit(self.scheduler.take_orders(), model.memory)
            if in_flight and (plan is None or len(in_flight) == 2):
                self.last_prompts = list({row: each for *_, rows in in_flight for row, each in rows.items()}.values())
                await self._finish(*in_flight.popleft()[:3])
                if host:
                    host.submit(self.scheduler.take_orders(), model.memory)
            elif not in_flight and tier.is_copying:
                self._pages[0].waited_for_masks()
                self._resting = [] if self.scheduler.busy else list(self.ranks)
                await asyncio.sleep(0.2)
                self._resting = []

    def _read_mail(self):
        while self._inbox:
            message = self._inbox.popleft()
            if isinstance(message, Submit):
                self.scheduler.submit(message)
            elif isinstance(message, Canary):
                self.scheduler.ask_canary(message)
            elif isinstance(message, CanaryPassed):
                self.scheduler.host.canary_passed()
            else:
                self.scheduler.abort(message.id)

    def _announce(self, plan, model):
        """Gives whether the step is deadly, and the prompt of each of its rows."""
        if planned := self.scheduler.announcement():
            self._say(0, planned)
        self._pages[0].add_work(work := work_of(plan))
        if not work.prefill_tokens:
            self.longest_decode_s = max(self.longest_decode_s, self.executor.time_s(work))
        prompts = {row: model.rows[row][0].prompt for row in plan.rows if row in model.rows}
        return any(prompts.get(plan.rows[index]) in self.executor.deadly for index in plan.all_sampled), prompts

    async def _finish(self, plan, result, is_deadly):
        executor, work = self.executor, work_of(plan)
        usual_s = executor.time_s(work)
        took_s = usual_s * executor.slowdown * executor.rng.uniform(0.8, 1.5)
        num_marks = executor.num_layers if work.prefill_tokens else 0
        self._marking = (asyncio.get_running_loop().time(), took_s) if num_marks else None
        self.longest_gap_s = max(self.longest_gap_s, took_s / max(1, num_marks))
        if is_deadly:
            self.inject(Fault("exception", executor.rng.choice(self.ranks)), "a deadly error")
        await asyncio.sleep(took_s)
        self._marks, self._marking = self._marks + num_marks, None
        for rank, page in enumerate(self._pages):
            page.enter_collective()
            page.leave_collective()
            page.completed(plan.step)
            self._waited_s[rank] += 0 if rank == executor.slow_rank else max(0, took_s - usual_s)
        self._retire(result, Timing(plan.step, work, took_s))

    def _retire(self, result, timing):
        self._pages[0].add_work(timing.work, -1)
        started = self.scheduler.starting()
        outputs = self.scheduler.retire(result, timing.took_s)
        for output in outputs:
            output.logprobs = [Logprobs(self.executor.drift - 1, [], []) for _ in output.token_ids]
        self._say(0, StepReport(outputs, self.scheduler.load, timing, started))
