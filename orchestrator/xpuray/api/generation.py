"""What every protocol makes of its request, a `Generation`, and the HTTP response that runs it."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from xpuray.api.errors import EXPECTED, describe, json_response, note_failure
from xpuray.api.reading import wait_for_disconnect
from xpuray.api.trace import Usage, trace_of
from xpuray.requests.output_processor import OutputProcessor
from xpuray.supervision.service import TokenService, TokenStream

KEEP_ALIVE_S = 5.0

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

logger = logging.getLogger(__name__)


class Reply(Protocol):
    """How one protocol words its answer."""

    def whole(self) -> dict[str, Any]:
        """The body, once every choice has finished."""

    def first_events(self) -> bytes:
        """Sent with the headers, before any token. May be empty."""

    def event(self, index: int) -> bytes:
        """What one choice has gained since its last event. May be empty."""

    def last_events(self) -> bytes: ...

    def error_events(self, status: int, error: dict[str, Any]) -> bytes:
        """Ends a stream that failed. `error` is OpenAI's inner object: message, type, param and code."""


@dataclass(frozen=True, slots=True)
class Generation:
    choices: list[OutputProcessor]
    reply: Reply
    streamed: bool


class GenerationResponse(Response):
    """Opens the sequences before it sends anything, and frees them however the exchange ends."""

    def __init__(self, generation: Generation, service: TokenService) -> None:
        super().__init__()
        self._generation = generation
        self._service = service
        self._num_open = len(generation.choices)
        self._scored = {at for at, each in enumerate(generation.choices) if each.sampling.prompt_logprobs is not None}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sequences = [(choice.prompt, choice.sampling) for choice in self._generation.choices]
        self._trace = trace_of(scope)
        self._trace.usage = self._usage()
        images = self._generation.choices[0].images
        with (
            self._service.images.holding(images) if images else nullcontext(),
            closing(self._service.open(sequences)) as stream,
        ):
            streamed = self._generation.streamed
            work = self._stream(stream, scope, send) if streamed else self._gather(stream)
            try:
                response = await unless_disconnected(work, receive)
            finally:
                self._trace.usage = self._usage()
        if response:
            await response(scope, receive, send)

    def _usage(self) -> Usage:
        """A prompt that several choices share counts once."""
        choices = self._generation.choices
        firsts = {id(choice.prompt): choice for choice in reversed(choices)}.values()
        return Usage(
            prompt_tokens=sum(len(choice.prompt) for choice in firsts),
            cached_tokens=sum(choice.num_cached_tokens for choice in firsts),
            output_tokens=sum(len(choice.token_ids) for choice in choices),
        )

    async def _gather(self, stream: TokenStream) -> Response | None:
        while self._num_open:
            await self._advance(stream)
        # With logprobs a body can run to megabytes, and other streams must not wait while it is built.
        return await asyncio.to_thread(lambda: json_response(self._generation.reply.whole()))

    async def _stream(self, stream: TokenStream, scope: Scope, send: Send) -> Response | None:
        reply = self._generation.reply
        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        if events := reply.first_events():
            await send({"type": "http.response.body", "body": events, "more_body": True})
        sent_s = time.monotonic()
        while self._num_open:
            try:
                moved = await self._advance(stream)
                events = await self._events(moved)
                if not self._num_open:
                    events += reply.last_events()
                elif not events and moved and time.monotonic() - sent_s < KEEP_ALIVE_S:
                    continue  # a parser is holding text back
            except Exception as error:  # the status has gone out, so an event is the only way to tell
                if not isinstance(error, EXPECTED):
                    logger.exception("A stream failed.")
                note_failure(error, scope)
                status, body = describe(error)
                events = reply.error_events(status, body["error"])
                self._num_open = 0
            if self._num_open:
                events = events or b": keep-alive\n\n"
            await send({"type": "http.response.body", "body": events, "more_body": self._num_open > 0})
            sent_s = time.monotonic()
        return None

    async def _events(self, moved: dict[int, None]) -> bytes:
        """A choice's first event carries its prompt's logprobs, and other streams must not wait while it is built."""
        events = map(self._generation.reply.event, moved)
        if self._scored.isdisjoint(moved):
            return b"".join(events)
        self._scored.difference_update(moved)
        return await asyncio.to_thread(b"".join, events)

    async def _advance(self, stream: TokenStream) -> dict[int, None]:
        """Reads once, and returns the indices of the choices that moved, in order."""
        moved: dict[int, None] = {}
        for index, output in await stream.read(KEEP_ALIVE_S):
            choice = self._generation.choices[index]
            if choice.finish_reason:  # tokens past a stop string that were already on their way
                continue
            moved[index] = None
            if output.token_ids and self._trace.first_token_s is None:
                self._trace.first_token_s = time.monotonic() - self._trace.started_s
            if choice.advance(output):
                self._num_open -= 1
                if output.finish_reason != choice.finish_reason:  # a stop string came before the engine's end
                    stream.cancel(index)
        return moved


async def unless_disconnected(work: Coroutine[Any, Any, Response | None], receive: Receive) -> Response | None:
    """Cancels the work if the client hangs up first."""
    answer, gone = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect(receive))
    try:
        done, _ = await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
    finally:
        answer.cancel()
        gone.cancel()
    return answer.result() if answer in done else None
