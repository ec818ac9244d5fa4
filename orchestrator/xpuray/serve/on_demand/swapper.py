"""In the front: holds each request until its model is loaded, and gives the replicas the orders of `Turns`."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping

from starlette.types import Receive, Scope, Send

from xpuray.api.errors import error_response
from xpuray.api.reading import wait_for_disconnect
from xpuray.errors import OverloadedError, UnavailableError
from xpuray.serve.on_demand.keep_alive import EarlyStream
from xpuray.serve.on_demand.messages import Order, Presence
from xpuray.serve.on_demand.turns import Fits, Ticket, Turns
from xpuray_worker.protocol.progress import TIME_SCALE

KEEP_ALIVE_S = 5.0
TICK_S = 0.1
CHECK_DEADLINE_S = 5.0
ORDER_DEADLINE_S = 600.0  # a longer load goes on, and the replica is asked again
ASK_AGAIN_S = 1.0

Follow = Callable[[Order, int], Awaitable[Presence]]

logger = logging.getLogger(__name__)


class Swapper:
    def __init__(self, replicas: Mapping[str, Follow], fits: Fits, on_cpu: Collection[str] = ()) -> None:
        self._replicas = replicas
        self._turns = Turns(replicas, fits, on_cpu, TIME_SCALE)
        self._loop = asyncio.get_running_loop()
        # All fronts run on the head. A replica that has heard from this one takes no order from the one before.
        self._epoch = time.monotonic_ns()
        self._verdicts: dict[Ticket, asyncio.Future[str | None]] = {}  # None admits, and a text refuses
        self._orders: set[asyncio.Task[None]] = set()
        # When a client hangs up, Serve cancels every call made in its request's context. An order must outlast that.
        self._context = contextvars.copy_context()
        self._tick: asyncio.TimerHandle | None = None
        self._advance()

    def __contains__(self, name: str) -> bool:
        return name in self._replicas

    def is_stuck(self, name: str) -> bool:
        """Whether it is on demand, and has a rank that was not seen to end."""
        return name in self and self._turns.is_stuck(name)

    async def serve(
        self,
        name: str,
        scope: Scope,
        receive: Receive,
        send: Send,
        forward: Callable[[Send], Awaitable[None]],
        *,
        is_streamed: bool,
    ) -> None:
        """For a request whose body has been read. The model stays loaded until `forward` returns."""
        try:
            ticket = self._turns.arrive(name, self._loop.time())
        except OverloadedError as error:
            await error_response(error, scope)(scope, receive, send)
            return
        self._verdicts[ticket] = self._loop.create_future()
        stream = EarlyStream(scope, send)
        admission = asyncio.create_task(self._admission(ticket))
        gone = asyncio.create_task(wait_for_disconnect(receive))
        waits = admission, gone
        try:
            while not (await asyncio.wait(waits, timeout=KEEP_ALIVE_S, return_when=asyncio.FIRST_COMPLETED))[0]:
                if is_streamed:
                    await stream.keep_alive()
            if gone.done():
                return
            gone.cancel()
            await asyncio.wait([gone])  # from here on, `forward` listens to the client
            if cause := admission.result():
                await error_response(UnavailableError(cause), scope)(scope, receive, stream.send)
            else:
                await forward(stream.send)
        finally:
            admission.cancel()
            gone.cancel()
            del self._verdicts[ticket]
            self._turns.leave(ticket, self._loop.time())
            self._advance()

    async def close(self) -> None:
        """The models stay as they are, for the next front to find."""
        if self._tick:
            self._tick.cancel()
        for order in self._orders:
            order.cancel()
        await asyncio.gather(*self._orders, return_exceptions=True)

    async def _admission(self, ticket: Ticket) -> str | None:
        """Gives the cause of a refusal. The replica is asked each time, as it may have been replaced or given up."""
        while True:
            self._advance()
            if cause := await self._verdicts[ticket]:
                return cause
            presence = await self._ask(ticket.model, "tell", CHECK_DEADLINE_S)
            if presence and presence.state == "loaded":
                return None
            self._verdicts[ticket] = self._loop.create_future()
            self._turns.send_back(ticket)

    def _advance(self) -> None:
        step = self._turns.step(self._loop.time())
        for ticket, cause in [*((ticket, None) for ticket in step.admitted), *step.refused]:
            self._verdicts[ticket].set_result(cause)
        for name, order in step.orders:
            self._orders.add(task := asyncio.create_task(self._carry_out(name, order), context=self._context.copy()))
            task.add_done_callback(self._orders.discard)
        if self._tick:
            self._tick.cancel()
        self._tick = self._loop.call_later(TICK_S, self._advance) if self._turns.needs_ticks else None

    async def _carry_out(self, name: str, order: Order) -> None:
        """Until its replica has answered, the model counts as holding its room."""
        while (presence := await self._ask(name, order, ORDER_DEADLINE_S)) is None:
            order = "tell"
            await asyncio.sleep(ASK_AGAIN_S)
        self._turns.settle(name, presence, self._loop.time())
        self._advance()

    async def _ask(self, name: str, order: Order, deadline_s: float) -> Presence | None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline_s):
                    return await self._replicas[name](order, self._epoch)
        except Exception as error:  # Ray and Serve have many ways to say that a replica is gone
            logger.warning("The replica of %s does not answer (%s). Asking again.", name, type(error).__name__)
        return None
