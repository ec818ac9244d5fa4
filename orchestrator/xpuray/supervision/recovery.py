"""What happens between a fault and the next group: the verdict, the incident, the old ranks' end and the wait.

An outage lasts from the loss of a host until a group serves again, on that host or on others. Its deadline runs on
through groups that never get to serve, so a link that comes and goes cannot renew it.
"""

import asyncio
import dataclasses
import logging
from collections.abc import Callable

from xpuray.config.settings import Settings
from xpuray.errors import StartError
from xpuray.supervision.blame import Verdict, blame, crashed_rank, raised_error
from xpuray.supervision.executor import Executor, Group
from xpuray.supervision.fallbacks import Fallbacks, failed_in_collectives
from xpuray.supervision.group_monitor import FaultError, GroupMonitor
from xpuray.supervision.incident import IncidentBook, make_incident, with_findings
from xpuray.supervision.restarts import RestartPolicy
from xpuray.supervision.streams import Streams
from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.protocol.progress import TIME_SCALE

GENTLE_AFTER_FAULT_S = 1.0 * TIME_SCALE  # a rank that is not stuck leaves well within it, and a stuck one never will
LONGEST_DELAY_ON_THE_CPU_S = 1.0  # the back-off is there to protect cards, and open streams wait through it
HOST_WAIT_S = 900.0  # enough for a workstation to reboot and join again
POLL_S = 2.0
_HOST_WAIT = f"{HOST_WAIT_S / 60:.0f} minutes"

logger = logging.getLogger(__name__)


class Recovery:
    def __init__(
        self,
        executor: Executor,
        streams: Streams,
        book: IncidentBook,
        settings: Settings,
        on_wait: Callable[[str], None],
    ) -> None:
        """`on_wait` is told why a group cannot start yet, whenever that changes."""
        self._executor = executor
        self._streams = streams
        self._book = book
        self.policy = RestartPolicy(settings.max_restarts)
        self.fallbacks = Fallbacks(executor, settings)
        self.acted_s = 0.0  # when it last showed that it has not stalled, or the deadline of its wait for a host
        self._on_wait = on_wait
        self._outage_cause: str | None = None  # until the next group has a place
        self._outage_deadline_s: float | None = None
        self._has_moved = False

    def end_outage(self) -> None:
        self._outage_deadline_s, self._has_moved = None, False

    async def run(
        self, monitor: GroupMonitor, fault: FaultError, capacity: Capacity | None, served_s: float | None
    ) -> None:
        """`capacity` is None if no group has been ready yet, and `served_s` if this one has not."""
        in_flight = self._streams.detach()
        witnesses = await monitor.question_witnesses()
        if capacity is None and monitor.refusals:
            raise ConfigError(next(iter(monitor.refusals.values())))

        verdict = blame(witnesses, fault.kind, fault.symptom, fault.hold)
        ruling = self._streams.judge(
            monitor.involved(in_flight), raised_error(witnesses), had_company=monitor.had_company
        )
        phases = [each.phase for each in witnesses]
        could_not_meet = capacity is None and failed_in_collectives(verdict, phases)
        delay_s, action = await self._choose_step(monitor, verdict, phases, served_s, could_not_meet=could_not_meet)
        if ruling:
            action = f"The request that ran alone is {'refused' if ruling.kind == 'convicted' else 'ended'}. {action}"
        findings = None
        if (crashed := crashed_rank(witnesses)) is not None:
            findings = monitor.group.ask_doctor(crashed)
            if capacity is None or delay_s is None:  # no stream is waiting to go on
                verdict = dataclasses.replace(verdict, evidence=with_findings(verdict.evidence, await findings))
                findings = None
        self._book.add(make_incident(verdict, action, witnesses, list(in_flight.values())), findings)

        cause = f"{verdict.evidence} {self.fallbacks.way_out}" if could_not_meet else verdict.evidence
        clock = asyncio.get_running_loop().time
        while delay_s is not None:
            self.acted_s = clock()
            lingering = await self._clear_the_way(monitor.group)
            self.acted_s = clock()
            await asyncio.sleep(delay_s * TIME_SCALE)
            if not lingering:
                return
            cause = f"Rank {lingering[0]} could not be seen to end, and may hold its device until the host reboots."
            delay_s = self.policy.delay_s(None)
        attempts = "keep failing, and the restart budget is spent" if capacity else "could not start"
        raise StartError(f"The workers {attempts}. {cause}")

    async def _choose_step(
        self,
        monitor: GroupMonitor,
        verdict: Verdict,
        phases: list[str],
        served_s: float | None,
        *,
        could_not_meet: bool,
    ) -> tuple[float | None, str]:
        """The wait before the next group, or None to give up, and the same in words."""
        # These settings have served elsewhere, so it is the new host that lacks something, such as the model.
        refusals = monitor.refusals if self._has_moved else {}
        # A host that only missed one reading is no excuse, or such restarts would have no limit.
        if refusals or (verdict.kind == "unreachable" and await self._executor.lost_ranks()):
            for rank, refusal in refusals.items():
                self._executor.shun(rank, refusal)
            self._begin_outage(verdict.evidence)
            self.policy.excuse(served_s)
            action = f"Moving to spare devices, or waiting up to {_HOST_WAIT} for the host."
            return (POLL_S if served_s is None else 0.0), action
        if could_not_meet:
            step = self.fallbacks.after_collectives_failed(monitor.collective)
        else:
            pairs = zip(phases, self._executor.placements, strict=True)
            own = [phase for phase, placement in pairs if verdict.stage in (None, placement.stage)]
            step = self.fallbacks.after_start_failed(verdict, own, has_recorded=monitor.has_recorded)
        if step:
            wait_s = max(step[0], self._for_the_device(self.policy.fallback_delay_s()))
            return wait_s, f"Trying again in {wait_s:.0f} s, {step[1]}."
        if (delay_s := self.policy.delay_s(served_s)) is None:
            return None, "Giving up."
        delay_s = self._for_the_device(delay_s)
        return delay_s, f"Restarting in {delay_s:.0f} s." if delay_s else "Restarting."

    def _for_the_device(self, delay_s: float) -> float:
        return min(delay_s, LONGEST_DELAY_ON_THE_CPU_S) if self._executor.device == "cpu" else delay_s

    def _begin_outage(self, cause: str) -> None:
        self._outage_cause = cause
        if self._outage_deadline_s is None:
            self._outage_deadline_s = asyncio.get_running_loop().time() + HOST_WAIT_S

    async def _clear_the_way(self, group: Group) -> list[int]:
        """Stops the group, and returns the ranks that linger on hosts that answer.

        If there are none, the executor is ready for the next group. Raises a `StartError` if that takes too long.
        """
        lingering = await group.stop(GENTLE_AFTER_FAULT_S)
        if lost := await self._executor.lost_ranks():
            self._begin_outage(" ".join(dict.fromkeys(lost.values())))
        if self._outage_cause is None:
            return lingering
        assert self._outage_deadline_s is not None
        self.acted_s = max(self.acted_s, self._outage_deadline_s)
        try:
            async with asyncio.timeout_at(self._outage_deadline_s):
                return await self._wait_for_hosts(group)
        except TimeoutError:
            raise StartError(
                f"The workers have had no place to run for {_HOST_WAIT}. {self._outage_cause} "
                "Bring the host back or add another, and start the server again."
            ) from None
        finally:
            self._outage_cause = None

    async def _wait_for_hosts(self, group: Group) -> list[int]:
        announced = None
        await asyncio.sleep(0)  # a deadline that has passed strikes only at a wait
        while True:
            lost = await self._executor.lost_ranks()
            stuck = [rank for rank in await group.stop(GENTLE_AFTER_FAULT_S) if rank not in lost]
            if stuck:
                if set(stuck) - (await self._executor.lost_ranks()).keys():  # or their host was lost only just now
                    return stuck
            elif not lost:
                return []
            elif (obstacle := await self._executor.move()) is None:
                self._has_moved = True
                return []
            else:
                self._outage_cause = " ".join([*dict.fromkeys(lost.values()), obstacle])
                if self._outage_cause != announced:
                    announced = self._outage_cause
                    message = f"{announced} Waiting up to {_HOST_WAIT} in all for that to change."
                    logger.warning("%s", message)
                    self._on_wait(message)
            await asyncio.sleep(POLL_S)
