"""A Serve replica, which holds the API and the supervisor of its ranks."""

import asyncio
import contextlib
import gc
import logging
import os
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from xpuray.cluster.environment import HUB_PREFIXES
from xpuray.cluster.ray_watchdog import watch_this_node
from xpuray.config.listening import refuse_if_open
from xpuray.config.logs import log_to_stderr
from xpuray.config.settings import Settings
from xpuray.errors import StartError
from xpuray.metrics.throughput import log_periodically
from xpuray.serve.gate import Gate
from xpuray.serve.layout_advice import log_better_layout
from xpuray.serve.lifecycle import with_host_of_serve
from xpuray.serve.preflight import check_model
from xpuray.serve.proxy_errors import proxy_fallbacks
from xpuray.serve.replicas.agent import Registration, ReplicaAgent, SingleReplicaAgent, register
from xpuray.serve.replicas.messages import StartUp
from xpuray.serve.replicas.on_serve import CoordinatorClient, wait_for_predecessor
from xpuray.serve.summary import summarize_capacity, summarize_ranks
from xpuray.serve.supervisor import supervise_on_ray
from xpuray.supervision.supervisor import Supervisor
from xpuray_worker.config import ConfigError

LAST_EVENTS_S = 5.0  # for the errors that end a drain to reach their clients
RETRY_S = 20.0  # a replica that could not start answers with the cause for this long, and is then replaced

logger = logging.getLogger(__name__)


class Replica:
    """Starts in the background, so that /health can answer meanwhile and Serve has no failure to retry."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, settings: Settings, operator: dict[str, str], attended: bool, title: str = ""
    ) -> None:
        take_hub_variables(operator)
        if not attended:
            settings = await asyncio.to_thread(with_host_of_serve, settings)
        self._settings = settings
        self._attended = attended
        self._summary: str | None = None
        self._failed_s: float | None = None
        self._watchdog = watch_this_node()
        size = settings.data_parallel_size
        coordinator = CoordinatorClient(size)
        registration = await register(settings, coordinator, serve.get_replica_context().rank.rank)
        self._index = registration.index
        log_to_stderr(title + (f"Replica {registration.index}: " if size > 1 else ""))
        logging.getLogger("xpuray").propagate = False
        self._supervisor = self._supervise(operator, registration)
        self._gate = Gate(self._supervisor, settings)
        if loss := registration.loss():
            self._supervisor.record(loss)
        self._delay_s = self._supervisor.inherit(registration.past.snapshot.restart_debt) if registration.past else 0.0
        self._settings = settings.model_copy(update={"seed": registration.own_seed(settings.seed)})
        agent = ReplicaAgent if size > 1 else SingleReplicaAgent
        self._agent = agent(settings, coordinator, registration, self._gate.own, self._own_start_up, self._own_drain)
        self._gate.replicas = self._agent
        self._logging = asyncio.create_task(
            log_periodically(
                self._supervisor.metrics, self._gate.own.requests, logs_stats=not settings.disable_log_stats
            )
        )
        self._starting = asyncio.create_task(self._start())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gate

    async def start_up(self) -> StartUp:
        """Of all replicas."""
        return await self._agent.start_up()

    async def drain(self) -> None:
        """Drains all replicas."""
        await self._agent.drain()

    async def check_health(self) -> None:
        """Passes during a recovery, or Serve would replace this replica and the journal with it."""
        if self._agent.is_displaced:
            raise RuntimeError("This replica was silent for so long that another took its place.")
        if self._failed_s is not None and time.monotonic() - self._failed_s > RETRY_S:
            raise RuntimeError(f"This replica could not start, so another will try. {self._gate.own.error}")
        if self._summary and not self._supervisor.live:
            raise RuntimeError(self._supervisor.status()["replicas"][0]["cause"] or "The supervisor has stalled.")

    async def __del__(self) -> None:
        if not hasattr(self, "_starting"):  # it found no place among the replicas
            return
        self._starting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._starting
        await self._supervisor.stop()
        self._logging.cancel()
        await self._agent.leave()

    def _supervise(self, operator: dict[str, str], registration: Registration) -> Supervisor:
        earlier = registration.first_capacity
        return supervise_on_ray(self._settings, operator, replica=registration.index, earlier=earlier)

    def _own_start_up(self) -> StartUp:
        error = self._gate.own.error
        return StartUp(self._supervisor.loading, self._summary, error, is_hopeless=error is not None)

    async def _own_drain(self) -> None:
        await self._supervisor.drain(self._settings.shutdown_timeout)

    async def _start(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._start_ranks())
                api = tasks.create_task(asyncio.to_thread(self._build_api))
        except ExceptionGroup as errors:
            await self._supervisor.stop()
            self._gate.own.error = explain_start_up(errors.exceptions[0], attended=self._attended)
            self._failed_s = time.monotonic()
            return
        gc.freeze()  # long histories bring on full collections, which would each walk all that is imported
        self._gate.open(api.result())
        self._watchdog.watch_running_loop()  # only now, as it may have had to wait for imports
        await self._announce()

    async def _announce(self) -> None:
        self._announce_ranks()
        if self._index == 0:
            await asyncio.to_thread(log_better_layout, self._settings, self._supervisor.ranks)

    def _announce_ranks(self) -> None:
        self._summary = summarize_ranks(self._supervisor.status()["replicas"][0])
        logger.info("xpuray %s is ready: %s.", version("xpuray"), summarize_capacity(self._supervisor.capacity))
        if not self._attended:
            logger.info("Serving %s (%s).", self._settings.model_names[0], self._summary)

    async def _start_ranks(self) -> None:
        await wait_for_predecessor(self._settings.shutdown_timeout + LAST_EVENTS_S)
        await self._gate.own.back_off(self._delay_s)
        await self._supervisor.start()

    def _build_api(self) -> ASGIApp:
        from xpuray.api.app import build_api  # after HF_* are set, and beside the start of the ranks

        if not self._attended:
            refuse_if_open(self._settings)
            check_model(self._settings, fetch_weights=False)
        return build_api(self._settings, self._supervisor, proxy_fallbacks(os.environ), self._gate.replicas)


class RoutedReplica(Replica):
    """One of several. Serve polls a replica that has this method, which a single one is spared."""

    async def record_routing_stats(self) -> dict[str, Any]:
        return dict(await self._agent.routing_stats())


def take_hub_variables(operator: Mapping[str, str]) -> None:
    os.environ.update({name: value for name, value in operator.items() if name.startswith(HUB_PREFIXES)})


def explain_start_up(error: Exception, *, attended: bool) -> str:
    """Also logs it, unless `xpuray serve` will say it all."""
    is_explained = isinstance(error, ConfigError | StartError)
    text = str(error) if is_explained else f"Start-up failed: {type(error).__name__}: {error}"
    if not (is_explained and attended):
        logger.error("%s", text, exc_info=None if is_explained else error)
    return text
