"""The error that Serve's proxy gives a client when no replica is left to do so, in the form of the client's API."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.types import Message

from xpuray.cluster.runtime import PROXY_HOOK, PROXY_HOOK_VARIABLE

CUT_OFF = "The server broke off this request, most likely because its replica died or froze. Send it again."


def proxy_fallbacks(environ: Mapping[str, str]) -> list[str]:
    """`environ` is that of a process that Ray started, as it starts the proxy."""
    if environ.get(PROXY_HOOK_VARIABLE) == PROXY_HOOK:
        return []
    return [
        "Serve's proxy does not bound what it holds for a huge body or a client that stops reading, "
        "and sends no error event when a replica dies. "
        f"Start Ray with {PROXY_HOOK_VARIABLE}={PROXY_HOOK}."
    ]


class ResponseTracker:
    """Follows one answer, in order to end it properly from any point."""

    def __init__(self, path: str) -> None:
        self.is_complete = False
        self._path = path
        self._start: Message | None = None
        self._first_events = self._last_events = b""

    def note(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        elif not message.get("more_body"):
            self.is_complete = True
        elif message.get("body", b"").startswith(b"event: response."):
            self._last_events = message["body"]
            self._first_events = self._first_events or self._last_events

    def ending(self, cause: str) -> list[Message]:
        """Empty for an answer that has no way left to tell. Its connection is closed instead."""
        if self._start is None:
            headers = [(b"content-type", b"application/json"), (b"retry-after", b"1")]
            start = {"type": "http.response.start", "status": 503, "headers": headers}
            return [start, {"type": "http.response.body", "body": json.dumps(self._error(cause)).encode()}]
        content_type = dict(self._start["headers"]).get(b"content-type", b"")
        if "/v1/" in self._path and content_type.startswith(b"text/event-stream"):
            return [{"type": "http.response.body", "body": self._events(cause).encode()}]
        return []

    def _error(self, cause: str) -> dict[str, Any]:
        if "/v1/messages" in self._path:
            return {"type": "error", "error": {"type": "overloaded_error", "message": cause}}
        return {"error": {"message": cause, "type": "service_unavailable_error", "param": None, "code": None}}

    def _events(self, cause: str) -> str:
        if "/v1/messages" in self._path:
            return f"event: error\ndata: {json.dumps(self._error(cause))}\n\n"
        if "/v1/responses" in self._path:
            return f"event: response.failed\ndata: {json.dumps(self._failed_response(cause))}\n\n"
        return f"data: {json.dumps(self._error(cause))}\n\ndata: [DONE]\n\n"

    def _failed_response(self, cause: str) -> dict[str, Any]:
        error = {"code": "server_error", "message": cause}
        response = _data(self._first_events, 0).get("response", {}) | {"status": "failed", "error": error}
        number = _data(self._last_events, -1).get("sequence_number", -1) + 1
        return {"type": "response.failed", "response": response, "error": error, "sequence_number": number}


def _data(events: bytes, index: int) -> dict[str, Any]:
    lines = [line for line in events.split(b"\n") if line.startswith(b"data: ")]
    data: dict[str, Any] = json.loads(lines[index].removeprefix(b"data: ")) if lines else {}
    return data
