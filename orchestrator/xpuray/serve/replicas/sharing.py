"""Keeps one replica's adapters the same as the coordinator's catalog. All of it blocks, and runs off the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from xpuray.config.settings import LoraModule, Settings
from xpuray.errors import OverloadedError, RequestError
from xpuray.lora.spool import Adapter
from xpuray.serve.replicas.coordinator import AskCoordinator, Coordinator, Method, P, T
from xpuray.serve.replicas.messages import Catalog, CatalogEntry, CoordinatorError, ReplicaView

if TYPE_CHECKING:
    from xpuray.lora.registry import AdapterRegistry

MAX_ATTEMPTS = 16

logger = logging.getLogger(__name__)


class SharedAdapters:
    def __init__(
        self, settings: Settings, registry: "AdapterRegistry", ask: AskCoordinator, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.catalog = Catalog()  # what the registry holds now
        self.trouble: str | None = None  # why that is not the coordinator's
        self._first_names = frozenset(module.name for module in settings.lora_modules)
        self._registry = registry
        self._ask_on_loop = ask
        self._loop = loop
        self._lock = threading.Lock()

    def catch_up(self) -> None:
        """Leaves the reason in `trouble` if it cannot."""
        with self._lock:
            try:
                self._match_coordinator()
            except (CoordinatorError, RequestError) as error:
                trouble = f"This replica lacks a change of adapters, and keeps trying. {error}"
                if trouble != self.trouble:
                    logger.warning("%s", trouble)
                self.trouble = trouble

    def load(self, module: LoraModule, *, replace: bool) -> int:
        """Gives the catalog's new version."""
        self.catch_up()
        self._registry.check_room(module.name, replace)
        adapter = self._registry.read(module, is_for_a_client=True)

        def change(old: Catalog) -> Catalog:
            self._registry.check_room(module.name, replace)
            loaded = old.loaded | {module.name: CatalogEntry(adapter.digest, module.path, adapter.changes_tower)}
            return Catalog(version=old.version + 1, loaded=loaded, withdrawn=old.withdrawn)

        return self._commit(change, [adapter])

    def unload(self, name: str) -> int:
        def change(old: Catalog) -> Catalog:
            self._registry.check_loaded(name)
            loaded = {key: entry for key, entry in old.loaded.items() if key != name}
            withdrawn = old.withdrawn | (self._first_names & {name})
            return Catalog(version=old.version + 1, loaded=loaded, withdrawn=withdrawn)

        return self._commit(change, [])

    def _ask(self, method: Method[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return asyncio.run_coroutine_threadsafe(self._ask_on_loop(method, *args, **kwargs), self._loop).result()

    def _commit(self, change: Callable[[Catalog], Catalog], new: Sequence[Adapter]) -> int:
        """A change that lost the race to another replica's is judged again on top of that one."""
        with self._lock:
            for _ in range(MAX_ATTEMPTS):
                self._match_coordinator()
                catalog = change(self.catalog)
                if self._publish(catalog, new):
                    self._apply(catalog, new)
                    return catalog.version
        raise OverloadedError("Other changes of adapters keep coming first. Try again.")

    def _match_coordinator(self) -> None:
        catalog = self._ask(Coordinator.catalog)
        if catalog.version < self.catalog.version:  # the coordinator is a new one
            self._publish(self.catalog, [])
        elif catalog != self.catalog:
            self._apply(catalog, [])
        self.trouble = None

    def _publish(self, catalog: Catalog, new: Sequence[Adapter]) -> bool:
        held = self._held(new)
        for digest in self._ask(Coordinator.lacking, catalog):
            for index in range(held[digest].part(0).count):
                if reason := self._ask(Coordinator.upload, held[digest].part(index)):
                    raise _no_room(reason)
        return self._ask(Coordinator.publish, catalog)

    def _apply(self, catalog: Catalog, new: Sequence[Adapter]) -> None:
        """Fetches first, so that a failure changes nothing."""
        held = self._held(new)
        try:
            for entry in catalog.loaded.values():
                if entry.digest not in held:
                    parts = self._parts(entry.digest)
                    held[entry.digest] = self._registry.spool.keep(parts, changes_tower=entry.changes_tower)
        except OSError as error:
            raise _no_room(str(error)) from None
        for name, entry in catalog.loaded.items():
            if entry != self.catalog.loaded.get(name):
                self._registry.put(name, held[entry.digest], entry.source)
        kept = catalog.loaded.keys() | (self._first_names - catalog.withdrawn)
        for served in self._registry.adapters:
            if served.name not in kept:
                self._registry.unload(served.name)
        self.catalog = catalog

    def _held(self, new: Sequence[Adapter]) -> dict[str, Adapter]:
        return {each.digest: each for each in [*(served.adapter for served in self._registry.adapters), *new] if each}

    def _parts(self, digest: str) -> Iterator[bytes]:
        index, count = 0, 1
        while index < count:
            part = self._ask(Coordinator.download, digest, index)
            if not part.count:
                raise CoordinatorError("An adapter was unloaded while this replica was copying it. Try again.")
            yield part.data
            index, count = index + 1, part.count


def laggards(views: Sequence[ReplicaView], version: int) -> tuple[list[str], bool]:
    """A sentence for each replica that lacks this version, and whether any of them is worth waiting for. Pure."""
    sentences, is_copying = [], False
    for index, view in enumerate(views):
        report = view.current
        if report is None:
            sentences.append(f"Replica {index} cannot be reached. It or its replacement follows when it is back.")
        elif report.start_up.error:
            sentences.append(f"Replica {index} failed to start, and takes no requests.")
        elif report.adapters_version is None:
            sentences.append(f"Replica {index} is starting, and follows before it serves.")
        elif report.adapters_version < version:
            sentences.append(f"Replica {index}: {report.adapters_trouble or 'It is still copying.'}")
            is_copying |= report.adapters_trouble is None
    return sentences, is_copying


def _no_room(reason: str) -> RequestError:
    return RequestError(f"An adapter cannot be copied ({reason}). Make room in TMPDIR.", "lora_path", status=507)
