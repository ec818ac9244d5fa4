"""The two kinds of Serve deployment in a server of several models: the front, and a replica of one model."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from starlette.types import ASGIApp

from xpuray.cluster.lease import Lease
from xpuray.cluster.ray_watchdog import watch_this_node
from xpuray.cluster.reservation import Reservation, reserve
from xpuray.config.listening import refuse_if_open
from xpuray.config.logs import log_to_stderr
from xpuray.config.models import Model
from xpuray.errors import UnavailableError
from xpuray.metrics import Snapshot
from xpuray.metrics.throughput import PERIOD_S
from xpuray.serve.front.dispatch import Dispatcher
from xpuray.serve.front.link import address_of, listening
from xpuray.serve.front.remote_model import RemoteModel, Standing
from xpuray.serve.lifecycle import with_host_of_serve
from xpuray.serve.on_demand.messages import Order, Presence
from xpuray.serve.on_demand.supervisor import OnDemandSupervisor
from xpuray.serve.on_demand.swapper import Swapper
from xpuray.serve.replica import LAST_EVENTS_S, RETRY_S, Replica, explain_start_up, take_hub_variables
from xpuray.serve.replicas.agent import Registration
from xpuray.serve.replicas.messages import StartUp
from xpuray.serve.replicas.on_serve import KILL_DEADLINE_S, wait_for_predecessor
from xpuray.serve.supervisor import supervise_on_ray
from xpuray_worker.protocol.messages import Loading

logger = logging.getLogger(__name__)


class ModelReplica(Replica):
    """Takes its requests from the front's link, and not from Serve."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, model: Model, number: int, server_id: str, operator: dict[str, str], attended: bool
    ) -> None:
        self._model = model
        self._server_id = server_id
        self._task: str | None = None
        self._link = contextlib.AsyncExitStack()
        await super().__init__(model.settings, operator, attended, title=f"{model.name}: ")
        answers = {"standing": self._standing, "status": self._agent.status, "metrics": self._metrics}
        deadline_s = model.settings.shutdown_timeout + LAST_EVENTS_S + KILL_DEADLINE_S
        address = address_of(server_id, number, self._index)
        await self._link.enter_async_context(listening(address, self._gate, answers, deadline_s))

    async def follow(self, order: Order, epoch: int) -> Presence:
        """Loads or unloads a model that is on demand."""
        await asyncio.wait([self._starting])
        assert isinstance(self._supervisor, OnDemandSupervisor)
        return await self._supervisor.follow(order, epoch, self._gate.own.error)

    async def __del__(self) -> None:
        if hasattr(self, "_starting"):
            await self._own_drain()  # Serve knows of no open request, so it has not waited
        await self._link.aclose()
        await super().__del__()

    def _supervise(self, operator: dict[str, str], registration: Registration) -> Any:
        settings, lease = self._settings, Lease(self._server_id, self._model.name)
        if self._model.on_demand:
            return OnDemandSupervisor(lambda: supervise_on_ray(settings, operator, lease=lease))
        earlier = registration.first_capacity
        return supervise_on_ray(settings, operator, replica=registration.index, earlier=earlier, lease=lease)

    def _build_api(self) -> ASGIApp:
        from xpuray_worker.loading.checkpoint import locate  # after HF_* are set
        from xpuray_worker.loading.pooling import find_pooler

        settings = self._settings
        folder = locate(settings.model, settings.revision, weights=False, download_dir=settings.download_dir)
        self._task = pooler.task if (pooler := find_pooler(folder, settings)) else "generate"
        return super()._build_api()

    def _own_start_up(self) -> StartUp:
        state = super()._own_start_up()
        return replace(state, loading=Loading("Reading its files")) if self._model.on_demand else state

    async def _announce(self) -> None:
        if self._model.on_demand:
            self._summary = "on demand"
        else:
            self._announce_ranks()

    async def _standing(self) -> Standing:
        agent, max_model_len = self._agent, None
        with contextlib.suppress(UnavailableError):
            max_model_len = self._supervisor.capacity.max_model_len
        routing, is_healthy, is_live = await agent.routing_stats(), await agent.is_healthy(), await agent.is_live()
        return Standing(routing, is_healthy, is_live, self._task, max_model_len, agent.adapter_sources)

    async def _metrics(self) -> Sequence[Snapshot]:
        try:
            return await self._agent.metrics()
        except UnavailableError:
            return []


class Front:
    """Has the port, and the reservation of the devices. `handles` are those of the models' deployments."""

    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, models: Sequence[Model], handles: Sequence[Any], server_id: str, operator: dict[str, str], attended: bool
    ) -> None:
        take_hub_variables(operator)
        log_to_stderr()
        logging.getLogger("xpuray").propagate = False
        self._watchdog = watch_this_node()
        self._settings = settings = models[0].settings
        if not attended:
            self._settings = settings = await asyncio.to_thread(with_host_of_serve, settings)
        self._attended = attended
        self._failed_s: float | None = None
        self._reservation: Reservation | None = None
        self._swapper: Swapper | None = None
        self._models = [
            RemoteModel(model, [address_of(server_id, number, at) for at in range(model.settings.data_parallel_size)])
            for number, model in enumerate(models, 1)
        ]
        self._dispatcher = Dispatcher(self._models, settings)
        work = [self._start(models, handles, server_id, operator), self._keep_logging()]
        self._tasks = [asyncio.create_task(each) for each in (*work, *(each.keep_polling() for each in self._models))]

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._dispatcher

    async def start_up(self) -> StartUp:
        """Its own part. It also takes in what the models say now, so that their first request finds them."""
        await asyncio.gather(*(each.refresh() for each in self._models))
        error, summary = self._dispatcher.error, None if self._swapper is None else "placed"
        return StartUp(Loading("Placing the models"), summary, error, is_hopeless=error is not None)

    async def drain(self) -> None:
        """It has nothing of its own to finish: the models refuse new requests and end the open ones."""

    async def check_health(self) -> None:
        if self._failed_s is not None and time.monotonic() - self._failed_s > RETRY_S:
            raise RuntimeError(f"The models could not be placed, so this is tried again. {self._dispatcher.error}")

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        if self._swapper is not None:
            await self._swapper.close()
        if self._reservation is not None:
            self._reservation.release()

    async def _start(
        self, models: Sequence[Model], handles: Sequence[Any], server_id: str, operator: dict[str, str]
    ) -> None:
        try:
            if not self._attended:
                refuse_if_open(self._settings)
            await wait_for_predecessor(self._settings.shutdown_timeout + LAST_EVENTS_S)
            self._reservation = reservation = await reserve(server_id, models, operator)
        except Exception as error:
            self._dispatcher.error = explain_start_up(error, attended=self._attended)
            self._failed_s = time.monotonic()
            return
        logger.info("%s", reservation.drawing)
        pairs = zip(models, handles, strict=True)
        followers = {model.name: handle.follow.remote for model, handle in pairs if model.on_demand}
        self._swapper = Swapper(followers, reservation.packing.fits, on_cpu=reservation.packing.on_cpu)
        self._dispatcher.open(self._swapper)
        gc.freeze()
        self._watchdog.watch_running_loop()

    async def _keep_logging(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            self._dispatcher.requests.end_period()
