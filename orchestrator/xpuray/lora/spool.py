"""A private copy of each adapter, from which any group of ranks can be supplied, whatever became of its files."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from xpuray_worker.protocol.messages import AdapterPart, Fetch


class Adapter:
    """Its file has no name, so it goes with this object, or with the process however that ends."""

    def __init__(self, parts: Iterable[bytes], *, changes_tower: bool = False) -> None:
        self.changes_tower = changes_tower  # those factors are not among its parts, so it serves only text
        content = hashlib.blake2b(b"tower" * changes_tower, digest_size=16)
        self._starts = [0]
        with ExitStack() as stack:
            self._file = stack.enter_context(tempfile.TemporaryFile(prefix="xpuray-adapter-"))
            for part in parts:
                content.update(part)
                self._starts.append(self._starts[-1] + self._file.write(part))
            self._file.flush()
            weakref.finalize(self, stack.pop_all().close)
        self.digest = content.hexdigest()
        self.names: frozenset[str] = frozenset()  # under which it is loaded; replaced whole, as threads read it

    def part(self, index: int) -> AdapterPart:
        start, end = self._starts[index : index + 2]
        return AdapterPart(self.digest, index, len(self._starts) - 1, os.pread(self._file.fileno(), end - start, start))


class Spool:
    """It knows an adapter for as long as a name or an open request refers to it."""

    def __init__(self) -> None:
        self._adapters: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()

    def keep(self, parts: Iterable[bytes], *, changes_tower: bool = False) -> Adapter:
        adapter = Adapter(parts, changes_tower=changes_tower)
        return self._adapters.setdefault(adapter.digest, adapter)

    def names(self, digest: str) -> frozenset[str]:
        adapter = self._adapters.get(digest)
        return adapter.names if adapter else frozenset()

    def answer(self, fetch: Fetch) -> AdapterPart:
        with suppress(KeyError, OSError):
            return self._adapters[fetch.adapter].part(fetch.index)
        return AdapterPart(fetch.adapter, fetch.index, count=0)
