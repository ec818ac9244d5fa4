"""Stands outside everything that answers, and tells the request log how each exchange ended."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xpuray.api.errors import note_failure, route_of
from xpuray.api.monitoring import MONITORING_ROUTES
from xpuray.api.trace import Trace, trace_of
from xpuray.metrics.request_log import HUNG_UP, RequestLog, RequestRecord

OTHER = "other"
MAX_ID_LENGTH = 64

# Listed here, since requests are refused before the API is built, and by the guard before its router sees them.
_ROUTES = frozenset(
    {
        *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
        *("/v1/models", "/v1/embeddings", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
        *("/v1/rerank", "/rerank", "/v2/rerank", "/v1/score", "/score"),
        *("/tokenize", "/detokenize", "/version", "/openapi.json", "/", *MONITORING_ROUTES),
    }
)
_FAMILIES = {"/v1/models/": "/v1/models/{id}", "/page/": "/page/{file}"}
_POLLED = frozenset({"/", "/page/{file}", *MONITORING_ROUTES})
# Two underscores too, as Ray takes a line with its own `__token__` for a command and does not print it.
_UNSAFE_IN_AN_ID = re.compile(r"[^A-Za-z0-9._-]|(?<=_)_")


def route_label(path: str) -> str:
    """One of a fixed few, whatever the caller wrote."""
    if path in _ROUTES:
        return path
    return next((label for start, label in _FAMILIES.items() if path.startswith(start)), OTHER)


class Recording:
    def __init__(self, app: ASGIApp, log: RequestLog) -> None:
        self._app = app
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, trace, exchange = route_label(route_of(scope)), trace_of(scope), _Exchange(receive, send)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except Exception as error:
            note_failure(error, scope)
            raise
        finally:
            if not trace.is_passed_on:
                self._note(scope, route, trace, *exchange.outcome(trace))

    def _note(self, scope: Scope, route: str, trace: Trace, status: int, cause: str | None) -> None:
        if route in _POLLED and (status < 400 or status in (HUNG_UP, 503)):  # a probe's 503 is its answer
            self._log.count(route, status)
        else:
            self._log.add(_record(scope, route, trace, status, cause))


class _Exchange:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._status = 0
        self._is_complete = self._has_hung_up = False

    async def receive(self) -> Message:
        message: Message = {"type": "http.disconnect"}
        if not self._has_hung_up:
            with suppress(Exception):  # Serve's call to its proxy fails if that has dropped the request, or died
                message = await self._receive()
        self._has_hung_up |= message["type"] == "http.disconnect" and not self._is_complete
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
        elif not message.get("more_body"):
            self._is_complete = True
        await self._send(message)

    def outcome(self, trace: Trace) -> tuple[int, str | None]:
        """Serve may cancel the request of a client that has left, with no message."""
        if self._has_hung_up or not (self._is_complete or trace.failure):
            return HUNG_UP, "The client disconnected."
        if trace.failure is None:
            return self._status, None
        status, cause = trace.failure
        return status, f"{cause} The stream had begun." if self._status == 200 else cause


def _record(scope: Scope, route: str, trace: Trace, status: int, cause: str | None) -> RequestRecord:
    request_id = Headers(scope=scope).get("x-request-id", "")[:MAX_ID_LENGTH]
    return RequestRecord(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        id=_UNSAFE_IN_AN_ID.sub("?", request_id) or "-",
        method=scope["method"] if scope["method"] in HTTPMethod.__members__ else OTHER.upper(),
        route=route,
        status=status,
        duration_s=time.monotonic() - trace.started_s,
        first_token_s=trace.first_token_s,
        error=cause,
        **(trace.usage._asdict() if trace.usage else {}),
    )
