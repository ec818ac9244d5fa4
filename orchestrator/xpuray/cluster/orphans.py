"""Ranks that were left behind on a lost host. They are ended when it is back, under whichever Ray node id."""

import asyncio
import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import ray

from xpuray.cluster.hosts import living_nodes, run_on
from xpuray.cluster.node_monitor import Processes, end_ranks

EXIT_DEADLINE_S = 10.0
ANSWER_DEADLINE_S = 30.0
ROUND_S = 5.0

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Orphans:
    """What a group had on one host, and did not see end."""

    address: str
    folder: str
    processes: Processes
    are_gone: bool = False

    async def clear(self, node_id: str) -> bool:
        """Through that node, which has their address. True if they are gone."""
        folder, processes = self.folder, self.processes
        if not self.are_gone:
            try:
                if not await run_on(node_id, lambda: end_ranks(folder, processes, EXIT_DEADLINE_S), ANSWER_DEADLINE_S):
                    self.are_gone = True
                    logger.info("The ranks that were left on %s are gone.", self.address)
            except (TimeoutError, ray.exceptions.RayError):
                return False
        return self.are_gone


async def clear_all(orphans: Collection[Orphans]) -> bool:
    """On the hosts that are in the cluster now. True if all are gone."""
    nodes = {node["NodeManagerAddress"]: node["NodeID"] for node in living_nodes()}
    await asyncio.gather(*(each.clear(nodes[each.address]) for each in orphans if each.address in nodes))
    return all(each.are_gone for each in orphans)


class OrphanCollector:
    """No group goes to a host that has some, so there is one entry for each host at most."""

    def __init__(self) -> None:
        self.orphans: list[Orphans] = []
        self._rounds: asyncio.Task[None] | None = None

    def adopt(self, orphans: Iterable[Orphans]) -> None:
        self.orphans = [each for each in (*self.orphans, *orphans) if not each.are_gone]
        if self._rounds is None or self._rounds.done():
            self._rounds = asyncio.create_task(self._make_rounds())

    def close(self) -> None:
        if self._rounds:
            self._rounds.cancel()

    async def _make_rounds(self) -> None:
        while waiting := [each for each in self.orphans if not each.are_gone]:
            await asyncio.sleep(ROUND_S)
            await clear_all(waiting)
