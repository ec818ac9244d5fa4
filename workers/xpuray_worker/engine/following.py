"""The loop of every rank but rank 0: carry out what the leader sends."""

from collections import deque
from contextlib import suppress
from typing import Any

from xpuray_worker.engine.copying import Copier
from xpuray_worker.engine.loop import POLL_S, Shared
from xpuray_worker.protocol.channel import Channel, ChannelClosedError
from xpuray_worker.protocol.messages import Shutdown
from xpuray_worker.protocol.progress import BEAT_S
from xpuray_worker.running.launched import Launched
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.stages import EarlierStage, LastStage
from xpuray_worker.scheduling.host.tier import Order
from xpuray_worker.scheduling.plan import Resume, Staging, StepMasks, StepPlan, Verified

_HANDOFF_WAIT_S = 0.01  # the leader's messages are read this often while a step is in the stages before


class Follower:
    """In the stage of rank 0, with which it makes every call in the same order."""

    def __init__(self, runner: Runner, copier: Copier | None) -> None:
        self._runner = runner
        self._copier = copier
        self._in_flight: deque[Launched] = deque()
        self._queued: deque[StepPlan | Staging] = deque()

    def follow(self, leader: Channel[Any], supervisor: Channel[Any]) -> None:
        """Returns when the leader says so."""
        in_flight, copier = self._in_flight, self._copier
        while True:
            is_polling = bool(in_flight or (copier and copier.is_busy))
            messages = leader.receive(0 if self._queued else POLL_S if is_polling else BEAT_S)
            for message in messages:
                if isinstance(message, Shutdown):
                    return
                if copier and isinstance(message, Order):
                    copier.submit(message)
                else:
                    self._take(message)
            if self._queued:
                self._work_off_queue(POLL_S if is_polling else _HANDOFF_WAIT_S)
            with suppress(ChannelClosedError):  # its word to shut down may be unread yet
                for report in copier.poll() if copier else ():
                    leader.send(report)
            # Waiting on the only step in flight would hold up the launch of the next, so that one is polled.
            while len(in_flight) > 1 or (in_flight and in_flight[0].done.query()):
                in_flight.popleft().wait()
            if not messages and not in_flight and not self._queued:
                self._runner.progress.beat()
                supervisor.receive(0)  # raises once the supervisor is gone

    def _take(self, message: Shared) -> None:
        runner = self._runner
        if isinstance(message, Staging):
            runner.stage(message)
        elif isinstance(message, StepMasks):
            self._in_flight.append(runner.sample(message))
        elif not isinstance(runner, LastStage):
            assert isinstance(message, StepPlan)
            self._note(runner.launch(message))
        elif isinstance(message, StepPlan):
            runner.open(message)
        elif isinstance(message, Resume):
            self._note(runner.resume())

    def _note(self, launched: Launched) -> None:
        if not launched.plan.masked:
            self._in_flight.append(launched)

    def _work_off_queue(self, wait_s: float) -> None:
        """It queues nothing."""


class EarlierFollower(Follower):
    """A plan comes before its hidden states. Copies and counts need not queue, as they follow steps that are over."""

    _runner: EarlierStage

    def _take(self, message: Shared) -> None:
        if isinstance(message, StepPlan | Staging):
            self._queued.append(message)
        elif isinstance(message, Verified):
            self._runner.settle(message.counts)

    def _work_off_queue(self, wait_s: float) -> None:
        runner, oldest = self._runner, self._queued[0]
        if isinstance(oldest, Staging):
            runner.stage(oldest)
        elif runner.ring.has_arrived(wait_s):
            self._in_flight.append(runner.launch(oldest))
        else:
            if not self._in_flight:
                runner.progress.awaits(oldest.step)
                runner.progress.beat()
            return
        self._queued.popleft()
