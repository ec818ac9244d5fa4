"""What replicas and their coordinator tell each other."""

from typing import Any

from msgspec import Struct, field

from xpuray.errors import UnavailableError
from xpuray.metrics import Snapshot
from xpuray_worker.protocol.messages import Capacity, Loading

HEARTBEAT_S = 1.0  # a replica reports at least this often
SILENT_S = 4.0  # and is unreachable after this long without a report


class CoordinatorError(UnavailableError):
    """The coordinator did not answer. Serve replaces one that has died."""


class StartUp(Struct, frozen=True):
    """Under way until it has a `summary` or an `error`."""

    loading: Loading
    summary: str | None = None
    error: str | None = None
    is_hopeless: bool = False  # every replica has failed to start


class CatalogEntry(Struct, frozen=True):
    digest: str
    source: str
    changes_tower: bool = False


class Catalog(Struct, frozen=True, kw_only=True):
    """How the adapters differ from `--lora-modules`."""

    version: int = 0
    loaded: dict[str, CatalogEntry] = {}
    withdrawn: frozenset[str] = frozenset()  # names of `--lora-modules` that were unloaded

    @property
    def digests(self) -> set[str]:
        return {entry.digest for entry in self.loaded.values()}


class Report(Struct, frozen=True, kw_only=True):
    """One replica at one moment. Its counts and incidents include those of the replicas that it replaced."""

    index: int
    instance_id: str
    serial: int = 0
    status: dict[str, Any]  # its entry in `/status`
    incidents: list[dict[str, Any]] = []
    snapshot: Snapshot
    start_up: StartUp = field(default_factory=lambda: StartUp(Loading("ranks")))
    first_capacity: Capacity | None = None  # with which this index first served
    is_serving: bool = False  # it is healthy, and the router knows
    is_live: bool = False
    is_drained: bool = False
    is_final: bool = False  # its last, as it stopped in good order
    adapters_version: int | None = None  # None until it has loaded `--lora-modules`
    adapters_trouble: str | None = None


class ReplicaView(Struct, frozen=True):
    report: Report | None  # the last one
    silent_s: float = 0.0
    is_reachable: bool = True

    @property
    def current(self) -> Report | None:
        return self.report if self.is_reachable else None


class Orders(Struct, frozen=True, kw_only=True):
    poll_id: int = 0  # the next report names it, to show that it is newer than the question
    catalog: Catalog = field(default_factory=Catalog)
    must_drain: bool = False
    silent: tuple[int, ...] = ()
