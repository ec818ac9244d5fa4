"""The Ray Serve application: replicas that each hold the API and the supervisor of their ranks."""

import asyncio
import contextlib
import gc
import logging
import os
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import psutil
from ray import serve
from starlette.types import ASGIApp

from xpuray import edge
from xpuray.cluster.environment import HUB_PREFIXES, operator_variables
from xpuray.cluster.ray_internals import HEAD_RESOURCE
from xpuray.cluster.ray_watchdog import watch_this_node
from xpuray.config.listening import refuse_if_open
from xpuray.config.logs import log_to_stderr
from xpuray.config.settings import Settings, parse_settings
from xpuray.errors import StartError
from xpuray.metrics.throughput import log_periodically
from xpuray.serve.gate import Gate
from xpuray.serve.layout_advice import log_better_layout
from xpuray.serve.lifecycle import with_host_of_serve
from xpuray.serve.preflight import check_model
from xpuray.serve.replicas.agent import ReplicaAgent, SingleReplicaAgent, register
from xpuray.serve.replicas.messages import StartUp
from xpuray.serve.replicas.on_serve import CoordinatorClient, deployment_options, wait_for_predecessor
from xpuray.serve.summary import summarize_ranks
from xpuray.serve.supervisor import supervise_on_ray
from xpuray_worker.config import ConfigError

MAX_ONGOING_REQUESTS = 100_000  # the supervisor's queue is the real bound, and /health must get past a full one
LAST_EVENTS_S = 5.0  # for the errors that end a drain to reach their clients
HEALTH_PERIOD_S = 3.0  # Serve notices a dead replica at its next check, and a failed one at the third
RETRY_S = 20.0  # a replica that could not start answers with the cause for this long, and is then replaced
QUIET_LOGS = {"log_level": "WARNING", "enable_access_log": False}
# Beside the proxy. Streams live in the replica, so there they outlast the loss of any other host.
ON_THE_HEAD = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}

logger = logging.getLogger(__name__)


class Replica:
    """Starts in the background, so that /health can answer meanwhile and Serve has no failure to retry."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, settings: Settings, operator: dict[str, str], attended: bool
    ) -> None:
        os.environ.update({name: value for name, value in operator.items() if name.startswith(HUB_PREFIXES)})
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
        self._is_first = registration.index == 0
        log_to_stderr(f"Replica {registration.index}: " if size > 1 else "")
        logging.getLogger("xpuray").propagate = False
        self._supervisor = supervise_on_ray(
            settings, operator, replica=registration.index, earlier=registration.first_capacity
        )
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
            error = errors.exceptions[0]
            is_explained = isinstance(error, ConfigError | StartError)
            self._gate.own.error = str(error) if is_explained else f"Start-up failed: {type(error).__name__}: {error}"
            if not (is_explained and self._attended):
                logger.error("%s", self._gate.own.error, exc_info=None if is_explained else error)
            self._failed_s = time.monotonic()
            return
        gc.freeze()  # long histories bring on full collections, which would each walk all that is imported
        self._gate.open(api.result())
        self._watchdog.watch_running_loop()  # only now, as it may have had to wait for imports
        self._summary = summarize_ranks(self._supervisor.status()["replicas"][0])
        capacity = self._supervisor.capacity
        logger.info(
            "xpuray %s is ready: context %s tokens, cache %s tokens, up to %d sequences at once.",
            version("xpuray"),
            f"{capacity.max_model_len:,}",
            f"{capacity.cache_tokens:,}",
            capacity.max_num_seqs,
        )
        if not self._attended:
            logger.info("Serving %s (%s).", self._settings.model_names[0], self._summary)
        if self._is_first:
            await asyncio.to_thread(log_better_layout, self._settings, self._supervisor.ranks)

    async def _start_ranks(self) -> None:
        await wait_for_predecessor(self._settings.shutdown_timeout + LAST_EVENTS_S)
        await self._gate.own.back_off(self._delay_s)
        await self._supervisor.start()

    def _build_api(self) -> ASGIApp:
        from xpuray.api.app import build_api  # after HF_* are set, and beside the start of the ranks

        if not self._attended:
            refuse_if_open(self._settings)
            check_model(self._settings, fetch_weights=False)
        return build_api(self._settings, self._supervisor, edge.fallbacks(os.environ), self._gate.replicas)


class RoutedReplica(Replica):
    """One of several. Serve polls a replica that has this method, which a single one is spared."""

    async def record_routing_stats(self) -> dict[str, Any]:
        return dict(await self._agent.routing_stats())


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """The builder for `serve run` and Serve's config files. Its arguments are the settings."""
    settings = parse_settings(arguments)
    if misplaced := sorted({"host", "port", "ssl_certfile", "ssl_keyfile"} & settings.model_fields_set):
        raise ConfigError(f"Serve owns the listening socket: move {' and '.join(misplaced)} to its http_options.")
    # As this process was born, since Ray puts an OMP_NUM_THREADS of its own into the task that runs a builder.
    return application(settings, psutil.Process().environ(), attended=False)


def application(settings: Settings, environ: Mapping[str, str], *, attended: bool) -> serve.Application:
    """If `attended`, the caller has checked the model, and will ask the replica how start-up goes and report it."""
    size = settings.data_parallel_size
    deployment = serve.deployment(
        name="xpuray",
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        ray_actor_options=ON_THE_HEAD,
        logging_config=QUIET_LOGS,
        health_check_period_s=HEALTH_PERIOD_S,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=settings.shutdown_timeout + LAST_EVENTS_S,
        **deployment_options(size, ON_THE_HEAD),
    )(serve.ingress()(RoutedReplica if size > 1 else Replica))
    app: serve.Application = deployment.bind(settings, operator_variables(environ), attended)
    return app
