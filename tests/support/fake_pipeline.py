"""The fake executor with stages. A fault halts its own stage, and the others go on for as long as they have input."""

import asyncio
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tests.support.fake_executor import ITEMS_A_STEP, ON_THE_DEVICE, FakeExecutor, FakeGroup, Fault
from tests.support.hash_model import HashModel
from xpuray_worker.models.split import stage_of
from xpuray_worker.protocol.messages import Stage, Timing, Work
from xpuray_worker.scheduling.work import work_of

OPENING_SHARE = 0.01  # of a step


def now_s():
    return asyncio.get_running_loop().time()


class PipelineExecutor(FakeExecutor):
    """Layers are split evenly over cards of these `speeds`. The costs are those of a step alone through all of them."""

    def __init__(self, rng, speeds, stage_size=1, **options):
        num_ranks = len(speeds) * stage_size
        super().__init__(rng, num_ranks, **options)
        self.placements = [
            replace(placement, stage=stage_of(rank, num_ranks, len(speeds)))
            for rank, placement in enumerate(self.placements)
        ]
        bounds = list(pairwise(self.num_layers * index // len(speeds) for index in range(len(speeds) + 1)))
        times = [(end - first) / speed for (first, end), speed in zip(bounds, speeds, strict=True)]
        self.shares = [each / sum(times) for each in times]
        self.stages = tuple(
            Stage(first, end - first, share * self.time_s(Work(1, 1)))
            for (first, end), share in zip(bounds, self.shares, strict=True)
        )

    def _make_group(self, on_message, on_loss):
        return FakePipeline(self, on_message, on_loss)


@dataclass
class Step:
    number: int
    work: Work
    compute: object
    deadly_rank: int | None
    prompts: dict
    opened_s: float
    orders: list = field(default_factory=list)  # of copies, which wait behind it


class FakePipeline(FakeGroup):
    def __init__(self, executor, on_message, on_loss):
        super().__init__(executor, on_message, on_loss)
        stages = range(len(executor.stages))
        self.most_in_flight = 0
        self._last = stages[-1]
        self._stage_of = [placement.stage for placement in executor.placements]
        self._ranks_of = [[rank for rank in self.ranks if self._stage_of[rank] == stage] for stage in stages]
        self._inputs = [asyncio.Queue() for _ in stages]
        self._workers = []
        self._stage_marks = [0 for _ in stages]
        self._computing = {}  # by stage: the start, the length and the marks of what it works on
        self._in_flight = deque()
        self._halted_at_s = None

    def _halt(self, fault):
        """A stage that is idle holds nothing up until its turn comes."""
        if not self.ready:
            super()._halt(fault)
            return
        stage = self._stage_of[fault.rank]
        if fault.kind not in ON_THE_DEVICE:
            self._resting = [rank for rank in self._resting if rank != fault.rank]
        if stage in self._computing:
            self._hold_up(stage)
        if stage in self._computing or (fault.rank == 0 and fault.kind not in ON_THE_DEVICE):
            self._workers[stage].cancel()

    def _hold_up(self, stage):
        self._halted_at_s = now_s()
        if self.fault.kind != "stop":
            self._struck_s = now_s()
        self._block(self.fault, self._ranks_of[stage])

    def _able(self, stage):
        """Its ranks whose hosts go on."""
        struck = self.fault.rank if self.fault and self.fault.kind not in ON_THE_DEVICE else None
        return [rank for rank in self._ranks_of[stage] if rank != struck]

    def _progress(self, rank):
        stage = self._stage_of[rank]
        marks = self._stage_marks[stage]
        if stage in self._computing:
            began_s, took_s, num_marks = self._computing[stage]
            is_halted = self._halted_at_s is not None and self._stage_of[self.fault.rank] == stage
            marks += int(((self._halted_at_s if is_halted else now_s()) - began_s) / took_s * num_marks)
        return super()._progress(rank)._replace(marks=marks)

    async def _lead(self):
        async with asyncio.TaskGroup() as tasks:
            self._workers = [tasks.create_task(self._follow(stage)) for stage in range(self._last)]
            self._workers.append(tasks.create_task(self._plan_and_retire()))

    async def _wait(self, stage, awaited, event):
        for rank in self._able(stage):
            self._pages[rank].awaits(awaited)
        self._resting += self._able(stage)
        result = await event
        self._resting = [rank for rank in self._resting if self._stage_of[rank] != stage]
        for rank in self._able(stage):
            self._pages[rank].awaits(0)
        return result

    async def _follow(self, stage):
        number = 0
        while True:
            step = await self._wait(stage, number + 1, self._inputs[stage].get())
            number = step.number
            for rank in self._able(stage):
                self._pages[rank].planned(number)
            await self._compute_layers(stage, step)
            for rank in self._ranks_of[stage]:
                self._pages[rank].completed(number)
                self._pages[rank].handed_on(number)
            self._inputs[stage + 1].put_nowait(step)
            if stage + 1 == self._last:
                self._mail.set()
                if self._workers[self._last].cancelled() and self._halted_at_s is None and self.fault.kind != "stop":
                    self._halted_at_s = self._struck_s = now_s()  # rank 0 was struck as it waited for this step

    async def _compute_layers(self, stage, step):
        if step.deadly_rank in self._ranks_of[stage]:
            self.inject(Fault("exception", step.deadly_rank), "a deadly error")
        num_marks = self.executor.stages[stage].num_layers if step.work.prefill_tokens else 0
        await self._compute(stage, self.executor.shares[stage] * self.executor.time_s(step.work), num_marks)

    async def _compute(self, stage, usual_s, num_marks):
        executor, ranks = self.executor, self._ranks_of[stage]
        if self.fault and self.fault.rank in ranks:
            self._hold_up(stage)
            await asyncio.Event().wait()
        took_s = usual_s * (executor.slowdown if executor.slow_rank in ranks else 1) * executor.rng.uniform(0.8, 1.5)
        self.longest_gap_s = max(self.longest_gap_s, took_s / max(1, num_marks))
        self._computing[stage] = now_s(), took_s, num_marks
        await asyncio.sleep(took_s)
        del self._computing[stage]
        if self.fault and self.fault.kind == "cut" and self._stage_of[self.fault.rank] == stage - 1:
            self._struck_s = now_s()  # what it had handed on is all that can be seen of a stage behind a cut link
        self._stage_marks[stage] += num_marks
        for rank in ranks if len(ranks) > 1 else ():
            self._pages[rank].enter_collective()
            self._pages[rank].leave_collective()
            self._waited_s[rank] += 0 if rank == executor.slow_rank else max(0, took_s - usual_s)

    def _block(self, fault, ranks):
        super()._block(fault, ranks if len(ranks) > 1 else ())

    async def _plan_and_retire(self):
        model, in_flight, returned = HashModel(self.capacity), self._in_flight, self._inputs[self._last]
        host, finished_s = self.executor.host, 0.0
        while True:
            self._mail.clear()
            self._read_mail()
            if host:
                self.scheduler.note_copies(host.work(model.memory, ITEMS_A_STEP), 0.0)
            plan = self.scheduler.plan() if len(in_flight) <= self._last + 1 else None
            if plan is not None:
                await self._open(plan, model)
            self._order_copies(model)
            if plan is not None:
                continue
            if not returned.empty():
                await self._compute_layers(self._last, step := returned.get_nowait())
                result = in_flight.popleft().compute(None)
                if host:
                    host.submit(step.orders, model.memory)
                for rank in self._ranks_of[self._last]:
                    self._pages[rank].completed(step.number)
                began_s, finished_s = max(step.opened_s, finished_s), now_s()
                self._retire(
                    result,
                    Timing(step.number, step.work, finished_s - began_s, len(in_flight) + 1, began_s - step.opened_s),
                )
                self._order_copies(model)
            elif not in_flight and self.scheduler.host.is_copying:
                self._pages[0].waited_for_masks()
                await self._wait(self._last, 0, asyncio.sleep(0.2))
            else:
                await self._wait(self._last, in_flight[0].number if in_flight else 0, self._mail.wait())

    async def _open(self, plan, model):
        compute = model.open(plan)
        is_deadly, prompts = self._announce(plan, model)
        deadly_rank = self.executor.rng.choice(self.ranks) if is_deadly else None
        self._in_flight.append(step := Step(plan.step, work_of(plan), compute, deadly_rank, prompts, now_s()))
        self.most_in_flight = max(self.most_in_flight, len(self._in_flight))
        self.last_prompts = list({row: each for own in self._in_flight for row, each in own.prompts.items()}.values())
        for rank in self._able(self._last):
            self._pages[rank].planned(plan.step)
        await self._compute(self._last, OPENING_SHARE * self.executor.time_s(step.work), 0)
        for rank in self._ranks_of[self._last]:
            self._pages[rank].handed_on(plan.step)
        self._inputs[0].put_nowait(step)

    def _order_copies(self, model):
        if self.executor.host and self._in_flight:
            self._in_flight[-1].orders += self.scheduler.take_orders()
        elif self.executor.host:
            self.executor.host.submit(self.scheduler.take_orders(), model.memory)
