"""Carries the scheduler's copies to every rank's store of host memory, and their reports back."""

from collections import Counter
from collections.abc import Callable

from xpuray_worker.engine.step_costs import MARGIN
from xpuray_worker.protocol.messages import Ready, Work
from xpuray_worker.scheduling.copies import Confirm, Copied, Copy, Entry, HostStore
from xpuray_worker.scheduling.host.prefixes import Speeds
from xpuray_worker.scheduling.host.tier import HostMemory, Order


class Copier:
    """One rank's. Rank 0 also hears from the followers, through `reports`."""

    def __init__(self, store: HostStore, world_size: int = 1, reports: Callable[[], list[Copied]] = list) -> None:
        self.store = store
        self._world_size = world_size
        self._reports = reports
        self._awaited: Counter[int] = Counter()  # reports, by copy
        self._last_id = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._awaited)

    def memory(self, ready: Ready, entries: list[Entry]) -> HostMemory:
        speeds = Speeds(self.store.slab_bytes / self.store.bytes_per_s)
        if costs_s := dict(zip(Work._fields, (cost / MARGIN for cost in ready.costs_s), strict=False)):
            speeds = speeds._replace(token_s=costs_s["prefill_tokens"], attention_pair_s=costs_s["attention_pairs"])
        return HostMemory(entries, speeds, self._world_size, last_copy_id=self._last_id)

    def submit(self, order: Order) -> None:
        if isinstance(order, Confirm):
            self.store.confirm(order.copy_id)
            return
        if isinstance(order, Copy):
            self._last_id, self._awaited[order.id] = order.id, self._world_size
        self.store.submit(order)

    def poll(self) -> list[Copied]:
        if not self._awaited:
            return []
        reports = [*self.store.poll(), *self._reports()]
        self._awaited -= Counter(report.id for report in reports)
        return reports

    def drain(self) -> None:
        """Waits for the open copies and forgets them, so that their memory on the device can be used anew."""
        self.store.wait()
        self._awaited.clear()
