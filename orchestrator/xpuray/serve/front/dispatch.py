"""The front's HTTP application. It answers for the whole server, and passes each other request to its model."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from xpuray import metrics
from xpuray.api.errors import EXPECTED, error_response, json_response, note_failure, route_of
from xpuray.api.guard import OPEN_ROUTES, guard
from xpuray.api.models import model_entry, model_list
from xpuray.api.monitoring import HEALTH_ROUTES
from xpuray.api.reading import BodyReader, wait_for_disconnect
from xpuray.api.recording import Recording
from xpuray.api.trace import trace_of
from xpuray.config.settings import Settings
from xpuray.errors import OverloadedError, RequestError, UnavailableError
from xpuray.metrics.request_log import RequestLog
from xpuray.serve.front.remote_model import Parcel, RemoteModel
from xpuray.serve.front.routing import (
    LOAD_ADAPTER,
    TASKS,
    Address,
    Offer,
    check_route,
    choose_model,
    owner_of,
    read_address,
)
from xpuray.serve.on_demand.swapper import Swapper
from xpuray.serve.proxy_errors import CUT_OFF

ADAPTER_DEADLINE_S = 600.0
_LIST = "/v1/models"


class Dispatcher(Starlette):
    """A Starlette application, because Serve expects the lifespan and the routes of one."""

    def __init__(self, models: Sequence[RemoteModel], settings: Settings) -> None:
        super().__init__()
        self.requests = RequestLog()  # those that no model answered
        self.error: str | None = None  # why the models have no place
        self._models = models
        self._swapper: Swapper | None = None
        self._reader = BodyReader()
        self._loading: dict[str, asyncio.Task[None] | None] = {}  # by the name of the adapter
        self._created = datetime.now(UTC).replace(microsecond=0)
        self._version = version("xpuray")
        self._app = Recording(guard(self._answer, settings), self.requests)

    def open(self, swapper: Swapper) -> None:
        self._swapper = swapper

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._app if scope["type"] == "http" else super().__call__)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if (response := await self._own_answer(request)) is None:
                await self._pass_on(request, send)
                return
        except EXPECTED as error:
            response = error_response(error, scope)
        await response(scope, receive, send)

    async def _own_answer(self, request: Request) -> Response | None:
        route = route_of(request.scope)
        if request.method not in ("GET", "HEAD") and (request.method, route) != ("POST", "/ping"):
            if route in OPEN_ROUTES:  # they need no key, so no body is read or passed on
                return error_response(HTTPException(405, headers={"Allow": "GET, HEAD"}), request.scope)
            return None
        if route in HEALTH_ROUTES:
            await self._refresh(self._models)
            swapper = self._require_placement()
            if down := [each.name for each in self._models if not each.is_healthy or swapper.is_stuck(each.name)]:
                raise UnavailableError(f"These models do not serve now: {', '.join(down)}. /status says why.")
            return Response()
        if route == "/live":  # a restart of the whole server for one model would stop the others
            await self._refresh(self._models)
            is_live = any(each.is_live for each in self._models) if self._swapper is not None else self.error is None
            return Response(status_code=200 if is_live else 503)
        if route == "/status":
            bodies = await asyncio.gather(*(each.status() for each in self._models))
            return json_response({"models": bodies, "cause": self.error, **self.requests.status()})
        if route == "/metrics":
            groups = await asyncio.gather(*(each.metrics() for each in self._models))
            text = metrics.render([each for group in groups for each in group], self.requests.responses)
            return Response(text, media_type=metrics.CONTENT_TYPE)
        if route == "/version":
            return json_response({"version": self._version})
        if route == _LIST or route.startswith(f"{_LIST}/"):
            await self._refresh(self._models)
            entries = self._entries()
            if name := route[len(_LIST) + 1 :]:
                owner_of(self._offers, name)
                return json_response(entries[name])
            return json_response(model_list(entries, request.query_params))
        return None

    def _require_placement(self) -> Swapper:
        if self._swapper is None:
            raise UnavailableError(self.error or "The models are being placed on the devices. Try again soon.")
        return self._swapper

    @property
    def _offers(self) -> list[Offer]:
        return [each.offer for each in self._models]

    def _entries(self) -> dict[str, dict[str, Any]]:
        entries = {}
        for model in self._models:
            roots = dict.fromkeys(model.settings.model_names, model.settings.model) | model.adapters
            for name, root in roots.items():
                parent = model.name if name in model.adapters else None
                entries[name] = model_entry(name, root, model.max_model_len, self._created, parent)
                entries[name]["task"] = model.task
        return entries

    async def _refresh(self, models: Sequence[RemoteModel]) -> None:
        await asyncio.gather(*(each.refresh() for each in models))

    async def _choose(self, route: str, address: Address) -> RemoteModel:
        """An adapter may have been loaded since the last poll."""
        changing = [each for each in self._models if each.settings.runtime_lora_dir]
        if route != LOAD_ADAPTER:
            try:
                return self._models[choose_model(self._offers, route, address)]
            except RequestError:
                if not changing:
                    raise
        await self._refresh(changing)
        return self._models[choose_model(self._offers, route, address)]

    async def _pass_on(self, request: Request, send: Send) -> None:
        scope, route = request.scope, route_of(request.scope)
        swapper = self._require_placement()
        parcel, address = await self._reader.read(request, lambda body: (Parcel(body), read_address(body)))
        if route == LOAD_ADAPTER and isinstance(address.lora_name, str):
            for message in await self._load_adapter(address.lora_name, scope, parcel, address):
                await send(message)
            return
        model = await self._choose(route, address)
        forward = partial(_forward, model, scope, parcel, request.receive)
        with model.holding(parcel):
            if model.name in swapper and request.method == "POST" and route in TASKS:
                check_route(model.offer, route)
                is_streamed = address.stream is True
                await swapper.serve(model.name, scope, request.receive, send, forward, is_streamed=is_streamed)
            else:
                await forward(send)

    async def _load_adapter(self, name: str, scope: Scope, parcel: Parcel, address: Address) -> list[Message]:
        """A model tells of an adapter only when it is loaded. Until then another model could take the same name.

        The load goes on if its client hangs up, so the name stays taken until the model has answered.
        """
        answer: list[Message] = []

        async def keep(message: Message) -> None:
            answer.append(message)

        async def hang_up_at_last() -> Message:
            await asyncio.sleep(ADAPTER_DEADLINE_S)
            return {"type": "http.disconnect"}

        if name in self._loading:
            raise OverloadedError("An adapter of this name is being loaded. Try again later, or give it another.")
        with ExitStack() as claim:
            self._loading[name] = None
            claim.callback(self._loading.pop, name)
            model = await self._choose(LOAD_ADAPTER, address)
            claim.enter_context(model.holding(parcel))
            self._loading[name] = task = asyncio.create_task(_forward(model, scope, parcel, hang_up_at_last, keep))
            release = claim.pop_all().close
        task.add_done_callback(lambda _: release())
        await asyncio.shield(task)
        if not answer:
            raise UnavailableError(
                f"{model.name} has not loaded the adapter in {ADAPTER_DEADLINE_S:.0f} s. "
                "See whether /v1/models lists it before you try again."
            )
        return answer


async def _forward(model: RemoteModel, scope: Scope, parcel: Parcel, receive: Receive, send: Send) -> None:
    """Until the answer ends or the client hangs up. The replica logs a request, unless it could not answer."""
    trace = trace_of(scope)
    trace.is_passed_on = True
    answer = asyncio.create_task(model.forward(scope, parcel, send))
    gone = asyncio.create_task(wait_for_disconnect(receive))
    try:
        done, _ = await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
    finally:
        answer.cancel()
        gone.cancel()
    try:
        if answer in done and not answer.result():
            trace.is_passed_on = False
            note_failure(UnavailableError(f"{model.name}: {CUT_OFF}"), scope)
    except UnavailableError as error:
        trace.is_passed_on = False
        await error_response(error, scope)(scope, receive, send)
