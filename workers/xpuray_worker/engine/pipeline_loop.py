"""The loop of rank 0 in a pipeline: open every step that can be planned, and finish the oldest when it comes back.

A step is retired before the next is resumed. So its sequences are on their way again before this stage is busy.
"""

from collections import deque
from functools import cached_property

from xpuray_worker.engine.loop import Engine
from xpuray_worker.protocol.messages import StepReport
from xpuray_worker.running.launched import Launched
from xpuray_worker.running.stages import LastStage
from xpuray_worker.scheduling.host.tier import Order
from xpuray_worker.scheduling.plan import Resume, StepResult, Verified

_WAIT_S = 0.005  # new requests are read this often while a step is in the earlier stages


class PipelineEngine(Engine):
    _runner: LastStage
    _is_waiting = False  # nothing has been retired since it last looked at the copies

    @cached_property
    def _orders(self) -> deque[tuple[int, Order]]:
        """Each with the last step that was planned before it."""
        return deque()

    def step(self) -> StepReport | None:
        has_copied = not self._is_waiting and self._collect_copies()
        self._update_masks()
        refusals = self._scheduler.take_refusals()
        while len(self._in_flight) < self._depth and (plan := self._scheduler.plan()) is not None:
            self._begin(plan, self._runner.open)
        self._order_copies()
        if not self._in_flight:
            return self._rest(refusals, has_copied=has_copied)
        oldest = self._in_flight[0][0]
        self._runner.progress.awaits(oldest.plan.step)
        self._is_waiting = not self._runner.ring.has_arrived(_WAIT_S)
        if self._is_waiting:
            self._runner.progress.beat()
            return StepReport(refusals, self.load) if refusals else None
        self._share(Resume())
        self._runner.resume()
        if oldest.plan.masked:
            self._sample_under_masks(oldest)
        return self._retire(refusals)

    def _result_of(self, launched: Launched) -> StepResult:
        result = launched.wait()
        if launched.plan.width > 1:
            self._share(Verified(result.counts))
        return result

    def _order_copies(self) -> None:
        """A copy follows the steps that were planned before it, which have then passed every stage."""
        if not self._copier:
            return
        oldest, newest = (self._in_flight[at][0].plan.step for at in (0, -1)) if self._in_flight else (1, 0)
        self._orders.extend((newest, order) for order in self._scheduler.take_orders())
        while self._orders and (not self._in_flight or self._orders[0][0] < oldest):
            _, order = self._orders.popleft()
            self._share(order)
            self._copier.submit(order)
