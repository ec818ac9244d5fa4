"""Keeps a stream's connection open while its model loads, and then joins the model's answer to it."""

import json
from typing import Any

from starlette.types import Message, Scope, Send

from xpuray.api.errors import is_anthropic, route_of

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EarlyStream:
    """Until the first keep-alive it changes nothing. After that the status has gone out, so a refusal is an event."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope = scope
        self._to_client = send
        self._has_begun = False
        self._status = 200
        self._refusal = b""

    async def keep_alive(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            await self._to_client({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
        event = b'event: ping\ndata: {"type": "ping"}\n\n' if is_anthropic(self._scope) else b": keep-alive\n\n"
        await self._to_client({"type": "http.response.body", "body": event, "more_body": True})

    async def send(self, message: Message) -> None:
        if not self._has_begun:
            await self._to_client(message)
        elif message["type"] == "http.response.start":
            self._status = message["status"]
        elif self._status == 200:
            await self._to_client(message)
        else:
            self._refusal += message.get("body", b"")
            if not message.get("more_body"):
                await self._to_client({"type": "http.response.body", "body": self._error_events().encode()})

    def _error_events(self) -> str:
        """Every refusal of ours is JSON, and already in the shape of the route's protocol."""
        body: dict[str, Any] = json.loads(self._refusal)
        if is_anthropic(self._scope):
            return f"event: error\ndata: {json.dumps(body)}\n\n"
        if route_of(self._scope) != "/v1/responses":
            return f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n"
        code = "rate_limit_exceeded" if self._status == 429 else "server_error"
        if self._status < 500 and self._status != 429:
            code = body["error"]["code"] or "invalid_prompt"  # on context_length_exceeded an agent compacts
        error = {"code": code, "message": body["error"]["message"]}
        response = {"object": "response", "status": "failed", "error": error}
        event = {"type": "response.failed", "response": response, "error": error, "sequence_number": 0}
        return f"event: response.failed\ndata: {json.dumps(event)}\n\n"
